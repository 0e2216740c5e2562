"""Reading losses that are already computed, with their weights."""

from typing import Any

import jax
import numpy as np

from jaxrisk.parts.arrays import AnyArray, as_array
from jaxrisk.tasks.boundary.faults import raise_for_entry
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample, host_kept


def read_values(values: Any, weights: Any, name: str) -> tuple[AnyArray, AnyArray | None]:
    """Both as vectors, perhaps padded. Every entry is a row, and weights have the shape of the values."""
    values = as_array(values, name)
    if weights is not None:
        weights = as_array(weights, "weights")
        if values.shape not in (weights.shape, (*weights.shape, 1)) and weights.shape != (*values.shape, 1):
            raise ValueError(f"{name} has shape {values.shape}, but weights has shape {weights.shape}.")
    values, weights = (a if a is None or a.ndim == 1 else a.reshape(-1) for a in (values, weights))
    if isinstance(values, np.ndarray) and values.dtype.itemsize == 8 and not jax.enable_x64.value:
        with np.errstate(over="ignore"):
            wide, values = values, values.astype(np.float32)
        if np.isinf(values).any() and not isinstance(weights, jax.core.Tracer):
            rule = "That overflows float32: turn on JAX's 64-bit mode (jax_enable_x64)."
            raise_for_entry(wide, name, _overflows, host_kept(weights), rule)
    if values.size:
        ((values, _, weights),) = padded(name, Sample(values, None, weights))
    return values, weights


def _overflows(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (np.abs(values) > np.finfo(np.float32).max)


def raise_for_values(values: Any, weights: Any, name: str) -> None:
    """Raise for the first kept value that is NaN or −∞."""
    raise_for_entry(values, name, lambda v: ~(v > -np.inf), host_kept(weights), "A loss is a number or +inf.")
