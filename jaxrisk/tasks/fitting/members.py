"""Many fits on one x. They first go together, sharing each pass; any that this leaves unsettled go alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts import chunks
from jaxrisk.parts.control import compiled, compiled_light, update_if
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.progress import map_counted
from jaxrisk.parts.status import Status
from jaxrisk.passes.tiles import even_size, tile_bytes
from jaxrisk.problems.building import Data, build, build_beside
from jaxrisk.problems.implicit import with_derivative
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Progress
from jaxrisk.solvers.newton import newton
from jaxrisk.tasks.fitting import solving
from jaxrisk.tasks.fitting.careful import completed
from jaxrisk.tasks.fitting.handover import (
    concluded,
    is_pending,
    shown_rank,
    yielding,
)
from jaxrisk.tasks.fitting.plan import Method, Plan
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.solving import Job

# Above this order, a member's own Hessians cost more than all its passes, so sharing those gains little.
_MOST_SHARED_ORDER = 256
# Members that go together hold vectors of this many tiles' bytes.
_LANE_TILES = 8
_SHARED_STEPS = 30
# A member that starts near its minimum takes about as long as this many plain steps.
_MEMBER_STEPS = 4


class Members(NamedTuple):
    """Fits that differ from `job` as `vary(job.data, varying[i])` says."""

    job: Job
    varying: Any
    """A pytree whose arrays have one entry for each member."""
    vary: Callable[[Data, Any], Data]
    together: Callable[["Members"], Fit | None]
    """A first attempt at all of them, if there is a fast one."""
    common: Any = None
    """What else `vary` needs, as a dict that is joined to `varying[i]`."""

    @property
    def size(self) -> int:
        """How many there are."""
        return len(jax.tree.leaves(self.varying)[0])

    def data(self, varying: Any, data: Data | None = None) -> Data:
        """The data of the member that has this entry of `varying`."""
        return self.vary(data or self.job.data, varying if self.common is None else varying | self.common)


def can_share(job: Job) -> bool:
    """Whether fits like `job` can take their Newton steps side by side."""
    plan = Plan(job.data)
    return (
        job.solver is None
        and plan.method in (Method.NEWTON, Method.MOMENTS)
        and plan.order <= _MOST_SHARED_ORDER
    )


def members_length(members: Members, *_: Any) -> chunks.Length:
    """Roughly how long the members take together."""
    return chunks.Length(members.size, _MEMBER_STEPS * Plan(members.job.data).step_seconds(), "fit")


def in_lanes(
    function: Callable[[Any, int], Any], varying: Any, data: Data, chunk: chunks.Chunk | None
) -> Any:
    """`function(varying[i], lanes)` for each i, with `lanes` at a time under `vmap`."""
    count, plan = len(jax.tree.leaves(varying)[0]), Plan(data)
    numbers = max(plan.count, 32 * plan.order if plan.working_sets else 4 * plan.order**2)
    lanes = even_size(count, _LANE_TILES * tile_bytes() // (numbers * float_dtype(data.x).itemsize))
    if lanes == count:
        return jax.vmap(lambda one: function(one, lanes))(varying)

    def group(index: Array) -> Any:
        return jax.vmap(lambda one: function(one, lanes))(
            jax.tree.map(lambda a: jnp.asarray(a)[index], varying)
        )

    # The last group is filled up with copies, so that one program serves all.
    indices = np.minimum(np.arange(-(-count // lanes) * lanes), count - 1).reshape(-1, lanes)
    groups = chunks.scan(chunk, lambda _, index: (None, group(index)), None, indices, lanes)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], groups)


def attempted(job: Job, params: Array, valid: Array, solve: Callable, steps: int) -> Progress:
    """A member's progress after at most `steps` of `solve(progress, limits)` from `params`."""
    progress = driver.begin(params, job.history).ending(~valid, Status.INVALID)
    return yielding(solve, progress, job.limits, steps)


@chunks.resumable(members_length)
def side_by_side(
    members: Members, starts: Linear | None, stacked: bool, labels_vary: bool, chunk: chunks.Chunk | None
) -> Fit:
    """Newton's method on all members at once, from one start or from `stacked` ones.

    The job's own weights must be positive wherever a member's are.
    """
    job, plan = members.job, Plan(members.job.data)
    pooled, pooled_valid = build(job.data, exact=None if plan.kinked else False)
    frame = pooled.design.replace(kept=pooled.design.weights > 0)

    def one(arguments: Any, lanes: int) -> Fit:
        varying, start = arguments if stacked else (arguments, starts)
        data = members.data(varying)
        problem, valid = build_beside(data, frame.replace(lanes=lanes), own_labels=labels_vary)
        params = problem.null.params
        if start is not None:
            params = problem.standardize(start.coef, start.intercept)
            # A member's own objective can stand in for its null objective, which would cost a pass.
            escape = problem.null.escape if problem.penalty.kinked else pooled.null.escape
            zero = jnp.zeros_like(pooled.null.risk)
            problem = problem.replace(null=pooled.null._replace(risk=zero, reference=zero, escape=escape))
        solve, valid = functools.partial(newton, problem, patient=False), valid & (pooled_valid | labels_vary)
        progress = attempted(job, problem.penalty.project(params), valid, solve, _SHARED_STEPS)
        return concluded(plan, problem, progress, shown_rank(plan, problem, progress.full_rank))

    return in_lanes(one, (members.varying, starts) if stacked else members.varying, job.data, chunk)


def _origin(data: Data) -> Linear:
    return Linear(jnp.zeros((*data.shape, data.x.shape[1]), float_dtype(data.x)))


@compiled_light
def as_start(fit: Fit) -> Linear:
    """The predictor of a fit, or of each of many, with zeros where it is no good place to start from."""
    good = (fit.status == Status.OK) | (fit.status < 0)
    return jax.tree.map(
        lambda a: jnp.where(good.reshape(good.shape + (1,) * (a.ndim - good.ndim)) & jnp.isfinite(a), a, 0),
        fit.predictor,
    )


def _alone(members: Members, varying: Any, start: Linear) -> Fit:
    job = members.job
    return solving.solve(job._replace(data=members.data(varying), init=job.init if job.solver else start))


def _unsettled(fit: Fit) -> Any:
    # Rows that spoil a shared pass may be of no concern to this member.
    return is_pending(fit) | (fit.status == Status.INVALID) | (fit.status == Status.INFINITE)


def _finish_bare(members: Members, fits: Fit | None) -> Fit:
    fits = None if fits is None else jax.tree.map(np.array, fits)
    indices = list(range(members.size)) if fits is None else np.flatnonzero(_unsettled(fits)).tolist()
    start = members.job.init or _origin(members.job.data)

    def finish(index: int) -> Fit:
        nonlocal start
        varying, fit = jax.tree.map(lambda a: a[index], (members.varying, fits))
        if fit is not None and fit.status == Status.OK:
            return completed(members.data(varying), fit, members.job.limits)
        fit = _alone(members, varying, start if fit is None else as_start(fit))
        start = as_start(fit)
        return fit

    done = map_counted(finish, indices, "fit")
    if fits is None:
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *done))
    for index, fit in zip(indices, done, strict=True):
        for whole, part in zip(jax.tree.leaves(fits), jax.tree.leaves(fit), strict=True):
            whole[index] = part
    return jax.device_put(fits)


def _finish_traced(members: Members, fits: Fit | None) -> Fit:
    if fits is None:

        def chain(start: Linear, varying: Any) -> tuple[Linear, Fit]:
            fit = _alone(members, varying, start)
            return as_start(fit), fit

        return lax.scan(chain, members.job.init or _origin(members.job.data), members.varying)[1]

    def mend(arguments: tuple) -> Fit:
        varying, fit = arguments
        return update_if(_unsettled(fit), lambda fit: _alone(members, varying, as_start(fit)), fit)

    return update_if(_unsettled(fits).any(), lambda fits: lax.map(mend, (members.varying, fits)), fits)


def _solve_traced(members: Members) -> Fit:
    return _finish_traced(members, members.together(members))


_solve_compiled = compiled(_solve_traced, "whole")


def _solve(members: Members) -> Fit:
    return _finish_bare(members, members.together(members)) if is_bare() else _solve_compiled(members)


@compiled
def _tangents(members: Members, moves: Members, fits: Fit) -> Fit:
    def one(arguments: tuple) -> Fit:
        varying, moved, fit = arguments
        return solving.tangent(members.data, (varying, members.job.data), (moved, moves.job.data), fit)

    return lax.map(jax.checkpoint(one), (members.varying, moves.varying, fits))


def solve_members(members: Members) -> Fit:
    """All the fits, stacked, with their derivatives."""
    if is_bare():
        return _solve(members)
    return with_derivative(_solve, lambda m: m._replace(job=solving.polished(m.job)), _tangents, members)
