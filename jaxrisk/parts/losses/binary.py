"""Convex losses for two classes. The action is a margin: above 0 it favours class 1."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxrisk.parts.losses.base import ConvexLoss, PiecewiseLoss
from jaxrisk.parts.special import log1p_unit, sigmoids, x_log_x

BINARY_LABELS = "{0, 1}, {-1, +1} or booleans"


@jax.custom_jvp
def _logistic(action: Array, label: Array) -> Array:
    size, wrong = jnp.abs(action), jnp.where(action > 0, 1 - label, label)
    # Select, because 0 × ∞ is NaN.
    return log1p_unit(jnp.exp(-size)) + jnp.where(wrong == 0, 0, wrong * size)


def _logistic_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The stable formula has kinks at 0 that cancel in its value but not in automatic derivatives.
    action, label = primals
    positive, negative = sigmoids(action)
    partials = (1 - label) * positive - label * negative, -jnp.where(jnp.isinf(action), 0, action)
    terms = [p * t for p, t in zip(partials, tangents, strict=True) if not isinstance(t, SymbolicZero)]
    return _logistic(action, label), sum(terms[1:], terms[0])


_logistic.defjvp(_logistic_jvp, symbolic_zeros=True)


class Logistic(ConvexLoss):
    """log(1 + eᵃ) − y a. Labels may also be probabilities.

    >>> round(float(Logistic()(0.0, 1)), 4)
    0.6931
    """

    labels: ClassVar[str] = f"{BINARY_LABELS}, or probabilities in [0, 1]"
    binary: ClassVar[bool] = True
    curvature: ClassVar[float] = 0.25
    curvature_growth: ClassVar[float] = 1.0

    def accepts(self, action: Array, label: Array) -> Array:
        return (label >= 0) & (label <= 1)

    def value(self, action: Array, label: Array) -> Array:
        return _logistic(action, label)

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        return -label, 1 - label

    def conjugate(self, slope: Array, label: Array) -> Array:
        # The larger probability has lost the digits that the smaller one has.
        smaller = jnp.minimum(label + slope, (1 - label) - slope)
        return x_log_x(smaller) + (1 - smaller) * jnp.log1p(-smaller)

    def curvatures(self, action: Array, label: Array) -> Array:
        small = jnp.exp(-jnp.where(action > 0, action, -action))
        return small / jnp.square(1 + small)

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return jnp.log((weights * labels).sum()) - jnp.log((weights * (1 - labels)).sum())


class Hinge(PiecewiseLoss):
    """max(0, 1 − s a), where s = ±1 is the label.

    >>> float(Hinge()(0.5, -1))
    1.5
    """

    labels: ClassVar[str] = BINARY_LABELS
    binary: ClassVar[bool] = True
    _steepest: ClassVar[float] = 1.0

    def accepts(self, action: Array, label: Array) -> Array:
        return (label == 0) | (label == 1)

    def kink(self, label: Array) -> Array:
        return 2 * label - 1

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        zero = jnp.zeros_like(label)
        return jnp.where(label == 1, -self._steepest, zero), jnp.where(label == 1, zero, self._steepest)

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return jnp.sign((weights * self.kink(labels)).sum())


class SquaredHinge(Hinge):
    """max(0, 1 − s a)², where s = ±1 is the label.

    >>> float(SquaredHinge()(0.5, -1))
    2.25
    """

    softness: ClassVar[float] = 0.5
    _steepest: ClassVar[float] = math.inf

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return (weights * self.kink(labels)).sum()
