"""The multinomial logistic loss."""

import copy
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxrisk.parts.losses.base import ConvexLoss
from jaxrisk.parts.losses.classes import accepts_distribution, align_distribution, probabilities
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.special import times, x_log_x


def _shifted(action: Array, top: Array) -> Array:
    # An infinite top has no derivative, and ∞ − ∞ must not be formed.
    return jnp.where((action == top) & jnp.isinf(top), 0, action - top)


def _below_top(action: Array) -> tuple[Array, Array, Array]:
    """action − max(action), the class that leads by far if any, and Σ exp − 1 without forming 1 + small."""
    shifted = _shifted(action, lax.stop_gradient(action.max()))
    exps = jnp.exp(shifted)
    # XLA may round an action differently in each kernel, so no finite one is compared for equality.
    near, total = shifted > -0.5, exps.sum()
    leads = total < 1.25
    return shifted, near & leads, jnp.where(leads, jnp.where(near, exps - 1, exps).sum(), total - 1)


@jax.custom_jvp
def _slope(action: Array, label: Array) -> Array:
    """p − y, with the top class's 1 − p formed from the others so that it survives when it is tiny."""
    shifted, is_top, rest = _below_top(action)
    exps = jnp.exp(shifted)
    return jnp.where(is_top, (exps - label) - label * rest, exps - label * (1 + rest)) / (1 + rest)


@_slope.defjvp
def _slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    shifted, is_top, rest = _below_top(primals[0])
    probability = jnp.exp(shifted) / (1 + rest)
    # Measured from the top class's change, so that its 1 − p is not formed here either.
    moved = jnp.where(is_top, 0, tangents[0] - jnp.where(is_top, tangents[0], 0).sum())
    return _slope(*primals), probability * (moved - (probability * moved).sum()) - tangents[1]


@jax.custom_jvp
def _cross_entropy(action: Array, label: Array) -> Array:
    shifted, _, rest = _below_top(action)
    chosen = times(label, shifted).sum()
    return jnp.where(action.max() == -math.inf, math.inf, jnp.log1p(rest) - chosen)


def _cross_entropy_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    action, label = primals
    shifted = _below_top(action)[0]
    partials = _slope(action, label), -jnp.where(jnp.isinf(shifted), 0, shifted)
    terms = [p * t for p, t in zip(partials, tangents, strict=True) if not isinstance(t, SymbolicZero)]
    return _cross_entropy(action, label), sum(terms[1:], terms[0]).sum()


_cross_entropy.defjvp(_cross_entropy_jvp, symbolic_zeros=True)


def _apart(action: Array, label: Array) -> tuple[Array, Array, Array, Array]:
    """Below the top: exp of the other classes, their sum, and the own action. Last comes the top."""
    top, largest = action.max(), jnp.finfo(action.dtype).max
    own = action.at[label].get(mode="clip", wrap_negative_indices=False)
    # With every select before the subtraction, a CPU vectorizes the rest over few classes: twice as fast.
    capped = jnp.where(action == math.inf, largest, action)
    masked = jnp.where(jnp.arange(len(action)) == label, -math.inf, capped)
    others = jnp.exp(masked - jnp.clip(top, -largest, largest))
    return others, others.sum(), _shifted(own, top), top


@jax.custom_jvp
def _class_slope(action: Array, label: Array) -> Array:
    others, rest, own, _ = _apart(action, label)
    return jnp.where(jnp.arange(len(action)) == label, -rest, others) * (1 / (rest + jnp.exp(own)))


@_class_slope.defjvp
def _class_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    action, label = primals
    bent = jax.jvp(lambda a: _slope(a, probabilities(label, a)), (action,), (tangents[0],))[1]
    return _class_slope(action, label), bent


@jax.custom_jvp
def _class_entropy(action: Array, label: Array) -> Array:
    """The loss for one class. It is tiny only if that class leads, so one sum over the others serves."""
    _, rest, own, top = _apart(action, label)
    leads, share = own > -1, jnp.exp(own)
    value = jnp.log1p(jnp.where(leads, rest / share, rest + share - 1)) - jnp.where(leads, 0, own)
    return value + jnp.where(top == -math.inf, math.inf, 0)


_class_entropy.defjvp(lambda p, t: (_class_entropy(*p), (_class_slope(*p) * t[0]).sum()))


class Softmax(ConvexLoss):
    """logsumexp(a) − a_y, for a class y or a probability vector. An action of −∞ masks a class.

    A traced fit on integer labels needs `classes`; a bare one takes the largest label plus 1.

    >>> round(float(Softmax()([0.0, -math.inf, 0.0], 0)), 4)
    0.6931
    """

    labels: ClassVar[str] = "whole numbers from 0 to the number of classes minus 1, or probability vectors"
    curvature: ClassVar[float] = 0.5
    shift_invariant: ClassVar[bool] = True
    keeps_nan: ClassVar[bool] = True
    classes: int | None = eqx.field(static=True)

    def __init__(self, classes: Any = None) -> None:
        if classes is not None and not (isinstance(classes, int | np.integer) and classes > 0):
            raise ValueError(f"classes must be a whole number above 0, but is {classes!r}.")
        self.classes = None if classes is None else int(classes)

    def with_classes(self, classes: int) -> "Softmax":
        """This loss for so many `classes`. A subclass keeps its own formula and settings."""
        counted = copy.copy(self)
        object.__setattr__(counted, "classes", int(classes))
        return counted

    def align(self, action: Array, label: Array) -> tuple[Array, Array]:
        if self.classes is not None and action.shape != (self.classes,):
            raise ValueError(f"Softmax(classes={self.classes}) got an action of shape {action.shape}.")
        return align_distribution(action, label, self)

    def accepts(self, action: Array, label: Array) -> Array:
        return accepts_distribution(action, label)

    def value(self, action: Array, label: Array) -> Array:
        if label.ndim == 0:
            return _class_entropy(action, label.astype(int))
        return _cross_entropy(action, probabilities(label, action))

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        return -probabilities(label, like), 1 - probabilities(label, like)

    def conjugate(self, slope: Array, label: Array) -> Array:
        shares = probabilities(label, slope)
        # A probability near 1 has lost the digits that its slope has.
        near = (shares == 1) & (slope > -0.5)
        exact = (1 + slope) * jnp.log1p(jnp.where(near, slope, 0))
        return jnp.where(near, exact, x_log_x(shares + slope)).sum()

    def curvatures(self, action: Array, label: Array) -> Array:
        shifted, is_top, rest = _below_top(action)
        exps = jnp.exp(shifted)
        return exps * jnp.where(is_top, rest, 1 + rest - exps) / (1 + rest) ** 2

    def coupling(self, action: Array, label: Array) -> Array:
        shifted, _, rest = _below_top(action)
        return jnp.exp(shifted) / (1 + rest)

    def action_shape(self, labels: Any) -> tuple[int, ...]:
        if self.classes is not None:
            return (self.classes,)
        if labels.shape[1:] not in ((), (1,)):
            return labels.shape[1:]
        if isinstance(labels, jax.core.Tracer):
            raise ValueError("A traced fit cannot count the classes in y. Pass Softmax(classes=...).")
        labels = np.asarray(labels)
        return (int(labels[np.isfinite(labels)].max(initial=0)) + 1,)

    def bayes_action(self, labels: Array, weights: Array) -> Array | None:
        if labels.ndim == 2:
            return jnp.log(matmul(weights, labels))
        if self.classes is None:
            return None
        return jnp.log(jnp.bincount(labels.astype(int), weights, length=self.classes))
