"""The Gaussian of maximum likelihood, from one pass over the rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.columns import describe
from jaxrisk.parts.control import any_lane, compiled
from jaxrisk.parts.laws.base import unless_invalid
from jaxrisk.parts.laws.continuous import MultivariateNormal, Normal, is_definite
from jaxrisk.parts.losses.regression import Squared
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import is_bare, widened
from jaxrisk.parts.status import Status
from jaxrisk.passes import survey
from jaxrisk.passes.design import Design
from jaxrisk.passes.storage.placement import as_rows, in_memory, placed
from jaxrisk.passes.storage.streamed import own_errors
from jaxrisk.passes.weights import signs
from jaxrisk.problems.building import Data, raw_design
from jaxrisk.tasks.boundary.faults import raise_for_entry, raise_for_sample
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.report import warn
from jaxrisk.tasks.boundary.sample import (
    Sample,
    asks_for_float64,
    host_kept,
    narrowed,
    read_per_row,
    read_rows,
)
from jaxrisk.tasks.population.result import GaussianFit

# The rounding error of a computed correlation, in units of ε.
_ENTRY_ROUNDING = 16
# A center that is off by more than this many standard deviations costs digits, and calls for a second pass.
_OFF_CENTER = 2.0


def _about(design: Design) -> tuple[Array, Array, Array]:
    """The mean and covariance from moments about the design's center, and whether that lay too far off."""
    gram = design.gram()
    gram = gram / gram[-1, -1]
    shift = gram[-1, :-1]
    cov = gram[:-1, :-1] - shift[:, None] * shift[None]
    far = (shift * shift > _OFF_CENTER**2 * jnp.diagonal(cov)).any()
    cov = (cov + cov.T) / 2 * design.scale[:, None] * design.scale[None]
    return design.center + shift * design.scale, cov, far


@compiled
def _moments(x: Any, weights: Any, differentiable: bool) -> tuple[Array, Array, Array]:
    data, usable = Data(x, None, weights, None, Squared(), None, True, ()), None
    if differentiable and weights is not None:
        # A finite row of weight 0 is still read, for the derivative in its weight.
        rows = raw_design(data._replace(weights=None))[0]
        sums = rows.map(lambda batch: batch.times(jnp.ones(rows.width, rows.dtype)))
        usable = signs(weights)[0] | jnp.isfinite(sums)
    design, valid = raw_design(data, usable)
    rough = survey.roughly_standardized(jax.tree.map(lax.stop_gradient, design))
    design = design.replace(center=rough.center, scale=rough.scale)
    mean, cov, far = _about(design)
    mean, cov = lax.cond(
        any_lane(far), lambda: _about(design.replace(center=lax.stop_gradient(mean)))[:2], lambda: (mean, cov)
    )
    valid &= jnp.isfinite(cov).all()
    # A column's own rounding, relative to its spread, can pass for a direction of its own.
    stored = (epsilon(cov) * mean / jnp.sqrt(jnp.diagonal(cov))) ** 2
    regular = is_definite(
        cov, lax.stop_gradient(_ENTRY_ROUNDING * epsilon(cov) * math.sqrt(len(cov)) + stored)
    )
    status = jnp.where(valid, jnp.where(regular, Status.OK, Status.NOT_ATTAINED), Status.INVALID)
    return unless_invalid(valid, mean), unless_invalid(valid, cov), status.astype(jnp.int32)


def _report(sample: Sample, cov: np.ndarray, status: int) -> None:
    if status == Status.INVALID:
        raise_for_sample(None, None, sample)
        raise_for_entry(sample.x, "x", np.isinf, host_kept(sample.weights), "A Gaussian needs finite rows.")
        raise ValueError(f"The covariance of x overflows {cov.dtype}. Rescale its columns.")
    constant = np.flatnonzero(np.diagonal(cov) == 0).tolist()
    cause = f"x is constant in {describe(sample.x, constant)}" if constant else "The rows lie in a hyperplane"
    warn(
        f"{cause}, so the covariance is singular, the likelihood has no maximum, and there is no law. "
        "Drop redundant columns, or add rows. (status NOT_ATTAINED)"
    )


def _fit(sample: Sample, scalar: bool) -> GaussianFit:
    x, _, weights = narrowed(*padded("gaussian", sample), x_as_float=True)
    bare = is_bare()
    mean, cov, status = _moments(placed(x), weights, isinstance(weights, jax.core.Tracer))
    law: Any = None
    if bare and (code := on_host(status).item()) != Status.OK:
        _report(sample, np.asarray(cov), code)
    if scalar:
        mean, cov = mean.reshape(()), cov.reshape(())
    if not bare or code == Status.OK:
        spread = cov if bare else jnp.where(status == Status.OK, cov, jnp.nan)
        law = Normal(mean, jnp.sqrt(spread)) if scalar else MultivariateNormal(mean, spread)
    return GaussianFit(mean, cov, law, status)


@on_any_mesh
def gaussian_mle(x: Any, *, weights: Any = None) -> GaussianFit:
    """The mean Σ wᵢxᵢ / Σ wᵢ and the covariance Σ wᵢ(xᵢ − mean)(xᵢ − mean)ᵀ / Σ wᵢ, with their law.

    `x` is (n, d), or (n,) for a `Normal` whose `mean` and `cov` are single numbers. If the covariance is
    singular, the status is `NOT_ATTAINED` and there is no density: `law` is None, or gives NaN if traced.

    >>> fit = gaussian_mle([[1], [3], [5], [7]])
    >>> fit.mean.round(9).tolist(), fit.cov.round(9).tolist()
    ([4.0], [[5.0]])
    """
    x = as_rows(x, "x")
    rows = read_rows(in_memory(x, "x")[:, None] if x.ndim == 1 else x, matrix=True)
    if not rows.shape[1]:
        raise ValueError("x has no columns.")
    sample = Sample(rows, None, read_per_row(weights, "weights", len(rows)))
    with own_errors(rows):
        return widened(asks_for_float64(rows), _fit, sample, x.ndim == 1)
