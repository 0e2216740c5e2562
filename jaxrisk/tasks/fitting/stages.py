"""The default solver: a quick stage that settles most fits, and careful ones for the rest.

Each stage is compiled apart, so a bare call compiles only those that its data call for.
"""

import functools

from jaxrisk.parts.chunks import Chunk, resumable
from jaxrisk.parts.control import compiled, hastily, update_if
from jaxrisk.parts.predictors import Linear
from jaxrisk.problems.building import Data, build
from jaxrisk.solvers.driver import MISLED, UNSURE, Limits, Progress
from jaxrisk.solvers.homotopy import homotopy, trailhead
from jaxrisk.solvers.quasi_newton import quasi_newton
from jaxrisk.solvers.working_set import working_set
from jaxrisk.tasks.fitting.careful import completed
from jaxrisk.tasks.fitting.handover import (
    concluded,
    is_pending,
    length,
    yielding,
)
from jaxrisk.tasks.fitting.large import quick_fit
from jaxrisk.tasks.fitting.plan import Method, Plan
from jaxrisk.tasks.fitting.quick import subset_rows
from jaxrisk.tasks.fitting.result import (
    Fit,
    to_progress,
)

# Up to this order, a tableau of all columns was 3 to 10 times as fast as larger working sets.
_TABLEAU_ORDER, _TABLEAU_STEPS = 2048, 200


@resumable(length)
def _without_matrix(data: Data, fit: Fit, limits: Limits, size: int | None, chunk: Chunk | None) -> Fit:
    """Go on with a working set of this `size`, or else with L-BFGS."""
    plan, limits = Plan(data), limits._replace(chunk=chunk)
    problem, _ = build(data, exact=None, order=0 if size or plan.sparse else plan.outputs)
    progress = to_progress(problem, fit)
    progress = (
        working_set(problem, progress, limits, size) if size else quasi_newton(problem, progress, limits)
    )
    return concluded(plan, problem, progress, fit.rank)


@compiled
def _by_tableau(data: Data, fit: Fit, limits: Limits) -> Fit:
    plan = Plan(data)
    problem, _ = build(data, exact=None, order=plan.order)
    progress = to_progress(problem, fit)

    def solve(progress: Progress, limits: Limits) -> Progress:
        return homotopy(problem, trailhead(problem, progress.params), progress, limits)[0]

    return concluded(plan, problem, yielding(solve, progress, limits, _TABLEAU_STEPS), fit.rank)


def default_fit(data: Data, init: Linear | None, limits: Limits, history: int | None) -> Fit:
    """Fit by the fastest method that reaches a proof. `history` is the length to keep, if any."""
    plan = Plan(data)
    arguments = plan, data, init, limits, history
    return hastily(_staged, *arguments) if plan.outputs == 1 and not plan.sparse else _staged(*arguments)


def _staged(plan: Plan, data: Data, init: Linear | None, limits: Limits, history: int | None) -> Fit:
    fit, pending = quick_fit(data, init, limits, history)

    def go_on(fit: Fit) -> Fit:
        if plan.working_sets:
            if plan.shrunk and plan.affords_tableau and plan.order <= _TABLEAU_ORDER:
                fit = update_if(fit.status == UNSURE, lambda fit: _by_tableau(data, fit, limits), fit)
            for size in plan.working_sets[plan.method is Method.WORKING_SET :] + [None] * (not plan.square):
                fit = update_if(fit.status == UNSURE, functools.partial(without_matrix, size), fit)
            return update_if(is_pending(fit), careful, fit) if plan.square else fit
        if plan.method is Method.NEWTON and subset_rows(data, None):
            fit = update_if(fit.status == MISLED, lambda fit: quick_fit(data, fit, limits, history)[0], fit)
            return update_if(is_pending(fit), careful, fit)
        return careful(fit) if plan.square else without_matrix(None, fit)

    def without_matrix(size: int | None, fit: Fit) -> Fit:
        return _without_matrix(data, fit, limits, size)

    def careful(fit: Fit) -> Fit:
        return completed(data, fit, limits)

    staged = plan.square or plan.working_sets or plan.method is Method.ROW_SPACE
    return update_if(pending, go_on, fit) if staged else fit
