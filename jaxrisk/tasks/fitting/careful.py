"""The last stages of the default solver: the rank, separation, and a solve in whitened coordinates."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.chunks import Chunk, Length, resumable
from jaxrisk.parts.control import choose, compiled, compiled_light, repeat, update_if
from jaxrisk.parts.precision import is_bare, matmul
from jaxrisk.parts.status import Status
from jaxrisk.passes import root as roots
from jaxrisk.passes.storage.sharded import shard_count
from jaxrisk.problems import redundancy, separation
from jaxrisk.problems.building import Data, build
from jaxrisk.problems.linear import Problem
from jaxrisk.problems.whitening import can_whiten, unseen_penalty, whitened, whitening
from jaxrisk.solvers import newton
from jaxrisk.solvers.driver import MISLED, UNSURE, Limits, Progress
from jaxrisk.solvers.interior_point import interior_point
from jaxrisk.solvers.newton_state import Run
from jaxrisk.tasks.fitting.plan import Plan
from jaxrisk.tasks.fitting.result import (
    UNKNOWN_RANK,
    UNPROVEN,
    Fit,
    as_direction,
    is_separated,
    to_fit,
    to_progress,
)

# Before so many steps, a fit shows too little of where it runs off to. It goes on to the second number.
_RIPE, _PAUSE = 7, 11


@compiled
def _with_sampled_rank(data: Data, fit: Fit) -> tuple[Fit, Array]:
    rank, certain, passes = redundancy.sampled_rank(build(data, keep=False)[0].design)
    return fit.replace(rank=jnp.where(certain, rank, UNKNOWN_RANK), passes=fit.passes + passes), ~certain


@compiled
def _survey(data: Data, fit: Fit) -> tuple[tuple, Array, Fit]:
    """A problem's arrays with exact statistics, the root of its Gram matrix, and the fit with its rank."""
    plan = Plan(data)
    problem, _ = build(data, exact=True, order=0 if plan.piecewise or data.loss.quadratic else plan.order)
    design = problem.design
    # Under L1 or Box there is little to whiten, so only the rank or a direction can need the root.
    needed = plan.ranked or not (plan.kinked and problem.attains)
    root = roots.gram_root(design) if needed else jnp.zeros((0, plan.width), design.dtype)
    rank = whitening(design, root).live.sum(dtype=jnp.int32) if plan.ranked else None
    # Returning x from a compiled function would copy it.
    arrays = design if design.formed else design.replace(x=None), problem.penalty, problem.null
    return arrays, root, fit.replace(rank=rank, passes=fit.passes + 1 + needed * roots.rounds(design))


@resumable(lambda problem, root, fit, limits, seconds: Length(limits.max_steps, seconds))
def _solve_carefully(
    problem: Problem, root: Array, fit: Fit, limits: Limits, _seconds: float, chunk: Chunk | None
) -> Fit:
    limits = limits._replace(chunk=chunk)
    progress, may_separate = to_progress(problem, fit), problem.may_separate
    plain = problem
    if can_whiten(problem, root):
        problem, basis = whitened(problem, root)
        progress = progress._replace(params=matmul(progress.params, basis.backward))
    if problem.attains and not problem.loss.quadratic:
        progress = interior_point(problem, progress, limits)
    else:
        # Separated rows run off by about one unit a step, so a young fit pauses for a search.
        pausing = (
            may_separate
            & ~is_separated(fit)
            & (fit.steps < _RIPE)
            & (limits.max_steps > _PAUSE)
            & (limits.tol > 0)
        )
        limits = limits._replace(max_steps=jnp.where(pausing, _PAUSE, limits.max_steps))
        progress = newton.solve(
            Run.of(problem, limits, patient=True)._replace(separated=is_separated(fit)), progress
        )
        progress = progress._replace(
            status=jnp.where(pausing & (progress.status == Status.MAX_STEPS), UNSURE, progress.status)
        )
    if "l2" in plain.penalty.kinds and problem.design.basis is not None:
        # Whitening rounds the penalty, which shows where strengths are far apart.
        params = problem.design.expand(progress.params)
        slip = plain.penalty.smooth(params) - problem.penalty.smooth(progress.params)
        gap = progress.gap + 2 * jnp.abs(slip) + unseen_penalty(plain, params)
        progress = progress._replace(objective=progress.objective + slip, gap=gap)
    return to_fit(
        problem,
        progress._replace(exists=progress.exists | ~jnp.asarray(may_separate)),
        fit.rank,
        fit.direction,
    )


@compiled
def _seek_direction(problem: Problem, root: Array, fit: Fit, limits: Limits) -> Fit:
    """Decide existence for a fit that has its gap, or hasten one that is running off."""
    progress = to_progress(problem, fit)
    point = problem.evaluate(progress.params)
    verdict = separation.search(problem, root, point, jnp.where(fit.status == UNPROVEN, fit.gap, 0))
    progress = progress._replace(passes=progress.passes + verdict.passes + 1, status=fit.status)

    def push(progress: Progress) -> Progress:
        far = separation.pushed(problem, point, verdict.direction)
        moved = progress.recorded().moved_to(problem, far)._replace(steps=progress.steps + 1)
        progress = choose((far.params != point.params).any(), moved, progress)
        return progress._replace(passes=progress.passes + 4)

    progress = update_if(
        verdict.found & (fit.status == UNSURE) & (fit.steps < limits.max_steps), push, progress
    )
    # Only a fit without L1 or Box promises to have shown existence.
    exists = verdict.decided | problem.penalty.kinked
    # A box can hide from the search that the intercepts alone separate.
    escape = jnp.zeros_like(verdict.direction).at[..., -1].set(problem.null.escape)
    direction = jnp.where(verdict.found, verdict.direction, escape)
    return to_fit(problem, progress._replace(exists=exists), fit.rank, as_direction(problem, direction))


def _careful(data: Data, fit: Fit, limits: Limits) -> Fit:
    (design, penalty, null), root, fit = _survey(data, fit)
    if not Plan(data).proven:
        return fit
    problem = Problem(data.loss, design if design.formed else design.replace(x=data.x), penalty, null)

    def solve(fit: Fit) -> Fit:
        seconds = Plan(data).step_seconds(hessian=True)
        fit = update_if(
            fit.status == UNSURE, lambda f: _solve_carefully(problem, root, f, limits, seconds), fit
        )
        if design.subset is None:
            return fit
        whole = problem.replace(design=problem.design.replace(subset=None))
        return update_if(
            fit.status == MISLED, lambda f: _solve_carefully(whole, root, f, limits, seconds), fit
        )

    def seek_and_solve(fit: Fit) -> Fit:
        wanted = _wants_direction(problem, fit)
        return solve(update_if(wanted, lambda fit: _seek_direction(problem, root, fit, limits), fit))

    return _closed(solve(fit) if problem.attains else repeat(3, seek_and_solve, fit))


@compiled_light
def _wants_direction(problem: Problem, fit: Fit) -> Array:
    running = (fit.status == UNSURE) & (fit.steps >= _RIPE) & problem.may_separate & ~is_separated(fit)
    return running | (fit.status == UNPROVEN)


@compiled_light
def _closed(fit: Fit) -> Fit:
    return fit.replace(status=jnp.where(fit.status < 0, Status.STALLED, fit.status).astype(jnp.int32))


def completed(data: Data, fit: Fit, limits: Limits) -> Fit:
    """A pending `fit`, with the proof or the rank that it lacks."""
    plan = Plan(data)
    pending: Any = np.True_
    dense = not plan.sparse and shard_count(data.x) == 1
    if plan.ranked and plan.shrunk and dense and redundancy.sample_size(plan.count, plan.width):
        solved = (np.asarray(fit.status) if is_bare() else fit.status) >= 0
        fit, pending = update_if(solved, lambda _: _with_sampled_rank(data, fit), (fit, pending))
    return update_if(pending, lambda fit: _careful(data, fit, limits), fit)
