"""Which kind of storage a user's rows get."""

from typing import Any

import jax
import numpy as np
import psutil

from jaxrisk.parts.arrays import as_array, narrowable
from jaxrisk.passes.storage.compressed import Compressed
from jaxrisk.passes.storage.reader import Reader, slices_by_rows
from jaxrisk.passes.storage.shared import shared
from jaxrisk.passes.storage.streamed import streamed
from jaxrisk.passes.tiles import tile_bytes

# Host rows are streamed if a copy would take more than this part of an accelerator's or a host's memory.
_COPIED_SHARE = 0.5
_HOST_COPIED_SHARE = 0.03


def device_bytes() -> int:
    """The memory of one device."""
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] if statistics else psutil.virtual_memory().total


def as_rows(value: Any, name: str) -> Any:
    """`value` as an array or, if it is sparse or large and on disk, as a `Reader`."""
    if isinstance(value, Reader):
        return value
    if hasattr(value, "tocsr"):
        return Compressed(value, name)
    if not slices_by_rows(value):
        return as_array(value, name)
    reader = Reader(value, name)
    if not len(reader):
        return np.empty(reader.shape, reader.dtype)
    return reader if reader.block < len(reader) else reader[:]


def in_memory(value: Any, name: str) -> Any:
    """`value` as an array, wherever it lies."""
    rows = as_rows(value, name)
    return rows[:] if isinstance(rows, Reader) else rows


def narrowed_rows(rows: Any, name: str, *, as_float: bool, kept: Any = None) -> Any:
    """`narrowable`, for what `as_rows` gives."""
    if not isinstance(rows, Reader):
        return narrowable(rows, name, as_float=as_float, kept=kept)
    holdable = jax.enable_x64.value or rows.dtype.itemsize < 8
    return rows if holdable else rows.narrowed(as_float=as_float, kept=kept)


def for_products(x: Any) -> Any:
    """The rows that a linear predictor is scored on: a sparse matrix stays sparse."""
    return x.by_rows() if isinstance(x, Compressed) else x


def placed(x: Any) -> Any:
    """A matrix in a form that several compiled calls can read without copying it again."""
    if isinstance(x, Reader):
        return x.stored() or streamed(x)
    if not isinstance(x, np.ndarray) or x.nbytes <= tile_bytes() // 8:
        return x
    if (view := shared(x)) is not None:
        return view
    if x.nbytes <= (_HOST_COPIED_SHARE if jax.default_backend() == "cpu" else _COPIED_SHARE) * device_bytes():
        return jax.device_put(x)
    return streamed(narrowed_rows(Reader(x, "x"), "x", as_float=True))
