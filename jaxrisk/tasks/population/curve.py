"""`learning_curve`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.ensembles import is_listed
from jaxrisk.parts.laws.base import NODES, Law, is_pair, raise_for_weights, read_law, sampled
from jaxrisk.parts.laws.jumps import fixed_guard
from jaxrisk.parts.losses.base import is_stepwise
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.settings import read_count, read_key
from jaxrisk.parts.status import Status
from jaxrisk.passes.tiles import even_size, tile_bytes
from jaxrisk.tasks.boundary.report import warn
from jaxrisk.tasks.boundary.sample import check_loss
from jaxrisk.tasks.population.expectation import expected, member_risks, raise_infinite, rival
from jaxrisk.tasks.population.integration import DRAWS, Integration, value_only
from jaxrisk.tasks.population.learned import Learned, as_ensemble, joined
from jaxrisk.tasks.population.result import LearningCurve
from jaxrisk.tasks.population.rules import learn

# Samples are drawn this many tiles' bytes at a time.
_SAMPLE_TILES = 4
# Predictors × nodes to score, which takes about as long as fitting them, and the fewest nodes all the same.
_SCORES = 1 << 25
_FEWEST_NODES = 1 << 12
_REMEDIES = {
    Status.NOT_ATTAINED: "a fit had no minimizer, so its size is arbitrary; add rows or an L2 penalty",
    Status.INFINITE: "a risk is +inf, so the excess is NaN",
    Status.MAX_STEPS: "a fit ran out of steps",
    Status.STALLED: "a fit could make no more progress",
    Status.INVALID: "the rule or its predictor gave NaN; it may need more rows",
}


@compiled_light
def _samples(law: Law, key: Array, first: Any, lanes: int, rows: int) -> tuple[tuple, Array]:
    """The samples from number `first` on, and whether the law was valid for each."""

    def one(number: Array) -> tuple:
        points, weights = sampled(law, jax.random.fold_in(key, number), rows)
        # A rule takes no weights, which alone carry the derivatives of discrete draws.
        return points if is_pair(points) else (points, None), ~jnp.isnan(weights + fixed_guard(weights)).any()

    return jax.vmap(one)(first + jnp.arange(lanes))


def _learn_all(
    rule: Callable, loss: Any, how: Integration, sizes: list[int], replicates: int, key: Array
) -> list:
    law = how.law
    row_bytes = max(law.extent.entries, 1) * jnp.result_type(float).itemsize
    lanes = even_size(replicates, _SAMPLE_TILES * tile_bytes() // (max(sizes) * row_bytes))
    if lanes < replicates and lanes > 16:
        # With many divisors, a rule that needs much memory can take these in equal groups.
        lanes += -lanes % 16

    def group(first: Any) -> list[Learned]:
        samples, valid = _samples(law, key, first, lanes, max(sizes))
        if is_bare() and not np.asarray(valid).all():
            number = int(first + np.argmin(valid))
            raise_for_weights(law, *sampled(law, jax.random.fold_in(key, number), max(sizes)))
        return learn(rule, loss, samples, sizes, how.random)

    firsts = np.arange(0, replicates, lanes, dtype=np.int32)
    if is_bare():
        return [joined(list(parts), replicates) for parts in zip(*map(group, firsts), strict=True)]
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:replicates], lax.map(group, firsts))


@compiled_light
def _compared(risks: list, best: Any, training: list, status: list) -> tuple:
    population, seen, found = (jnp.concatenate(parts) for parts in (risks, training, status))
    defined = jnp.isfinite(population) & jnp.isfinite(best)
    excess = (jnp.where(defined, population, 0) - jnp.where(defined, best, 0)) * jnp.where(
        defined, 1, jnp.nan
    )
    invalid = jnp.isnan(population) | jnp.isnan(seen) | jnp.isnan(best)
    scored = jnp.where(invalid, Status.INVALID, jnp.where(defined, Status.OK, Status.INFINITE))
    return seen, population, excess, jnp.where(found == Status.OK, scored, found).astype(jnp.int32)


def _report(status: np.ndarray, sizes: list[int]) -> None:
    notes = [
        f"In {found.sum()} of {found.size} replicates, of at most "
        f"{max(np.compress(found.any(axis=1), sizes))} rows, {remedy} (status {code.name})."
        for code, remedy in _REMEDIES.items()
        if (found := status == code).any()
    ]
    if notes:
        warn(" ".join(notes))


def _read_sizes(sizes: Any) -> list[int]:
    try:
        listed = np.asarray(sizes)
    except TypeError as error:
        raise TypeError("sizes set the samples' shapes, so they cannot be traced.") from error
    if listed.ndim != 1 or not listed.size:
        raise ValueError(f"sizes must list at least one sample size, but is {sizes!r}.")
    return [read_count(size, "A size") for size in listed.tolist()]


def learning_curve(
    rule: Callable,
    loss: Any,
    law: Any,
    *,
    sizes: Any,
    replicates: Any,
    key: Any,
    ensemble: Any = None,
    draws: Any = None,
) -> LearningCurve:
    """Run `rule(x, y)` on `replicates` independent samples of each size, and score what it returns.

    The rule gives a predictor or a `Fit`. A replicate's smaller samples are the first rows of its largest.
    The excess is over the best member of `ensemble`, or else over the Bayes risk. All risks share their
    nodes; `draws` sets how many to draw instead.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Joint(laws.Discrete([0], [1.0]), lambda x: laws.Normal(3.0, 1.0))
    >>> def mean(x, y):
    ...     return lambda row: y.mean()
    >>> key = jax.random.key(0)
    >>> curve = learning_curve(mean, losses.Squared(), law, sizes=[10], replicates=2000, key=key)
    >>> round(float(curve.excess.mean()), 1)
    0.1
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function of x and y, but is {type(rule).__name__}.")
    check_loss(loss)
    law, sizes, replicates = (
        read_law(law).narrowed(),
        _read_sizes(sizes),
        read_count(replicates, "replicates"),
    )
    key = read_key(key)
    nodes = min(max(_SCORES // (len(sizes) * replicates), _FEWEST_NODES), NODES)
    # Draws that are not stratified, or that meet a jump, must be many more for the same error.
    rough = law.extent.opaque or is_stepwise(loss)
    how = value_only(law, loss, key, draws, min(16 * nodes, DRAWS) if rough else nodes)
    best = expected((rival(ensemble, None, loss, how),), loss, how).value
    if is_bare() and np.isinf(np.asarray(best)):
        raise_infinite("the best risk")

    learned = _learn_all(rule, loss, how, sizes, replicates, key)
    whole = joined(learned)
    if whole is None or is_listed(together := as_ensemble(whole)):
        predictors = tuple(map(as_ensemble, learned))
        risks = [member_risks(members, loss, how) for members in predictors]
    else:
        risks = [member_risks(together, loss, how)]
        predictors = _by_size(together, len(sizes))
    seen, status = [part.training for part in learned], [part.status for part in learned]
    curve = LearningCurve(
        np.array(sizes), predictors, *_by_size(_compared(risks, best, seen, status), len(sizes))
    )
    if is_bare():
        _report(np.asarray(curve.status), sizes)
    return curve


def _by_size(tree: Any, count: int) -> Any:
    def split(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        leaf = (np.asarray(leaf) if is_bare() else leaf).reshape(count, len(leaf) // count, *leaf.shape[1:])
        return jax.device_put(leaf) if leaf.dtype == jax.dtypes.canonicalize_dtype(leaf.dtype) else leaf

    return jax.tree.map(split, tree)
