"""Checked settings: numbers such as τ and strengths, counts, and random keys."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

Setting = Any
"""A float64 NumPy array, or a JAX array if the user gave one. Either is a leaf that `jit` traces."""


def setting(
    value: Any, name: str, accepts: Callable[[Any], Any], expected: str, ranks: tuple = (0,)
) -> Setting:
    """Check `value` as far as it is known, and store it so that a new value does not recompile."""
    if not isinstance(value, jax.Array):
        try:
            value = np.array(value, np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be {expected}, but is {value!r}.") from error
    if value.ndim not in ranks:
        raise ValueError(f"{name} must be {expected}, but has shape {value.shape}.")
    if not isinstance(value, jax.core.Tracer) and not np.asarray(accepts(np.asarray(value)[()])).all():
        raise ValueError(f"{name} must be {expected}, but is {value}.")
    return value


def is_nonnegative(value: Any) -> Any:
    """Elementwise 0 ≤ value < +∞, for NumPy and JAX arrays."""
    return (value >= 0) & (value < np.inf)


def is_known(*values: Any) -> bool:
    """Whether no array in `values` is traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def read_key(key: Any) -> Array:
    """One typed key."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if (
        not isinstance(key, jax.Array)
        or key.ndim
        or not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    ):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), but is {key!r}.")
    return key


def read_count(count: Any, name: str, least: int = 1) -> int:
    """A whole number that sets a shape. It may be written as 1e6."""
    try:
        count = int(count) if isinstance(count, float) and count.is_integer() else operator.index(count)
    except TypeError as error:
        raise TypeError(f"{name} must be a whole number that is not traced, but is {count!r}.") from error
    if count < least:
        raise ValueError(f"{name} must be at least {least}, but is {count}.")
    return count
