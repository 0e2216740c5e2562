"""Whether the objective falls for ever along some direction, and if so, along which.

An *entry* is one output of one row. Its loss is *open* if it only tends to its infimum as the action runs
off, as the logistic loss does. A direction separates if it moves open entries that way, and no other entry.

Near the infimum, only entries whose slope has almost vanished can be separated, so the direction lies in the
null space of all the others. If the fit's own part in that space does not separate, a fit within that space
shows more entries that cannot be, and the space shrinks. Separation does not depend on how large a positive
weight is, so the search counts all kept rows alike.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.matrices import add_diagonal, damped_solver, epsilon
from jaxrisk.parts.penalties import separable
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.batch import Batch
from jaxrisk.passes.root import gram_root, rounds
from jaxrisk.problems.certificate import extreme_room
from jaxrisk.problems.linear import Point, Problem, per_row
from jaxrisk.problems.whitening import whitening

# Eigenvalues of a whitened Gram matrix, and moves relative to the largest, are 0 below this many ε.
_ZERO = 128
_MOST_ROUNDS = 16
# After so many rounds that rule out no entry, the null space is refined, and the search is given up.
_IDLE_TO_REFINE, _IDLE_TO_STOP = 2, 5
# Each step of the fit within the null space takes separated entries about one unit further out.
_INNER_STEPS = 60
_INNER_ROOM = 0.01


class Verdict(NamedTuple):
    """`direction` is 0 unless one was `found`. If neither that nor `decided` holds, existence stays open."""

    direction: Array
    found: Array
    decided: Array
    passes: Array


class _Search(NamedTuple):
    columns: Array
    """Those that a direction may move."""
    candidates: Array
    guess: Array
    verdict: Verdict
    rounds: Array
    idle: Array


def _openings(problem: Problem, batch: Batch, like: Array) -> Array:
    """+1 or −1 for an entry that is open that way, else 0. Softmax's classes are open downward."""
    lower, upper = problem.slope_bounds(like, batch.labels)
    upward = (upper == 0) & (not problem.loss.shift_invariant)
    return jnp.where(lower == 0, -1, jnp.where(upward, 1, 0)).astype(like.dtype)


def _counted(batch: Batch, like: Array) -> Array:
    """Entries that no weight of 0 or infinite offset has taken out of the problem."""
    kept = jnp.broadcast_to(per_row(batch.weights > 0, like), like.shape)
    return kept if batch.offset is None else kept & jnp.isfinite(batch.offset)


def _gains(problem: Problem, batch: Batch, direction: Array) -> Array:
    """How far `direction` moves each entry toward its open end. Any move of another entry is a loss."""
    moves = batch.times(direction)
    openings = _openings(problem, batch, moves)
    if problem.loss.shift_invariant:
        moves -= jnp.take_along_axis(moves, (openings == 0).argmax(axis=1)[:, None], axis=1)
    return jnp.where(_counted(batch, moves), jnp.where(openings == 0, -jnp.abs(moves), openings * moves), 0)


def _extremes(problem: Problem, params: Array, room: Any, gap: Any = 0.0) -> Array:
    """Open entries whose slope is within `room` of 0 or could hide in the `gap`, and uncounted ones."""
    params = problem.design.expand(params)

    def mark(batch: Batch) -> Array:
        slopes = problem.losses_and_slopes(problem.actions(batch, params), batch.labels)[1]
        small = (jnp.abs(slopes) <= room) | (per_row(batch.weights, slopes) * jnp.abs(slopes) < 2 * gap)
        return (_openings(problem, batch, slopes) != 0) & small | ~_counted(batch, slopes)

    return problem.design.map(mark, work=problem.outputs)


def _null_basis(problem: Problem, candidates: Array, live: Array, refine: Array) -> Array:
    """Orthonormal directions that move no entry but the candidates, among columns of zeros.

    A Gram matrix takes moves below about √ε for none. To `refine` is to measure those again on the rows.
    """

    def curvatures(batch: Batch) -> tuple:
        fixed = (~batch.values).astype(batch.z.dtype)
        if fixed.ndim == 1 or not problem.loss.shift_invariant:
            return fixed, None if fixed.ndim == 1 else 0 * fixed
        shares = jnp.where(fixed > 0, fixed / fixed.sum(axis=1, keepdims=True), 0)
        return fixed - shares, jnp.sqrt(shares)

    marked = problem.replace(design=problem.design.replace(values=candidates))
    barred = jnp.diag(jnp.tile(~live, problem.outputs).astype(problem.design.dtype))
    if problem.loss.shift_invariant:
        barred += jnp.tile(jnp.eye(len(live), dtype=barred.dtype), (problem.outputs,) * 2) / problem.outputs
    values, vectors = jnp.linalg.eigh(marked.weighted_gram(curvatures) + barred)
    zero = _ZERO * epsilon(barred)

    def refined(_: Array) -> Array:
        basis = vectors * jnp.sqrt(zero / jnp.maximum(values, zero))[None]
        directions = problem.design.expand(basis.T.reshape(len(basis), problem.outputs, -1))

        def term(batch: Batch) -> Array:
            fixed = ~batch.values.reshape(len(batch.weights), 1, -1)
            moves = batch.times(directions.reshape(-1, directions.shape[-1]))
            moves = jnp.where(fixed, moves.reshape(len(fixed), len(basis), -1), 0)
            if problem.loss.shift_invariant:
                shift = moves.sum(axis=2, keepdims=True) / fixed.sum(axis=2, keepdims=True)
                moves = jnp.where(fixed, moves - shift, 0)
            moves = (jnp.sqrt(batch.weights)[:, None, None] * moves).swapaxes(1, 2).reshape(-1, len(basis))
            return matmul(moves.T, moves)

        gram = marked.design.sum(term, work=len(basis) * problem.outputs)
        outside = matmul(barred, basis)
        squares, turn = jnp.linalg.eigh(gram + matmul(outside.T, outside))
        # Whitening magnifies the rounding of a move.
        whitener: Any = problem.design.basis
        noise = zero * jnp.minimum(zero + epsilon(gram) * (whitener**2).sum(), 1)
        return matmul(basis, turn) * (squares <= noise)[None]

    return update_if(refine, refined, vectors * (values <= zero)[None])


def _gain_range(problem: Problem, direction: Array) -> tuple[Array, Array]:
    def extent(batch: Batch) -> tuple:
        gains = _gains(problem, batch, direction).reshape(len(batch.weights), -1)
        return gains.min(axis=1), gains.max(axis=1)

    least, most = problem.design.map(extent, work=problem.outputs)
    return least.min(), most.max()


class _Inner(NamedTuple):
    params: Array
    objective: Array
    move: Array
    gain: Array
    length: Array
    steps: Array


def _fit_within(problem: Problem, candidates: Array, null: Array) -> _Inner:
    """Newton's method from 0 in the span of `null`, on the rows that can move there."""
    design, zeros = problem.design, problem.null.params
    moving = candidates.reshape(design.count, -1).any(axis=1)
    problem = problem.replace(design=design.replace(weights=design.weights * moving))

    def step(old: _Inner) -> _Inner:
        point = problem.evaluate(old.params + old.length * old.move)
        hessian, gradient = problem.hessian(point.params), matmul(point.gradient.reshape(-1), null)
        damping = _ZERO / 16 * epsilon(zeros) * jnp.trace(hessian)
        move = -damped_solver(add_diagonal(matmul(matmul(null.T, hessian), null), damping))(gradient)
        new = _Inner(
            point.params,
            point.objective,
            matmul(null, move).reshape(zeros.shape),
            -(move * gradient).sum(),
            jnp.minimum(2 * old.length, 1),
            old.steps,
        )
        better = point.finite & (point.objective <= old.objective + point.rounding)
        return choose(better, new, old._replace(length=old.length / 4))._replace(steps=old.steps + 1)

    def going(state: _Inner) -> Array:
        return (state.gain * design.count > _INNER_ROOM**2) & (state.steps < _INNER_STEPS)

    one = jnp.ones((), zeros.dtype)
    return lax.while_loop(going, step, _Inner(zeros, one * jnp.inf, zeros, one, one, jnp.zeros((), int)))


def _cleaned(direction: Array) -> Array:
    return jnp.where(jnp.abs(direction) > _ZERO * epsilon(direction) * jnp.abs(direction).max(), direction, 0)


def _into_box(problem: Problem, direction: Array) -> Array:
    """A softmax cannot see a shift of all classes, and one takes `direction` clear of a single bound."""
    if not (problem.loss.shift_invariant and "lower" in problem.penalty.kinds):
        return direction
    least, most = direction.min(axis=0, keepdims=True), direction.max(axis=0, keepdims=True)
    lower, upper = jnp.isfinite(problem.penalty.lower), jnp.isfinite(problem.penalty.upper)
    return direction - jnp.where(lower, least, jnp.where(upper, most, 0))


def search(problem: Problem, root: Array, point: Point, gap: Array) -> Verdict:
    """Decide existence from a `point` near the infimum. A direction is verified on all rows."""
    design, penalty, params = problem.design, problem.penalty, point.params
    no, count = jnp.array(False), jnp.zeros((), int)
    passes = count + 1
    if design.weights.ndim:
        kept = (design.weights > 0).astype(design.dtype)
        design = design.replace(weights=kept / kept.sum())
        root, passes = gram_root(design), passes + rounds(design)

    def examine(state: _Search) -> _Search:
        basis = whitening(design, root * state.columns[None])
        zeros = jnp.zeros((*params.shape[:-1], len(basis.live)), params.dtype)
        within = problem.replace(
            design=design.replace(
                basis=basis.forward, sizes=jnp.ones(len(basis.live), params.dtype), offset=_voids(design)
            ),
            penalty=separable(None, zeros.shape, zeros.dtype),
            null=problem.null._replace(params=zeros),
        )
        null = _null_basis(within, state.candidates, basis.live, state.idle >= _IDLE_TO_REFINE)
        coordinates = matmul(null, matmul(matmul(state.guess, basis.backward).reshape(-1), null))
        coordinates = coordinates.reshape(zeros.shape)
        direction = _cleaned(_into_box(problem, within.design.expand(coordinates)))
        least, most = _gain_range(problem, direction)
        slack = (
            _ZERO * epsilon(params) * jnp.maximum(most, within.reach(coordinates) + problem.reach(direction))
        )
        separates = (least >= -slack) & (most > 16 * slack)
        blocked = (direction != 0) & jnp.isfinite(jnp.where(direction > 0, penalty.upper, penalty.lower))
        blocked = separates & blocked.reshape(-1, design.width).any(axis=0)
        found = separates & ~blocked.any()
        verdict = Verdict(
            jnp.where(found, direction / most, 0), found, found | ~null.any(), state.verdict.passes + 2
        )

        def narrow(state: _Search) -> _Search:
            inner = _fit_within(within, state.candidates, null)
            candidates = state.candidates & _extremes(within, inner.params, _INNER_ROOM, inner.gain)
            return state._replace(
                candidates=candidates,
                guess=within.design.expand(inner.params),
                verdict=state.verdict._replace(passes=state.verdict.passes + 2 * inner.steps + 1),
                idle=state.idle + (candidates == state.candidates).all(),
            )

        state = state._replace(columns=state.columns & ~blocked, verdict=verdict, rounds=state.rounds + 1)
        return update_if(~verdict.decided & ~separates, narrow, state)

    def going(state: _Search) -> Array:
        return ~state.verdict.decided & (state.rounds < _MOST_ROUNDS) & (state.idle < _IDLE_TO_STOP)

    inside = (penalty.lower < params) & (params < penalty.upper) | problem.loss.shift_invariant
    columns = (problem.free & inside).reshape(-1, design.width).all(axis=0)
    candidates = _extremes(problem, params, extreme_room(point), gap)
    state = _Search(columns, candidates, params, Verdict(0 * params, no, no, passes), count, count)
    verdict = lax.while_loop(going, examine, state).verdict
    return choose(_is_faint(problem, verdict.direction), Verdict(0 * params, no, no, verdict.passes), verdict)


def _is_faint(problem: Problem, direction: Array) -> Array:
    """Whether it moves a column whose ordinary rows, beside its outliers, would all seem to stay still."""
    if (faintness := problem.null.faintness) is None:
        return jnp.array(False)
    moved = (direction != 0).reshape(-1, problem.design.width).any(axis=0)[: len(faintness)]
    return (moved & (faintness * (problem.design.count * (4 * _ZERO * epsilon(direction)) ** 2) > 1)).any()


def _voids(design: Any) -> Array | None:
    """Of the offsets, only the infinite ones bear on separation."""
    return None if design.offset is None else jnp.where(jnp.isinf(design.offset), design.offset, 0)


def pushed(problem: Problem, point: Point, direction: Array) -> Point:
    """`point` moved along `direction` until the losses that it lowers are lost in rounding.

    Entries with a gain too small to trust set the distance only in a second trial, which must do better.
    """
    eps = epsilon(direction)
    small = eps / 16 * jnp.minimum(jnp.maximum(problem.null.reference, point.objective), 1)

    def trial(turn: Array, best: Point) -> Point:
        def distance(batch: Batch) -> Array:
            slopes = problem.losses_and_slopes(problem.actions(batch, point.params), batch.labels)[1]
            gains = _gains(problem, batch, direction)
            trusted = gains > jnp.where(turn == 0, eps**0.5, _ZERO * eps)
            needed = jnp.where(trusted, jnp.log(jnp.abs(slopes) / small) / gains, 0)
            return needed.reshape(len(needed), -1).max(axis=1)

        length = jnp.nanmax(problem.design.map(distance, work=problem.outputs), initial=0)
        far = problem.evaluate(point.params + length * direction)
        allowance = jnp.where(turn == 0, best.rounding, -best.rounding - far.rounding)
        return choose(far.objective <= best.objective + allowance, far, best)

    return lax.fori_loop(0, 2, trial, point)
