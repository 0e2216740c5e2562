"""The objective of `fit_model`: any predictor's empirical risk, plus penalties."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.losses.base import Loss
from jaxrisk.parts.penalties import leaf_penalties
from jaxrisk.parts.separable import Separable
from jaxrisk.passes import scoring, shuffle
from jaxrisk.passes.blocks import row_count
from jaxrisk.passes.labels import has_nan, label_marks, labels_valid
from jaxrisk.passes.rows import formula
from jaxrisk.passes.storage.base import is_stored
from jaxrisk.passes.terms import Rows, Source
from jaxrisk.passes.weights import scaled
from jaxrisk.problems.objective import GLANCE, Objective, as_number, hoisted


class Model(Objective):
    """Σ wᵢ loss(predictor(xᵢ), yᵢ) / Σ wᵢ + penalty(predictor).

    Rows need no guard against an infinite loss here, since no solver stays where there is one.
    """

    act: Any
    """`act(predictor, row)` is the row's action."""
    loss: Any
    x: Any
    y: Any
    weights: Any
    penalty: Any
    """Only its built-in terms are read."""
    callables: Any
    """The sum of the penalty's other terms, as a function of the predictor; None if there are none."""
    shown: int = eqx.field(static=True, default=0)
    """How many of x, y and weights a user's own update takes."""
    usable: Any = None
    """If given, rows with weight 0 that are scored all the same, so that their weights have derivatives."""

    @property
    def rows(self) -> int:
        return row_count(self.x)

    def hoisted(self) -> "Model":
        """The model, with the traced values that the user's functions close over as leaves."""
        predictor, action = self.whole(self.start), jax.tree.map(jnp.zeros_like, self.action())
        row, label = jax.tree.map(
            lambda a: jnp.zeros(a.shape[1:], jax.dtypes.canonicalize_dtype(a.dtype)),
            (self.x, self.y),
            is_leaf=is_stored,
        )
        return self.replace(
            act=hoisted(self.act, predictor, row),
            loss=self.loss if isinstance(self.loss, Loss) else hoisted(self.loss, action, label),
            callables=None if self.callables is None else hoisted(self.callables, predictor),
        )

    def predictor(self, params: Any) -> Callable:
        """The map from a row to its action."""
        return functools.partial(self.act, self.whole(params))

    def source(self) -> Source:
        """The rows."""
        if self.usable is None:
            return Source(self.x, self.y, scaled(self.weights, self.rows))
        weights = scaled(jnp.where(self.usable, self.weights, 0), self.rows)
        return Source(self.x, self.y, eqx.tree_at(lambda w: w.kept, weights, self.usable))

    def subset(self, count: int) -> "Model":
        """The model on `count` scattered rows, which are the same in every call."""
        zero = jnp.int32(0)
        index = shuffle.shuffled(shuffle.seeds(jax.random.key(0)), zero, zero, count, self.rows)
        x, y, shares = self.source().at(index)
        return self.replace(x=x, y=y, weights=shares if shares.ndim else None)

    def losses(self, params: Any, x: Any, y: Any) -> Array:
        """Each row's loss."""
        predictor = self.predictor(params)
        return jax.vmap(lambda row, label: formula(self.loss, predictor(row), label))(x, y)

    def term(self, rows: Rows, params: Any) -> Array:
        """These rows' part of the risk."""
        losses = self.losses(params, rows.x, rows.y)
        # An infinite loss stays so, however small its share.
        return jnp.where(jnp.isinf(losses), losses, rows.shares.astype(losses.dtype) * losses).sum()

    def estimate(self, rows: Rows, params: Any, factor: float) -> Array:
        """`factor` times `term`, which need only fail to be finite where that is +∞."""
        losses = self.losses(params, rows.x, rows.y)
        return ((factor * rows.shares).astype(losses.dtype) * losses).sum()

    def work(self) -> int:
        """The bytes per row of the largest array that scoring makes."""
        return scoring.work_bytes(lambda rows: self.losses(self.start, *rows), (self.x, self.y))

    def summer(self) -> Callable:
        source, work = self.source(), functools.cache(self.work)
        return lambda summary, width=1: source.sum(
            lambda rows: summary(functools.partial(self.term, rows)), work() * width
        )

    def arguments(self) -> tuple:
        return (self.x, self.y, self.weights)[: self.shown]

    def others(self, params: Any) -> Any:
        return 0.0 if self.callables is None else as_number(self.callables(self.whole(params)), "penalty")

    def built_in(self, dtype: Any) -> Separable:
        forms = [form.map(jnp.ravel) for form in leaf_penalties(self.penalty, self.start, dtype)]
        arrays = (
            jnp.concatenate([getattr(f, name) for f in forms]) for name in ("l1", "l2", "lower", "upper")
        )
        valid = jnp.stack([form.valid for form in forms]).all()
        return Separable(*arrays, valid, frozenset().union(*(form.kinds for form in forms)))  # type: ignore[call-arg,arg-type]

    def action(self) -> Any:
        """The shape and type of one row's action."""
        return scoring.action_like(self.predictor(self.start), self.x)

    def valid(self) -> Array:
        weights, source = scaled(self.weights, self.rows), self.source()
        # A predictor may swallow a NaN, so the risk alone would not tell.
        missing = source.sum(lambda rows: jnp.asarray(has_nan(rows.x), float), 4)
        return weights.valid & (missing == 0) & labels_valid(self.loss, self.action(), self.y, weights.kept)

    def glance(self) -> list:
        return jax.tree.leaves(self.source().at(jnp.arange(0, self.rows, -(-self.rows // GLANCE))).x)

    def for_derivative(self, params: Any, moves: Any) -> dict:
        if moves.weights is None:
            return {}
        arrays, rest = eqx.partition((self, params), eqx.is_array)
        model, params = eqx.combine(lax.stop_gradient(arrays), rest)
        predictor = eqx.Partial(model.act, model.whole(params))
        usable = jnp.isfinite(scoring.losses(predictor, model.loss, model.x, model.y, None))
        if self.y is not None:
            usable &= ~jnp.isnan(label_marks(model.loss, model.action(), model.y, None))
        return {"usable": usable}

    @property
    def penalized(self) -> bool:
        return self.penalty is not None
