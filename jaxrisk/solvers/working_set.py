"""Under `L1` or `Box`, most of many columns stay at a kink. Newton's method runs on the others alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon, equilibrated
from jaxrisk.parts.status import Status
from jaxrisk.passes.products import square
from jaxrisk.passes.survey import pilot
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.newton import newton

_INNER_STEPS = 50
# A set that is fuller than this leaves too little room for new columns.
_FULL = 0.8
# This many columns are compared for each place in a set. On correlated ones, that saved half the rounds.
_CANDIDATES = 4
# With fewer rows than this for each of them, comparing costs more than a round.
_PER_CANDIDATE = 4


class _State(NamedTuple):
    progress: Progress
    trial: Array
    started: Array


def _restricted(problem: Problem, params: Array, columns: Array) -> Problem:
    """The problem in these `columns`, with the others held where they are."""
    design = problem.design
    held = params.at[..., columns].set(0)
    offset = design.offset
    if "lower" in problem.penalty.kinds:
        offset = design.map(lambda batch: problem.actions(batch, held), work=problem.outputs)
    ones = jnp.ones(len(columns) - design.intercept, design.dtype)
    z = design.columns(columns)
    design = design.replace(
        x=z, formed=True, offset=offset, center=0 * ones, scale=ones, sizes=design.sizes[columns], subset=None
    )
    null = problem.null._replace(params=problem.null.params[..., columns])
    return problem.replace(design=design, penalty=problem.penalty.map(lambda a: a[..., columns]), null=null)


def _priorities(problem: Problem, point: Point) -> Array:
    """+∞ for a column that is off its kink, else how near it is to leaving it."""
    penalty = problem.penalty
    pressure = jnp.abs(penalty.least_subgradient(point.params, point.gradient))
    slack = jnp.abs(jnp.abs(point.gradient) - penalty.l1)
    priorities = jnp.where(penalty.at_kink(point.params), jnp.where(pressure > 0, pressure, -slack), jnp.inf)
    return priorities.reshape(-1, problem.design.width).max(axis=0)


def _chosen(priorities: Array, rows: Array | None, size: int) -> Array:
    """`size` columns. One that only echoes a more pressing one, in these few `rows`, can wait."""
    if rows is None:
        return jnp.sort(lax.top_k(priorities, size)[1])
    priorities, columns = lax.top_k(priorities, min(_CANDIDATES * size, len(priorities)))
    likeness = equilibrated(square(rows[:, columns] * (priorities < jnp.inf)[None]))[0] ** 2
    novelty = jnp.maximum(1 - jnp.tril(likeness, -1).max(axis=1), 0.01) ** 2
    return jnp.sort(columns[lax.top_k(jnp.where(priorities > 0, priorities * novelty, priorities), size)[1]])


def working_set(problem: Problem, progress: Progress, limits: Limits, size: int) -> Progress:
    """Go on from `progress` with `size` columns at a time, until it is done or needs more of them."""
    design = problem.design
    rows = (
        pilot(design).z if not design.sparse and design.count >= _PER_CANDIDATE * _CANDIDATES * size else None
    )

    def step(state: _State) -> _State:
        point, old = problem.evaluate(state.trial), state.progress
        progress = old._replace(steps=old.steps + state.started, passes=old.passes + 1 + state.started)
        progress = progress.moved_to(problem, point).ending(~point.finite, driver.failure(point))
        progress = progress.with_gap(
            certificate.dual_gap(problem, point, 0.0, point.gradient) + point.rounding
        )
        stagnant = state.started & ~(old.objective - point.objective > point.rounding)
        progress = progress.ending(driver.is_close(problem, point, progress.gap, limits, stagnant), Status.OK)
        priorities = _priorities(problem, point)
        crowded = ((priorities == jnp.inf).sum() > _FULL * size) & ((priorities > 0).sum() > size)
        progress = progress.ending(crowded | stagnant & (limits.tol > 0), driver.UNSURE)

        def solve() -> Array:
            columns = _chosen(priorities, rows, size)
            inner, start = _restricted(problem, point.params, columns), point.params[..., columns]
            # The outer gap is of first order in the gradient, so the inner fit goes to the rounding floor.
            exact = Limits(epsilon(start) ** 1.5, _INNER_STEPS)
            return point.params.at[..., columns].set(
                newton(inner, driver.begin(start, None), exact, patient=True).params
            )

        going = (progress.status == driver.RUNNING) & (progress.steps < limits.max_steps)
        return _State(progress, lax.cond(going, solve, lambda: point.params), jnp.array(True))

    return driver.drive(step, _State(progress, progress.params, jnp.array(False)), limits).progress
