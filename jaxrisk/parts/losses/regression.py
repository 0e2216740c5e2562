"""Losses of the residual r = label − action."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.losses.base import PiecewiseLoss
from jaxrisk.parts.precision import einsum, float_dtype
from jaxrisk.parts.ranks import quantile
from jaxrisk.parts.settings import Setting, setting


class Squared(PiecewiseLoss):
    """‖r‖², summed over outputs, with no factor ½.

    >>> float(Squared()([1.0, 2.0], [0.0, 0.0]))
    5.0
    """

    softness: ClassVar[float] = 0.5
    quadratic: ClassVar[bool] = True
    information: ClassVar[float] = 2.0

    def align(self, action: Array, label: Array) -> tuple[Array, Array]:
        if {action.shape, label.shape} <= {(), (1,)}:
            return super().align(action, label)
        if action.shape != label.shape:
            raise ValueError(
                f"Squared needs a row's action and label to have one shape, but got {action.shape} "
                f"and {label.shape}."
            )
        return action.astype(float_dtype(action)), label.astype(float_dtype(action))

    def value(self, action: Array, label: Array) -> Array:
        return jnp.square(label - action).sum()

    def curvatures(self, action: Array, label: Array) -> Array:
        return jnp.full_like(action, 2)

    def action_shape(self, labels: Any) -> tuple[int, ...]:
        return () if labels.shape[1:] == (1,) else labels.shape[1:]

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        # Averaging differences makes the mean of equal labels exact.
        return labels[0] + einsum("i,i...->...", weights, labels - labels[:1])


class Absolute(PiecewiseLoss):
    """|r|. Its Bayes action is a median.

    >>> float(Absolute()(1.0, 4.0))
    3.0
    """

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        return -1.0, 1.0

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return quantile(labels, weights, 0.5)


def _is_level(tau: Any) -> Any:
    return (tau > 0) & (tau < 1)


class Pinball(PiecewiseLoss):
    """max(τ r, (τ − 1) r), for 0 < τ < 1. Its Bayes action is the τ quantile.

    >>> float(Pinball(0.25)(1.0, 5.0))
    1.0
    """

    tau: Setting

    def __init__(self, tau: Any) -> None:
        self.tau = setting(tau, "tau", _is_level, "a number strictly between 0 and 1")

    def settings_valid(self) -> Any:
        return _is_level(self.tau)

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        return jnp.asarray(-self.tau, like.dtype), jnp.asarray(1 - self.tau, like.dtype)

    def bayes_action(self, labels: Array, weights: Array) -> Array:
        return quantile(labels, weights, self.tau)


def _is_width(delta: Any) -> Any:
    return (delta > 0) & (delta < np.inf)


class Huber(PiecewiseLoss):
    """r²/2 if |r| ≤ δ, else δ(|r| − δ/2).

    >>> float(Huber(1.0)(0.0, 3.0))
    2.5
    """

    softness: ClassVar[float] = 1.0
    delta: Setting

    def __init__(self, delta: Any) -> None:
        self.delta = setting(delta, "delta", _is_width, "a finite number above 0")

    def settings_valid(self) -> Any:
        return _is_width(self.delta)

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        delta = jnp.asarray(self.delta, like.dtype)
        return -delta, delta
