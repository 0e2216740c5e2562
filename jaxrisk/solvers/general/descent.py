"""What all methods for any objective share: counting, the best point so far, and when to ask for a verdict.

A verdict takes the Hessian. The loop stops for it with the status `UNSURE`, so that a bare call which never
comes near a stationary point never compiles one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.status import Status
from jaxrisk.problems import stationarity
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point
from jaxrisk.problems.stationarity import Newton, Origin
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import RUNNING, UNSURE, Best, Limits, Progress
from jaxrisk.solvers.general import kinks
from jaxrisk.solvers.line_search import unexplored

KINKED = -4
"""The status of a run that is stuck where the Hessian shows no stationary point. It may be at a kink."""

# A method's own estimate of the gain that is left must be this far below the target before a verdict.
_MARGIN = 0.01
# After a verdict against it, a run grows by this part before the next.
_SPACING = 8
_POLISHING_STEPS = 3


class Move(NamedTuple):
    """The outcome of one step. The first only evaluates the start."""

    point: Point
    memory: Any
    passes: Any
    expected: Array
    """An estimate of the gain that is left."""
    stuck: Any
    """Whether further steps would gain nothing."""
    refused: Any = False
    """Whether the step was not taken, and none can follow."""
    newton: Newton | None = None
    """If `expected` is the gain of a Newton step: that step. Its scale is NaN if it is not to be trusted."""


class Method(NamedTuple):
    """`step(point, memory, first)` gives a `Move`, for `first` the objective at the start or else +∞."""

    step: Callable[[Point, Any, Array], Move]
    memory: Any
    monotone: bool = True
    """Whether the method is this library's own, which never lets the objective rise."""


class Descent(NamedTuple):
    """The state of a run."""

    progress: Progress
    point: Point
    memory: Any
    origin: Origin
    best: Best | None
    due: Array
    """The first step at which there may be another verdict."""
    goal: Array
    """The target at the last verdict."""
    otherwise: Array
    """The status to take if the verdict goes against the point."""
    blind: Array
    """Whether the data may hide the way to the minimum from a verdict."""


def begin(flat: Flat, method: Method, history: int | None) -> Descent:
    """The state before the first evaluation."""
    params = flat.penalty.project(flat.start)
    progress = driver.begin(params, history)
    progress = progress.ending(~(flat.objective.valid() & flat.penalty.valid), Status.INVALID)
    unknown, steps = progress.objective, progress.steps
    best = None if method.monotone else progress.as_best()
    origin = Origin(unknown, jnp.zeros_like(params))
    point, blind = unexplored(params), stationarity.may_be_blind(flat)
    return Descent(progress, point, method.memory, origin, best, steps, unknown, progress.status, blind)


def descend(flat: Flat, method: Method, state: Descent, limits: Limits) -> Descent:
    """Take steps until the run has a status, or needs a verdict."""
    tol = jnp.asarray(limits.tol, flat.dtype)

    def step(state: Descent) -> Descent:
        old, started = state.progress, state.origin.objective < jnp.inf
        move = method.step(state.point, state.memory, state.origin.objective)
        point, steps = move.point, old.steps + (started & ~jnp.asarray(move.refused))
        first = jnp.where(started, state.origin.objective, point.objective)
        origin = Origin(first, jnp.maximum(state.origin.slopes, jnp.abs(point.gradient)))
        progress = old._replace(
            params=point.params,
            objective=point.objective,
            risk=point.risk,
            steps=steps,
            passes=old.passes + move.passes,
        ).ending(~point.finite, driver.failure(point))
        # A gradient that is about to underflow would pass for 0.
        steepest, faint = jnp.abs(point.gradient).max(), jnp.finfo(flat.dtype).tiny / epsilon(tol)
        fading = (steepest > 0) & (steepest < faint)
        # Under a large factor, the underflow comes inside the objective and without that notice.
        faded = started & (jnp.abs(state.point.gradient).max() < faint * origin.slopes.max())
        progress = progress.ending(
            faded & (steepest == 0) & (point.objective == 0) & (tol > 0), Status.STALLED
        )
        stuck, spent = ((move.stuck | fading) & (tol > 0)) | move.refused, steps >= limits.max_steps
        goal = state.goal
        if move.newton is not None:
            goal = stationarity.target(flat, point, move.newton, first, tol)
            reached = stationarity.is_enough(move.expected, _MARGIN * goal)
            progress = progress.ending(reached & (tol > 0), Status.OK)
        goal = jnp.fmin(goal, tol * (first - point.objective))
        goal = jnp.where(spent, jnp.maximum(goal, point.rounding), _MARGIN * jnp.maximum(goal, 0))
        if not method.monotone:
            goal = jnp.maximum(goal, _MARGIN * point.rounding)
        close = (move.expected <= goal) & (spent | (steps >= state.due)) & (tol > 0)
        otherwise = jnp.where(stuck, KINKED, jnp.where(spent, Status.MAX_STEPS, RUNNING)).astype(jnp.int32)
        best = driver.lower(state.best, progress)
        progress = progress.ending(move.refused & (tol == 0), Status.STALLED).ending(stuck | close, UNSURE)
        return Descent(
            progress, point, move.memory, origin, best, state.due, state.goal, otherwise, state.blind
        )

    return driver.drive(step, state, limits)


def judged(flat: Flat, state: Descent, tol: Any, *, monotone: bool) -> Descent:
    """The state after a verdict on its point."""
    point, tol, stuck = state.point, jnp.asarray(tol, flat.dtype), state.otherwise == KINKED
    # A method that searches along its steps stops only where rounding hides all gain, whatever its start.
    first = jnp.where(stuck & monotone, jnp.inf, state.origin.objective)
    final = state.otherwise != RUNNING

    def goal(newton: Newton) -> Array:
        wanted = stationarity.target(flat, point, newton, first, tol, final)
        return wanted if monotone else jnp.maximum(wanted, point.rounding / 2)

    newton = stationarity.newton(flat, point, state.origin.slopes, goal)
    status = jnp.where(stationarity.is_enough(newton.gain, goal(newton)), Status.OK, state.otherwise)
    if len(point.params) > kinks.MOST_KINKED:
        status = jnp.where(status == KINKED, Status.STALLED, status)
    progress = state.progress._replace(status=status.astype(jnp.int32), passes=state.progress.passes + 1)
    due = progress.steps + 1 + progress.steps // _SPACING
    return state._replace(progress=progress, due=due, goal=goal(newton))


def is_stationary(flat: Flat, params: Array, first: Array, tol: Any) -> Array:
    """The verdict on the last `params` of a run of another kind, which began with the objective `first`."""
    point = flat.evaluate(params)

    def goal(newton: Newton) -> Array:
        return stationarity.target(flat, point, newton, first, jnp.asarray(tol, flat.dtype), True)

    newton = stationarity.newton(flat, point, jnp.ones_like(params), goal)
    return stationarity.is_enough(newton.gain, goal(newton))


def judged_at_kink(flat: Flat, state: Descent, tol: Any) -> Descent:
    """The state after the last verdict that a stuck run can get."""
    balanced = kinks.balanced(flat, state.point, state.origin.slopes, jnp.asarray(tol, flat.dtype))
    status = jnp.where(balanced, Status.OK, Status.STALLED).astype(jnp.int32)
    return state._replace(progress=state.progress._replace(status=status), blind=state.blind & ~balanced)


def judged_for_blindness(flat: Flat, state: Descent) -> Descent:
    """The state, no longer `blind` if its columns far from 0 are harmless, as labels are."""
    return state._replace(blind=stationarity.has_soft_direction(flat, state.point, state.origin.slopes))


def settled(state: Descent, tol: Any) -> Progress:
    """The result of a run. One that diverged goes back to its best point."""
    return driver.settled(state.progress, state.best, state.origin.objective, tol)


def polished(flat: Flat, progress: Progress, tol: Any) -> tuple[Progress, Array]:
    """An `OK` result after a few Newton steps, and whether they found it smooth."""
    penalty, ok = flat.penalty, progress.status == Status.OK

    def advance(number: Any, state: tuple) -> tuple:
        point, old = state
        trial = penalty.within_face(point.params, point.gradient, point.params + old.step)
        there = flat.evaluate(trial)
        new = stationarity.newton(flat, there, jnp.ones_like(trial), lambda _: jnp.inf)
        better = there.finite & (new.gain < old.gain) & (there.objective <= point.objective + old.gain)
        return choose((number == 0) | (ok & better), (there, new), state)

    still = jnp.zeros_like(progress.params)
    start = unexplored(progress.params), Newton(still, progress.objective, still)
    point, newton = lax.fori_loop(0, _POLISHING_STEPS + 1, advance, start)
    tol = jnp.maximum(jnp.asarray(tol, flat.dtype), epsilon(still))
    goal = stationarity.target(flat, point, newton, progress.objective + jnp.inf, tol, True)
    moved = progress._replace(params=point.params, objective=point.objective, risk=point.risk)
    return choose(ok, moved, progress), ok & stationarity.is_enough(newton.gain, goal)
