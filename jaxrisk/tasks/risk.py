"""Actions, losses and empirical risks of given predictors."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.columns import names_of, raise_for_missing
from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.ensembles import member
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.predictors import Linear, check_columns
from jaxrisk.passes import scoring
from jaxrisk.passes.blocks import compiled_if_whole, row_count
from jaxrisk.passes.labels import labels_valid
from jaxrisk.passes.rows import Summary, nan_where
from jaxrisk.passes.storage.placement import for_products
from jaxrisk.passes.weights import Weights, scaled
from jaxrisk.tasks.boundary.faults import raise_for_sample
from jaxrisk.tasks.boundary.padding import padded, unpadded
from jaxrisk.tasks.boundary.sample import Sample, narrowed, read_rows, read_sample

# A removed row may hold a number that overflows when JAX narrows it.
_quietly = np.errstate(over="ignore")


def check_predictor(predictor: Any) -> None:
    """Refuse what cannot be called on a row."""
    if not callable(predictor) or isinstance(predictor, type):
        hint = " Pass its .predictor." if hasattr(predictor, "predictor") else ""
        raise TypeError(f"A predictor must be callable on one row, but got {type(predictor).__name__}.{hint}")


def ready_for(predictor: Any, sample: Sample) -> Sample:
    """The sample as a pass of this predictor or ensemble takes it, in JAX's present mode."""
    check_columns(predictor, sample.x)
    ready = narrowed(sample, x_as_float=isinstance(predictor, Linear))
    return ready._replace(x=for_products(ready.x)) if type(predictor) is Linear else ready


@compiled_if_whole
def _actions(x: Any, predictor: Any) -> Any:
    return scoring.actions(predictor, x)


@on_any_mesh
def predict(predictor: Any, x: Any) -> Any:
    """The predictor's action for each row of `x`.

    >>> predict(Linear([2.0], 1.0), [[0], [1]]).tolist()
    [1.0, 3.0]
    """
    check_predictor(predictor)
    x = read_rows(x, matrix=isinstance(predictor, Linear))
    (sample,) = padded("predict", Sample(x, None, None))

    def run(predictor: Any) -> Any:
        return _actions(ready_for(predictor, sample).x, predictor)

    actions = widened(has_float64(predictor), run, predictor)
    actions = actions if sample.x is x else unpadded(actions, row_count(x))
    # A predictor of the user's own may know what to do with a missing value.
    if names_of(x) and is_bare() and any(np.isnan(a).any() for a in jax.tree.leaves(actions)):
        raise_for_missing(x)
    return actions


_scaled = compiled_light(scaled)


def _weights(loss: Any, action: Any, y: Any, weights: Any, count: int) -> Weights:
    """Scaled weights, whose `valid` covers the labels too."""
    found = _scaled(weights, count)
    valid = found.valid & labels_valid(loss, action, y, found.kept)
    # With no row kept, nothing would carry the NaN to the derivatives.
    kept = None if found.kept is None else found.kept | ~found.valid
    return Weights(found.shares, kept, found.total, valid)


@jax.jit
def mean_of_sum(total: Array, weights: Weights) -> tuple[Array, Array]:
    """Risks from sums, and which of them are NaN through a fault that is not the predictor's own."""
    divisor = jnp.where(weights.valid, weights.total, jnp.nan).astype(total.dtype)
    return _divide(total, divisor), ~weights.valid | (total == -jnp.inf)


@jax.custom_jvp
def _divide(total: Array, divisor: Array) -> Array:
    # The division may round the mean of the largest finite losses up to +∞.
    mean = jnp.where(
        total == jnp.inf, total * divisor, jnp.minimum(total / divisor, jnp.finfo(total.dtype).max)
    )
    return jnp.where(total == -jnp.inf, jnp.nan, mean)


_divide.defjvp(lambda primals, tangents: (_divide(*primals), tangents[0] / primals[1]))


@compiled_if_whole
def _score(
    sample: Sample, predictor: Any, loss: Any, stacked: bool, summary: tuple | None
) -> tuple[Array, Array]:
    x, y, _ = sample
    if stacked:
        arrays, rest = eqx.partition(predictor, eqx.is_array)
        action = scoring.action_like(eqx.combine(jax.tree.map(lambda a: a[0], arrays), rest), x)
    else:
        action = scoring.action_like(predictor, x)
    weights = _weights(loss, action, y, sample.weights, row_count(x))
    if isinstance(predictor, Linear):
        coef = nan_where(~weights.valid, jnp.asarray(predictor.coef))
        predictor = eqx.tree_at(lambda p: p.coef, predictor, coef)
    weighted = scoring.weighted_sums if stacked else scoring.weighted_sum
    if summary is None:
        return mean_of_sum(weighted(predictor, loss, x, y, weights.shares, weights.kept), weights)
    sums = weighted(predictor, Summary(loss, summary[0]), x, (y, summary[1]), weights.shares, weights.kept)
    return jnp.where(weights.valid & (sums == -jnp.inf), sums, mean_of_sum(sums, weights)[0]), ~weights.valid


def scored_risk(
    predictor: Any,
    loss: Any,
    sample: Sample,
    *,
    stacked: bool,
    in_ensemble: bool,
    summary: tuple | None = None,
) -> Any:
    """The risk of one predictor, or the risks of a stacked ensemble, in the precision that it asks for."""

    @_quietly
    def run(predictor: Any, loss: Any, summary: tuple | None) -> Array:
        risks, faulty = _score(ready_for(predictor, sample), predictor, loss, stacked, summary)
        if is_bare() and np.isnan(on_host(risks)).any():
            faulty = on_host(faulty)
            culprit = member(predictor, int(np.argmax(faulty))) if stacked else predictor
            explain_nan(culprit, loss, sample, blame_loss=np.any(faulty) or not in_ensemble)
        return risks

    return widened(has_float64(predictor), run, predictor, loss, summary)


def explain_nan(predictor: Any, loss: Any, sample: Sample, *, blame_loss: Any) -> None:
    """Raise, unless it is the predictor that gives NaN on valid data."""
    checked = narrowed(sample, x_as_float=isinstance(predictor, Linear))._replace(weights=sample.weights)
    raise_for_sample(loss, scoring.action_like(predictor, checked.x), checked)
    if not blame_loss:
        return
    values = on_host(_losses(ready_for(predictor, sample), predictor, loss)[0])
    if (values == -np.inf).any():
        raise ValueError(f"The loss is -inf in row {values.argmin()}, but a loss must be above -inf.")
    row = int(np.isnan(values).argmax())
    action = predict(predictor, jax.tree.map(lambda a: on_host(a[row : row + 1]), checked.x))
    if np.isnan(values[row]) and all(np.isfinite(a).all() for a in jax.tree.leaves(action)):
        action = jax.tree.map(lambda a: a[0].tolist(), action)
        raise ValueError(
            f"The loss is NaN in row {row}: its label or the action {action} is outside its domain."
        )


def _losses(sample: Sample, predictor: Any, loss: Any) -> tuple[Array, Array]:
    x, y, _ = sample
    weights = _weights(loss, scoring.action_like(predictor, x), y, sample.weights, row_count(x))
    return scoring.losses(predictor, loss, x, y, weights.kept), weights.valid


@compiled_if_whole
def _checked_losses(sample: Sample, predictor: Any, loss: Any) -> tuple[Array, Array]:
    values, valid = _losses(sample, predictor, loss)
    values = values * jnp.where(valid & (values != -jnp.inf), 1, jnp.nan)
    return values, jnp.isnan(values).any()


@on_any_mesh
def row_losses(predictor: Any, loss: Callable, x: Any, y: Any, *, weights: Any = None) -> Any:
    """Each row's loss, shape (n,): not weighted, but 0 where the weight is 0.

    >>> from jaxrisk.losses import Squared
    >>> row_losses(Linear([1.0]), Squared(), [[1], [2], [3]], [0, 0, 0], weights=[5, 0, 1]).tolist()
    [1.0, 0.0, 9.0]
    """
    check_predictor(predictor)
    given = read_sample(loss, x, y, weights, matrix=isinstance(predictor, Linear))
    (sample,) = padded("losses", given)

    @_quietly
    def run(predictor: Any, loss: Any) -> Array:
        values, spoiled = _checked_losses(ready_for(predictor, sample), predictor, loss)
        if is_bare() and on_host(spoiled):
            explain_nan(predictor, loss, sample, blame_loss=True)
        return values

    values = widened(has_float64(predictor), run, predictor, loss)
    return values if sample is given else unpadded(values, row_count(given.x))


@on_any_mesh
def empirical_risk(predictor: Any, loss: Callable, x: Any, y: Any, *, weights: Any = None) -> Any:
    """Σ wᵢ loss(predictor(xᵢ), yᵢ) / Σ wᵢ over the rows with wᵢ > 0.

    One infinite loss makes it +∞, and adds nothing to its derivatives. Bad values raise `ValueError`
    in a bare call, and give NaN under a transformation.

    >>> from jaxrisk.losses import Squared
    >>> float(empirical_risk(Linear([1.0]), Squared(), [[1], [np.nan], [2]], [0, 0, 0], weights=[1, 0, 1]))
    2.5
    """
    check_predictor(predictor)
    sample = read_sample(loss, x, y, weights, matrix=isinstance(predictor, Linear))
    (sample,) = padded("risk", sample)
    return scored_risk(predictor, loss, sample, stacked=False, in_ensemble=False)
