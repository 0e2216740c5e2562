"""Factoring symmetric matrices that may be singular."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.precision import matmul

# The largest matrix to eliminate row by row. At this order, a row takes about a microsecond.
_BLOCK = 128
# XLA leaves a sum of up to 32 terms in one kernel. Above 1,024, adding one by one is slow and loses digits.
_WHOLE_SUM, _SHORT_SUM = 32, 1024


def epsilon(array: Any) -> float:
    """The spacing of `array`'s floats near 1."""
    return float(jnp.finfo(array.dtype).eps)


def diagonal(matrix: Array) -> Array:
    """As a slice, which needs no kernel of its own."""
    return lax.slice(matrix.reshape(-1), (0,), (matrix.size,), (len(matrix) + 1,))


def add_diagonal(matrix: Array, diagonal: Any) -> Array:
    """matrix + diag(diagonal)."""
    added = jnp.broadcast_to(jnp.asarray(diagonal, matrix.dtype), len(matrix))
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + added[None], matrix)


def equilibrated(matrix: Array, floor: Any = 0.0) -> tuple[Array, Array]:
    """S matrix S and the diagonal of S, which makes every diagonal entry above `floor` 1."""
    sizes = jnp.maximum(diagonal(matrix), floor)
    scale = jnp.where(sizes > 0, lax.rsqrt(sizes), 1)
    return matrix * scale[:, None] * scale[None], scale


def cholesky(matrix: Array) -> Array:
    """The lower factor, which is NaN unless `matrix` is positive definite."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def cholesky_solve(lower: Array, vector: Array) -> Array:
    """(lower lowerᵀ)⁻¹ vector."""
    solve = functools.partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True)
    return solve(solve(vector[:, None]), transpose_a=True)[:, 0]


def lower_inverse(lower: Array) -> Array:
    """The inverse of a lower triangular matrix."""
    return lax.linalg.triangular_solve(
        lower, jnp.eye(len(lower), dtype=lower.dtype), left_side=True, lower=True
    )


def _eliminated(matrix: Array) -> Array:
    """`inverse_factor`, one row at a time.

    LAPACK would take 0.5 s to load and to compile its changes of layout, and would leave threads spinning.
    """
    order = len(matrix)

    # Right of the diagonal stands what remains to be factored. Left of it grows L⁻¹ D, for matrix = L D Lᵀ.
    # With nothing else in it, the update is made in place, and ten times faster.
    def eliminate(number: Array, state: tuple) -> tuple:
        work = state[0] - state[1][:, None] * state[2][None]
        pick = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        row, place = pick(work, number, 0), lax.iota(np.int32, order)
        pivot = pick(row, number, 0)
        factors = jnp.where(place > number, pick(work, number, 1) / jnp.where(pivot > 0, pivot, jnp.nan), 0)
        return work, factors, jnp.where(place == number, 2 * row, row)

    zeros = jnp.zeros_like(matrix[0])
    work = lax.fori_loop(np.int32(0), np.int32(order), eliminate, (matrix, zeros, zeros))[0]
    pivots = diagonal(work)
    roots = lax.rsqrt(jnp.where(pivots > 0, pivots, jnp.nan))
    return jnp.where(jnp.tri(order, dtype=bool), work * (roots * roots)[None] * roots[:, None], 0)


def inverse_factor(matrix: Array) -> Array:
    """`lower_inverse(cholesky(matrix))`, by block elimination."""
    order = len(matrix)
    if jax.default_backend() != "cpu":
        return lower_inverse(cholesky(matrix))
    if order <= _BLOCK:
        return _eliminated(matrix)
    blocks = -(-2 * order // _BLOCK)
    size = -(-order // blocks)
    place = jnp.arange(blocks * size)

    # Left of the block stands the result so far, and right of it what remains to be factored.
    def eliminate(number: Array, work: Array) -> Array:
        start, later = number * size, place >= (number + 1) * size
        rows = lax.dynamic_slice_in_dim(work, start, size)
        pivot = inverse_factor(lax.dynamic_slice_in_dim(rows, start, size, axis=1))
        rows = matmul(
            pivot, lax.dynamic_update_slice_in_dim(rows, jnp.eye(size, dtype=work.dtype), start, axis=1)
        )
        below = later[:, None] & ((place >= start) & ~later)[None]
        work = jnp.where(below, 0, work) - matmul(jnp.where(later[:, None], rows.T, 0), rows)
        return lax.dynamic_update_slice_in_dim(work, jnp.where(later[None], 0, rows), start, axis=0)

    padded = add_diagonal(jnp.pad(matrix, (0, len(place) - order)), place >= order)
    return lax.fori_loop(0, blocks, eliminate, padded)[:order, :order]


def with_least_damping(factor: Callable[[Array], Array], matrix: Array) -> Array:
    """`factor` of an equilibrated matrix plus as small a multiple of I as rounding allows."""

    def failed(state: tuple) -> Array:
        return jnp.isnan(state[0][-1, -1]) & (state[1] < 1) & ~jnp.isnan(matrix[0, 0])

    def attempt(state: tuple) -> tuple:
        return factor(add_diagonal(matrix, state[1])), 8 * state[1]

    start = jnp.full_like(matrix, jnp.nan), jnp.asarray(2 * epsilon(matrix), matrix.dtype)
    return lax.while_loop(failed, attempt, start)[0]


def damped_solver(matrix: Array, floor: Any = 0.0) -> Callable[[Array], Array]:
    """A function that solves with `matrix`, damped where it is singular or its diagonal is below `floor`."""
    scaled, scale = equilibrated(matrix, floor)
    lower = with_least_damping(cholesky, scaled)
    return lambda vector: scale * cholesky_solve(lower, scale * vector)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _totals(axes: tuple[int, ...], *arrays: Array) -> tuple[Array, ...]:
    # Only a reduction with several operands, all of them used, stays whole.
    operands = arrays if len(arrays) > 1 else arrays * 2
    zeros = tuple(np.zeros((), array.dtype) for array in operands)
    sums = lax.reduce(operands, zeros, lambda a, b: tuple(map(lax.add, a, b)), axes)
    return tuple(sums) if len(arrays) > 1 else (lax.max(*sums),)


_totals.defjvp(lambda axes, arrays, moves: (_totals(axes, *arrays), tuple(a.sum(axes) for a in moves)))


def totals(*arrays: Array, axis: int | None = None) -> tuple[Array, ...]:
    """The sum of each array, all of one shape, where the last two digits do not matter.

    Short sums are added term by term in one kernel. XLA would compile three for each.
    """
    first = arrays[0]
    terms = first.size if axis is None else first.shape[axis]
    if _WHOLE_SUM < terms <= _SHORT_SUM and first.size <= _SHORT_SUM * _WHOLE_SUM:
        return _totals(tuple(range(first.ndim)) if axis is None else (axis,), *arrays)
    return tuple(array.sum(axis) for array in arrays)


def inner(left: Array, right: Array) -> Array:
    """The sum of the entrywise products."""
    return (left * right).sum()
