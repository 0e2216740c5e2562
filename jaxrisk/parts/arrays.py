"""Turning what users have into numeric arrays, without losing what they mean."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.parts.columns import Named, describe
from jaxrisk.parts.frames import from_frame

AnyArray = jax.Array | np.ndarray

# A column whose whole range is below this many float32 steps has lost its variation by narrowing.
_FEWEST_STEPS = 16
# Rows read to clear a column before all of it is.
_GLANCE = 64


def as_array(value: Any, name: str) -> AnyArray:
    """`value` as a real array. Host data stay on the host, in their own type, and are not copied.

    A data frame keeps the names of its columns, and its missing values become NaN.
    """
    if isinstance(value, jax.Array):
        array: AnyArray = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.float64), np.nan)
    elif isinstance(value, list | tuple) and any(
        isinstance(v, jax.core.Tracer) for v in jax.tree.leaves(value)
    ):
        array = jnp.asarray(value)
    else:
        array = _from_host(value, name)
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations. Convert them to numbers, in a unit of your choice."
        )
    if array.dtype.kind in "cUS":
        kind = "complex numbers" if array.dtype.kind == "c" else "text"
        raise TypeError(f"{name} holds {kind}, but must hold real numbers or booleans.")
    return array


def _from_host(value: Any, name: str) -> np.ndarray:
    frame = from_frame(value, name)
    value = value if frame is None else frame
    try:
        array = value if isinstance(value, Named) else np.asarray(value)
        if array.dtype == object and (text := next((v for v in array.flat if isinstance(v, str)), None)):
            raise TypeError(f"it holds text such as {text!r}")
        unusual = array.dtype == object or array.dtype == np.longdouble
        array = array.astype(np.float64) if unusual else array
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} ({type(value).__name__}) is not a dense array of numbers: {error}"
        ) from error
    # A new view, because JAX remembers an array that a trace narrowed, even after 64-bit mode is turned on.
    return array.view() if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def narrowable(array: AnyArray, name: str, *, as_float: bool, kept: Any = None) -> AnyArray:
    """`array` in a form that survives JAX's 32-bit mode, or an error if there is none.

    Integers that would wrap become floats if `as_float`. Only the `kept` rows count, where they are known.
    """
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.itemsize < 8
        or jax.enable_x64.value
        or not array.size
    ):
        return array
    remedy = "Turn on JAX's 64-bit mode (jax_enable_x64), or shift and rescale it first."
    wraps = False
    if array.dtype.kind in "iu":
        narrow, low, high = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype)), array.min(), array.max()
        wraps = low < narrow.min or narrow.max < high
        if wraps and not as_float:
            raise ValueError(f"{name} holds integers that do not fit in 32 bits. {remedy}")
        if not as_float or max(int(high), -int(low)) <= 2**24:
            return array
    columns = np.asarray(array).reshape(len(array) if array.ndim else 1, -1)
    rows: Any = slice(None) if kept is None else np.flatnonzero(kept)
    glance = columns[:: -(-len(columns) // _GLANCE)] if kept is None else columns[rows[:_GLANCE]]
    doubtful = ~_survives(glance) | (glance == glance[0]).all(axis=0) if len(glance) else []
    for column in np.flatnonzero(doubtful):
        if not _survives(columns[rows, column, None])[0]:
            place = describe(array, [column])
            raise ValueError(f"float32 would erase the variation in {place} of {name}. {remedy}")
    return array.astype(np.float32) if wraps else array


@np.errstate(all="ignore")
def _survives(columns: np.ndarray) -> np.ndarray:
    """Whether each column is constant, exact in float32, or varied enough to stay so in float32."""
    low, high = np.fmin.reduce(columns).astype(np.float64), np.fmax.reduce(columns).astype(np.float64)
    size, narrow = np.maximum(np.abs(low), np.abs(high)), np.finfo(np.float32)
    varied = (high - low > _FEWEST_STEPS * narrow.eps * size) & (narrow.tiny < size) & (size < narrow.max)
    if varied.all():
        return varied
    constant = ~(high - low > _FEWEST_STEPS * np.finfo(np.float64).eps * size)
    survives = varied | (constant & ~((narrow.max < size) & (size < np.inf)))
    return survives if survives.all() else survives | (columns.astype(np.float32) == columns).all(axis=0)
