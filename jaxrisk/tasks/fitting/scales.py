"""The multiples of a penalty that a path visits."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import compiled, compiled_light, update_if
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.penalties import Scaled, terms_of
from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.settings import is_nonnegative, setting
from jaxrisk.problems.building import Data, build
from jaxrisk.problems.linear import Problem
from jaxrisk.problems.optimality import held
from jaxrisk.tasks.fitting import solving
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.solving import Job

# By default, L1 falls to this part of the strength that zeroes every coefficient. L2 goes from far above
# the stiffest column's curvature to far below the softest one's.
_WEAKEST_L1 = 1e-3
_L2_RANGE = (1e2, 1e-5)


def scaled_penalty(data: Data, scale: Any) -> Data:
    """The data with `scale` times their penalty."""
    return data._replace(penalty=Scaled(data.penalty, scale))


@compiled
def _scale_range(data: Data, fit: Fit | None) -> tuple[Array, Array]:
    """The strongest and the weakest useful scale, from the `fit` under an overwhelming penalty.

    Without one, the null model stands in, and the second result says whether it may not.
    """
    problem: Problem = build(data, exact=None, keep=False)[0]
    l1, l2 = problem.penalty.l1, problem.penalty.l2
    params = (
        problem.null.params
        if fit is None
        else problem.standardize(fit.predictor.coef, fit.predictor.intercept)
    )
    point = problem.evaluate(params)
    slopes = jnp.abs(point.gradient - 2 * l2 * params)
    zeroing = jnp.where(l1 > 0, slopes / l1, 0).max(initial=0) * (1 + epsilon(l1) ** 0.5)
    ratios = jnp.where(l2 > 0, problem.stiffness(point) / l2, jnp.nan)
    by_l2 = jnp.nanmax(ratios) * _L2_RANGE[0], jnp.nanmin(ratios) * _L2_RANGE[1]
    ends = jnp.where(zeroing > 0, jnp.stack([zeroing, zeroing * _WEAKEST_L1]), jnp.stack(by_l2))
    ends = jnp.where(jnp.isfinite(ends) & (ends > 0), ends, jnp.array([1, _WEAKEST_L1], ends.dtype))
    unshrunk = (l1 + l2 == 0).sum() > problem.outputs * problem.design.intercept
    return ends, unshrunk | (problem.null.reference == 0)


def read_scales(scales: Any, job: Job, default: int) -> Any:
    """The scales as a vector. A count of them is spaced evenly in the logarithm, strongest first."""
    kinds = {kind for kind, _ in terms_of(job.data.penalty)}
    if not kinds - {"lower", "upper"}:
        raise ValueError("A path needs a penalty with a strength to scale, such as jxr.penalties.L1(1.0).")
    if scales is not None and not isinstance(scales, int | np.integer):
        scales = setting(scales, "scales", is_nonnegative, "a vector of finite numbers >= 0", ranks=(1,))
        if not len(scales):
            raise ValueError("scales is empty.")
        return scales
    count = default if scales is None else operator.index(scales)
    if count < 1 or not kinds & {"l1", "l2"}:
        raise ValueError(
            "scales must be a vector, or a count of at least 1 if the penalty has an L1 or L2 term."
        )
    job = held(job)
    dtype = np.finfo(float_dtype(job.data.x))
    strongest = job._replace(data=scaled_penalty(job.data, np.asarray(dtype.max**0.5)))
    ends, doubtful = _scale_range(job.data, None)
    ends = update_if(
        doubtful, lambda _: _scale_range(job.data, solving.solve_roughly(strongest, dtype.eps))[0], ends
    )
    return _spaced(ends, count)


@compiled_light
def _spaced(ends: Array, count: int) -> Array:
    return jnp.geomspace(ends[0], ends[1], count)
