"""`cross_validate`: choosing a penalty's scale by the risk on rows that a fit has not seen."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.meshes import on_host
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.readable import Readable
from jaxrisk.parts.settings import is_known, read_key
from jaxrisk.parts.status import Status
from jaxrisk.passes.storage.sharded import shard_count
from jaxrisk.problems.building import Data
from jaxrisk.problems.optimality import held
from jaxrisk.tasks.boundary.sample import Sample, host_kept, read_per_row
from jaxrisk.tasks.ensemble_risks import empirical_risks
from jaxrisk.tasks.fitting.members import Members, as_start, can_share, side_by_side, solve_members
from jaxrisk.tasks.fitting.path import solve_path
from jaxrisk.tasks.fitting.report import report_members, trimmed
from jaxrisk.tasks.fitting.request import Options, check_metric, enter, read_job
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.scales import read_scales, scaled_penalty
from jaxrisk.tasks.fitting.solving import Job
from jaxrisk.tasks.selection import select_index


class CrossValidation(Readable):
    """The held-out `risks` and each fit's `status`, both (folds, scales), and the `fit` at `best_scale`."""

    scales: Any
    risks: Any
    best_scale: Any
    fit: Fit
    status: Any
    folds: Any = eqx.field(repr=False)
    """Each row's fold, counted from 0."""


class _Offset(eqx.Module):
    linear: Linear

    def __call__(self, row: tuple) -> Any:
        return self.linear(row[0]) + row[1]


def _classes(data: Data) -> Any:
    """Each row's class, if the loss has classes."""
    if data.loss.shift_invariant:
        return data.y.reshape(-1) if data.y.size == len(data.y) else data.y.argmax(axis=1)
    return data.y.reshape(-1) > 0.5 if data.loss.binary else None


def _dealt(count: int, rows: int, classes: Any, kept: Any, key: Any) -> Any:
    """Rows go to the folds in turn, class by class, in their own order or in one that `key` draws."""
    order = np.arange(rows) if key is None else jax.random.bits(key, (rows,), jnp.uint32)
    keys = [part for part in (order, classes, None if kept is None else ~kept) if part is not None]
    if not is_known(keys):
        return jnp.zeros(rows, int).at[jnp.lexsort(keys)].set(jnp.arange(rows) % count)
    folds = np.empty(rows, np.int32)
    folds[np.lexsort([on_host(part) for part in keys])] = np.arange(rows) % count
    return folds


def _read_folds(folds: Any, data: Data, key: Any) -> tuple[Any, int]:
    rows = data.x.shape[0]
    if isinstance(folds, int | np.integer):
        if not 2 <= folds <= rows:
            raise ValueError(f"folds must be between 2 and the number of rows, {rows}, but is {folds}.")
        kept = None if data.weights is None else data.weights > 0
        return _dealt(operator.index(folds), rows, _classes(data), kept, key), int(folds)
    folds = read_per_row(folds, "folds", rows)
    if isinstance(folds, jax.core.Tracer):
        raise TypeError("Fold ids decide the result's shape, so they cannot be traced. Pass a NumPy array.")
    folds = on_host(folds)
    if not (
        np.isfinite(folds).all() and (folds >= 0).all() and (folds == np.floor(folds.astype(float))).all()
    ):
        raise ValueError("Fold ids must be whole numbers that count from 0.")
    ids = np.unique(folds).astype(int)
    if (missing := np.flatnonzero(ids != np.arange(len(ids)))).size:
        raise ValueError(f"Fold {missing[0]} is empty: fold ids must count from 0 without gaps.")
    if len(ids) < 2:
        raise ValueError("All rows are in one fold, so none is left to train on.")
    return folds.astype(np.int32), len(ids)


def _check_folds(folds: np.ndarray, count: int, data: Data) -> None:
    data = data._replace(y=jax.tree.map(on_host, data.y))
    kept, classes = host_kept(data.weights), _classes(data)
    kept = np.ones(len(folds), bool) if kept is None else kept
    if (empty := np.flatnonzero(np.bincount(folds[kept], minlength=count) == 0)).size:
        raise ValueError(f"Fold {empty[0]} is empty: it has no row of positive weight. Use fewer folds.")
    if classes is None or data.y.size > len(data.y) or not np.isin(np.asarray(data.y)[kept] % 1, 0).all():
        return
    pairs = np.unique(np.asarray(classes)[kept].astype(np.int64) * count + folds[kept])
    names, places, spread = np.unique(pairs // count, return_index=True, return_counts=True)
    if (spread == 1).any():
        lone = np.argmax(spread == 1)
        label = np.ravel(data.y)[kept & (np.asarray(classes) == names[lone])][0]
        raise ValueError(
            f"Every row of class {label:g} is in fold {pairs[places[lone]] % count}, so the fit "
            "without that fold lacks the class. Spread it over at least two folds, or drop it."
        )


def _weights_on(data: Data, wanted: Any) -> Any:
    return wanted if data.weights is None else jnp.where(wanted, data.weights, 0)


def _vary(data: Any, varying: dict) -> Data:
    return scaled_penalty(
        data._replace(weights=_weights_on(data, varying["folds"] != varying["fold"])), varying["scale"]
    )


def _together(members: Members) -> Fit:
    return side_by_side(members, members.varying["start"], True, False)


def _fold_fits(job: Job, scales: Any, folds: Any, count: int, path: Fit) -> Fit:
    """The fits of all folds and scales, fold by fold along one axis."""
    if can_share(job) and not job.data.loss.quadratic:
        # The fit on all rows is close to each fold's, so a few shared passes finish them all.
        tiled = jax.tree.map(
            lambda a: jnp.concatenate([a] * count), {"scale": scales, "start": as_start(held(path))}
        )
        varying = tiled | {"fold": np.repeat(np.arange(count, dtype=np.int32), len(scales))}
        return solve_members(Members(job, varying, _vary, _together, {"folds": folds}))

    def without(fold: Any) -> Fit:
        return solve_path(
            job._replace(data=job.data._replace(weights=_weights_on(job.data, folds != fold))), scales
        )

    if is_bare():
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(without, range(count)))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), lax.map(without, jnp.arange(count)))


def _held_out_risks(
    predictors: Linear, metric: Any, sample: Sample, data: Data, folds: Any, count: int
) -> Array:
    def score(fold: int) -> Array:
        ensemble = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:])[fold], predictors)
        parts = sample.x, sample.y, data.offset, sample.weights
        if isinstance(folds, np.ndarray) and eqx.is_array(sample.x) and shard_count(sample.x) == 1:
            x, y, offset, weights = jax.tree.map(lambda a: a[np.flatnonzero(folds == fold)], parts)
        else:
            x, y, offset, weights = *parts[:3], _weights_on(data, folds == fold)
        if offset is None:
            return empirical_risks(ensemble, metric, x, y, weights=weights)
        return empirical_risks(_Offset(ensemble), metric, (x, offset), y, weights=weights)

    return jnp.stack([score(fold) for fold in range(count)])


@compiled_light
def _choose(risks: Array, scales: Array, path: Fit, data: Data, folds: Array) -> tuple[Array, Fit]:
    """The first scale of least risk over all held-out rows, and the path's fit there."""
    weights = (
        jnp.ones(len(folds), risks.dtype) if data.weights is None else held(data.weights).astype(risks.dtype)
    )
    means = (jnp.zeros(len(risks), risks.dtype).at[folds].add(weights / weights.max())[:, None] * risks).sum(
        axis=0
    )
    best = select_index(means)
    fit = jax.tree.map(lambda a: a[best], path)
    spoiled = jnp.isnan(means).any()
    fit = fit.replace(status=jnp.where(spoiled, Status.INVALID, fit.status).astype(jnp.int32))
    return jnp.where(spoiled, jnp.nan, scales[best]), fit


def _cross_validate(
    loss: Any, sample: Sample, options: Options, scales: Any, folds: Any, metric: Any, key: Any
) -> CrossValidation:
    job = read_job(loss, sample, options)
    data = job.data
    folds, count = _read_folds(folds, data, key)
    scales = read_scales(scales, job, 20)
    path = solve_path(job, scales)
    if is_bare() and (np.asarray(path.status) == Status.INVALID).any():
        report_members(path, lambda _: (data, sample), job.limits.tol, lambda _: "the fit on all rows")
    if is_known(folds, data.y, data.weights):
        _check_folds(folds, count, data)
    fits = _fold_fits(
        job._replace(history=None, data=data._replace(ranked=False)), scales, folds, count, path
    )
    risks = _held_out_risks(fits.predictor, loss if metric is None else metric, sample, data, folds, count)
    best_scale, fit = _choose(risks, scales, path, data._replace(x=None), folds)
    if is_bare() and np.isnan(risks).any():
        fold, place = np.argwhere(np.isnan(risks))[0]
        raise ValueError(
            f"The metric is NaN on fold {fold} at scale {scales[place]:.3g}. It gets a linear predictor's "
            "actions, which are no probabilities."
        )
    if is_bare():
        every = jax.tree.map(
            lambda many, one: np.concatenate([many, one[None]]), fits, fit.replace(history=None, rank=None)
        )

        def name(index: int) -> str:
            fold, place = divmod(index, len(scales))
            return (
                f"the fit without fold {fold} at scale {scales[place]:.3g}"
                if fold < count
                else "the final fit"
            )

        report_members(every, lambda _: (data, sample), job.limits.tol, name)
        fit = trimmed(fit)
    return CrossValidation(
        jnp.array(scales), risks, best_scale, fit, fits.status.reshape(count, -1), jnp.array(folds)
    )


def cross_validate(
    loss: Any,
    x: Any,
    y: Any,
    *,
    penalty: Any,
    scales: Any = None,
    folds: Any = 5,
    metric: Any = None,
    key: Any = None,
    weights: Any = None,
    **options: Any,
) -> CrossValidation:
    """Fit `scales[j] * penalty` without each fold, score it on that fold, and fit all rows at the best scale.

    `scales` is as for `fit_path`, with 20 by default. `folds` is a fold id for each row, or a count: rows are
    then dealt out in turn within each class, shuffled first if there is a `key`. `metric` is the loss to
    score with, by default `loss`. The best scale is the first with the least risk over all held-out rows.

    >>> from jaxrisk import losses, penalties
    >>> x = np.arange(10.0)[:, None]
    >>> result = cross_validate(losses.Squared(), x, 2 * x, penalty=penalties.L2(1.0), scales=[10, 0.1])
    >>> float(result.best_scale), result.risks.shape
    (0.1, (5, 2))
    """
    check_metric(metric)
    key = None if key is None else read_key(key)
    given = Options.of(options)._replace(penalty=penalty)
    return enter(_cross_validate, loss, x, y, weights, given, scales, folds, metric, key)
