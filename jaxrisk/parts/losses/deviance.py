"""Half deviances of generalized linear models. The action is the log of the mean."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.losses.base import ConvexLoss
from jaxrisk.parts.special import exp_excess, log_positive, times


def _cancel_free(t: Array, factor: Any, plain: Array) -> Array:
    """factor × (eᵗ − 1 − t), given its `plain` formula, which loses its digits near t = 0."""
    near = (jnp.abs(t) < 0.5) & (factor > 0)
    return jnp.where(near, factor * exp_excess(jnp.where(near, t, 0)), plain)


class Poisson(ConvexLoss):
    """eᵃ − y a + y log y − y.

    >>> float(Poisson()(0.0, 0))
    1.0
    """

    labels: ClassVar[str] = "finite numbers that are not negative"
    curvature_growth: ClassVar[float] = 1.0

    def accepts(self, action: Array, label: Array) -> Array:
        return (label >= 0) & (label < math.inf)

    def value(self, action: Array, label: Array) -> Array:
        t = action - log_positive(label)
        mean = jnp.exp(action)
        return _cancel_free(t, label, mean - times(label, 1 + jnp.where(mean == math.inf, 0, t)))

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        return -label, math.inf

    def conjugate(self, slope: Array, label: Array) -> Array:
        mean = label + slope
        near = jnp.abs(slope) < label / 2
        ratio = jnp.log1p(jnp.where(near, slope / label, 0))
        log_ratio = jnp.where(near, ratio, log_positive(mean) - log_positive(label))
        return mean * log_ratio + slope * (log_positive(label) - 1)

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return jnp.log((weights * labels).sum())


class Gamma(ConvexLoss):
    """y e⁻ᵃ + a − log y − 1.

    >>> float(Gamma()(0.0, 1.0))
    0.0
    """

    labels: ClassVar[str] = "finite numbers above 0"
    information: ClassVar[float] = 1.0
    curvature_growth: ClassVar[float] = 1.0

    def accepts(self, action: Array, label: Array) -> Array:
        return (label > 0) & (label < math.inf)

    def value(self, action: Array, label: Array) -> Array:
        t = jnp.log(label) - action
        ratio = jnp.exp(t)
        return _cancel_free(t, 1.0, ratio - 1 - jnp.where(ratio == math.inf, 0, t))

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        return -math.inf, 1.0

    def conjugate(self, slope: Array, label: Array) -> Array:
        return times(1 - slope, jnp.log1p(-slope)) + slope * (1 + jnp.log(label))

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return jnp.log((weights * labels).sum())
