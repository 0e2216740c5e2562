"""Quadratic models for Newton's method: building one, improving it from gradients, and minimizing it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.matrices import (
    add_diagonal,
    damped_solver,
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
from jaxrisk.solvers.active_set import minimize_quadratic

# A damped model promises at most this many times what there is to gain.
_BOLDEST = 100
# Parameters larger than this round a step by more than a proof forgives.
_COARSE_REACH = 64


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
    inflation = (half * half).sum(axis=0).astype(scale.dtype)
    error = noise * jnp.sqrt(inner(inflation, inflation))
    if restrained:
        error += restraint * inner(inflation, scale * scale)
    return Model(point.params, half * scale[None], error, full_rank)


def newton_goal(problem: Problem, model: Model, matrix: Array, point: Point) -> Array:
    """The minimizer of the model at `point`, with `matrix` in place of its own."""
    if problem.penalty.kinked:
        return minimize_quadratic(matrix, model.error, problem.penalty, point.params, point.gradient)
    gradient = point.gradient.reshape(-1) if point.gradient.size == len(matrix) else point.gradient
    step = matmul(matmul(matrix, gradient.T).T, matrix).reshape(point.params.shape)
    return point.params - (step - step.mean(axis=0, keepdims=True) if problem.loss.shift_invariant else step)


def secant_update(half: Array, old: Point, new: Point, length: Array) -> Array:
    """BFGS on the factor W of an inverse Hessian, after a step of this `length` along −WᵀW gradient."""
    step, change = (new.params - old.params).reshape(-1), (new.gradient - old.gradient).reshape(-1)
    expected = -length * old.gradient.reshape(-1)
    seen, assumed = totals(step * change, step * expected)
    turn = change / seen - expected / (jnp.sqrt(seen) * jnp.sqrt(assumed))
    usable = (seen > 1e-3 * assumed) & (assumed > epsilon(step) ** 0.5 * old.rounding)
    return half - jnp.where(usable, matmul(half, turn), 0)[:, None] * jnp.where(usable, step, 0)[None]


def _unrounded(problem: Problem, model: Model, point: Point, goal: Array) -> Array:
    """The step to `goal` under `L1` or `Box`, with the digits that large parameters have no room for."""
    hessian, step = model.matrix, goal - point.params

    def mend(parts: list) -> Array:
        residual, moving = parts
        matrix = jnp.where(moving[:, None] & moving[None], hessian, jnp.diag(jnp.diagonal(hessian)))
        return damped_solver(matrix, model.error)(jnp.where(moving, residual, 0))

    def mended(step: Array) -> Array:
        gradient = point.gradient + matmul(step.reshape(-1, len(hessian)), hessian).reshape(step.shape)
        parts = problem.penalty.least_subgradient(goal, gradient), ~problem.penalty.at_kink(goal)
        return step - lax.map(mend, [a.reshape(-1, len(hessian)) for a in parts]).reshape(step.shape)

    return update_if(problem.reach(goal) > _COARSE_REACH, mended, step)


def damped_proof(problem: Problem, point: Point, model: Model, goal: Array) -> tuple:
    """The gap from a damped model's `goal`, whether it shows existence, and `Correction.settled`."""
    mend = problem.penalty.kinked and not problem.attains
    step = _unrounded(problem, model, point, goal) if mend else goal - point.params
    dual = certificate.correction(problem, point, model.anchor, step, False)
    gradient, exists = point.gradient + dual.pull, jnp.array(False)
    gap = certificate.dual_gap(problem, point, dual.divergence, gradient, corrected=not problem.attains)
    if not problem.penalty.kinked:
        exists = dual.inside & (model.error <= certificate.TRUSTED)
        exact = certificate.inexactly(dual.divergence + problem.penalty.smooth(step), model.error)
        gap = jnp.where(exists, jnp.fmin(exact, gap), gap)
    return gap + certificate.rounding_along(problem, point, step), exists, dual.settled
