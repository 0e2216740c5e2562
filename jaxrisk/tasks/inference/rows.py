"""What single rows do to a fit: `influence` and `leave_one_out_risk`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.precision import einsum, matmul
from jaxrisk.passes.batch import Batch
from jaxrisk.problems.optimality import held
from jaxrisk.tasks.boundary.padding import unpadded
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.fitting.request import Options, check_metric, enter
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.inference.minimum import Minimum, answer


def _influence(minimum: Minimum) -> Array:
    problem, to_user = minimum.problem, minimum.to_user()
    # Weights are divided by their sum, so more of one row is less of the mean row.
    mean = -(minimum.half * (2 * problem.penalty.l2 * minimum.params).reshape(1, problem.outputs, -1)).sum(
        axis=(1, 2)
    )

    def change(batch: Batch) -> Array:
        changes = matmul(mean[None] - minimum.scores(batch), to_user) / minimum.total
        return changes if batch.values is None else jnp.where(batch.values[:, None], changes, 0)

    design = problem.design.replace(values=problem.design.kept)
    return design.map(change, work=minimum.work, dense=True) * jnp.where(
        minimum.inverse.rank == problem.design.width, 1, jnp.nan
    )


def _answer_by_row(loss: Any, sample: Sample, *arguments: Any) -> Any:
    return unpadded(answer(loss, sample, *arguments), sample.x.shape[0])


def _leave_one_out_risk(minimum: Minimum, metric: Callable | None) -> Array:
    problem = minimum.problem
    design = problem.design.replace(values=jnp.broadcast_to(problem.design.weights, problem.design.count))

    def term(batch: Batch) -> Array:
        actions, slopes, spread = minimum.rows(batch)
        reach = batch.values[:, None, None] * einsum("ikq,ilq->ikl", spread, spread)
        hessians = jax.vmap(jax.hessian(problem.loss.value))(actions, batch.labels).reshape(reach.shape)
        rest = jnp.eye(problem.outputs, dtype=reach.dtype)[None] - einsum("ikl,ilm->ikm", hessians, reach)
        if problem.outputs == 1:
            left, moves = rest[:, 0, 0], reach[:, 0] * slopes / rest[:, 0]
        else:
            left, moves = (
                jnp.linalg.det(held(rest)),
                einsum("ikl,il->ik", reach, jnp.linalg.solve(rest, slopes[:, :, None])[:, :, 0]),
            )
        losses = jax.vmap(metric or problem.loss.value)(actions + moves.reshape(actions.shape), batch.labels)
        # A row that alone determines a parameter leaves nothing to predict it from.
        losses = jnp.where(left > 64 * (minimum.inverse.error + epsilon(left)), losses.reshape(-1), jnp.nan)
        return jnp.where(batch.weights > 0, batch.weights * losses, 0).sum()

    return design.sum(term, work=minimum.work, dense=True)


def influence(
    fit: Fit,
    loss: Any,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    penalty: Any = None,
    intercept: bool = True,
) -> Any:
    """The parameters' derivative in each row's weight: (n, parameters), ordered as in `covariance`.

    >>> import numpy as np
    >>> import jaxrisk as jxr
    >>> sample = jxr.losses.Squared(), np.zeros((2, 0)), [1, 3]
    >>> influence(jxr.fit_linear(*sample), *sample).round(6).tolist()
    [[-0.5], [0.5]]
    """
    undefined = (
        "Some columns are redundant, so the parameters have no derivative. Drop them, or add an L2 penalty."
    )
    options = Options(offset, penalty, intercept)
    return enter(_answer_by_row, loss, x, y, weights, options, fit, _influence, (), undefined)


def leave_one_out_risk(
    fit: Fit,
    loss: Any,
    x: Any,
    y: Any,
    *,
    metric: Any = None,
    weights: Any = None,
    offset: Any = None,
    penalty: Any = None,
    intercept: bool = True,
) -> Any:
    """The risk when each row is scored by the fit without it, under `metric` or else under `loss`.

    Each such fit is one Newton step from `fit`, with strength × Σw held fixed, which is exact for ridge.

    >>> import numpy as np
    >>> import jaxrisk as jxr
    >>> sample = jxr.losses.Squared(), np.zeros((2, 0)), [1, 3]
    >>> round(float(leave_one_out_risk(jxr.fit_linear(*sample), *sample)), 6)
    4.0
    """
    check_metric(metric)
    undefined = "Some row alone determines a parameter, so no other predicts it. Add an L2 penalty."
    return enter(
        answer,
        loss,
        x,
        y,
        weights,
        Options(offset, penalty, intercept),
        fit,
        _leave_one_out_risk,
        (metric,),
        undefined,
    )
