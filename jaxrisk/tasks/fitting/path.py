"""`fit_path`: one fit for each multiple of a penalty."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts import chunks
from jaxrisk.parts.control import compiled, update_if
from jaxrisk.parts.penalties import terms_of
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.status import Status
from jaxrisk.passes.root import gram_root
from jaxrisk.problems.building import Data, build, standardized_penalty
from jaxrisk.problems.linear import Problem
from jaxrisk.problems.moments import Moments, summarized
from jaxrisk.problems.whitening import whitening
from jaxrisk.solvers.driver import UNSURE, Limits, Progress
from jaxrisk.solvers.homotopy import Course, Trail, homotopy, reckon, reckoned, set_course, trailhead
from jaxrisk.solvers.newton import newton
from jaxrisk.solvers.quasi_newton import quasi_newton
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.fitting.handover import (
    concluded,
    shown_rank,
    unless_vague,
)
from jaxrisk.tasks.fitting.members import (
    Members,
    attempted,
    in_lanes,
    members_length,
    solve_members,
)
from jaxrisk.tasks.fitting.plan import Method, Plan
from jaxrisk.tasks.fitting.report import report_members, trimmed
from jaxrisk.tasks.fitting.request import Options, enter, read_job
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.scales import read_scales, scaled_penalty
from jaxrisk.tasks.fitting.solving import Job

# Steps after which a member is left to go alone.
_NEWTON_STEPS, _HOMOTOPY_STEPS, _LBFGS_STEPS = 50, 200, 1000


class Path(Fit):
    """Fits stacked along a leading axis, with the multiples of the penalty that they belong to."""

    scales: Any


class _Shared(NamedTuple):
    """What the members of a path have in common."""

    members: Members
    problem: Problem
    valid: Array

    def at(self, scale: Array) -> Problem:
        data = scaled_penalty(self.members.job.data, scale)
        return self.problem.replace(penalty=standardized_penalty(data, self.problem.design))

    def attempt(self, problem: Problem, params: Array, solve: Callable, steps: int) -> Progress:
        return attempted(self.members.job, params, self.valid & problem.penalty.valid, solve, steps)


def _by_newton(shared: _Shared, chunk: chunks.Chunk | None) -> Progress:
    def step(params: Array, scale: Array) -> tuple[Array, Progress]:
        problem = shared.at(scale)
        solve = functools.partial(newton, problem, patient=False)
        progress = shared.attempt(problem, params, solve, _NEWTON_STEPS)
        return jnp.where(progress.status == Status.OK, progress.params, params), progress

    return chunks.scan(chunk, step, shared.problem.null.params, shared.members.varying)


def _by_homotopy(shared: _Shared, chunk: chunks.Chunk | None) -> Progress:
    def step(trail: Trail, scale: Array) -> tuple[Trail, Progress]:
        problem = shared.at(scale)

        def solve(progress: Progress, limits: Limits) -> Progress:
            nonlocal trail
            progress, trail = homotopy(problem, trail, progress, limits)
            return progress

        params = trail.position.params.reshape(problem.null.params.shape)
        progress = shared.attempt(problem, params, solve, _HOMOTOPY_STEPS)
        return trail, progress

    return chunks.scan(
        chunk, step, trailhead(shared.problem, shared.problem.null.params), shared.members.varying
    )


def _by_reckoning(shared: _Shared, chunk: chunks.Chunk | None) -> Progress:
    def step(course: Course, scale: Array) -> tuple[Course, Array]:
        return reckon(shared.at(scale).penalty, course, scale)

    def judge(scale: Array, params: Array) -> Progress:
        problem = cast(Moments, shared.at(scale))
        progress = reckoned(problem, params, shared.members.job.limits)
        return progress._replace(
            status=jnp.where(shared.valid & problem.penalty.valid, progress.status, UNSURE)
        )

    scales = shared.members.varying
    course = set_course(cast(Moments, shared.at(scales[0])), scales[0])
    return jax.vmap(judge)(scales, chunks.scan(chunk, step, course, scales))


def _by_lbfgs(shared: _Shared, chunk: chunks.Chunk | None) -> Progress:
    def one(scale: Array, lanes: int) -> Progress:
        problem = shared.at(scale).replace(design=shared.problem.design.replace(lanes=lanes))
        return shared.attempt(
            problem, problem.null.params, functools.partial(quasi_newton, problem), _LBFGS_STEPS
        )

    return in_lanes(one, shared.members.varying, shared.members.job.data, chunk)


def _is_summarized(data: Data) -> bool:
    plan = Plan(data)
    return data.loss.quadratic and plan.square and plan.count >= plan.width


def _method(data: Data) -> Callable | None:
    """How the members go together, if they do."""
    plan = Plan(data)
    if plan.method in (Method.NEWTON, Method.MOMENTS):
        return _by_newton
    # With so few rows, every member's columns fit in the smallest working set.
    if not plan.working_sets or plan.count <= plan.working_sets[0]:
        return None
    return _by_homotopy if plan.affords_tableau or (_is_summarized(data) and plan.outputs == 1) else _by_lbfgs


def _can_reckon(job: Job) -> bool:
    kinds = {kind for kind, _ in terms_of(job.data.penalty)}
    plain = not job.data.shape and "l2" not in kinds and job.history is None
    return plain and _is_summarized(job.data) and float_dtype(job.data.x) == jnp.float64


def _path_length(members: Members, _: Callable) -> chunks.Length:
    """A step on the moments reads as many numbers as one on a square x would."""
    length, (rows, columns) = members_length(members), members.job.data.x.shape
    share = (columns + 1) / rows if _is_summarized(members.job.data) else 1
    return length._replace(seconds=length.seconds * share)


@chunks.resumable(_path_length)
def _along_path(members: Members, method: Callable, chunk: chunks.Chunk | None) -> Fit:
    job, plan, summary = members.job, Plan(members.job.data), _is_summarized(members.job.data)
    order = 0 if summary or method is _by_lbfgs else plan.order
    problem, valid = build(
        job.data, exact=None if plan.kinked else False, order=order, fits=members.size, keep=not summary
    )
    problem = summarized(problem) if summary else problem
    shared = _Shared(members, problem, valid)
    reached = method(shared, chunk)
    seen = method is _by_newton and plan.count >= plan.width
    rank = shown_rank(plan, problem, reached.full_rank.any() if seen else None)

    def fit(scale: Array, progress: Progress) -> Fit:
        problem = shared.at(scale)
        if isinstance(problem, Moments):
            progress = unless_vague(problem, progress)
        return concluded(plan, problem, progress, rank)

    return jax.vmap(fit)(members.varying, reached)


@compiled
def _with_rank(data: Data, fits: Fit) -> Fit:
    design = build(data, exact=True)[0].design
    return fits.replace(rank=jnp.full_like(fits.rank, whitening(design, gram_root(design)).live.sum()))


def _together(members: Members) -> Fit | None:
    job, method = members.job, _method(members.job.data)
    if job.solver is not None or method is None:
        return None
    if _can_reckon(job):
        fits = _along_path(members, _by_reckoning)
        fits = update_if(_any_negative(fits.status), lambda _: _along_path(members, method), fits)
    else:
        fits = _along_path(members, method)
    return update_if(_any_negative(fits.rank), functools.partial(_with_rank, job.data), fits)


def _any_negative(values: Any) -> Any:
    return values is not None and ((np.asarray(values) if is_bare() else values) < 0).any()


def solve_path(job: Job, scales: Any) -> Fit:
    """The fits for all `scales`, stacked."""
    return solve_members(Members(job, scales, scaled_penalty, _together))


def _fit_path(loss: Any, sample: Sample, options: Options, scales: Any) -> Path:
    job = read_job(loss, sample, options)
    scales = read_scales(scales, job, 100)
    fits = solve_path(job, scales)
    if is_bare():
        report_members(
            fits, lambda _: (job.data, sample), job.limits.tol, lambda i: f"the fit at scale {scales[i]:.3g}"
        )
        fits = trimmed(fits)
    return Path(
        **{field.name: getattr(fits, field.name) for field in dataclasses.fields(fits)},
        scales=jnp.array(scales),
    )


def fit_path(
    loss: Any, x: Any, y: Any, *, penalty: Any, scales: Any = None, weights: Any = None, **options: Any
) -> Path:
    """One fit for each `scales[j] * penalty`, stacked. The `options` are those of `fit_linear`.

    `scales` is a vector, or how many to choose; by default 100. Under `L1` they fall from the least scale
    that zeroes every coefficient to 1/1000 of it. Chosen scales count as constants in a derivative.

    >>> from jaxrisk import losses, penalties
    >>> path = fit_path(losses.Squared(), [[-1], [1]], [-1, 1], penalty=penalties.L1(1.0), scales=[2, 1, 0])
    >>> path.predictor.coef.round(6).tolist()
    [[0.0], [0.5], [1.0]]
    """
    return enter(_fit_path, loss, x, y, weights, Options.of(options)._replace(penalty=penalty), scales)
