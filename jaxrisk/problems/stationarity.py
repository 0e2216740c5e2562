"""Whether a point is stationary, judged by the gain that a Newton step would bring.

That gain, gᵀ|H|⁻¹g / 2, scales as the objective does, and no change of the parameters' units alters it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.precision import matmul
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point

DENSE = 32
"""Up to this many parameters, one pass gives the whole Hessian."""

SOFT = 256
"""A Hessian's own rounding hides eigenvalues below this many ε of the largest."""

# A direction along which the actions move by less than this many ε of their terms is redundant.
_REDUNDANT = 2
# In float32, dense verdicts held on columns of 1e4 ± 1, which vary by 480 ε, and failed on those of 1e5 ± 1.
# Conjugate gradients held only down to a variation of √ε.
_BLIND = 256
_MOST_CONJUGATE_STEPS = 200
# Conjugate gradients go on until a direction with this relative curvature, or less if the data suggest that,
# could hide no gain that matters.
_LEAST_CURVATURE = 1e-4
# Gradients within this factor of the typical one say nothing of their parameters' units.
_SAME_UNITS = 30.0


class Origin(NamedTuple):
    """What a run has seen, to which tolerances are relative."""

    objective: Array
    """At the start."""
    slopes: Array
    """The largest size that each entry of the gradient has had."""


class Newton(NamedTuple):
    """A Newton step, its gain, and the square root of the curvature along each parameter."""

    step: Array
    gain: Array
    scale: Array

    def cost(self, change: Array) -> Array:
        """What a `change` would add to the objective if the parameters did not interact."""
        return inner(self.scale * change, self.scale * change) / 2

    @property
    def softness(self) -> Array:
        """Far below 1 if the step's parameters cancel, as a slope on a timestamp and the intercept do."""
        return jnp.fmin(self.gain / self.cost(self.step), 1)


def target(flat: Flat, point: Point, newton: Newton, first: Array, tol: Any, final: Any = False) -> Array:
    """The gain that is small enough, for a run that began with the objective `first`.

    It is `tol` of the fall so far, which no added constant changes, and `tol` of the objective, which no
    distant start changes. For an objective near 0, moving the parameters by `tol` of themselves stands in.
    A `final` point, from which a solver goes no further, may also be at the rounding floor.
    """
    cost, softness, eps = newton.cost, newton.softness, epsilon(newton.scale)
    size, start = jnp.abs(point.params), jnp.abs(flat.start)
    fall = tol * jnp.maximum(first - point.objective, 0)
    small = jnp.maximum(tol * jnp.abs(point.objective), softness * cost(tol * size + eps * start))
    # An objective that cancels to 0 has the rounding error of its terms.
    coarse = jnp.minimum(fall, softness * cost(eps**0.5 * size + tol * start))
    grain = jnp.maximum(softness * cost(8 * eps * size), cost(flat.spacing() * size))
    floor = jnp.maximum(jnp.maximum(point.rounding / 2, grain), coarse)
    return jnp.maximum(jnp.minimum(fall, small), jnp.where(final, floor, 0))


def free_products(flat: Flat, params: Array, free: Array) -> Callable[[Array], Array]:
    """Products with the Hessian in the `free` parameters alone."""
    if not flat.penalty.kinked:
        return lambda rows: flat.products(params, rows)
    return lambda rows: jnp.where(free[None], flat.products(params, jnp.where(free[None], rows, 0)), 0)


def spectrum(hessian: Array) -> tuple[Array, Array, Array]:
    """Eigenvalues and eigenvectors of a Hessian scaled to a unit diagonal, and that scale."""
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    unit = jnp.where(scale > 0, scale, 1)
    values, vectors = jnp.linalg.eigh(hessian / unit[:, None] / unit[None])
    return values, vectors, scale


def _dense_newton(products: Callable, gradient: Array, objective: Array) -> Newton:
    hessian, eps = products(jnp.eye(len(gradient), dtype=gradient.dtype)), epsilon(gradient)
    values, vectors, scale = spectrum(hessian)
    unit = jnp.where(scale > 0, scale, 1)
    along, soft = matmul(gradient / unit, vectors), jnp.abs(values) < SOFT * eps * jnp.abs(values).max()
    hidden = jnp.where(soft, along, 0)
    slope = jnp.sqrt(inner(hidden, hidden))

    def measured(move: Array) -> Array:
        # One product along a direction shows its curvature down to ε², where the matrix stops at ε.
        direction = matmul(vectors, hidden / slope) / unit
        bent = products(direction[None])[0]
        leaked = jnp.where(soft, 0, matmul(bent / unit, vectors) ** 2 / values).sum()
        curvature = jnp.abs(inner(direction, bent) - leaked)
        return jnp.where(soft & (curvature > (_REDUNDANT * eps) ** 2), along / curvature, move)

    move = along / jnp.maximum(jnp.abs(values), len(values) * eps)
    move = update_if(slope > eps * jnp.sqrt(jnp.abs(objective)), measured, move)
    unchecked = ((hessian == 0).all(axis=1) & (gradient != 0)).any()
    return Newton(-matmul(vectors, move) / unit, jnp.where(unchecked, jnp.inf, inner(along, move) / 2), scale)


def units_of(slopes: Array) -> Array:
    """A parameter's slopes go inversely as its unit. These are the units that stand out, as such slopes."""
    seen = slopes > 0
    logs = jnp.log(jnp.maximum(slopes, epsilon(slopes) ** 0.5 * slopes.max()))
    typical, same = jnp.where(seen, logs, 0).sum() / seen.sum(), jnp.log(_SAME_UNITS)
    return jnp.exp(jnp.where(seen, logs - jnp.clip(logs - typical, -same, same), typical))


def _conjugate_newton(
    products: Callable, gradient: Array, slopes: Array, least: Any, enough: Callable
) -> Newton:
    """Conjugate gradients, whose gain only grows: they stop as soon as it is above `enough(newton)`.

    They look for directions whose relative curvature is as small as `least`.
    """
    units, negligible = units_of(slopes), jnp.minimum(least, epsilon(slopes))
    size = jnp.abs(gradient / units).max()
    start = gradient / units / size

    def advance(state: tuple) -> tuple:
        count, newton, residual, direction, typical, _ = state
        bent = products((direction / units)[None])[0] / units
        length, square = inner(direction, direction), inner(residual, residual)
        typical = jnp.where(count == 0, jnp.abs(inner(direction, bent)) / length, typical)
        bent += negligible * typical * direction
        stride = square / inner(direction, bent)
        residual -= stride * bent
        gain = newton.gain + size * (size * jnp.abs(stride)) * square / 2
        newton = Newton(newton.step - size * stride * direction / units, gain, jnp.sqrt(typical) * units)
        left, goal = inner(residual, residual), enough(newton)
        hidden = size * (size / typical) * left / (2 * least)
        going = (gain <= goal) & (left > negligible * inner(start, start))
        going &= (hidden > goal) | (goal == jnp.inf)
        return count + 1, newton, residual, residual + left / square * direction, typical, going

    zero, still = jnp.zeros_like(size), jnp.zeros_like(gradient)
    state = 0, Newton(still, zero, still), start, start, zero, gradient.any()
    return lax.while_loop(lambda s: s[-1] & (s[0] < _MOST_CONJUGATE_STEPS), advance, state)[1]


def newton(flat: Flat, point: Point, slopes: Array, enough: Callable[[Newton], Any]) -> Newton:
    """The Newton step at `point`. With many parameters, it is left unfinished once it gains `enough`."""
    gradient = flat.penalty.least_subgradient(point.params, point.gradient)
    products = free_products(flat, point.params, ~flat.penalty.at_kink(point.params) | (gradient != 0))
    if len(gradient) <= DENSE:
        found = _dense_newton(products, gradient, point.objective)
    else:
        least = jnp.minimum(_LEAST_CURVATURE, flat.objective.least_spread(flat.dtype) ** 2)
        found = _conjugate_newton(products, gradient, slopes, least, enough)
    return jax.tree.map(lambda a: jnp.where(gradient.any(), a, 0), found)


def is_enough(gain: Array, goal: Array) -> Array:
    """Whether a gain meets its goal. Neither NaN nor an overflow does."""
    return (gain <= goal) & (goal < jnp.inf)


def may_be_blind(flat: Flat) -> Array:
    """Whether a column of the data lies too far from 0 for a verdict, should a parameter multiply it."""
    eps = epsilon(flat.start)
    return flat.objective.least_spread(flat.dtype) < (_BLIND * eps if len(flat.start) <= DENSE else eps**0.5)


def has_soft_direction(flat: Flat, point: Point, slopes: Array) -> Array:
    """Whether some parameters all but cancel. The Newton step for a random gradient is then mostly theirs."""
    draws = np.random.default_rng(0).normal(size=len(slopes)).astype(flat.dtype)

    def softness(slopes: Array) -> Array:
        probe = point._replace(gradient=units_of(slopes) * draws)
        return newton(flat, probe, slopes, lambda _: jnp.inf).softness

    # A steep slope may tell of a parameter's unit, or only of a distant start.
    return ~(lax.map(softness, jnp.stack([slopes, jnp.ones_like(slopes)])) > epsilon(slopes) ** 0.5).any()
