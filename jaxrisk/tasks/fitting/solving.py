"""One fit from start to end, by whichever solver was asked for, and its derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.parts.control import compiled
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import Status
from jaxrisk.problems.building import Data
from jaxrisk.problems.implicit import with_derivative
from jaxrisk.problems.optimality import fit_tangent
from jaxrisk.solvers.base import Solver
from jaxrisk.solvers.driver import Limits
from jaxrisk.tasks.fitting.named import named_fit
from jaxrisk.tasks.fitting.plan import Plan
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.stages import default_fit

# The lower bound behind a named solver's gap is this much nearer the minimum than the solver must get.
_REFERENCE_MARGIN = 0.01
# Parameters are off by about √tol, so a fit that is differentiated goes on to this many ε.
_POLISHED = 32
_ROUGH = 1e-5


class Job(NamedTuple):
    """A fit whose arguments have been checked."""

    data: Data
    solver: Solver | None
    init: Linear | None
    limits: Limits
    history: int | None
    """The length of the history to keep."""
    watched: bool
    """False if the steps need no look at the objective."""


def solve(job: Job) -> Fit:
    """The fit, without derivatives."""
    data, solver, init, limits, history, watched = job
    if solver is None:
        return default_fit(data, init, limits, history)
    tol = jnp.where(limits.tol > 0, _REFERENCE_MARGIN * jnp.minimum(limits.tol, 1e-5), _rounding_tol(data))
    best = default_fit(data, None, Limits(tol, np.int32(Plan(data).default_steps)), None)
    return named_fit(solver, data, init, limits, history, best, watched)


def solve_roughly(job: Job, tol: Any = _ROUGH) -> Fit:
    """The default solver's fit, as a place to start from."""
    limits = Limits(np.asarray(tol), np.int32(Plan(job.data).default_steps))
    return _solve_anywhere(Job(job.data, None, None, limits, None, True))


def _rounding_tol(data: Data) -> float:
    return _POLISHED * float(np.finfo(float_dtype(data.x)).eps)


def polished(job: Job) -> Job:
    """The job with a tolerance that is tight enough for derivatives."""
    if Plan(job.data).sharp:
        raise ValueError(
            f"A fit under {type(job.data.loss).__name__} has no derivative: it has a kink. Use a smooth "
            "loss, such as Huber or SquaredHinge, or apply jax.lax.stop_gradient to the fit's arguments."
        )
    tol = job.limits.tol
    return job._replace(
        limits=job.limits._replace(tol=jnp.minimum(tol, _rounding_tol(job.data)).astype(jnp.result_type(tol)))
    )


def tangent(data_of: Callable[..., Data], inputs: tuple, moves: tuple, fit: Fit) -> Fit:
    """How the `fit` to `data_of(*inputs)` changes. Its gap stays still; its history gets NaN."""
    predictor, objective, risk = fit_tangent(data_of, inputs, moves, fit.predictor, fit.status == Status.OK)
    history = None if fit.history is None else objective * jnp.full_like(fit.history, jnp.nan)
    still = jax.tree.map(lambda _: None, fit)
    return still.replace(predictor=predictor, objective=objective, risk=risk, history=history)


_solve_compiled = compiled(solve, "whole")


@compiled
def _tangent(job: Job, moves: Job, fit: Fit) -> Fit:
    return tangent(lambda data: data, (job.data,), (moves.data,), fit)


def _solve_anywhere(job: Job) -> Fit:
    return solve(job) if is_bare() else _solve_compiled(job)


def solve_traced(job: Job) -> Fit:
    """The fit, with its derivatives."""
    return with_derivative(_solve_anywhere, polished, _tangent, job)
