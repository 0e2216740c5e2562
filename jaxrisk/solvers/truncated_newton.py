"""Newton steps found by conjugate gradients, for sparse rows under `L2`.

Such rows may have fewer entries than a history of L-BFGS has numbers. This keeps five vectors of parameters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.matrices import inner
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.status import Status
from jaxrisk.passes.batch import Batch
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem, per_row
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.line_search import search, unexplored

# Iterations end when the last one gained less than this part of their mean gain. 0.15 to 0.5 did about alike.
_FORCING = 0.2
# The part of the Hessian's diagonal in the preconditioner. 0.1 to 1 did about alike; less was slower.
_DIAGONAL = 0.3
_MOST_ITERATIONS = 250
# Steps in a row, with no gain beyond rounding and no smaller gap, that mark the end.
_PATIENCE = 3


class _State(NamedTuple):
    progress: Progress
    point: Point
    least: Array
    """The least gap that the gradient has promised."""
    idle: Array


def _newton_step(problem: Problem, point: Point) -> tuple[Array, Array]:
    """An approximate Newton step, and the iterations that it took."""
    design, l2 = problem.design, 2 * problem.penalty.l2
    curvatures = design.map(
        lambda batch: problem.curvatures(problem.actions(batch, point.params), batch.labels),
        work=problem.outputs,
    )
    # Where every row is on a straight piece of its loss, the steps still need a length.
    floor = jnp.finfo(l2.dtype).eps ** 0.5 * problem.null.curvature + 1e-3 * point.steepness * problem.attains
    curved = design.replace(values=curvatures)

    def moments(batch: Batch) -> Array:
        mean = batch.values[0].reshape(len(batch.weights), -1).mean(axis=1)
        return batch._replace(weights=batch.weights * (mean + floor)).moments()

    first, second, _ = curved.sum(moments)
    # Centering the columns by this curvature parts the intercept from them.
    centers = (first / second[-1]).at[-1].set(0) if design.intercept else jnp.zeros_like(first)
    diagonal = l2 + jnp.broadcast_to(_DIAGONAL * jnp.maximum(second - first * centers, 0), l2.shape)
    reciprocal = jnp.where(diagonal > 0, 1 / diagonal, 0)

    def precondition(residual: Array) -> Array:
        scaled = reciprocal * (residual - jnp.multiply.outer(residual[..., -1], centers))
        return scaled.at[..., -1].add(-matmul(scaled, centers))

    def product(vector: Array) -> Array:
        def term(batch: Batch) -> Array:
            bends, coupling = batch.values
            change = problem.curved(bends, coupling, batch.times(vector))
            return batch.pull(per_row(batch.weights, change) * change)

        intercepts = jnp.zeros_like(vector).at[..., -1].set(floor * design.intercept)
        return curved.sum(term, work=problem.outputs) + (l2 + intercepts) * vector

    def iterate(state: tuple) -> tuple:
        step, residual, direction, size, total, _, count = state
        bent = product(direction)
        length = jnp.nan_to_num(size / inner(direction, bent), posinf=0, neginf=0)
        residual -= length * bent
        scaled = precondition(residual)
        smaller, gain = inner(residual, scaled), length * size
        step, direction = step + length * direction, scaled + smaller / size * direction
        return step, residual, direction, smaller, total + gain, gain, count + 1

    def going(state: tuple) -> Array:
        *_, size, total, gain, count = state
        return (size > 0) & (count < _MOST_ITERATIONS) & ((count == 0) | (count * gain > _FORCING * total))

    gradient = point.gradient
    gradient = gradient - gradient.mean(axis=0, keepdims=True) if problem.loss.shift_invariant else gradient
    direction, zero = precondition(-gradient), jnp.zeros_like(point.risk)
    start = 0 * gradient, -gradient, direction, -inner(gradient, direction), zero, zero, jnp.int32(0)
    step, *_, count = lax.while_loop(going, iterate, start)
    return step - step.mean(axis=0, keepdims=True) if problem.loss.shift_invariant else step, count


def truncated_newton(problem: Problem, progress: Progress, limits: Limits) -> Progress:
    """Go on from `progress`."""

    def step(state: _State) -> _State:
        start, old, first = state.point, state.progress, state.least == jnp.inf
        move, count = update_if(
            ~first, lambda _: _newton_step(problem, start), (0 * old.params, jnp.int32(0))
        )
        point, _, trials = search(problem, start, lambda length: start.params + length * move)
        progress = old._replace(steps=old.steps + ~first, passes=old.passes + trials + count + ~first)
        progress = progress.moved_to(problem, point).ending(~point.finite, driver.failure(point))
        balanced = point.gradient.at[..., -1].multiply(not problem.design.intercept)
        promised = certificate.dual_gap(problem, point, 0.0, balanced)
        gained = (promised < state.least / 2) | (old.objective - point.objective > point.rounding)
        idle = jnp.where(gained, 0, state.idle + 1)
        due = ((promised <= driver.target(problem, point, limits)) | (idle > 0)) & (limits.tol > 0)
        due |= progress.steps >= limits.max_steps
        gap = update_if(due, lambda _: certificate.shrunk_gap(problem, point), progress.gap)
        progress = progress.with_gap(gap)._replace(passes=progress.passes + due)
        progress = progress.ending(driver.is_close(problem, point, progress.gap, limits, idle > 0), Status.OK)
        progress = progress.ending((idle >= _PATIENCE) & (limits.tol > 0), Status.STALLED)
        least = jnp.fmin(jnp.fmin(promised, state.least), jnp.finfo(promised.dtype).max)
        return _State(progress, point, least, idle)

    point = unexplored(progress.params)
    return driver.drive(step, _State(progress, point, point.objective, jnp.int32(0)), limits).progress
