"""Which members may be best in the population, judged by their differences from the leader, row by row."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.ensembles import member, member_count
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import has_float64, widened
from jaxrisk.tasks.ensemble_risks import term_means
from jaxrisk.tasks.guarantees.binomial import binomial_end
from jaxrisk.tasks.guarantees.methods import Bernstein, Binomial, Chebyshev, Method, rounding, whole
from jaxrisk.tasks.guarantees.request import Request, read_request
from jaxrisk.tasks.guarantees.risks import checked_means, kept_count, raise_for_losses, read_for
from jaxrisk.tasks.risk import row_losses
from jaxrisk.tasks.selection import on_member, select_index


class _SignTest(Method):
    """Differences of 0-1 losses. Given how many are not 0, the number of +1 among them is binomial.

    Its end is that of the chance of +1, less 1/2, and so has only its sign in common with the mean's.
    """

    def terms(self, values: Array) -> tuple[Array, ...]:
        return jnp.maximum(values, 0), jnp.maximum(-values, 0)

    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        worse, better = whole(means[0], count, sign), whole(means[1], count, -sign)
        return binomial_end(worse, worse + better, level, sign) - 0.5


@compiled_light
def _paired(method: Method, risks: Array, leader: Array) -> Method:
    """The method for a member's losses less the leader's."""
    width = jnp.asarray(method.high, risks.dtype) - jnp.asarray(method.low, risks.dtype)
    if isinstance(method, Binomial):
        return _SignTest(-width, width)
    if isinstance(method, Chebyshev):
        deviations = jnp.broadcast_to(jnp.sqrt(jnp.asarray(method.variance, risks.dtype)), risks.shape)
        return Chebyshev(-width, width, (deviations + deviations[leader]) ** 2)
    return Bernstein(-width, width, 0.5) if isinstance(method, Bernstein) else type(method)(-width, width)


@compiled_light
def _survivors(
    request: Request, paired: Method, risks: Array, leader: Array, means: Array, count: Any
) -> Array:
    """Holm's step-down test of "this member is best", against each of the others.

    Only pairs whose first member is best can wrongly reject. Until one does, those members are all in the
    set, so α may be divided among the pairs that start in the set.
    """
    request, paired, risks, means = lax.stop_gradient((request, paired, risks, means))
    least, present = risks[leader], risks > -jnp.inf
    # The leader's losses come from another program, and may differ from a twin's in the last digits.
    noise = rounding(jnp.asarray(count, risks.dtype)) * jnp.abs(least)

    def prune(state: tuple) -> tuple:
        kept, _ = state
        claims = kept.sum().astype(risks.dtype) * (len(risks) - 1)
        lower = Request(paired, request.alpha, "lower").interval(means, count, jnp.maximum(claims, 1)).lower
        beaten = kept & (lower > noise) & (risks > least)
        return kept & ~beaten, beaten.any()

    valid = request.valid() & (count > 0) & ~(risks == -jnp.inf).any()
    start = valid & present & ((risks < jnp.inf) | (least == jnp.inf))
    return lax.while_loop(lambda state: state[1], prune, (start, True))[0]


@on_any_mesh
def confidence_set(
    ensemble: Any,
    loss: Callable,
    x: Any,
    y: Any,
    *,
    alpha: Any = 0.05,
    support: Any = None,
    variance: Any = None,
    method: str | None = None,
    weights: Any = None,
) -> Any:
    """Booleans, (K,), true for every member of least population risk, with probability ≥ 1 − `alpha`.

    The rows must be i.i.d., and the members fixed before they were seen. A member is left out if its losses
    exceed the empirical leader's, on the same rows, by more than chance allows. The options describe one
    member's loss, as in `risk_intervals`. Under a transformation, invalid input gives the empty set.

    >>> import numpy as np
    >>> from jaxrisk import Linear, losses
    >>> x = np.arange(-50, 50)[:, None] + 0.5
    >>> members = [Linear([1.0], shift) for shift in (0.0, 2.0, 20.0)]  # 0, 2 and 20 errors
    >>> confidence_set(members, losses.ZeroOne(), x, x > 0).tolist()
    [True, True, False]
    """
    x, y, weights = sample = read_for(ensemble, loss, x, y, weights)
    if method == "markov":
        raise ValueError(
            "method='markov' needs values that are not negative, so it cannot bound a difference."
        )
    request = read_request(
        alpha, support, variance, method, "lower", shape=(member_count(ensemble),), loss=loss
    )
    count = kept_count(sample)
    risks = checked_means(ensemble, loss, sample, request.method.plain())[:, 0]
    raise_for_losses(ensemble, loss, sample, request.method, risks)
    leader, wide = select_index(risks), has_float64(risks)
    baseline = on_member(lambda best: row_losses(best, loss, x, y, weights=weights), member(ensemble, leader))
    paired = widened(wide, _paired, request.method, risks, leader)
    means = term_means(ensemble, loss, *sample, paired, baseline)
    return widened(wide, _survivors, request, paired, risks, leader, means, count)
