"""`risk`, from actions that are already computed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.losses.base import Loss
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.predictors import itself
from jaxrisk.passes.blocks import row_count
from jaxrisk.passes.labels import label_marks, labels_valid
from jaxrisk.passes.returning import returning
from jaxrisk.passes.rows import among_finite, tile_losses, weigh
from jaxrisk.passes.scoring import action_like
from jaxrisk.passes.weights import Weights, scaled
from jaxrisk.tasks.boundary.faults import raise_for_sample
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample, as_tree, check_loss, host_kept, narrowed
from jaxrisk.tasks.risk import explain_nan, mean_of_sum


def _as_rows(tree: Any, axes: int) -> Any:
    return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:axes]), *a.shape[axes:]), tree)


def _row_axes(loss: Any, actions: Any, y: Any, weights: Any) -> int:
    """How many leading axes count rows."""
    shapes = [leaf.shape for leaf in jax.tree.leaves((actions, y))]
    shared = 0
    while all(len(shape) > shared and shape[shared] == shapes[0][shared] for shape in shapes):
        shared += 1
    if not shared or 0 in shapes[0][:shared]:
        raise ValueError(
            f"actions and y must share leading axes that count at least one row, but have shapes {shapes}."
        )
    if weights is not None:
        for shape in (weights.shape, weights.shape[:-1] if weights.shape[-1:] == (1,) else ()):
            if shape and shape == shapes[0][:shared][: len(shape)]:
                return len(shape)
        raise ValueError(
            f"weights must have the shape of the axes that count rows, such as {shapes[0][:shared]}, "
            f"but has shape {weights.shape}."
        )
    if shared == 1:
        return 1
    # The last axis belongs to the action if the loss can take it so, as it does in `empirical_risk`.
    vectors = max(1, min(shared, max(leaf.ndim for leaf in jax.tree.leaves(actions)) - 1))
    refusals = []
    for axes in dict.fromkeys([vectors, *range(shared, 0, -1)]):
        try:
            jax.eval_shape(lambda pair, k=axes: tile_losses(None, loss, *_as_rows(pair, k)), (actions, y))
            return axes
        except (ValueError, TypeError, IndexError) as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _flattened(loss: Any, sample: Sample) -> Any:
    actions, y = _as_rows(sample[:2], _row_axes(loss, *sample))
    return Sample(actions, y, None if sample.weights is None else sample.weights.reshape(-1))


def _risk(loss: Any, sample: Sample, unpadded: Any = None) -> Array:
    actions, y, weights = _flattened(loss, sample)
    if weights is None and unpadded is not None:
        weights = jnp.repeat(unpadded, row_count(actions) // len(unpadded))
    action, found = action_like(itself, actions), scaled(weights, row_count(actions))
    marks: Any = None if y is None else label_marks(loss, action, y, None)
    # A bad label spoils its own row, which saves a small step the cost of a sum over the labels.
    bad, valid = None if y is None else jnp.isnan(marks), found.valid & labels_valid(loss, action, None, None)
    if isinstance(loss, Loss) and loss.binary and action.size == 1:
        valid &= ~jnp.isnan(jnp.where(True if found.kept is None else found.kept, marks, 0).sum())
    # With no row kept, nothing would carry the NaN to the derivatives.
    kept = None if found.kept is None else found.kept | ~found.valid
    if kept is None:
        total = tile_losses(None, loss, actions, y, factor=found.shares, bad=bad).sum()
    else:
        values = tile_losses(None, loss, actions, y, kept, bad=bad)
        shares, finite = found.shares.astype(values.dtype), jnp.isfinite(values)
        terms = weigh(shares, values, kept, jax.lax.stop_gradient(values))
        total = among_finite(terms.sum(), *(jnp.where(finite, a, 0).sum() for a in (terms, shares)))
        if jnp.issubdtype(weights.dtype, jnp.floating):
            total += returning(functools.partial(tile_losses, None, loss, actions, y), finite & ~kept, shares)
    return mean_of_sum(total, Weights(found.shares, kept, found.total, valid))[0]


_risk_compiled = compiled_light(_risk)


def _padded(sample: Sample) -> tuple:
    """The sample, perhaps with a longer first axis, and which places on that axis are its own."""
    if not all(leaf.size and leaf.ndim for leaf in jax.tree.leaves(sample.x)):
        return sample, None
    (actions, y, own), weights = padded("actions", Sample(sample.x, sample.y, None), sample.weights)
    return Sample(actions, y, weights), own


@on_any_mesh
def risk(loss: Callable, actions: Any, y: Any, *, weights: Any = None) -> Any:
    """Σ wᵢ loss(actionsᵢ, yᵢ) / Σ wᵢ over the rows with wᵢ > 0, where any number of leading axes count rows.

    Those axes are the shape of `weights`. Without weights, the last axis of `actions` holds a vector action
    if the loss can take one, and all other axes count rows. A row with weight 0 may hold any label or action.

    >>> from jaxrisk.losses import Softmax
    >>> logits, tokens = np.zeros((2, 3, 4)), np.array([[1, 2, 3], [0, -100, -100]])
    >>> round(float(risk(Softmax(), logits, tokens, weights=tokens >= 0)), 4)
    1.3863
    """
    check_loss(loss)
    actions = as_tree(actions, "actions")
    if not jax.tree.leaves(actions):
        raise ValueError("actions holds no array.")
    if y is not None:
        y = as_array(y, "y") if isinstance(loss, Loss) else as_tree(y, "y")
    sample = Sample(actions, y, None if weights is None else as_array(weights, "weights"))
    wide = any(isinstance(a, np.ndarray) and a.dtype.itemsize == 8 for a in jax.tree.leaves(sample))
    if wide and not jax.enable_x64.value:
        with np.errstate(over="ignore"):
            rows = narrowed(_flattened(loss, sample), x_as_float=True)
        sample = jax.tree.map(lambda whole, narrow: narrow.reshape(whole.shape), sample, rows)
    if not is_bare():
        return _risk(loss, jax.tree.map(jnp.asarray, sample))
    value = _risk_compiled(loss, *_padded(sample))
    if np.isnan(np.asarray(value)):
        rows = _flattened(loss, sample._replace(weights=None if weights is None else np.asarray(weights)))
        # An action that is NaN comes from a diverged model, which is no mistake in the input.
        raise_for_sample(loss, action_like(itself, rows.x), rows._replace(x=None))
        kept = slice(None) if weights is None else host_kept(rows.weights)
        if not any(np.isnan(np.asarray(a)[kept]).any() for a in jax.tree.leaves(rows.x)):
            explain_nan(itself, loss, rows, blame_loss=True)
    return value
