"""An Optax optimizer on batches of rows.

Batches run on from one epoch into the next, so none is short and every row counts alike. Steps go in blocks
and carry no guard. A block that meets an objective which is not finite is thrown away, and the run goes back
to its best block with steps of half the length.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose
from jaxrisk.parts.penalties import leaf_penalties
from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.status import Status
from jaxrisk.passes import shuffle
from jaxrisk.passes.terms import Rows
from jaxrisk.problems.model import Model
from jaxrisk.solvers import driver
from jaxrisk.solvers.driver import Limits, Progress
from jaxrisk.solvers.named.optimizer import Optax

# A block has about this many rows × parameters, but few enough steps that losing one costs little.
_BLOCK_WORK, _FEWEST_STEPS, _MOST_STEPS = 1 << 28, 4, 64
_SHORTEST = 2.0**-12
# A run has diverged, and not met a wall, if it fails after its objective has grown by this factor.
_BLOWN = 1e3
# The default optimizer is Adam, with a rate that falls from this to 0 as a cosine.
_RATE = 1e-2


class Place(NamedTuple):
    """All that is needed to go on from some step."""

    params: Any
    memory: Any
    steps: Array
    epoch: Array
    row: Array


class Run(NamedTuple):
    """The state of a run."""

    progress: Progress
    here: Place
    best: Place
    """The start of the block whose batches had the least mean objective."""
    least: Array
    first: Array
    """The objective at the start."""
    damping: Array
    resting: Array
    """Whether the last block left the parameters nearly where they were."""


def _optimizer(solver: Optax | None, limits: Limits) -> Optax:
    def rate(steps: Array) -> Array:
        return _RATE * jnp.cos(jnp.pi / 2 * steps / jnp.maximum(limits.max_steps, 1)) ** 2

    return Optax(optax.adam(rate)) if solver is None else solver


def begin(solver: Optax | None, progress: Progress, limits: Limits) -> Run:
    """The state at a start that `progress` has evaluated."""
    zero, first = progress.steps, progress.objective
    here = Place(progress.params, _optimizer(solver, limits).start(progress.params), zero, zero, zero)
    progress = progress._replace(params=None).recorded()
    return Run(progress, here, here, first + jnp.inf, first, jnp.ones_like(first), jnp.array(False))


def train(model: Model, solver: Optax | None, size: int, key: Array, run: Run, limits: Limits) -> Run:
    """Take steps on batches of `size` rows until the run has a status."""
    source, optimizer, seeds = model.source(), _optimizer(solver, limits), shuffle.seeds(key)
    dtype, count = float_dtype(*jax.tree.leaves(model.start)), source.count
    forms = leaf_penalties(model.penalty, model.start, dtype)
    length = min(max(_BLOCK_WORK // (size * model.size), _FEWEST_STEPS), _MOST_STEPS)

    def objective(params: Any, rows: Rows) -> Array:
        value = model.estimate(rows, params, count / size) + model.others(params)
        for form, leaf in zip(forms, jax.tree.leaves(params), strict=True):
            value += form.smooth(leaf) if "l2" in form.kinds else 0
            # Written so, the slope at 0 is 0.
            value += (form.l1 * jnp.sign(leaf) * leaf).sum() if "l1" in form.kinds else 0
        return value.astype(dtype)

    def block(run: Run) -> Run:
        start = run.here
        order = shuffle.shuffled(seeds, start.epoch, start.row, length * size, count).reshape(length, size)

        def step(number: Array, state: tuple) -> tuple:
            params, memory, values = state
            index = lax.dynamic_index_in_dim(order, number, keepdims=False, allow_negative_indices=False)
            rows = source.at(index)
            value, gradient = jax.value_and_grad(objective)(params, rows)
            updates, memory = optimizer.updates(lambda p: objective(p, rows), params, value, gradient, memory)
            leaves = zip(forms, jax.tree.leaves(params), jax.tree.leaves(updates), strict=True)
            moved = [form.project(a + run.damping * change).astype(a.dtype) for form, a, change in leaves]
            values = lax.dynamic_update_index_in_dim(values, value, number, 0, allow_negative_indices=False)
            return jax.tree.unflatten(jax.tree.structure(params), moved), memory, values

        taken = jnp.minimum(length, limits.max_steps - start.steps).astype(jnp.int32)
        params, memory, values = lax.fori_loop(0, taken, step, (*start[:2], jnp.zeros(length, dtype)))
        epochs, row = jnp.divmod(start.row + taken * size, count)
        end = Place(params, memory, start.steps + taken, start.epoch + epochs, row)
        return _after_block(run, end, values, limits.tol)

    return driver.drive(block, run, limits)


def _after_block(run: Run, end: Place, values: Array, tol: Any) -> Run:
    start, progress = run.here, run.progress
    mean = (values / jnp.maximum(end.steps - start.steps, 1)).sum().astype(values.dtype)
    pairs = zip(jax.tree.leaves(start.params), jax.tree.leaves(end.params), strict=True)
    moved, reach = jnp.stack([jnp.stack([jnp.abs(b - a).sum(), jnp.abs(b).sum()]) for a, b in pairs]).sum(
        axis=0
    )
    good = jnp.isfinite(mean) & jnp.isfinite(reach)
    best, least = choose(good & (mean <= run.least), (start, mean), (run.best, run.least))
    here = choose(good, end, best)
    damping = jnp.where(good, run.damping, run.damping / 2)
    blown = (jnp.isfinite(values) & (jnp.abs(values - run.first) > _BLOWN * jnp.abs(run.first))).any()
    history = progress.history
    if history is not None:
        number = jnp.arange(len(values))
        places = jnp.where(good & (start.steps + number > 0), start.steps + number, len(history))
        history = history.at[places].set(values, mode="drop")
    objective = jnp.where(here.steps == 0, run.first, jnp.where(good, mean, least))
    progress = progress._replace(steps=here.steps, objective=objective, history=history)
    progress = progress.ending(~good & (blown | (damping < _SHORTEST)), Status.STALLED)
    return Run(progress, here, best, least, run.first, damping, moved <= jnp.sqrt(tol) * reach)
