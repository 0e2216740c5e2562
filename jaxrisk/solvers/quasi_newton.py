"""Preconditioned L-BFGS, for problems that cannot afford a Hessian or do not declare one."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.losses.undeclared import Undeclared
from jaxrisk.parts.matrices import (
    add_diagonal,
    epsilon,
    equilibrated,
    inner,
    inverse_factor,
    with_least_damping,
)
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.status import Status
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.line_search import search, unexplored
from jaxrisk.solvers.pairs import Pairs, normalized

_MEMORY = 10
# Up to this many columns, the preconditioner undoes their correlation. Above, it undoes their scales.
_MOST_DECORRELATED = 2048
# Steps in a row, with no gain beyond rounding and no smaller gradient, that mark the end.
_PATIENCE = 10
_UNPROVEN_MARGIN = 0.01


class _State(NamedTuple):
    progress: Progress
    point: Point
    pairs: Pairs
    diagonal: Array
    """H₀, as one number."""
    gradient: Array
    """The shortest subgradient, in the preconditioner's coordinates."""
    direction: Array
    least: Array
    """The least size that the gradient has had."""
    idle: Array
    due: Array
    """The size of the gradient at which to try for a certificate next."""


def _preconditioner(problem: Problem) -> tuple[Callable, Callable, Callable]:
    """θ ↦ φ, φ ↦ θ and the map of gradients, for coordinates φ where the null model's Hessian is about I."""
    design = problem.design
    typical = problem.null.positive_curvature
    l2 = 2 * problem.penalty.l2.reshape(-1, design.width)[0]
    if problem.penalty.kinked or design.sparse or design.width > min(_MOST_DECORRELATED, design.count):
        squares = design.sum(lambda batch: batch.moments()[1])
        root = jnp.broadcast_to(
            jnp.sqrt(typical * jnp.where(squares > 0, squares, 1) + l2), problem.null.params.shape
        )
        return (lambda params: params * root), (lambda step: step / root), (lambda gradient: gradient / root)
    scaled, scale = equilibrated(add_diagonal(typical * design.gram(sampled=True), l2), typical * 1e-6)
    scaled = add_diagonal(scaled, epsilon(scaled) ** 0.5)
    half = with_least_damping(inverse_factor, scaled)
    into, half = matmul(scaled, half.T) / scale[:, None], half * scale[None]
    return (
        (lambda params: matmul(params, into)),
        (lambda step: matmul(step, half)),
        (lambda g: matmul(g, half.T)),
    )


def quasi_newton(problem: Problem, progress: Progress, limits: Limits) -> Progress:
    """Go on from `progress`. Under `L1` or `Box`, each step stays on one face of the penalty."""
    penalty, (into, out_of, across) = problem.penalty, _preconditioner(problem)
    proven = not (problem.others or isinstance(problem.loss, Undeclared))

    def step(state: _State) -> _State:
        start, old, first = state.point, state.progress, state.least == jnp.inf

        def along(length: Array) -> Array:
            return penalty.within_face(start.params, start.gradient, start.params + length * state.direction)

        point, length, trials = search(problem, start, along)
        progress = old._replace(steps=old.steps + ~first, passes=old.passes + trials).moved_to(problem, point)
        progress = progress.ending(~point.finite, driver.failure(point))
        subgradient = penalty.least_subgradient(point.params, point.gradient)
        gradient = across(subgradient)
        moved, change, usable = normalized(into(point.params - start.params), gradient - state.gradient)
        pairs = state.pairs.added(moved, change, usable)
        diagonal = jnp.where(usable, 1 / inner(change, change), state.diagonal)
        move = pairs.times(gradient, diagonal)
        direction = -out_of(jnp.where((length == 0) | ~(inner(move, gradient) > 0), gradient, move))
        direction = penalty.leaving_kinks(point.params, subgradient, direction)
        if problem.loss.shift_invariant and not penalty.kinked:
            direction -= direction.mean(axis=0, keepdims=True)

        size = inner(gradient, gradient) / 2
        gained = (size < state.least) | (old.objective - point.objective > point.rounding)
        idle = jnp.where(gained, 0, state.idle + jnp.where(length == 0, _PATIENCE // 2, 1))
        stagnant = (idle >= _PATIENCE) | (size == 0)
        target = driver.target(problem, point, limits)
        due = jnp.minimum(state.due, target)
        if proven:
            wanted = ((size <= due) | stagnant) & (limits.tol > 0) | (progress.steps >= limits.max_steps)
            gap = update_if(
                wanted, lambda _: certificate.shrunk_gap(problem, point), jnp.full_like(size, jnp.inf)
            )
            progress = progress.with_gap(gap)
            done = driver.is_close(problem, point, progress.gap, limits, stagnant)
            due = jnp.where(wanted, size * jnp.clip(target / gap, 1e-3, 0.5), due)
        else:
            # Without a proof, both the gradient and the gain that L-BFGS expects must be small.
            expected = jnp.maximum(size, -inner(subgradient, direction))
            done = expected <= jnp.where(
                stagnant, jnp.maximum(target, point.rounding), target * _UNPROVEN_MARGIN
            )
        progress = progress.ending(done, Status.OK).ending(stagnant & (limits.tol > 0), Status.STALLED)
        least = jnp.fmin(jnp.fmin(size, state.least), jnp.finfo(size.dtype).max)
        return _State(progress, point, pairs, diagonal, gradient, direction, least, idle, due)

    point, still = unexplored(progress.params), 0 * progress.params
    pairs, one, unknown = Pairs.empty(_MEMORY, still), jnp.ones((), still.dtype), point.objective
    state = _State(progress, point, pairs, one, still, still, unknown, jnp.zeros((), int), unknown)
    return driver.drive(step, state, limits).progress
