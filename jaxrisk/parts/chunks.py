"""Compiled loops that return to the host now and then, so that a bar can move and Ctrl-C can stop them.

A `resumable` function hands its `Chunk` to its one long loop, which must stand outside every other loop and
branch. The loop then pauses, and the next call of the function takes it up with its whole state. So chunks
change no result, and a short call is one call of one program.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk.parts.control import compiled
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.progress import has_bar, show

T = TypeVar("T")

# Going on after a pause takes a second program, which a call shorter than this would not repay.
_UNWATCHED_SECONDS = 3.0
_CHUNK_SECONDS = 0.2
# Each chunk repeats the work around the loop, so it lasts at least this many times as long as that.
_OVERHEADS = 20
_GROWTH = 8
# Up to this many steps, shapes alone choose the program, so that a new limit does not recompile.
_USUAL_STEPS = 10_000


class Length(NamedTuple):
    """How long a loop may run: `total` of some `unit`, each taking roughly `seconds`."""

    total: Any
    seconds: float
    unit: str = "step"


@dataclasses.dataclass
class Chunk:
    """While a function is traced: where its loop starts and pauses, and then what it reached."""

    saved: list | None
    until: Any
    reached: tuple = ()


def while_loop(chunk: Chunk | None, running: Callable, advance: Callable, state: T, watch: Callable) -> T:
    """`lax.while_loop`, which can pause. `watch(state)` gives the units done, and an objective or None."""
    if chunk is None:
        return lax.while_loop(running, advance, state)
    if chunk.saved is not None:
        state = jax.tree.unflatten(jax.tree.structure(state), chunk.saved)
    state = lax.while_loop(lambda state: running(state) & (watch(state)[0] < chunk.until), advance, state)
    chunk.saved, chunk.reached = jax.tree.leaves(state), (running(state), *watch(state))
    return state


def scan(chunk: Chunk | None, step: Callable, carry: Any, inputs: Any, units: int = 1) -> Any:
    """The stacked outputs of `lax.scan`, which can pause. Each step counts as this many `units`."""
    if chunk is None:
        return lax.scan(step, carry, inputs)[1]
    inputs, once = jax.tree.map(jnp.asarray, inputs), jax.jit(step)
    count, first = len(jax.tree.leaves(inputs)[0]), jax.tree.map(lambda a: a[0], inputs)
    empty = jax.tree.map(lambda a: jnp.zeros((count, *a.shape), a.dtype), once.eval_shape(carry, first)[1])

    def advance(state: tuple) -> tuple:
        index, carry, outputs = state
        carry, output = once(carry, jax.tree.map(lambda a: a[index], inputs))
        return index + 1, carry, jax.tree.map(lambda whole, part: whole.at[index].set(part), outputs, output)

    start = jnp.int32(0), carry, empty
    return while_loop(chunk, lambda s: s[0] < count, advance, start, lambda s: (s[0] * units, None))[2]


def in_chunks(part: Callable, length: Length) -> Any:
    """The last result of `part(saved, until)`, which gives a result, `saved`, and `Chunk.reached`."""
    total, saved, done = int(length.total), None, 0

    def go(units: float) -> tuple[Any, bool, float]:
        nonlocal saved, done
        began, until = time.perf_counter(), np.int32(min(done + units, np.iinfo(np.int32).max))
        result, saved, reached = part(saved, until)
        # A loop that cannot pause here is not waited for.
        if not reached or (until > total and not has_bar()):
            return result, False, 0.0
        running, done = bool(np.asarray(reached[0])), int(np.asarray(reached[1]))
        show(min(done, total), total, length.unit, reached[2])
        return result, running, time.perf_counter() - began

    units = max(1.0, (_CHUNK_SECONDS if has_bar() else _UNWATCHED_SECONDS) / length.seconds)
    # Either of the first two calls may compile, so only a third can measure the work around the loop.
    for _ in range(2):
        result, running, _ = go(units)
        if not running:
            return result
    overhead = go(0.0)[2]
    wanted, units = max(_CHUNK_SECONDS, _OVERHEADS * overhead), max(1.0, units / _GROWTH)
    while running:
        result, running, seconds = go(units)
        units = max(1.0, units * wanted / max(seconds - overhead, wanted / _GROWTH))
    return result


def resumable(length: Callable[..., Length], size: str = "stage") -> Callable[[Callable], Callable]:
    """`compiled`, for a `function(*arguments, chunk)` whose loop is as long as `length(*arguments)` says.

    The result takes the `arguments` alone. A traced call, or one that cannot be long, gets None for a chunk.
    """

    def decorate(function: Callable) -> Callable:
        def paused(saved: list | None, until: Any, *arguments: Any) -> tuple:
            chunk = Chunk(saved, until)
            return function(*arguments, chunk), chunk.saved, chunk.reached

        whole, part = compiled(function, size), compiled(paused, size)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if is_bare():
                found = length(*arguments)
                most = max(int(found.total), _USUAL_STEPS if found.unit == "step" else 0)
                if has_bar() or most * found.seconds > _UNWATCHED_SECONDS:
                    return in_chunks(lambda saved, until: part(saved, until, *arguments), found)
            return whole(*arguments, None)

        return call

    return decorate
