"""A line search that lengthens as well as shortens, for an objective whose scale is unknown."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers.line_search import Landing, first_order, shortened

# The part of its predicted decrease that a step must deliver, and the part of the slope that may be left.
_SUFFICIENT, _FLATTER = 1e-4, 0.9
_MOST_TRIALS = 40


class _Search(NamedTuple):
    landing: Landing
    length: Array
    too_long: Array
    done: Array


def norm(vector: Array) -> Array:
    """The Euclidean norm, whose square may overflow or underflow."""
    largest = jnp.abs(vector).max()
    return largest * jnp.linalg.norm(vector / jnp.where(largest > 0, largest, 1))


def cautious_length(params: Array) -> Array:
    """How far to go when only the direction is known."""
    return jnp.where(params.any(), jnp.minimum(norm(params) / 4, 1), 1)


def gains(flat: Flat, start: Point, point: Point) -> tuple[Array, Array, Array]:
    """The change in the objective between two points: by the slope at each, and as it is."""
    predicted = first_order(flat, start, point.params)
    ending = first_order(flat, point._replace(params=start.params), point.params)
    change = point.objective - start.objective
    # Gradients still tell better from worse when the objectives differ by rounding alone.
    return predicted, ending, jnp.where(jnp.abs(change) <= start.rounding, (predicted + ending) / 2, change)


def search(flat: Flat, start: Point, along: Callable[[Array], Array], started: Any) -> Landing:
    """A point `along` a path that meets the weak Wolfe conditions, which a kink can meet too.

    Where the objective is not finite, the step is too long. Unless `started`, the first trial is taken.
    """

    def attempt(state: _Search) -> _Search:
        (best, short, trials), length = state.landing, state.length
        point = flat.evaluate(along(length))
        predicted, ending, change = gains(flat, start, point)
        fell = point.finite & (predicted < 0) & (change <= _SUFFICIENT * predicted)
        same = (point.params == best.params).all()
        too_long = jnp.where(fell | same, state.too_long, length)
        best, short = choose((fell & ~same) | ~started, (point, length), (best, short))

        longer = length * jnp.where(
            ending > predicted, jnp.clip(predicted / (predicted - ending), 2, 100), 10
        )
        shorter = shortened(length, predicted, change)
        between = short * jnp.sqrt(too_long / short)
        length = jnp.where(too_long == jnp.inf, longer, jnp.where(short > 0, between, shorter))
        done = ~started | fell & (ending >= _FLATTER * predicted) | (trials + 1 >= _MOST_TRIALS)
        done |= same & ((short > 0) | (too_long < jnp.inf))
        return _Search(Landing(best, short, trials + 1), length, too_long, done)

    one = jnp.ones((), flat.dtype)
    state = _Search(Landing(start, 0 * one, jnp.zeros((), jnp.int32)), one, jnp.inf * one, jnp.array(False))
    return lax.while_loop(lambda state: ~state.done, attempt, state).landing


def finite_part(problem: Problem | Flat, start: Point, params: Array, first: Array) -> tuple[Point, Array]:
    """The point at `params`, or the first finite one on halving the way from `start`; and the passes.

    `first` is the objective at which the run began, or +∞ before that.
    """
    # A run that has risen above its start has not met a wall: it diverges.
    allowed = (first < jnp.inf) & (start.objective <= first)

    def attempt(state: tuple) -> tuple:
        point, trials = state
        return problem.evaluate(jnp.where(trials == 0, params, (start.params + point.params) / 2)), trials + 1

    def again(state: tuple) -> Array:
        return (state[1] == 0) | allowed & ~state[0].finite & (state[1] < _MOST_TRIALS)

    return lax.while_loop(again, attempt, (start, jnp.int32(0)))
