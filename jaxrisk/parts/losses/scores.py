"""Losses that score decisions, probabilities and densities. A linear fit cannot minimize them."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.losses.base import Loss, as_scalar
from jaxrisk.parts.losses.binary import BINARY_LABELS
from jaxrisk.parts.losses.classes import (
    accepts_distribution,
    align_distribution,
    as_class,
    is_class,
    predicted_class,
    probabilities,
)
from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.settings import Setting, setting

_CLASS_LABELS = f"whole numbers from 0 to the number of classes minus 1; for two classes {BINARY_LABELS}"


def _align_decision(action: Array, label: Array, loss: Loss) -> tuple[Array, Array]:
    dtype = float_dtype(action)
    if action.ndim != 1 or action.size == 1:
        action = as_class(action, "action", loss, dtype)
    return action, as_class(label, "label", loss, dtype)


class ZeroOne(Loss):
    """1 if the predicted class is wrong, else 0.

    An integer action is the class; a real one predicts class 1 when it is above 0; a vector predicts
    its first largest entry.

    >>> float(ZeroOne()([0.1, 0.7, 0.2], 1))
    0.0
    """

    labels: ClassVar[str] = _CLASS_LABELS
    range: ClassVar[Any] = (0.0, 1.0)
    indicator: ClassVar[bool] = True
    binary: ClassVar[bool] = True

    def align(self, action: Array, label: Array) -> tuple[Array, Array]:
        return _align_decision(action, label, self)

    def accepts(self, action: Array, label: Array) -> Array:
        if action.ndim:
            return is_class(label, len(action))
        return is_class(label, 2 if jnp.issubdtype(action.dtype, jnp.floating) else math.inf)

    def value(self, action: Array, label: Array) -> Array:
        predicted = predicted_class(action)
        # Not a converted boolean: XLA turns its product with NaN into a select, which gives 0.
        return jnp.where(predicted != label.astype(predicted.dtype), jnp.ones((), float_dtype(action)), 0)


def _is_cost(matrix: Any) -> Any:
    return matrix >= 0


class Cost(Loss):
    """matrix[predicted class, label], with classes as for `ZeroOne`. Entries may be +∞.

    >>> float(Cost([[0, 5], [1, 0]])(-2.0, 1))
    5.0
    """

    labels: ClassVar[str] = _CLASS_LABELS
    stepwise: ClassVar[bool] = True
    matrix: Setting

    def __init__(self, matrix: Any) -> None:
        self.matrix = setting(matrix, "matrix", _is_cost, "a matrix of costs in [0, +inf]", ranks=(2,))

    @property
    def binary(self) -> bool:  # type: ignore[override]
        return self.matrix.shape[1] == 2

    @property
    def range(self) -> tuple[Any, Any]:  # type: ignore[override]
        return self.matrix.min(), self.matrix.max()

    def settings_valid(self) -> Any:
        return _is_cost(self.matrix).all()

    def align(self, action: Array, label: Array) -> tuple[Array, Array]:
        action, label = _align_decision(action, label, self)
        choices = len(action) if action.ndim else 2 if jnp.issubdtype(action.dtype, jnp.floating) else None
        if choices not in (None, len(self.matrix)):
            raise ValueError(
                f"The action chooses among {choices} classes, but matrix has {len(self.matrix)} rows."
            )
        return action, label

    def accepts(self, action: Array, label: Array) -> Array:
        return is_class(label, self.matrix.shape[1])

    def value(self, action: Array, label: Array) -> Array:
        costs = jnp.asarray(self.matrix, float_dtype(action))
        entry = costs.at[predicted_class(action).astype(int), label.astype(int)]
        return entry.get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)


class LogLoss(Loss):
    """−log p_y. The action is the probability of class 1, or a vector of probabilities; +∞ at 0.

    >>> float(LogLoss()(0.0, 1))
    inf
    """

    labels: ClassVar[str] = f"{_CLASS_LABELS}; or probabilities"
    binary: ClassVar[bool] = True

    def align(self, action: Array, label: Array) -> tuple[Array, Array]:
        return super().align(action, label) if action.size == 1 else align_distribution(action, label, self)

    def accepts(self, action: Array, label: Array) -> Array:
        return accepts_distribution(action, label) if action.ndim else (label >= 0) & (label <= 1)

    def value(self, action: Array, label: Array) -> Array:
        # Replace before taking the log: a class that cannot occur adds nothing, even at probability 0.
        if action.ndim:
            shares = probabilities(label, action)
            total = (shares * jnp.log(jnp.where((shares == 0) & (action == 0), 1, action))).sum()
        else:
            total = label * jnp.log(jnp.where((label == 0) & (action == 0), 1, action))
            total += (1 - label) * jnp.log1p(-jnp.where((label == 1) & (action == 1), 0, action))
        return jnp.where(((action >= 0) & (action <= 1)).all(), 0 - total, jnp.nan)


class NegativeLogDensity(Loss):
    """−a, where the action is a log density. Call it with `y=None`.

    >>> float(NegativeLogDensity()(1.5, None))
    -1.5
    """

    range: ClassVar[Any] = (-math.inf, math.inf)
    labelled: ClassVar[bool] = False

    def align(self, action: Array, label: None) -> tuple[Array, None]:
        return as_scalar(action, "action", self).astype(float_dtype(action)), None

    def accepts(self, action: Array, label: None) -> Array:
        return jnp.array(True)

    def value(self, action: Array, label: None) -> Array:
        return -action
