"""Selection that scores clear losers on a few random rows only.

The index is `select`'s unless the member that it picks, or the first of least risk, is dropped. Neither
depends on the draws, and a member is dropped only if its lower bound exceeds an exact risk + η. So it is
enough that the lower bounds of these two hold in every round, however many members there are.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.ensembles import member_count
from jaxrisk.parts.losses.base import Loss
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.settings import read_key
from jaxrisk.passes.blocks import row_count
from jaxrisk.passes.storage.gather import gathered, gathered_bytes
from jaxrisk.passes.tiles import tile_bytes
from jaxrisk.tasks.boundary.sample import Sample, narrowed
from jaxrisk.tasks.ensemble_risks import as_result
from jaxrisk.tasks.guarantees.request import Request, is_bounded, read_request
from jaxrisk.tasks.guarantees.risks import checked_means, is_linear, kept_count, raise_for_losses, read_for
from jaxrisk.tasks.guarantees.subsets import Subsets
from jaxrisk.tasks.selection import Selection, read_eta, selected

# A round draws one row for every so many. Both rounds together cost a tenth of scoring in full.
_THINNING = (64, 12)
# Fewer draws than this rarely drop a member.
_FEWEST_DRAWS = 64
# The drawn rows are a copy, of at most this many tiles.
_MOST_TILES = 16
# Linear members with fewer multiplications than this are all scored in the time that the rounds take to
# dispatch, about 2 ms. A loss costs as much as this many multiplications.
_LEAST_WORK, _LOSS_WORK = 1 << 28, 16


class Race(Selection):
    """A `Selection` whose `risks` are estimates, from a few random rows, where `partial` is true."""

    partial: Any


def _is_quick(ensemble: Any, loss: Any, count: int) -> bool:
    """Whether scoring everything is known to take less time than racing."""
    members = ensemble if isinstance(ensemble, list | tuple) else [ensemble]
    if not isinstance(loss, Loss) or not all(type(member) is Linear for member in members):
        return False
    return count * sum(m.coef.size + _LOSS_WORK * m.intercept.size for m in members) < _LEAST_WORK


def _draw_counts(sample: Sample) -> list[int]:
    count = row_count(sample)
    most = _MOST_TILES * tile_bytes() * count // max(gathered_bytes(sample), 1)
    counts = {max(min(count // thinning, most), _FEWEST_DRAWS) for thinning in _THINNING}
    return sorted(draws for draws in counts if 2 * draws <= count < 2**31)


@compiled_light
def _uniform_rows(key: Any, number: Any, count: int, draws: int) -> Array:
    """The rows of round `number`. `jax.random.randint` would favour the first, by up to count / 2³²."""
    largest = np.uint32(2**32 - 2**32 % count - 1)

    def redraw(state: tuple) -> tuple:
        key, bits, open_ = state
        key, fresh = jax.random.split(key)
        bits = jnp.where(open_, jax.random.bits(fresh, (draws,), jnp.uint32), bits)
        return key, bits, bits > largest

    start = (jax.random.fold_in(key, number), jnp.zeros(draws, jnp.uint32), jnp.ones(draws, bool))
    return (lax.while_loop(lambda state: state[2].any(), redraw, start)[1] % np.uint32(count)).astype(
        jnp.int32
    )


@compiled_light
def _bounds(request: Request, means: Any, draws: Any, claims: int) -> tuple[Array, Array]:
    """Estimates of the risks, and lower bounds on them."""
    low, high = (jnp.asarray(end, means.dtype) for end in (request.method.low, request.method.high))
    estimates = low + (high - low) * means[:, 0] if request.method.bounded else means[:, 0]
    return estimates, lax.stop_gradient(request.interval(means, draws, claims).lower)


@np.errstate(invalid="ignore")
def _run(ensemble: Any, loss: Any, sample: Sample, request: Request, eta: Any, key: Any) -> tuple[Any, Any]:
    """The risks, −∞ where a loss is refused, and which of them are exact."""
    xp: Any = np if is_bare() else jnp
    method, members = request.method, member_count(ensemble)
    if members == 1 or _is_quick(ensemble, loss, row_count(sample)) or not (counts := _draw_counts(sample)):
        return checked_means(ensemble, loss, sample, method.plain())[:, 0], xp.ones(members, bool)
    subsets = Subsets(ensemble)
    risks, exact, live = xp.full(members, np.nan, np.float32), xp.zeros(members, bool), xp.ones(members, bool)

    def in_full(wanted: Any) -> tuple[Any, Any]:
        means, scored = subsets.score(lambda some: checked_means(some, loss, sample, method.plain()), wanted)
        return xp.where(scored, means[:, 0], risks), exact | scored

    wanted = live
    for number, draws in enumerate(counts):
        if is_bare() and not wanted.any():
            break
        drawn = gathered(sample, _uniform_rows(key, np.int32(number), row_count(sample), draws))
        try:
            means, _ = subsets.score(
                lambda some, drawn=drawn: checked_means(some, loss, drawn, method), wanted
            )
        except ValueError:
            # Scoring in full raises it again, and names the row by its place in the sample.
            break
        # However many of the draws are padding, the others are uniform over the kept rows.
        bounds = widened(has_float64(means), _bounds, request, means, kept_count(drawn), 2 * len(counts))
        estimates, lower = map(xp.asarray, bounds)
        risks = xp.where(wanted, estimates, risks)
        if number == 0:
            risks, exact = in_full(xp.argsort(xp.argsort(risks, stable=True)) < subsets.batch)
        bar = xp.where(exact & (risks > -np.inf), risks, np.inf).min() + xp.asarray(eta, risks.dtype)
        live = live & ~(wanted & (lower > bar))
        wanted = live & ~exact
        # The last round is skipped if it would likely leave most members in, since all are then scored.
        foreseen = estimates - (estimates - lower) * math.sqrt(draws / counts[-1])
        wanted = wanted & (2 * (wanted & ~(foreseen > bar)).sum() <= members)
    wanted = live & ~exact
    return (risks, exact) if is_bare() and not wanted.any() else in_full(wanted)


@on_any_mesh
def race(
    ensemble: Any,
    loss: Callable,
    x: Any,
    y: Any,
    *,
    eta: Any = 0.0,
    alpha: Any = 0.01,
    key: Any,
    support: Any = None,
    weights: Any = None,
) -> Race:
    """`select`'s choice on this sample, with probability ≥ 1 − `alpha` over `key`, for less work.

    Members are tried on rows drawn at random, and only those that may still win are scored on all rows. The
    loss must be bounded, by its range or by `support`; the rows may be any, in any order. `weights` may be
    0, for padding, or 1. Linear members on little data are all scored in full, which is then faster.

    >>> from jaxrisk import Linear, losses
    >>> x = np.arange(-500, 500)[:, None] + 0.5
    >>> members = [Linear([-1.0]), Linear([1.0], 2.0), Linear([1.0])]
    >>> result = race(members, losses.ZeroOne(), x, x > 0, key=jax.random.key(0))
    >>> int(result.index), float(result.risk)
    (2, 0.0)
    """
    sample, eta, key = read_for(ensemble, loss, x, y, weights), read_eta(eta), read_key(key)
    if not is_bounded(loss, support):
        raise ValueError(
            "race needs a bounded loss, since one unseen row could otherwise change any risk. Pass "
            "support=(low, high), finite bounds on every row's loss (clip it if need be), or use select."
        )
    request = read_request(alpha, support, None, None, "lower", shape=(), loss=loss)
    count = kept_count(sample)
    held = sample if is_bare() else narrowed(sample, x_as_float=is_linear(ensemble))
    risks, exact = _run(ensemble, loss, held, request, eta, key)
    if is_bare():
        raise_for_losses(ensemble, loss, sample, request.method, risks)
    else:
        risks = jnp.where(request.valid() & (count > 0) & ~(risks == -np.inf).any(), risks, np.nan)
    risks, partial = (as_result(a) if is_bare() else a for a in (risks, ~exact))
    fields = *selected(ensemble, loss, sample, risks, eta), partial
    return Race(*fields)
