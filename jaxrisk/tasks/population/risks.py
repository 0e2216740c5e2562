"""Population risks: of one predictor, of the best one, and their difference."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.control import compiled, compiled_light
from jaxrisk.parts.ensembles import is_listed, member, member_count
from jaxrisk.parts.laws.base import NODES, read_arrays
from jaxrisk.parts.laws.jumps import jump_guard, once_differentiable
from jaxrisk.parts.losses.base import ConvexLoss, Loss, is_sharp
from jaxrisk.parts.losses.scores import LogLoss
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.predictors import Linear, check_columns, itself
from jaxrisk.tasks.boundary.sample import check_loss
from jaxrisk.tasks.ensemble_risks import empirical_risks
from jaxrisk.tasks.population.actions import Bayes, FiniteBayes, bayes_rule
from jaxrisk.tasks.population.integration import DRAWS, Integration, Nodes, estimate, integration
from jaxrisk.tasks.population.result import Decomposition, Estimate
from jaxrisk.tasks.risk import check_predictor, empirical_risk
from jaxrisk.tasks.selection import select_index

T = TypeVar("T")

# Rounds are joined into blocks of about this many numbers, for which an ensemble is scored at once.
_BLOCK_ENTRIES = 4 * NODES


class _Constant(eqx.Module):
    action: Any

    def __call__(self, x: Any) -> Any:
        return self.action


def _guard(predictor: Any, loss: Any, how: Integration, nodes: Nodes) -> Any:
    def integrand(x: Any, y: Any) -> Any:
        action = predictor(x)
        if isinstance(loss, ConvexLoss | LogLoss):
            return action
        return loss.value(*loss.read(action, y)) if isinstance(loss, Loss) else loss(action, y)

    return jump_guard(integrand, (nodes.x, nodes.y), how.random)


def _check_rows(predictor: Any, nodes: Nodes) -> None:
    if isinstance(predictor, Linear) and getattr(nodes.x, "ndim", 2) == 1:
        raise ValueError(
            "A Linear needs rows that are vectors, but this law's x is one number. Give the law one column, "
            "as in Normal([0.0], 1.0)."
        )


def _risk_on(predictor: Any, loss: Any, how: Integration, nodes: Nodes) -> Array:
    x, y, weights = nodes
    if isinstance(predictor, Bayes):
        # Once for each x, not for each of its labels. Its risk has no jump where its action does.
        repeats = how.repeats()
        actions = predictor.over(jax.tree.map(lambda a: a[::repeats], x))
        risk = empirical_risk(itself, loss, jnp.repeat(actions, repeats, axis=0), y, weights=weights)
        return risk + _guard(_Constant(lax.stop_gradient(actions[0])), loss, how, nodes)
    _check_rows(predictor, nodes)
    return empirical_risk(predictor, loss, x, y, weights=weights) + _guard(predictor, loss, how, nodes)


class _Own(eqx.Module):
    """A user's predictor. If it is a Bayes predictor, it may be that of another law or loss."""

    predictor: Any

    def __call__(self, x: Any) -> Any:
        return self.predictor(x)


def _as_given(predictor: Any) -> Any:
    check_predictor(predictor)
    return _Own(predictor) if isinstance(predictor, Bayes) else predictor


def _with_kinks(value: Array, loss: Any, how: Integration, predictors: Any = ()) -> Array:
    kinked = is_sharp(loss) or any(isinstance(p, Bayes) and p.decision.stepwise for p in predictors)
    return once_differentiable(value) if kinked and any(how.random) else value


@compiled
def _estimate(predictors: tuple, loss: Any, how: Integration) -> tuple[Estimate, Array]:
    """One predictor's risk, or the difference of two; and the risks in each round."""

    def one_round(number: Any) -> Array:
        *others, last = predictors
        scored, nodes = (
            [*others, *(last.versions(number) if isinstance(last, Bayes) else [last])],
            how.nodes(number),
        )
        return jnp.stack([_risk_on(p, loss, how, nodes) for p in scored])

    risks, coarse = jnp.split(how.each(one_round), [len(predictors)], axis=1)
    # Actions that are fitted to a quarter of the labels cost two to four times as much.
    both = jnp.isfinite(coarse) & jnp.isfinite(risks[:, -1:])
    bias = lax.stop_gradient(jnp.where(both, coarse, 0) - jnp.where(both, risks[:, -1:], 0)).sum() / (
        2 * len(risks)
    )
    values = risks[:, 0]
    if predictors[1:]:
        defined = jnp.isfinite(risks).all()
        finite = jnp.where(jnp.isfinite(risks), risks, 0)
        values = (finite[:, 0] - finite[:, 1]) * jnp.where(defined, 1, jnp.nan) + _nan_unless(defined, risks)
    return estimate(how, _with_kinks(values, loss, how, predictors), jnp.abs(risks), loss, bias), risks


@jax.custom_jvp
def _nan_unless(defined: Array, source: Array) -> Array:
    """0 or NaN, with the same derivative in `source`, so that an undefined value has no gradient either."""
    return jnp.where(defined, jnp.zeros((), source.dtype), jnp.nan)


_nan_unless.defjvp(
    lambda primals, tangents: (_nan_unless(*primals), _nan_unless(*primals) * tangents[1].sum())
)


def raise_infinite(whose: str) -> None:
    """Refuse to subtract an infinite risk."""
    raise ValueError(
        f"The excess risk is undefined, because {whose} is infinite. Compare the risks themselves, from "
        "jxr.population_risk and jxr.bayes_risk."
    )


def on_nodes(score: Callable, scored: Any, loss: Any, nodes: Nodes) -> Any:
    """`score` on a law's nodes, with errors that say which rows they mean."""
    _check_rows(scored, nodes)
    try:
        return score(scored, loss, nodes.x, nodes.y, weights=nodes.weights)
    except ValueError as error:
        raise ValueError(f"On the law's nodes: {error}") from None


def expected(predictors: tuple, loss: Any, how: Integration) -> Estimate:
    """`_estimate`, which in a bare call raises for a NaN that is not a predictor's own."""
    found, risks = _estimate(predictors, loss, how)
    if is_bare() and np.isnan(np.asarray(found.value)):
        known = np.asarray(risks)
        for number, column in np.argwhere(np.isnan(known))[:1]:
            on_nodes(empirical_risk, predictors[column], loss, how.block(int(number), 1))
        for _, column in np.argwhere(np.isinf(known))[:1] if predictors[1:] else ():
            raise_infinite(("the predictor's risk", "the best risk")[column])
    return found


def _enter(
    task: Callable[..., T], scored: Any, loss: Any, law: Any, key: Any, draws: Any, role: str = "sample"
) -> T:
    """`task(scored, loss, how)`, in float64 if the predictors that are `scored` ask for that."""
    check_loss(loss)
    # A law may hold frames of x and of y, so only the order of a predictor's own columns is checked.
    for points in jax.tree.leaves(law):
        check_columns([scored], points)

    def run(scored: Any, loss: Any, law: Any) -> T:
        return task(scored, loss, integration(law, loss, key, draws, role))

    # A Bayes predictor holds its law's numbers in float64, whatever precision it works in.
    own = jax.tree.map(
        lambda p: None if isinstance(p, Bayes) else p, scored, is_leaf=lambda p: isinstance(p, Bayes)
    )
    return widened(has_float64(own), run, scored, loss, law)


def _single(predictor: Any, loss: Any, how: Integration) -> Estimate:
    return expected((_as_given(predictor),), loss, how)


@on_any_mesh
def population_risk(predictor: Any, loss: Any, law: Any, *, key: Any = None, draws: Any = None) -> Estimate:
    """E loss(predictor(x), y), for (x, y) from `law`; under a law of x alone, y is None.

    A finite law gives an exact sum, and a continuous one quadrature or stratified draws. With a `key`, a
    continuous law is always drawn from, about `draws` times; with `draws`, any law is.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Joint(laws.Normal(0.0, 1.0), lambda x: laws.Normal(x, 0.5))
    >>> round(float(population_risk(lambda x: 2 * x, losses.Squared(), law).value), 4)
    1.25
    """
    return _enter(_single, predictor, loss, law, key, draws)


@on_any_mesh
def conditional_risk(
    action: Any, loss: Any, label_law: Any, *, key: Any = None, draws: Any = None
) -> Estimate:
    """E loss(action, y), for y from `label_law`, such as `law.conditional(x)`.

    >>> from jaxrisk import laws, losses
    >>> float(conditional_risk(1, losses.ZeroOne(), laws.Bernoulli(0.75)).value)
    0.25
    """
    action = (
        read_arrays(action, "action")
        if has_float64(action)
        else jax.tree.map(jnp.asarray, read_arrays(action, "action"))
    )
    return _enter(_single, _Constant(action), loss, label_law, key, draws, "label")


def member_risks(ensemble: Any, loss: Any, how: Integration) -> Any:
    """Each member's population risk, shape (K,), on the nodes that give `expected` its value."""
    count = member_count(ensemble)

    def score(first: Any, rounds: int) -> Any:
        nodes = how.block(first, rounds)
        risks = on_nodes(empirical_risks, ensemble, loss, nodes)
        if is_bare():
            return risks
        alike = range(count if is_listed(ensemble) else 1)
        return risks + sum(_guard(member(ensemble, i), loss, how, nodes) for i in alike)

    if how.order is not None:
        risks = score(0, 1)
    else:
        rounds = max(1, min(how.rounds, _BLOCK_ENTRIES // (how.size * max(how.law.extent.entries, 4))))
        firsts = np.arange(0, how.rounds, rounds, dtype=np.int32)
        shares = (np.minimum(how.rounds - firsts, rounds) / how.rounds).tolist()
        if is_bare():
            return sum(score(int(first), rounds) * share for first, share in zip(firsts, shares, strict=True))
        risks = lax.map(jax.checkpoint(lambda first: score(first, rounds)), firsts)
        risks = (risks * jnp.asarray(shares, risks.dtype)[:, None]).sum(axis=0)
    return risks if is_bare() else _with_kinks(risks, loss, how)


def best_predictor(ensemble: Any, actions: Any, loss: Any, how: Integration) -> Any:
    """The first member of least risk, or else the Bayes predictor."""
    if ensemble is not None and actions is not None:
        raise ValueError("Pass either ensemble or actions, not both.")
    if ensemble is not None:
        return member(ensemble, select_index(member_risks(ensemble, loss, how)))
    if actions is not None:
        actions = as_array(actions, "actions")
        if not actions.ndim or not len(actions):
            raise ValueError(f"actions must list at least one action, but has shape {actions.shape}.")
        if isinstance(actions, np.ndarray) and np.isnan(actions).any():
            raise ValueError("actions holds NaN.")
    return bayes_rule(loss, how.law, actions, how.key, how.rounds * how.size or DRAWS)


def rival(ensemble: Any, actions: Any, loss: Any, how: Integration) -> Any:
    """`best_predictor`, as `expected` takes it."""
    best = best_predictor(ensemble, actions, loss, how)
    return best if ensemble is None else _as_given(best)


@on_any_mesh
def bayes_predictor(
    loss: Any, law: Any, *, ensemble: Any = None, actions: Any = None, key: Any = None, draws: Any = None
) -> Any:
    """The first member of `ensemble` with the least population risk; else x ↦ the best action at x.

    That is the mean under `Squared`, a median under `Absolute`, a quantile under `Pinball`, the cheapest
    class under `ZeroOne` and `Cost`, or the first best of the given `actions`.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Finite([0, 0, 1], [2.0, 4.0, 7.0], [0.25, 0.25, 0.5])
    >>> float(bayes_predictor(losses.Squared(), law)(0))
    3.0
    """

    def task(ensemble: Any, loss: Any, how: Integration) -> Any:
        best = best_predictor(ensemble, actions, loss, how)
        if ensemble is None:
            # A loss that has no Bayes action is refused now, and so are a finite law's bad labels.
            if isinstance(best, FiniteBayes) and is_bare():
                expected((best,), loss, how)
            elif is_bare():
                _probe(best)
        return best

    return _enter(task, ensemble, loss, law, key, draws)


@compiled_light
def _probe(bayes: Bayes) -> None:
    jax.eval_shape(bayes.at, bayes.law.marginal.shapes())


@on_any_mesh
def bayes_risk(
    loss: Any, law: Any, *, ensemble: Any = None, actions: Any = None, key: Any = None, draws: Any = None
) -> Estimate:
    """The population risk of `bayes_predictor`: the least of all predictors, or within `ensemble`.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Finite([0, 0, 1], [0, 1, 1], [0.375, 0.125, 0.5])
    >>> float(bayes_risk(losses.ZeroOne(), law).value)
    0.125
    """

    def task(ensemble: Any, loss: Any, how: Integration) -> Estimate:
        return expected((rival(ensemble, actions, loss, how),), loss, how)

    return _enter(task, ensemble, loss, law, key, draws)


@on_any_mesh
def excess_risk(
    predictor: Any,
    loss: Any,
    law: Any,
    *,
    ensemble: Any = None,
    actions: Any = None,
    key: Any = None,
    draws: Any = None,
) -> Estimate:
    """`population_risk` − `bayes_risk`, on shared nodes or draws, so that most of their error cancels.

    It is undefined if either risk is +∞: a `ValueError`, or NaN when traced.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Joint(laws.Normal(0.0, 1.0), lambda x: laws.Normal(x, 0.5))
    >>> round(float(excess_risk(lambda x: 2 * x, losses.Squared(), law).value), 4)
    1.0
    """

    def task(scored: tuple, loss: Any, how: Integration) -> Estimate:
        return expected((_as_given(scored[0]), rival(scored[1], actions, loss, how)), loss, how)

    return _enter(task, (predictor, ensemble), loss, law, key, draws)


@compiled_light
def _decomposed(true: Any, seen: Any) -> tuple[Decomposition, Array]:
    # A member with a NaN risk is absent from both.
    absent = jnp.isnan(true) | jnp.isnan(seen)
    index, best = (select_index(jnp.where(absent, jnp.nan, risks)) for risks in (seen, true))
    chain = jnp.stack([true[index], seen[index], seen[best], true[best]])
    defined = jnp.isfinite(chain).all()
    finite = jnp.where(jnp.isfinite(chain), chain, 0) + _nan_unless(defined, chain)
    # Two infinite risks agree.
    apart = ~absent & (true != seen)
    deviation = jnp.abs(jnp.where(apart, seen, 0) - jnp.where(apart, true, 0)).max()
    deviation = jnp.where(absent.all(), jnp.nan, deviation)
    return Decomposition(finite[0] - finite[3], finite[:3] - finite[1:], deviation, index, best), chain


@on_any_mesh
def decompose_excess_risk(
    ensemble: Any, loss: Any, law: Any, x: Any, y: Any, *, key: Any = None, draws: Any = None
) -> Decomposition:
    """Split the excess risk of the member that `select` takes on the sample `x`, `y` into three terms.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Finite([0, 0], [0, 1], [0.25, 0.75])
    >>> parts = decompose_excess_risk([lambda x: 0, lambda x: 1], losses.ZeroOne(), law, [0], [0])
    >>> float(parts.excess), parts.terms.tolist()
    (0.5, [0.75, -1.0, 0.75])
    """

    def task(ensemble: Any, loss: Any, how: Integration) -> Decomposition:
        seen, true = empirical_risks(ensemble, loss, x, y), member_risks(ensemble, loss, how)
        parts, chain = _decomposed(true, seen)
        if is_bare():
            if (infinite := np.isinf(np.asarray(chain))).any():
                kind = "population" if infinite.argmax() in (0, 3) else "empirical"
                raise_infinite(
                    f"the {kind} risk of member {parts.index if infinite.argmax() < 2 else parts.best_index}"
                )
            # For its warning about members whose risk is NaN.
            select_index(np.where(np.isnan(true), np.nan, seen))
        return parts

    return _enter(task, ensemble, loss, law, key, draws)
