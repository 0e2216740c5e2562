"""Many small fits, each on its own rows, by one program for every number of rows.

The usual stages take seconds to compile for each shape, which a study over sample sizes would pay for each
size. Here the row count is a value. The method is Newton's with the proof of `certificate.newton_gap`; a
fit that it does not settle goes through the usual stages.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import any_lane, choose, compiled
from jaxrisk.parts.losses.base import PiecewiseLoss
from jaxrisk.parts.losses.binary import Logistic
from jaxrisk.parts.matrices import add_diagonal, epsilon, equilibrated, inner, inverse_factor
from jaxrisk.parts.penalties import L2, separable
from jaxrisk.parts.precision import einsum, float_dtype
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import Status
from jaxrisk.passes.labels import label_marks
from jaxrisk.passes.tiles import Tile, sum_tiles
from jaxrisk.problems.certificate import TRUSTED, inexactly
from jaxrisk.problems.linear import HESSIAN_ROUNDING
from jaxrisk.problems.whitening import is_regular
from jaxrisk.solvers.driver import UNSURE
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.fitting.plan import Plan
from jaxrisk.tasks.fitting.request import Options, default_tol, read_job
from jaxrisk.tasks.fitting.result import UNKNOWN_RANK, Fit, intercept_error, moved_gap
from jaxrisk.tasks.fitting.solving import Job, solve

# Rows in a tile. With the rows along the last axis, a CPU spent 5 ns on a row; in other layouts 25 to 90.
_TILE = 64
# With more parameters, a Hessian at every step costs more than compiling the usual stages.
_MOST_WIDTH = 64
_MOST_TURNS = 60
# Up to this many rows, a plain sum of the tiles stays within the allowance for rounding.
_PLAIN_ROWS = 4096
# A step that moves a typical action by less than this leaves the slopes the room that the proof needs.
_SMALL_MOVE = 0.02


class Terms(eqx.Module):
    """What a fit is asked, apart from its rows."""

    l2: Any
    """One strength for each parameter."""
    tol: Any
    loss: Any = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)


class Rows(NamedTuple):
    """x as (tiles, columns, rows), with any column of ones last, and y. Many fits' axis comes second."""

    x: Array
    y: Array


def suits(job: Job, capacity: int) -> bool:
    """Whether this is a plain fit of one output, under a smooth loss and at most an L2 penalty."""
    data, plan, limits = job.data, Plan(job.data), job.limits
    extras = job.solver, job.init, job.history, data.weights, data.offset, jax.tree.leaves(data.loss) or None
    smooth = data.loss.quadratic or not isinstance(data.loss, PiecewiseLoss)
    if (
        not all(extra is None for extra in extras)
        or not (smooth and plan.proven)
        or plan.kinked
        or data.shape
    ):
        return False
    if not (eqx.is_array(data.x) and eqx.is_array(data.y)) or not all(
        isinstance(v, np.ndarray | np.generic) for v in (limits.tol, limits.max_steps)
    ):
        return False
    small = plan.width <= min(_MOST_WIDTH, plan.count) and plan.count <= capacity
    # Where a fit stops early, its answer depends on the method.
    return bool(small and 0 < limits.tol <= default_tol(data) and limits.max_steps >= _MOST_TURNS)


def terms_of(job: Job) -> Terms:
    """Of a job that `suits`."""
    data, dtype = job.data, float_dtype(job.data.x)
    penalty = separable(data.penalty, data.x.shape[1:], dtype)
    l2 = jnp.pad(jnp.where(penalty.valid, penalty.l2, jnp.nan), (0, int(data.intercept)))
    return Terms(l2, jnp.asarray(job.limits.tol, dtype), data.loss, data.intercept)


def tiled(x: Any, y: Any, intercept: bool, capacity: int) -> Rows:
    """Many fits' rows, `x` as (fits, rows, columns), padded to `capacity` rows."""
    (fits, count, _), dtype, tiles = x.shape, float_dtype(x), -(-capacity // _TILE)
    padding = (0, 0), (0, tiles * _TILE - count)
    x = jnp.pad(x.astype(dtype), (*padding, (0, int(intercept))), constant_values=1)
    y = jnp.pad(y.astype(dtype).reshape(fits, count), padding, constant_values=1)
    return Rows(
        x.reshape(fits, tiles, _TILE, -1).transpose(1, 0, 3, 2), y.reshape(fits, tiles, _TILE).swapaxes(0, 1)
    )


class _Point(NamedTuple):
    params: Array
    risk: Array
    objective: Array
    steepness: Array
    gradient: Array
    hessian: Array
    """Of the risk."""


class _Problem(NamedTuple):
    """The first `size` of `rows`, less their `center`."""

    terms: Terms
    rows: Rows
    size: Array
    center: Array

    def mean(self, term: Any) -> Any:
        """Of `term(z, labels, given labels, kept)`, which sums over the kept rows of a tile."""

        def part(tile: Tile) -> Any:
            x, y = (a[0] for a in tile.take(self.rows))
            labels = jax.vmap(lambda label: self.terms.loss.read(label, label)[1])(y)
            return term(
                x - self.center[:, None], labels, y, tile.start * _TILE + jnp.arange(_TILE) < self.size
            )

        long = self.rows.y.size > _PLAIN_ROWS and self.rows.y.dtype != jnp.float64
        total = sum_tiles(part, (self.size + _TILE - 1) // _TILE, 1, compensated=long)
        return jax.tree.map(lambda a: a / self.size.astype(a.dtype), total)

    def pointwise(self, actions: Array, labels: Array, kept: Array) -> list[Array]:
        """Each row's loss, slope and curvature; 0 unless it is `kept`."""
        loss = self.terms.loss
        values, slopes = jax.vmap(jax.value_and_grad(loss.value))(actions, labels)
        curvatures = jnp.maximum(jax.vmap(loss.curvatures)(actions, labels), 0)
        return [jnp.where(kept, part, 0) for part in (values, slopes, curvatures)]

    def evaluate(self, params: Array) -> _Point:
        def term(z: Array, labels: Array, _: Array, kept: Array) -> tuple:
            values, slopes, curvatures = self.pointwise(einsum("ct,c->t", z, params), labels, kept)
            gram = einsum("at,bt->ab", z * curvatures[None], z)
            return values.sum(), jnp.abs(slopes).sum(), einsum("ct,t->c", z, slopes), gram

        risk, steepness, gradient, hessian = self.mean(term)
        pull = 2 * self.terms.l2 * params
        return _Point(params, risk, risk + inner(pull, params) / 2, steepness, gradient + pull, hessian)

    def correction(self, params: Array, step: Array) -> tuple:
        """As `certificate.correction`: the divergence, which is NaN for bad labels, and the share of rows
        whose slope lacks room. Also the risk after the step, and the mean label."""
        loss = self.terms.loss

        def term(z: Array, labels: Array, given: Array, kept: Array) -> tuple:
            actions, moves = einsum("ct,c->t", z, params), einsum("ct,c->t", z, step)
            _, slopes, curvatures = self.pointwise(actions, labels, kept)
            lower, upper = jax.vmap(lambda a, b: [jnp.full_like(a, end) for end in loss.slopes(b, a)])(
                actions, labels
            )
            change = curvatures * moves
            room = jnp.where(change > 0, upper - slopes, slopes - lower) + 2 * epsilon(z) * jnp.abs(slopes)
            gaps = jax.vmap(loss.fenchel_gap)(actions, labels, jnp.clip(slopes + change, lower, upper))
            crowded = jnp.where(jnp.abs(change) <= room / 2, 0, jnp.ones_like(change))
            marks = label_marks(loss, jax.ShapeDtypeStruct((), z.dtype), given, None)
            parts = (
                jnp.maximum(gaps, 0),
                crowded,
                jax.vmap(loss.value)(actions + moves, labels),
                marks,
                labels,
            )
            return tuple(jnp.where(kept, part, 0).sum() for part in parts)

        divergence, crowded, risk, marks, label = self.mean(term)
        return jnp.where(jnp.isnan(marks), jnp.nan, divergence), crowded, risk, label


class _State(NamedTuple):
    point: _Point
    step: Array
    error: Array
    """The relative error of the step."""
    length: Array
    gram: Array
    """The Hessian at the first point, where all actions are 0."""
    done: Array
    steps: Array
    turns: Array


def _newton_step(problem: _Problem, point: _Point) -> tuple[Array, Array]:
    scaled, scale = equilibrated(add_diagonal(point.hessian, 2 * problem.terms.l2))
    half = inverse_factor(scaled)
    inflation = (half * half).sum(axis=0)
    step = -scale * (half * (half * (scale * point.gradient)[None]).sum(axis=1)[:, None]).sum(axis=0)
    return step, HESSIAN_ROUNDING * epsilon(step) * jnp.sqrt(inner(inflation, inflation))


def _fit(terms: Terms, rows: Rows, count: Array) -> Fit:
    width, dtype = len(terms.l2), rows.x.dtype
    logistic, last = type(terms.loss) is Logistic, jnp.arange(width) == width - 1
    # The first tile places and sizes the columns well enough.
    shares = jnp.where(jnp.arange(_TILE) < count, 1 / jnp.minimum(count, _TILE).astype(dtype), 0)[None]
    center = jnp.where(last | (not terms.intercept), 0, (rows.x[0] * shares).sum(axis=1))
    sizes = (jnp.abs(rows.x[0] - center[:, None]) * shares).sum(axis=1)
    problem, free = _Problem(terms, rows, count, center), (terms.l2 == 0).all()

    def rounding(point: _Point) -> Array:
        reach = inner(jnp.abs(point.params), sizes)
        return 4 * epsilon(sizes) * (jnp.abs(point.objective) + point.steepness * reach)

    def target(point: _Point) -> Array:
        # The objective is below the null objective, to which `tol` refers.
        return terms.tol * jnp.abs(point.objective) + 2 * rounding(point)

    def separates(point: _Point, part: Any) -> Any:
        # Then every row's loss is below log 2, so its margin is positive. The null objective is above this.
        return logistic and point.objective * count.astype(dtype) <= part * math.log(2)

    def is_done(state: _State) -> Array:
        near = -inner(state.point.gradient, state.step) <= target(state.point)
        near &= terms.loss.quadratic or inner(jnp.abs(state.step), sizes) <= _SMALL_MOVE
        failed = ~(state.length > 1e-6) | ~jnp.isfinite(state.step).all() & ~(
            free & separates(state.point, 0.9)
        )
        return (
            near | failed | separates(state.point, jnp.minimum(terms.tol, 0.9)) | (state.turns >= _MOST_TURNS)
        )

    def advance(state: _State) -> _State:
        old = state.point
        # Separated rows stay so along their own parameters, where the Hessian is about to vanish.
        step = jnp.where(free & separates(old, 0.9), old.params, state.length * state.step)
        new = problem.evaluate(old.params + step)
        better = (state.turns == 0) | (new.objective <= old.objective + rounding(old))
        point = choose(better, new, old)
        length = jnp.where(better, 1, state.length / 4)
        gram = jnp.where(state.turns == 0, new.hessian, state.gram)
        steps = state.steps + (better & (state.turns > 0))
        moved = _State(point, *_newton_step(problem, point), length, gram, state.done, steps, state.turns + 1)
        return choose(state.done, state, moved._replace(done=is_done(moved)))

    zeros, unknown, none = jnp.zeros(width, dtype), jnp.full((), jnp.inf, dtype), jnp.zeros((), jnp.int32)
    start = _Point(zeros, unknown, unknown, unknown, zeros, jnp.zeros((width, width), dtype))
    state = lax.while_loop(
        lambda state: any_lane(~state.done),
        advance,
        _State(start, zeros, unknown, jnp.ones((), dtype), start.hessian, jnp.array(False), none, none),
    )

    point, step = state.point, state.step
    divergence, crowded, risk, label = problem.correction(
        point.params, jnp.where(jnp.isfinite(step), step, 0)
    )
    gap = inexactly(divergence + inner(terms.l2 * step, step), state.error) + rounding(point)
    # The step that the proof is drawn from about doubles the digits of the parameters.
    polished = point.params + step
    objective = risk + inner(terms.l2 * polished, polished)
    proven = (crowded == 0) & (state.error <= TRUSTED) & (gap <= target(point))
    proven &= objective <= point.objective + rounding(point)
    gap += jnp.maximum(objective - point.objective, 0)

    one_class = terms.intercept and jnp.abs(label - 0.5) > 0.5 - 0.5 / count.astype(dtype)
    separated = separates(point, jnp.minimum(terms.tol, 0.9)) & (free | one_class) & ~jnp.isnan(divergence)
    direction = jnp.where(separated, jnp.where(one_class, last * jnp.sign(point.params), point.params), 0)
    params, risk, objective, gap = choose(
        separated,
        (point.params, point.risk, point.objective, point.objective + rounding(point)),
        (polished, risk, objective, gap),
    )
    status = jnp.where(separated, Status.NOT_ATTAINED, jnp.where(proven, Status.OK, UNSURE))
    regular = is_regular(state.gram, HESSIAN_ROUNDING * epsilon(gap), epsilon(gap) / 2 * jnp.abs(center))
    status = jnp.where(regular, status, UNSURE).astype(jnp.int32)

    def linear(params: Array) -> Linear:
        return Linear(params[:-1], params[-1] - inner(params, center)) if terms.intercept else Linear(params)

    if terms.intercept:
        gap = moved_gap(
            gap, intercept_error(linear(params), center[:-1]), jnp.maximum(point.hessian[-1, -1], 0)
        )
    steps, rank = state.steps + ~separated, jnp.asarray(width, jnp.int32)
    return Fit(
        linear(params), objective, risk, gap, status, steps, state.turns + 1, None, rank, linear(direction)
    )


@compiled
def _together(terms: Terms, rows: Rows, count: Any) -> Fit:
    return jax.vmap(_fit, (0, 1, None))(terms, rows, count)


def _alone(terms: Terms, rows: Rows, count: int, lane: int) -> Fit:
    """Weights of 0 hide the padding, so that here too all sizes share their programs."""
    x, y = (np.asarray(a)[:, lane] for a in rows)
    columns = x.shape[1] - terms.intercept
    x, l2 = x.swapaxes(1, 2).reshape(y.size, -1)[:, :columns], np.asarray(terms.l2)[lane, :columns]
    # An invalid strength makes an invalid fit, as it does in any traced call.
    x, l2 = (np.full_like(x, np.nan), np.zeros_like(l2)) if np.isnan(l2).any() else (x, l2)
    sample = Sample(x, y.ravel(), (np.arange(y.size) < count).astype(x.dtype))
    options = Options(
        penalty=L2(l2) if l2.any() else None, intercept=terms.intercept, tol=np.asarray(terms.tol)[lane]
    )
    fit = solve(read_job(terms.loss, sample, options))
    return fit.replace(rank=UNKNOWN_RANK) if fit.rank is None else fit


def fit_replicates(terms: Terms, rows: Rows, count: int) -> Fit:
    """In a bare call, the fit to the first `count` of each lane's `rows`."""
    fits = _together(terms, rows, np.int32(count))
    unsure = np.flatnonzero(np.asarray(fits.status) == UNSURE)
    if unsure.size:
        fits = jax.tree.map(np.array, fits)
    for lane in unsure.tolist():
        for whole, part in zip(
            jax.tree.leaves(fits), jax.tree.leaves(_alone(terms, rows, count, lane)), strict=True
        ):
            whole[lane] = part
    return fits
