"""A linear fit's optimality conditions as a function of the user's data, and the derivatives that follow."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.losses.softmax import Softmax
from jaxrisk.parts.losses.undeclared import Undeclared
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.penalties import other_terms
from jaxrisk.parts.predictors import Linear
from jaxrisk.passes.batch import Batch
from jaxrisk.problems import implicit
from jaxrisk.problems.building import Data, build, raw_design, standardized_penalty
from jaxrisk.problems.inverse import plain_inverse, whitened_inverse
from jaxrisk.problems.linear import MOST_PARAMETERS, Point, Problem, per_row


def held(tree: Any) -> Any:
    """`tree` without derivatives."""
    return jax.tree.map(
        lambda leaf: lax.stop_gradient(jnp.asarray(leaf)) if isinstance(leaf, jax.core.Tracer) else leaf, tree
    )


def _usable_rows(fixed: Problem, data: Data, params: Array) -> Array | None:
    """The kept rows, and those of weight 0 whose loss is finite."""
    if data.weights is None:
        return None
    kept = fixed.design.weights > 0

    def widen(kept: Array) -> Array:
        design = fixed.design.replace(labels=data.y, offset=data.offset, weights=jnp.ones((), params.dtype))

        def is_finite(batch: Batch) -> Array:
            actions = fixed.actions(batch, params)
            losses = jax.vmap(fixed.loss)(actions, batch.labels)
            return jnp.isfinite(losses + 0 * batch.times(jnp.ones(design.width, params.dtype)))

        return kept | design.map(is_finite, work=fixed.outputs)

    return update_if(~kept.all(), widen, kept)


def linearization(
    data: Data, predictor: Linear, *, exact: bool
) -> tuple[Callable[[Data], Problem], Array, Array]:
    """A differentiable map from data to problems in fixed coordinates, `predictor` in those, validity."""
    fixed, valid = build(held(data), exact=exact, keep=False)
    params = fixed.standardize(predictor.coef, predictor.intercept)
    usable = _usable_rows(fixed, held(data), held(params))

    def problem_of(data: Data) -> Problem:
        design = raw_design(data, usable)[0].replace(center=fixed.design.center, scale=fixed.design.scale)
        penalty = standardized_penalty(data, design)
        return Problem(data.loss, design.kept_if_small(), penalty, fixed.null, other_terms(data.penalty))

    return problem_of, params, valid


def smooth_point(problem: Problem, params: Array) -> Point:
    """`Problem.evaluate`, with derivatives that rows of weight 0 take part in."""

    def term(batch: Batch) -> tuple:
        losses, slopes = problem.losses_and_slopes(problem.actions(batch, params), batch.labels)
        slopes = per_row(batch.weights, slopes) * slopes
        return (batch.weights * losses).sum(), held(jnp.abs(slopes).sum()), batch.pull(slopes)

    return problem.point(params, *problem.design.sum(term, work=problem.outputs))


def _pinning(problem: Problem, params: Array) -> tuple[Array, Array, Array, Array]:
    """Which coordinates stay at a kink, which of them at each bound, and whether one is about to leave."""
    penalty, point = problem.penalty, problem.evaluate(params)
    pinned = penalty.at_kink(params)
    rising = point.gradient + jnp.where(params >= 0, penalty.l1, -penalty.l1)
    falling = point.gradient + jnp.where(params > 0, penalty.l1, -penalty.l1)
    on_lower, on_upper = (params <= penalty.lower) & (falling > 0), (params >= penalty.upper) & (rising < 0)
    grip = jnp.minimum(
        jnp.where(params >= penalty.upper, jnp.inf, rising),
        jnp.where(params <= penalty.lower, jnp.inf, -falling),
    )
    return pinned, on_lower, on_upper, (pinned & (grip <= 4 * problem.gradient_noise(point))).any()


def _solve(problem: Problem, params: Array, pinned: Array | None, product: Callable, vector: Array) -> Array:
    """Invert the Hessian's `product` on the coordinates that are not `pinned`, or give NaN."""
    # The Hessian that a problem builds is exact for these. Other outputs may interact in ways that it omits.
    known = params.ndim == 1 or problem.loss.quadratic or isinstance(problem.loss, Softmax)
    known &= not (problem.others or isinstance(problem.loss, Undeclared))
    shared = pinned is not None and params.size > problem.order
    if problem.order > MOST_PARAMETERS or not known or shared:
        return implicit.conjugate_gradients(product, vector)
    inverse = plain_inverse(problem, params, None if pinned is None else ~pinned.reshape(-1))
    if pinned is None:
        rough = ~(inverse.error <= epsilon(params) ** 0.55)
        inverse = update_if(rough, lambda _: whitened_inverse(problem, params), inverse)
    unique = inverse.usable & (inverse.rank == problem.design.width)
    # In reverse, a zero vector means that nothing uses this fit, and then it must not spoil the others.
    return jnp.where(unique, inverse.times(vector), jnp.where(vector.any(), jnp.nan, 0))


def fit_tangent(
    data_of: Callable[..., Data], inputs: tuple, moves: tuple, predictor: Linear, solved: Array
) -> tuple[Linear, Array, Array]:
    """How a fit's predictor, objective and risk change with its `inputs`; NaN unless it is `solved`."""
    data = data_of(*inputs)
    problem_of, params, _ = linearization(data, predictor, exact=False)
    problem = held(problem_of(held(data)))
    pinned = None
    if problem.penalty.kinked:
        pinned, on_lower, on_upper, slipping = _pinning(problem, held(params))
        solved &= ~slipping

    def placed(problem: Problem, free: Array) -> Array:
        if pinned is None:
            return free
        kink = jnp.where(
            on_lower, problem.penalty.lower, jnp.where(on_upper, problem.penalty.upper, held(params))
        )
        return jnp.where(pinned, kink, free)

    def gradient(free: Array, inputs: tuple) -> Array:
        problem = problem_of(data_of(*inputs))
        total = smooth_point(problem, placed(problem, free)).gradient + problem.penalty.l1 * jnp.sign(
            held(params)
        )
        if problem.loss.shift_invariant:
            # The fit keeps its classes summing to 0 wherever the penalty does not decide that.
            total += (problem.null.curvature * problem.shifting * free.mean(axis=0))[None]
        return total if pinned is None else jnp.where(pinned, free, total)

    def outputs(free: Array, inputs: tuple) -> tuple:
        problem = problem_of(data_of(*inputs))
        point = smooth_point(problem, placed(problem, free))
        return problem.predictor(point.params), point.objective, point.risk

    def changes(moves: tuple) -> tuple:
        solve = functools.partial(_solve, problem, held(params), pinned)
        change = implicit.root_tangent(gradient, params, inputs, moves, solve)
        return implicit.jvp(outputs, (params, inputs), (change, moves))

    return implicit.defined_if(solved, changes, moves)
