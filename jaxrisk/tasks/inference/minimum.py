"""A fit checked against its data and polished, which every question about it starts from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import any_lane, compiled
from jaxrisk.parts.losses.base import PiecewiseLoss
from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.meshes import on_host
from jaxrisk.parts.precision import einsum, is_bare
from jaxrisk.parts.predictors import Linear, check_columns, with_columns
from jaxrisk.parts.status import Status
from jaxrisk.passes.batch import Batch
from jaxrisk.problems.building import Data
from jaxrisk.problems.inverse import Inverse, plain_inverse, whitened_inverse
from jaxrisk.problems.linear import MOST_PARAMETERS, Problem
from jaxrisk.problems.optimality import held, linearization, smooth_point
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.fitting.plan import Plan
from jaxrisk.tasks.fitting.report import raise_for_data
from jaxrisk.tasks.fitting.request import Options, read_data
from jaxrisk.tasks.fitting.result import Fit

_FAULTS = (
    "The data hold a bad value.",
    "The fit's status is not OK, so it is no minimizer to reason from.",
    "The fit does not minimize this objective. Pass the loss, x, y, weights, offset, penalty and intercept "
    "that it was made with.",
    "The Hessian is singular at this fit, so some parameters are not determined. Add an L2 penalty.",
)
# A Hessian serves without whitening if its inverse is wrong by at most this many ε, by a cautious estimate.
# That admits 30 columns whose neighbours have the correlation 0.9.
_PLAIN_ERROR = 2048


class Minimum(NamedTuple):
    """A problem at its minimizer."""

    problem: Problem
    params: Array
    inverse: Inverse
    total: Array
    """The sum of the user's weights."""

    @property
    def half(self) -> Array:
        """W, with WᵀW the inverse Hessian of all parameters, shaped (parameters, outputs, width)."""
        half = self.inverse.half
        half = jnp.kron(jnp.eye(self.params.size // len(half), dtype=half.dtype), half)
        half = half.reshape(len(half), self.problem.outputs, -1)
        return half - half.mean(axis=1, keepdims=True) if self.problem.loss.shift_invariant else half

    def to_user(self) -> Array:
        """The map from whitened vectors to the user's parameters: for each output, the intercept first."""
        linear = jax.vmap(self.problem.predictor)(self.half.reshape(-1, *self.params.shape))
        parts = [linear.intercept[..., None]] * self.problem.design.intercept + [linear.coef]
        return jnp.concatenate(parts, axis=-1).reshape(len(linear.coef), -1)

    def rows(self, batch: Batch) -> tuple[Array, Array, Array]:
        """Each row's action, its slope, and W times the action's Jacobian: (rows, outputs, parameters)."""
        actions = self.problem.actions(batch, self.params)
        slopes = self.problem.losses_and_slopes(actions, batch.labels)[1].reshape(len(actions), -1)
        return actions, slopes, einsum("ij,qkj->ikq", batch.z, self.half)

    def scores(self, batch: Batch) -> Array:
        """W times each row's gradient."""
        _, slopes, spread = self.rows(batch)
        return (slopes[:, :, None] * spread).sum(axis=1)

    @property
    def work(self) -> int:
        return self.problem.outputs * self.params.size


class _Claim(NamedTuple):
    """What a fit says of itself."""

    predictor: Linear
    objective: Any
    gap: Any
    status: Any


def _locate(data: Data, fit: _Claim, whiten: bool | None) -> tuple[Minimum, Array]:
    """The fit after a Newton step that polishes it, and which of `_FAULTS` it has.

    To `whiten` the columns takes several more passes. None does so if the plain Hessian has lost digits.
    """
    problem_of, params, valid = linearization(data, fit.predictor, exact=whiten is not False)
    problem = problem_of(data)
    point, plain = smooth_point(problem, params), plain_inverse(*held((problem, params)))
    precise = plain.error <= _PLAIN_ERROR * epsilon(params)

    def polish(whitened: bool) -> tuple[Array, Inverse, Inverse]:
        # The step is about 0, so its derivative needs none of the Hessian.
        rough = whitened_inverse(problem, params) if whitened else plain
        step = rough.times(point.gradient)
        if problem.loss.quadratic and (whitened or whiten is False):
            return step, rough, rough
        return step, rough, (whitened_inverse if whitened else plain_inverse)(problem, params - step)

    if whiten is None:
        step, rough, inverse = lax.cond(any_lane(~precise), lambda: polish(True), lambda: polish(False))
    else:
        step, rough, inverse = polish(whiten)
    # The fit may have been made in a lower precision than these data have.
    slack = 4 * (fit.gap + point.rounding) + jnp.finfo(fit.predictor.coef.dtype).eps ** 0.5 * point.objective
    stationary = (inner(point.gradient, step) / 2 <= slack) & (
        jnp.abs(point.objective - fit.objective) <= slack
    )
    usable = inverse.usable & (whiten is not False or precise)
    faults = [~valid | ~point.finite, fit.status != Status.OK, ~stationary & rough.usable, ~usable]
    total = problem.design.count if data.weights is None else data.weights.astype(params.dtype).sum()
    return Minimum(problem, params - step, inverse, jnp.asarray(total, params.dtype)), jnp.stack(faults)


@compiled
def _answer(question: Callable, data: Data, fit: _Claim, settings: tuple, whiten: bool | None) -> tuple:
    minimum, faults = _locate(data, fit, whiten)
    result = question(minimum, *settings)
    return jax.tree.map(lambda a: a * jnp.where(faults.any(), jnp.nan, 1), result), faults


def _has_nan(result: Any) -> bool:
    return any(np.isnan(on_host(leaf)).any() for leaf in jax.tree.leaves(result))


def answer(
    loss: Any, sample: Sample, options: Options, fit: Any, question: Callable, settings: tuple, undefined: str
) -> Any:
    """`question(minimum, *settings)` for a checked fit. `undefined` explains a NaN that no check does."""
    if not isinstance(fit, Fit) or not isinstance(fit.predictor, Linear):
        raise TypeError(f"fit must be what jxr.fit_linear returns, but is {type(fit).__name__}.")
    check_columns(fit.predictor, sample.x)
    Linear.check(fit.predictor, sample.x.shape)
    sample, offset = padded("inference", sample, options.offset)
    data = read_data(loss, sample, offset, options.penalty, options.intercept, fit.predictor)
    plan = Plan(data)
    if plan.sharp or plan.kinked or not plan.proven:
        raise ValueError(
            "This needs a smooth fit: a declared loss without a kink, and no penalty but L2. For others, "
            "refit with jxr.fit_batch and jxr.bootstrap_weights, or use jxr.cross_validate."
        )
    if "model" in settings and isinstance(loss, PiecewiseLoss) and loss.information is None:
        raise ValueError(
            f'{type(loss).__name__} is no likelihood, so it has no "model" covariance. Use "sandwich".'
        )
    if plan.width * plan.outputs > MOST_PARAMETERS:
        raise ValueError(
            f"The limit is {MOST_PARAMETERS:,} parameters, but the fit has {plan.width * plan.outputs:,}."
        )
    if fit.predictor.coef.shape[:-1] != data.shape:
        raise ValueError(
            f"The fit's actions have shape {fit.predictor.coef.shape[:-1]}, but y calls for {data.shape}."
        )
    claim = _Claim(with_columns(fit.predictor, None), fit.objective, fit.gap, fit.status)
    if not is_bare():
        return _answer(question, data, claim, settings, None)[0]
    result, faults = _answer(question, data, claim, settings, False)
    if not _has_nan(result):
        return result
    if not on_host(faults)[:2].any():
        result, faults = _answer(question, data, claim, settings, True)
    if _has_nan(result):
        raise_for_data(data, sample)
        raise ValueError(_FAULTS[int(np.argmax(faults))] if np.any(faults) else undefined)
    return result
