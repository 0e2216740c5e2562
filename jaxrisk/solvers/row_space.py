"""Steps for fewer rows than columns, under a penalty θᵀΛθ on every coefficient.

The minimizer is then θ = Λ⁻¹Zᵀα, with one *load* αᵢ = −wᵢ slopeᵢ / 2 for each row. So a step needs only the
rows' products K = ZΛ⁻¹Zᵀ, and the loads are the dual point of the proof.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.losses.base import PiecewiseLoss, is_sharp
from jaxrisk.parts.matrices import add_diagonal, damped_solver, diagonal, epsilon, inner
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.separable import Separable
from jaxrisk.parts.status import Status
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.products import square
from jaxrisk.problems import certificate
from jaxrisk.problems.linear import Point, Problem, per_row
from jaxrisk.problems.whitening import shows_independent_rows
from jaxrisk.solvers import driver
from jaxrisk.solvers.active_set import minimize_quadratic
from jaxrisk.solvers.driver import Limits, Progress

# A step's lengths. So few rows are always separable, and lengths above 1 then halve the number of steps.
_LENGTHS = np.r_[1, 2 ** np.arange(-12, 0, 1.0), 0.7, 1.15, 2 ** np.arange(0.5, 3.5, 0.5)]
# Each takes a quarter of the digits off the loads' sum.
_MULTIPLIER_STEPS = 4


class Rows(NamedTuple):
    """All rows, and K."""

    batch: Batch
    products: Array


class _State(NamedTuple):
    progress: Progress
    actions: Array
    loads: Array
    stray: Array
    """The part of the starting coefficients that is left."""


def _freedom(problem: Problem) -> Array:
    """Λ⁻¹, with 0 for the intercept."""
    return jnp.where(problem.penalty.l2 > 0, 1 / problem.penalty.l2, 0)


def _column_factors(problem: Problem) -> Array:
    return jnp.sqrt(_freedom(problem).reshape(-1, problem.design.width)[0])


def read_rows(problem: Problem) -> Rows:
    """The one costly product."""
    batch = problem.design.glimpse(problem.design.count)._replace(boost=1.0)
    products = square((batch.z * _column_factors(problem)[None]).T)
    if problem.design.intercept:
        # Centering makes K singular along equal loads. As loads sum to 0, a constant mends that at no cost.
        products += diagonal(products).mean() / len(products)
    return Rows(batch, products)


def are_independent(problem: Problem, rows: Rows) -> Array:
    """Whether K proves that no kept row is redundant."""
    roots = jnp.sqrt(rows.batch.weights)
    gram = roots[:, None] * rows.products * roots[None]
    return shows_independent_rows(problem.design, gram, _column_factors(problem))


def _solver(problem: Problem, rows: Rows, curvatures: Array) -> Callable:
    """A function that solves (2 + HK) Δα + H Δb = −residual, with loads that then sum to 0."""
    kept, least = rows.batch.weights > 0, jnp.finfo(curvatures.dtype).tiny ** 0.25
    roots = jnp.where(kept, jnp.maximum(jnp.sqrt(rows.batch.weights * curvatures), least), 0)
    solve = damped_solver(add_diagonal(roots[:, None] * rows.products * roots[None], 2))
    even = roots * solve(roots)

    def one_output(residual: Array, loads: Array) -> tuple[Array, Array]:
        change = -roots * solve(jnp.where(kept, residual / roots, 0))
        shift = (change.sum() + loads.sum()) / even.sum() if problem.design.intercept else 0 * even[0]
        return change - shift * even, shift

    return one_output if problem.null.params.ndim == 1 else jax.vmap(one_output, 1, (1, 0))


def _newton(problem: Problem, rows: Rows) -> Callable:
    """`changes(state, stray)`: Newton's Δα and Δb, if the actions also lose their `stray` part."""
    batch, loss = rows.batch, problem.loss
    bend = jnp.full_like(batch.weights, loss.curvature) if loss.quadratic else None
    fixed = None if bend is None else _solver(problem, rows, bend)

    def changes(state: _State, stray: Array) -> tuple[Array, Array]:
        losses, slopes = problem.losses_and_slopes(state.actions, batch.labels)
        curvatures = problem.curvatures(state.actions, batch.labels)[0] if bend is None else bend
        if problem.attains and bend is None:
            # On a straight piece, a row starts with the curvature of a parabola through its minimum.
            parabola = jnp.exp2(-state.progress.steps.astype(slopes.dtype)) * slopes * slopes / (2 * losses)
            curvatures = jnp.where((curvatures == 0) & (losses > 0), parabola, curvatures)
        slopes -= per_row(curvatures, slopes) * stray
        solve = fixed or _solver(problem, rows, curvatures)
        return solve(per_row(batch.weights, slopes) * slopes + 2 * state.loads, state.loads)

    return changes


def _exchange(problem: Problem, rows: Rows) -> Callable:
    """The same for a loss with a kink, whose loads minimize a quadratic in a box.

    The intercept is the multiplier that keeps their sum at 0.
    """
    batch, products = rows
    stiffness = (
        problem.design.intercept * epsilon(products) ** -0.25 * diagonal(products).mean() / len(products)
    )

    def changes(state: _State, stray: Array) -> tuple[Array, Array]:
        excess = state.actions - stray - jax.vmap(cast(PiecewiseLoss, problem.loss).kink)(batch.labels)
        most, least = (-batch.weights * slope / 2 for slope in problem.slope_bounds(excess, batch.labels))
        box = Separable(0 * most, 0 * most, least, most, jnp.array(True), frozenset({"lower", "upper"}))

        def refine(_: Array, reached: tuple) -> tuple:
            loads, shift = reached
            gradient = excess + matmul(products, loads - state.loads) + shift + stiffness * loads.sum()
            loads = minimize_quadratic(products + stiffness, 0 * shift, box, loads, gradient)
            return loads, shift + stiffness * loads.sum()

        loads, shift = lax.fori_loop(0, _MULTIPLIER_STEPS, refine, (box.project(state.loads), 0 * stiffness))
        return loads - state.loads, shift

    return changes


def _point(problem: Problem, batch: Batch, params: Array, actions: Array) -> Point:
    """Without a gradient, which would take a product."""
    losses, slopes = problem.losses_and_slopes(actions, batch.labels)
    risk = jnp.where(batch.weights > 0, batch.weights * losses, 0).sum()
    if is_sharp(problem.loss):
        # The rounding of a row at its kink may meet either side.
        slopes = jnp.abs(jnp.stack(problem.slope_bounds(actions, batch.labels))).max(axis=0)
    return problem.point(params, risk, jnp.abs(per_row(batch.weights, slopes) * slopes).sum(), 0 * params)


def _dual(problem: Problem, batch: Batch, actions: Array, loads: Array) -> tuple[Array, Array]:
    """The rows' Fenchel–Young terms at the slopes that `loads` stand for, and those slopes, weighted."""
    weights = per_row(batch.weights, loads)
    slopes = jnp.where(weights > 0, -2 * loads / weights, 0)
    slopes = jnp.clip(slopes, *problem.slope_bounds(actions, batch.labels))
    if problem.design.intercept:
        # Clipping may have upset their balance, which the heavier side restores by shrinking.
        up, down = (jnp.maximum(side * weights * slopes, 0).sum(axis=0, keepdims=True) for side in (1, -1))
        slopes *= jnp.fmin(jnp.where(slopes > 0, down / up, up / down), 1)
    terms = jax.vmap(problem.loss.fenchel_gap)(actions, batch.labels, slopes)
    return jnp.where(batch.weights > 0, batch.weights * jnp.maximum(terms, 0), 0).sum(), weights * slopes


def _proven(problem: Problem, batch: Batch, state: _State, loads: Array, limits: Limits) -> _State:
    """The state with its actions computed anew, and the gap from these `loads`."""
    params, freedom = state.progress.params, _freedom(problem)
    actions = problem.actions(batch, params)
    point, (divergence, slopes) = (
        _point(problem, batch, params, actions),
        _dual(problem, batch, actions, loads),
    )
    gradient = batch.pull(slopes) + point.gradient
    # The penalty pays for all of a coefficient's imbalance, rounding included. Only the intercept has none.
    imbalance = jnp.abs(gradient) + 4 * epsilon(params) * jnp.abs(slopes).sum()
    divergence += inner(imbalance, freedom * imbalance) / 4
    gap = certificate.dual_gap(problem, point, divergence, jnp.where(freedom > 0, 0, gradient))
    progress = state.progress.moved_to(problem, point).with_gap(gap + point.rounding)
    goal = jnp.maximum(driver.target(problem, point, limits), 3 * point.rounding)
    progress = progress._replace(passes=progress.passes + 1).ending(progress.gap <= goal, Status.OK)
    return state._replace(progress=progress, actions=actions)


def in_row_space(problem: Problem, rows: Rows, progress: Progress, limits: Limits) -> Progress:
    """Go on from `progress`. Where K has lost too many digits, the run ends `STALLED`."""
    batch, freedom, start, sharp = rows.batch, _freedom(problem), progress.params, is_sharp(problem.loss)
    actions, outside = problem.actions(batch, start), jnp.where(freedom > 0, start, 0)
    outside_actions, first = batch.times(outside), _point(problem, batch, start, actions)
    progress = progress.moved_to(problem, first).recorded()._replace(passes=progress.passes + 2)
    progress = progress.ending(~jnp.isfinite(outside_actions).all(), Status.INVALID)
    progress = progress.ending(~first.finite, driver.failure(first))
    progress = progress.ending(problem.has_free_columns, driver.UNSURE)
    progress = progress.ending(progress.steps >= limits.max_steps, Status.MAX_STEPS)
    changes = (_exchange if sharp else _newton)(problem, rows)
    lengths = _LENGTHS[: 1 if sharp or problem.loss.quadratic else None].astype(start.dtype)

    def step(state: _State) -> _State:
        old, actions = state.progress, state.actions
        change, shift = changes(state, state.stray * outside_actions)
        move = jnp.where(freedom > 0, freedom * batch.pull(change) - state.stray * outside, shift[..., None])
        moved = batch.times(move)

        def objective(length: Array) -> Array:
            values = jax.vmap(problem.loss.value)(actions + length * moved, batch.labels)
            return matmul(batch.weights, values) + length * (2 * across + length * along)

        pulled, here = problem.penalty.l2 * move, _point(problem, batch, old.params, actions)
        across, along = inner(pulled, old.params), inner(pulled, move)
        rises = jax.vmap(objective)(lengths) - here.risk - (lengths == 1) * here.rounding
        best = jnp.argmin(jnp.where(rises <= 0, rises, jnp.inf))
        length, taken = jnp.asarray(lengths)[best], rises[best] <= 0
        point = _point(problem, batch, old.params + length * move, actions + length * moved)
        progress = old._replace(steps=old.steps + taken, passes=old.passes + 1)
        loads, stray = state.loads + length * change, state.stray * (1 - length)
        new = _State(progress.moved_to(problem, point), actions + length * moved, loads, stray)
        new, goal = choose(taken, new, state._replace(progress=progress)), state.loads + change
        stagnant = ~(rises[best] < -2 * here.rounding)
        near = _dual(problem, batch, new.actions, goal)[0] <= driver.target(problem, point, limits)
        due = (near | stagnant) & (limits.tol > 0) | (progress.steps >= limits.max_steps)
        new = update_if(due, lambda new: _proven(problem, batch, new, goal, limits), new)
        return new._replace(
            progress=new.progress.ending(stagnant & (limits.tol > 0) | ~taken, Status.STALLED)
        )

    state = _State(progress, actions, jnp.zeros_like(actions), jnp.ones((), start.dtype))
    return driver.drive(step, state, limits).progress
