"""Which few rows should stand for all in a Hessian."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.matrices import add_diagonal, diagonal, equilibrated, inverse_factor
from jaxrisk.parts.precision import float_dtype, matmul
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.design import GOLDEN, Design, Subset, is_small
from jaxrisk.passes.products import weighted_square
from jaxrisk.passes.storage.base import Stored, take_rows
from jaxrisk.passes.storage.sharded import map_shards
from jaxrisk.passes.survey import PILOT_ROWS, pilot, pilot_extremes

# A subset holds at least this many rows, this many for each parameter, and one row in this many.
_FEWEST_ROWS = 2048
_ROWS_PER_PARAMETER = 10
_THINNING = 16
# It takes no more numbers than this, unless its Hessian needs them.
_HELD_NUMBERS = 1 << 24
# Rows that fit in the cache are not thinned unless a Hessian takes more multiplications than this.
_CHEAP_HESSIAN = 1e8
# What its curvature costs for each row, in the same units.
_PER_ROW = 1500
# A pilot with no entry beyond this many standard deviations shows no need to look for rare rows.
_ORDINARY = 12.0
# The leverage that a row gets for a direction of which the pilot has seen nothing.
_UNSEEN = 16 * PILOT_ROWS
_PROBES = 8


def subset_size(x: Any, order: int, fits: int = 1) -> int:
    """How many rows of `x` stand for all in `fits` Hessians of this `order`; 0 if those read all."""
    count, columns = x.shape
    size = max(
        _FEWEST_ROWS, _ROWS_PER_PARAMETER * order, min(count // _THINNING, _HELD_NUMBERS // (columns + 1))
    )
    cheap = is_small(x.shape, float_dtype(x)) and count * (order**2 * fits + _PER_ROW) <= _CHEAP_HESSIAN
    return 0 if cheap or not order or 3 * size > count else size


class Outlook(NamedTuple):
    """What the pilot tells about rare rows."""

    unseen: Any
    """The columns of which it shows nothing."""
    probes: Array | None
    """Directions along which a row's mean square estimates its leverage. They find what no single column
    shows, such as the rare level that a one-hot coding leaves out."""
    unusual: Any
    """Whether leverages are worth a pass."""


def outlook(design: Design) -> Outlook:
    """The `Outlook` of a standardized design."""
    if design.sparse:
        return Outlook(None, None, True)
    rows = pilot(design)
    extremes = pilot_extremes(design)
    unusual = ((extremes == 0) | (extremes > _ORDINARY)).any()
    if 3 * design.width > len(rows.z):
        return Outlook(extremes == 0, None, unusual)
    scaled, scale = equilibrated(weighted_square(rows.z, rows.weights / rows.weights.sum()))
    half = inverse_factor(add_diagonal(scaled, 1 / _UNSEEN))
    mix = np.random.default_rng(0).normal(size=(design.width, _PROBES)) / design.width**0.5
    probes = scale[:, None] * matmul(half.T, mix.astype(design.dtype))
    return Outlook(extremes == 0, probes, unusual | (diagonal(half).max() ** 2 > _UNSEEN / 32))


def leverages(design: Design, seen: Outlook) -> Array:
    """Roughly each row's leverage, relative to the mean. It takes a pass."""
    if design.sparse:
        return (design.batch(None).z.row_squares() / design.width).astype(jnp.float32)

    def leverage(batch: Batch) -> Array:
        z, unit = batch.z.astype(jnp.float32), 1.0 if seen.probes is not None else _UNSEEN**0.5
        width = z.shape[1]
        z = jnp.where(seen.unseen[None, :width], unit * jnp.sign(z), z)
        if seen.probes is not None:
            probes = seen.probes.astype(z.dtype)
            z = matmul(z, probes[:width]) + probes[width:].sum(axis=0)[None]
        return matmul(jnp.fmin(z * z, design.count), jnp.full(z.shape[1], 1 / z.shape[1], z.dtype))

    return design.map(leverage)


def choose_subset(design: Design, losses: Array, leverage: Array, size: int) -> Subset:
    """About `size` rows, as many from each shard, that are then at hand for every pass.

    Rows with a large loss or `leverage` carry most of a Hessian, and are chosen more often.
    """
    losses = jnp.abs(losses)
    scores = design.weights * (1 + jnp.nan_to_num(losses / design.mean(losses), posinf=0)) * (1 + leverage)
    scores = jnp.nan_to_num(scores, posinf=0)
    subset = map_shards(lambda own: _stratified(own, -(-size // design.shards)), scores, design.shards)
    return subset._replace(rows=design.x.expecting(subset.rows)) if isinstance(design.x, Stored) else subset


def _stratified(scores: Array, size: int) -> Subset:
    """One row from each of `size` strata of evenly spaced rows, with a chance in proportion to its score."""
    depth = -(-len(scores) // size)
    strata = jnp.pad(scores, (0, depth * size - len(scores))).reshape(depth, size)
    # A triangular product is several times faster than `cumsum` on a CPU.
    reached = matmul(np.tri(depth, dtype=scores.dtype), strata)
    draws = (jnp.arange(size, dtype=np.uint32) * np.uint32(GOLDEN * 2**32) >> 9).astype(scores.dtype) / 2**23
    level = jnp.minimum((reached <= (draws * reached[-1])[None]).sum(axis=0), depth - 1)
    index = level * size + jnp.arange(size)
    chosen = take_rows(strata.reshape(-1), index)
    boost = jnp.where(chosen > 0, reached[-1] / chosen, 0)
    return Subset(jnp.minimum(index, len(scores) - 1), boost)
