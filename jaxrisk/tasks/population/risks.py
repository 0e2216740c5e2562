"""Population risks: of one predictor, of the best one, and their difference."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.laws.base import read_arrays
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import has_float64, is_bare
from jaxrisk.tasks.population.bayes import Bayes, FiniteBayes
from jaxrisk.tasks.population.expectation import Constant, as_given, best_predictor, enter, expected, rival
from jaxrisk.tasks.population.integration import Integration
from jaxrisk.tasks.population.result import Estimate


def _single(predictor: Any, loss: Any, how: Integration) -> Estimate:
    return expected((as_given(predictor),), loss, how)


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
    return enter(_single, predictor, loss, law, key, draws)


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
    return enter(_single, Constant(action), loss, label_law, key, draws, "label")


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

    return enter(task, ensemble, loss, law, key, draws)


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

    return enter(task, ensemble, loss, law, key, draws)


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
        return expected((as_given(scored[0]), rival(scored[1], actions, loss, how)), loss, how)

    return enter(task, (predictor, ensemble), loss, law, key, draws)
