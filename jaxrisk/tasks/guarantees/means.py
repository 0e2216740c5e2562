"""Intervals for the mean of given values."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import float_dtype, is_bare, widened
from jaxrisk.passes.blocks import compiled_if_whole, sum_blocks
from jaxrisk.passes.storage.placement import in_memory
from jaxrisk.passes.tiles import Tile, even_size, sum_tiles, tile_bytes
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.guarantees.methods import Bernstein, Method, Normal
from jaxrisk.tasks.guarantees.request import (
    Interval,
    Request,
    interval_of,
    raise_for_overflow,
    raise_for_refused,
    read_request,
)

# Under `vmap` a tile is taken from many lanes at once. With 1,000 lanes, tiles of this many rows were five
# times as fast as whole rows of 10,000.
_MAPPED_ROWS = 1024


@jax.custom_batching.custom_vmap
def _is_mapped(_value: Array) -> Array:
    """Whether a value has `vmap` lanes. This is a constant, so XLA compiles only the branch that it picks."""
    return jnp.array(False)


_is_mapped.def_vmap(lambda _size, _batched, _value: (jnp.array(True), False))


@compiled_light
def _term_sums(method: Method, share: float, values: Array, kept: Array | None) -> list[Array]:
    """Σ `share` × each term, over the kept rows."""
    dtype, count = float_dtype(values), len(values)

    def row_terms(row: Array, *counted: Array | None) -> list[Array]:
        terms = list(method(row.astype(dtype), share))
        for mask in counted:
            terms = terms if mask is None else [jnp.where(mask, term, 0) for term in terms]
        return terms

    def part(tile: Tile) -> list[Array]:
        return [term.sum(axis=0) for term in jax.vmap(row_terms)(*tile.take((values, kept)), tile.fresh)]

    def in_tiles(most: int) -> Callable:
        return lambda: sum_tiles(part, count, even_size(count, most))

    most = min(count, tile_bytes() * count // (values.size * dtype.itemsize))
    if most <= _MAPPED_ROWS:
        return in_tiles(most)()
    return lax.cond(_is_mapped(lax.stop_gradient(values)), in_tiles(_MAPPED_ROWS), in_tiles(most))


@compiled_if_whole
def _interval(sample: Sample, request: Request) -> Interval:
    (values, _, kept), method = sample, request.method
    count = np.asarray(len(values), float) if kept is None else kept.sum(dtype=float)
    # A power of two, which scales exactly and keeps the sum of finite values finite.
    share = 0.5 ** len(values).bit_length()

    def term_means(method: Method) -> tuple:
        sums = sum_blocks(functools.partial(_term_sums, method, share), values, kept)
        return tuple(total / (count * share).astype(total.dtype) for total in sums)

    if isinstance(method, Bernstein | Normal):
        method = method.centered(lax.stop_gradient(term_means(method)))
    means, claims = jnp.stack(term_means(method), axis=-1), values.size // len(values)
    return interval_of(Request(method, request.alpha, request.side), means, count, claims)


@on_any_mesh
def mean_interval(
    values: Any,
    *,
    alpha: Any = 0.05,
    support: Any = None,
    variance: Any = None,
    method: str | None = None,
    side: str = "both",
) -> Interval:
    """An interval that holds the true mean with probability ≥ 1 − `alpha`, for i.i.d. rows.

    `values` is (n,), or (n, K) for K intervals that hold together. The default `method` is "binomial" for
    booleans, else "betting" given a finite `support` (low, high), else "chebyshev" given the true `variance`.
    The others are "hoeffding", "bernstein", "markov" and "normal". `side` is "both", "lower" or "upper".

    >>> round(float(mean_interval([False] * 100, side="upper").upper), 4)  # 1 − 0.05^(1/100)
    0.0295
    """
    values = in_memory(values, "values")
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"values must have shape (n,) or (n, K) and not be empty, but has shape {values.shape}."
        )
    request = read_request(
        alpha, support, variance, method, side, shape=values.shape[1:], indicator=values.dtype == bool
    )

    def run(request: Request) -> Interval:
        raise_for_overflow(request.method, float_dtype(values))
        interval = _interval(*padded("mean", Sample(values, None, None)), request)
        if is_bare() and np.isnan(on_host(interval.lower)).any():
            raise_for_refused(
                request.method, on_host(values).astype(float_dtype(values)), None, "values holds"
            )
        return interval

    wide = values.dtype == np.float64 or not jnp.issubdtype(values.dtype, jnp.floating)
    return widened(wide and isinstance(values, np.ndarray), run, request)
