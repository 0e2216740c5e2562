"""Reading an interval's options, and turning the means of a method's terms into its ends."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.losses.base import Loss
from jaxrisk.parts.losses.scores import ZeroOne
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.readable import Lean, Readable
from jaxrisk.parts.settings import is_known, is_nonnegative, setting
from jaxrisk.tasks.guarantees.methods import (
    METHODS,
    Binomial,
    Chebyshev,
    Checked,
    Markov,
    Method,
    is_fraction,
)

_SIGNS = {"both": (-1, 1), "lower": (-1,), "upper": (1,)}


class Interval(Readable):
    """The ends of an interval, or of K that hold together. It unpacks as `lower, upper`.

    A side that was not asked for is the end of the support, which may be infinite.
    """

    lower: Any
    upper: Any

    def __iter__(self) -> Any:
        return iter((self.lower, self.upper))


class Request(Lean):
    """A method, the probability `alpha` that it may fail, and the `side` to bound."""

    method: Method
    alpha: Any
    side: str = eqx.field(static=True)

    def valid(self) -> Any:
        """Whether the settings are in range, which reading cannot tell when they are traced."""
        method = self.method
        valid = (self.alpha >= 0) & (method.low <= method.high)
        if method.bounded:
            valid &= method.high - method.low < np.inf
        return valid & is_nonnegative(method.variance) if isinstance(method, Chebyshev) else valid

    def interval(self, means: Array, count: Any, claims: Any = 1) -> Interval:
        """Intervals that each spend `alpha` / `claims`. The last axis of `means` holds the method's terms.

        Where a mean is NaN or −∞, or a traced setting is out of range, both ends are NaN.
        """
        method, alpha = jax.tree.map(lambda a: jnp.asarray(a, means.dtype), (self.method, self.alpha))
        signs, shape = _SIGNS[self.side], means.shape[:-1]
        level = jnp.minimum(alpha, 1 - jnp.finfo(means.dtype).epsneg) / jnp.asarray(claims, means.dtype)
        level /= len(signs) if method.splits else 1
        sign = jnp.asarray(signs, means.dtype).reshape(-1, *(1 for _ in shape))

        def each(value: Any) -> Array:
            return jnp.broadcast_to(jnp.asarray(value, means.dtype), (len(signs), *shape))

        # One infinite value shows that the true mean is infinite too.
        mean, finite = means[..., 0], jnp.isfinite(means[..., :1])
        terms = tuple(map(each, jnp.unstack(jnp.where(finite, means, 0), axis=-1)))
        ends = method.end(terms, each(count), each(level), each(sign))
        ends = jnp.clip(jnp.where(each(mean) == jnp.inf, jnp.inf, ends), method.low, method.high)
        valid = (mean > -jnp.inf) & (count > 0) & Request(method, alpha, self.side).valid()
        lower = method.low if self.side == "upper" else ends[0]
        upper = method.high if self.side == "lower" else ends[-1]
        # A product, so that the derivative of an invalid interval is NaN too.
        spoiler = jnp.where(valid, 1, jnp.nan).astype(means.dtype)
        return Interval(lower * spoiler, upper * spoiler)


interval_of = compiled_light(Request.interval)


def _is_probability(value: Any) -> Any:
    return (value > 0) & (value < 1)


def _read_alpha(alpha: Any) -> Any:
    """`alpha`, checked; NaN if it is traced and out of range."""
    expected = "the probability of failure, strictly between 0 and 1 (0.05 for 95% confidence)"
    alpha = setting(alpha, "alpha", _is_probability, expected)
    return alpha if is_known(alpha) else jnp.where(_is_probability(alpha), alpha, jnp.nan)


def _read_support(loss: Any, support: Any) -> tuple[Any, Any]:
    if support is None:
        support = loss.range if isinstance(loss, Loss) else (-np.inf, np.inf)
    expected = "a pair (low, high) of numbers with low <= high"
    try:
        low, high = support
    except (TypeError, ValueError) as error:
        raise ValueError(f"support must be {expected}, but is {support!r}.") from error
    low, high = (setting(end, "support", lambda a: a == a, expected) for end in (low, high))
    if is_known(low, high) and np.asarray(low) > np.asarray(high):
        raise ValueError(f"support must be {expected}, but is ({low}, {high}).")
    return low, high


def _are_finite(*ends: Any) -> bool:
    """A traced end is taken to be."""
    return all(isinstance(end, jax.core.Tracer) or math.isfinite(end) for end in ends)


def is_bounded(loss: Any, support: Any) -> bool:
    """Whether `support`, or else the loss's range, is finite."""
    return _are_finite(*_read_support(loss, support))


def _default(indicator: bool, bounded: bool, variance: Any, subject: str) -> str:
    if indicator or bounded or variance is not None:
        return "binomial" if indicator else "betting" if bounded else "chebyshev"
    raise ValueError(
        f"No finite sample bounds the mean of {subject} with nothing declared: a rare, huge value may be "
        "unseen. Pass support=(low, high), finite bounds that hold for every possible row (clip to make "
        "them hold), or the true variance=. For values that are only 0 or 1, pass method='binomial'. "
        "method='normal' needs nothing, but is only asymptotic."
    )


def read_request(
    alpha: Any,
    support: Any,
    variance: Any,
    method: Any,
    side: Any,
    *,
    shape: tuple[int, ...],
    loss: Any = None,
    indicator: bool = False,
) -> Request:
    """Check the options of intervals with this `shape`, and choose the method from declarations alone.

    The values are those of `loss`, if there is one. `indicator` declares that they are 0 or 1.
    """
    if not isinstance(side, str) or side not in _SIGNS:
        raise ValueError(f"side must be 'both', 'lower' or 'upper', but is {side!r}.")
    indicator = indicator or (isinstance(loss, Loss) and loss.indicator)
    certain = type(loss) is ZeroOne and support is None
    support = (0, 1) if indicator and support is None else support
    low, high = _read_support(loss, support)
    bounded = _are_finite(low, high)
    if variance is not None:
        variance = setting(variance, "variance", is_nonnegative, "finite and >= 0", ranks=(0, 1))
        if variance.shape not in ((), shape):
            raise ValueError(f"variance has shape {variance.shape}, but the intervals have shape {shape}.")
    subject = "these values" if loss is None else "an unbounded loss"
    name = _default(indicator, bounded, variance, subject) if method is None else method
    if not isinstance(name, str) or name not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, but is {name!r}.")
    kind = METHODS[name]
    if kind.bounded and not bounded:
        raise ValueError(
            f"method={name!r} needs finite bounds that hold for every possible row, but has ({low}, {high}). "
            "Pass support=(low, high), and clip the values if they can leave it."
        )
    if kind is Chebyshev and variance is None:
        raise ValueError("method='chebyshev' needs variance=, the true variance or a bound on it.")
    if kind is Markov and side != "lower":
        raise ValueError("method='markov' gives only a lower bound: pass side='lower'.")
    if kind in (Markov, Binomial):
        xp: Any = np if is_known(low, high) else jnp
        low, high = (
            xp.asarray(xp.maximum(low, 0)),
            xp.asarray(xp.minimum(high, 1 if kind is Binomial else high)),
        )
    extras: dict = {Chebyshev: (variance,), Binomial: (certain,)}
    return Request(kind(low, high, *extras.get(kind, ())), _read_alpha(alpha), side)


def raise_for_overflow(method: Method, dtype: Any) -> None:
    """In a bare call, raise if floats of this type cannot hold the support that `method` needs."""
    if not (is_bare() and method.bounded):
        return
    low, high = float(method.low), float(method.high)
    if max(-low, high, high - low) > float(jnp.finfo(dtype).max) / 2:
        raise ValueError(f"The support ({low}, {high}) is too wide for {dtype}. Rescale the values.")


def raise_for_refused(method: Checked, values: np.ndarray, kept: Any, subject: str) -> None:
    """Raise for the first kept row of `values`, (n,) or (n, K), that is NaN, −∞ or refused by `method`."""
    refused = np.asarray(method.refuses(values)) | ~(values > -np.inf)
    if kept is not None:
        refused[~kept] = False
    if not refused.any():
        return
    place = np.unravel_index(refused.argmax(), refused.shape)
    value = "NaN" if np.isnan(values[place]) else values[place]
    found = f"{subject} {value} in row {place[0]}" + (f", column {place[1]}" if place[1:] else "")
    if not values[place] > -np.inf:
        raise ValueError(f"{found}, but must hold numbers above -inf. Fix the row, or leave it out.")
    if isinstance(method, Binomial) and is_fraction(values[place]):
        raise ValueError(f"{found}, but method='binomial' needs 0 or 1. For other values, use 'betting'.")
    if isinstance(method, Markov) and values[place] < 0:
        raise ValueError(f"{found}, but method='markov' needs values that are not negative.")
    raise ValueError(
        f"{found}, outside the support ({method.low}, {method.high}). Declare a support that holds for every "
        "possible row, without looking at the sample, or clip to it."
    )
