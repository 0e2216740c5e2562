"""Choosing from an ensemble, and judging a user's own rule."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.ensembles import Chosen, member
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import float_dtype, has_float64, is_bare, widened
from jaxrisk.parts.readable import Readable
from jaxrisk.parts.settings import is_nonnegative, setting
from jaxrisk.parts.status import Status
from jaxrisk.passes.rows import with_derivative_of
from jaxrisk.tasks.boundary.report import warn
from jaxrisk.tasks.ensemble_risks import empirical_risks
from jaxrisk.tasks.risk import empirical_risk


class Selection(Readable):
    """The member that `select` chose, its risk, all the risks, and a `Status`."""

    index: Any
    predictor: Any
    risk: Any
    risks: Any
    status: Any


class RuleCheck(Readable):
    """What a user's rule returned, its empirical risk, and whether that makes it an η-minimizer."""

    predictor: Any
    risk: Any
    is_minimizer: Any


def read_eta(eta: Any) -> Any:
    """`eta`, checked as far as it is known."""
    return setting(eta, "eta", is_nonnegative, "a finite number >= 0")


@jax.jit
def _within(risk: Array, minimum: Array, eta: Array) -> Array:
    dtype = float_dtype(risk, minimum)
    risk, minimum, slack = risk.astype(dtype), minimum.astype(dtype), eta.astype(dtype)
    bounded = jnp.isfinite(minimum)
    close = bounded & jnp.isfinite(risk) & (risk <= jnp.where(bounded, minimum, 0) + slack)
    return is_nonnegative(eta) & (close | (minimum == jnp.inf) & (risk > -jnp.inf))


@jax.jit
def _rule(risks: Array, eta: Array) -> tuple[Array, Array, Array]:
    """The index, its risk without a derivative, and the status."""
    risks = lax.stop_gradient(risks).astype(float_dtype(risks))
    present = risks > -jnp.inf
    minimum = jnp.where(present, risks, jnp.inf).min()
    status = jnp.where(minimum == jnp.inf, Status.INFINITE, Status.OK)
    status = jnp.where(present.any() & is_nonnegative(eta), status, Status.INVALID)
    index = jnp.argmax(_within(risks, minimum, eta)).astype(jnp.int32)
    return index, risks[index], status.astype(jnp.int32)


def _is_wide(risks: Any) -> bool:
    return has_float64(risks) or not jnp.issubdtype(risks.dtype, jnp.floating)


def _choose(risks: Any, eta: Any) -> tuple[Any, Any, Any]:
    index, risk, status = widened(_is_wide(risks), lambda: _rule(risks, eta))
    if is_bare() and not np.isfinite(known := on_host(risks)).all():
        _report(known, int(status), int(index))
    return index, risk, status


def _report(risks: np.ndarray, status: int, index: int) -> None:
    if (risks == -np.inf).any():
        raise ValueError(
            f"risks holds -inf at index {np.argmax(risks == -np.inf)}, but a risk is above -inf."
        )
    missing = np.flatnonzero(np.isnan(risks))
    notes = []
    if status == Status.INVALID:
        notes.append("Every member has risk NaN, so index 0 is no real choice (status INVALID).")
    elif missing.size:
        notes.append(f"Passed over {missing.size} member(s) with risk NaN, the first at index {missing[0]}.")
    if missing.size:
        notes.append("Check whether their training diverged.")
    if status == Status.INFINITE:
        notes.append(
            f"Every candidate has risk +inf, so the first, index {index}, was taken (status INFINITE). "
            "jxr.row_losses shows which rows are infinite."
        )
    if notes:
        warn(" ".join(notes))


@on_any_mesh
def select_index(risks: Any, *, eta: Any = 0.0) -> Any:
    """The least index whose risk is finite and at most the minimum + `eta`; the first, if all are +∞.

    A NaN is passed over as if absent. If all are NaN, the index is 0.

    >>> int(select_index([0.75, np.inf, 0.375, 0.25], eta=0.125))
    2
    """
    risks = as_array(risks, "risks")
    if risks.ndim != 1 or not risks.size:
        raise ValueError(f"risks must be a vector that is not empty, but has shape {risks.shape}.")
    return _choose(risks, read_eta(eta))[0]


def is_minimizer(risk: Any, minimum: Any, *, eta: Any = 0.0) -> Any:
    """Whether `risk` is finite and at most `minimum` + `eta`, or `minimum` is +∞. Never, for NaN.

    >>> is_minimizer([0.5, 0.75, np.inf], 0.25, eta=0.25).tolist()
    [True, False, False]
    """
    risk, minimum, eta = as_array(risk, "risk"), as_array(minimum, "minimum"), read_eta(eta)
    if minimum.shape not in ((), risk.shape):
        raise ValueError(f"minimum has shape {minimum.shape}, but risk has shape {risk.shape}.")
    if is_bare() and not (np.asarray(minimum) > -np.inf).all():
        raise ValueError(f"minimum must be a number or +inf, but is {minimum}.")
    # The risk decides the precision, so that a float32 risk equals the Python float that it rounds from.
    return widened(_is_wide(risk), lambda: _within(risk, minimum.astype(float_dtype(risk)), eta))


def on_member(function: Callable, predictor: Any) -> Any:
    """`function(predictor)`. If a traced index chose it from a mixed list, only that member is run."""
    if not isinstance(predictor, Chosen):
        return function(predictor)
    return lax.switch(predictor.index, [functools.partial(function, one) for one in predictor.members])


def selected(ensemble: Any, loss: Callable, sample: tuple, risks: Any, eta: Any) -> tuple:
    """The fields of the `Selection` among members that have these `risks` on the sample (x, y, weights)."""
    index, risk, status = _choose(risks, eta)
    if is_bare():
        return index, member(ensemble, on_host(index)), risk, risks, status
    index, (x, y, weights) = jnp.asarray(index), sample
    predictor = member(ensemble, index)
    # Differentiating all risks would cost K gradients, and let a diverged member's NaN in.
    twin = on_member(
        lambda one: empirical_risk(one, loss, x, y, weights=weights).astype(risks.dtype), predictor
    )
    risk = with_derivative_of(risk, twin)
    return index, predictor, risk * jnp.where(status == Status.INVALID, jnp.nan, 1), risks, status


@on_any_mesh
def select(
    ensemble: Any, loss: Callable, x: Any, y: Any, *, eta: Any = 0.0, weights: Any = None
) -> Selection:
    """The first η-minimizer of the empirical risk in `ensemble`, by the rule of `select_index`.

    Derivatives of the selection's `risk` and `predictor` flow to the selected member alone.

    >>> from jaxrisk import Linear, losses
    >>> members = [Linear([0.0]), Linear([0.9]), Linear([1.0])]
    >>> int(select(members, losses.Absolute(), [[1], [2]], [1, 2], eta=0.2).index)
    1
    """
    eta = read_eta(eta)
    risks = empirical_risks(ensemble, loss, x, y, weights=weights)
    return Selection(*selected(ensemble, loss, (x, y, weights), risks, eta))


def check_rule(rule: Callable, loss: Callable, x: Any, y: Any, minimum: Any, *, eta: Any = 0.0) -> RuleCheck:
    """Run `rule(x, y)`, which gives a predictor or a `Fit`, and compare its empirical risk with `minimum`.

    >>> from jaxrisk import losses
    >>> def mean(x, y):
    ...     return lambda row: np.mean(y)
    >>> bool(check_rule(mean, losses.Squared(), [[0], [0]], [1, 3], 1.0).is_minimizer)
    True
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function of x and y, but is {type(rule).__name__}.")
    result = rule(x, y)
    predictor = result if callable(result) else getattr(result, "predictor", result)
    risk = empirical_risk(predictor, loss, x, y)
    return RuleCheck(predictor, risk, is_minimizer(risk, minimum, eta=eta))
