"""A fit in the user's coordinates, which is also how one stage hands over to the next."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.losses.base import is_sharp
from jaxrisk.parts.losses.binary import Logistic
from jaxrisk.parts.losses.softmax import Softmax
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.readable import Readable
from jaxrisk.parts.status import Status
from jaxrisk.passes.survey import pilot
from jaxrisk.problems.certificate import is_negligible
from jaxrisk.problems.linear import Problem
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Progress

UNPROVEN = -3
"""The status, between stages, of a fit whose gap is small but whose minimizer may not exist."""
UNKNOWN_RANK = -1
# The actions' rounding is a larger part of a smaller objective, up to √ε of it in float64.
_LEAST_SLACK = 1e-7


class Fit(Readable):
    """The result of a fit."""

    predictor: Any
    objective: Any
    """Risk + penalty."""
    risk: Any
    gap: Any
    """A proven upper bound on objective − infimum; +∞ where there is no proof."""
    status: Any
    """A `Status`, as an integer array."""
    steps: Any
    passes: Any
    """How many times the solver read the rows, rounded up."""
    history: Any
    """If asked for, the objective at the start and after each step."""
    rank: Any
    """The numerical rank of x, with its column of ones if there is an intercept; None for very wide fits."""
    direction: Any = eqx.field(repr=False)
    """A `Linear` along which the objective falls for ever; all zeros if none was found."""

    def replace(self, **fields: Any) -> "Fit":
        """A fit that differs in these `fields`."""
        return dataclasses.replace(self, **fields)


def is_separated(fit: Fit) -> Array:
    """Whether a direction has been found."""
    return jnp.asarray(fit.direction.coef).any() | jnp.asarray(fit.direction.intercept).any()


def as_direction(problem: Problem, params: Array) -> Linear:
    """A direction in the user's coordinates, without the rounding that centering leaves in its intercept."""
    direction = problem.predictor(params)
    noise = 256 * epsilon(params) * matmul(jnp.abs(direction.coef), jnp.abs(problem.design.center))
    return Linear(direction.coef, jnp.where(jnp.abs(direction.intercept) <= noise, 0, direction.intercept))


def intercept_error(predictor: Linear, center: Array) -> Array:
    """How far the intercept may be off, once the columns' `center` has gone back into it."""
    shifts = matmul(jnp.abs(predictor.coef), jnp.abs(center)) + jnp.abs(predictor.intercept) / 2
    return 2 * epsilon(shifts) * jnp.linalg.norm(shifts.reshape(-1))


def moved_gap(gap: Array, error: Array, curvature: Any) -> Array:
    """A smooth fit's `gap`, after a move of `error` along a direction with at most this `curvature`."""
    return jnp.where(error > 0, (jnp.sqrt(gap) + error * jnp.sqrt(curvature / 2)) ** 2, gap)


def _with_intercept_rounding(problem: Problem, predictor: Linear, risk: Array, gap: Array) -> Array:
    """The gap, allowing for the digits that the intercept loses when the columns' centers go back in."""
    error = intercept_error(predictor, problem.design.center)
    if is_sharp(problem.loss):
        rows = pilot(problem.design)
        return gap + error * jnp.abs(jnp.stack(problem.slope_bounds(rows.weights, rows.labels))).max()
    curvature = problem.loss.curvature or problem.null.curvature
    if isinstance(problem.loss, Logistic | Softmax):
        # Their curvature is at most twice their value, which grows no faster than exponentially.
        curvature = jnp.fmin(curvature, 2 * risk * jnp.exp(2 * error))
    return moved_gap(gap, error, curvature)


def to_fit(problem: Problem, progress: Progress, rank: Any, direction: Linear | None = None) -> Fit:
    """What a solver reached, for the user or for the next stage."""
    predictor = problem.predictor(progress.params)
    history, status = progress.padded_history(), progress.status
    gap, height = jnp.maximum(progress.gap, 0), progress.objective - problem.loss.range[0]
    # A proof has rounding of its own. Where the objective is next to its least value, that alone is trusted.
    gap += max(epsilon(gap) ** (2 / 3), _LEAST_SLACK) * gap
    gap += jnp.where(is_negligible(problem, height) & (gap < height), height, 0)
    gap = _with_intercept_rounding(problem, predictor, progress.risk, gap)
    values = predictor, progress.objective, progress.risk, gap, history
    direction = jax.tree.map(jnp.zeros_like, predictor) if direction is None else direction
    predictor, objective, risk, gap, history = jax.tree.map(
        lambda a: jnp.where(status == Status.INVALID, jnp.nan, a), values
    )
    rank = None if rank is None else jnp.asarray(rank, jnp.int32)
    passes = jnp.ceil(progress.passes).astype(jnp.int32)
    fit = Fit(predictor, objective, risk, gap, status, progress.steps, passes, history, rank, direction)
    return fit.replace(status=settled_status(status, is_separated(fit), progress.exists))


def settled_status(status: Array, separated: Any, exists: Any) -> Array:
    """A solver's `OK` stands only if a minimizer is known to exist."""
    reached = jnp.where(separated, Status.NOT_ATTAINED, jnp.where(exists, Status.OK, UNPROVEN))
    return jnp.where((status == Status.OK) | (status == UNPROVEN), reached, status).astype(jnp.int32)


def to_progress(problem: Problem, fit: Fit) -> Progress:
    """The record from which a solver goes on, for a problem without a basis."""
    params = problem.penalty.project(problem.standardize(fit.predictor.coef, fit.predictor.intercept))
    return driver.begin(params, None)._replace(
        objective=fit.objective,
        risk=fit.risk,
        gap=fit.gap,
        steps=fit.steps,
        passes=fit.passes.astype(jnp.float32),
        history=fit.history,
    )
