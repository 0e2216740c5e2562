"""A quadratic plus `L1` and `Box`, minimized by exchanging one coordinate at a time.

A coordinate is *free*, or held at a kink by a subgradient σ of the penalty. With F free and N held, the
tableau of a Hessian H is the symmetric matrix T with

    T_FF = −H_FF⁻¹        T_NF = H_NF H_FF⁻¹        T_NN = H_NN − H_NF H_FF⁻¹ H_FN.

As the residual e = gradient + σ shrinks evenly to 0, the free parameters and the held subgradients move in a
straight line, at the rates T e_F − e_N, until one of them meets the end of its interval. Exchanging that
coordinate changes T by a matrix of rank one, so the tableau outlives any number of related problems.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import add_diagonal, epsilon, equilibrated, inner
from jaxrisk.parts.precision import matmul, power_of_two
from jaxrisk.parts.separable import Separable

# Updates wait until this many make one matrix product. Meanwhile, each exchange reads them all.
# At 1,000 coordinates, 32 and 128 took a sixth longer.
_DELAYED = 64
# In units of ε. It keeps the pivot of a redundant column above rounding.
_DAMPING = 32
# A secant update may change the length of the next step by this factor at most.
_BOLDEST = 8
# A walk that exchanges every coordinate this many times is taken to go round in circles.
_TURNS = 4


class Tableau(NamedTuple):
    """T = matrix + rowsᵀ diag(weights) rows − 2 diag(swept), for the Hessian scaled on both sides."""

    matrix: Array
    scale: Array
    rows: Array
    weights: Array
    used: Array
    """How many `rows` are in use."""
    swept: Array
    """The coordinates that T takes to be free."""

    @classmethod
    def of(cls, hessian: Array, floor: Any, dtype: Any) -> "Tableau":
        """The tableau with every coordinate held. `floor` is the curvature below which it is damped."""
        order, scale = len(hessian), power_of_two(equilibrated(hessian, floor)[1])
        scaled = hessian * scale[:, None] * scale[None]
        rows = jnp.zeros((min(_DELAYED, order), order), dtype)
        matrix = add_diagonal(scaled.astype(dtype), _DAMPING * epsilon(rows))
        return cls(matrix, scale, rows, rows[:, 0], jnp.int32(0), jnp.zeros(order, bool))

    def rates(self, residual: Array) -> Array:
        """T e_F − e_N, in the tableau's own units."""
        residual = (self.scale * residual).astype(self.matrix.dtype)
        free = jnp.where(self.swept, residual, 0)
        delayed = matmul(self.weights * matmul(self.rows, free), self.rows)
        return matmul(self.matrix, free) + delayed - free - residual

    def plus(self, row: Array, weight: Array) -> "Tableau":
        """T + weight × row rowᵀ."""
        return self._replace(
            rows=lax.dynamic_update_index_in_dim(self.rows, row, self.used, 0),
            weights=lax.dynamic_update_index_in_dim(self.weights, weight, self.used, 0),
            used=self.used + (weight != 0),
        )


class Position(NamedTuple):
    """Flat parameters, a subgradient of `L1` and `Box` there, and which coordinates may move."""

    params: Array
    subgradient: Array
    free: Array


def subgradients(penalty: Separable, params: Array) -> tuple[Array, Array]:
    """The least and the greatest subgradient of `L1` and `Box`."""
    least, most = (
        jnp.where(params > 0, penalty.l1, -penalty.l1),
        jnp.where(params < 0, -penalty.l1, penalty.l1),
    )
    return jnp.where(params > penalty.lower, least, -jnp.inf), jnp.where(
        params < penalty.upper, most, jnp.inf
    )


def learned(tableau: Tableau, residual: Array, step: Array) -> tuple[Tableau, Array]:
    """The tableau once it knows that `step` left this `residual`, and its rates for that residual.

    The update of H is e eᵀ / (e·step), the symmetric one of rank one. A `step` of 0 teaches nothing.
    """
    rates = tableau.rates(residual)
    seen = inner(residual, step)
    total = seen - inner(jnp.where(tableau.swept, rates, 0), tableau.scale * residual)
    usable = (seen / total > 1 / _BOLDEST) & (seen / total < _BOLDEST)
    size = jnp.where(usable, lax.rsqrt(jnp.abs(total)), 0).astype(rates.dtype)
    tableau = tableau.plus(size * rates, jnp.where(usable, jnp.sign(total), 0).astype(rates.dtype))
    return tableau, jnp.where(usable, seen / total, 1).astype(rates.dtype) * rates


class Walk(NamedTuple):
    """A tableau and a position, on the way to a minimum."""

    tableau: Tableau
    position: Position
    rates: Array
    left: Array
    """The part of the residual that is still to go; NaN if the tableau has proved unfit."""
    pull: Any = None
    """The rates that the subgradient would have as a residual, for a caller who wants them kept."""


def _turn(penalty: Separable, state: Walk) -> Walk:
    """Go to the end of the line, and exchange the coordinate that ends it."""
    tableau, (params, subgradient, free), rates, left, pull = state
    place, places = jnp.where(free, params, subgradient), jnp.arange(len(free), dtype=jnp.int32)
    lower, upper = (
        jnp.where(free, *ends)
        for ends in zip(penalty.face(params, -subgradient), subgradients(penalty, params), strict=True)
    )
    end = jnp.where(rates > 0, upper, lower)
    # A new tableau first catches up with the free coordinates.
    reaches = jnp.where(free != tableau.swept, -1, jnp.where(rates == 0, jnp.inf, (end - place) / rates))
    # On a CPU, two plain reductions take a third of the time of `argmin`.
    reach = reaches.min()
    index = jnp.where(reaches == reach, places, len(places)).min()
    chosen, length = (places == index) & (reach < left), jnp.clip(reach, 0, left)
    place = jnp.where(chosen & (reach >= 0), end, jnp.clip(place + length * rates, lower, upper))

    def at(array: Array, axis: int = 0) -> Array:
        return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)

    column = at(tableau.matrix) + matmul(tableau.weights * at(tableau.rows, 1), tableau.rows)
    leaving = at(tableau.swept)
    pivot = jnp.where(leaving, at(column) - 2, at(column))
    sound = jnp.where(leaving, -pivot, pivot) > 0
    row, weight = jnp.where(chosen, column - 1, column), jnp.where((reach < left) & sound, -1 / pivot, 0)
    if pull is not None:
        pull = jnp.where(free, pull, pull - length * rates)
    rates, pull = jax.tree.map(lambda a: a + weight * at(a) * row, (rates, pull))
    return Walk(
        tableau.plus(row, weight)._replace(swept=tableau.swept ^ chosen),
        Position(
            jnp.where(free, place, params), jnp.where(free, subgradient, place), free ^ chosen & (reach >= 0)
        ),
        rates,
        jnp.where((reach < left) & ~sound, jnp.nan, left - length),
        pull,
    )


def _caught_up(tableau: Tableau) -> Tableau:
    rows, weights = tableau.rows, tableau.weights
    matrix = tableau.matrix + matmul(lax.optimization_barrier(rows.T * weights[None]), rows)
    return tableau._replace(matrix=matrix, weights=jnp.zeros_like(weights), used=jnp.int32(0))


def _rescaled(state: Walk, scale: Array) -> Walk:
    params, subgradient, free = state.position
    return state._replace(position=Position(params / scale, subgradient * scale, free))


def walk(penalty: Separable, state: Walk) -> Walk:
    """Go on until nothing is `left`, unless that fails."""
    size, scale = len(state.tableau.rows), state.tableau.scale
    l1, lower, upper = penalty.l1 * scale, penalty.lower / scale, penalty.upper / scale
    penalty = dataclasses.replace(penalty, l1=l1, lower=lower, upper=upper)

    def stretch(counted: tuple) -> tuple:
        state = lax.while_loop(
            lambda s: (s.left > 0) & (s.tableau.used < size), functools.partial(_turn, penalty), counted[0]
        )
        # Unlike a branch, a loop leaves the matrix where it is.
        tableau = lax.while_loop(lambda tableau: tableau.used == size, _caught_up, state.tableau)
        return state._replace(tableau=tableau), counted[1] - size

    turns = jnp.int32(_TURNS * (size + len(scale)))
    state, _ = lax.while_loop(
        lambda c: (c[0].left > 0) & (c[1] > 0), stretch, (_rescaled(state, scale), turns)
    )
    return _rescaled(state, 1 / scale)
