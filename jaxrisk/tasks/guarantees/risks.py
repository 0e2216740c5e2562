"""Intervals for population risks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrisk.parts.ensembles import member, member_count
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.predictors import Linear, check_columns
from jaxrisk.passes.blocks import row_count
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample, host_kept, read_sample
from jaxrisk.tasks.ensemble_risks import term_means
from jaxrisk.tasks.guarantees.methods import Binomial, Checked, Method
from jaxrisk.tasks.guarantees.request import (
    Interval,
    interval_of,
    raise_for_overflow,
    raise_for_refused,
    read_request,
)
from jaxrisk.tasks.risk import row_losses


def is_linear(ensemble: Any) -> bool:
    """Whether the first member is known to be linear, without loading it."""
    return isinstance(ensemble[0] if isinstance(ensemble, list | tuple) else ensemble, Linear)


def read_for(ensemble: Any, loss: Any, x: Any, y: Any, weights: Any) -> Sample:
    """The sample, read once for all the passes that `ensemble` will make."""
    member_count(ensemble)
    sample = read_sample(loss, x, y, weights, matrix=is_linear(ensemble))
    check_columns(ensemble, sample.x)
    return padded("guarantees", sample)[0]


def kept_count(sample: Sample) -> Any:
    """How many rows count. Weights other than 0 and 1 raise, or give 0 under a transformation."""
    if (weights := sample.weights) is None:
        return np.asarray(row_count(sample), float)
    other = (weights != 0) & (weights != 1)
    if is_bare() and other.any():
        row = int(on_host(other).argmax())
        raise ValueError(
            f"weights must be 0 (padding) or 1 here, but row {row} has {on_host(weights)[row]}. The "
            "guarantee is for independent rows that count alike, and a weight does not say whether it stands "
            "for repeats or for importance. Repeat the rows, or pass weight × loss to jxr.mean_interval."
        )
    return (weights == 1).sum() * ~other.any()


def checked_means(ensemble: Any, loss: Any, sample: Sample, terms: Checked) -> Any:
    """Each member's means of `terms`, shape (K, terms). They are −∞ where a loss was refused."""
    # The check would add a fifth to the time of the cheapest loss.
    unchecked = isinstance(terms, Binomial) and terms.certain
    return term_means(ensemble, loss, *sample, None if unchecked else terms)


def raise_for_losses(ensemble: Any, loss: Any, sample: Sample, method: Method, means: Any) -> None:
    """In a bare call, raise for the first loss that `method` refused, which made a member's mean −∞."""
    raise_for_overflow(method, means.dtype)
    if is_bare() and (refused := means == -np.inf).any():
        index, (x, y, weights) = int(np.argwhere(refused)[0, 0]), sample
        values = on_host(row_losses(member(ensemble, index), loss, x, y, weights=weights))
        subject = f"The loss of member {index} is" if len(means) > 1 else "The loss is"
        raise_for_refused(method, values, host_kept(weights), subject)


def _intervals(
    ensemble: Any, loss: Any, x: Any, y: Any, weights: Any, shape: tuple, *options: Any
) -> Interval:
    sample = read_for(ensemble, loss, x, y, weights)
    request, count = read_request(*options, shape=shape, loss=loss), kept_count(sample)
    means = checked_means(ensemble, loss, sample, request.method)
    raise_for_losses(ensemble, loss, sample, request.method, means)
    return widened(has_float64(means), interval_of, request, means if shape else means[0], count, len(means))


@on_any_mesh
def risk_intervals(
    ensemble: Any,
    loss: Callable,
    x: Any,
    y: Any,
    *,
    alpha: Any = 0.05,
    support: Any = None,
    variance: Any = None,
    method: str | None = None,
    side: str = "both",
    weights: Any = None,
) -> Interval:
    """Intervals, with ends of shape (K,), that hold every member's population risk at once.

    The rows must be i.i.d., and the members fixed before they were seen. Since all hold together, the
    interval of a member that was selected on these rows holds too. The options are those of `risk_interval`.

    >>> from jaxrisk import Linear, losses
    >>> x, y = np.ones((100, 1)), np.ones(100)
    >>> both = risk_intervals([Linear([1.0]), Linear([-1.0])], losses.ZeroOne(), x, y)
    >>> [round(float(end), 3) for end in (both.upper[0], both.lower[1])]
    [0.043, 0.957]
    """
    shape = (member_count(ensemble),)
    return _intervals(ensemble, loss, x, y, weights, shape, alpha, support, variance, method, side)


@on_any_mesh
def risk_interval(
    predictor: Any,
    loss: Callable,
    x: Any,
    y: Any,
    *,
    alpha: Any = 0.05,
    support: Any = None,
    variance: Any = None,
    method: str | None = None,
    side: str = "both",
    weights: Any = None,
) -> Interval:
    """An interval that holds the population risk with probability ≥ 1 − `alpha`.

    The rows must be i.i.d., and the predictor neither fitted nor selected on them. The options are those of
    `mean_interval`, and `support` defaults to the loss's range. `weights` may be 0, for padding, or 1.

    >>> from jaxrisk import Linear, losses
    >>> x, y = np.ones((100, 1)), np.arange(100) >= 10
    >>> [round(float(end), 3) for end in risk_interval(Linear([1.0]), losses.ZeroOne(), x, y)]
    [0.049, 0.176]
    """
    interval = _intervals([predictor], loss, x, y, weights, (), alpha, support, variance, method, side)
    if is_bare() and np.isnan(on_host(interval.lower)):
        # This raises if the loss, and not the predictor, is to blame.
        row_losses(predictor, loss, x, y, weights=weights)
    return interval
