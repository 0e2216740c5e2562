"""Rows that compiled code fetches from a `Reader`, so that one loop serves data of any size."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.precision import is_bare
from jaxrisk.passes.storage.base import Stored
from jaxrisk.passes.storage.reader import Reader
from jaxrisk.passes.tiles import Tile

# JAX leaves the copying of a callback's argument, from 100 KiB on, to one of XLA's threads. If all of those
# are waiting for callbacks, as the only one on a single core is, the program never ends.
_ARGUMENT_BYTES = 96_000

_READERS: dict[int, Reader] = {}
_NUMBERS = itertools.count()


class Streamed(Stored):
    """The rows of a reader. A bare call names it by a traced `number`, so another file does not recompile."""

    number: Any
    pinned: Reader | None = eqx.field(static=True)
    """Under a transformation, the reader itself, which must then live as long as the user's program."""

    def _call(self, method: Callable, result: jax.ShapeDtypeStruct, index: Array) -> Array:
        callback = functools.partial(_serve, method, self.pinned)
        most = _ARGUMENT_BYTES // index.dtype.itemsize
        pieces = jnp.split(index, list(range(most, len(index), most)))
        return jax.pure_callback(callback, result, self.number, *pieces, vmap_method="sequential")

    def _rows(self, read: Callable, count: int, index: Array) -> Array:
        shape = (count, *self.shape[1:])
        if self.dtype.itemsize < 8:
            return self._call(read, jax.ShapeDtypeStruct(shape, self.dtype), index)
        # A callback's thread may not be in 64-bit mode, and would narrow its result.
        halves = jax.ShapeDtypeStruct((*shape, 2), np.uint32)
        return lax.bitcast_convert_type(
            self._call(functools.partial(_halved, read), halves, index), self.dtype
        )

    def take(self, index: Array) -> Array:
        return self._rows(Reader.take, len(index), index)

    def take_tile(self, tile: Tile) -> Array:
        return self._rows(_take_span, tile.size, tile.start + jnp.array([0, tile.size]))

    def expecting(self, index: Array) -> Array:
        return index + self._call(_remember, jax.ShapeDtypeStruct((), np.int32), index)


def _take_span(reader: Reader, ends: np.ndarray) -> np.ndarray:
    return reader.take(np.arange(*ends))


def _halved(read: Callable, reader: Reader, index: np.ndarray) -> np.ndarray:
    return read(reader, index)[..., None].view(np.uint32)


def _remember(reader: Reader, index: np.ndarray) -> np.int32:
    reader.remember(index)
    return np.int32(0)


def _serve(method: Callable, pinned: Reader | None, number: Any, *pieces: Any) -> Any:
    reader = _READERS[int(np.asarray(number))] if pinned is None else pinned
    try:
        index = np.concatenate([np.asarray(piece) for piece in pieces])
        with reader.lock:
            return method(reader, index)
    except Exception as error:
        reader.failures.append(error)
        raise


def streamed(reader: Reader) -> Streamed:
    """The reader's rows, for compiled code."""
    number = np.array(next(_NUMBERS), np.int32)
    if not is_bare():
        return Streamed(reader.shape, reader.dtype, number, reader)
    _READERS[int(number)] = reader
    weakref.finalize(number, _READERS.pop, int(number))
    return Streamed(reader.shape, reader.dtype, number, None)


@contextlib.contextmanager
def own_errors(x: Any) -> Iterator[None]:
    """If a read of `x` fails inside compiled code, raise its own error and not XLA's account of it."""
    try:
        yield
    except Exception:
        if isinstance(x, Reader) and x.failures:
            raise x.failures[0] from None
        raise
