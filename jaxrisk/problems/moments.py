"""Under a quadratic loss, one pass tells all there is to know."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.design import Batch
from jaxrisk.passes.products import half_square, mirrored
from jaxrisk.problems.linear import Point, Problem

# The rounding error of an entry of the Hessian, in units of ε.
_ENTRY_ROUNDING = 8


class Moments(Problem):
    """A problem that answers from its risk, gradient and Hessian at one `anchor`, without its rows."""

    anchor: Any = None
    risk: Any = None
    gradient: Any = None
    matrix: Any = None

    def evaluate(self, params: Array, sampled: Any = False) -> Point:
        step = params - self.anchor
        gradient = self.gradient + matmul(step, self.matrix)
        risk = jnp.maximum(self.risk + inner(self.gradient + gradient, step) / 2, 0)
        point = self.point(params, risk, jnp.sqrt(2 * self.loss.curvature * risk), gradient)
        cancelled = self.risk + matmul(step * step, jnp.diagonal(self.matrix)).sum()
        return point._replace(rounding=point.rounding + _ENTRY_ROUNDING * epsilon(params) * cancelled)

    def is_vague(self, params: Array) -> Array:
        """Whether the risk at `params` is so small a difference of moments that rows must be read again."""
        point = self.evaluate(params)
        return point.rounding > epsilon(params) ** 0.55 * point.risk

    def hessian(
        self, params: Array, sampled: Any = False, dtype: Any = None, *, intercepts: bool = False
    ) -> Array:
        return self.matrix[-1:, -1:] if intercepts else self.matrix


def summarized(problem: Problem) -> Moments:
    """`problem`, whose loss is quadratic, after its one pass."""
    design, width, curvature = problem.design, problem.design.width, problem.loss.curvature
    anchor = problem.null.params.at[..., : len(design.scale)].set(0)
    intercept = anchor[..., -1] if design.intercept else jnp.zeros(anchor.shape[:-1], design.dtype)

    def term(batch: Batch) -> tuple:
        actions = jnp.broadcast_to(intercept, (len(batch.z), *intercept.shape))
        losses, slopes = problem.losses_and_slopes(
            actions if batch.offset is None else actions + batch.offset, batch.labels
        )
        root = jnp.sqrt(batch.weights)[:, None]
        if slopes.ndim > 1:
            return (
                inner(batch.weights, losses),
                matmul(root.T * slopes.T, root * batch.z),
                half_square(root * batch.z),
            )
        # As one more column of the product, the slopes cost no second reading of the tile.
        both = half_square(
            root
            * jnp.where(
                jnp.arange(width + 1)[None] < width, jnp.pad(batch.z, ((0, 0), (0, 1))), slopes[:, None]
            )
        )
        return inner(batch.weights, losses), None, both

    risk, gradient, blocks = design.sum(term, work=problem.outputs, fewest=width // 2, dense=True)
    gram = mirrored(blocks)
    gradient, gram = (gram[-1, :-1], gram[:-1, :-1]) if gradient is None else (gradient, gram)
    parts = problem.loss, design, problem.penalty, problem.null, problem.others
    return Moments(*parts, anchor, risk, gradient, curvature * gram)
