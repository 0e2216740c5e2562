"""The quick stage of a large bare fit on a CPU: the host drives it, so that every core reads rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import compiled
from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.progress import show
from jaxrisk.passes import subset
from jaxrisk.passes.cores import core_count, sum_on_cores
from jaxrisk.passes.design import is_small
from jaxrisk.passes.tiles import Portion
from jaxrisk.problems.building import Data, with_subset
from jaxrisk.problems.linear import Problem
from jaxrisk.problems.moments import moment_sums, summarized
from jaxrisk.solvers import driver, newton
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.newton_state import Run, State
from jaxrisk.tasks.fitting import quick
from jaxrisk.tasks.fitting.plan import Method, Plan
from jaxrisk.tasks.fitting.result import Fit

# XLA shares the product for a wider Gram matrix among the cores well enough by itself.
_WIDEST_MOMENTS = 128


@functools.partial(compiled, one_core=True)
def _read_portion(read: Callable, problem: Problem, others: tuple, portion: Portion) -> Any:
    return read(problem.replace(design=problem.design.replace(portion=portion)), *others)


def _leverages(problem: Problem, seen: subset.Outlook) -> Array:
    return subset.leverages(problem.design, seen)


@compiled
def _begin(data: Data, init: Linear | Fit | None, limits: Limits, history: int | None) -> tuple:
    problem, progress, losses = quick.begun(data, init, limits, history, keep=False)
    design = problem.design
    # Returning x from a compiled function would copy it.
    arrays = design.replace(x=None), problem.penalty, problem.null
    return (
        arrays,
        progress,
        (losses, subset.outlook(design)) if quick.subset_rows(data, init) else (None, None),
    )


@compiled
def _thin(data: Data, problem: Problem, init: Any, limits: Limits, progress: Progress, rows: tuple) -> tuple:
    losses, leverage = rows
    problem = with_subset(problem, losses, quick.subset_rows(data, init), leverage)
    run = quick.newton_run(Plan(data), problem, init, quick.newton_limits(problem, init, limits))
    state = newton.begin(run, progress)
    return run.thin and run.thin.design, run.limits, state, state.trial


@compiled
def _resume(run: Run, state: State, sums: tuple) -> tuple:
    state = newton.resume(run, state, sums)
    return state, state.trial


@compiled
def _end(data: Data, problem: Problem, progress: Progress, limits: Limits, moments: Any) -> tuple[Fit, Array]:
    if moments is None:
        progress = quick.newton_ended(Plan(data), problem, progress, limits)
    else:
        progress = quick.solve_moments(summarized(problem, moments), progress, limits)
    return quick.ended(Plan(data), problem, progress)


def _suits(plan: Plan, data: Data, init: Linear | Fit | None) -> bool:
    """Whether the work is mostly passes over rows that are not worth keeping."""
    large = not is_small(data.x.shape, float_dtype(data.x))
    if plan.method is Method.MOMENTS:
        return large and plan.width <= _WIDEST_MOMENTS
    return plan.method is Method.NEWTON and (large or quick.subset_rows(data, init) > 0)


def quick_fit(
    data: Data, init: Linear | Fit | None, limits: Limits, history: int | None
) -> tuple[Fit, Array]:
    """The quick stage from a start, or from a fit that has begun. The flag says whether it is pending."""
    if (cores := core_count(data.x)) == 1 or not _suits(plan := Plan(data), data, init):
        return quick.quick_whole(data, init, limits, history)
    (design, penalty, null), progress, (losses, seen) = _begin(data, init, limits, history)
    problem = Problem(data.loss, design.replace(x=data.x), penalty, null)

    def read(function: Callable, *others: Any) -> Any:
        return sum_on_cores(functools.partial(_read_portion, function, problem, others), cores)

    if plan.method is Method.MOMENTS:
        return _end(data, problem, progress, limits, read(moment_sums))
    unusual = seen is not None and np.asarray(seen.unusual)
    leverage = read(_leverages, seen) if unusual else np.zeros(data.x.shape[0], np.float32)
    thin, capped, state, trial = _thin(data, problem, init, limits, progress, (losses, leverage))
    run = quick.newton_run(plan, problem, init, capped)._replace(thin=thin and problem.replace(design=thin))
    if state.warm_turns is not None and np.asarray(state.warm_turns):
        state, trial = _resume(run, state, state.blank_sums)
    while np.asarray(state.progress.status) == driver.RUNNING:
        state, trial = _resume(run, state, read(Problem.sums, trial))
        show(int(np.asarray(state.progress.steps)), int(limits.max_steps), "step", state.progress.objective)
    return _end(data, problem, state.progress, limits, None)
