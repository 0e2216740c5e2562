"""Elementary functions that keep their digits, and their derivatives' digits, in the tails."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# 2 atanh(r) / r in powers of r², for r up to 1/3. For float32, interpolation at Chebyshev points is within
# 1e-8 with two terms fewer than the Taylor series, which made selection 5% faster.
_ATANH_32 = [2.0, 0.66666322, 0.40024595, 0.27965158, 0.28157778]
_ATANH_64 = [2 / (2 * k + 1) for k in range(16)]
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


def _polynomial(coefficients: list[float], point: Array) -> Array:
    total = jnp.full_like(point, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * point + coefficient
    return total


def times(factor: Array, value: Array) -> Array:
    """`factor * value`, with 0 × ∞ = 0."""
    return factor * jnp.where((factor == 0) & jnp.isinf(value), 0, value)


def log1p(value: Array) -> Array:
    """log(1 + value). In float64, `jnp.log1p` loses two digits near −0.4."""
    return jnp.where(value < -0.25, jnp.log(1 + value), jnp.log1p(value))


def log1p_unit(value: Array) -> Array:
    """log(1 + value) for a value in [−1/2, 1], as the series of 2 atanh(value / (2 + value)).

    On a CPU, selection under the logistic loss takes under half the time that it does with `jnp.log1p`.
    """
    ratio = value / (2 + value)
    return ratio * _polynomial(_ATANH_64 if value.dtype == jnp.float64 else _ATANH_32, ratio * ratio)


@jax.custom_jvp
def log_positive(value: Array) -> Array:
    """log(value), and 0 at or below 0. In float64, `jnp.log` takes four times as long on a CPU."""
    if value.dtype != jnp.float64:
        return jnp.log(jnp.where(value > 0, value, 1))
    # value = fraction × 2^exponent, with a fraction between √½ and √2.
    bits = lax.bitcast_convert_type(value, jnp.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    fraction = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    log = exponent.astype(jnp.int32) * np.float64(math.log(2)) + log1p_unit(fraction - 1)
    return jnp.where(value > 0, jnp.where(value < math.inf, log, value), 0)


@log_positive.defjvp
def _log_positive_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    positive = primals[0] > 0
    return log_positive(*primals), jnp.where(positive, tangents[0] / jnp.where(positive, primals[0], 1), 0)


@jax.custom_jvp
def sigmoids(logit: Array) -> tuple[Array, Array]:
    """σ(logit) and σ(−logit), each to full relative accuracy."""
    small = jnp.exp(-jnp.abs(logit))
    large = 1 / (1 + small)
    return jnp.where(logit > 0, 1, small) * large, jnp.where(logit > 0, small, 1) * large


@sigmoids.defjvp
def _sigmoids_jvp(primals: tuple, tangents: tuple) -> tuple:
    positive, negative = sigmoids(*primals)
    change = positive * negative * tangents[0]
    return (positive, negative), (change, -change)


@jax.custom_jvp
def exp_excess(t: Array) -> Array:
    """eᵗ − 1 − t for |t| ≤ 1/2, where the plain formula cancels."""
    terms = 14 if t.dtype == jnp.float64 else 7
    return t * t * _polynomial([1 / math.factorial(k + 2) for k in range(terms)], t)


@exp_excess.defjvp
def _exp_excess_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    excess = exp_excess(*primals)
    return excess, (primals[0] + excess) * tangents[0]


def x_log_x(value: Array) -> Array:
    """value × log(value), and 0 at or below 0."""
    return value * jnp.log(jnp.where(value > 0, value, 1))
