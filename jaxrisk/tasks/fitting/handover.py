"""How a stage of the default solver ends, and what it leaves to the next."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.chunks import Length
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import Status
from jaxrisk.passes.products import square
from jaxrisk.problems.building import Data
from jaxrisk.problems.linear import HESSIAN_ROUNDING, Problem
from jaxrisk.problems.moments import Moments
from jaxrisk.problems.whitening import shows_full_rank, shows_independent_rows
from jaxrisk.solvers.driver import UNSURE, Limits, Progress
from jaxrisk.tasks.fitting.plan import Plan
from jaxrisk.tasks.fitting.result import (
    UNKNOWN_RANK,
    Fit,
    to_fit,
)


def capped(limits: Limits, steps: Any) -> Limits:
    return limits._replace(max_steps=jnp.minimum(limits.max_steps, steps))


def yielded(progress: Progress, limits: Limits) -> Progress:
    """The record of a run with fewer steps than the `limits` allow, handed on if it is unfinished."""
    unfinished = (
        (progress.status == Status.MAX_STEPS)
        | (progress.status == Status.STALLED)
        | (progress.status == Status.OK) & (limits.tol == 0)
    )
    return progress._replace(
        status=jnp.where(unfinished & (progress.steps < limits.max_steps), UNSURE, progress.status)
    )


def yielding(solve: Any, progress: Progress, limits: Limits, steps: int) -> Progress:
    """Run `solve` for at most `steps`, and leave to the careful stage what it does not finish."""
    return yielded(solve(progress, capped(limits, steps)), limits)


def unless_vague(moments: Moments, progress: Progress) -> Progress:
    """The record, handed on if its `OK` rests on a risk that the moments cannot resolve."""
    vague = moments.is_vague(progress.params) & (progress.status == Status.OK)
    return progress._replace(status=jnp.where(vague, UNSURE, progress.status))


def concluded(plan: Plan, problem: Problem, progress: Progress, rank: Any) -> Fit:
    """The fit after a stage that does not search for a direction."""
    if plan.square and plan.proven:
        return to_fit(
            problem, progress._replace(exists=progress.exists | ~jnp.asarray(problem.may_separate)), rank
        )
    escape = Linear(
        jnp.zeros((*problem.null.escape.shape, len(problem.design.scale)), progress.params.dtype),
        problem.null.escape * plan.proven,
    )
    return to_fit(problem, progress._replace(exists=True), rank, escape)


def length(data: Data, start: Any, limits: Limits, *_: Any) -> Length:
    """How long a stage may run."""
    return Length(limits.max_steps, Plan(data).step_seconds())


def shown_rank(plan: Plan, problem: Problem, full_rank: Array | None = None) -> Array | None:
    """The rank if it is full, else `UNKNOWN_RANK`. Unless `full_rank` says which, a Gram matrix does."""
    if not plan.ranked:
        return None
    design, wide = problem.design, plan.count < plan.width
    if full_rank is None and wide:
        full_rank = shows_independent_rows(design, square(design.weighted_rows().T))
    elif full_rank is None:
        gram = problem.matrix if isinstance(problem, Moments) else design.gram(sampled=True)
        full_rank = shows_full_rank(problem, gram, HESSIAN_ROUNDING * epsilon(gram))
    most = jnp.broadcast_to(design.weights > 0, plan.count).sum() if wide else plan.width
    return jnp.where(full_rank, most, UNKNOWN_RANK)


def is_pending(fit: Fit) -> Any:
    """Whether a later stage has work to do."""
    return (fit.status < 0) | (fit.status != Status.INVALID) & (fit.rank is not None and fit.rank < 0)
