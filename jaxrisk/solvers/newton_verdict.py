"""When Newton's method tries for a certificate, and when it stops."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import any_lane, update_if
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.status import Status
from jaxrisk.problems import certificate
from jaxrisk.problems.moments import Moments
from jaxrisk.solvers import driver
from jaxrisk.solvers.curvature import Model, damped_proof, newton_goal
from jaxrisk.solvers.newton_state import FAST, Run, State

_NEAR_ROUNDING = 64


def is_broken(run: Run, model: Model) -> Any:
    """Whether the problem is too ill-conditioned for a run that is not patient."""
    if run.patient:
        return np.False_
    # Moments allow no refinement, so their first step must be good to several digits.
    trusted = epsilon(model.error) ** (1 / 3) if isinstance(run.problem, Moments) else certificate.TRUSTED
    return ~(model.error <= trusted) | ~model.full_rank & run.problem.has_free_columns


def _judged(run: Run, state: State, stagnant: Array, running_off: Any) -> State:
    """The state after a try for a certificate."""
    problem, point, model, progress = run.curved, state.start, state.model, state.progress
    goal = newton_goal(problem, model, model.matrix, point) if run.secant else state.goal
    if run.patient:
        gap, exists, settled = damped_proof(problem, point, model, goal)
    else:
        anchor = point.params if run.tiny else model.anchor
        gap = certificate.newton_gap(problem, point, anchor, goal - point.params, model.error)
        exists = gap < jnp.inf
    gap = jnp.fmin(gap + point.rounding, progress.gap)
    done = driver.is_close(problem, point, gap, run.limits, stagnant)
    done &= exists | run.separated | ~jnp.asarray(problem.may_separate) | (run.patient and settled | stagnant)
    if run.patient:
        height = certificate.trivial_gap(problem, point)
        # A price for rounding that nears the whole objective cannot say how far off the minimum is.
        vague = done & (gap > driver.target(problem, point, run.limits)) & (_NEAR_ROUNDING * gap > height)
        gap = jnp.where(vague, jnp.maximum(gap, height + point.rounding), gap)
        negligible = certificate.is_negligible(problem, height)
        if problem.design.lanes > 1:
            # Lanes take their rounding from the null model of all, so such a one must go on alone.
            done &= ~vague
        # With next to no loss left, the Hessian hides the rows that run off further.
        done |= negligible & (height <= run.limits.tol / 100 * problem.null.risk) & (not problem.attains)
    progress = progress._replace(gap=gap, exists=exists, passes=progress.passes + run.passes(run.share))
    if run.tiny:
        # Where a pass costs next to nothing, one more step about doubles the digits of the parameters.
        state = state._replace(polishing=done & ~stagnant & (progress.steps < run.limits.max_steps))
    failed = ~done & (stagnant | (not run.patient and ~exists))
    fresh = (state.age == 0) | problem.loss.quadratic
    progress = progress.ending(done & ~state.polishing, Status.OK)
    progress = progress.ending(failed & fresh & running_off, driver.UNSURE)
    progress = progress.ending(
        failed & fresh & stagnant, driver.UNSURE if run.thin is None else driver.MISLED
    )
    return state._replace(progress=progress, age=jnp.where(failed & ~fresh, -1, state.age))


def concluded(run: Run, old: State, state: State) -> State:
    """Decide whether to stop at the state's point."""
    problem, limits, design = run.problem, run.limits, run.problem.design
    point, gain, progress = state.start, state.gain, state.progress
    slowed = (gain >= 0.7 * old.gain) | (gain <= epsilon(gain) * point.rounding)
    stagnant = (old.length == 0) & (old.start.rounding > 0) | (gain <= point.rounding) & slowed
    running_off: Any = False
    if not (run.patient or problem.attains):
        # With so little left to gain, and that slowly, any separated row is extreme by now.
        running_off = (gain * design.count <= certificate.extreme_room(point) / 2) & (gain > FAST * old.gain)
        running_off &= problem.may_separate
    # Least squares on few rows is refined to the last digit.
    target = 0.0 if problem.loss.quadratic and run.tiny else driver.target(problem, point, limits)
    last = progress.steps >= limits.max_steps
    due = (gain / 2 <= target * run.share) | (progress.gap <= target) | stagnant | running_off
    # Once rounding spoils a singular model's steps, it may spoil every later proof.
    due |= run.patient and (old.length < 1) & (old.gain <= _NEAR_ROUNDING * point.rounding)
    # A quadratic loss is its own model, so a small gain is all that is left.
    due |= run.patient and problem.loss.quadratic and gain <= _NEAR_ROUNDING * point.rounding
    due = due & (limits.tol > 0) | last
    progress = progress.ending(old.polishing & (limits.tol > 0), Status.OK)
    progress = progress.ending(is_broken(run, state.model) & ~old.warming, driver.UNSURE)
    running = progress.status == driver.RUNNING
    if design.lanes > 1:
        # A certificate for one lane costs as much as for all, so each waits for the others.
        due &= ~any_lane(running & ~due) | stagnant | last
    due &= running & ~old.warming
    return update_if(due, lambda s: _judged(run, s, stagnant, running_off), state._replace(progress=progress))
