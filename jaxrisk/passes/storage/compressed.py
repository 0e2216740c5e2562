"""A SciPy sparse matrix on the host. Linear predictors take it as it is; others read dense blocks of it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrisk.parts.arrays import narrowable
from jaxrisk.parts.precision import float_dtype
from jaxrisk.passes.storage.packets import packed
from jaxrisk.passes.storage.reader import Reader
from jaxrisk.passes.storage.sparse import Sparse

# Rows read to find the columns that may have no zeros.
_GLANCE = 64


class Compressed(Reader):
    """`source` is the matrix in CSR form, with sorted indices and no duplicates."""

    def __init__(self, matrix: Any, name: str) -> None:
        if len(matrix.shape) != 2:
            raise ValueError(f"A sparse {name} must be (rows, columns), but has shape {matrix.shape}.")
        given = matrix.tocsr()
        # SciPy's checks edit the object that they check, and trust flags that it may have outlived.
        own = type(given)((given.data, given.indices, given.indptr), shape=given.shape)
        own.check_format(full_check=True)
        if not own.has_canonical_format:
            own = own.copy()
            own.sum_duplicates()
        super().__init__(own, name)
        self._packets: dict = {}

    def by_rows(self) -> Sparse:
        """What a linear predictor is scored on. The entries are packed once for all predictors of a call."""
        dtype = float_dtype(self.source)
        if dtype not in self._packets:
            self._packets[dtype] = packed(self.source, dtype)
        return Sparse(self.shape, dtype, jax.device_put(self._packets[dtype]), None)

    def stored(self) -> Sparse:
        dtype = float_dtype(self.source)
        with ThreadPoolExecutor(1) as thread:
            across = thread.submit(lambda: packed(self.source.tocsc(), dtype))
            return Sparse(self.shape, dtype, *jax.device_put((packed(self.source, dtype), across.result())))

    def _slice(self, start: int, stop: int) -> Any:
        return self.source[start:stop].toarray()

    def narrowed(self, *, as_float: bool, kept: np.ndarray | None) -> Reader:
        # A column with a zero in it cannot lose its variation.
        rows = np.arange(len(self)) if kept is None or not kept.any() else np.flatnonzero(kept)
        glance = self.source[rows[:: max(1, len(rows) // _GLANCE)]]
        columns, counts = np.unique(glance.indices, return_counts=True)
        full = columns[counts == glance.shape[0]]
        try:
            narrowable(glance[:, full].toarray(), self.name, as_float=as_float)
        except ValueError:
            for column in full:
                name = f"{self.name}[:, [{column}]]"
                narrowable(self.source[:, [column]].toarray(), name, as_float=as_float, kept=kept)
        return super().narrowed(as_float=as_float, kept=kept)
