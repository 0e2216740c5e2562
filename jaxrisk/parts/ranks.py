"""Weighted quantiles without a sort, which is slower on a CPU and gathers sharded rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.precision import float_dtype


def ranks_of(values: Array) -> Array:
    """Unsigned integers in the order of the floats."""
    width = 8 * values.dtype.itemsize
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values), np.dtype(f"uint{width}"))
    sign = bits.dtype.type(1 << (width - 1))
    return jnp.where(bits >= sign, ~bits, bits | sign)


def edge_rank(ranks: Array, shares: Array, tail: Array) -> Array:
    """The largest rank at and above which the shares reach `tail`, found bit by bit."""
    width, kind = 8 * ranks.dtype.itemsize, ranks.dtype.type

    def refine(place: Array, edge: Array) -> Array:
        trial = edge | (kind(1 << (width - 1)) >> place.astype(kind))
        return jnp.where(jnp.where(ranks >= trial, shares, 0).sum() >= tail, trial, edge)

    # Under `shard_map`, the start must vary over devices as the result does.
    edge = lax.fori_loop(0, width, refine, (ranks[0] * 0 * (shares[0] > tail)).astype(kind))
    # Rounding may leave the whole weight a little short of a tail that is all of it.
    return jnp.maximum(edge, jnp.where(shares > 0, ranks, kind(np.iinfo(kind).max)).min())


def quantile(values: Array, weights: Array, level: Any) -> Array:
    """The least of the `values` at which the weight reaches `level`."""
    ranks, shares = (
        ranks_of(-lax.stop_gradient(values).astype(float_dtype(values))),
        lax.stop_gradient(weights),
    )
    wanted = jnp.maximum(lax.stop_gradient(level) * shares.sum(), jnp.finfo(float_dtype(shares)).tiny)
    return jnp.where(ranks == edge_rank(ranks, shares, wanted), values, -jnp.inf).max()
