"""The losses of a tile's rows, with derivatives that infinite and removed rows cannot poison."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxrisk.parts.losses.base import Loss
from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.predictors import Linear
from jaxrisk.passes.labels import has_nan


def _only_where(wanted: Array, value: Array) -> Array:
    """`value`, with a derivative only where `wanted`. Selecting drops a NaN that a factor 0 would keep."""
    return jnp.where(wanted, value, lax.stop_gradient(value))


@eqx.filter_custom_jvp
def _guarded(loss: Any, action: Any, label: Any, kept: Array | None, spoiled: Array) -> Array:
    """`loss(action, label)`. Its derivative is 0 if it is +∞ or not kept, and NaN if it is invalid."""
    return loss(action, label)


@_guarded.def_jvp
def _guarded_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    loss, action, label, kept, spoiled = primals
    value = jnp.where(spoiled, jnp.nan, lax.stop_gradient(loss(action, label)))
    wanted = value != jnp.inf
    wanted = wanted if kept is None else wanted & kept
    structure: Any
    leaves, structure = jax.tree.flatten(primals, is_leaf=lambda leaf: leaf is None)
    moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangents)) if t is not None}

    def gated(values: dict) -> Array:
        # The loss's own parameters, closed over or not, are guarded like its arguments.
        inputs = [_only_where(wanted, values[i]) if i in values else leaf for i, leaf in enumerate(leaves)]
        loss, action, label, *_ = jax.tree.unflatten(structure, inputs)
        return _only_where(wanted, loss(action, label))

    result, change = jax.jvp(gated, ({i: leaves[i] for i in moving},), (moving,))
    # Flat and piecewise losses drop a NaN from their derivatives, so it gets a path of its own.
    moved = jnp.where(wanted, sum(t.sum().astype(result.dtype) for t in moving.values()), 0)
    return result, change + moved * jnp.where(~wanted | (value > -jnp.inf), 0, jnp.nan)


@jax.custom_jvp
def nan_where(spoiled: Array, value: Array) -> Array:
    """NaN where `spoiled`, leaving derivatives as they are: a 0 there would pass for an answer."""
    return jnp.where(spoiled, jnp.nan, value)


@nan_where.defjvp
def _nan_where_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    result = nan_where(*primals)
    # Inside `shard_map`, the factor lets the tangent vary between devices as `spoiled` does.
    return result, tangents[1] * jnp.ones_like(result)


@jax.custom_jvp
def with_derivative_of(value: Array, twin: Array) -> Array:
    """`value`, with the derivative of an equal `twin`. Unless that is asked for, the twin is dead code."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


def formula(loss: Any, action: Any, label: Any) -> Array:
    """One row's loss, with no check of its values and no guard on its derivatives."""
    value = jnp.asarray(
        loss.value(*loss.read(action, label)) if isinstance(loss, Loss) else loss(action, label)
    )
    if value.size != 1:
        raise ValueError(f"A loss must give one number for a row, but gave shape {value.shape}.")
    return value.reshape(()).astype(float_dtype(value, *jax.tree.leaves(action)))


class Summary(eqx.Module):
    """Takes a loss's place in a pass, which then sums each of `terms(losses, shares)`, along a last axis.

    Its labels are pairs: the label, and a baseline to subtract from the loss, or None.
    """

    loss: Any
    terms: Any

    def __call__(self, action: Any, labels: tuple) -> Array:
        value = formula(self.loss, action, labels[0])
        return value if labels[1] is None else value - labels[1].astype(value.dtype)


def tile_losses(
    predictor: Any, loss: Any, x: Any, y: Any, kept: Array | None = None, factor: Any = None, bad: Any = None
) -> Array:
    """Each row's loss, times one `factor`; NaN if the row is `bad`, or it or its action holds a NaN.

    Labels go unchecked. Without a `predictor`, the rows are the actions.
    """

    def score(row: Any, label: Any, counts: Array | None, bad: Array | None) -> Array:
        action = jax.tree.map(jnp.asarray, row if predictor is None else predictor(row))
        closed = eqx.filter_closure_convert(lambda a, b: formula(loss, a, b), action, label)
        # A linear predictor hands every NaN in the row on to its action. Others may swallow one.
        spoiled = False if predictor is None or type(predictor) is Linear else has_nan(row)
        spoiled |= False if isinstance(loss, Loss) and loss.keeps_nan else has_nan(action)
        spoiled = jnp.asarray(spoiled if bad is None else spoiled | bad)
        value = _guarded(closed, action, label, counts, spoiled)
        # Ending on a select keeps the formula in one kernel. XLA would pull trailing arithmetic into
        # the sum that follows, and write out each of its operands.
        return nan_where(spoiled, value if factor is None else factor.astype(value.dtype) * value)

    return jax.vmap(score)(x, y, kept, bad)


def replace_removed(rows: Any, kept: Array | None, spare: Any) -> Any:
    """`rows`, with the one row `spare`, if there is one, standing in for those that are not kept.

    Masking the loss would not do: 0 × NaN reaches shared parameters. Nor would zeros, at which a
    predictor may have no derivative.
    """
    if kept is None or spare is None:
        return rows

    def replace(array: Array, row: Array) -> Array:
        mask = kept.reshape(kept.shape + (1,) * (array.ndim - 1))
        return jnp.where(mask, array, lax.stop_gradient(row)[None])

    return jax.tree.map(replace, rows, spare)


@jax.custom_jvp
def weigh(shares: Array, losses: Array, kept: Array, given: Array) -> Array:
    """shares × losses where `kept`, else 0. An infinite loss stays so, however small its share.

    The derivative in a share of 0 is the row's `given` loss, if that is finite, so that a learned weight
    can come back. Unless weights are differentiated, `given` is never computed.
    """
    return jnp.where(kept, jnp.where(jnp.isinf(losses), losses, shares * losses), 0)


def _weigh_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    shares, losses, kept, given = primals
    change = jnp.zeros_like(losses)
    if not isinstance(tangents[1], SymbolicZero):
        change += shares * tangents[1]
    if not isinstance(tangents[0], SymbolicZero):
        partial = jnp.where(kept, losses, jnp.where(jnp.isnan(given), 0, given))
        change += tangents[0] * jnp.where(jnp.isinf(partial), 0, partial)
    return weigh(*primals), change


weigh.defjvp(_weigh_jvp, symbolic_zeros=True)


@jax.custom_jvp
def among_finite(total: Array, finite_total: Array, finite_share: Array) -> Array:
    """`total`, whose derivative in the weights is as if only the rows with a finite loss were there.

    Otherwise the weight of any other row would dilute the mean. The last two arguments sum terms and
    shares over the finite rows; unless weights are differentiated, they are never computed.
    """
    return total


def _among_finite_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    total, finite_total, share = primals
    share = jnp.where(share == 0, 1, share)
    undiluted = lax.stop_gradient(share) / share
    if isinstance(tangents[2], SymbolicZero):
        return among_finite(*primals), tangents[0] * with_derivative_of(jnp.ones_like(share), undiluted)
    change = tangents[0] - finite_total / share * tangents[2]
    return among_finite(*primals), change * jnp.where(total > -jnp.inf, undiluted, jnp.nan)


among_finite.defjvp(_among_finite_jvp, symbolic_zeros=True)
