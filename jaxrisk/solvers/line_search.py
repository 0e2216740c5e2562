"""Backtracking, in which every trial is one pass that also gives the next gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import totals
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point, Problem

# The part of its predicted decrease that a step must deliver.
_SUFFICIENT = 1e-4
_MOST_TRIALS = 40


class Landing(NamedTuple):
    """Where a search ended. A `length` of 0 means that it found nothing better than its start."""

    point: Point
    length: Array
    trials: Array


def unexplored(params: Array, objective: Any = jnp.inf) -> Point:
    """A start of which at most the objective is known. Any trial that is no worse will do."""
    zero = jnp.zeros((), params.dtype)
    return Point(params, zero, zero + objective, jnp.zeros_like(params), zero, zero)


def first_order(problem: Problem | Flat, point: Point, params: Array) -> Array:
    """The change in the objective, from `point` to `params`, if its smooth part were linear."""
    (change,) = totals(point.gradient * (params - point.params))
    return change + problem.penalty.sharp_change(point.params, params)


def is_sufficient(start: Point, point: Point, predicted: Array, hindsight: Array) -> Array:
    """Whether a step gained enough. To first order, it changes the objective by `predicted` according to
    the gradient at its `start`, and by `hindsight` according to that at its end."""
    change = point.objective - start.objective
    # Gradients still tell better from worse when the objectives differ by rounding alone.
    gained = jnp.where(jnp.abs(change) < start.rounding, (predicted + hindsight) / 2, change)
    return point.finite & (gained <= _SUFFICIENT * jnp.minimum(predicted, 0))


def shortened(length: Array, predicted: Array, change: Array, overflow: float = 1e-3) -> Array:
    """The next length to try: the minimum of a parabola or, below `overflow`, ever further back."""
    ratio = predicted / (2 * (predicted - change))
    return length * jnp.where(ratio > overflow, jnp.clip(ratio, 0.1, 0.5), jnp.clip(length, 1e-4, 0.1))


def search(problem: Problem, start: Point, along: Callable[[Array], Array]) -> Landing:
    """Try `along(length)` for lengths from 1 down, until the objective falls enough."""

    def attempt(state: tuple) -> tuple:
        length, trials = state[1], state[0].trials + 1
        point = problem.evaluate(jnp.where(length > 0, along(length), start.params))
        predicted, change = first_order(problem, start, point.params), point.objective - start.objective
        hindsight = first_order(problem, point._replace(params=start.params), point.params)
        accepted = (length == 0) | is_sufficient(start, point, predicted, hindsight)
        shorter = shortened(length, predicted, change)
        hopeless = ~(jnp.abs(predicted) > start.rounding) & ((trials > 1) | (start.rounding == 0))
        hopeless |= trials >= _MOST_TRIALS
        return Landing(point, length, trials), jnp.where(hopeless, 0, shorter), accepted

    one = jnp.ones((), start.params.dtype)
    state = Landing(start, one, jnp.zeros((), jnp.int32)), one, jnp.array(False)
    return lax.while_loop(lambda state: ~state[2], attempt, state)[0]
