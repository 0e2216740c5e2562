"""Stationarity at a kink, such as a median's, where no gradient is small but nearby ones cancel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.penalties import Box, separable
from jaxrisk.parts.precision import matmul
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point
from jaxrisk.problems.stationarity import units_of
from jaxrisk.solvers.active_set import minimize_quadratic

MOST_KINKED = 64
"""The most parameters for which a kink is examined."""


def _shortest(gradients: Array, weights: Array) -> Array:
    """The w ≥ 0 of least ‖Gᵀw‖² + (Σw − 1)². Divided by Σw, it gives the shortest convex combination."""
    hessian, cone = matmul(gradients, gradients.T) + 1, separable(Box(0.0), weights.shape, weights.dtype)
    return minimize_quadratic(hessian, 0 * weights[0], cone, weights, matmul(hessian, weights) - 1)


def _least_variety(flat: Flat, params: Array, moves: Array) -> Array:
    """How nearly some parameters' slopes keep one ratio, over random `moves` of these sizes: 0 if exactly."""
    draws = np.random.default_rng(0).normal(size=(4 * len(params), len(params))).astype(flat.dtype)
    gradients = lax.map(lambda draw: flat.evaluate(params + moves * draw).gradient, draws)
    values = jnp.linalg.svdvals(gradients / jnp.abs(gradients).max(axis=0, keepdims=True))
    return values[-1] / values[0]


def balanced(flat: Flat, point: Point, slopes: Array, tol: Any) -> Array:
    """Whether the gradient jumps next to `point`, and 0 is a convex combination of its values there.

    Each probe goes against the shortest combination so far, in the units that the run's `slopes` suggest.
    """
    params, penalty, eps, units = point.params, flat.penalty, epsilon(point.params), units_of(slopes)
    units /= units.max()
    reach = jnp.abs(params * units).max() + eps**0.5 * jnp.abs(flat.start * units).max()
    radius = jnp.maximum(tol, eps**0.5) * jnp.where(reach > 0, reach, 1)
    small, count = jnp.maximum(jnp.sqrt(tol), 8 * eps**0.5), 3 * len(params) + 4

    def slope(at: Array) -> Array:
        at = penalty.project(at)
        return penalty.least_subgradient(at, flat.evaluate(at).gradient) / units

    def probe(state: tuple) -> tuple:
        number, gradients, weights, least, jump = state
        move = -radius * (least / jnp.abs(least).max()) / units
        half, whole = lax.map(slope, jnp.stack([params + move / 2, params + move]))
        # A smooth gradient, however steep its valley, is linear over so short a distance.
        jump = jnp.maximum(jump, jnp.abs(2 * half - whole - own).max())
        gradients = gradients.at[number].set(whole)
        weights = _shortest(gradients / jnp.abs(gradients).max(), weights)
        return number + 1, gradients, weights, matmul(weights / weights.sum(), gradients), jump

    def cancels(state: tuple) -> Array:
        return jnp.abs(state[3]).max() <= small * jnp.abs(state[1]).max()

    own = penalty.least_subgradient(params, point.gradient) / units
    state = 1, jnp.tile(own, (count, 1)), jax.nn.one_hot(0, count, dtype=own.dtype), own, 0 * own[0]
    state = lax.while_loop(lambda s: (s[0] < count) & ~cancels(s) & jnp.isfinite(s[4]), probe, state)
    # Along a column that varies by less than this, all gradients cancel, wherever the minimum is. But it may
    # be one that no parameter multiplies.
    resolved = flat.objective.least_spread(flat.dtype) > 4 * small
    resolved = update_if(
        ~resolved, lambda _: _least_variety(flat, params, reach / small / units) > 4 * small, resolved
    )
    return resolved & cancels(state) & (state[4] > jnp.abs(state[1]).max() / 4)
