"""A named solver in a linear fit: plain iterations, judged against a lower bound that is found beforehand."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts import chunks
from jaxrisk.parts.control import choose
from jaxrisk.parts.status import Status
from jaxrisk.problems.linear import Point
from jaxrisk.solvers import driver
from jaxrisk.solvers.base import Iteration
from jaxrisk.solvers.driver import Best, Limits, Progress
from jaxrisk.solvers.line_search import unexplored
from jaxrisk.solvers.wolfe import finite_part


class _State(NamedTuple):
    progress: Progress
    trial: Array
    memory: Any
    point: Point
    first: Array
    """The objective at the start, or +∞ before that is known."""
    best: Best | None
    lost: Any
    """Whether unwatched steps diverged, so that the run has gone back to its start."""


def iterate(
    iteration: Iteration, progress: Progress, limits: Limits, floor: Array, *, watched: bool
) -> Progress:
    """Run from `progress` until the objective is near `floor`, a lower bound on the infimum.

    Unless `watched`, a method that descends takes all steps without a look at the objective. If they
    diverge, the best point that it knows is its start.
    """
    problem, update, _, descends = iteration
    origin = params = progress.params
    watched = watched or not descends
    memory = iteration.memory_at(params)
    if not watched:
        steps = jnp.asarray(limits.max_steps, jnp.int32)
        _, params, memory = chunks.while_loop(
            limits.chunk,
            lambda s: s[0] < steps,
            lambda s: (s[0] + 1, *update(problem.evaluate(s[1]), s[2])),
            (jnp.int32(0), params, memory),
            lambda s: (s[0], None),
        )
        limits = limits._replace(chunk=None)
        progress = progress._replace(steps=steps, passes=progress.passes + steps)

    def step(state: _State) -> _State:
        old, started = state.progress, state.first < jnp.inf
        if descends:
            point, passes = problem.evaluate(state.trial), jnp.int32(1)
        else:
            point, passes = finite_part(problem, state.point, state.trial, state.first)
        progress = old._replace(steps=old.steps + started, passes=old.passes + passes).moved_to(
            problem, point
        )
        progress = progress.with_gap(jnp.maximum(point.objective - floor, 0) + point.rounding)
        progress = progress.ending(~point.finite, driver.failure(point)).ending(state.lost, Status.STALLED)
        # A bound that is no bound lets the objective rise. That step is not taken.
        rose = descends & (limits.tol > 0) & (point.objective > old.objective + 2 * point.rounding)
        progress = choose(started & (rose | ~point.finite), old.ending(True, Status.STALLED), progress)
        trial, memory = update(point, state.memory) if watched else (point.params, state.memory)
        enough = jnp.maximum(driver.target(problem, point, limits), 4 * point.rounding)
        progress = progress.ending(progress.gap <= enough, Status.OK)
        still = watched & descends & (trial == point.params).all()
        progress = progress.ending(still & (limits.tol > 0), Status.STALLED)
        first = jnp.where(started, state.first, point.objective)
        after = _State(progress, trial, memory, point, first, driver.lower(state.best, progress), state.lost)
        if watched:
            return after
        back = state._replace(progress=old._replace(steps=0 * old.steps), trial=origin, lost=jnp.array(True))
        return choose(~point.finite & (old.steps > 0), back, after)

    start, best = unexplored(params), progress.as_best() if watched else None
    state = _State(progress, params, memory, start, start.objective, best, jnp.array(False))
    end = driver.drive(step, state, limits)
    return driver.settled(end.progress, end.best, end.first, limits.tol)
