"""What a fit learns about its rows before it starts: each column's place and size."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.matrices import totals
from jaxrisk.parts.precision import power_of_two
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.blocks import first_kept
from jaxrisk.passes.design import Design
from jaxrisk.passes.tiles import tile_bytes

PILOT_ROWS = 256
"""Rows that estimate centers and scales, which need only be roughly right."""

_ORDINARY_FAINTNESS = 1000


def pilot(design: Design) -> Batch:
    """A few rows from all over the design."""
    return design.glimpse(min(PILOT_ROWS, max(16, tile_bytes() // (8 * design.width + 8))))


def _standardized(design: Design, moments: Array | tuple) -> Design:
    mean, square, size = (moment[: len(design.scale)] for moment in moments)
    mean = mean if design.intercept else jnp.zeros_like(mean)
    spread = jnp.sqrt(square - mean * mean)
    # Squares leave the range of floats long before the numbers themselves do.
    spread = jnp.where((spread > 0) & (spread < jnp.inf), spread, size)
    return design.replace(
        center=design.center + mean * design.scale, scale=power_of_two(spread * design.scale)
    )


def roughly_standardized(design: Design) -> Design:
    """The design with centers and scales from the pilot. A constant column is centered exactly."""
    if design.intercept:
        first = first_kept(design.x, design.weights > 0 if design.weights.ndim else None)
        design = design.replace(center=first.astype(design.dtype))
    if design.sparse:
        # A pilot would see nothing of most columns.
        return standardized(design)
    rows = pilot(design)
    total = jnp.maximum(totals(rows.weights)[0], jnp.finfo(design.dtype).tiny)
    terms = (rows.weights / total)[:, None] * rows.z
    return _standardized(design, totals(terms, terms * rows.z, jnp.abs(terms), axis=0))


def standardized(design: Design) -> Design:
    """A roughly standardized design with centers and scales from all its rows."""
    return _standardized(design, design.sum(Batch.moments))


def _log_gaps(raw: Design, scale: Array) -> Array:
    """Each column's mean log of the differences between rows of the pilot, in units of `scale`."""
    rows = pilot(raw)
    gaps = jnp.abs(rows.z[1:] - rows.z[:-1])[:, : len(scale)] / scale[None]
    kept = rows.weights > 0
    counted = (gaps > 0) & (kept[1:] & kept[:-1])[:, None]
    return jnp.where(counted, jnp.log(gaps), 0).sum(axis=0) / jnp.maximum(counted.sum(axis=0), 1)


def faintness(raw: Design, design: Design) -> Array:
    """Each column's (scale / the typical difference between rows)², if its outliers dwarf the rest.

    It is 0 for ordinary columns. Where outliers have no loss, the curvature is smaller by this factor.
    """
    logs = design.batch(None).z.log_gaps() if design.sparse else _log_gaps(raw, design.scale)
    factor = jnp.minimum(jnp.exp(-2 * logs), jnp.finfo(raw.dtype).max)
    return jnp.where(factor > _ORDINARY_FAINTNESS, factor, 0).astype(raw.dtype)


def pilot_extremes(design: Design) -> Array:
    """Each column's largest entry in the pilot: 0 if the pilot shows nothing of it."""
    return jnp.abs(pilot(design).z).max(axis=0)
