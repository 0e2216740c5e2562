"""Sparse matrices: products that read only the stored entries, and standardizing without filling in."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.precision import matmul
from jaxrisk.passes.storage.base import Stored, take_rows
from jaxrisk.passes.storage.packets import Packets

# Entries within this many ε of each other are equal but for rounding.
_TIED = 4


class Sparse(Stored):
    """A matrix with at most one entry in each place, held by rows and, for a fit, by columns too."""

    rows: Packets
    columns: Any

    @property
    def entries(self) -> int:
        return self.rows.values.size

    def take(self, index: Array) -> Array:
        return self.rows.dense(index, self.shape[1])

    def times(self, matrix: Array, kept: Any) -> Array:
        """X matrix, with zeros for the rows that are not `kept`, whatever they hold."""
        rows = self.rows
        if kept is not None:
            rows = rows.with_values(jnp.where(take_rows(kept, rows.lines)[:, None], rows.values, 0))
        return rows.times(matrix)

    def standardized(self, center: Array, scale: Array, intercept: bool, kept: Array | None) -> "Centered":
        """[(X − center) / scale, 1], with zeros in the rows that are not `kept`."""
        (count, width), rows, columns = self.shape, self.rows, self.columns

        def counted(row: Array) -> Array:
            return row < count if kept is None else (row < count) & take_rows(kept, row)

        # Only a column without zeros can lie far from 0 for its spread. Its entries are centered themselves.
        filled = columns.add_up(lambda entries: counted(entries.places).astype(jnp.int32))
        shift = jnp.where(filled == (count if kept is None else kept.sum()), center, 0)

        def moved(packets: Packets, row: Array, column: Array) -> Packets:
            values = (packets.values - take_rows(shift, column)) * take_rows(1 / scale, column)
            return packets.with_values(jnp.where(counted(row) & (column < width), values, 0))

        rows = moved(rows, rows.lines[:, None], rows.places)
        columns = moved(columns, columns.places, columns.lines[:, None])
        common = jnp.pad((shift - center) / scale, (0, int(intercept)), constant_values=1)
        return Centered((count, len(common)), self.dtype, rows, columns, common, kept)


class Centered(Stored):
    """A sparse matrix, which may lack the last column, plus one `common` row in each row that is `kept`."""

    rows: Packets
    columns: Packets
    common: Array
    kept: Array | None

    @property
    def entries(self) -> int:
        return self.rows.values.size

    def _masked(self, values: Array, index: Array | None = None) -> Array:
        if self.kept is None:
            return values
        kept = self.kept if index is None else take_rows(self.kept, index)
        return jnp.where(kept.reshape(-1, *(1,) * (values.ndim - 1)), values, 0)

    def _widened(self, sums: Array) -> Array:
        """Sums over the stored columns, along the last axis and for all columns."""
        return jnp.pad(sums.T, [(0, 0)] * (sums.ndim - 1) + [(0, self.shape[1] - len(sums))])

    def take(self, index: Array) -> Array:
        return self._masked(self.rows.dense(index, self.shape[1]) + self.common[None], index)

    def times(self, params: Array) -> Array:
        """Z paramsᵀ."""
        return self._masked(self.rows.times(params.T) + matmul(self.common, params.T)[None])

    def pull(self, values: Array) -> Array:
        """valuesᵀ Z."""
        values = self._masked(values)
        return self._widened(self.columns.times(values)) + jnp.multiply.outer(values.sum(axis=0), self.common)

    def moments(self, weights: Array) -> Array:
        """Each column's Σ w z and Σ w z², and a bound on its Σ w |z|."""

        def total(power: Any) -> Array:
            return self._widened(
                self.columns.add_up(lambda e: power(e.values) * take_rows(weights, e.places))
            )

        first, second, size = map(total, (jnp.positive, jnp.square, jnp.abs))
        whole = self.common * self._masked(weights).sum()
        return jnp.stack([first + whole, second + self.common * (2 * first + whole), size + jnp.abs(whole)])

    def log_gaps(self) -> Array:
        """Each column's mean log of how far an entry lies from 0 or, if nearer, from the one before."""
        stored = self.columns
        values, lines = stored.values.reshape(-1), jnp.repeat(stored.lines, stored.values.shape[1])
        sizes, gaps = jnp.abs(values), jnp.abs(values - jnp.roll(values, 1))
        apart = (lines == jnp.roll(lines, 1)) & (gaps > _TIED * jnp.finfo(self.dtype).eps * sizes)
        gaps = jnp.where(apart, jnp.minimum(gaps, sizes), sizes).reshape(stored.values.shape)
        logs = stored.with_values(jnp.log(jnp.where(gaps > 0, gaps, 1))).add_up(lambda e: e.values)
        return logs / jnp.maximum(stored.add_up(lambda e: (e.values != 0).astype(self.dtype)), 1)

    def row_squares(self) -> Array:
        """Each row's sum of squares, of its stored entries."""
        return self.rows.add_up(lambda entries: entries.values * entries.values)

    def dense_columns(self, index: Array) -> Array:
        """The columns at `index`."""
        stored = self.columns
        targets = jnp.full(self.shape[1] + 1, len(index)).at[index].set(jnp.arange(len(index)))
        dense = jnp.broadcast_to(self.common[index], (self.shape[0], len(index)))
        where = stored.places, take_rows(targets, stored.lines)[:, None]
        return self._masked(dense.at[where].add(stored.values, mode="drop"))
