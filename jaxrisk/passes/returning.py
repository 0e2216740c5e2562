"""How a gradient changes as a removed row's weight leaves 0.

A pass replaces such rows, so its gradient cannot feel them. The term that it lacks, Σ sᵢ lossᵢ(θ) over rows
with sᵢ = 0, has no derivative in θ, and `rows.weigh` supplies that in s. Only the mixed ones are left, so
unless they are asked for, no loss is computed here.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def returning(losses: Callable[[Array], Array], removed: Array, shares: Array) -> Array:
    """0, with the mixed second derivatives of Σ `shares` × `losses(removed)`, in the shares and in θ.

    θ is all that `losses(rows)` closes over. It must have a derivative in those `rows` alone.
    """
    return _nothing((eqx.filter_closure_convert(losses, removed), removed), shares)


def _zeros(like: Any, removed: Array, shares: Array) -> Any:
    """They must vary over `vmap` lanes and devices as their derivatives do. XLA sees that they are 0."""
    never = removed[0] & (shares[0] > 0) & False
    return jax.tree.map(lambda a: jnp.broadcast_to(never.astype(a.dtype), a.shape), like)


def _split(rows: tuple, moves: Any) -> tuple:
    return eqx.partition(rows, jax.tree.map(lambda _, move: move is not None, rows, moves))


def _as_function(moving: Any, fixed: Any) -> Callable:
    """The losses as a function of the `moving` arrays. Rows without a finite derivative stay removed."""

    def losses(moving: Any, sound: Any = True) -> Array:
        function, removed = eqx.combine(moving, fixed)
        return function(removed & sound)

    sound = jnp.isfinite(jax.jvp(losses, (moving,), (jax.tree.map(jnp.ones_like, moving),))[1])
    return lambda moving: losses(moving, sound)


def _finite(move: Array) -> Array:
    """A tangent with 0 for a removed row's NaN or ∞. Only as a linear solve can that be transposed."""
    return lax.custom_linear_solve(
        lambda a: a, move, lambda _, a: jnp.where(jnp.isfinite(a), a, 0), lambda _, a: a
    )


@eqx.filter_custom_jvp
def _nothing(rows: tuple, shares: Array) -> Array:
    return _zeros(shares[0], rows[1], shares)


@_nothing.def_jvp
def _nothing_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, shares), (moves, moved_shares) = primals, tangents
    slopes = jax.tree.leaves(_no_gradient(*_split(rows, moves), shares))
    terms = [_finite(move) * slope for move, slope in zip(jax.tree.leaves(moves), slopes, strict=True)]
    if moved_shares is not None:
        terms.append(moved_shares * _no_losses(rows, shares))
    return _nothing(rows, shares), jnp.asarray(sum(term.sum() for term in terms), shares.dtype)


@eqx.filter_custom_jvp
def _no_losses(rows: tuple, shares: Array) -> Array:
    """Zeros that change as the losses do."""
    return _zeros(shares, rows[1], shares)


@_no_losses.def_jvp
def _no_losses_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    moving, fixed = _split(primals[0], tangents[0])
    moves = jax.tree.unflatten(jax.tree.structure(moving), jax.tree.leaves(tangents[0]))
    return _no_losses(*primals), jax.jvp(_as_function(moving, fixed), (moving,), (moves,))[1]


@eqx.filter_custom_jvp
def _no_gradient(moving: Any, fixed: Any, shares: Array) -> Any:
    """Zeros that change with the shares as the gradient in the `moving` arrays does."""
    return _zeros(moving, fixed[1], shares)


@_no_gradient.def_jvp
def _no_gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    (moving, fixed, _), zeros = primals, _no_gradient(*primals)
    if tangents[2] is None:
        return zeros, jax.tree.map(jnp.zeros_like, zeros)
    # Inside `shard_map`, the zeros keep each device's gradient its own.
    moving = jax.tree.map(jnp.add, moving, zeros)
    return zeros, jax.vjp(_as_function(moving, fixed), moving)[1](tangents[2])[0]
