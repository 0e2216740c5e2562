"""A run from start to end. A bare call compiles each stage when it needs it, and a traced call holds all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.chunks import Chunk, Length, in_chunks
from jaxrisk.parts.control import choose, compiled, update_if
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.status import Status
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.implicit import with_derivative
from jaxrisk.problems.model import Model
from jaxrisk.problems.sensitivity import minimizer_tangent
from jaxrisk.problems.stationarity import may_be_blind
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import RUNNING, UNSURE, Limits, Progress
from jaxrisk.solvers.general import descent, kinks, marquardt, minibatch
from jaxrisk.solvers.general.descent import KINKED, Descent, Method
from jaxrisk.solvers.general.long_memory import long_memory, rehearsal_rows, rehearsed
from jaxrisk.solvers.general.proposals import proposals
from jaxrisk.tasks.minimizing.request import Job, Reached

# A step is taken to last this long for each row and parameter. An objective hides its rows, hence the least.
_SECONDS_PER_PRODUCT, _LEAST_SECONDS = 1e-9, 0.02


def _until_done(job: Job, advance: Callable, state: Any, judge: Callable = lambda state: state) -> Any:
    """Alternate `advance(job, state, until)` and `judge`, for as long as the run goes on."""
    if not is_bare():
        return lax.while_loop(lambda s: _has(s, RUNNING), lambda s: judge(advance(job, s, None)), state)

    def part(saved: Any, until: Any) -> tuple:
        now = state if saved is None else saved
        while (running := _has(now, RUNNING)) and np.asarray(now.progress.steps) < until:
            now = judge(advance(job, now, until))
        return now, now, (running, now.progress.steps, now.progress.objective)

    seconds = _SECONDS_PER_PRODUCT * (job.batch_size or job.objective.rows) * job.objective.size
    return in_chunks(part, Length(job.limits.max_steps, max(seconds, _LEAST_SECONDS)))


def _limits(job: Job, until: Any) -> Limits:
    return job.limits if until is None else job.limits._replace(chunk=Chunk(None, until))


def _method(job: Job, flat: Flat) -> Method:
    if job.solver is not None:
        return proposals(flat, job.solver, job.limits.tol)
    if isinstance(job.objective, Model) and marquardt.suits(job.objective):
        return marquardt.marquardt(flat, job.objective)
    return long_memory(flat)


@compiled
def _begin(job: Job) -> Descent:
    flat = Flat(job.objective)
    model, state = job.objective, descent.begin(flat, _method(job, flat), job.history)
    if (
        job.solver is None
        and isinstance(model, Model)
        and not marquardt.suits(model)
        and rehearsal_rows(model)
    ):
        state = rehearsed(model, state)
    return state._replace(progress=state.progress.ending(~(job.limits.tol >= 0), Status.INVALID))


@compiled
def _descend(job: Job, state: Descent, until: Any) -> Descent:
    flat = Flat(job.objective)
    return descent.descend(flat, _method(job, flat), state, _limits(job, until))


@compiled
def _judge(job: Job, state: Descent) -> Descent:
    return descent.judged(Flat(job.objective), state, job.limits.tol, monotone=job.solver is None)


@compiled
def _judge_kink(job: Job, state: Descent) -> Descent:
    return descent.judged_at_kink(Flat(job.objective), state, job.limits.tol)


@compiled
def _judge_blindness(job: Job, state: Descent) -> Descent:
    return descent.judged_for_blindness(Flat(job.objective), state)


def _has(state: Any, status: int) -> Any:
    return bool(np.asarray(state.progress.status) == status) if is_bare() else state.progress.status == status


def _result(job: Job, flat: Flat, progress: Progress, blind: Array) -> Reached:
    smooth, blind = jnp.array(False), blind & job.judged
    progress = progress._replace(
        status=jnp.where(blind & (progress.status == Status.OK), Status.STALLED, progress.status).astype(
            jnp.int32
        )
    )
    if job.polished:
        progress, smooth = descent.polished(flat, progress, job.limits.tol)
    params, objective, risk, history = jax.tree.map(
        lambda a: jnp.where(progress.status == Status.INVALID, jnp.nan, a),
        (progress.params, progress.objective, progress.risk, progress.padded_history()),
    )
    passes = jnp.ceil(progress.passes).astype(jnp.int32)
    return Reached(
        flat.unravel(params), objective, risk, progress.status, progress.steps, passes, history, smooth, blind
    )


@compiled
def _finish(job: Job, state: Descent) -> Reached:
    return _result(job, Flat(job.objective), descent.settled(state, job.limits.tol), state.blind)


def _on_all_rows(job: Job) -> Reached:
    def judge(state: Descent) -> Descent:
        return update_if(job.judged and _has(state, UNSURE), lambda s: _judge(job, s), state)

    state = _until_done(job, _descend, _begin(job), judge)
    if job.judged and job.objective.size <= kinks.MOST_KINKED:
        state = update_if(_has(state, KINKED), lambda s: _judge_kink(job, s), state)
    if job.judged:
        state = update_if(state.blind, lambda s: _judge_blindness(job, s), state)
    return _finish(job, state)


@compiled
def _score(job: Job, params: Any) -> tuple[Array, Array, Array]:
    flat = Flat(job.objective)
    vector = flat.penalty.project(flat.ravel(params))
    return vector, *flat.values(vector)


@compiled
def _begin_batches(job: Job, scored: tuple) -> minibatch.Run:
    flat, (vector, objective, risk) = Flat(job.objective), scored
    progress = driver.begin(vector, job.history)._replace(
        params=flat.unravel(vector), objective=objective, risk=risk
    )
    progress = progress.ending(
        ~(flat.objective.valid() & flat.penalty.valid & (objective > -jnp.inf)), Status.INVALID
    )
    return minibatch.begin(job.solver, progress.ending(objective == jnp.inf, Status.INFINITE), job.limits)


@compiled
def _train(job: Job, run: minibatch.Run, until: Any) -> minibatch.Run:
    return minibatch.train(job.objective, job.solver, job.batch_size, job.key, run, _limits(job, until))


def _failed(job: Job, run: minibatch.Run, objective: Any) -> Any:
    """Whether a run's last objective is not finite or, if it was to converge, far above its first."""
    xp: Any = np if is_bare() else jnp
    objective, first = xp.asarray(objective), xp.asarray(run.first)
    return xp.isfinite(first) & (~xp.isfinite(objective) | job.judged & (objective > first + abs(first)))


@compiled
def _finish_batches(
    job: Job, run: minibatch.Run, scored: tuple, failed: Any, start: tuple, stationary: Any
) -> Reached:
    # Batches are a sample of the rows, so even their best block may be no good on all of them.
    lost = failed & ~(scored[1] <= run.first)
    vector, objective, risk = choose(lost, start, scored)
    steps = jnp.where(lost, 0, jnp.where(failed, run.best.steps, run.progress.steps))
    passes = 2 + run.here.epoch + run.here.row / job.objective.rows
    status = jnp.where(failed, Status.STALLED, jnp.where(stationary, Status.OK, run.progress.status))
    status = jnp.where(run.progress.status == Status.INVALID, Status.INVALID, status).astype(jnp.int32)
    progress = run.progress._replace(
        params=vector, objective=objective, risk=risk, steps=steps, passes=passes, status=status
    )
    flat = Flat(job.objective)
    return _result(job, flat, progress, may_be_blind(flat))


@compiled
def _is_stationary(job: Job, vector: Array, first: Array) -> Any:
    return descent.is_stationary(Flat(job.objective), vector, first, job.limits.tol)


def _in_batches(job: Job) -> Reached:
    start = _score(job, job.objective.start)
    run = _until_done(job, _train, _begin_batches(job, start))
    scored = _score(job, run.here.params)
    failed = _failed(job, run, scored[1]) | _has(run, Status.STALLED)
    scored = update_if(failed, lambda _: _score(job, run.best.params), scored)
    resting = job.judged and (np.asarray(run.resting) if is_bare() else run.resting) & _has(
        run, Status.MAX_STEPS
    )
    stationary = update_if(resting, lambda _: _is_stationary(job, scored[0], run.first), np.array(False))
    return _finish_batches(job, run, scored, failed, start, stationary)


def _solve(job: Job) -> Reached:
    return _on_all_rows(job) if job.batch_size is None else _in_batches(job)


_solve_whole = compiled(_solve, "whole")


@compiled
def _tangent(job: Job, moves: Job, reached: Reached) -> Reached:
    params, objective, risk = minimizer_tangent(job, moves, reached.params, reached.smooth)
    history = None if reached.history is None else objective * jnp.full_like(reached.history, jnp.nan)
    return Reached(params, objective, risk, None, None, None, history, None, None)


def solve(job: Job) -> Reached:
    """The run, with derivatives from its optimality conditions."""
    if is_bare():
        # Several programs read the data, which must reach the device only once.
        return _solve(jax.tree.map(lambda a: jax.device_put(a) if _is_large_on_host(a) else a, job))

    def anywhere(job: Job) -> Reached:
        return solve(job) if is_bare() else _solve_whole(job)

    return with_derivative(anywhere, lambda job: job._replace(polished=True), _tangent, job)


def _is_large_on_host(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.size > 1000
