"""Branches that stay branches under `vmap`, and that a bare call compiles only when it takes them."""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.precision import is_bare

T = TypeVar("T")

_ARRAYS = (np.ndarray, np.generic, jax.Array)

# XLA's options for a solver's bare call on a CPU. They are not allowed inside another program.
# Wide vectors gain up to a fifth.
_WIDE = (("xla_cpu_prefer_vector_width", 512),)
# XLA would share out each small kernel, which moves a tile between caches.
_ONE_CORE = (*_WIDE, ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"))
# JAX 0.10 still has an older code generator, which takes half the time.
_HASTY = (*_WIDE, ("xla_cpu_use_fusion_emitters", False)) if jax.__version_info__ < (0, 11) else _WIDE
_OPTIONS = contextvars.ContextVar[tuple]("options", default=_WIDE)


def hastily(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, compiling sooner. Kernels with much to do for each row run slower."""
    token = _OPTIONS.set(_HASTY)
    try:
        return function(*arguments)
    finally:
        _OPTIONS.reset(token)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Compiling makes enough objects to set off a search of all memory for cycles, which takes 0.1 s."""
    if collecting := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _program(function: Callable, structure: Any, signature: tuple, _mode: bool, options: tuple) -> Callable:
    def flat(arrays: list) -> Any:
        leaves = (
            known[1] if array is None else array for array, known in zip(arrays, signature, strict=True)
        )
        return function(*structure.unflatten(leaves))

    flat.__name__ = function.__name__
    program, new = jax.jit(flat, compiler_options=dict(options)), True

    def call(arrays: list) -> Any:
        nonlocal new
        if not new:
            return program(arrays)
        new = False
        with _uncollected():
            return program(arrays)

    return call


# Each of a program's kernels holds memory maps, of which Linux allows 65,530, and XLA crashes beyond that.
# So only this many programs are kept, of those that hold about 30, 300 and 1,000 maps.
_PROGRAMS = {
    size: functools.lru_cache(count)(_program)
    for size, count in (("light", 256), ("stage", 100), ("whole", 16))
}


def compiled(function: Callable[..., T], size: str = "stage", *, one_core: bool = False) -> Callable[..., T]:
    """`jit` for positional pytrees whose leaves are arrays or hashable. It returns arrays alone.

    Unlike `eqx.filter_jit`, it forgets programs that have long gone unused, and it adds few microseconds.
    A program for `one_core` is meant to run beside copies of itself.
    """
    programs = _PROGRAMS[size]

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
        signature: Any = tuple(
            (type(leaf), leaf) if array is None else (array.shape, array.dtype)
            for leaf, array in zip(leaves, arrays, strict=True)
        )
        tuned = size != "light" and is_bare() and jax.default_backend() == "cpu"
        options = (_ONE_CORE if one_core else _OPTIONS.get()) if tuned else ()
        return programs(function, structure, signature, jax.enable_x64.value, options)(arrays)

    return call


def compiled_light(function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, for a program of a few kernels."""
    return compiled(function, "light")


@jax.custom_batching.custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether `flag` holds in any `vmap` lane. `lax.cond` on a batched flag would run both branches."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_lane(flags.any()), False


def choose(flag: Any, chosen: T, otherwise: T) -> T:
    """`jnp.where` on pytrees. Leaves that are the same object cost nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), chosen, otherwise)


def update_if(flag: Any, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if `flag`, else `value`. The update runs only if some lane needs it."""
    if isinstance(flag, bool) or is_bare():
        return update(value) if np.asarray(flag) else value
    return lax.cond(any_lane(flag), lambda v: _per_lane(flag, update(v), v), lambda v: v, value)


def repeat(count: int, update: Callable[[T], T], value: T) -> T:
    """`update` applied `count` times."""
    if not is_bare():
        return lax.fori_loop(0, count, lambda _, v: update(v), value)
    for _ in range(count):
        value = update(value)
    return value


@jax.custom_batching.custom_vmap
def _per_lane(flag: Array, updated: Any, value: Any) -> Any:
    """Outside `vmap` the flag is known to hold here, so only lanes need to select."""
    return updated


@_per_lane.def_vmap
def _per_lane_batched(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
    axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
    chosen = jax.vmap(choose, in_axes=axes)(*arguments)
    return chosen, jax.tree.map(lambda _: True, chosen)
