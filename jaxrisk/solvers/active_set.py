"""A quadratic plus `L1` and `Box`, minimized exactly by an active-set method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import damped_solver, epsilon
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.separable import Separable

# Lengths tried between the first kink on a Newton step and its end. Longer ones drop many coordinates.
_LENGTHS = 8


class _State(NamedTuple):
    params: Array
    gradient: Array
    entering: Array
    """Coordinates at a kink that the next Newton step may move."""
    faces_solved: Array
    """How many times in a row a step has reached its end with nothing entering."""
    turns: Array


def _minimize_one(hessian: Array, floor: Array, penalty: Separable, start: Array, gradient: Array) -> Array:
    def step(state: _State) -> _State:
        params = state.params
        subgradient = penalty.least_subgradient(params, state.gradient)
        lower, upper = penalty.face(params, subgradient)
        moving = state.entering | ~penalty.at_kink(params)
        solve = damped_solver(
            jnp.where(moving[:, None] & moving[None], hessian, jnp.diag(jnp.diagonal(hessian))), floor
        )
        direction = jnp.where(moving, -solve(jnp.where(moving, subgradient, 0)), 0)
        backward = state.entering & (direction * subgradient >= 0)

        kink = jnp.where(direction > 0, upper, lower)
        reaches = jnp.where(direction == 0, jnp.inf, (kink - params) / direction)
        first = jnp.clip(reaches.min(), jnp.finfo(params.dtype).tiny, 1)
        lengths = (
            jnp.maximum(first ** jnp.linspace(0, 1, _LENGTHS, dtype=params.dtype), first).at[-1].set(first)
        )
        trials = jnp.where(
            lengths[:, None] >= reaches[None], kink[None], params[None] + lengths[:, None] * direction[None]
        )
        moves = trials - params[None]
        curved = matmul(moves, hessian)
        best = jnp.argmin((moves * (subgradient[None] + curved / 2)).sum(axis=1))

        # An entering coordinate that would go the wrong way is put back, and the step is solved again.
        again = backward.any()
        params = jnp.where(again, params, trials[best])
        gradient = jnp.where(again, state.gradient, state.gradient + curved[best])
        solved = ~again & (first == 1)
        noise = 8 * epsilon(params) * penalty.l1
        violated = penalty.at_kink(params) & (jnp.abs(penalty.least_subgradient(params, gradient)) > noise)
        entering = jnp.where(again, state.entering & ~backward, solved & violated)
        idle = solved & (~violated.any() | ~state.entering.any() & (state.faces_solved > 0))
        faces_solved = jnp.where(idle, 2, jnp.where(again, state.faces_solved, solved))
        return _State(params, gradient, entering, faces_solved, state.turns + 1)

    turns = jnp.where(jnp.isfinite(gradient).all(), 20 + 4 * len(start), 0)
    entering = penalty.at_kink(start) & (penalty.least_subgradient(start, gradient) != 0)
    state = _State(start, gradient, entering, jnp.zeros((), int), jnp.zeros((), int))
    return lax.while_loop(lambda s: (s.faces_solved < 2) & (s.turns < turns), step, state).params


def minimize_quadratic(
    hessian: Array, floor: Array, penalty: Separable, params: Array, gradient: Array
) -> Array:
    """The θ + d in the box that minimizes gradient·d + dᵀ hessian d / 2 + the L1 part of `penalty`.

    If `hessian` is smaller than θ, it serves each output in turn. `floor` is the curvature below which it
    is damped.
    """

    def solve(parts: tuple) -> Array:
        l1, lower, upper, start, slope = parts
        return _minimize_one(
            hessian, floor, Separable(l1, l1, lower, upper, penalty.valid, penalty.kinds), start, slope
        )

    parts = tuple(
        a.reshape(-1, len(hessian)) for a in (penalty.l1, penalty.lower, penalty.upper, params, gradient)
    )
    solution = (
        solve(jax.tree.map(lambda a: a[0], parts)) if params.size == len(hessian) else lax.map(solve, parts)
    )
    return solution.reshape(params.shape)
