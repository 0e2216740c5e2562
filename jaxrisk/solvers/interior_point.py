"""An interior-point method for piecewise losses: steps along the central path, each with its gap."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.losses.base import PiecewiseLoss
from jaxrisk.parts.matrices import (
    epsilon,
)
from jaxrisk.parts.status import Status
from jaxrisk.passes.batch import Batch
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers import driver
from jaxrisk.solvers.central_path import (
    Iterate,
    Terms,
    advanced,
    barrier_of,
    refreshed,
    snapped,
    start,
    total,
)
from jaxrisk.solvers.driver import Limits, Progress

# Steps that bring no better gap, once the barrier is lost in rounding, before the method gives up.
_PATIENCE = 10
# Among this many rows, a few always block a step. On five fits of 5,000 to 40,000 rows, bold steps saved
# between a third and two thirds of the work.
_FEWEST_BOLD_ROWS = 1000
# Bold steps have no guarantee. After this many, the method starts again with plain ones.
_MOST_BOLD_STEPS = 80


class _State(NamedTuple):
    progress: Progress
    iterate: Iterate
    idle: Array
    rounding: Array
    """Of the best objective; 0 for the start."""
    peak: Array
    """The greatest reach of the parameters since the excesses were computed."""
    bold: Any


def _lenient(problem: Problem) -> Problem:
    """The problem whose gradient's noise covers this method's.

    Rounding along the faintest whitened direction calls for moves, whose own rounding reaches all the others.
    """
    design = problem.design
    return problem.replace(design=design.replace(sizes=jnp.maximum(design.sizes, design.sizes.max() ** 0.75)))


def _certify(problem: Problem, params: Array, slopes: Array, first: Point) -> tuple[Point, Array]:
    """The objective at `params`, and its gap from the rows' `slopes`."""
    design, expanded = problem.design, problem.design.expand(params)
    loss, blur = cast(PiecewiseLoss, problem.loss), 4 * epsilon(params) * problem.reach(params)

    def term(batch: Batch) -> tuple:
        actions = problem.actions(batch, expanded)
        lower, upper = problem.slope_bounds(actions, batch.labels)
        duals, excess = jnp.clip(batch.values, lower, upper), actions - jax.vmap(loss.kink)(batch.labels)
        gaps = jnp.maximum(jax.vmap(loss.fenchel_gap)(actions, batch.labels, duals), 0)
        # The rounding of a row at a sharp kink meets the steeper side, whatever its dual slope.
        steep = jnp.maximum(jnp.where(excess >= -blur, upper, 0), jnp.where(excess <= blur, -lower, 0))
        values = jax.vmap(loss.value)(actions, batch.labels), jnp.abs(duals) if loss.softness else steep, gaps
        return [total(batch.weights, part) for part in values], batch.pull(batch.weights * duals)

    (risk, steepness, divergence), pull = design.replace(values=slopes).sum(term)
    # Where the rows are interpolated their dual slopes are tiny, but rounding meets the loss's own.
    steepness = jnp.fmax(steepness, first.steepness) if loss.softness else steepness
    point = problem.point(params, risk, steepness, design.reduce(pull))
    # Without whitening, large parameters may be far short of larger ones, so they excuse no imbalance.
    strict = problem.penalty.kinked
    return point, certificate.dual_gap(_lenient(problem), point, divergence, point.gradient, corrected=strict)


def _judged(problem: Problem, limits: Limits, first: Point, terms: Terms, state: _State) -> _State:
    """The state once its new iterate has been weighed against the best one."""
    iterate, old = state.iterate, state.progress
    point, gap = _certify(problem, snapped(problem, iterate), iterate.slopes[: problem.design.count], first)
    # A start that is as good stays: it may be an exact vertex, such as a median. And an iterate that has
    # strayed far has a coarse objective, whose luck must not outlast it.
    better = point.objective + point.rounding < old.objective + state.rounding
    progress = choose(better, old.moved_to(problem, point), old)
    gained = old.objective - progress.objective
    progress = progress.with_gap(old.gap - gained + point.rounding)
    progress = progress.with_gap(
        jnp.maximum(gap + (progress.objective - point.objective), 0) + point.rounding
    )
    progress = progress._replace(steps=old.steps + 1, passes=old.passes + 6)
    spent = ~(barrier_of(terms, iterate.rooms, iterate.forces) > point.rounding)
    idle = jnp.where(
        spent & ~((progress.gap < old.gap / 2) | (gained > 4 * point.rounding)), state.idle + 1, 0
    )
    # An iterate that has strayed far has a high floor, which says nothing about the best one.
    best, lenient = (
        problem.point(progress.params, progress.risk, point.steepness, point.gradient),
        _lenient(problem),
    )
    floor = certificate.rounding_floor(lenient, best, corrected=problem.penalty.kinked)
    stagnant = (idle > 0) & (progress.gap <= 4 * floor)
    progress = progress.ending(driver.is_close(lenient, best, progress.gap, limits, stagnant), Status.OK)
    rounding = jnp.where(better, point.rounding, state.rounding)
    return state._replace(progress=progress, idle=idle, rounding=rounding)


def interior_point(problem: Problem, progress: Progress, limits: Limits) -> Progress:
    """Go on from `progress`, which keeps the best iterate so far."""
    design, first, began = problem.design, problem.evaluate(progress.params), progress.steps
    terms, origin = start(problem, first)
    progress = progress.moved_to(problem, first).recorded().ending(~first.finite, driver.failure(first))
    progress = progress.ending(
        (progress.gap <= driver.target(problem, first, limits)) & (limits.tol > 0), Status.OK
    )
    progress = progress.ending(progress.steps >= limits.max_steps, Status.MAX_STEPS)

    def step(state: _State) -> _State:
        iterate, peak = refreshed(
            problem, terms, advanced(problem, terms, state.iterate, state.bold), state.peak
        )
        state = _judged(problem, limits, first, terms, state._replace(iterate=iterate, peak=peak))
        if state.bold is not None:
            again = state.bold & (
                (state.idle >= _PATIENCE) | (state.progress.steps - began >= _MOST_BOLD_STEPS)
            )
            state = update_if(
                again, lambda s: s._replace(iterate=origin, idle=0 * s.idle, bold=~s.bold), state
            )
        stalled = (state.idle >= _PATIENCE) & (limits.tol > 0)
        return state._replace(progress=state.progress.ending(stalled, Status.STALLED))

    sharp, zero = not cast(PiecewiseLoss, problem.loss).softness, jnp.zeros_like(first.risk)
    bold = jnp.array(True) if sharp and design.count >= _FEWEST_BOLD_ROWS else None
    state = _State(progress, origin, jnp.zeros((), int), zero, zero, bold)
    return driver.drive(step, state, limits).progress
