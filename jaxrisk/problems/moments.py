"""Under a quadratic loss, one pass tells all there is to know."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.batch import Batch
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

    def evaluate(self, params: Array) -> Point:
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


def _anchor(problem: Problem) -> Array:
    return problem.null.params.at[..., : len(problem.design.scale)].set(0)


def moment_sums(problem: Problem) -> tuple:
    """The one pass: the risk without coefficients, its gradient and the columns' means, and the products."""
    design, anchor = problem.design, _anchor(problem)
    intercept = anchor[..., -1] if design.intercept else jnp.zeros(anchor.shape[:-1], design.dtype)

    def term(batch: Batch) -> tuple:
        actions = jnp.broadcast_to(intercept, (len(batch.z), *intercept.shape))
        losses, slopes = problem.losses_and_slopes(
            actions if batch.offset is None else actions + batch.offset, batch.labels
        )
        root = jnp.sqrt(batch.weights)
        rows = batch._replace(z=root[:, None] * batch.z, ones=None if batch.ones is None else root)
        # A CPU adds a vector's products one by one, which in float32 can lose three digits. Not a matrix's.
        edges = jnp.concatenate([slopes.reshape(len(root), -1), jnp.ones_like(root)[:, None]], axis=1)
        gram = half_square(rows.z, cached=design.portion is not None)
        return (batch.weights * losses).sum(), rows.pull(root[:, None] * edges), gram

    return design.sum(term, work=problem.outputs, fewest=design.width // 2, dense=True, padded=False)


def summarized(problem: Problem, sums: tuple | None = None) -> Moments:
    """`problem`, whose loss is quadratic, after its one pass, or with that pass's `sums`."""
    risk, edges, blocks = sums or moment_sums(problem)
    gram, gradient, border = mirrored(blocks), edges[:-1].reshape(problem.null.params.shape), edges[-1]
    if len(gram) < len(border):
        last = jnp.arange(len(border)) == len(gram)
        gram = jnp.where(
            last[None], border[:, None], jnp.where(last[:, None], border[None], jnp.pad(gram, (0, 1)))
        )
    parts = problem.loss, problem.design, problem.penalty, problem.null, problem.others
    return Moments(*parts, _anchor(problem), risk, gradient, problem.loss.curvature * gram)
