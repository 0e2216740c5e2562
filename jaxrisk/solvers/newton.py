"""Newton's method for losses without a kink, sparing with rows and with Hessians.

It starts on a `thin` copy of a few rows, and takes its Hessians from there. Between Hessians, BFGS learns
from the gradients. A turn of the loop reads the rows once, at `State.trial`, so a caller may do the reading.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers import driver
from jaxrisk.solvers.curvature import Model, build_model, newton_goal, secant_update
from jaxrisk.solvers.driver import MISLED, RUNNING, Limits, Progress
from jaxrisk.solvers.line_search import first_order, is_sufficient, shortened, unexplored
from jaxrisk.solvers.newton_state import FAST, Run, State
from jaxrisk.solvers.newton_verdict import concluded, is_broken

# Multiplications of a Hessian that take as long as a pass spends on one entry of x, and on one loss.
_PER_ENTRY = 30
_PER_LOSS = 500
# Side by side, passes are matrix products too, so a Hessian must serve between so many steps, by its order.
_SHARED_AGES = 2, 6
_WARM_TURNS = 10
# Only a step that is this far out has met an exponential. Backing far away from a mere wall, a run crawls.
_OVERFLOW = 1e-30
# After this many rejected steps, or steps of any kind, the thin rows are taken to mislead.
_THIN_FAILURES = 4
_THIN_STEPS = 30
# How much of the last step's shortfall to expect again. On five logistic fits, 2 to 4 saved a step or two.
_STRETCH = 3


def _wants_model(run: Run, old: State, point: Point, improved: Array | None) -> Any:
    """Buy a Hessian once slow steps have cost as much as it does."""
    problem, design = run.problem, run.problem.design
    if problem.loss.quadratic:
        return old.gain == jnp.inf
    if run.tiny:
        return ~old.polishing
    thinner = 1.0 if old.warm_turns is None else jnp.where(old.warming, 1.0, run.share)
    price = thinner * problem.order**2 / (_PER_ENTRY * design.row_cost + _PER_LOSS * problem.outputs)
    # Side by side, all lanes pay for a Hessian that one of them wants.
    shared = min(_SHARED_AGES[0] + problem.order // 8, _SHARED_AGES[1])
    wanted = old.age + 1 >= (price if design.lanes == 1 else jnp.maximum(price, shared))
    if improved is not None:
        gain = -first_order(problem, point, newton_goal(problem, old.model, improved, point))
        # Fresh or not, a Hessian of few rows is only so good.
        fast = jnp.maximum(FAST, 3 * problem.order / design.count * (1 / thinner - 1))
        # At the present rate, the goal may be reached for less than the price.
        ahead = gain * jnp.minimum(gain / old.gain, 1) ** jnp.floor(price)
        wanted &= (gain > fast * old.gain) & (
            ahead / 2 > run.share * driver.target(problem, point, run.limits)
        )
    return wanted | (old.age < 0)


def _stretched(run: Run, old: State, point: Point, hindsight: Array, gain: Array) -> Array:
    """The length of a fresh Newton step. Where curvature fades along the way, a length of 1 falls short."""
    loss = run.problem.loss
    bend = (old.length * (old.length - 1) - hindsight / old.gain) / old.length**3
    stretch = jnp.where(old.start.rounding > 0, _STRETCH * bend * jnp.sqrt(gain / old.gain), 0)
    if run.from_null and loss.curvature and run.problem.outputs == 1:
        # For two Gaussian classes, the best logistic model is the first step divided by 1 − gain.
        stretch = jnp.where(old.gain == jnp.inf, gain / point.objective, stretch)
    return 1 + jnp.where(stretch > 0, jnp.minimum(stretch, 1), 0)


def _moved(run: Run, old: State, point: Point, hindsight: Array) -> State:
    """Accept `point`, and plan the next step."""
    problem, progress = run.problem, old.progress
    progress = progress._replace(steps=progress.steps + (old.gain < jnp.inf)).moved_to(problem, point)
    progress = progress.ending(~point.finite, driver.failure(point))
    progress = progress if old.warm_turns is None else choose(old.warming, old.progress, progress)
    old = old._replace(age=jnp.where((old.length < 0.1) & (old.gain > old.start.rounding), -1, old.age))
    improved = None if old.improved is None else secant_update(old.improved, old.start, point, old.length)

    def rebuild(_: tuple) -> tuple:
        model = build_model(run.curved, point, run.dtype, damped=run.patient, full_rank=old.model.full_rank)
        return model, None if improved is None else model.matrix

    fresh = _wants_model(run, old, point, improved)
    model, improved = update_if(fresh & (old.progress.status == RUNNING), rebuild, (old.model, improved))
    goal = newton_goal(problem, model, model.matrix if improved is None else improved, point)
    gain = jnp.fmin(jnp.maximum(-first_order(problem, point, goal), 0), jnp.finfo(goal.dtype).max)
    length = jnp.ones_like(gain)
    if not (run.patient or problem.loss.quadratic):
        length = jnp.where(fresh, _stretched(run, old, point, hindsight, gain), 1)
    passes, age = progress.passes + fresh * run.passes(run.share), jnp.where(fresh, 0, old.age + 1)
    progress = progress._replace(passes=passes, full_rank=model.full_rank)
    return concluded(run, old, State(progress, point, goal, length, gain, model, improved, age, *old[-3:]))


def _warmed(run: Run, state: State, turns: Array) -> State:
    """End the warm-up when it has done what it can. Its end is then a trial against the null model."""
    point, progress = state.start, state.progress
    broken = is_broken(run, state.model) | ~point.finite
    # The thin rows' own minimum is about this far from the true one, so there is no use in getting nearer.
    enough = state.gain <= run.problem.order / run.curved.design.count * point.objective
    leaving = (turns > 0) & (enough | broken | (turns == 1))
    end = state._replace(
        start=unexplored(progress.params, progress.objective),
        goal=jnp.where(broken | (state.length < 1), point.params, state.trial),
        length=jnp.ones_like(state.length),
        age=jnp.where(broken, -1, state.age),
    )
    return choose(leaving, end, state)._replace(warm_turns=jnp.where(leaving, 0, jnp.maximum(turns - 1, 0)))


def _advance(run: Run, old: State, point: Point) -> State:
    """One turn, given the `point` at the state's trial."""
    problem, start, length = run.problem, old.start, old.length
    predicted = first_order(problem, start, point.params)
    hindsight = first_order(problem, point._replace(params=start.params), point.params)
    accepted = (length == 0) | is_sufficient(start, point, predicted, hindsight)
    hopeless = ~(jnp.abs(predicted) > start.rounding) & (length < 1) | (start.rounding == 0)
    shorter = jnp.where(
        hopeless, 0, shortened(length, predicted, point.objective - start.objective, _OVERFLOW)
    )
    passes = old.progress.passes + run.passes(jnp.where(old.warming, run.share, 1))
    old = old._replace(progress=old.progress._replace(passes=passes))
    state = old._replace(length=shorter)
    if old.failures is not None:
        state = state._replace(failures=old.failures + ((length >= 1) & (old.age == 0) & ~old.warming))
    state = update_if(accepted, lambda _: _moved(run, old, point, hindsight), state)
    if state.failures is not None:
        steps = state.progress.steps
        misled = ((state.failures >= _THIN_FAILURES) | (steps >= _THIN_STEPS)) & (
            steps < run.limits.max_steps
        )
        state = state._replace(progress=state.progress.ending(misled, MISLED))
    return state if old.warm_turns is None else _warmed(run, state, old.warm_turns)


def _turn(run: Run, state: State, sums: tuple | None = None) -> State:
    """Read the rows that the state asks for, unless they are all rows and their `sums` are given."""
    trial = state.trial
    if state.warm_turns is not None:
        sums = sums or update_if(~state.warming, lambda _: run.problem.sums(trial), state.blank_sums)
        sums = update_if(state.warming, lambda _: run.curved.sums(trial), sums)
    return _advance(
        run, state, run.problem.evaluate(trial) if sums is None else run.problem.point(trial, *sums)
    )


def begin(run: Run, progress: Progress) -> State:
    """The state that goes on from `progress`."""
    params, zero = progress.params, jnp.zeros((), jnp.int32)
    start, matrix = unexplored(params), jnp.zeros((run.problem.order,) * 2, params.dtype)
    warm = run.thin is not None and run.from_null
    return State(
        progress=progress,
        start=start,
        goal=params,
        length=start.risk,
        gain=start.objective,
        model=Model(params, matrix, start.risk, progress.full_rank),
        improved=matrix if run.secant else None,
        age=zero - 1,
        polishing=jnp.array(False),
        warm_turns=(run.limits.max_steps > progress.steps) * jnp.int32(_WARM_TURNS) if warm else None,
        failures=None if run.thin is None else zero,
    )


def resume(run: Run, state: State, sums: tuple) -> State:
    """Go on, given all rows' `sums` at the trial, until they are needed at another one."""

    def turn(carry: tuple) -> tuple:
        state = driver.checked(_turn(run, carry[0], sums), run.limits)
        return state, state.warming & (state.progress.status == RUNNING)

    return lax.while_loop(lambda carry: carry[1], turn, (state, state.progress.status == RUNNING))[0]


def solve(run: Run, progress: Progress) -> Progress:
    """Go on from `progress` to the end, which may be `MISLED`."""
    return driver.drive(functools.partial(_turn, run), begin(run, progress), run.limits).progress


def newton(problem: Problem, progress: Progress, limits: Limits, *, patient: bool) -> Progress:
    """`solve`, going on without the subset if that misleads."""
    run = Run.of(problem, limits, patient=patient)
    progress = solve(run, progress)
    if run.thin is None:
        return progress
    whole = run._replace(thin=None, limits=limits._replace(chunk=None))
    return update_if(
        progress.status == MISLED, lambda p: solve(whole, p._replace(status=jnp.int32(RUNNING))), progress
    )
