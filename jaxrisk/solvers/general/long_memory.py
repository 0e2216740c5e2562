"""L-BFGS for any objective, with a long memory and a diagonal that learns each parameter's units."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import choose
from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.passes.blocks import row_bytes
from jaxrisk.passes.storage.base import has_stored
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point
from jaxrisk.problems.model import Model
from jaxrisk.solvers import wolfe
from jaxrisk.solvers.driver import Limits
from jaxrisk.solvers.general import descent
from jaxrisk.solvers.general.descent import Descent, Method, Move
from jaxrisk.solvers.pairs import Pairs, normalized
from jaxrisk.solvers.wolfe import cautious_length, norm

_FEWEST_PAIRS, _MOST_PAIRS = 10, 64
# No more than the fewest pairs are kept if they would take more bytes than this.
_MEMORY_BYTES = 64 << 20
# Steps in a row, with no gain beyond rounding and none less expected, that mark the end.
_PATIENCE = 10
# A long memory holds the stiff directions, so H₀ serves the soft ones. On four small networks, doubling its
# usual scale saved up to a third of the passes.
_BOLDNESS = 2.0
# A rehearsal reads an eighth of the rows, within these limits, and costs about this many passes over all.
_REHEARSAL_SHARE, _FEWEST_ROWS, _REHEARSAL_ROWS, _REHEARSAL_BYTES = 8, 500, 8192, 32 << 20
_REHEARSAL_PASSES, _MOST_REHEARSED, _REHEARSAL_TOL = 4, 100, 1e-2


class _Memory(NamedTuple):
    pairs: Pairs
    diagonal: Array
    """H₀."""
    direction: Array
    least: Array
    idle: Array
    leaping: Array
    """Whether the direction leads to the end of a rehearsal."""


def _updated(diagonal: Array, step: Array, change: Array) -> Array:
    """H₀ from the diagonal of the BFGS update of its inverse, by which it learns each parameter's units."""
    pulled = step / diagonal
    updated = 1 / (1 / diagonal + change * change - pulled * (pulled / inner(pulled, step)))
    return jnp.where((updated > 0) & (updated < jnp.inf), updated, diagonal)


def _remembered(memory: _Memory, step: Array, change: Array) -> _Memory:
    """The memory with one more pair, if that shows curvature."""
    step, change, usable = normalized(step, change)
    first = jnp.ones_like(step) / norm(change) / norm(change)
    diagonal = jnp.where(memory.pairs.learned == 0, first, memory.diagonal)
    diagonal = _updated(diagonal / inner(change * diagonal, change), step, change)
    return memory._replace(
        pairs=memory.pairs.added(step, change, usable), diagonal=jnp.where(usable, diagonal, memory.diagonal)
    )


def long_memory(flat: Flat) -> Method:
    """The method. Under `L1` or `Box`, each step stays on one face of the penalty."""
    penalty, size = flat.penalty, len(flat.start)

    def step(start: Point, memory: _Memory, first: Array) -> Move:
        started = first < jnp.inf

        def along(length: Array) -> Array:
            trial = start.params + jnp.where(started, length, 0) * memory.direction
            return penalty.within_face(start.params, start.gradient, trial)

        point, length, trials = wolfe.search(flat, start, along, started)
        moved, change = point.params - start.params, point.gradient - start.gradient
        gradient = penalty.least_subgradient(point.params, point.gradient)
        if penalty.kinked:
            change = jnp.where(penalty.at_kink(point.params) & (moved == 0), 0, change)
        fresh = memory.pairs.learned == 0
        # A leap says less about the curvature at its end than the rehearsal's own steps do.
        memory = _remembered(memory, jnp.where(memory.leaping, 0, moved), change)
        leaping = memory.leaping & ~started
        direction = -memory.pairs.times(gradient, _BOLDNESS * memory.diagonal)
        direction = penalty.leaving_kinks(
            point.params, gradient, jnp.where(leaping, memory.direction, direction)
        )
        expected = -inner(gradient, direction) / 2
        forget = (length == 0) | (memory.pairs.learned == 0) | ~((expected > 0) & (expected < jnp.inf))
        reach = jnp.maximum(cautious_length(point.params), norm(moved))
        steepest = jnp.where(gradient.any(), -gradient / norm(gradient) * reach, 0)
        direction = jnp.where(forget, steepest, direction)
        expected = -inner(gradient, direction) / 2
        # The slopes show a gain that a large constant in the objective would hide.
        fall = jnp.maximum(first - point.objective, point.rounding)
        least_gain = jnp.minimum(point.rounding, epsilon(fall) ** 0.5 * fall)
        gained = (expected < memory.least) | (-wolfe.gains(flat, start, point)[2] > least_gain)
        idle = jnp.where(gained, 0, memory.idle + jnp.where(length == 0, _PATIENCE // 2, 1))
        stuck = (idle >= _PATIENCE) | (length == 0) & fresh | ~gradient.any()
        memory = memory._replace(
            pairs=memory.pairs.cleared_if(forget),
            direction=direction,
            least=jnp.minimum(expected, memory.least),
            idle=idle,
            leaping=leaping & ~forget,
        )
        return Move(point, memory, trials, expected, stuck)

    affordable = _MEMORY_BYTES // (2 * size * flat.dtype.itemsize)
    pairs = Pairs.empty(max(_FEWEST_PAIRS, min(_MOST_PAIRS, affordable, 4 * size)), flat.start)
    still, unknown = jnp.zeros_like(flat.start), jnp.full((), jnp.inf, flat.dtype)
    return Method(step, _Memory(pairs, still, still, unknown, jnp.int32(0), jnp.array(False)))


def rehearsal_rows(model: Model) -> int:
    """On how many rows a fit should rehearse; 0 if so few would be overfitted at once, or save nothing."""
    affordable = _REHEARSAL_BYTES // max(row_bytes((model.x, model.y)), 1)
    rows = min(model.rows // _REHEARSAL_SHARE, max(_REHEARSAL_ROWS, 4 * model.size), affordable)
    return rows if rows >= max(_FEWEST_ROWS, model.size // 4) and not has_stored(model.x) else 0


def rehearsed(model: Model, state: Descent) -> Descent:
    """A first state whose first step will try the end of a run on a subset, with the curvature seen there."""
    flat = Flat(model.subset(rows := rehearsal_rows(model)))
    method, steps = long_memory(flat), min(_REHEARSAL_PASSES * model.rows // rows, _MOST_REHEARSED)
    end = descent.descend(flat, method, descent.begin(flat, method, None), Limits(_REHEARSAL_TOL, steps))
    leap = end.memory._replace(
        direction=end.point.params - state.point.params,
        least=state.memory.least,
        idle=state.memory.idle,
        leaping=jnp.array(True),
    )
    return state._replace(memory=choose(end.point.finite & (end.progress.steps > 0), leap, state.memory))
