"""`cvar`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.ranks import edge_rank, ranks_of
from jaxrisk.parts.settings import setting
from jaxrisk.passes.weights import scaled
from jaxrisk.tasks.boundary.faults import raise_for_weights
from jaxrisk.tasks.boundary.sample import narrowed_weights
from jaxrisk.tasks.training.values import raise_for_values, read_values


def _is_level(level: Any) -> Any:
    return (level >= 0) & (level < 1)


@jax.jit
def _cvar(values: Array, level: Array, beyond: Array, weights: Array | None) -> Array:
    dtype = float_dtype(values)
    values, found = values.astype(dtype), scaled(weights, len(values))
    kept = True if found.kept is None else found.kept
    valid = found.valid & (level >= 0) & (beyond > 0) & ~(kept & ~(values > -jnp.inf)).any()
    finite, shares = jnp.isfinite(values), jnp.broadcast_to(found.shares.astype(dtype), values.shape)
    if weights is not None:
        # The weight of a row that is not finite has no derivative, not even through the total.
        shares = scaled(jnp.where(finite, weights, lax.stop_gradient(weights)), len(values)).shares.astype(
            dtype
        )
    tail = (beyond * found.total).astype(dtype)
    ranks = ranks_of(lax.stop_gradient(values))
    edge = edge_rank(ranks, lax.stop_gradient(shares), lax.stop_gradient(tail))
    # Rows that tie at the edge share what the rows above leave of the tail.
    above, tied = jnp.where(ranks > edge, shares, 0), jnp.where(ranks == edge, shares, 0)
    parts = (above + tied / tied.sum() * (tail - above.sum())) / tail
    mean = (parts * jnp.where(finite, values, 0)).sum()
    mean = jnp.where(mean == jnp.inf, jnp.finfo(dtype).max, mean)
    return (mean + jnp.where((kept & (values == jnp.inf)).any(), jnp.inf, 0)) * jnp.where(valid, 1, jnp.nan)


@on_any_mesh
def cvar(values: Any, level: Any, *, weights: Any = None) -> Any:
    """The mean of the largest `values` that hold 1 − `level` of the weight, for 0 ≤ level < 1.

    This is the conditional value at risk, min over t of t + Σ wᵢ max(valuesᵢ − t, 0) / ((1 − level) Σ wᵢ).
    `values` has any shape, and `weights` the same. A row at the tail's edge counts in part.

    >>> float(cvar([1.0, 4.0, 2.0, 3.0], 0.5))
    3.5
    """
    level = setting(level, "level", _is_level, "a number from 0 up to, but not including, 1")
    values, weights = read_values(values, weights, "values")
    if not values.size:
        raise ValueError("values has no rows.")
    # Subtracted before narrowing, so that a level near 1 keeps its digits.
    result = _cvar(values, level, 1 - level, narrowed_weights(weights))
    if is_bare() and np.isnan(result):
        if weights is not None:
            raise_for_weights(weights)
        raise_for_values(values, weights, "values")
    return result
