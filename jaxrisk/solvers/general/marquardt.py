"""Levenberg–Marquardt for `Squared`, as a trust region in units that the Jacobian's columns set.

The Jacobian is summed tile by tile, so its memory does not grow with the rows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose
from jaxrisk.parts.losses.regression import Squared
from jaxrisk.parts.matrices import add_diagonal, epsilon, inner
from jaxrisk.parts.penalties import terms_of
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.terms import Rows
from jaxrisk.passes.tiles import Tile
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point
from jaxrisk.problems.model import Model
from jaxrisk.problems.stationarity import SOFT, Newton
from jaxrisk.solvers import wolfe
from jaxrisk.solvers.general.descent import Method, Move

MOST_FITTED = 64
"""The most parameters for which this is the default method."""

# Up to this many multiplications, the Jacobian itself is factored, which keeps twice the digits of JᵀJ.
_FACTORED = 1 << 21
_MOST_TRIALS = 30
_DAMPING_STEPS = 8
_PATIENCE = 5
# A column that has shrunk by this factor may hide a gain from the Gauss–Newton step.
_FADED = 1e3


class _Model(NamedTuple):
    """The Gauss–Newton Hessian, as eigenvalues and eigenvectors in the given units."""

    values: Array
    vectors: Array
    units: Array


class _Memory(NamedTuple):
    model: _Model
    radius: Array
    least: Array
    idle: Array


def _linearized(flat: Flat, model: Model, params: Array, units: Array) -> tuple[_Model, Array]:
    """The model at `params` in units of at least `units`, and the sizes of the Jacobian's columns.

    Those are NaN if a direction is too soft for the model to show what it would gain.
    """
    source, size, outputs = model.source(), len(params), model.action().size
    ridge, eps = 2 * flat.penalty.l2, epsilon(params)

    def jacobian(rows: Rows) -> Array:
        def action(params: Array, row: Array) -> Array:
            return jnp.ravel(model.predictor(flat.unravel(params))(row)).astype(flat.dtype)

        slopes = jax.vmap(jax.jacrev(action), (None, 0))(params, rows.x)
        return (slopes * jnp.sqrt(2 * rows.shares).astype(flat.dtype).reshape(-1, 1, 1)).reshape(-1, size)

    def gram(rows: Rows) -> Array:
        return matmul((block := jacobian(rows)).T, block)

    if source.count * outputs * size * max(size, 8) <= _FACTORED:
        root = jnp.concatenate([jacobian(source.at(Tile(0, source.count, None))), jnp.diag(jnp.sqrt(ridge))])
        scale = jnp.linalg.norm(root, axis=0)
        units = jnp.maximum(units, scale)
        _, singular, vectors = jnp.linalg.svd(
            jnp.nan_to_num(root / jnp.where(units > 0, units, 1)[None]), full_matrices=False
        )
        values, vectors, noise = singular**2, vectors.T, (32 * eps) ** 2
        soft = (SOFT * eps) ** 2
    else:
        work = outputs * max(model.work(), size * flat.dtype.itemsize)
        hessian = add_diagonal(source.sum(gram, work), ridge)
        scale = jnp.sqrt(jnp.diagonal(hessian))
        units = jnp.maximum(units, scale)
        divisor = jnp.where(units > 0, units, 1)
        values, vectors = jnp.linalg.eigh(hessian / divisor[:, None] / divisor[None])
        noise, soft = eps, SOFT * eps
    scale = jnp.where(values.min() > soft * values.max(), scale, jnp.nan)
    # Along a direction that the data do not fix, the gradient is rounding error and must move nothing.
    values = jnp.where(values > noise * values.max(), values, jnp.maximum(eps * values.max(), eps**4))
    return _Model(values, vectors, units), scale


def _damped(values: Array, along: Array, radius: Array) -> Array:
    """along / (values + λ), for the least λ ≥ 0 that keeps it about within `radius`."""

    def improve(damping: Array) -> Array:
        move = along / (values + damping)
        length = jnp.linalg.norm(move)
        # Newton's method on 1 / length, which is concave in λ and so is approached from below.
        change = (length / radius - 1) / inner(move / length, move / length / (values + damping))
        return jnp.where(length > radius, damping + change, damping)

    damping = lax.fori_loop(0, _DAMPING_STEPS, lambda _, damping: improve(damping), 0 * radius)
    return along / (values + damping)


def suits(model: Model) -> bool:
    """Whether this method should be the default."""
    smooth = all(kind == "l2" for kind, _ in terms_of(model.penalty))
    return (
        type(model.loss) is Squared and smooth and model.size * math.isqrt(model.action().size) <= MOST_FITTED
    )


def marquardt(flat: Flat, model: Model) -> Method:
    """The method."""
    eps = epsilon(flat.start)
    labels = model.source().sum(
        lambda rows: (
            rows.shares * jnp.square(rows.y.astype(flat.dtype)).reshape(len(rows.y), -1).sum(1)
        ).sum(),
        4,
    )

    def step(start: Point, memory: _Memory, first: Array) -> Move:
        started, (values, vectors, units) = first < jnp.inf, memory.model
        divisor = jnp.where(units > 0, units, 1)
        along = matmul(start.gradient / divisor, vectors)
        # A residual is wrong by ε times its label, however small it is itself.
        noise = start.rounding + (4 * eps * jnp.sqrt(start.risk) * jnp.sqrt(labels)).astype(flat.dtype)

        def attempt(state: tuple) -> tuple:
            _, radius, trials, _ = state
            move = _damped(values, along, radius)
            point = flat.evaluate(start.params - matmul(vectors, move) / divisor)
            predicted, length = inner(move, along - values * move / 2), jnp.linalg.norm(move)
            ratio = jnp.where(
                point.finite, -wolfe.gains(flat, start._replace(rounding=noise), point)[2], -jnp.inf
            )
            ratio /= predicted
            shrunk = length * jnp.where(ratio > -10, 0.5, 0.1)
            radius = jnp.where(
                ratio > 0.75, jnp.maximum(radius, 2 * length), jnp.where(ratio > 0.25, radius, shrunk)
            )
            taken = (ratio > 1e-4) | ~started
            return (
                choose(taken, point, start),
                radius,
                trials + 1,
                taken | (point.params == start.params).all(),
            )

        state = start, memory.radius, jnp.int32(0), jnp.array(False)
        point, radius, trials, _ = lax.while_loop(lambda s: ~s[3] & (s[2] < _MOST_TRIALS), attempt, state)
        linear, scale = _linearized(flat, model, point.params, units)
        divisor = jnp.where(linear.units > 0, linear.units, 1)
        along = matmul(point.gradient / divisor, linear.vectors)
        expected = inner(along, along / linear.values) / 2
        reach = jnp.linalg.norm(linear.units * point.params)
        radius = jnp.where(started, radius, jnp.where(reach > 0, reach, jnp.sqrt(2 * point.objective)))
        gained = (expected < memory.least) | (start.objective - point.objective > point.rounding)
        idle = jnp.where(gained, 0, memory.idle + 1)
        stuck = (idle >= _PATIENCE) | started & (point.params == start.params).all()
        memory = _Memory(linear, radius, jnp.fmin(expected, memory.least), idle)
        scale = jnp.where((_FADED * scale >= linear.units).all(), scale, jnp.nan)
        newton = Newton(-matmul(linear.vectors, along / linear.values) / divisor, expected, scale)
        return Move(point, memory, trials + 1, expected, stuck, newton=newton)

    still, one = jnp.zeros_like(flat.start), jnp.ones((), flat.dtype)
    unknown = _Model(still + 1, jnp.zeros((len(still),) * 2, flat.dtype), still)
    return Method(step, _Memory(unknown, one, jnp.inf * one, jnp.int32(0)))
