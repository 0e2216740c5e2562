"""The best action under a law of labels."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.laws.base import floats, unless_invalid
from jaxrisk.parts.laws.groups import Groups
from jaxrisk.parts.losses.base import ConvexLoss, Loss, is_sharp, is_stepwise
from jaxrisk.parts.losses.classes import probabilities
from jaxrisk.parts.losses.scores import Cost, LogLoss, ZeroOne
from jaxrisk.parts.losses.softmax import Softmax
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.precision import einsum
from jaxrisk.passes.labels import labels_valid
from jaxrisk.passes.rows import replace_removed

# A class that no loss accepts stands in for NaN.
_NO_CLASS = -2


class Decision(eqx.Module):
    """What is to be minimized: the `loss`, over all actions or over the given `actions`."""

    loss: Any
    actions: Any
    classes: int | None = eqx.field(static=True)

    @property
    def stepwise(self) -> bool:
        """Whether the best action jumps as the law changes."""
        return self.actions is not None or is_stepwise(self.loss) or is_sharp(self.loss)

    def best(self, labels: Any, weights: Array, *, vector: bool = False) -> Array:
        """The action of least risk on weighted labels; NaN, or no class, if they are invalid."""
        kept = weights > 0
        labels = replace_removed(labels, kept, jax.tree.map(lambda a: a[jnp.argmax(kept)], labels))
        weights = weights / weights.sum()

        def solve(labels: Any, weights: Array) -> Array:
            return self._unchecked(labels, weights, vector)

        action = solve(labels, weights)
        if jnp.issubdtype(action.dtype, jnp.floating):
            # An infinite action has no derivative, and the risk needs none from it.
            smooth = jnp.isfinite(action).all()
            action = _moving_if(smooth, solve(*_moving_if(smooth, (labels, weights))))
        like = jax.ShapeDtypeStruct(action.shape, action.dtype)
        return unless(labels_valid(self.loss, like, labels, None) & ~jnp.isnan(weights).any(), action)

    def _unchecked(self, labels: Any, weights: Array, vector: bool) -> Array:
        loss = self.loss
        if self.actions is not None:
            return _cheapest(loss, jnp.asarray(self.actions), labels, weights)
        if isinstance(loss, Cost):
            return _cheapest(loss, jnp.arange(len(loss.matrix)), labels, weights)
        if not isinstance(loss, Loss) or not loss.labelled:
            raise _undeclared(loss)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if isinstance(loss, ZeroOne):
            return _mode(jnp.maximum(labels.astype(int), 0), weights, self.classes)
        if isinstance(loss, Softmax) and labels.ndim == 1 and loss.classes is None:
            if self.classes is None:
                raise ValueError("These labels do not tell the number of classes. Pass Softmax(classes=...).")
            loss = loss.with_classes(self.classes)
        if isinstance(loss, LogLoss) and labels.ndim == 1 and (vector or (self.classes or 0) > 2):
            labels = jax.vmap(lambda label: probabilities(label, jnp.zeros(self.classes)))(labels)
        labels = floats(labels)
        labels = jnp.where(labels == -1, 0, labels) if loss.binary and labels.ndim == 1 else labels
        if isinstance(loss, LogLoss):
            mean = einsum("i,i...->...", weights, labels)
            return jnp.where(mean > 1, 1, mean)
        declared = loss.bayes_action(labels, weights)
        if declared is None and not (isinstance(loss, ConvexLoss) and labels.ndim == 1):
            raise _undeclared(loss)
        return _root(loss, labels, weights) if declared is None else declared


def unless(valid: Any, action: Array) -> Array:
    """`action`; NaN, or no class, unless `valid`."""
    if jnp.issubdtype(action.dtype, jnp.floating):
        return unless_invalid(valid, action)
    return jnp.where(valid, action.astype(int), _NO_CLASS)


def _moving_if(wanted: Array, values: Any) -> Any:
    return jax.tree.map(lambda a: jnp.where(wanted, a, lax.stop_gradient(a)), values)


def _undeclared(loss: Any) -> ValueError:
    return ValueError(
        f"{getattr(loss, '__name__', type(loss).__name__)} declares no Bayes action. Pass the candidates as "
        "actions=, or a class of predictors as ensemble=, or subclass jxr.losses.Loss and write bayes_action."
    )


def _cheapest(loss: Any, actions: Array, labels: Any, weights: Array) -> Array:
    def risk(action: Array) -> Array:
        losses = jax.vmap(lambda label: jnp.asarray(loss(action, label)).reshape(()))(labels)
        # Select before multiplying: 0 * inf is NaN.
        return jnp.where(weights > 0, jnp.where(jnp.isinf(losses), losses, weights * losses), 0).sum()

    # One candidate at a time, unless they are few: the caller maps this over many x.
    risks = lax.stop_gradient(lax.map(risk, actions, batch_size=min(len(actions), 4)))
    least = jnp.where(jnp.isnan(risks), jnp.inf, risks).min()
    return actions[jnp.argmax(risks == least)]


def _mode(labels: Array, weights: Array, classes: int | None) -> Array:
    if classes is not None and classes <= max(len(labels), 16):
        return jnp.argmax(jnp.bincount(labels, weights, length=classes))
    groups = Groups(labels)
    return groups.rows[jnp.argmax(groups.sums(weights))]


def _root(loss: Any, labels: Array, weights: Array) -> Array:
    """Where the slope of a convex risk changes sign, by bisection."""

    def slope(action: Array) -> Array:
        return (weights * jax.vmap(jax.grad(loss.value), (None, 0))(action, labels)).sum()

    def bisect(slope: Any, bounds: Array) -> Array:
        def misses(bounds: Array) -> Array:
            return ((slope(bounds[0]) > 0) | (slope(bounds[1]) < 0)) & jnp.isfinite(bounds).all()

        def widen(bounds: Array) -> Array:
            return bounds + jnp.array([-1, 1]) * jnp.maximum(bounds[1] - bounds[0], 1 + jnp.abs(bounds).max())

        def halve(_: Any, bounds: Array) -> Array:
            return jnp.where((slope(bounds.mean()) < 0) == jnp.array([True, False]), bounds.mean(), bounds)

        return lax.fori_loop(
            0, 8 - int(math.log2(epsilon(bounds))), halve, lax.while_loop(misses, widen, bounds)
        )[1]

    bounds = lax.stop_gradient(jnp.stack([labels.min(), labels.max()]))
    if is_sharp(loss):
        # The minimum is at a kink, and moves with that label.
        kinks = jax.vmap(loss.kink)(labels)
        return kinks[jnp.argmin(jnp.abs(kinks - lax.stop_gradient(bisect(slope, bounds))))]
    return lax.custom_root(
        slope,
        bounds[0],
        lambda slope, _: bisect(slope, bounds),
        lambda linear, value: (
            value / jnp.where((curvature := linear(jnp.ones_like(value))) > 0, curvature, jnp.inf)
        ),
    )


def is_missing(action: Array) -> Array:
    """Whether `unless` has spoiled this action."""
    return (
        jnp.isnan(action).any() if jnp.issubdtype(action.dtype, jnp.floating) else (action == _NO_CLASS).any()
    )
