"""What a bare fit says when its status is not `OK`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrisk.parts.columns import describe
from jaxrisk.parts.losses.undeclared import Undeclared
from jaxrisk.parts.penalties import separable
from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.status import Status
from jaxrisk.problems.building import Data
from jaxrisk.tasks.boundary.faults import raise_for_entry, raise_for_sample
from jaxrisk.tasks.boundary.report import warn
from jaxrisk.tasks.boundary.sample import Sample, host_kept
from jaxrisk.tasks.fitting.result import Fit


def raise_for_data(data: Data, sample: Sample) -> None:
    """Raise for the first bad value in a fit's data, if there is one."""
    dtype, kept = float_dtype(data.x), host_kept(sample.weights)
    loss = data.loss.function if isinstance(data.loss, Undeclared) else data.loss
    raise_for_sample(loss, jax.ShapeDtypeStruct(data.shape, dtype), sample)
    raise_for_entry(sample.x, "x", np.isinf, kept, "A fit needs finite rows.")
    raise_for_entry(data.offset, "offset", np.isnan, kept, "A kept row needs an offset.")
    if not separable(data.penalty, (data.x.shape[1],), dtype).valid:
        raise ValueError("The penalty's boxes have no point in common.")


def _movers(direction: Any, x: Any) -> str:
    columns = np.flatnonzero(np.atleast_2d(direction.coef).any(axis=0))
    if not columns.size:
        return "the intercept (a class is missing, or all labels are at one extreme)"
    return describe(x, columns)


def _explain(fit: Fit, data: Data, sample: Sample, tol: Any) -> str:
    status = Status(int(fit.status))
    if status in (Status.INVALID, Status.INFINITE):
        raise_for_data(data, sample)
    if status == Status.INVALID:
        raise ValueError(
            "The objective or its gradient is NaN at the starting point. Check that the loss and the penalty "
            f"are defined there, and that x, y and offset do not overflow {float_dtype(data.x)}."
        )
    if status == Status.OK or (tol == 0 and status not in (Status.INFINITE, Status.STALLED)):
        return ""
    distance = f"The objective, {float(fit.objective):.6g}, is within {float(fit.gap):.2g} of its infimum."
    falling = np.any(fit.direction.coef) or np.any(fit.direction.intercept)
    separated = (
        "No minimizer exists: the objective keeps falling along fit.direction, "
        f"which moves {_movers(fit.direction, sample.x)}. "
        "The coefficients along it mean nothing; an L2 penalty keeps those of columns finite. "
    )
    causes = {
        Status.NOT_ATTAINED: "",
        Status.INFINITE: "The objective is +inf at the starting point. Check offset and init. ",
        Status.MAX_STEPS: f"The fit stopped after {int(fit.steps)} step{'s' * (int(fit.steps) != 1)}. "
        "Raise max_steps or tol, or use solver=None. ",
        Status.STALLED: "The fit could make no more progress. "
        "Look for extreme outliers in x, or try float64 data, an L2 penalty or a larger tol; "
        "if you named a solver, check its bound or its step size. ",
    }
    return f"{causes[status]}{separated if falling else ''}{distance} (status {status.name})"


def trimmed(fit: Fit) -> Fit:
    """A bare fit, whose history ends with its last step."""
    if fit.history is None:
        return fit
    return fit.replace(
        history=jax.device_put(np.asarray(fit.history)[..., : np.max(np.asarray(fit.steps)) + 1])
    )


def report_members(
    fits: Fit, member: Callable[[int], tuple[Data, Sample]], tol: Any, name: Callable[[int], str]
) -> None:
    """As `report`, for many fits. `member(i)` gives the data of fit i, and `name(i)` what to call it."""
    statuses = np.asarray(fits.status)
    troubled = np.flatnonzero(statuses != Status.OK)
    if not troubled.size:
        return
    first = int(np.argmax(statuses == Status.INVALID) if (statuses == Status.INVALID).any() else troubled[0])
    try:
        message = _explain(jax.tree.map(lambda a: np.asarray(a)[first], fits), *member(first), tol)
    except ValueError as error:
        raise ValueError(f"In {name(first)}: {error}") from None
    if message:
        warn(
            f"{troubled.size} of {statuses.size} fits did not end OK; each has its own status. "
            f"In {name(first)}: {message}"
        )


def report(fit: Fit, data: Data, sample: Sample, tol: Any) -> None:
    """Raise for invalid input, and give one warning for any other status but `OK`."""
    if message := _explain(fit, data, sample, tol):
        warn(message)
