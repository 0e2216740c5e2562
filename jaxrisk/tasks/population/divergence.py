"""The Kullback–Leibler divergence."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled
from jaxrisk.parts.laws.base import Law, floats, read_law, unless_invalid
from jaxrisk.parts.laws.continuous import Continuous, Gaussian, MultivariateNormal, Normal, Uniform
from jaxrisk.parts.laws.joint import Joint
from jaxrisk.parts.losses.scores import NegativeLogDensity
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.special import exp_excess
from jaxrisk.tasks.population.expectation import expected
from jaxrisk.tasks.population.integration import integration
from jaxrisk.tasks.population.result import Estimate


class _LogRatio(eqx.Module):
    """log q − log p, whose mean under p is −KL."""

    p: Law
    q: Law

    def __call__(self, point: Any) -> Array:
        other = jax.tree.map(lambda like, a: a.reshape(like.shape), self.q.shapes(), point)
        # Read in the middle, a uniform density shows no jump at its own edge, which would bar derivatives.
        own = self.p.quantile(0.5) if isinstance(self.p, Uniform) else point
        return _difference(self.q.log_density(other), self.p.log_density(own))


def _difference(log_q: Array, log_p: Array) -> Array:
    # A node so far out that p's own density underflows has no weight to speak of.
    return jnp.where(log_p == -jnp.inf, 0, log_q - jnp.where(log_p == -jnp.inf, 0, log_p))


def _scale_terms(ratio: Array) -> Array:
    """r² − 1 − 2 log r, which cancels near r = 1."""
    log = 2 * jnp.log(ratio)
    near = jnp.abs(log) < 0.5
    return jnp.where(near, exp_excess(jnp.where(near, log, 0)), ratio * ratio - 1 - log)


def _factor(law: Any) -> Array:
    if isinstance(law, MultivariateNormal):
        return law.factor()
    return jnp.diag(jnp.broadcast_to(floats(law.sd), law.shape).reshape(-1))


def _between_gaussians(p: Any, q: Any) -> Array:
    def flat(law: Any, values: Any) -> Array:
        return jnp.broadcast_to(floats(values), law.shape).reshape(-1)

    shift = flat(p, p.mean) - flat(q, q.mean)
    if isinstance(p, Normal) and isinstance(q, Normal):
        return (_scale_terms(flat(p, p.sd) / flat(q, q.sd)) + (shift / flat(q, q.sd)) ** 2).sum() / 2
    both = jnp.concatenate([_factor(p), shift[:, None]], axis=1)
    both = lax.linalg.triangular_solve(_factor(q), both, left_side=True, lower=True)
    across = jnp.where(jnp.eye(len(both), len(both) + 1, dtype=bool), 0, both)
    return (_scale_terms(jnp.diagonal(both)).sum() + (across * across).sum()) / 2


def _escapes(p: Law, q: Law) -> Any:
    """Whether p is known to have mass where q has none, be it too little for a node to find."""
    if isinstance(p, Joint) and isinstance(q, Joint):
        return _escapes(p.marginal, q.marginal) | _differ_in_kind(p, q)
    if isinstance(p, Uniform) and isinstance(q, Uniform):
        below, above = floats(p.low) < floats(q.low), floats(p.high) > floats(q.high)
        return below.any() | above.any()
    return (isinstance(p, Gaussian) and isinstance(q, Uniform)) or _differ_in_kind(p, q)


def _differ_in_kind(p: Law, q: Law) -> bool:
    """Whether one has atoms along an axis on which the other has a density."""
    return not (p.extent.opaque or q.extent.opaque) and p.extent.axes != q.extent.axes


@compiled
def _closed_form(p: Any, q: Any) -> Estimate:
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        value = _between_gaussians(p, q)
    elif isinstance(p, Uniform) and isinstance(q, Uniform):
        own, other = (jnp.broadcast_to(floats(u.high) - floats(u.low), u.shape).reshape(-1) for u in (p, q))
        value = jnp.where(_escapes(p, q), jnp.inf, jnp.log(other / own).sum())
    else:
        value = jnp.full((), jnp.inf)
    middles = [law.draws(jax.random.key(0), jnp.full((1, law.extent.inputs), 0.5))[1] for law in (p, q)]
    valid = ~jnp.isnan(jnp.concatenate(middles)).any()
    return Estimate(unless_invalid(valid, value), unless_invalid(valid, jnp.zeros_like(value)), valid)


def _check_shapes(p: Law, q: Law) -> None:
    own, other = (
        jax.tree.map(lambda a: str(() if a.shape == (1,) else a.shape), law.shapes()) for law in (p, q)
    )
    if own != other:
        raise ValueError(
            f"p and q must be laws of the same kind of point, but the shapes are {own} and {other}."
        )


def kl_divergence(p: Any, q: Any, *, key: Any = None, draws: Any = None) -> Estimate:
    """E log(p / q) under `p`. It is +∞ if `p` has mass outside the support of `q`.

    Finite laws, two Gaussians and two uniform laws give an exact value. Otherwise, and whenever `draws` is
    given, it is integrated as `population_risk` is.

    >>> float(kl_divergence(Normal(1.0, 1.0), Normal(0.0, 1.0)).value)
    0.5
    """
    p, q = read_law(p, "p").narrowed(), read_law(q, "q").narrowed()
    _check_shapes(p, q)
    loss, alike = NegativeLogDensity(), isinstance(p, Continuous) and isinstance(q, Continuous)
    how = integration(p, loss, key, draws, "instance")
    if (alike and draws is None and (isinstance(p, Gaussian) or isinstance(q, Uniform))) or _differ_in_kind(
        p, q
    ):
        found = _closed_form(p, q)
    else:
        found = _unless_escaping(expected((_LogRatio(p, q),), loss, how), p, q)
    if is_bare() and np.isnan(np.asarray(found.value)):
        for law in (p, q):
            law.sample(jax.random.key(0), 1024)
        raise ValueError("The log density of p or q is NaN at a point that p can give.")
    return found


@compiled
def _unless_escaping(found: Estimate, p: Law, q: Law) -> Estimate:
    escapes = _escapes(p, q) & ~jnp.isnan(found.value)
    value = found.value + jnp.where(escapes, jnp.inf, 0)
    return Estimate(value, jnp.where(escapes, 0, found.error), found.exact | escapes)
