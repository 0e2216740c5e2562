"""A loop over small samples of many sizes shares a few programs, by padding with rows of weight 0.

Padding can double the work, so it begins only once a task has met new row counts again and again. A count
is treated the same way ever after, so repeating a call repeats its result.
"""

import collections
import functools
from typing import Any

import jax
import numpy as np

from jaxrisk.parts.precision import is_bare
from jaxrisk.tasks.boundary.sample import Sample

# Up to this size, copying and padding cost a few thousandths of compiling.
_MOST_BYTES = 8 << 20
# Fewer entries than this take no less time.
_FEWEST_ENTRIES = 1 << 14
# A count that was met no more often than this was a passing one.
_PASSING = 2
_REMEMBERED = 1024


class _History:
    """The row counts that one task has met with one shape of row."""

    def __init__(self) -> None:
        self.padded: dict[int, bool] = {}
        self.uses: collections.deque = collections.deque([[0, _PASSING + 1]] * 2, 2)
        """The last two new counts, and how often each has been met."""

    def pads(self, count: int) -> bool:
        if count not in self.padded:
            if len(self.padded) >= _REMEMBERED:
                return True
            self.padded[count] = all(times <= _PASSING for _, times in self.uses)
            self.uses.append([count, 0])
        for use in self.uses:
            use[1] += use[0] == count
        return self.padded[count]


@functools.lru_cache(_REMEMBERED)
def _history(_task: str, _rows: tuple) -> _History:
    return _History()


def _is_at_hand(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return True
    plain = isinstance(array, jax.Array) and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
    return plain and not array.committed


def padded(task: str, sample: Sample, *others: Any) -> tuple:
    """The `sample` and the `others`, which have an entry for each row, padded if that is likely to pay."""
    if not is_bare():
        return sample, *others
    rows = jax.tree.leaves(sample.x)
    count = rows[0].shape[0]
    if not _history(task, tuple([(a.shape[1:], a.dtype) for a in rows])).pads(count):
        return sample, *others
    if not all(_is_at_hand(a) and a.shape[:1] == (count,) for a in jax.tree.leaves((sample, others))):
        return sample, *others
    fewest = _FEWEST_ENTRIES * count // max(sum(a.size for a in rows), 16 * count)
    length = 1 << (max(count, fewest) - 1).bit_length()
    if sum(a.nbytes for a in rows) > _MOST_BYTES or (count == length and sample.weights is not None):
        return sample, *others

    def pad(array: Any, copies: bool = False) -> np.ndarray:
        array = array if isinstance(array, np.ndarray) else np.asarray(array)
        longer = np.empty_like(array, shape=(length, *array.shape[1:]))
        longer[:count], longer[count:] = array, array[0] if copies else 0
        return longer

    # Copies of a row show a predictor, or a law, no instance that the user did not give.
    x, y = jax.tree.map(functools.partial(pad, copies=True), (sample.x, sample.y))
    weights = np.ones(count, bool) if sample.weights is None else sample.weights
    return Sample(x, y, pad(weights)), *jax.tree.map(pad, others)


def unpadded(results: Any, count: int) -> Any:
    """The first `count` rows of each array, cut on the host: a slice would compile for every count."""

    def cut(array: Any) -> Any:
        if array.shape[0] == count:
            return array
        on_device = isinstance(array, jax.Array) and _is_at_hand(array)
        return jax.device_put(np.asarray(array)[:count]) if on_device else array[:count]

    return jax.tree.map(cut, results)
