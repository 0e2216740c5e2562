"""Proven gaps. Every dual point gives one, as a sum of Fenchel–Young terms that are never negative.

A dual point is one slope uᵢ for each row, within the loss's range of slopes. The penalty must balance its
pull, v = −Σ wᵢuᵢzᵢ; where it cannot, the point is shrunk toward 0, which costs a part of the risk.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.matrices import damped_solver, epsilon, inner
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.separable import Separable
from jaxrisk.parts.special import times
from jaxrisk.passes.batch import Batch
from jaxrisk.problems.linear import Point, Problem, per_row
from jaxrisk.problems.moments import Moments

TRUSTED = 0.1
"""The largest relative error of a Newton step from which a gap is drawn."""

# A slope within this fraction of a typical one from its bound belongs to a row that may be running away.
_EXTREME = 0.01


class Correction(NamedTuple):
    """The dual point that is the slopes at θ, moved as a Newton step predicts."""

    divergence: Array
    """The rows' Fenchel–Young terms."""
    pull: Array
    """What the move adds to the gradient."""
    inside: Any
    """Whether every slope used at most half its room. Then, if the step was exact, a minimizer exists."""
    settled: Any
    """The same, leaving out the extreme slopes."""


def extreme_room(point: Point) -> Array:
    """How near its bound a slope must be to count as extreme."""
    return _EXTREME * jnp.maximum(point.steepness, 0.1)


def correction(problem: Problem, point: Point, anchor: Array, step: Array, sampled: Any) -> Correction:
    """Move the slopes by the curvature at `anchor` times the `step`, on the subset alone if `sampled`."""
    if isinstance(problem, Moments):
        pull = matmul(step, problem.matrix)
        return Correction(inner(pull, step) / 2, pull, True, True)
    design = problem.design
    params, anchor, step = map(design.expand, (point.params, anchor, step))

    def term(batch: Batch) -> tuple:
        actions = problem.actions(batch, params)
        slopes = problem.losses_and_slopes(actions, batch.labels)[1]
        lower, upper = problem.slope_bounds(actions, batch.labels)
        counted = per_row(batch.weights > 0, slopes)
        boost = per_row(jnp.broadcast_to(batch.boost, len(slopes)), slopes)
        curvatures = problem.curvatures(problem.actions(batch, anchor), batch.labels)
        change = jnp.where(counted, boost * problem.curved(*curvatures, batch.times(step)), 0)
        room = jnp.maximum(jnp.where(change > 0, upper - slopes, slopes - lower), 0)
        used = jnp.where(change == 0, 0, jnp.abs(change) / (room + 2 * epsilon(slopes) * jnp.abs(slopes)))
        # Shrinking a row's whole move keeps a softmax's probabilities summing to 1.
        change /= per_row(jnp.maximum(used.reshape(len(used), -1).max(axis=1), 1), slopes)
        gaps = jax.vmap(problem.loss.fenchel_gap)(
            actions, batch.labels, jnp.clip(slopes + change, lower, upper)
        )
        crowded = jnp.where(used <= 0.5, 0, 1).astype(slopes.dtype)
        return (
            jnp.where(batch.weights > 0, batch.weights * jnp.maximum(gaps, 0), 0).sum(),
            batch.pull(per_row(batch.weights, change) * change),
            crowded.sum(),
            jnp.where(room > extreme_room(point), crowded, 0).sum(),
        )

    divergence, pull, crowded, unsettled = design.sum(term, sampled, work=problem.outputs)
    return Correction(divergence, design.reduce(pull), crowded == 0, unsettled == 0)


def _bounded_divergence(problem: Problem, params: Array, anchor: Array, step: Array, growth: float) -> Array:
    """`Correction.divergence` from curvatures alone; +∞ unless every slope stays well inside its range.

    The curvature h changes by at most `growth` times the slope does. So moving a slope by Δ, with
    r = growth |Δ| / h ≤ 1/2, gives a Fenchel–Young term of at most (1 + r/2) Δ² / 2h.
    """

    def term(batch: Batch) -> Array:
        def curvatures(params: Array) -> Array:
            return problem.curvatures(problem.actions(batch, params), batch.labels)[0]

        now, move = curvatures(params), jnp.abs(batch.boost * batch.times(step))
        change = move * (now if anchor is params else curvatures(anchor))
        # How far the action would have to go, at its present curvature.
        move = move if anchor is params else change / now
        terms = jnp.where(growth * move <= 0.5, change * move * (0.5 + growth / 4 * move), jnp.inf)
        return jnp.where((batch.weights > 0) & (change != 0), batch.weights * terms, 0).sum()

    return problem.design.sum(term)


def newton_gap(problem: Problem, point: Point, anchor: Array, step: Array, error: Array) -> Array:
    """The gap from a Newton `step` with the curvature at `anchor` and this relative `error`.

    It is finite only if it shows that a minimizer exists. The penalty must be smooth: an exact step then
    leaves it a pull that it can balance.
    """
    loss, thin = problem.loss, problem.design.boost is not None
    if loss.quadratic and not thin:
        gap = jnp.abs(inner(point.gradient, step)) / 2
    elif loss.curvature_growth is not None and step.ndim == 1:
        divergence = _bounded_divergence(problem, point.params, anchor, step, loss.curvature_growth)
        gap = divergence + problem.penalty.smooth(step)
    else:
        dual = correction(problem, point, anchor, step, False)
        gap = jnp.where(dual.inside, dual.divergence, jnp.inf) + problem.penalty.smooth(step)
    if thin:
        error += 8 * epsilon(problem.design.x) * problem.reach(point.params)
    return jnp.where(error <= TRUSTED, inexactly(gap, error) + rounding_along(problem, point, step), jnp.inf)


def inexactly(gap: Array, error: Any) -> Array:
    """The `gap` of an exact Newton step, from a step with this relative `error`."""
    return gap * (1 + 2 * error) ** 2


def rounding_along(problem: Problem, point: Point, step: Array) -> Array:
    """The rows' rounding is felt all the way along a `step`."""
    return _with_outliers(problem, point, 4 * epsilon(step) * point.steepness * problem.reach(step), 0.0)


def _most_doubt(problem: Problem, point: Point) -> Array:
    """The largest allowance for rounding to believe. Outliers can raise it to the whole objective."""
    most = epsilon(point.risk) ** (1 / 3) * jnp.maximum(problem.null.risk, jnp.abs(point.objective))
    return jnp.where(problem.null.faintness.any(), most, jnp.inf)


def _with_outliers(problem: Problem, point: Point, allowance: Array, forgiven: Any) -> Array:
    """`allowance`, plus what a slope that passes for rounding can gain along a column with outliers."""
    null = problem.null
    if null.faintness is None:
        return allowance
    faintness = null.faintness.max(initial=0)
    stiffness = problem.stiffness(point)
    squares = jnp.sum(forgiven * forgiven) + (2 * epsilon(point.risk) * point.steepness) ** 2
    # The curvature that is left may be far below that of the null model.
    allowance += jnp.where((faintness > 0) & (squares > 0), 32 * faintness * (squares / stiffness), 0)
    return jnp.where(allowance > _most_doubt(problem, point), jnp.inf, allowance)


def trivial_gap(problem: Problem, point: Point) -> Array:
    """The objective's height above the least value of the loss."""
    return point.objective - (-jnp.inf if problem.others else problem.loss.range[0])


def is_negligible(problem: Problem, height: Array) -> Array:
    """Whether this `height` above the least loss is so far below the null model's that rounding shapes it."""
    return height <= epsilon(height) ** 0.8 * problem.null.risk


def _penalty_gap(penalty: Separable, params: Array, pull: Array) -> Array:
    """penalty(θ) + penalty*(v) − v·θ, for a pull v that the penalty can balance."""
    excess = pull - jnp.clip(pull, -penalty.l1, penalty.l1)
    best = penalty.project(jnp.where(excess == 0, 0, excess / (2 * penalty.l2)))
    kinks = penalty.l1 * (jnp.abs(params) - jnp.abs(best))
    return jnp.maximum(kinks + (params - best) * (penalty.l2 * (params + best) - pull), 0).sum()


def _forgiveness(problem: Problem, point: Point, noise: Array) -> tuple[Array, Array]:
    """The imbalance to forgive in each coordinate, and the price of a unit of it.

    The price is how far away a minimizer may be: the distance over which the loss changes by its own size,
    plus the distance travelled. Where an L2 penalty balances rounding at less cost, nothing is forgiven.
    """
    travel = point.params - problem.null.params
    price = jnp.where(point.steepness > 0, jnp.abs(point.risk) / point.steepness, 0)
    price += jnp.sqrt(inner(travel, travel) / problem.outputs)
    return jnp.where(noise < 4 * problem.penalty.l2 * price, 0, noise), price


def dual_gap(
    problem: Problem, point: Point, divergence: Any, gradient: Array, *, corrected: bool = False
) -> Array:
    """The gap from a dual point with these Fenchel–Young terms, whose slopes give this `gradient`.

    As in `Point`, the gradient includes the smooth penalty's. An imbalance no larger than rounding is
    forgiven: the point is then exact for data that differ in their last digits.
    """
    penalty, params = problem.penalty, point.params
    noise, price = _forgiveness(problem, point, problem.gradient_noise(point, corrected))
    forgiven = jnp.clip(penalty.least_subgradient(params, gradient), -noise, noise)
    pull = 2 * penalty.l2 * params - (gradient - forgiven)
    limited = (penalty.l2 == 0) & jnp.isinf(jnp.where(pull > 0, penalty.upper, penalty.lower))
    excessive = limited & (jnp.abs(pull) > penalty.l1 * (1 + 4 * epsilon(params)))
    kept = jnp.where(excessive, penalty.l1 / jnp.abs(pull), 1).min(initial=1)
    pull = jnp.where(limited, jnp.clip(kept * pull, -penalty.l1, penalty.l1), kept * pull)
    height = point.risk - problem.loss.range[0]
    gap = times(1 - kept, height) + kept * divergence
    if problem.loss.quadratic:
        # The rows' terms are then a squared distance from the slopes, whose square is at most `height`.
        gap = ((1 - kept) * jnp.sqrt(height) + kept * jnp.sqrt(divergence)) ** 2
    gap += _penalty_gap(penalty, params, pull)
    gap += _with_outliers(problem, point, jnp.abs(forgiven).sum() * price, forgiven)
    return jnp.fmin(gap, trivial_gap(problem, point))


def rounding_floor(problem: Problem, point: Point, *, corrected: bool = False) -> Array:
    """The gap below which no dual point can be told from another."""
    noise = problem.gradient_noise(point, corrected)
    forgiven, price = _forgiveness(problem, point, noise)
    balanced = jnp.where((forgiven == 0) & (noise > 0), noise * noise / (4 * problem.penalty.l2), 0)
    floor = 3 * point.rounding + 2 * (forgiven * price + balanced).sum()
    return floor if problem.null.faintness is None else jnp.minimum(floor, _most_doubt(problem, point))


def shrunk_gap(problem: Problem, point: Point) -> Array:
    """A Newton step in the intercepts alone balances them; the penalty balances the rest."""
    if not problem.design.intercept:
        return dual_gap(problem, point, 0.0, point.gradient) + point.rounding
    hessian = problem.hessian(point.params, True, intercepts=True)
    floor = jnp.diagonal(hessian).mean()
    solve = damped_solver(hessian + floor / len(hessian) if problem.loss.shift_invariant else hessian, floor)
    slopes = point.gradient[..., -1]
    move = -jax.vmap(solve)(slopes.reshape(-1, len(hessian))).reshape(slopes.shape)
    dual = correction(problem, point, point.params, jnp.zeros_like(point.params).at[..., -1].set(move), True)
    return dual_gap(problem, point, dual.divergence, point.gradient + dual.pull) + point.rounding
