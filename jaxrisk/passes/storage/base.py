"""What compiled code asks of rows that are not one JAX array."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.passes.tiles import Tile


class Stored(eqx.Module):
    """Rows that compiled code reads a few at a time."""

    shape: tuple[int, ...] = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)

    @abc.abstractmethod
    def take(self, index: Array) -> Array:
        """The rows at `index`, as a dense array."""

    def take_tile(self, tile: Tile) -> Array:
        """The rows of `tile`, as a dense array."""
        return self.take(tile.start + jnp.arange(tile.size))

    def copy_tile(self, tile: Tile) -> Array:
        """As `take_tile`, for rows that several kernels will read."""
        return self.take_tile(tile)

    def expecting(self, index: Array) -> Array:
        """`index`, after preparing to read those rows again and again."""
        return index

    @property
    def entries(self) -> int:
        """How many numbers a pass reads."""
        return self.shape[0] * self.shape[1]


def is_stored(node: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(node, Stored)


def has_stored(sample: Any) -> bool:
    """Whether some rows are not in one JAX array."""
    return any(map(is_stored, jax.tree.leaves(sample, is_leaf=is_stored)))


def take_sample(sample: Any, rows: Array | Tile) -> Any:
    """`take_rows` of everything in `sample`. A scalar stands for all rows, and stays."""
    return jax.tree.map(lambda a: take_rows(a, rows) if a.shape else a, sample, is_leaf=is_stored)


def take_rows(array: Any, rows: Array | Tile) -> Array:
    """Some `rows` of an array or of a `Stored`. An index is clipped to their range."""
    if isinstance(array, Stored):
        return array.take_tile(rows) if isinstance(rows, Tile) else array.take(rows)
    if isinstance(rows, Tile):
        return rows.take(array)
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)
