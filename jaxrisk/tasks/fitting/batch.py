"""`fit_batch` and `bootstrap_weights`."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.losses.softmax import Softmax
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.settings import is_known, read_count, read_key
from jaxrisk.passes.tiles import even_size, tile_bytes
from jaxrisk.problems.building import Data
from jaxrisk.tasks.boundary.sample import Sample, narrowed, narrowed_weights, read_rows
from jaxrisk.tasks.fitting import solving
from jaxrisk.tasks.fitting.members import Members, as_start, can_share, side_by_side, solve_members
from jaxrisk.tasks.fitting.report import report_members, trimmed
from jaxrisk.tasks.fitting.request import Options, enter, read_job
from jaxrisk.tasks.fitting.result import Fit


def _vary(data: Data, varying: dict) -> Data:
    return data._replace(**varying)


@compiled_light
def _pooled_weights(weights: Array) -> Array:
    """The members' mean, without the entries that are invalid."""
    dtype = float_dtype(weights)

    def add(mean: Array, row: Array) -> tuple[Array, None]:
        return mean + jnp.where((row > 0) & (row < jnp.inf), row, 0).astype(dtype) / len(weights), None

    # One member at a time needs no second array of their size.
    return jax.lax.scan(add, jnp.zeros(weights.shape[1], dtype), weights)[0]


def _together(members: Members) -> Fit | None:
    job = members.job
    if not can_share(job):
        return None
    if "weights" in members.varying:
        # Two programs read them, and would each make a copy.
        members = members._replace(
            varying=members.varying | {"weights": jnp.asarray(members.varying["weights"])}
        )
        job = job._replace(data=job.data._replace(weights=_pooled_weights(members.varying["weights"])))
    labels_vary = "y" in members.varying
    start = job.init
    if not labels_vary and start is None:
        start = as_start(solving.solve_roughly(job))
    return side_by_side(members._replace(job=job), start, False, labels_vary)


def _fit_batch(loss: Any, first: Sample, options: Options, varying: dict) -> Fit:
    if isinstance(loss, Softmax) and loss.classes is None:
        labels, weights = varying.get("y", first.y[None]), varying.get("weights", first.weights)
        if is_known(labels, weights) and first.y.size == len(first.y):
            kept = True if weights is None else on_host(weights) > 0
            loss = loss.with_classes(
                loss.action_shape(np.where(kept, on_host(labels).reshape(len(labels), -1), 0).ravel())[0]
            )
    job = read_job(loss, first, options)
    given = dict(varying)
    if isinstance(varying.get("weights"), np.ndarray) and not jax.enable_x64.value:
        varying["weights"] = np.array([narrowed_weights(row) for row in varying["weights"]])
    if isinstance(varying.get("y"), np.ndarray) and not jax.enable_x64.value:
        varying["y"] = np.stack(
            [narrowed(first._replace(x=None, y=row), x_as_float=True).y for row in varying["y"]]
        )
    members = Members(job, varying, _vary, _together)
    fits = solve_members(members)
    if not is_bare():
        return fits

    def member(index: int) -> tuple[Data, Sample]:
        return job.data, first._replace(**{name: values[index] for name, values in given.items()})

    report_members(fits, member, job.limits.tol, "member {}".format)
    return trimmed(fits)


@on_any_mesh
def fit_batch(
    loss: Any, x: Any, y: Any, *, weights: Any = None, y_axis: int | None = None, **options: Any
) -> Fit:
    """B fits on one `x`: one for each row of `weights`, (B, n), or each label set along `y_axis`.

    The `options` are those of `fit_linear`, and hold for all. Every field of the result has a leading axis,
    so its `predictor` is an ensemble, and each member has its own gap and status.

    >>> from jaxrisk.losses import Squared
    >>> fits = fit_batch(Squared(), [[0], [1], [2]], [0, 1, 4], weights=[[1, 1, 0], [0, 1, 1]])
    >>> fits.predictor.coef.round(6).tolist()
    [[1.0], [3.0]]
    """
    varying = {}
    weights = None if weights is None else as_array(weights, "weights")
    if weights is not None and weights.ndim == 2:
        varying["weights"] = weights
        rows = len(x := read_rows(x, matrix=True))
        if weights.shape[1] != rows:
            raise ValueError(
                f"weights must have shape (members, rows), with {rows} rows, but has shape {weights.shape}."
            )
    if y_axis is not None:
        y = as_array(y, "y")
        if y.ndim < 2 or not -y.ndim <= operator.index(y_axis) < y.ndim:
            raise ValueError(f"y has shape {y.shape}, so it cannot hold label sets along axis {y_axis}.")
        varying["y"] = (np if isinstance(y, np.ndarray) else jnp).moveaxis(y, y_axis, 0)
    counts = {name: len(values) for name, values in varying.items()}
    if not counts:
        raise ValueError(
            "fit_batch needs weights of shape (members, rows), or y_axis. For one fit, use fit_linear."
        )
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise ValueError(f"A batch needs one number of members, at least 1, but got {counts}.")
    first = {"y": y, "weights": weights} | {name: values[0] for name, values in varying.items()}
    return enter(_fit_batch, loss, x, first["y"], first["weights"], Options.of(options), varying)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _counts(key: Array, count: int, replicates: int) -> Array:
    def draw(key: Array) -> Array:
        return jnp.zeros(count, jnp.int32).at[jax.random.randint(key, (count,), 0, count, jnp.int32)].add(1)

    together = even_size(replicates, tile_bytes() // (4 * count))
    return jax.lax.map(draw, jax.random.split(key, replicates), batch_size=together).astype(jnp.float32)


def bootstrap_weights(key: Any, n: int, replicates: int) -> Array:
    """How often each of `n` rows is drawn in `n` draws with replacement, shaped (replicates, n).

    >>> bootstrap_weights(jax.random.key(0), 5, 2).sum(axis=1).tolist()
    [5.0, 5.0]
    """
    return _counts(read_key(key), read_count(n, "n"), read_count(replicates, "replicates"))
