"""Reading the arguments of a linear fit."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.parts.arrays import as_array, narrowable
from jaxrisk.parts.columns import listed, names_of
from jaxrisk.parts.losses.base import ConvexLoss
from jaxrisk.parts.losses.scores import LogLoss, NegativeLogDensity
from jaxrisk.parts.losses.softmax import Softmax
from jaxrisk.parts.losses.undeclared import Undeclared
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.penalties import terms_of
from jaxrisk.parts.precision import float_dtype, is_bare, widened
from jaxrisk.parts.predictors import Linear, check_columns, with_columns
from jaxrisk.parts.progress import progress_bar
from jaxrisk.parts.settings import is_nonnegative, setting
from jaxrisk.passes.storage.placement import in_memory, placed
from jaxrisk.passes.storage.streamed import own_errors
from jaxrisk.problems.building import Data
from jaxrisk.solvers.base import Solver
from jaxrisk.solvers.driver import Limits
from jaxrisk.tasks.boundary.report import warn
from jaxrisk.tasks.boundary.sample import (
    Sample,
    asks_for_float64,
    check_has_slopes,
    host_kept,
    narrowed,
    read_per_row,
    read_sample,
)
from jaxrisk.tasks.fitting.plan import FIRST_ORDER_STEPS, Plan, check_affordable, too_many_parameters
from jaxrisk.tasks.fitting.solving import Job

T = TypeVar("T")

_SAVED_INDEX = {"Unnamed: 0", "__index_level_0__"}
_UNFITTABLE = {
    LogLoss: "takes probabilities, which a linear predictor does not give. Use Logistic or Softmax",
    NegativeLogDensity: "takes log densities, which a linear predictor does not give. "
    "Use Squared, Poisson or Gamma",
}


class Options(NamedTuple):
    """The keyword arguments that all linear fits share."""

    offset: Any = None
    penalty: Any = None
    intercept: Any = True
    solver: Any = None
    init: Any = None
    tol: Any = None
    max_steps: Any = None
    history: Any = False
    progress: Any = False

    @classmethod
    def of(cls, given: dict) -> "Options":
        """The options from a user's keyword arguments."""
        if unknown := sorted(given.keys() - cls._fields):
            raise TypeError(
                f"Got an unexpected keyword argument {unknown[0]!r}; the options are {cls._fields}."
            )
        return cls(**given)


def _largest_label(y: Any, weights: Any) -> np.ndarray:
    """As an array of one row. Labels on devices stay there."""
    xp = np if isinstance(y, np.ndarray) else jnp
    with jax.ensure_compile_time_eval():
        kept = True if weights is None or isinstance(weights, jax.core.Tracer) else weights > 0
        return on_host(xp.where(xp.isfinite(y.ravel()) & kept, y.ravel(), 0).max())[None]


def _fittable(loss: Any, sample: Sample, init: Any) -> tuple[ConvexLoss, tuple[int, ...]]:
    """The loss as a fit needs it, and the shape of its action."""
    y = sample.y
    check_has_slopes(loss)
    for kind, reason in _UNFITTABLE.items():
        if isinstance(loss, kind):
            raise ValueError(f"{kind.__name__} {reason}.")
    if not isinstance(loss, ConvexLoss):
        if y is not None and not hasattr(y, "shape"):
            raise TypeError(f"A linear fit needs y to be one array, but it is a {type(y).__name__}.")
        outputs = () if y is None or y.shape[1:] == (1,) else y.shape[1:]
        loss = Undeclared(loss, init.coef.shape[:-1] if isinstance(init, Linear) else outputs)
    elif y is None and loss.labelled:
        raise ValueError(f"{type(loss).__name__} needs labels, but y is None.")
    counted = isinstance(loss, Softmax) and loss.classes is None and not isinstance(y, jax.core.Tracer)
    if counted and y.size == len(y):
        y = _largest_label(y, sample.weights)
    shape = type(loss).action_shape(loss, y)
    if len(shape) > 1 or 0 in shape:
        raise ValueError(f"y must have shape (rows,) or (rows, outputs), but has shape {y.shape}.")
    return (loss.with_classes(shape[0]) if counted else loss), shape


def check_metric(metric: Any) -> None:
    """Refuse what cannot score a linear predictor's actions."""
    if isinstance(metric, LogLoss | NegativeLogDensity):
        raise ValueError(f"As a metric, {type(metric).__name__} {_UNFITTABLE[type(metric)]}.")
    if metric is not None and (not callable(metric) or isinstance(metric, type)):
        raise TypeError(f"metric must be a loss, such as jxr.losses.ZeroOne(), but is {metric!r}.")


def read_data(loss: Any, sample: Sample, offset: Any, penalty: Any, intercept: Any, init: Any) -> Data:
    """Check what the sample's reader has not, and put the data where compiled code can read them."""
    if penalty is not None and (not callable(penalty) or isinstance(penalty, type)):
        raise TypeError(
            f"penalty must be a penalty such as jxr.penalties.L2(0.01), or a callable, but is {penalty!r}."
        )
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, but is {intercept!r}.")
    if sample.x.shape[1] == 0 and not intercept:
        raise ValueError("x has no columns and intercept is False, so there is nothing to fit.")
    loss, shape = _fittable(loss, sample, init)
    x, y, weights = narrowed(sample, x_as_float=True)
    offset = read_per_row(offset, "offset", len(x), shape)
    if isinstance(offset, np.ndarray):
        offset = narrowable(offset, "offset", as_float=True, kept=host_kept(sample.weights))
    return Data(placed(x), y, weights, offset, loss, penalty, bool(intercept), shape)


def read_init(init: Any, data: Data) -> Linear | None:
    """A starting point of the right shape, in the fit's precision."""
    if init is None:
        return None
    if not isinstance(init, Linear):
        hint = " Pass its .predictor." if hasattr(init, "predictor") else ""
        raise TypeError(f"init must be a jxr.Linear, but is {type(init).__name__}.{hint}")
    expected = (*data.shape, data.x.shape[1])
    message = f"init must have coefficients of shape {expected}."
    chex.assert_shape(init.coef, expected, custom_message=message, exception_type=ValueError)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(init)):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(init)):
            raise ValueError("init holds NaN or an infinity.")
        if not data.intercept and np.any(init.intercept):
            raise ValueError("init has an intercept, but intercept is False.")
    return jax.tree.map(
        lambda leaf: as_array(leaf, "init").astype(float_dtype(data.x)), with_columns(init, None)
    )


def default_tol(data: Data) -> np.float64:
    """About as many digits as the data's precision allows with room to spare."""
    return np.float64(1e-10 if float_dtype(data.x) == np.float64 else 1e-5)


def read_tol(tol: Any, data: Data) -> Any:
    """`tol`, or its default."""
    return default_tol(data) if tol is None else setting(tol, "tol", is_nonnegative, "a finite number >= 0")


def read_max_steps(max_steps: Any, default: int, *, static: bool) -> Any:
    """`max_steps`, or its default. It may be traced unless it must be `static`."""
    if isinstance(max_steps, jax.core.Tracer):
        if static:
            raise TypeError("With history=True, max_steps sets the history's length, so it cannot be traced.")
        return max_steps
    try:
        steps = default if max_steps is None else operator.index(max_steps)
    except TypeError as error:
        raise TypeError(f"max_steps must be a whole number, but is {max_steps!r}.") from error
    if steps < 0:
        raise ValueError(f"max_steps must be at least 0, but is {steps}.")
    return np.int32(min(steps, np.iinfo(np.int32).max - 1))


def _check_solver(solver: Any, plan: Plan, data: Data) -> None:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            f"solver must be None or an instance such as jxr.solvers.GradientDescent(), but is {solver!r}."
        )
    if plan.sharp and (solver is not None or not plan.proven):
        cause = (
            f"{type(solver).__name__} needs"
            if solver is not None
            else "A penalty that is a plain callable needs"
        )
        raise ValueError(
            f"{cause} a smooth loss, and {type(data.loss).__name__} has a kink. Use solver=None with "
            "built-in penalties, or a smooth relative of the loss, such as SquaredHinge or Huber."
        )
    if not plan.square and plan.proven and is_bare():
        strengths = (np.asarray(value) for kind, value in terms_of(data.penalty) if kind in ("l1", "l2"))
        if not np.all(sum(strengths) > 0):
            raise ValueError(too_many_parameters(plan, data))


def _warn_of_saved_index(x: Any) -> None:
    names = names_of(x) or ()
    # An unnamed column further on comes from a trailing comma, and holds missing values.
    if saved := [
        name for place, name in enumerate(names) if name in _SAVED_INDEX or (place, name) == (0, "")
    ]:
        warn(
            f"The {listed(saved[:1])} of x is being fitted, but looks like row numbers that were saved with "
            "the file. Drop it, or rename it if it is meant."
        )


def read_job(loss: Any, sample: Sample, options: Options) -> Job:
    """Check everything that can be checked without reading the rows."""
    offset, penalty, intercept, solver, init, tol, max_steps, history, _ = options
    check_columns(init, sample.x)
    _warn_of_saved_index(sample.x)
    data = read_data(loss, sample, offset, penalty, intercept, init)
    plan = Plan(data)
    check_affordable(plan, data)
    _check_solver(solver, plan, data)
    tol = read_tol(tol, data)
    steps = read_max_steps(
        max_steps, plan.default_steps if solver is None else FIRST_ORDER_STEPS, static=bool(history)
    )
    watched = solver is None or bool(history) or isinstance(tol, jax.core.Tracer) or bool(np.asarray(tol) > 0)
    limits = Limits(tol if isinstance(tol, jax.Array) else np.asarray(tol), steps)
    return Job(data, solver, read_init(init, data), limits, int(steps) + 1 if history else None, watched)


@on_any_mesh
def enter(
    task: Callable[..., T], loss: Any, x: Any, y: Any, weights: Any, options: Options, *others: Any
) -> T:
    """`task(loss, sample, options, *others)`, in float64 if bare and x is float64 or integer host data."""
    sample = read_sample(loss, x, y, weights, matrix=True)
    if options.offset is not None:
        options = options._replace(offset=in_memory(options.offset, "offset"))
    with progress_bar(options.progress), own_errors(sample.x):
        result = widened(asks_for_float64(sample.x), task, loss, sample, options, *others)
    return result if (columns := names_of(sample.x)) is None else with_columns(result, columns)
