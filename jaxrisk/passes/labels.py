"""Whether a sample's labels are in its loss's domain."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.losses.base import Loss
from jaxrisk.parts.matrices import totals
from jaxrisk.passes.blocks import sum_blocks
from jaxrisk.passes.tiles import even_size, sum_tiles, tile_bytes


def has_nan(row: Any) -> Any:
    """Whether any array in `row` holds a NaN."""
    found: Any = False
    for leaf in map(jnp.asarray, jax.tree.leaves(row)):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            found |= jnp.isnan(leaf).any()
    return found


def label_marks(loss: Any, action: Any, y: Any, kept: Array | None) -> Array:
    """A mark for each row, such that the marks sum to NaN exactly when the labels are invalid.

    NaN marks a label outside the domain, −∞ a −1 that stands for class 0, and +∞ a value that the
    coding {−1, +1} lacks. `action` gives only a shape and a type.
    """

    def mark(label: Any) -> Array:
        if not isinstance(loss, Loss):
            return jnp.where(has_nan(label), jnp.nan, 0)
        like, read = loss.read(jnp.zeros(action.shape, action.dtype), label)
        coding: Any = 0
        if loss.binary and like.ndim == 0:
            raw = label.reshape(()).astype(read.dtype)
            coding = jnp.where(raw == -1, -jnp.inf, jnp.where(raw == 1, 0, jnp.inf))
        return jnp.where(loss.accepts(like, read), coding, jnp.nan)

    marks = jax.vmap(mark)(lax.stop_gradient(y)).astype(jnp.float32)
    return marks if kept is None else jnp.where(kept, marks, 0)


@eqx.filter_jit
def _mark_total(loss: Any, action: Any, y: Any, kept: Array | None) -> Array:
    """The sum of `label_marks`."""
    count = len(jax.tree.leaves(y)[0])
    size = even_size(count, tile_bytes() * count // sum(4 * max(a.size, count) for a in jax.tree.leaves(y)))
    # A mark that overlapping tiles add twice changes nothing.
    return sum_tiles(
        lambda tile: totals(label_marks(loss, action, *tile.take((y, kept))))[0],
        count,
        size,
        compensated=False,
    )


def labels_valid(loss: Any, action: Any, y: Any, kept: Array | None) -> Array:
    """Whether the loss's settings and all kept labels are valid, and use one coding."""
    valid = jnp.asarray(loss.settings_valid() if isinstance(loss, Loss) else True)
    if y is None:
        return valid
    return valid & ~jnp.isnan(sum_blocks(functools.partial(_mark_total, loss, action), y, kept))
