"""Refusing the derivatives that nodes and draws would get wrong.

If an integrand jumps at a place that moves with a parameter, the expectation changes although no node sees
it: the 0-1 loss has slope 0 at every node, and its risk does not. A kink does the same to second derivatives.
A guard adds nothing to the program, and acts only when an array that moves one of them is differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxrisk.parts.laws.switches import movers_of
from jaxrisk.parts.settings import is_known

_JUMP = (
    "This derivative cannot be taken: the integrand jumps (through a 0-1 loss, a threshold, an argmax or a "
    "discrete draw) at a place that moves with the differentiated parameter, and no node or draw sees that. "
    "Use a continuous loss, predictor and rule, and laws such as Bernoulli for a Sampler's discrete draws; "
    "write a kink with jnp.maximum or jnp.abs; or apply jax.lax.stop_gradient."
)
_KINK = (
    "This second derivative cannot be taken: the integrand has a kink, whose curvature no node or draw sees. "
    "Use a smooth predictor, and a smooth loss such as Huber or Logistic."
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _zero_unless_differentiated(reason: str, values: Any) -> Array:
    return jnp.zeros((), jnp.float32)


def _refuse(reason: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
        raise ValueError(reason)
    return _zero_unless_differentiated(reason, *primals), jnp.zeros((), jnp.float32)


_zero_unless_differentiated.defjvp(_refuse, symbolic_zeros=True)


@jax.custom_jvp
def _zero_unless_differentiated_twice(values: list) -> Array:
    return jnp.zeros((), jnp.float32)


def _allow_once(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    pairs = [pair for pair in zip(*primals, *tangents, strict=True) if not isinstance(pair[1], SymbolicZero)]
    # The tangent must use the refusal, or it would be dropped as dead code.
    move = sum(jnp.ravel(tangent)[:1].sum().astype(jnp.float32) for _, tangent in pairs)
    zero = _zero_unless_differentiated(_KINK, [primal for primal, _ in pairs])
    return _zero_unless_differentiated_twice(*primals), zero * move


_zero_unless_differentiated_twice.defjvp(_allow_once, symbolic_zeros=True)


def fixed_guard(values: Any) -> Array:
    """A zero that refuses any derivative of `values`, because they move a jump."""
    return _zero_unless_differentiated(_JUMP, values)


def jump_guard(function: Callable, rows: tuple, random: tuple) -> Any:
    """A zero to add to an expectation of `function(*row)`.

    It refuses derivatives that move a jump, and second derivatives that move a kink. `rows` holds a batch
    for each argument, and `random` says which of them have a continuous law.
    """
    if not any(random):
        return 0
    traced = jax.make_jaxpr(function)(
        *jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)
    )
    inputs = [*jax.tree.leaves(rows), *traced.consts]
    flags = [flag for flag, part in zip(random, rows, strict=True) for _ in jax.tree.leaves(part)]
    steps, kinks = (
        [inputs[i] for i in sorted(places) if not is_known(inputs[i]) and eqx.is_inexact_array(inputs[i])]
        for places in movers_of(traced.jaxpr, flags)
    )
    return (fixed_guard(steps) if steps else 0) + (_zero_unless_differentiated_twice(kinks) if kinks else 0)


@jax.custom_jvp
def once_differentiable(value: Array) -> Array:
    """`value`, which refuses a second derivative."""
    return value


@once_differentiable.defjvp
def _once_differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return once_differentiable(*primals), tangents[0] * (1 + _zero_unless_differentiated(_KINK, primals))
