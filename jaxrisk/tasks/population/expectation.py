"""Risks under a law, from its nodes or draws, and the best predictor to compare them with."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.control import compiled
from jaxrisk.parts.ensembles import is_listed, member, member_count
from jaxrisk.parts.laws.base import NODES
from jaxrisk.parts.laws.discrete import Discrete, Finite
from jaxrisk.parts.laws.jumps import jump_guard, once_differentiable
from jaxrisk.parts.losses.base import ConvexLoss, Loss, is_sharp
from jaxrisk.parts.losses.scores import LogLoss
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.predictors import Linear, check_columns, itself
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample, check_loss
from jaxrisk.tasks.ensemble_risks import empirical_risks
from jaxrisk.tasks.population.bayes import Bayes, bayes_rule
from jaxrisk.tasks.population.integration import DRAWS, Integration, Nodes, estimate, integration
from jaxrisk.tasks.population.result import Estimate
from jaxrisk.tasks.risk import check_predictor, empirical_risk
from jaxrisk.tasks.selection import select_index

T = TypeVar("T")
# Rounds are joined into blocks of about this many numbers, for which an ensemble is scored at once.
_BLOCK_ENTRIES = 4 * NODES


class Constant(eqx.Module):
    """The predictor that takes one action everywhere."""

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
        return risk + _guard(Constant(lax.stop_gradient(actions[0])), loss, how, nodes)
    _check_rows(predictor, nodes)
    return empirical_risk(predictor, loss, x, y, weights=weights) + _guard(predictor, loss, how, nodes)


class _Own(eqx.Module):
    """A user's predictor. If it is a Bayes predictor, it may be that of another law or loss."""

    predictor: Any

    def __call__(self, x: Any) -> Any:
        return self.predictor(x)


def as_given(predictor: Any) -> Any:
    """A user's predictor, as `expected` takes it."""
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
        values = (finite[:, 0] - finite[:, 1]) * jnp.where(defined, 1, jnp.nan) + nan_unless(defined, risks)
    return estimate(how, _with_kinks(values, loss, how, predictors), jnp.abs(risks), loss, bias), risks


@jax.custom_jvp
def nan_unless(defined: Array, source: Array) -> Array:
    """0 or NaN, with the same derivative in `source`, so that an undefined value has no gradient either."""
    return jnp.where(defined, jnp.zeros((), source.dtype), jnp.nan)


nan_unless.defjvp(lambda primals, tangents: (nan_unless(*primals), nan_unless(*primals) * tangents[1].sum()))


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


def enter(
    task: Callable[..., T], scored: Any, loss: Any, law: Any, key: Any, draws: Any, role: str = "sample"
) -> T:
    """`task(scored, loss, how)`, in float64 if the predictors that are `scored` ask for that."""
    check_loss(loss)
    # A law may hold frames of x and of y, so only the order of a predictor's own columns is checked.
    for points in jax.tree.leaves(law):
        check_columns([scored], points)
    if type(law) in (Discrete, Finite) and draws is None:
        ((points, _, chances),) = padded("law", Sample(law.points, None, law.probabilities))
        law = jax.tree.unflatten(jax.tree.structure(law), jax.tree.leaves((points, chances)))

    def run(scored: Any, loss: Any, law: Any) -> T:
        return task(scored, loss, integration(law, loss, key, draws, role))

    # A Bayes predictor holds its law's numbers in float64, whatever precision it works in.
    own = jax.tree.map(
        lambda p: None if isinstance(p, Bayes) else p, scored, is_leaf=lambda p: isinstance(p, Bayes)
    )
    return widened(has_float64(own), run, scored, loss, law)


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
    return best if ensemble is None else as_given(best)
