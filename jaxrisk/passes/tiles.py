"""The one loop over rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# On a CPU, 2 to 4 MiB was fastest on JAX 0.10 and 0.12: smaller tiles stay on one core, larger ones leave
# the cache. An accelerator wants few, large kernels; its figure bounds memory and has not been tuned.
_CPU_TILE_BYTES = 4 << 20
_ACCELERATOR_TILE_BYTES = 64 << 20
# A matrix-vector product is best kept on the core that read the tile: sharing a larger tile gained 10%
# between cores with a common cache, and took twice as long between cores without.
_CPU_STREAMING_BYTES = 1 << 20


def tile_bytes(*, streaming: bool = False) -> int:
    """How large the largest array in one tile's work should be. `streaming` work has no matrix product."""
    if jax.default_backend() != "cpu":
        return _ACCELERATOR_TILE_BYTES
    return _CPU_STREAMING_BYTES if streaming else _CPU_TILE_BYTES


def even_size(count: int, most: int) -> int:
    """The size, at most `most`, that covers `count` in the fewest tiles with the least overlap."""
    return -(-count // -(-count // max(most, 1)))


class Tile(NamedTuple):
    """`size` consecutive rows from `start`.

    The last tile overlaps the one before, so that nothing is padded and the loop body compiles once.
    `fresh` marks the rows that no earlier tile held; None means all.
    """

    start: Any
    size: int
    fresh: Array | None

    def take(self, tree: Any) -> Any:
        """This tile's rows of every array in `tree`."""
        return jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, self.start, self.size, allow_negative_indices=False), tree
        )


class Portion(NamedTuple):
    """One of several equal runs of tiles."""

    number: Any
    of: Any


def _tile(number: Any, count: Any, size: int) -> Tile:
    if isinstance(count, int) and count % size == 0:
        return Tile(number * size, size, None)
    start = jnp.minimum(number * size, count - size)
    return Tile(start, size, start + jnp.arange(size) >= number * size)


def fold_tiles(
    step: Callable[[Any, Tile], Any], initial: Any, count: Any, size: int, portion: Portion | None = None
) -> Any:
    """Carry a value through tiles that cover `count` ≥ `size` rows. `count` may be traced.

    Reverse-mode derivatives recompute each tile, so they too need the memory of one.
    """
    if isinstance(count, int) and count == size and portion is None:
        return step(initial, Tile(0, size, None))

    def body(number: Array, carry: Any) -> Any:
        return step(carry, _tile(number, count, size))

    tiles = -(-count // size)
    if portion is None:
        return lax.fori_loop(0, tiles, jax.checkpoint(body, prevent_cse=False), initial)
    first, last = (lax.div(tiles * (portion.number + edge), portion.of).astype(int) for edge in (0, 1))
    return lax.fori_loop(first, last, body, initial)


def sum_tiles(
    term: Callable[[Tile], Any],
    count: Any,
    size: int,
    portion: Portion | None = None,
    *,
    compensated: Any = True,
) -> Any:
    """Σ `term(tile)`. The term must give no weight to rows that are not `fresh`.

    If `compensated`, the rounding error does not grow with the number of tiles. That may be a boolean for
    each part of the term: XLA can drop a part that nothing reads only if it is not compensated.
    """
    if isinstance(count, int) and count == size and portion is None:
        return term(Tile(0, size, None))
    term = _traced_once(term, size)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, _tile(0, count, size)))
    if not compensated:
        return fold_tiles(
            lambda total, tile: jax.tree.map(jnp.add, total, term(tile)), zeros, count, size, portion
        )

    def step(carry: tuple, tile: Tile) -> tuple:
        addend = jax.tree.map(jnp.add, term(tile), carry[1])
        total = jax.tree.map(jnp.add, carry[0], addend)
        lost = jax.tree.map(_lost, carry[0], addend, total)
        return total, jax.tree.map(
            lambda wanted, new, old: new if wanted else old, compensated, lost, carry[1]
        )

    return fold_tiles(step, (zeros, zeros), count, size, portion)[0]


def _lost(before: Array, addend: Array, after: Array) -> Array:
    """What rounding dropped from `addend` (Kahan), and 0 once the sum is not finite."""
    return lax.stop_gradient(jnp.where(jnp.isfinite(after), addend - (after - before), 0))


def map_tiles(function: Callable[[Tile], Any], count: int, size: int, portion: Portion | None = None) -> Any:
    """`function(tile)` for all rows, joined along the first axis. It is 0 outside the `portion`."""
    if count == size and portion is None:
        return function(Tile(0, size, None))
    function = _traced_once(function, size)
    shapes = jax.eval_shape(function, _tile(0, count, size))
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(count, *a.shape[1:])), shapes)

    def step(joined: Any, tile: Tile) -> Any:
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_slice_in_dim(a, b, tile.start, 0), joined, function(tile)
        )

    return fold_tiles(step, empty, count, size, portion)


def _traced_once(function: Callable[[Tile], Any], size: int) -> Callable:
    """Share one trace between finding a result's shape and building the loop."""
    traced = jax.jit(lambda start, fresh: function(Tile(start, size, fresh)), inline=True)
    return lambda tile: traced(jnp.asarray(tile.start, int), tile.fresh)
