"""Copying scattered rows out of any kind of storage."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.meshes import on_host
from jaxrisk.parts.precision import is_bare
from jaxrisk.passes.storage.base import take_rows
from jaxrisk.passes.storage.compressed import Compressed
from jaxrisk.passes.storage.reader import Reader
from jaxrisk.passes.storage.streamed import streamed

_take_rows = compiled_light(take_rows)


def gathered(sample: Any, index: Array) -> Any:
    """The rows of `sample` at `index`, in no set order. In a bare call, host rows stay on the host."""
    if not is_bare():
        return jax.tree.map(
            lambda a: take_rows(streamed(a) if isinstance(a, Reader) else jnp.asarray(a), index), sample
        )
    ordered = np.sort(on_host(index))

    def take(rows: Any) -> Any:
        if isinstance(rows, Compressed):
            return rows.source[ordered]
        if isinstance(rows, jax.Array):
            return _take_rows(rows, ordered)
        return rows.take(ordered) if isinstance(rows, Reader) else rows[ordered]

    return jax.tree.map(take, sample)


def gathered_bytes(sample: Any) -> int:
    """The memory that `gathered` would need for all rows."""
    return sum(
        (2 * a.source.nnz if isinstance(a, Compressed) and is_bare() else a.size) * a.dtype.itemsize
        for a in jax.tree.leaves(sample)
    )
