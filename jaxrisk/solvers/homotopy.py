"""Quasi-Newton steps under `L1` or `Box`. Along a path, their tableau goes on from each scale to the next."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.matrices import inner
from jaxrisk.parts.separable import Separable
from jaxrisk.parts.status import Status
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.problems.moments import Moments
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.tableau import Position, Tableau, Walk, learned, subgradients, walk

# A step that shrinks the residual by this factor leaves nothing for a new Hessian to gain.
_FAST = 0.05
# Multiplications in a matrix product that take as long as a pass spends on one entry.
_PER_ENTRY = 50
_SHORTEST = 1e-3


class Trail(NamedTuple):
    """What one scale leaves to the next."""

    tableau: Tableau
    position: Position
    l1: Array
    """The strengths that the position's subgradient belongs to."""
    sums: tuple[Array, Array, Array]
    """The risk, its steepness and its gradient there."""
    waste: Array
    """The steps that a new Hessian might have saved."""


class _State(NamedTuple):
    progress: Progress
    trail: Trail
    last: Array
    """The step before, if it was a whole one; else 0."""
    length: Array


def trailhead(problem: Problem, params: Array) -> Trail:
    """The trail at `params`, before any pass."""
    zeros, unknown = jnp.zeros(params.size, params.dtype), jnp.full((), jnp.inf, params.dtype)
    # Only on moments is the tableau ever exact. Elsewhere it is a preconditioner, which needs few digits.
    dtype = params.dtype if isinstance(problem, Moments) else jnp.float32
    tableau = Tableau.of(jnp.zeros((params.size,) * 2, params.dtype), 0.0, dtype)
    position = Position(params.reshape(-1), zeros, ~problem.penalty.at_kink(params).reshape(-1))
    return Trail(tableau, position, zeros, (unknown, unknown, jnp.zeros_like(params)), unknown)


def _rows(problem: Problem) -> int:
    return 0 if isinstance(problem, Moments) else problem.design.count


def _is_stale(problem: Problem, trail: Trail) -> Array:
    """Whether slow steps have cost as much as a new tableau does."""
    rows, order = _rows(problem), problem.order
    cost = order * (rows * problem.design.share(True) + 8.0 * trail.position.free.sum())
    return trail.waste * (_PER_ENTRY * (rows / problem.outputs + order)) > cost


def _renewed(problem: Problem, trail: Trail) -> Trail:
    dtype = trail.tableau.matrix.dtype
    hessian = problem.hessian(trail.position.params.reshape(problem.null.params.shape), True, dtype)
    tableau = Tableau.of(problem.with_penalty(hessian), jnp.diagonal(hessian).mean(), dtype)
    return trail._replace(tableau=tableau, waste=jnp.zeros_like(trail.waste))


def _gap(problem: Problem, point: Point, limits: Limits, anyway: Any) -> tuple[Array, Any]:
    """The gap, or +∞ while it is sure to be too large; and whether that took passes."""
    if not problem.design.intercept:
        return certificate.shrunk_gap(problem, point), False
    if isinstance(problem, Moments):
        # As `shrunk_gap`, but from one row of the matrix.
        slope, row = point.gradient[-1], problem.matrix[-1]
        gradient = point.gradient - slope / row[-1] * row
        return certificate.dual_gap(problem, point, slope**2 / row[-1] / 2, gradient) + point.rounding, False
    hoped = certificate.dual_gap(problem, point, 0.0, point.gradient.at[..., -1].set(0))
    due = (hoped <= driver.target(problem, point, limits)) | anyway
    return update_if(
        due, lambda _: certificate.shrunk_gap(problem, point), jnp.full_like(hoped, jnp.inf)
    ), due


def _step(problem: Problem, limits: Limits, state: _State) -> _State:
    shape, penalty = problem.null.params.shape, problem.penalty.map(jnp.ravel)
    old, fresh = state.progress, _is_stale(problem, state.trail)
    trail = update_if(fresh, functools.partial(_renewed, problem), state.trail)
    params, subgradient, free = trail.position
    subgradient = jnp.where(trail.l1 > 0, subgradient / trail.l1 * penalty.l1, subgradient)
    here = Position(params, jnp.clip(subgradient, *subgradients(penalty, params)), free)
    start = problem.point(params.reshape(shape), *trail.sums)
    residual = start.gradient.reshape(-1) + here.subgradient
    moving = start.finite & (old.steps < limits.max_steps)

    tableau, rates = learned(trail.tableau, jnp.where(moving, residual, 0), jnp.where(fresh, 0, state.last))
    length = jnp.where(moving, state.length, 0)
    tableau, there, _, left, _ = walk(penalty, Walk(tableau, here, rates, length))
    point = problem.evaluate(there.params.reshape(shape))
    remaining = point.gradient.reshape(-1) + there.subgradient
    taken = ~moving | (left == 0) & point.finite & (point.objective <= start.objective + start.rounding)
    rate = jnp.sqrt(inner(remaining, remaining) / inner(residual, residual))
    stagnant = moving & ~(rate < 0.7) & (jnp.abs(start.objective - point.objective) <= start.rounding)
    stagnant &= state.length == 1
    waste = jnp.where(moving & ~stagnant, jnp.clip(1 - jnp.log(rate) / jnp.log(_FAST), 0, 1), 0)
    position, point = choose(taken, (there, point), (here, start))
    sums = point.risk, point.steepness, point.gradient - 2 * problem.penalty.l2 * point.params
    trail = Trail(
        tableau, position, penalty.l1, sums, jnp.where(taken & (waste >= 0), trail.waste + waste, jnp.inf)
    )

    progress = old._replace(steps=old.steps + moving).moved_to(problem, point)
    gap, read = _gap(problem, point, limits, stagnant | (progress.steps >= limits.max_steps))
    passes = 1 + (fresh + 2 * read) * problem.design.share(True) if _rows(problem) else 0
    progress = progress.with_gap(gap)._replace(passes=(old.passes + passes).astype(old.passes.dtype))
    progress = progress.ending(~point.finite, driver.failure(point))
    progress = progress.ending(driver.is_close(problem, point, progress.gap, limits, stagnant), Status.OK)
    length = jnp.where(taken, jnp.minimum(2 * state.length, 1), state.length / jnp.where(fresh, 4, 1))
    progress = progress.ending((stagnant & fresh | (length < _SHORTEST)) & (limits.tol > 0), Status.STALLED)
    renew = stagnant & ~fresh & (progress.status == driver.RUNNING)
    trail = trail._replace(waste=jnp.where(renew, jnp.inf, trail.waste))
    return _State(progress, trail, jnp.where(state.length == 1, position.params - params, 0), length)


def homotopy(problem: Problem, trail: Trail, progress: Progress, limits: Limits) -> tuple[Progress, Trail]:
    """Go on from the `trail` of another penalty. Outputs must not share their Hessian."""
    start = problem.point(trail.position.params.reshape(progress.params.shape), *trail.sums)
    progress = progress._replace(objective=start.objective).recorded()
    state = _State(progress, trail, jnp.zeros_like(trail.l1), jnp.ones_like(trail.waste))
    return driver.drive(functools.partial(_step, problem, limits), state, limits)[:2]


class Course(NamedTuple):
    """What one scale leaves to the next, where the tableau is exact."""

    state: Walk
    scale: Array


def set_course(problem: Moments, scale: Array) -> Course:
    """The course from the null model to the first `scale` of a penalty without L2."""
    trail = _renewed(problem, trailhead(problem, problem.null.params))
    rates = trail.tableau.rates(problem.evaluate(problem.null.params).gradient)
    return Course(Walk(trail.tableau, trail.position, rates, jnp.ones((), rates.dtype), 0 * rates), scale)


def reckon(penalty: Separable, course: Course, scale: Array) -> tuple[Course, Array]:
    """The minimizer under `penalty`, which is that of the `course` at another `scale`.

    At a minimum the gradient is −σ, so scaling σ by r leaves the residual (r − 1) σ, whose rates the walk
    keeps up to date. That spares the two products with a whole matrix that a step of `homotopy` takes, but
    lets rounding accumulate.
    """
    (tableau, position, rates, left, pull), ratio = course.state, scale / course.scale
    position = position._replace(subgradient=ratio * position.subgradient)
    rates = left * rates + (ratio - 1) * pull
    state = walk(penalty, Walk(tableau, position, rates, 1 + 0 * left, ratio * pull))
    return Course(state, scale), state.position.params


def reckoned(problem: Moments, params: Array, limits: Limits) -> Progress:
    """The verdict on what `reckon` found."""
    point = problem.evaluate(params)
    progress = driver.begin(params, None).moved_to(problem, point)._replace(steps=jnp.int32(1))
    progress = progress.with_gap(_gap(problem, point, limits, True)[0])
    done = (
        driver.is_close(problem, point, progress.gap, limits, True)
        & (limits.tol > 0)
        & (limits.max_steps > 0)
    )
    return progress.ending(done, Status.OK).ending(True, driver.UNSURE)
