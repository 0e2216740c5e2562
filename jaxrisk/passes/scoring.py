"""The pass behind every risk: predictors × rows, one tile at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array

from jaxrisk.parts.control import any_lane
from jaxrisk.parts.ensembles import member_count
from jaxrisk.parts.precision import float_dtype, is_bare, matmul
from jaxrisk.parts.predictors import Linear, itself
from jaxrisk.passes.blocks import first_kept, map_blocks, row_bytes, row_count, sum_blocks
from jaxrisk.passes.labels import label_marks
from jaxrisk.passes.returning import returning
from jaxrisk.passes.rows import Summary, among_finite, replace_removed, tile_losses, weigh, with_derivative_of
from jaxrisk.passes.storage.base import is_stored
from jaxrisk.passes.storage.sharded import map_shards, shard_count
from jaxrisk.passes.storage.sparse import Sparse
from jaxrisk.passes.tiles import Tile, even_size, map_tiles, sum_tiles, tile_bytes

# Rows traced to learn the memory of one. It is prime, so that sizes which grow with rows stand out.
_PROBE_ROWS = 10_007
# Work that fits in this many tiles is done in one piece, which saves copying x out tile by tile.
_UNTILED = 4
# Members that need no more bytes per row than this are scored side by side, as one matrix product.
# Small networks were twice as fast one at a time.
_NARROW_BYTES = 32
# The fewest rows in a tile of such members; 128 to 1,024 were within 10% of each other.
_NARROW_ROWS = 256
# Tiles of whole vector registers made selection 10 to 15% faster.
_ROW_MULTIPLE = 64


def _shaped(sample: Any, *leading: int) -> Any:
    """The shapes and types that JAX gives rows of `sample`, behind these `leading` axes."""
    narrow = jax.dtypes.canonicalize_dtype
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((*leading, *a.shape[1:]), narrow(a.dtype)), sample, is_leaf=is_stored
    )


def work_bytes(function: Callable, sample: Any) -> int:
    """The bytes per row of the largest array that `function` makes from rows of `sample`."""
    probe = _shaped(sample, _PROBE_ROWS)
    pending, largest = [jax.make_jaxpr(function)(probe).jaxpr], 4
    while pending:
        for equation in pending.pop().eqns:
            pending.extend(jaxprs_in_params(equation.params))
            for made in (v.aval for v in equation.outvars):
                if (size := getattr(made, "size", 1)) % _PROBE_ROWS == 0:
                    largest = max(largest, size // _PROBE_ROWS * made.dtype.itemsize)
    return largest


def _tile_rows(work: int, sample: Any) -> int:
    count = row_count(sample)
    if count * work <= _UNTILED * tile_bytes():
        return count
    return even_size(count, tile_bytes() // max(work, row_bytes(sample)))


def _spare_row(x: Any, kept: Array | None) -> Any:
    return None if kept is None or isinstance(x, Sparse) else first_kept(x, kept)


def _is_finite(actions: Array) -> Array:
    return jnp.isfinite(actions).reshape(len(actions), -1).all(axis=1)


def _sparse_actions(linear: Linear, x: Sparse, kept: Array | None) -> Array:
    """(rows, ...) for one predictor or many, with a derivative that no NaN in a removed row can reach."""
    coef = jnp.asarray(linear.coef)
    coef = coef.astype(float_dtype(coef, x))
    # A coefficient that is not finite spoils the zeros of its column too.
    intercept = linear.intercept.astype(coef.dtype) + lax.stop_gradient(0 * coef).sum(axis=-1)
    product = x.times(matrix := jnp.moveaxis(coef, -1, 0), None)
    if kept is not None:
        # A removed row keeps its action, which the derivative in its weight needs.
        product = with_derivative_of(lax.stop_gradient(product), x.times(matrix, kept | _is_finite(product)))
    return product + intercept[None]


def _loss_work(predictor: Any, loss: Any, sample: tuple, spare: Any) -> int:
    work = work_bytes(lambda rows: tile_losses(predictor, loss, *rows), sample)
    return work if spare is None else max(work, row_bytes(sample[0]))


def action_like(predictor: Any, x: Any) -> Any:
    """The shape and type of one row's action."""
    return jax.eval_shape(lambda row: jax.tree.map(jnp.asarray, predictor(row)), _shaped(x))


def actions(predictor: Any, x: Any) -> Any:
    """Every row's action."""
    if isinstance(x, Sparse):
        predictor.check(x.shape)
        return _sparse_actions(predictor, x, None)
    return map_blocks(functools.partial(_block_actions, predictor), x)


@eqx.filter_jit
def _block_actions(predictor: Any, x: Any) -> Any:
    size = _tile_rows(work_bytes(jax.vmap(lambda row: predictor(row)), x), x)
    return map_tiles(lambda tile: jax.vmap(lambda row: predictor(row))(tile.take(x)), row_count(x), size)


def losses(predictor: Any, loss: Any, x: Any, y: Any, kept: Array | None) -> Array:
    """Every row's loss, and 0 where the row is not kept."""
    spare = _spare_row(x, kept)
    if isinstance(x, Sparse):
        predictor, x = itself, _sparse_actions(predictor, x, kept)
    return map_blocks(functools.partial(_block_losses, predictor, loss, spare), x, y, kept)


@eqx.filter_jit
def _block_losses(predictor: Any, loss: Any, spare: Any, x: Any, y: Any, kept: Array | None) -> Array:
    def score(tile: Tile) -> Array:
        rows, labels, counted = tile.take((x, y, kept))
        values = tile_losses(predictor, loss, replace_removed(rows, counted, spare), labels, counted)
        return values if kept is None else jnp.where(counted, values, 0)

    return map_tiles(score, row_count(x), _tile_rows(_loss_work(predictor, loss, (x, y), spare), (x, y)))


def _weighted_sum(predictor: Any, loss: Any, sample: tuple, shares: Array, spare: Any, size: int) -> Any:
    """One sum or, with weights, the three that `among_finite` takes."""

    def total(terms: Array, tile: Tile) -> Array:
        return (terms if tile.fresh is None else jnp.where(tile.fresh, terms, 0)).sum()

    def plain(tile: Tile) -> Array:
        x, y, _ = tile.take(sample)
        return total(tile_losses(predictor, loss, x, y, factor=shares), tile)

    def weighted(tile: Tile) -> list[Array]:
        x, y, kept = tile.take(sample)

        def score(rows: Array) -> Array:
            return tile_losses(predictor, loss, replace_removed(x, rows, spare), y, rows)

        values = score(kept)
        parts, given = tile.take(shares).astype(values.dtype), _raw_losses(predictor, loss, x, y)
        terms, finite = weigh(parts, values, kept, given), jnp.isfinite(given)
        sums = [total(a, tile) for a in (terms, jnp.where(finite, terms, 0), jnp.where(finite, parts, 0))]
        removed = finite & ~kept & (True if tile.fresh is None else tile.fresh)
        return [sums[0] + returning(score, removed, parts), *sums[1:]]

    def summarized(tile: Tile) -> Array:
        x, y, kept = tile.take(sample)
        values = tile_losses(predictor, loss, replace_removed(x, kept, spare), y, kept)
        if kept is None:
            terms = loss.terms(values, shares.astype(values.dtype))
        else:
            terms = loss.terms(jnp.where(kept, values, 0), tile.take(shares).astype(values.dtype))
            terms = [jnp.where(kept, term, 0) for term in terms]
        return jnp.stack([total(term, tile) for term in terms])

    if isinstance(loss, Summary):
        return sum_tiles(summarized, row_count(sample), size)
    if sample[2] is None:
        return sum_tiles(plain, row_count(sample), size)
    return sum_tiles(weighted, row_count(sample), size, compensated=[True, False, False])


def _raw_losses(predictor: Any, loss: Any, x: Any, y: Any) -> Array:
    """The losses of rows as they were given, NaN for a bad label, with no derivative."""
    values = lax.stop_gradient(tile_losses(predictor, loss, x, y))
    if y is None:
        return values
    return jnp.where(jnp.isnan(label_marks(loss, action_like(predictor, x), y, None)), jnp.nan, values)


@jax.custom_jvp
def _masked_product(x: Array, coef: Array, kept: Array) -> Array:
    """x @ coefᵀ, with a derivative that no NaN in a removed row can reach, and no copy of `x`."""
    return matmul(x, coef.T)


def _masked_product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, coef, kept), (moved_x, moved_coef, _) = primals, tangents
    product = _masked_product(x, coef, kept)

    def cleaned(coef: Array) -> Array:
        def part(tile: Tile) -> Array:
            return matmul(jnp.where(tile.take(kept | _is_finite(product))[:, None], tile.take(x), 0), coef.T)

        return map_tiles(part, len(x), _tile_rows(row_bytes(x), x))

    # Without both checkpoints, reverse mode would make room for the cleaned rows in either branch.
    @jax.checkpoint
    def along(coef: Array, spoiled: Array) -> Array:
        return lax.cond(spoiled, jax.checkpoint(cleaned), lambda coef: matmul(x, coef.T), coef)

    change = jnp.zeros_like(product) if isinstance(moved_x, SymbolicZero) else matmul(moved_x, coef.T)
    if not isinstance(moved_coef, SymbolicZero):
        change += along(moved_coef, any_lane(~jnp.isfinite(lax.stop_gradient(product).sum())))
    return product, change


_masked_product.defjvp(_masked_product_jvp, symbolic_zeros=True)


def _settled(sums: Any) -> Array:
    return among_finite(*sums) if isinstance(sums, list) else sums


@eqx.filter_jit
def _settled_block(function: Callable, *arguments: Any) -> Array:
    return _settled(function(*arguments))


def _summed(function: Callable, scored: Any, loss: Any, spare: Any, *sample: Any) -> Array:
    # A bare call has no derivative, so its blocks need not compute the sums that only a derivative reads.
    part = functools.partial(_settled_block, function) if is_bare() else function
    return _settled(sum_blocks(functools.partial(part, scored, loss, spare), *sample))


def weighted_sum(predictor: Any, loss: Any, x: Any, y: Any, shares: Array, kept: Array | None) -> Array:
    """Σ shares × losses over the kept rows."""
    spare = _spare_row(x, kept)
    if isinstance(x, Sparse):
        predictor, x = itself, _sparse_actions(predictor, x, kept)
    return _summed(_block_sum, predictor, loss, spare, x, y, shares, kept)


@eqx.filter_jit
def _block_sum(predictor: Any, loss: Any, spare: Any, x: Any, y: Any, shares: Array, kept: Any) -> Any:
    if kept is not None and type(predictor) is Linear and _tile_rows(work_bytes(predictor, x), x) == len(x):
        # Replacing rows would cost more than the product itself. The actions stand in for them instead.
        dtype, intercept = action_like(predictor, x).dtype, predictor.intercept
        x = _masked_product(x.astype(dtype), predictor.coef.astype(dtype), kept)
        predictor, spare = (lambda product: product + intercept.astype(dtype)), None
    size = _tile_rows(_loss_work(predictor, loss, (x, y), spare), (x, y))
    return _weighted_sum(predictor, loss, (x, y, kept), shares, spare, size)


def weighted_sums(ensemble: Any, loss: Any, x: Any, y: Any, shares: Array, kept: Array | None) -> Array:
    """`weighted_sum` for each member of a stacked ensemble, whose members may be sharded too."""
    (arrays, rest), spare = eqx.partition(ensemble, eqx.is_array), _spare_row(x, kept)

    def score(arrays: Any) -> Array:
        members = eqx.combine(arrays, rest)
        if isinstance(x, Sparse):
            return _sparse_sums(members, loss, x, y, shares, kept)
        return _summed(_block_sums, members, loss, spare, x, y, shares, kept)

    return map_shards(score, arrays, 1 if is_bare() else shard_count(arrays))


def _sparse_sums(ensemble: Linear, loss: Any, x: Sparse, y: Any, shares: Array, kept: Any) -> Array:
    members, outputs = len(ensemble.coef), math.prod(ensemble.coef.shape[1:-1])
    group = even_size(members, _UNTILED * tile_bytes() // (max(x.shape) * outputs * x.dtype.itemsize))

    def score_group(tile: Tile) -> Array:
        products = _sparse_actions(tile.take(ensemble), x, kept)
        return jax.vmap(lambda own: weighted_sum(itself, loss, own, y, shares, kept), 1)(products)

    return map_tiles(score_group, members, group)


@eqx.filter_jit
def _block_sums(ensemble: Any, loss: Any, spare: Any, x: Any, y: Any, shares: Array, kept: Any) -> Any:
    arrays, rest = eqx.partition(ensemble, eqx.is_array)
    members, count = member_count(ensemble), row_count(x)
    first = eqx.combine(jax.tree.map(lambda a: a[0], arrays), rest)
    work = _loss_work(first, loss, (x, y), None)
    if type(first) is Linear:
        # Converting x to floats is shared by the members.
        work = max(4, action_like(first, x).size * action_like(first, x).dtype.itemsize)
    fewest = _NARROW_ROWS if type(first) is Linear or work <= _NARROW_BYTES else count
    own = sum(a.size // members * a.dtype.itemsize for a in jax.tree.leaves(arrays))
    group = even_size(members, tile_bytes() // max(work * min(fewest, count), own // _UNTILED))
    size = even_size(count, tile_bytes() // max(work * group, row_bytes((x, y))))
    if size >= _NARROW_ROWS:
        size = min(count, size + -size % _ROW_MULTIPLE)

    def score(member: Any) -> Any:
        return _weighted_sum(eqx.combine(member, rest), loss, (x, y, kept), shares, spare, size)

    def score_group(tile: Tile) -> Any:
        if group == 1:
            return jax.tree.map(lambda a: a[None], score(jax.tree.map(lambda a: a[0], tile.take(arrays))))
        return jax.vmap(score)(tile.take(arrays))

    return map_tiles(score_group, members, group)
