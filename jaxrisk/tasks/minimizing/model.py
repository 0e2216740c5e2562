"""`fit_model`."""

import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.parts.columns import names_of
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.penalties import other_terms
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.predictors import Linear, check_columns, with_columns
from jaxrisk.parts.progress import progress_bar
from jaxrisk.parts.settings import read_count, read_key
from jaxrisk.parts.status import Status
from jaxrisk.passes.blocks import row_count
from jaxrisk.passes.storage.placement import in_memory
from jaxrisk.passes.storage.streamed import own_errors
from jaxrisk.passes.terms import for_training
from jaxrisk.problems.model import Model
from jaxrisk.problems.objective import split, with_arrays
from jaxrisk.solvers.named.majorization import MM
from jaxrisk.solvers.named.optimizer import Optax
from jaxrisk.tasks.boundary.faults import raise_for_entry, raise_for_sample
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample, check_has_slopes, host_kept, narrowed, read_sample
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.minimizing.request import Job, read_job, reported
from jaxrisk.tasks.minimizing.stages import solve
from jaxrisk.tasks.risk import check_predictor

_FULL_STEPS = 2_000
_BATCH_STEPS, _EPOCHS = 1_000, 10


def _parameters_alone(predictor: Any) -> Any:
    """Which leaves to train by default: not the running statistics and other state of a Flax model."""
    nnx = sys.modules.get("flax.nnx")

    def is_variable(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    def is_parameter(path: tuple, node: Any) -> bool:
        if nnx is not None and is_variable(node):
            return isinstance(node, nnx.Param)
        return jax.tree_util.DictKey("batch_stats") not in path

    return jax.tree.map_with_path(is_parameter, predictor, is_leaf=is_variable)


def _split(predictor: Any, trainable: Any) -> tuple[Any, Any]:
    predictor = with_arrays(
        predictor, lambda leaf: jnp.asarray(leaf, float) if type(leaf) is float else leaf, lists=False
    )
    if trainable is None:
        return split(predictor, _parameters_alone(predictor), "predictor")
    try:
        eqx.partition(predictor, trainable)
    except (ValueError, TypeError) as error:
        raise ValueError(
            "trainable must be a function of a leaf, or a pytree of Python booleans shaped as the predictor "
            f"or a prefix of it: {error}"
        ) from error
    return split(predictor, trainable, "The trainable part of predictor")


def _shown(solver: Any) -> int:
    """How many of x, y and weights MM's update has parameters for."""
    if not isinstance(solver, MM):
        return 0
    parameters = inspect.signature(solver.update).parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return 2
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]
    return sum(p.default is p.empty or p.name in ("x", "y", "weights") for p in named)


def _sum_of_others(penalty: Any, predictor: Any) -> Any:
    return sum(term(predictor) for term in other_terms(penalty))


def _read_model(
    predictor: Any, loss: Any, sample: Sample, penalty: Any, trainable: Any, solver: Any
) -> Model:
    check_has_slopes(loss)
    if penalty is not None and (not callable(penalty) or isinstance(penalty, type)):
        raise TypeError(f"penalty must be callable on the predictor, as L2(0.01) is, but is {penalty!r}.")
    with np.errstate(over="ignore"):
        x, y, weights = narrowed(sample, x_as_float=isinstance(predictor, Linear))
    shown = _shown(solver)
    x = jax.tree.map(lambda rows: in_memory(rows, "x") if shown else for_training(rows), x)
    others = eqx.Partial(_sum_of_others, penalty) if other_terms(penalty) else None
    model = Model(*_split(predictor, trainable), operator.call, loss, x, y, weights, penalty, others, shown)
    return model if is_bare() else model.hoisted()


def _read_batches(job: Job, batch_size: Any, key: Any) -> Job:
    if job.solver is not None and not isinstance(job.solver, Optax):
        raise ValueError(
            f"{type(job.solver).__name__} needs all rows at every step. With batch_size, use Optax or None."
        )
    if key is None:
        raise ValueError("batch_size needs a key, such as key=jax.random.key(0), to shuffle the rows.")
    return job._replace(batch_size=batch_size, key=read_key(key))


def _raise_for_data(model: Model, sample: Sample) -> None:
    raise_for_sample(model.loss, model.action(), sample)
    raise_for_entry(
        sample.x, "x", np.isinf, host_kept(sample.weights), "The objective has no gradient there."
    )
    if not model.built_in(float).valid:
        raise ValueError("The penalty's boxes have no point in common.")


@on_any_mesh
def fit_model(
    predictor: Any,
    loss: Callable,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    penalty: Any = None,
    solver: Any = None,
    trainable: Any = None,
    batch_size: Any = None,
    key: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool = False,
    progress: bool = False,
) -> Fit:
    """Minimize Σ wᵢ loss(predictor(xᵢ), yᵢ) / Σ wᵢ + penalty over the predictor's arrays of floats.

    `trainable` limits which: a pytree of booleans, or a function of a leaf. With `batch_size` and `key`, each
    step reads that many shuffled rows. `tol`, `max_steps` and the statuses are those of `minimize`: `OK`
    means stationary, and the gap is +∞.

    >>> from jaxrisk.losses import Squared
    >>> curve = jax.tree_util.Partial(lambda rate, t: jnp.exp(-rate * t), 0.1)
    >>> fit = fit_model(curve, Squared(), [1.0, 2.0, 3.0], [0.5, 0.25, 0.125])
    >>> round(float(fit.predictor.args[0]), 4), Status(fit.status).name
    (0.6931, 'OK')
    """
    check_predictor(predictor)
    sample = read_sample(loss, x, y, weights, matrix=isinstance(predictor, Linear))
    check_columns(predictor, sample.x)
    count = row_count(sample.x)
    size = None if batch_size is None else min(read_count(batch_size, "batch_size"), count)
    steps = _FULL_STEPS if size is None else max(_BATCH_STEPS, -(-_EPOCHS * count // size))
    if size is None and not isinstance(solver, MM):
        # Batches would hold the padding, and a user's own update would see it.
        (sample,) = padded("model", sample)

    def run(predictor: Any, loss: Any, penalty: Any, solver: Any) -> Fit:
        model = _read_model(predictor, loss, sample, penalty, trainable, solver)
        job = read_job(model, solver, tol, max_steps, history, steps)
        job = job if size is None else _read_batches(job, size, key)
        with progress_bar(progress), own_errors(sample.x):
            reached = solve(job)
        if is_bare():
            if np.asarray(reached.status) == Status.INVALID:
                _raise_for_data(model, sample)
            reached = reported(reached, job)
        params, objective, risk, status, taken, passes, values, *_ = reached
        rest = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, model.rest)
        gap = jnp.asarray(np.array(np.inf, objective.dtype))
        return Fit(eqx.combine(params, rest), objective, risk, gap, status, taken, passes, values, None, None)

    fit = widened(has_float64(predictor), run, predictor, loss, penalty, solver)
    columns = names_of(sample.x) if isinstance(predictor, Linear) else None
    return fit if columns is None else with_columns(fit, columns)
