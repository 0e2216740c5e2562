"""A named solver on any objective: it proposes, and the objective decides."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import choose
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point
from jaxrisk.solvers.base import Solver, is_no_rise
from jaxrisk.solvers.general.descent import Method, Move
from jaxrisk.solvers.wolfe import finite_part

# Steps in a row without a move that mark the end for an optimizer, which may rest while it accumulates.
_RESTING = 100
# Steps in a row that mark the end for the others, if none gains beyond rounding or is the shortest so far.
_PATIENCE = 20


class _Memory(NamedTuple):
    trial: Array
    own: Any
    least: Array
    idle: Array


def proposals(flat: Flat, solver: Solver, tol: Any) -> Method:
    """The method. An optimizer's step to where the objective is not finite is halved until it is."""
    iteration, origin = solver.bind(flat), flat.penalty.project(flat.start)
    update, descends = iteration.update, iteration.descends

    def step(start: Point, memory: _Memory, first: Array) -> Move:
        started = first < jnp.inf
        if descends:
            point, passes = flat.evaluate(memory.trial), jnp.int32(1)
            watched = solver.checked | (tol > 0)
            refused = started & ~(point.finite & (is_no_rise(start, point.objective) | ~jnp.asarray(watched)))
        else:
            point, passes = finite_part(flat, start, memory.trial, first)
            refused = started & ~point.finite
        point = choose(refused, start, point)
        trial, own = update(point, memory.own)
        move = trial - point.params
        expected = jnp.abs(flat.penalty.least_subgradient(point.params, point.gradient) * move).sum() / 2
        if descends:
            gained = (expected < memory.least) | (start.objective - point.objective > point.rounding)
            idle = jnp.where(gained, 0, memory.idle + 1)
            stuck = ~move.any() | (idle >= _PATIENCE)
        else:
            idle = jnp.where(move.any(), 0, memory.idle + 1)
            stuck = idle >= _RESTING
        memory = _Memory(trial, own, jnp.fmin(expected, memory.least), idle)
        return Move(point, memory, passes, expected, stuck, refused)

    start = _Memory(origin, iteration.memory_at(origin), jnp.full((), jnp.inf, flat.dtype), jnp.int32(0))
    return Method(step, start, monotone=False)
