"""The options that `minimize` and `fit_model` share, and what a bare call says about its result."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.settings import is_nonnegative, setting
from jaxrisk.parts.status import Status
from jaxrisk.problems.objective import Objective, hoisted
from jaxrisk.solvers.base import Solver
from jaxrisk.solvers.driver import Limits
from jaxrisk.solvers.named.majorization import MM
from jaxrisk.tasks.boundary.report import warn
from jaxrisk.tasks.fitting.request import read_max_steps


class Job(NamedTuple):
    """A run whose arguments have been checked."""

    objective: Any
    """An `Objective`; with a `batch_size`, a `Model`."""
    solver: Any
    """None or a `Solver`; with a `batch_size`, None or an `Optax`."""
    limits: Limits
    history: int | None
    """The length of the history to keep."""
    judged: bool
    """False if `tol` is known to be 0."""
    batch_size: Any = None
    key: Any = None
    polished: bool = False
    """Whether the result is to be differentiated."""


class Reached(NamedTuple):
    """Where a run ended."""

    params: Any
    objective: Any
    risk: Any
    status: Any
    steps: Any
    passes: Any
    history: Any
    smooth: Any
    """For a polished run, whether it ended `OK` and at no kink of the objective's own."""
    blind: Any
    """Whether a column of the data lies too far from 0 for any verdict."""


def read_job(objective: Objective, solver: Any, tol: Any, max_steps: Any, history: Any, steps: int) -> Job:
    """Check the options. `steps` is the default of `max_steps`."""
    if solver is not None and not isinstance(solver, Solver):
        hint = "Wrap it as jxr.solvers.Optax(optimizer)" if hasattr(solver, "update") else "Pass an instance"
        found = f"the class {solver.__name__}" if isinstance(solver, type) else type(solver).__name__
        raise TypeError(f"solver must be None or one of jxr.solvers, but is {found}. {hint}.")
    if isinstance(solver, MM):
        solver = MM(hoisted(solver.update, objective.whole(objective.start), *objective.arguments()))
    if tol is None:
        tol = 1e-10 if all(float_dtype(a) == np.float64 for a in jax.tree.leaves(objective.start)) else 1e-5
    tol = setting(tol, "tol", is_nonnegative, "a finite number >= 0")
    max_steps = read_max_steps(max_steps, steps, static=bool(history))
    judged = isinstance(tol, jax.core.Tracer) or bool(np.asarray(tol) > 0)
    return Job(objective, solver, Limits(tol, max_steps), int(max_steps) + 1 if history else None, judged)


def _stalled(job: Job, blind: Any) -> str:
    if blind:
        return (
            "A column of the data varies so little for its size, as a timestamp may, that rounding hides the "
            "way to the minimum. Subtract its mean, or use fit_linear, which does."
        )
    if job.solver is None and job.batch_size is None:
        return (
            "No step lowers the objective, yet the point is not stationary. The objective may have a kink "
            "there, no minimum, or a wrong gradient. If it is smooth, center any column of the data that "
            "lies far from 0, such as a timestamp, rescale the parameters, or use float64."
        )
    if isinstance(job.solver, MM):
        return "The update raised the objective or stood still, at no stationary point. Check its majorizer."
    return (
        "The solver diverged or stood still, short of a stationary point. "
        "Check its step size, or that its bound holds."
    )


def reported(reached: Reached, job: Job) -> Reached:
    """A bare run's result, with a history that ends at its last step. Any status but `OK` warns or raises."""
    status, steps = Status(int(reached.status)), int(reached.steps)
    if status == Status.INVALID:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(job.objective.start)):
            raise ValueError("The starting parameters hold NaN or an infinity.")
        raise ValueError(
            "At the starting point the objective is NaN or -inf, or its gradient is not finite. Check the "
            "data, and start where the objective has a derivative: a norm or a square root has none at 0."
        )
    remedy = "Raise max_steps or tol; tol=0 takes max_steps steps without this warning."
    causes = {
        Status.INFINITE: "The objective is +inf at the starting point. Start where it is finite.",
        Status.MAX_STEPS: f"No stationary point was reached in {steps} steps. {remedy}",
        Status.STALLED: f"{_stalled(job, reached.blind)} The best parameters are kept.",
    }
    if status != Status.OK and (job.judged or status != Status.MAX_STEPS):
        warn(f"{causes[status]} (objective {float(reached.objective):.6g}, status {status.name})")
    if reached.history is None:
        return reached
    return reached._replace(history=jax.device_put(np.asarray(reached.history)[: steps + 1]))
