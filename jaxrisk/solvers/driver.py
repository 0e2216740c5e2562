"""The loop and the stopping rule that all solvers share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts import chunks
from jaxrisk.parts.control import choose
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.status import Status
from jaxrisk.problems.certificate import rounding_floor, trivial_gap
from jaxrisk.problems.linear import Point, Problem

State = TypeVar("State", bound=Any)

RUNNING = -1
"""The status of a solver that has not stopped."""
UNSURE = -2
"""The status of a solver that leaves the rest to a more careful one."""
MISLED = -4
"""The status of a solver whose subset does not stand for all rows."""


class Limits(NamedTuple):
    """When to stop. With `tol` 0, only `max_steps` stops a solver that can go on."""

    tol: Any
    max_steps: Any
    chunk: chunks.Chunk | None = None
    """Inside a `chunks.resumable` function, where to pause."""


class Best(NamedTuple):
    """The lowest point of a run whose objective may rise."""

    params: Any
    objective: Array
    risk: Array
    gap: Array
    steps: Array


class Progress(NamedTuple):
    """The best iterate so far, and what it took."""

    params: Any
    objective: Array
    risk: Array
    gap: Array
    status: Array
    steps: Array
    passes: Array
    history: Array | None
    exists: Any
    """Whether a minimizer has been shown to exist."""
    full_rank: Array
    """Whether the rank has been shown to be the largest that the shape allows."""

    def moved_to(self, problem: Problem, point: Point) -> "Progress":
        """The record at a `point` that is no worse, so that the lower bound behind the gap still holds."""
        gap = jnp.fmin(
            self.gap + jnp.maximum(point.objective - self.objective, 0),
            trivial_gap(problem, point) + point.rounding,
        )
        return self._replace(params=point.params, objective=point.objective, risk=point.risk, gap=gap)

    def with_gap(self, gap: Array) -> "Progress":
        """The record with the better of two gaps."""
        return self._replace(gap=jnp.fmin(self.gap, gap))

    def ending(self, flag: Any, status: Any) -> "Progress":
        """The record with this `status`, if `flag` holds and it has none yet."""
        return self._replace(
            status=jnp.where(flag & (self.status == RUNNING), status, self.status).astype(jnp.int32)
        )

    def as_best(self) -> Best:
        """What it takes to come back here."""
        return Best(self.params, self.objective, self.risk, self.gap, self.steps)

    def padded_history(self) -> Array | None:
        """The history, with the last objective in the place of every step that was not taken."""
        if self.history is None:
            return None
        return jnp.where(jnp.arange(len(self.history)) < self.steps, self.history, self.objective)

    def recorded(self) -> "Progress":
        """The record with its objective in the history."""
        return (
            self
            if self.history is None
            else self._replace(history=self.history.at[self.steps].set(self.objective))
        )


def begin(params: Array, history_length: int | None) -> Progress:
    """The record before anything is known."""
    unknown, no = jnp.full((), jnp.inf, params.dtype), jnp.array(False)
    history = None if history_length is None else jnp.full(history_length, unknown)
    steps, passes = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
    return Progress(params, unknown, unknown, unknown, jnp.int32(RUNNING), steps, passes, history, no, no)


def lower(best: Best | None, progress: Progress) -> Best | None:
    """The lowest point so far, for a run that keeps one."""
    return None if best is None else choose(progress.objective <= best.objective, progress.as_best(), best)


def settled(progress: Progress, best: Best | None, first: Array, tol: Any) -> Progress:
    """A run's result: its `best` point if it stalled, or was to converge and ended above its `first`."""
    if best is None:
        return progress
    rose = (progress.status == Status.MAX_STEPS) & (progress.objective > first) & (tol > 0)
    back = progress._replace(**best._asdict(), status=jnp.int32(Status.STALLED))
    return choose(rose | (progress.status == Status.STALLED), back, progress)


def target(problem: Problem, point: Point, limits: Limits) -> Array:
    """The gap that is small enough. Where the null objective is unknown, a lower bound on it stands in."""
    null, tol = problem.null, jnp.asarray(limits.tol, point.objective.dtype)
    stand_in = jnp.maximum(
        tol * jnp.abs(point.objective) / (1 + tol), jnp.minimum(tol, epsilon(tol)) * null.risk
    )
    return jnp.where(null.reference > 0, tol * null.reference, stand_in)


def failure(point: Point) -> Array:
    """The status of a solver that cannot start from this `point`."""
    return jnp.where(point.objective == jnp.inf, Status.INFINITE, Status.INVALID)


def is_close(problem: Problem, point: Point, gap: Array, limits: Limits, stagnant: Any) -> Array:
    """Whether `gap` meets the target or, for a solver that gains no more, the rounding floor."""
    return (gap <= target(problem, point, limits)) | stagnant & (gap <= rounding_floor(problem, point))


def checked(state: State, limits: Limits) -> State:
    """The state after a step, with its `progress` recorded and held to the `limits`."""
    progress = state.progress
    more = (limits.tol == 0) & (progress.status == Status.OK) & (progress.steps < limits.max_steps)
    progress = progress._replace(status=jnp.where(more, RUNNING, progress.status))
    spent = (progress.steps >= limits.max_steps) & (progress.objective < jnp.inf)
    return state._replace(progress=progress.ending(spent, Status.MAX_STEPS).recorded())


def drive(step: Callable[[State], State], state: State, limits: Limits) -> State:
    """Apply `step` until the state's `progress` has a status, or `limits.chunk` ends."""

    def watch(state: Any) -> tuple:
        return state.progress.steps, state.progress.objective

    return chunks.while_loop(
        limits.chunk, lambda s: s.progress.status == RUNNING, lambda s: checked(step(s), limits), state, watch
    )
