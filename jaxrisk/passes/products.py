"""The Gram matrix of one tile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxrisk.parts.precision import matmul

# On a CPU, narrower or more numerous blocks lost more in speed than they saved in multiplications.
_BLOCK, _MOST_BLOCKS = 192, 4


def half_square(rows: Array, *, cached: bool = False) -> list[list[Array]]:
    """The blocks of rowsᵀ rows on and below its diagonal. Summing these is cheaper than summing `square`.

    Rows that are `cached` by one core cost little to transpose.
    """
    count = min(rows.shape[1] // _BLOCK, _MOST_BLOCKS)
    if count < 2:
        return [[matmul(lax.optimization_barrier(rows.T) if cached else rows.T, rows)]]
    # Left to itself, XLA folds the transposition into each product, which then takes twice as long.
    parts = lax.optimization_barrier([part.T for part in jnp.array_split(rows, count, axis=1)])
    return [[matmul(parts[i], parts[j].T) for j in range(i + 1)] for i in range(count)]


def mirrored(blocks: list[list[Array]]) -> Array:
    """The symmetric matrix with these blocks on and below its diagonal."""
    places = range(len(blocks))
    return jnp.block([[blocks[i][j] if j <= i else blocks[j][i].T for j in places] for i in places])


def square(rows: Array) -> Array:
    """rowsᵀ rows."""
    return mirrored(half_square(rows))


def _plain(rows: Array, factors: Array) -> Array:
    return square(rows * jnp.sqrt(factors)[:, None])


_sharing = jax.custom_batching.custom_vmap(_plain)


@_sharing.def_vmap
def _sharing_batched(size: int, batched: Any, rows: Array, factors: Array) -> tuple[Array, bool]:
    width = rows.shape[-1]
    if batched[0] or size < 2 * width:
        return jax.vmap(_plain, [0 if mapped else None for mapped in batched])(rows, factors), True
    # Many weightings of the same rows are one matrix product with the rows' outer products.
    # Transposed, each pair of columns is a product of two contiguous vectors.
    pairs, columns = np.triu_indices(width), lax.optimization_barrier(rows.T)
    left, right = (columns.at[side].get(mode="promise_in_bounds") for side in pairs)
    places = np.zeros((width, width), np.int32)
    places[pairs] = places[pairs[::-1]] = np.arange(len(pairs[0]))
    return matmul(factors, (left * right).T)[:, places], True


@jax.custom_jvp
def weighted_square(rows: Array, factors: Array) -> Array:
    """rowsᵀ diag(factors) rows, for factors that are not negative. It has a derivative where they are 0."""
    return _sharing(rows, factors)


def _weighted_square_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, factors), (moved_rows, moved_factors) = primals, tangents
    half = jnp.zeros_like(rows) if isinstance(moved_rows, SymbolicZero) else moved_rows * factors[:, None]
    if not isinstance(moved_factors, SymbolicZero):
        half += rows * moved_factors[:, None] / 2
    change = matmul(rows.T, half)
    return weighted_square(rows, factors), change + change.T


weighted_square.defjvp(_weighted_square_jvp, symbolic_zeros=True)
