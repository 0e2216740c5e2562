"""Reading rows on the host from anything that slices by rows, one block ahead of their use."""

import copy
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrisk.parts.arrays import as_array, narrowable
from jaxrisk.passes.storage.base import Stored
from jaxrisk.passes.tiles import tile_bytes

# Tiles in a block. A block ends where a file's chunk does, unless that makes it this many times larger.
_BLOCK_TILES = 2
_MOST_GROWTH = 16
# Scattered rows are read in one slice if they are closer than this many bytes.
_NEAR_BYTES = 1 << 16
# Sets of scattered rows that are remembered: a fit's pilot, its subset and its first row.
_REMEMBERED = 4


class Reader:
    """The rows of `source`, which has a `shape` and slices along its first axis. It serves one call."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = source, name
        self.shape = tuple(map(int, source.shape))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.dtype = as_array(self._slice(0, min(1, len(self))), name).dtype
        self.row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        self.block = max(1, _BLOCK_TILES * tile_bytes() // self.row_bytes)
        """How many rows are read at a time."""
        chunk = (getattr(source, "chunks", None) or (1,))[0]
        if isinstance(chunk, int) and chunk <= _MOST_GROWTH * self.block:
            self.block = max(1, self.block // chunk) * chunk
        self.failures: list[Exception] = []
        """Why reads from compiled code failed."""
        self._narrowing: dict | None = None
        self._blocks: dict[int, Future] = {}
        self._remembered: list[tuple[np.ndarray, np.ndarray]] = []
        # One thread makes all reads, because a source may not allow two at once.
        self._thread = ThreadPoolExecutor(1)
        self.lock = threading.Lock()
        """Held by compiled code while it reads, since XLA may run two callbacks at once."""

    def __len__(self) -> int:
        return self.shape[0]

    def narrowed(self, *, as_float: bool, kept: np.ndarray | None) -> "Reader":
        """A reader that gives rows in JAX's 32-bit types, and checks each block as `narrowable` does."""
        narrow = copy.copy(self)
        narrow._narrowing, narrow._blocks, narrow._remembered = {"as_float": as_float, "kept": kept}, {}, []
        narrow.dtype = np.dtype(np.float32) if as_float else jax.dtypes.canonicalize_dtype(self.dtype)
        return narrow

    def stored(self) -> Stored | None:
        """The rows in a form that a fit can keep on the device; None if it must read them by blocks."""
        return None

    def _slice(self, start: int, stop: int) -> Any:
        return self.source[start:stop]

    def _read(self, start: int, stop: int, *, checked: bool) -> np.ndarray:
        rows = as_array(self._slice(start, stop), self.name)
        if rows.shape != (stop - start, *self.shape[1:]):
            raise OSError(f"Reading rows {start} to {stop} of {self.name} gave shape {rows.shape}.")
        if checked and self._narrowing:
            kept = self._narrowing["kept"]
            with jax.enable_x64(False):
                kept = None if kept is None else kept[start:stop]
                narrowable(rows, self.name, as_float=self._narrowing["as_float"], kept=kept)
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(rows, self.dtype)

    def _block(self, number: int) -> np.ndarray:
        self._blocks = {n: block for n, block in self._blocks.items() if abs(n - number) <= 1}
        for wanted in (number, number + 1):
            if wanted not in self._blocks and (start := wanted * self.block) < len(self):
                stop = min(start + self.block, len(self))
                self._blocks[wanted] = self._thread.submit(self._read, start, stop, checked=True)
        return self._blocks[number].result()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        parts = [
            self._block(number)[max(start - number * self.block, 0) : stop - number * self.block]
            for number in range(start // self.block, -(-stop // self.block))
        ]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def take(self, index: np.ndarray) -> np.ndarray:
        """The rows at `index`. Scattered ones are remembered, since fetching them can cost a whole pass."""
        index = np.clip(index, 0, len(self) - 1)
        if len(index) > 1 and (np.diff(index) == 1).all():
            return self[index[0] : index[-1] + 1]
        for known, rows in self._remembered:
            places = np.minimum(np.searchsorted(known, index), len(known) - 1)
            if (known[places] == index).all():
                return rows[places]
        return self.remember(index)[np.searchsorted(self._remembered[0][0], index)]

    def remember(self, index: np.ndarray) -> np.ndarray:
        """Fetch and keep the distinct rows at `index`."""
        index = np.unique(index)
        for known, rows in self._remembered:
            if np.array_equal(known, index):
                return rows
        rows = self._thread.submit(self._gather, index).result()
        self._remembered = [(index, rows), *self._remembered[: _REMEMBERED - 1]]
        return rows

    def _gather(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), *self.shape[1:]), self.dtype)
        apart = (np.diff(index) > _NEAR_BYTES // self.row_bytes + 1) | (np.diff(index // self.block) > 0)
        for run in np.split(np.arange(len(index)), np.flatnonzero(apart) + 1):
            start, stop = int(index[run[0]]), int(index[run[-1]]) + 1
            rows[run] = self._read(start, stop, checked=False)[index[run] - start]
        return rows


def slices_by_rows(value: Any) -> bool:
    """Whether `value` is an array that need not be in memory, such as one of HDF5 or Zarr."""
    if isinstance(value, np.ndarray | jax.Array) or not hasattr(value, "__getitem__"):
        return False
    in_memory = ("__dlpack__", "__arrow_c_stream__", "iloc")
    return bool(getattr(value, "shape", None)) and not any(hasattr(value, mark) for mark in in_memory)
