"""The quick stage of the default solver, which settles most fits."""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.chunks import Chunk, resumable
from jaxrisk.parts.control import choose
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import Status
from jaxrisk.passes.subset import subset_size
from jaxrisk.problems.building import Data, build_whole, with_subset
from jaxrisk.problems.linear import Problem
from jaxrisk.problems.moments import Moments, summarized
from jaxrisk.solvers import driver, newton, row_space
from jaxrisk.solvers.driver import UNSURE, Limits, Progress
from jaxrisk.solvers.newton_state import Run
from jaxrisk.solvers.quasi_newton import quasi_newton
from jaxrisk.solvers.truncated_newton import truncated_newton
from jaxrisk.solvers.working_set import working_set
from jaxrisk.tasks.fitting.handover import (
    capped,
    concluded,
    is_pending,
    length,
    shown_rank,
    unless_vague,
    yielded,
    yielding,
)
from jaxrisk.tasks.fitting.plan import Method, Plan
from jaxrisk.tasks.fitting.result import (
    Fit,
    to_progress,
)

# Steps after which a first method yields to the careful one, where there is a choice.
_QUASI_NEWTON_STEPS = 300
_NEWTON_STEPS = 40
# Under a penalty on every column nothing runs off, and most of those steps are cheap ones of BFGS.
_HELD_NEWTON_STEPS = 150


def start(problem: Problem, init: Linear | None, limits: Limits, history: int | None) -> Progress:
    """The null model, or `init`. From an `init` that is worse, the first step goes to the null model."""
    null = problem.null
    progress = driver.begin(null.params, history)
    plain = "lower" not in problem.penalty.kinds and not problem.others
    if init is None:
        return progress._replace(objective=null.risk, risk=null.risk).recorded() if plain else progress
    given = problem.evaluate(problem.penalty.project(problem.standardize(init.coef, init.intercept)))
    progress = progress.moved_to(problem, given).recorded().ending(~given.finite, driver.failure(given))
    objective = null.risk if plain else problem.evaluate(null.params).objective
    leap = progress._replace(params=null.params, objective=objective, steps=progress.steps + 1)
    return choose(
        given.finite & (objective < given.objective) & (limits.max_steps > 0), leap.recorded(), progress
    )


def newton_limits(problem: Problem, init: Linear | Fit | None, limits: Limits) -> Limits:
    """How far Newton's method may go in this stage."""
    steps = jnp.where(problem.attains | problem.may_separate, _NEWTON_STEPS, _HELD_NEWTON_STEPS)
    steps += init.steps if isinstance(init, Fit) else 0
    return limits if problem.loss.quadratic and not problem.penalty.kinked else capped(limits, steps)


def newton_run(plan: Plan, problem: Problem, init: Linear | Fit | None, limits: Limits) -> Run:
    """How Newton's method runs in this stage. What it reaches must go through `newton_ended`."""
    from_null = init is None and "lower" not in problem.penalty.kinds
    # Where few rows lie on a quadratic piece, the Hessian is singular in passing.
    return Run.of(problem, limits, patient=not plan.smooth, from_null=from_null)


def newton_ended(plan: Plan, problem: Problem, progress: Progress, limits: Limits) -> Progress:
    """The record of a `newton_run`, with what it has left for a later stage."""
    if problem.loss.quadratic and plan.smooth:
        return progress
    progress = yielded(progress, limits)
    if not plan.piecewise:
        return progress
    # Only the careful stage sees how far nearly redundant columns can lead, and finds the least norm.
    redundant, done = ~progress.full_rank & problem.has_free_columns, progress.status == Status.OK
    unproven = redundant & ~done | (progress.status < 0)
    return progress._replace(
        status=jnp.where(redundant & done & (not problem.penalty.kinked), UNSURE, progress.status),
        gap=jnp.where(unproven, progress.objective * (1 + epsilon(progress.gap) ** 0.5), progress.gap),
    )


def solve_moments(moments: Moments, progress: Progress, limits: Limits) -> Progress:
    """Least squares, without reading the rows again."""
    progress = progress._replace(passes=progress.passes + 1)
    solve = functools.partial(newton.newton, moments, patient=False)
    if moments.penalty.kinked:
        return unless_vague(moments, yielding(solve, progress, limits, _NEWTON_STEPS))
    return unless_vague(moments, solve(progress, limits))


def _solve_quickly(
    plan: Plan, problem: Problem, progress: Progress, limits: Limits, init: Linear | Fit | None
) -> Progress:
    if plan.method is Method.CAREFUL:
        return progress.ending(True, UNSURE)
    if plan.method is Method.WORKING_SET:
        return working_set(problem, progress, limits, plan.working_sets[0])
    if plan.method is Method.ROW_SPACE:
        rows = row_space.read_rows(problem)
        if plan.ranked:
            progress = progress._replace(full_rank=row_space.are_independent(problem, rows))
        return yielding(
            functools.partial(row_space.in_row_space, problem, rows), progress, limits, _NEWTON_STEPS
        )
    if plan.method is Method.QUASI_NEWTON:
        method = truncated_newton if plan.sparse and plan.proven and not plan.kinked else quasi_newton
        if not (plan.working_sets or (plan.square and plan.proven)):
            return method(problem, progress, limits)
        progress = progress.ending(problem.has_free_columns, UNSURE)
        return yielding(functools.partial(method, problem), progress, limits, _QUASI_NEWTON_STEPS)
    if plan.method is Method.MOMENTS:
        return solve_moments(summarized(problem), progress, limits)
    run = newton_run(plan, problem, init, newton_limits(problem, init, limits))
    return newton_ended(plan, problem, newton.solve(run, progress), limits)


def subset_rows(data: Data, init: Linear | Fit | None) -> int:
    """The size of this stage's subset; 0 if it needs none, or if one has misled the `Fit` so far."""
    plan = Plan(data)
    if plan.method is Method.QUASI_NEWTON and not plan.sparse:
        return subset_size(data.x, max(plan.outputs, min(plan.width, 1024)))
    return (
        subset_size(data.x, plan.order) if plan.method is Method.NEWTON and not isinstance(init, Fit) else 0
    )


def begun(
    data: Data, init: Linear | Fit | None, limits: Limits, history: int | None, *, keep: bool = True
) -> tuple[Problem, Progress, Array]:
    """The problem without a subset, the start, and each row's loss under the null model."""
    plan = Plan(data)
    # A gap that forgives rounding must know each column's size, even if the pilot saw only one value.
    strict = plan.method is Method.ROW_SPACE or (plan.smooth and plan.method is not Method.QUASI_NEWTON)
    problem, valid, losses = build_whole(
        data,
        exact=False if strict else None,
        keep=keep and plan.method not in (Method.MOMENTS, Method.CAREFUL),
    )
    progress = to_progress(problem, init) if isinstance(init, Fit) else start(problem, init, limits, history)
    status = jnp.where(valid, progress.status, Status.INVALID).astype(jnp.int32)
    return problem, progress._replace(status=status), losses


def ended(plan: Plan, problem: Problem, progress: Progress) -> tuple[Fit, Array]:
    """The fit, and whether it `is_pending`."""
    blind = plan.method in (Method.QUASI_NEWTON, Method.WORKING_SET)
    blind |= plan.method is Method.NEWTON and plan.count < plan.width
    rank = shown_rank(plan, problem, None if blind else progress.full_rank)
    fit = concluded(plan, problem, progress, rank)
    return fit, is_pending(fit)


@resumable(length)
def quick_whole(
    data: Data, init: Linear | Fit | None, limits: Limits, history: int | None, chunk: Chunk | None
) -> tuple[Fit, Array]:
    """The stage as one program: the fit, and whether it `is_pending`."""
    plan, limits = Plan(data), limits._replace(chunk=chunk)
    problem, progress, losses = begun(data, init, limits, history)
    problem = with_subset(problem, losses, subset_rows(data, init))
    return ended(plan, problem, _solve_quickly(plan, problem, progress, limits, init))
