"""The objective of a linear fit, in standardized coordinates, with its derivatives and its rounding error."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.losses.base import ConvexLoss, PiecewiseLoss
from jaxrisk.parts.matrices import add_diagonal, epsilon, totals
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.readable import Lean
from jaxrisk.parts.separable import Separable
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.design import Design
from jaxrisk.passes.products import weighted_square

MOST_PARAMETERS = 4096
"""The largest order of a square matrix that a fit forms: 134 MB in float64, and a second to factor."""

HESSIAN_ROUNDING = 32
"""The relative error of a Hessian's entries, in units of ε. One-hot columns repeat the same rounding."""

# Adding up the tiles' Hessians should cost little beside forming them, but a tile takes memory too.
_MOST_HESSIAN_ROWS = 4096
# Rounding errors, in units of ε, of an objective and of a gradient relative to the sizes of their terms.
# The gradient's is a plain sum within a tile, so rows sorted by label need the wider margin.
_OBJECTIVE_ROUNDING = 4
_GRADIENT_ROUNDING = 64
# Larger coefficients mean a narrow margin of separation, whose slope must not pass for rounding.
_CORRECTED_REACH = 256


class Point(NamedTuple):
    """Parameters, and what one pass tells about them."""

    params: Array
    risk: Array
    objective: Array
    gradient: Array
    """Of the risk and the smooth part of the penalty."""
    steepness: Array
    """The mean size of the loss's derivative."""
    rounding: Array
    """How wrong the objective may be."""

    @property
    def finite(self) -> Array:
        """Whether the objective and the gradient are."""
        return jnp.isfinite(self.objective + 0 * totals(self.gradient)[0])


class Null(NamedTuple):
    """The best model without columns, or the nearest to it that needs no search."""

    params: Array
    risk: Array
    """Not meaningful if a `Box` keeps the coefficients from 0."""
    reference: Array
    """The objective that `tol` is relative to, or 0 if that is not known."""
    curvature: Array
    """A typical second derivative of the loss."""
    offset_size: Any
    escape: Array
    """A direction, or 0, in which the intercepts alone lower the objective for ever."""
    faintness: Any = None
    """`survey.faintness`, if the loss can go flat and the proof may forgive rounding."""

    @property
    def positive_curvature(self) -> Array:
        """`curvature`, or 1 for a loss that has none."""
        return jnp.where(self.curvature > 0, self.curvature, 1)


class Problem(Lean):
    """Minimize Σ wᵢ loss(θzᵢ + offsetᵢ, labelᵢ) + penalty(θ). θ is (p,) or (k, p), any intercept last."""

    loss: ConvexLoss
    design: Design
    penalty: Separable
    null: Null
    others: tuple[Callable, ...] = ()
    """Penalties that are plain callables of the predictor."""

    def replace(self, **fields: Any) -> "Problem":
        """A problem that differs in these `fields`."""
        return dataclasses.replace(self, **fields)

    @property
    def outputs(self) -> int:
        """The number of entries in an action."""
        return math.prod(self.null.params.shape[:-1])

    @property
    def order(self) -> int:
        """The size of the Hessian. Under a quadratic loss, all outputs share one."""
        return self.design.width * (1 if self.loss.quadratic else self.outputs)

    @property
    def attains(self) -> bool:
        """Whether the kind of loss alone guarantees a minimizer."""
        return isinstance(self.loss, PiecewiseLoss)

    @property
    def free(self) -> Array:
        """Which coordinates can run to infinity at no cost in penalty."""
        penalty = self.penalty
        if not penalty.kinked:
            return penalty.l2 == 0
        return (penalty.l1 == 0) & (penalty.l2 == 0) & (jnp.isinf(penalty.lower) | jnp.isinf(penalty.upper))

    @property
    def shifting(self) -> Array:
        """For several outputs, the columns in which no `L1` or `Box` resists a shift of them all."""
        penalty = self.penalty
        return ((penalty.l1 == 0) & jnp.isinf(penalty.lower) & jnp.isinf(penalty.upper)).all(axis=0)

    @property
    def has_free_columns(self) -> Array:
        """Whether more than the intercepts are `free`."""
        return totals(self.free.astype(jnp.float32))[0] > self.outputs * self.design.intercept

    @property
    def may_separate(self) -> Any:
        """Whether a minimizer's existence is open to doubt."""
        if self.attains:
            return False
        return self.null.escape.any() | self.has_free_columns

    def predictor(self, params: Array) -> Linear:
        """`params` in the user's coordinates."""
        design = self.design
        params = design.expand(params)
        coef = params[..., : len(design.scale)] / jnp.broadcast_to(design.scale, self._coef_shape)
        return Linear(coef, params[..., -1] - matmul(coef, design.center) if design.intercept else 0.0)

    def standardize(self, coef: Array, intercept: Array) -> Array:
        """The inverse of `predictor`, for a design without a basis."""
        params = coef * jnp.broadcast_to(self.design.scale, coef.shape)
        if not self.design.intercept:
            return params
        return jnp.concatenate([params, (intercept + matmul(coef, self.design.center))[..., None]], axis=-1)

    @property
    def _coef_shape(self) -> tuple[int, ...]:
        return (*self.null.params.shape[:-1], len(self.design.scale))

    def actions(self, batch: Batch, params: Array) -> Array:
        """The actions of a tile, for `params` that `Design.expand` has given."""
        product = batch.times(params)
        return product if batch.offset is None else product + batch.offset

    def losses_and_slopes(self, actions: Array, labels: Any) -> tuple[Array, Array]:
        """Each row's loss and its derivative in the action."""
        return jax.vmap(jax.value_and_grad(self.loss.value))(actions, labels)

    def slope_bounds(self, actions: Array, labels: Any) -> tuple[Array, Array]:
        """Each row's least and greatest slope."""

        def bounds(action: Array, label: Any) -> tuple:
            return tuple(jnp.full_like(action, bound) for bound in self.loss.slopes(label, action))

        return jax.vmap(bounds)(actions, labels)

    def curvatures(self, actions: Array, labels: Any) -> tuple[Array, Array | None]:
        """Each row's Hessian in the action, as its diagonal and, if outputs interact, its `coupling`."""
        coupled = actions.ndim > 1 and not self.loss.quadratic
        coupling = jax.vmap(self.loss.coupling)(actions, labels) if coupled else None
        return jnp.maximum(jax.vmap(self.loss.curvatures)(actions, labels), 0), coupling

    def curved(self, diagonal: Array, coupling: Array | None, moves: Array) -> Array:
        """How each row's slope changes, at these `curvatures`, if its action `moves`."""
        if coupling is None:
            return diagonal * moves
        if self.loss.shift_invariant:
            # Measured from the likeliest class, no small probability is a difference of large numbers.
            moves -= jnp.take_along_axis(moves, coupling.argmax(axis=1)[:, None], axis=1)
        shared = coupling * moves
        return diagonal * moves - coupling * (shared.sum(axis=1, keepdims=True) - shared)

    def row_sums(self, batch: Batch, params: Array) -> tuple[Array, Array, Array]:
        """A tile's part of the risk, of the steepness and of the risk's gradient."""
        losses, slopes = self.losses_and_slopes(self.actions(batch, params), batch.labels)
        weights = batch.weights * batch.boost
        slopes = per_row(weights, slopes) * slopes
        # Only the size of the steepness matters, so it needs no careful sum.
        steepness = totals(jnp.abs(slopes))[0]
        return jnp.where(weights > 0, weights * losses, 0).sum(), steepness, batch.pull(slopes)

    def sums(self, params: Array) -> tuple[Array, Array, Array]:
        """The risk, the steepness and the risk's gradient."""
        expanded = self.design.expand(params)
        sums = self.design.sum(lambda batch: self.row_sums(batch, expanded), work=self.outputs)
        return sums[0], sums[1], self.design.reduce(sums[2])

    def evaluate(self, params: Array) -> Point:
        """What one pass tells."""
        return self.point(params, *self.sums(params))

    def point(self, params: Array, risk: Array, steepness: Array, gradient: Array) -> Point:
        """Add the penalty to what a pass found."""
        objective = risk + self.penalty.sharp(params)
        if "l2" in self.penalty.kinds:
            objective, gradient = (
                objective + self.penalty.smooth(params),
                gradient + 2 * self.penalty.l2 * params,
            )
        for other in self.others:
            value, change = jax.value_and_grad(lambda p, other=other: other(self.predictor(p)))(params)
            objective, gradient = objective + value, gradient + change
        rounding = (
            _OBJECTIVE_ROUNDING * epsilon(params) * (jnp.abs(objective) + steepness * self.reach(params))
        )
        return Point(params, risk, objective.astype(risk.dtype), gradient, steepness, rounding)

    def stiffness(self, point: Point) -> Array:
        """A typical curvature of the loss or, if it has none, that of a parabola as high and as steep."""
        return jnp.where(self.null.curvature > 0, self.null.curvature, point.steepness**2 / point.risk)

    def reach(self, params: Array) -> Array:
        """The size of the terms that add up to an action, to which its rounding error is proportional."""
        terms = params * jnp.broadcast_to(self.design.sizes, params.shape)
        return jnp.sqrt(totals(terms * terms)[0] / self.outputs) + self.null.offset_size

    def gradient_noise(self, point: Point, corrected: bool = False) -> Array:
        """How wrong each entry of the gradient may be. It is less once a Newton step `corrected` it."""
        slope, reach = (
            _GRADIENT_ROUNDING * point.steepness / math.sqrt(self.outputs),
            self.reach(point.params),
        )
        reach = jnp.minimum(reach, _CORRECTED_REACH) if corrected else reach
        noise = epsilon(point.params) * (slope + _OBJECTIVE_ROUNDING * self.null.curvature * reach)
        return noise * jnp.broadcast_to(self.design.sizes, point.params.shape)

    def hessian(
        self, params: Array, sampled: Any = False, dtype: Any = None, *, intercepts: bool = False
    ) -> Array:
        """The risk's Hessian, in all parameters or in the `intercepts`, with products formed in `dtype`."""
        expanded = self.design.expand(params)

        def curvatures(batch: Batch) -> tuple:
            if self.loss.quadratic:
                return jnp.full_like(batch.weights, self.loss.curvature), None
            return self.curvatures(self.actions(batch, expanded), batch.labels)

        return self.weighted_gram(curvatures, sampled, dtype, intercepts=intercepts)

    def with_shifts(self, hessian: Array, columns: Any = 1.0) -> Array:
        """Add curvature along the shifts of all classes, which a softmax cannot see, in these `columns`."""
        if not self.loss.shift_invariant:
            return hessian
        shifts = lax.stop_gradient(jnp.diagonal(hessian)).reshape(self.outputs, -1).mean(axis=0) * columns
        return hessian + jnp.tile(jnp.diag(shifts / self.outputs), (self.outputs,) * 2)

    def with_penalty(self, hessian: Array) -> Array:
        """The objective's Hessian from the risk's, made regular along shifts."""
        if self.loss.shift_invariant:
            hessian = self.with_shifts(hessian, self.shifting if self.penalty.kinked else 1.0)
        l2 = self.penalty.l2.reshape(-1, self.order)[0]
        return add_diagonal(hessian, 2 * l2) if "l2" in self.penalty.kinds else hessian

    def weighted_gram(
        self, curvatures: Callable, sampled: Any = False, dtype: Any = None, *, intercepts: bool = False
    ) -> Array:
        """Σ wᵢ hᵢ ⊗ zᵢzᵢᵀ, where `curvatures(batch)` gives each hᵢ as `Problem.curvatures` does."""
        design, dtype = self.design, dtype or self.design.dtype
        width = 1 if intercepts else design.width

        def term(batch: Batch) -> tuple:
            weights = batch.weights * batch.boost
            z = (jnp.ones((len(weights), 1)) if intercepts else design.reduce(batch.z)).astype(dtype)
            diagonal, coupling = curvatures(batch)
            if coupling is None:
                return weighted_square(z, (weights * diagonal).astype(dtype)).astype(design.dtype), None

            def outer(factors: Array) -> Array:
                return (factors.astype(dtype)[:, :, None] * z[:, None, :]).reshape(len(z), -1)

            blocks = matmul(outer(weights[:, None] * diagonal).T, z)
            return blocks.astype(design.dtype), weighted_square(
                outer(coupling), weights.astype(dtype)
            ).astype(design.dtype)

        order = self.order // design.width * width
        # Lanes with one output share the rows' outer products, and do not each hold a copy of the tile.
        work = order if order > width or design.lanes < 2 * width else 1 + width**2 // (2 * design.lanes)
        blocks, across = design.sum(
            term, sampled, work=work, fewest=min(2 * order, _MOST_HESSIAN_ROWS), dense=not intercepts
        )
        if across is None:
            return blocks
        output = jnp.arange(order) // width
        return jnp.where(output[:, None] == output[None], jnp.tile(blocks, (1, self.outputs)), -across)


def per_row(values: Array, like: Array) -> Array:
    """One number for each row, shaped to multiply actions."""
    return values[:, None] if like.ndim > 1 else values
