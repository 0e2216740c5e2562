"""Quadratic models for Newton's method: building one, improving it from gradients, and minimizing it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.matrices import (
    add_diagonal,
    epsilon,
    equilibrated,
    inner,
    inverse_factor,
    totals,
    with_least_damping,
)
from jaxrisk.parts.precision import matmul
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import HESSIAN_ROUNDING, Point, Problem
from jaxrisk.problems.whitening import shows_full_rank
from jaxrisk.solvers.active_set import face_solver, minimize_quadratic
from jaxrisk.solvers.line_search import first_order

# A damped model promises at most this many times what there is to gain.
_BOLDEST = 100
# Large parameters raise the rounding floor far above what a mended step proves: about this many roundings.
_MENDED_ROUNDING = 64


class Model(NamedTuple):
    """The curvature at `anchor`. Under a smooth penalty `matrix` is W, with WᵀW the inverse Hessian."""

    anchor: Array
    matrix: Array
    error: Array
    """The relative error of a Newton step."""
    full_rank: Array


def _typical_curvature(problem: Problem, point: Point, hessian: Array) -> Array:
    """What counts as curvature, as opposed to rounding, in any standardized coordinate."""
    if problem.attains:
        return problem.null.curvature
    return jnp.maximum(jnp.diagonal(hessian).mean(), point.steepness / problem.outputs)


def _restraint(problem: Problem, point: Point) -> Array:
    """Curvature to add where the loss is all but straight. It vanishes as the gradient's square."""
    slope = problem.penalty.least_subgradient(point.params, point.gradient)
    room = _BOLDEST * certificate.trivial_gap(problem, point)
    return jnp.where(room > 0, inner(slope, slope / room), 0)


def build_model(problem: Problem, point: Point, dtype: Any, *, damped: bool, full_rank: Array) -> Model:
    """The model at `point`, from products in `dtype`. Unless `damped`, a singular one has error NaN."""
    hessian = problem.hessian(point.params, False, dtype)
    noise = HESSIAN_ROUNDING * float(jnp.finfo(dtype).eps)
    if problem.design.basis is None and problem.design.count >= problem.design.width:
        full_rank = update_if(~full_rank, lambda _: shows_full_rank(problem, hessian, noise), full_rank)
    floor = _typical_curvature(problem, point, hessian) if damped else 0.0
    hessian = problem.with_penalty(hessian)
    restrained = damped and not problem.loss.quadratic
    if restrained:
        hessian = add_diagonal(hessian, restraint := _restraint(problem, point))
    if problem.penalty.kinked:
        return Model(point.params, hessian, jnp.asarray(floor), full_rank)
    scaled, scale = equilibrated(hessian, floor)
    half = with_least_damping(inverse_factor, scaled) if damped else inverse_factor(scaled.astype(dtype))
    inflation = totals(half * half, axis=0)[0].astype(scale.dtype)
    error = noise * jnp.sqrt(totals(inflation * inflation)[0])
    if restrained:
        error += restraint * inner(inflation, scale * scale)
    return Model(point.params, half * scale[None], error, full_rank)


def _newton_step(problem: Problem, half: Array, gradient: Array) -> Array:
    rows = gradient.reshape(-1) if gradient.size == len(half) else gradient
    step = -matmul(matmul(half, rows.T).T, half).reshape(gradient.shape)
    return step - step.mean(axis=0, keepdims=True) if problem.loss.shift_invariant else step


def newton_goal(problem: Problem, model: Model, matrix: Array, point: Point) -> Array:
    """The minimizer of the model at `point`, with `matrix` in place of its own."""
    if problem.penalty.kinked:
        return minimize_quadratic(matrix, model.error, problem.penalty, point.params, point.gradient)
    return point.params + _newton_step(problem, matrix, point.gradient)


def secant_update(half: Array, old: Point, new: Point, length: Array) -> Array:
    """BFGS on the factor W of an inverse Hessian, after a step of this `length` along −WᵀW gradient."""
    step, change = (new.params - old.params).reshape(-1), (new.gradient - old.gradient).reshape(-1)
    expected = -length * old.gradient.reshape(-1)
    seen, assumed = totals(step * change, step * expected)
    turn = change / seen - expected / (jnp.sqrt(seen) * jnp.sqrt(assumed))
    usable = (seen > 1e-3 * assumed) & (assumed > epsilon(step) ** 0.5 * old.rounding)
    return half - jnp.where(usable, matmul(half, turn), 0)[:, None] * jnp.where(usable, step, 0)[None]


def _mend(problem: Problem, model: Model, goal: Array, gradient: Array) -> Array:
    """The Newton step from `goal` for this `gradient`, with every kink held."""
    hessian, penalty = model.matrix, problem.penalty
    if not penalty.kinked:
        return _newton_step(problem, hessian, gradient)

    def solve(parts: list) -> Array:
        residual, moving = parts
        return -face_solver(hessian, model.error, moving)(residual)

    parts = penalty.least_subgradient(goal, gradient), ~penalty.at_kink(goal)
    return lax.map(solve, [a.reshape(-1, len(hessian)) for a in parts]).reshape(goal.shape)


def _balanced(problem: Problem, point: Point, model: Model, goal: Array) -> tuple:
    """The step to `goal`, its dual point and their gap.

    Rounding, of the goal and of the Hessian, can leave more imbalance than a gap forgives. The step is then
    mended once, by what the rows show of it.
    """

    def attempt(step: Array) -> tuple:
        dual = certificate.correction(problem, point, model.anchor, step, False)
        gradient = point.gradient + dual.pull
        return (
            step,
            dual,
            certificate.dual_gap(problem, point, dual.divergence, gradient, corrected=not problem.attains),
        )

    def mended(first: tuple) -> tuple:
        step, dual, _ = first
        gradient = point.gradient + dual.pull + 2 * problem.penalty.l2 * step
        second = attempt(step + _mend(problem, model, goal, gradient))
        return choose(second[2] < first[2], second, first)

    _, dual, gap = first = attempt(goal - point.params)
    if problem.attains:
        return first
    floor = jnp.minimum(certificate.rounding_floor(problem, point), _MENDED_ROUNDING * point.rounding)
    expected = dual.divergence - first_order(problem, point, goal) + floor
    return update_if(gap > 4 * expected, mended, first)


def damped_proof(problem: Problem, point: Point, model: Model, goal: Array) -> tuple:
    """The gap from a damped model's `goal`, whether it shows existence, and `Correction.settled`."""
    (step, dual, gap), exists = _balanced(problem, point, model, goal), jnp.array(False)
    if not problem.penalty.kinked:
        exists = dual.inside & (model.error <= certificate.TRUSTED)
        exact = certificate.inexactly(dual.divergence + problem.penalty.smooth(step), model.error)
        gap = jnp.where(exists, jnp.fmin(exact, gap), gap)
    return gap + certificate.rounding_along(problem, point, step), exists, dual.settled
