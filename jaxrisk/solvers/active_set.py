"""A quadratic plus `L1` and `Box`, minimized exactly by an active-set method."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.matrices import add_diagonal, damped_solver, diagonal, epsilon, inner
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.separable import Separable
from jaxrisk.solvers.tableau import Position, Tableau, Walk, subgradients, walk

# Lengths tried between the first kink on a Newton step and its end. Longer ones drop many coordinates.
_LENGTHS = 8
# Each turn factors a matrix. From this order on, a problem that these few turns leave open walks a tableau.
_WALKED_ORDER, _FEW_TURNS = 64, 3
# A walk that leaves this part of the steepest slope has done enough for one Newton step.
_NEARLY = 1e-3


class _State(NamedTuple):
    params: Array
    gradient: Array
    entering: Array
    """Coordinates at a kink that the next Newton step may move."""
    faces_solved: Array
    """How many times in a row a step has reached its end with nothing entering."""
    turns: Array


def face_solver(hessian: Array, floor: Any, moving: Array) -> Callable[[Array], Array]:
    """A function that solves with `hessian` in the `moving` coordinates, and gives 0 in the others."""
    solve = damped_solver(
        jnp.where(moving[:, None] & moving[None], hessian, jnp.diag(diagonal(hessian))), floor
    )
    return lambda vector: jnp.where(moving, solve(jnp.where(moving, vector, 0)), 0)


def _walked(hessian: Array, floor: Array, penalty: Separable, state: _State) -> _State:
    """The state on or near the minimum's face, reached by exchanging one coordinate at a time."""
    params, gradient = state.params, state.gradient
    (least, most), excess = subgradients(penalty, params), penalty.least_subgradient(params, gradient)
    # Coordinates that press against a kink must meet the end of their interval one after another.
    shrunk = jnp.where((params == 0) & (excess != 0), penalty.l1 / jnp.abs(gradient), 1)
    one_sided = jnp.isinf(most - least)
    inside = jnp.where(one_sided, 2 * excess - gradient, -gradient * jnp.where(one_sided, 1, shrunk).min())
    subgradient = jnp.clip(jnp.where(excess == 0, -gradient, inside), least, most)
    damping = epsilon(params) ** (1 / 3) * jnp.maximum(diagonal(hessian), floor)
    tableau = Tableau.of(add_diagonal(hessian, damping), floor, params.dtype)
    here, rates = (
        Position(params, subgradient, ~penalty.at_kink(params)),
        tableau.rates(gradient + subgradient),
    )
    there = walk(penalty, Walk(tableau, here, rates, jnp.ones((), params.dtype))).position.params
    curved = matmul(there - params, hessian)
    lower = inner(there - params, gradient + curved / 2) + penalty.sharp_change(params, there) < 0
    new = _State(
        there, gradient + curved, jnp.zeros_like(state.entering), 0 * state.faces_solved, state.turns
    )
    return choose(lower, new, state)


def _minimize_one(hessian: Array, floor: Array, penalty: Separable, start: Array, gradient: Array) -> Array:
    noise = 8 * epsilon(start) * jnp.where(penalty.l1 > 0, penalty.l1, jnp.abs(gradient).max())

    def step(state: _State) -> _State:
        params = state.params
        subgradient = penalty.least_subgradient(params, state.gradient)
        lower, upper = penalty.face(params, subgradient)
        moving = state.entering | ~penalty.at_kink(params)
        direction = -face_solver(hessian, floor, moving)(subgradient)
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
        violated = penalty.at_kink(params) & (jnp.abs(penalty.least_subgradient(params, gradient)) > noise)
        entering = jnp.where(again, state.entering & ~backward, solved & violated)
        idle = solved & (~violated.any() | ~state.entering.any() & (state.faces_solved > 0))
        faces_solved = jnp.where(idle, 2, jnp.where(again, state.faces_solved, solved))
        return _State(params, gradient, entering, faces_solved, state.turns + 1)

    turns = jnp.where(jnp.isfinite(gradient).all(), 20 + 4 * len(start), 0)
    entering = penalty.at_kink(start) & (penalty.least_subgradient(start, gradient) != 0)
    state = _State(start, gradient, entering, jnp.zeros((), int), jnp.zeros((), int))

    def until(limit: Any, state: _State) -> _State:
        return lax.while_loop(lambda s: (s.faces_solved < 2) & (s.turns < limit), step, state)

    def pressure(params: Array, gradient: Array) -> Array:
        return jnp.abs(penalty.least_subgradient(params, gradient)).max()

    def part(number: Array, state: _State) -> _State:
        wanted = (number > 0) & (state.faces_solved < 2) & (turns > 0)
        state = update_if(wanted, functools.partial(_walked, hessian, floor, penalty), state)
        # Where the rows can be interpolated, further turns would chase rounding along the null space.
        far = pressure(state.params, state.gradient) > _NEARLY * pressure(start, gradient)
        return until(
            jnp.minimum(turns, jnp.where((number > 0) & far, turns, state.turns + _FEW_TURNS)), state
        )

    return (until(turns, state) if len(start) < _WALKED_ORDER else lax.fori_loop(0, 2, part, state)).params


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
