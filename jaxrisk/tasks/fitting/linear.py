"""`fit_linear`."""

from typing import Any

import numpy as np

from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.status import Status
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.fitting.report import report, trimmed
from jaxrisk.tasks.fitting.request import Options, enter, read_job
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.solving import solve
from jaxrisk.tasks.fitting.substitute import traced_solver


def _fit(loss: Any, sample: Sample, options: Options, ranked: bool = True) -> Fit:
    rows, offset = padded("fit", sample, options.offset)
    job = read_job(loss, rows, options._replace(offset=offset))
    job = job if ranked else job._replace(data=job.data._replace(ranked=False))
    if not is_bare():
        return traced_solver()(job)
    fit = solve(job)
    if np.asarray(fit.status) != Status.OK:
        report(fit, job.data, rows, job.limits.tol)
    return trimmed(fit)


def fit_unranked(loss: Any, x: Any, y: Any, *, weights: Any, **options: Any) -> Fit:
    """`fit_linear`, without the work of finding its `rank`."""
    return enter(_fit, loss, x, y, weights, Options.of(options), False)


def fit_linear(
    loss: Any,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    penalty: Any = None,
    intercept: bool = True,
    solver: Any = None,
    init: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool = False,
    progress: bool = False,
) -> Fit:
    """Minimize Σ wᵢ loss(coef·xᵢ + intercept + offsetᵢ, yᵢ) / Σ wᵢ + penalty(coef), and prove how nearly.

    `x` is (n, d) and needs no scaling; `weights` is (n,); `offset` has one action for each row. The fit
    stops once its gap is at most `tol` (1e-10 in float64, 1e-5 in float32) times the objective of the best
    intercept. With `tol=0` it takes exactly `max_steps` steps. `init` is a `Linear` to start from.
    `progress=True` shows a bar during a bare call.

    >>> from jaxrisk.losses import Logistic
    >>> fit = fit_linear(Logistic(), [[0], [1], [2], [3]], [0, 1, 0, 1])
    >>> fit.predictor.coef.round(4).tolist(), bool(fit.gap < 1e-10), Status(fit.status).name
    ([0.9082], True, 'OK')
    """
    options = Options(offset, penalty, intercept, solver, init, tol, max_steps, history, progress)
    return enter(_fit, loss, x, y, weights, options)
