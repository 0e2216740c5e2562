"""Newton's method for smooth, well-conditioned problems, sparing with rows, Hessians and compiled kernels.

It starts on a `thin` copy of a few rows, and takes all its Hessians from there. Between Hessians, BFGS
learns from the gradients. A turn of the loop reads the rows once, at `State.trial`, so a caller may do the
reading itself. Whatever the method cannot prove, it leaves to a more careful one.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import any_lane, choose, update_if
from jaxrisk.parts.matrices import epsilon, totals
from jaxrisk.parts.status import Status
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.problems.moments import Moments
from jaxrisk.solvers import driver
from jaxrisk.solvers.curvature import Model, build_model, is_tiny, newton_step, secant_update
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.line_search import is_sufficient, shortened, unexplored

MISLED = -4
"""The status of a run whose thin rows do not stand for all."""

# Multiplications of a Hessian that take as long as a pass spends on one entry of x, and on one loss.
_PER_ENTRY = 50
_PER_LOSS = 500
# A step that shrinks the predicted gain by less than this factor calls for a new Hessian.
_FAST = 0.03
_SHARED_AGE = 2
_WARM_TURNS = 10
# After this many rejected steps, or steps of any kind, the thin rows are taken to mislead.
_THIN_FAILURES = 4
_THIN_STEPS = 30
# How much of the last step's shortfall to expect again. On five logistic fits, 2 to 4 saved a step or two.
_STRETCH = 3


class Run(NamedTuple):
    """What is settled before the loop."""

    problem: Problem
    thin: Problem | None
    limits: Limits
    from_null: bool = False
    """Whether the run starts at the null model, and knows its objective."""

    @property
    def curved(self) -> Problem:
        """The rows that Hessians and proofs read."""
        return self.thin or self.problem

    @property
    def share(self) -> float:
        """Which part of all rows those are."""
        return self.curved.design.count / self.problem.design.count

    @property
    def secant(self) -> bool:
        """Whether BFGS updates serve between Hessians, which then need few digits."""
        return not (is_tiny(self.problem) or self.problem.loss.quadratic)

    def passes(self, share: Any) -> Any:
        """What reading this `share` of the rows counts for."""
        return jnp.float32(0 if isinstance(self.problem, Moments) else share)


class State(NamedTuple):
    """A run between two readings of the rows."""

    progress: Progress
    start: Point
    step: Array
    length: Array
    gain: Array
    """What the whole step would gain to first order: twice the distance from the minimum."""
    model: Model
    improved: Array | None
    """The model's matrix after BFGS updates."""
    age: Array
    """Steps since the model was built; negative if it must be built anew."""
    polishing: Any
    """Whether the gap is small enough, and the next step is only for the digits of the parameters."""
    warm_turns: Array | None
    """How many more turns may read the thin rows alone."""
    failures: Array | None

    @property
    def trial(self) -> Array:
        """Where to read the rows next."""
        return self.start.params + self.length * self.step

    @property
    def warming(self) -> Any:
        """Whether those are the thin rows."""
        return np.False_ if self.warm_turns is None else self.warm_turns > 0


def _wants_model(run: Run, old: State, point: Point, improved: Array | None) -> Any:
    """Buy a Hessian once slow steps have cost as much as it does."""
    problem, design = run.problem, run.problem.design
    if problem.loss.quadratic:
        return old.age < 0
    if improved is None:
        return ~old.polishing
    thinner = 1.0 if old.warm_turns is None else jnp.where(old.warming, 1.0, run.share)
    price = thinner * problem.order**2 / (_PER_ENTRY * design.row_cost + _PER_LOSS * problem.outputs)
    # Side by side, all lanes pay for a Hessian that one of them wants.
    price = price if design.lanes == 1 else jnp.maximum(price, _SHARED_AGE)
    # Fresh or not, a Hessian of few rows is only so good.
    fast = jnp.maximum(_FAST, 3 * problem.order / design.count * (1 / thinner - 1))
    slow = newton_step(problem, improved, point)[1] > fast * old.gain
    return (old.age + 1 >= price) & slow | (old.age < 0)


def _is_broken(run: Run, model: Model) -> Array:
    """Whether the problem is too ill-conditioned for this method."""
    # Moments allow no refinement, so their first step must be good to several digits.
    trusted = epsilon(model.error) ** (1 / 3) if isinstance(run.problem, Moments) else certificate.TRUSTED
    return ~(model.error <= trusted) | ~model.full_rank & run.problem.has_free_columns


def _judged(run: Run, state: State, stagnant: Array, running_off: Array) -> State:
    """The state after a try for a certificate."""
    problem, point, model, progress = run.curved, state.start, state.model, state.progress
    step = newton_step(problem, model.matrix, point)[0] if run.secant else state.step
    anchor = model.anchor if run.secant else point.params
    gap = certificate.newton_gap(problem, point, anchor, step, model.error)
    exists = gap < jnp.inf
    gap = jnp.fmin(gap + point.rounding, progress.gap)
    done = driver.is_close(problem, point, gap, run.limits, stagnant)
    done &= exists | ~jnp.asarray(problem.may_separate)
    progress = progress._replace(gap=gap, exists=exists, passes=progress.passes + run.passes(run.share))
    if is_tiny(problem) and run.thin is None:
        # Where a pass costs next to nothing, one more step about doubles the digits of the parameters.
        state = state._replace(polishing=done & ~stagnant & (progress.steps < run.limits.max_steps))
    failed, fresh = ~done & (stagnant | ~exists), (state.age == 0) | problem.loss.quadratic
    progress = progress.ending(done & ~state.polishing, Status.OK)
    progress = progress.ending(failed & fresh & running_off, driver.UNSURE)
    progress = progress.ending(failed & fresh & stagnant, driver.UNSURE if run.thin is None else MISLED)
    return state._replace(progress=progress, age=jnp.where(failed & ~fresh, -1, state.age))


def _concluded(run: Run, old: State, state: State) -> State:
    """Decide whether to stop at the state's point."""
    problem, limits, design = run.problem, run.limits, run.problem.design
    point, gain, progress = state.start, state.gain, state.progress
    stuck = (old.length == 0) & (old.start.rounding > 0)
    slowed = (gain >= 0.7 * old.gain) | (gain <= epsilon(gain) * point.rounding)
    stagnant = stuck | (gain <= point.rounding) & slowed
    # With so little left to gain, and that slowly, any separated row is extreme by now.
    running_off = (gain * design.count <= certificate.extreme_room(point) / 2) & (gain > _FAST * old.gain)
    running_off &= problem.may_separate
    # Least squares on few rows is refined to the last digit.
    target = 0.0 if problem.loss.quadratic and is_tiny(problem) else driver.target(problem, point, limits)
    last = progress.steps >= limits.max_steps
    due = (gain / 2 <= target * run.share) | (progress.gap <= target) | stagnant | running_off
    due = due & (limits.tol > 0) | last
    progress = progress.ending(old.polishing & (limits.tol > 0), Status.OK)
    progress = progress.ending(_is_broken(run, state.model) & ~old.warming, driver.UNSURE)
    running = progress.status == driver.RUNNING
    if design.lanes > 1:
        # A certificate for one lane costs as much as for all, so each waits for the others.
        due &= ~any_lane(running & ~due) | stagnant | last
    due &= running & ~old.warming
    return update_if(due, lambda s: _judged(run, s, stagnant, running_off), state._replace(progress=progress))


def _stretched(run: Run, old: State, point: Point, slope: Array, gain: Array) -> Array:
    """The length of a fresh Newton step. Where curvature fades along the way, a length of 1 falls short."""
    loss = run.problem.loss
    if loss.quadratic:
        return jnp.ones_like(gain)
    bend = (old.length - 1 - slope / old.gain) / old.length**2
    stretch = jnp.where(old.start.rounding > 0, _STRETCH * bend * jnp.sqrt(gain / old.gain), 0)
    if run.from_null and loss.curvature and run.problem.outputs == 1:
        # For two Gaussian classes, the best logistic model is the first step divided by 1 − gain.
        stretch = jnp.where(old.gain == jnp.inf, gain / point.objective, stretch)
    return 1 + jnp.where(stretch > 0, jnp.minimum(stretch, 1), 0)


def _moved(run: Run, old: State, point: Point, slope: Array) -> State:
    """Accept `point`, and plan the next step."""
    problem, progress = run.problem, old.progress
    progress = progress._replace(steps=progress.steps + (old.gain < jnp.inf)).moved_to(problem, point)
    progress = progress.ending(~point.finite, driver.failure(point))
    progress = progress if old.warm_turns is None else choose(old.warming, old.progress, progress)
    misled = (old.length < 0.1) & (old.gain > old.start.rounding) & (not problem.loss.quadratic)
    old = old._replace(age=jnp.where(misled, -1, old.age))
    improved = None if old.improved is None else secant_update(old.improved, old.start, point, old.length)

    def rebuild(_: tuple) -> tuple:
        dtype = jnp.float32 if run.secant else problem.design.dtype
        model = build_model(run.curved, point, False, dtype, damped=False, full_rank=old.model.full_rank)
        return model, None if improved is None else model.matrix

    fresh = _wants_model(run, old, point, improved) & (old.progress.status == driver.RUNNING)
    model, improved = update_if(fresh, rebuild, (old.model, improved))
    step, gain = newton_step(problem, model.matrix if improved is None else improved, point)
    gain = jnp.fmin(gain, jnp.finfo(gain.dtype).max)
    length = jnp.where(fresh, _stretched(run, old, point, slope, gain), 1)
    progress = progress._replace(
        passes=progress.passes + fresh * run.passes(run.share), full_rank=model.full_rank
    )
    age = jnp.where(fresh, 0, old.age + 1)
    state = State(progress, point, step, length, gain, model, improved, age, *old[-3:])
    return _concluded(run, old, state)


def _warmed(run: Run, state: State, turns: Array) -> State:
    """End the warm-up when it has done what it can. Its end is then a trial against the null model."""
    point, progress = state.start, state.progress
    broken = _is_broken(run, state.model) | ~point.finite
    # The thin rows' own minimum is about this far from the true one, so there is no use in getting nearer.
    enough = state.gain <= run.problem.order / run.curved.design.count * point.objective
    leaving = (turns > 0) & (enough | broken | (turns == 1))
    goal = jnp.where(broken | (state.length < 1), point.params, state.trial)
    end = state._replace(
        start=unexplored(progress.params, progress.objective),
        step=goal - progress.params,
        length=jnp.ones_like(state.length),
        age=jnp.where(broken, -1, state.age),
    )
    return choose(leaving, end, state)._replace(warm_turns=jnp.where(leaving, 0, jnp.maximum(turns - 1, 0)))


def advance(run: Run, old: State, point: Point) -> State:
    """One turn, given the `point` at the state's trial."""
    start, length = old.start, old.length
    (slope,) = totals(point.gradient * old.step)
    predicted = jnp.where(start.rounding > 0, -length * old.gain, 0)
    accepted = (length == 0) | is_sufficient(start, point, predicted, length * slope)
    hopeless = ~(-predicted > start.rounding) & ((length < 1) | (start.rounding == 0))
    shorter = jnp.where(hopeless, 0, shortened(length, predicted, point.objective - start.objective))
    passes = old.progress.passes + run.passes(jnp.where(old.warming, run.share, 1))
    old = old._replace(progress=old.progress._replace(passes=passes))
    state = old._replace(length=shorter)
    if old.failures is not None:
        state = state._replace(failures=old.failures + ((length == 1) & (old.age == 0) & ~old.warming))
    state = update_if(accepted, lambda _: _moved(run, old, point, slope), state)
    if state.failures is not None:
        misled = (state.failures >= _THIN_FAILURES) | (state.progress.steps >= _THIN_STEPS)
        going = state.progress.steps < run.limits.max_steps
        state = state._replace(progress=state.progress.ending(misled & going, MISLED))
    return state if old.warm_turns is None else _warmed(run, state, old.warm_turns)


def begin(run: Run, progress: Progress) -> State:
    """The state that goes on from `progress`."""
    params, zero, no = progress.params, jnp.zeros((), jnp.int32), jnp.array(False)
    start, matrix = unexplored(params), jnp.zeros((run.problem.order,) * 2, params.dtype)
    warm = (run.limits.max_steps > progress.steps) * jnp.int32(_WARM_TURNS)
    return State(
        progress=progress,
        start=start,
        step=start.gradient,
        length=start.risk,
        gain=start.objective,
        model=Model(params, matrix, start.risk, no, progress.full_rank),
        improved=matrix if run.secant else None,
        age=zero - 1,
        polishing=no,
        warm_turns=warm if run.thin and run.from_null else None,
        failures=zero if run.thin else None,
    )


def _turn(run: Run, state: State, sums: tuple | None = None) -> State:
    """Read the rows that the state asks for, unless they are all rows and their `sums` are given."""
    trial = state.trial
    if state.warm_turns is not None:
        if sums is None:
            empty = state.start.risk, state.start.steepness, state.start.gradient
            sums = update_if(~state.warming, lambda _: run.problem.sums(trial), empty)
        sums = update_if(state.warming, lambda _: run.curved.sums(trial), sums)
    point = run.problem.evaluate(trial) if sums is None else run.problem.point(trial, *sums)
    return advance(run, state, point)


def resume(run: Run, state: State, sums: tuple) -> State:
    """Go on, given all rows' `sums` at the trial, until they are needed at another one."""

    def turn(carry: tuple) -> tuple:
        state = driver.checked(_turn(run, carry[0], sums), run.limits)
        return state, state.warming & (state.progress.status == driver.RUNNING)

    return lax.while_loop(lambda carry: carry[1], turn, (state, state.progress.status == driver.RUNNING))[0]


def solve(run: Run, progress: Progress) -> Progress:
    """Go on from `progress` to the end."""
    return driver.drive(functools.partial(_turn, run), begin(run, progress), run.limits).progress
