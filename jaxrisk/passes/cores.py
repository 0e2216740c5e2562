"""A pass over many dense rows on all cores of a CPU, where XLA would run the loop over tiles on one."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrisk.parts.precision import is_bare
from jaxrisk.passes.storage.shared import Shared
from jaxrisk.passes.tiles import Portion, tile_bytes

# A row's loss takes as long as this many of its entries.
_LOSS_ENTRIES = 30
# A core gets a million entries or more, which take five times as long as handing them over.
_ENTRIES_PER_TILE_BYTE = 0.25


def core_count(x: Any) -> int:
    """Among how many cores to divide a pass over the matrix `x`."""
    most = int(x.shape[0] * (x.shape[1] + _LOSS_ENTRIES) / (_ENTRIES_PER_TILE_BYTE * tile_bytes()))
    if most < 2 or not is_bare() or jax.default_backend() != "cpu":
        return 1
    # Once the main thread has ended, Python's thread pools take no more work.
    if not threading.main_thread().is_alive():
        return 1
    if not (isinstance(x, Shared) or (isinstance(x, jax.Array) and len(x.devices()) == 1)):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, most)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "jaxrisk")


def sum_on_cores(function: Callable[[Portion], Any], cores: int) -> Any:
    """Σ `function(portion)` over one portion for each core, as NumPy arrays."""
    wide = jax.enable_x64.value

    def part(number: int) -> Any:
        # A thread starts with JAX's global settings, not with its caller's.
        with jax.enable_x64(wide):
            return jax.tree.map(np.asarray, function(Portion(np.int32(number), np.int32(cores))))

    with np.errstate(all="ignore"):
        return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *_threads().map(part, range(cores)))
