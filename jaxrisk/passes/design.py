"""A linear fit's rows, and the passes over them: Zθ, Zᵀu and Zᵀ diag(h) Z, one tile at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.precision import matmul
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.products import weighted_square
from jaxrisk.passes.storage.base import Stored, take_rows
from jaxrisk.passes.storage.sharded import map_shards, sum_shards
from jaxrisk.passes.storage.sparse import Centered, Sparse
from jaxrisk.passes.storage.streamed import Streamed
from jaxrisk.passes.tiles import Portion, Tile, even_size, map_tiles, sum_tiles, tile_bytes

GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread evenly over [0, 1)."""

# Z is kept, and passed over in one piece, if it fits in this many tiles.
_KEPT_TILES = 4
# A stored entry of a sparse matrix takes as long in a pass as this many dense ones.
_SPARSE_COST = 3
# In float64, this many tiles are added up without compensation, which saves compiling and loses a few ε.
_PLAINLY_ADDED = 256
_ROW_FIELDS = ("x", "labels", "offset", "weights", "subset", "kept", "values", "boost")


class Subset(NamedTuple):
    """Rows that stand for all: `boost` is 1 / (the chance that each had of being chosen)."""

    rows: Array
    """On a mesh, each shard counts its own from 0."""
    boost: Array


def is_small(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether the Z of an x with this `shape` is small enough to keep."""
    return shape[0] * (shape[1] + 1) * dtype.itemsize <= _KEPT_TILES * tile_bytes()


def spread_rows(count: int, size: int) -> np.ndarray:
    """`size` of `count` rows, in order, whose spacing matches no period."""
    return np.sort((np.arange(size) * GOLDEN % 1 * count).astype(np.int32))


def _part(values: Any, rows: Array | Tile | None) -> Any:
    if isinstance(values, Stored) and rows is None:
        return take_rows(values, Tile(0, values.shape[0], None))
    return values if rows is None or not values.shape else take_rows(values, rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Design:
    """Z = [(x − center) / scale, 1], with each row's label, offset and weight. Z is never held if large.

    Rows of weight 0 read as 0. With a `basis`, coordinates φ stand for the parameters θ = φ basisᵀ.
    """

    x: Any
    labels: Any
    offset: Array | None
    weights: Array
    """They sum to 1. A single number stands for all rows."""
    center: Array
    scale: Array
    """Powers of two, so that scaling is exact."""
    sizes: Array
    """For each coordinate, the size of the numbers that a unit of it adds to an action."""
    intercept: bool = dataclasses.field(metadata={"static": True})
    formed: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether `x` already holds Z."""
    subset: Subset | None = None
    basis: Array | None = None
    kept: Array | None = None
    """The rows to read, if not those of positive weight."""
    lanes: int = dataclasses.field(default=1, metadata={"static": True})
    """How many fits share each pass under `vmap`."""
    shards: int = dataclasses.field(default=1, metadata={"static": True})
    """Into how many parts the rows are folded on a mesh."""
    values: Any = None
    """Whatever else a pass needs of each row."""
    boost: Array | None = None
    """For `thinned` rows, how many each stands for."""
    portion: Portion | None = None
    """The tiles that `sum` and `map` read, if not all."""

    @property
    def sparse(self) -> bool:
        """Whether products read only the stored entries of x."""
        return isinstance(self.x, Sparse | Centered)

    @property
    def row_cost(self) -> Any:
        """The work of a product with one row, in dense entries."""
        return _SPARSE_COST * self.x.entries / self.count if self.sparse else self.width

    @property
    def count(self) -> int:
        """The number of rows."""
        return self.x.shape[0]

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.sizes)

    @property
    def dtype(self) -> Any:
        """The float type of the arithmetic."""
        return self.weights.dtype

    @property
    def small(self) -> bool:
        """Whether Z is small enough to keep."""
        return is_small((self.count, len(self.scale)), self.dtype)

    def replace(self, **fields: Any) -> "Design":
        """A design that differs in these `fields`."""
        return dataclasses.replace(self, **fields)

    def kept_if_small(self) -> "Design":
        """The same design, holding Z if that is small or sparse."""
        return self.replace(x=self.batch(None).z, formed=True) if self.small or self.sparse else self

    def thinned(self, dtype: Any) -> "Design":
        """The subset as a design of its own, whose Z is held in `dtype`."""

        def rows(own: Design) -> Batch:
            assert own.subset is not None
            batch = own.batch(own.subset.rows)
            return batch._replace(z=batch.z.astype(dtype), boost=own.subset.boost)

        z, labels, offset, weights, boost, *_ = self._locally(map_shards, rows)
        fields = {"labels": labels, "offset": offset, "weights": weights, "boost": boost}
        return self.replace(x=z, formed=True, subset=None, kept=None, **fields)

    def batch(self, index: Array | Tile | None, *, padded: bool = True, reused: bool = False) -> Batch:
        """The dense rows at `index`, or all rows, as sparse as they are."""
        take = functools.partial(_part, rows=index)
        labels, offset, weights, kept, values, boost = jax.tree.map(
            take, (self.labels, self.offset, self.weights, self.kept, self.values, self.boost)
        )
        kept = weights > 0 if kept is None else kept
        if reused and isinstance(self.x, Stored) and isinstance(index, Tile):
            z: Any = self.x.copy_tile(index)
        else:
            z = self.x if self.sparse and index is None else take(self.x)
        ones = None
        if isinstance(z, Sparse):
            z = z.standardized(self.center, self.scale, self.intercept, kept if kept.ndim else None)
        elif not self.formed:
            z = (z.astype(self.dtype) - self.center[None]) * (1 / self.scale)[None]
            if self.intercept and (padded or self.width == 1):
                z = jnp.pad(z, ((0, 0), (0, 1)), constant_values=1)
            elif self.intercept:
                ones = jnp.broadcast_to(kept.astype(self.dtype), len(z))
            z = jnp.where(kept[:, None], z, 0) if kept.ndim else z
        return Batch(
            z,
            labels,
            offset,
            jnp.broadcast_to(weights, z.shape[0]),
            1.0 if boost is None else boost,
            values,
            ones,
        )

    def _locally(self, over: Callable, function: Callable[["Design"], Any]) -> Any:
        """`function` of each shard's own design, combined by `over`."""
        rows = {name: getattr(self, name) for name in _ROW_FIELDS}
        return over(lambda own: function(self.replace(**own, shards=1)), rows, self.shards)

    def glimpse(self, size: int) -> Batch:
        """About `size` dense rows from all over the design, whose spacing matches no period."""
        size = -(-size // self.shards)

        def rows(own: Design) -> Batch:
            if own.count <= size:
                return own._tile(Tile(0, own.count, None), dense=True)._replace(boost=None)
            return own.batch(jnp.asarray(spread_rows(own.count, size)))._replace(boost=None)

        return self._locally(map_shards, rows)

    def weighted_rows(self) -> Array:
        """√W Z, whole."""
        rows = self.glimpse(self.count)
        return rows.z * jnp.sqrt(rows.weights)[:, None]

    def _tile_rows(self, count: int, work: int, fewest: int = 1) -> int:
        work *= self.lanes
        row_bytes = max(work, len(self.scale) + 1, 4) * self.dtype.itemsize
        if count * row_bytes <= (_KEPT_TILES if self.formed and not self.sparse else 1) * tile_bytes():
            return count
        if self.boost is not None and fewest == 1 and work <= self.width:
            # Thin rows are at hand, and a tile of them would be a copy.
            return count
        budget = tile_bytes(streaming=work == fewest == 1 and not isinstance(self.x, Streamed))
        if self.portion is not None:
            # Cores side by side each keep their tile, and the rows it came from, in their own cache.
            budget = tile_bytes(streaming=True) // (4 if work == 1 else 1)
        return even_size(count, max(budget // row_bytes, fewest))

    def _tile(self, tile: Tile, *, dense: bool, padded: bool = True) -> Batch:
        if tile.size == self.count and not (dense and self.sparse):
            return self.batch(None)
        return self.batch(tile, padded=dense and padded, reused=dense)

    def sum(
        self,
        term: Callable[[Batch], Any],
        sampled: bool = False,
        *,
        work: int = 1,
        fewest: int = 1,
        dense: bool = False,
        padded: bool = True,
    ) -> Any:
        """Σ `term(batch)` over all rows, or over the subset if `sampled`.

        `work` is how many numbers the term needs for each row. A tile has at least `fewest` rows, for
        terms whose result is large. Only a `dense` term may read `batch.z` itself, and it
        must mind `batch.ones` unless it is `padded`.
        """
        if self.shards > 1:
            return self._locally(
                sum_shards,
                lambda own: own.sum(term, sampled, work=work, fewest=fewest, dense=dense, padded=padded),
            )
        subset = self.subset if sampled else None
        if self.sparse and not dense:
            if subset is None:
                return term(self.batch(None))
            boost = jnp.zeros(self.count, self.dtype).at[subset.rows].add(subset.boost)
            return term(self.batch(None)._replace(boost=boost))
        count = self.count if subset is None else len(subset.rows)
        size = self._tile_rows(count, work, fewest)

        def part(tile: Tile) -> Any:
            if subset is None:
                batch = self._tile(tile, dense=dense, padded=padded)
            else:
                index, boost = tile.take(subset)
                batch = self.batch(index)._replace(boost=boost)
            return term(batch if tile.fresh is None else batch._replace(weights=batch.weights * tile.fresh))

        exact = self.dtype != jnp.float64 or count > _PLAINLY_ADDED * size
        return sum_tiles(part, count, size, self.portion, compensated=exact)

    def map(self, function: Callable[[Batch], Any], *, work: int = 1, dense: bool = False) -> Any:
        """`function(batch)` for all rows, joined along the first axis."""
        if self.shards > 1:
            return self._locally(map_shards, lambda own: own.map(function, work=work, dense=dense))
        size = self.count if self.sparse and not dense else self._tile_rows(self.count, work)
        return map_tiles(lambda tile: function(self._tile(tile, dense=dense)), self.count, size, self.portion)

    def columns(self, index: Array) -> Array:
        """The columns of Z at `index`."""
        if self.sparse:
            return self.batch(None).z.dense_columns(index)
        return self.map(lambda batch: batch.z.at[:, index].get(mode="promise_in_bounds"), dense=True)

    def mean(self, values: Array) -> Array:
        """Σ wᵢ valuesᵢ, for one number a row."""
        return (self.weights * values).sum() if self.weights.ndim else self.weights * values.sum()

    def share(self, sampled: bool) -> float:
        """The fraction of a pass that `sum` makes."""
        return len(self.subset.rows) / self.count if sampled and self.subset is not None else 1.0

    def expand(self, coordinates: Array) -> Array:
        """The parameters that multiply a batch's `z`."""
        return coordinates if self.basis is None else matmul(coordinates, self.basis.T)

    def reduce(self, covectors: Array) -> Array:
        """Rows of `z`, or gradients, in the design's coordinates."""
        return covectors if self.basis is None else matmul(covectors, self.basis)

    def product(self, coordinates: Array) -> Array:
        """Zθ for every row."""
        params = self.expand(coordinates)
        return self.map(lambda batch: batch.times(params))

    def pull(self, values: Array) -> Array:
        """Σ wᵢ valuesᵢ zᵢ."""
        return self.reduce(self.replace(values=values).sum(lambda b: b.pull(b.weights * b.values)))

    def gram(self, values: Array | None = None, sampled: Any = False) -> Array:
        """Σ wᵢ valuesᵢ zᵢzᵢᵀ, for values that are not negative."""

        def term(batch: Batch) -> Array:
            factor = batch.weights * batch.boost * (1 if values is None else batch.values)
            return weighted_square(self.reduce(batch.z), factor)

        return self.replace(values=values).sum(term, sampled, fewest=self.width, dense=True)
