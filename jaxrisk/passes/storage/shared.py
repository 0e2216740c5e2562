"""On a CPU, a large NumPy array or memory map is read where it lies."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.passes.storage.base import Stored, take_rows
from jaxrisk.passes.tiles import Tile

ALIGNMENT = 64
"""`jax.device_put` shares memory that is aligned to this many bytes. A copy costs as much as ten passes."""


class Shared(Stored):
    """A host matrix, seen through the aligned interior of its memory and a copy of its outermost rows."""

    inner: Array
    skipped: Any
    """How many entries precede `inner`. It is traced, so that a new address does not recompile."""
    ends: Any
    strides: tuple[int, ...] = eqx.field(static=True)

    def take(self, index: Array) -> Array:
        (count, width), (down, across) = self.shape, self.strides
        starts = index * down - self.skipped
        if across == 1:
            rows = jax.vmap(
                lambda start: lax.dynamic_slice(self.inner, (start,), (width,), allow_negative_indices=False)
            )(starts)
        else:
            places = starts[:, None] + across * jnp.arange(width)[None]
            rows = self.inner.at[places].get(mode="clip", wrap_negative_indices=False)
        edge = len(self.ends) // 2
        outer = (index < edge) | (index >= count - edge)
        place = jnp.where(index < edge, index, index - (count - 2 * edge))
        return jnp.where(outer[:, None], take_rows(jnp.asarray(self.ends), place), rows)

    def copy_tile(self, tile: Tile) -> Array:
        # XLA would turn `take_tile` into three copies.
        (count, width), edge = self.shape, len(self.ends) // 2
        if self.strides != (width, 1) or tile.size * width > len(self.inner):
            return self.take_tile(tile)

        def inside() -> Array:
            start = tile.start * width - self.skipped
            return lax.dynamic_slice(self.inner, (start,), (tile.size * width,)).reshape(tile.size, width)

        interior = (tile.start >= edge) & (tile.start + tile.size <= count - edge)
        return lax.cond(interior, inside, lambda: self.take_tile(tile))


def shared(x: np.ndarray) -> Shared | None:
    """`x` without a copy, if the device, its type and its layout allow that."""
    lanes, (count, width) = ALIGNMENT // x.itemsize, x.shape
    strides = tuple(stride // x.itemsize for stride in x.strides)
    span = (count - 1) * strides[0] + (width - 1) * strides[1] + 1
    regular = min(strides) > 0 and x.flags.aligned and count > 2 * lanes
    narrowed = x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)
    if (
        jax.default_backend() != "cpu"
        or narrowed
        or not regular
        or span > jnp.iinfo(jnp.result_type(int)).max
    ):
        return None
    flat = np.lib.stride_tricks.as_strided(x, (span,), (x.itemsize,), writeable=False)
    skipped, edge = -x.ctypes.data % ALIGNMENT // x.itemsize, -(-lanes // strides[0])
    inner = jax.device_put(flat[skipped : skipped + span - lanes])
    return Shared(x.shape, x.dtype, inner, np.int32(skipped), np.concatenate([x[:edge], x[-edge:]]), strides)
