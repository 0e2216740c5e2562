"""The rank of many rows with redundant columns, such as all levels of a factor, without their Gram matrix.

A few rows show which combinations of columns may vanish, and one pass checks a random mix of those.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import add_diagonal, diagonal, epsilon, equilibrated, inner, inverse_factor
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.design import Design, spread_rows
from jaxrisk.passes.products import square
from jaxrisk.problems.whitening import RANK_ROUNDING, storage_noise

_FEWEST_ROWS, _ROWS_PER_COLUMN = 256, 3
# One mix could by chance hold next to nothing of some combination.
_MIXES = 2
# Each shrinks the part along a clear direction by damping / eigenvalue.
_REFINEMENTS = 4
# Each round but the first adds the rows that refuted the one before, such as those of a rare level.
_ROUNDS = 3


class _Round(NamedTuple):
    number: Array
    rows: Array
    rank: Array
    settled: Array


def sample_size(count: int, width: int) -> int:
    """How many rows each round of `sampled_rank` takes; 0 if there are too few for that to pay."""
    size = max(_FEWEST_ROWS, _ROWS_PER_COLUMN * width)
    return size if count >= 2 * _ROUNDS * size else 0


def _vanishing(design: Design, rows: Array) -> tuple[Array, Array, Array]:
    """The rank of `rows`, mixes of the combinations that vanish on them, and how nearly they must."""
    eps, gram = epsilon(design), square(rows)
    scaled, scale = equilibrated(gram)
    # The damping is far above the Gram matrix's rounding, and far below the eigenvalues of usual columns.
    half = inverse_factor(add_diagonal(scaled, damping := eps**0.6))
    inverse = matmul(half.T, half)
    # This is 1 along vanishing combinations, and next to 0 along clear ones. Any between fail the check.
    projector, rows = damping * inverse, rows * scale[None]

    def refine(_: Array, mixes: Array) -> Array:
        return mixes - matmul(inverse, matmul(rows.T, matmul(rows, mixes)))

    mixes = np.random.default_rng(0).normal(size=(design.width, _MIXES)).astype(rows.dtype)
    mixes = lax.fori_loop(0, _REFINEMENTS, refine, matmul(projector, mixes))
    # A clear direction must also stand well above the rounding with which the columns were stored.
    stored = jnp.where(diagonal(gram) > 0, storage_noise(design) * scale, 0)
    allowed = (RANK_ROUNDING * eps) ** 2 * inner(mixes, mixes)
    # A column of zeros has no size to compare with, so it must stay exactly 0.
    units = jnp.where(diagonal(gram) > 0, scale, jnp.finfo(rows.dtype).max ** 0.25)
    rank = design.width - jnp.round(inner(projector, projector)).astype(jnp.int32)
    return rank, units[:, None] * mixes, jnp.where(inner(stored, stored) < damping / 256, allowed, -1)


def sampled_rank(design: Design) -> tuple[Array, Array, Array]:
    """The rank of dense rows, whether it is certain, and the passes that this took."""
    count, size = design.count, sample_size(design.count, design.width)
    depth = -(-count // size)

    def advance(state: _Round) -> _Round:
        batch = design.batch(state.rows.reshape(-1))
        counted = jnp.repeat(jnp.arange(_ROUNDS) <= state.number, size) * batch.weights
        rank, mixes, allowed = _vanishing(design, batch.z * jnp.sqrt(counted / counted.sum())[:, None])

        def left(batch: Batch) -> Array:
            moves = batch.times(mixes.T)
            return batch.weights * sum(moves[:, mix] ** 2 for mix in range(_MIXES))

        squares = design.map(left)
        worst = jnp.pad(squares, (0, depth * size - count)).reshape(depth, size).argmax(axis=0)
        found = (worst * size + jnp.arange(size)).astype(jnp.int32)
        rows = state.rows.at[state.number + 1].set(found, mode="drop")
        return _Round(state.number + 1, rows, rank, squares.sum() <= allowed)

    spread = spread_rows(count, size)
    state = _Round(jnp.int32(0), jnp.tile(spread, (_ROUNDS, 1)), jnp.int32(0), jnp.array(False))
    state = lax.while_loop(lambda state: ~state.settled & (state.number < _ROUNDS), advance, state)
    return state.rank, state.settled, state.number
