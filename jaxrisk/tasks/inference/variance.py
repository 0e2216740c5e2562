"""`covariance` and `standard_errors`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.precision import matmul
from jaxrisk.parts.predictors import Linear
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.products import weighted_square
from jaxrisk.problems.inverse import whitened_inverse
from jaxrisk.tasks.fitting.request import Options, enter
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.inference.minimum import Minimum, answer


def _with_dispersion(minimum: Minimum, information: float, frequency: bool) -> tuple[Minimum, Array]:
    """The minimum with the expected Hessian, and Pearson's estimate of the dispersion times Σw."""
    problem, design = minimum.problem, minimum.problem.design

    def term(batch: Batch) -> Array:
        slopes = problem.losses_and_slopes(problem.actions(batch, minimum.params), batch.labels)[1]
        return weighted_square(slopes.reshape(len(slopes), -1), batch.weights)

    expected = minimum
    if not problem.loss.quadratic:
        expected = minimum._replace(inverse=whitened_inverse(problem, minimum.params, information))
    rows = (
        minimum.total
        if frequency or design.weights.ndim == 0
        else (design.weights > 0).sum(dtype=design.dtype)
    )
    freedom = jnp.where(
        rows > expected.inverse.rank, rows - expected.inverse.rank.astype(design.dtype), jnp.nan
    )
    return expected, design.sum(term, work=problem.outputs) * minimum.total / (freedom * information)


def _covariance(minimum: Minimum, kind: str, frequency: bool) -> Array:
    problem = minimum.problem
    if kind == "sandwich":

        def term(batch: Batch) -> Array:
            weights = batch.weights
            return weighted_square(
                minimum.scores(batch), weights / minimum.total if frequency else weights * batch.values
            )

        design = problem.design.replace(values=problem.design.weights)
        middle = design.sum(term, work=minimum.work, fewest=minimum.params.size, dense=True)
    else:
        dispersion = None
        if problem.loss.information is not None:
            minimum, dispersion = _with_dispersion(minimum, problem.loss.information, frequency)
        # The risk's Hessian is the objective's, which W makes the identity, less the penalty's.
        half = minimum.half.reshape(minimum.params.size, -1)
        middle = (
            jnp.eye(len(half), dtype=half.dtype)
            - matmul(half * 2 * problem.penalty.l2.reshape(1, -1), half.T)
        ) / minimum.total
        if dispersion is not None:
            middle = jnp.kron(dispersion, middle[: problem.design.width, : problem.design.width])
    to_user = minimum.to_user()
    covariance = matmul(to_user.T, matmul(middle, to_user))
    return (covariance + covariance.T) / 2


def _standard_errors(minimum: Minimum, kind: str, frequency: bool) -> Linear:
    errors = jnp.sqrt(jnp.maximum(jnp.diagonal(_covariance(minimum, kind, frequency)), 0)).reshape(
        minimum.params.shape
    )
    return Linear(errors[..., 1:], errors[..., 0]) if minimum.problem.design.intercept else Linear(errors)


def _ask_variance(
    question: Callable,
    fit: Fit,
    loss: Any,
    x: Any,
    y: Any,
    kind: str,
    frequency: bool,
    weights: Any,
    options: Options,
) -> Any:
    if kind not in ("sandwich", "model"):
        raise ValueError(f'kind must be "sandwich" or "model", but is {kind!r}.')
    undefined = "There are no more rows than parameters, so the dispersion cannot be estimated."
    return enter(answer, loss, x, y, weights, options, fit, question, (kind, bool(frequency)), undefined)


def covariance(
    fit: Fit,
    loss: Any,
    x: Any,
    y: Any,
    *,
    kind: str = "sandwich",
    frequency: bool = False,
    weights: Any = None,
    offset: Any = None,
    penalty: Any = None,
    intercept: bool = True,
) -> Any:
    """The asymptotic covariance of a smooth fit's parameters: for each output, the intercept and then `coef`.

    Pass the arguments that the fit was made with. `"sandwich"` is H⁻¹(Σwᵢ²gᵢgᵢᵀ)H⁻¹/(Σw)², for the
    objective's Hessian H and the rows' gradients gᵢ; with `frequency`, a weight counts that many rows and
    enters the sum once. `"model"` trusts the likelihood, and estimates the dispersion of `Squared` and
    `Gamma`.

    >>> import numpy as np
    >>> import jaxrisk as jxr
    >>> sample = jxr.losses.Squared(), np.zeros((4, 0)), [1, 1, 3, 3]
    >>> covariance(jxr.fit_linear(*sample), *sample).round(6).tolist()
    [[0.25]]
    """
    return _ask_variance(
        _covariance, fit, loss, x, y, kind, frequency, weights, Options(offset, penalty, intercept)
    )


def standard_errors(
    fit: Fit,
    loss: Any,
    x: Any,
    y: Any,
    *,
    kind: str = "sandwich",
    frequency: bool = False,
    weights: Any = None,
    offset: Any = None,
    penalty: Any = None,
    intercept: bool = True,
) -> Linear:
    """The square roots of the diagonal of `covariance`, as a `Linear`.

    >>> import numpy as np
    >>> import jaxrisk as jxr
    >>> sample = jxr.losses.Squared(), np.zeros((4, 0)), [1, 1, 3, 3]
    >>> round(float(standard_errors(jxr.fit_linear(*sample), *sample).intercept), 6)
    0.5
    """
    return _ask_variance(
        _standard_errors, fit, loss, x, y, kind, frequency, weights, Options(offset, penalty, intercept)
    )
