"""The central path of a piecewise loss, with `L1` and `Box` as further pieces, and Mehrotra's step along it.

Every *term*, be it a row or a coordinate's kink or bound, is weight × max over s in [lower, upper] of
s·e − softness·s²/2, for an excess e that is linear in θ. The method keeps each slope s strictly inside
its interval, so that it always carries a dual point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import choose, update_if
from jaxrisk.parts.losses.base import PiecewiseLoss
from jaxrisk.parts.matrices import (
    add_diagonal,
    epsilon,
    equilibrated,
    inner,
    inverse_factor,
    with_least_damping,
)
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.design import Design
from jaxrisk.problems.linear import Point, Problem

# The part of the way to the boundary that a step takes.
_TOWARD_BOUNDARY = 0.995
# Curvature below this many ε of the diagonal's is mostly rounding.
_LOST = 128
# A pull of this many ε of a typical one moves a direction without curvature by the size of an action.
_DRIFT = 16
# A bold step passes by the few rows that block it, and leaves them this part of their room.
_KEPT_ROOM = 0.1
# Excesses are computed anew once the parameters have shrunk by this factor.
_SHRUNK = 64

_Ends = tuple[Array, Array]
"""One array for the lower ends of the terms' intervals, and one for the upper."""


class Terms(NamedTuple):
    """The rows, then for each coordinate its L1 term, its lower bound and its upper bound."""

    weights: Array
    kinks: Array
    """What to subtract from the linear part of an excess."""
    spans: Any
    """Each term's room × force on the central path, relative to a typical row's."""
    softness: Any
    inertia: Array
    """Softness that only a change of slope feels. Without it, rows at their kink would drown all others."""
    bounded: _Ends
    """Whether an end is finite."""
    zeros: _Ends
    """Whether it is 0."""
    size: Array
    """A typical excess."""


class Iterate(NamedTuple):
    params: Array
    excess: Array
    slopes: Array
    rooms: _Ends
    """How far each slope is from its two ends."""
    forces: _Ends
    """The multipliers of those ends."""


def _excesses(problem: Problem, params: Array) -> Array:
    """The linear part of every term's excess."""
    rows = problem.design.product(params)
    return jnp.concatenate([rows, params, params, params]) if problem.penalty.kinked else rows


def _of_coordinates(problem: Problem, terms: Terms, values: Array) -> Any:
    if not problem.penalty.kinked:
        return 0.0
    return (terms.weights * values)[problem.design.count :].reshape(3, -1).sum(axis=0)


def start(problem: Problem, point: Point) -> tuple[Terms, Iterate]:
    design, penalty, params = problem.design, problem.penalty, point.params
    loss = cast(PiecewiseLoss, problem.loss)
    kinks = jax.vmap(loss.kink)(design.labels) - (0 if design.offset is None else design.offset)
    excess = design.product(params) - kinks
    # An infinite offset with a finite objective is a row that has no loss, whatever θ is.
    weights = jnp.where(jnp.isinf(excess), 0, design.weights)
    excess = jnp.where(weights > 0, excess, 0)
    lower, upper = problem.slope_bounds(excess, design.labels)
    size = inner(weights, jnp.abs(excess))
    # Most rows may start at their kink. A barrier below the others' excess would vanish long before the end.
    height = jnp.where(size > 0, inner(weights * jnp.abs(excess), jnp.abs(excess) / size), 1)
    size = jnp.where(size > 0, size, 1)
    widths = upper - lower
    typical = jnp.where(jnp.isinf(widths), size / loss.softness, widths) if loss.softness else widths
    softness: Any = loss.softness
    # Light rows get as much of the barrier as any other. With less, they would block every step.
    spans: Any = 1.0
    if design.weights.ndim:
        spans = 1 / jnp.clip(weights * (weights > 0).sum(dtype=weights.dtype), epsilon(size) ** 2, 1)
    inertia = epsilon(size) ** 0.5 * size / typical
    if penalty.kinked:
        ones, slope = jnp.ones_like(params), inner(weights, typical)
        bounds = jnp.concatenate([penalty.lower, penalty.upper])
        distances = jnp.where(jnp.isinf(bounds), 0, jnp.tile(params, 2) - bounds)
        softness = jnp.concatenate(
            [jnp.full_like(excess, softness), jnp.zeros(3 * len(params), params.dtype)]
        )
        weights = jnp.concatenate(
            [weights, penalty.l1 / slope, jnp.isfinite(bounds) / (8 * len(params))], dtype=params.dtype
        )
        inertia = jnp.pad(inertia, (0, 3 * len(params)))
        spans = jnp.concatenate([jnp.broadcast_to(spans, design.count), jnp.tile(ones, 3)])
        kinks, excess = (
            jnp.concatenate([kinks, 0 * ones, bounds]),
            jnp.concatenate([excess, params, distances]),
        )
        lower = jnp.concatenate([lower, -slope * ones, -jnp.inf * ones, 0 * ones])
        upper = jnp.concatenate([upper, slope * ones, 0 * ones, jnp.inf * ones])
        typical = jnp.concatenate([typical, jnp.tile(slope * ones, 3)])
    bounded = jnp.stack([lower > -jnp.inf, upper < jnp.inf]) & (weights > 0)[None]
    height *= spans * jnp.ones_like(excess)
    forces = jnp.maximum(jnp.stack([-excess, excess]), 0) + height[None]
    # Each slope starts where both its ends press equally hard.
    step = (typical * height)[None] / forces
    slopes = jnp.where(bounded[0], lower + step[0], jnp.where(bounded[1], upper - step[1], 0))
    slopes = jnp.where(
        bounded.all(axis=0), lower + (upper - lower) * (forces[1] / forces.sum(axis=0)), slopes
    )
    rooms = jnp.where(bounded, jnp.stack([slopes - lower, upper - slopes]), 1)
    rooms = jnp.maximum(rooms, epsilon(rooms) * typical[None])
    zeros, forces = bounded & (jnp.stack([lower, upper]) == 0), jnp.where(bounded, forces, 0)
    terms = Terms(weights, kinks, spans, softness, inertia, _apart(bounded), _apart(zeros), size)
    return terms, Iterate(params, excess, slopes, _apart(rooms), _apart(forces))


def _apart(ends: Array) -> _Ends:
    return ends[0], ends[1]


def total(weights: Array, values: Array) -> Array:
    """Σ weights × values. XLA would take the values' formula into the sum, and run it five times slower."""
    return inner(weights, lax.optimization_barrier(values))


def barrier_of(terms: Terms, rooms: _Ends, forces: _Ends) -> Array:
    """Σ weight × room × force: the gap, if the equations hold."""
    return total(terms.weights, rooms[0] * forces[0] + rooms[1] * forces[1])


def _solver(design: Design, give: Array, diagonal: Array, least: Array) -> tuple[Callable, Array]:
    """`solve(vector, finely)` for Zᵀ diag(give) Z + diag(diagonal), and whether it must solve finely.

    Along redundant columns, the rounding of stiff rows can hide a weak penalty. A second factor, from the
    rows in the coordinates of the first, then shows all curvature above the `least`.
    """
    scaled, scale = equilibrated(add_diagonal(design.gram(give), diagonal))
    half = with_least_damping(inverse_factor, scaled)
    basis, lost = scale[:, None] * half.T, (half * half).sum(axis=0).max() * _LOST * epsilon(half) > 1

    def refine(_: Array) -> Array:
        gram = design.replace(basis=design.expand(basis.T).T).gram(give)
        gram, sizes = equilibrated(gram + matmul(basis.T * (diagonal + least)[None], basis))
        return with_least_damping(inverse_factor, gram) * sizes[None]

    half = update_if(lost, refine, half)

    def solve(vector: Array, finely: Array) -> Array:
        middle = matmul(vector, basis)
        return matmul(basis, jnp.where(finely, matmul(matmul(half, middle), half), middle))

    return solve, lost


def _passed_by(old: Iterate, new: Iterate, blocking: Array) -> Iterate:
    """`new`, with the `blocking` terms, which are sharp rows, put back inside."""
    lower, upper = (jnp.maximum(a, _KEPT_ROOM * b) for a, b in zip(new.rooms, old.rooms, strict=True))
    share = (old.rooms[0] + old.rooms[1]) / (lower + upper)
    least = jnp.maximum(jnp.minimum(*new.forces), _KEPT_ROOM * jnp.minimum(*old.forces))
    inside = new._replace(
        slopes=old.slopes + (share * lower - old.rooms[0]),
        rooms=(share * lower, share * upper),
        forces=(jnp.maximum(-new.excess, 0) + least, jnp.maximum(new.excess, 0) + least),
    )
    return choose(blocking, inside, new)


def advanced(problem: Problem, terms: Terms, iterate: Iterate, bold: Array | None) -> Iterate:
    """A predictor and a corrector, on one factorization. Only sharp losses may take `bold` steps."""
    design, count, l2 = problem.design, problem.design.count, problem.penalty.l2
    params, excess, slopes, rooms, forces = iterate
    # The ends stay apart: XLA would copy them into and out of every stack.
    each = jax.tree.map
    nearness = each(lambda bounded, room: jnp.where(bounded, 1 / room, 0), terms.bounded, rooms)
    stiffness = forces[0] * nearness[0] + forces[1] * nearness[1]
    give = jnp.where(terms.weights > 0, 1 / (terms.softness + terms.inertia + stiffness), 0)
    typical = total(design.weights, (jnp.abs(slopes) + give * jnp.abs(excess))[:count])
    reach = jnp.maximum(terms.size, problem.reach(params)) if problem.penalty.kinked else terms.size
    least = _DRIFT * epsilon(params) * typical / reach * design.sizes
    solve, fine = _solver(design, give[:count], 2 * l2 + _of_coordinates(problem, terms, give), least)
    barrier = barrier_of(terms, rooms, forces)
    mean = barrier / inner(
        terms.weights * terms.spans, jnp.stack(terms.bounded).sum(axis=0, dtype=params.dtype)
    )
    if bold is not None:
        # The more rows share the curvature beyond the few that a vertex needs, the more may be passed by.
        shares = (terms.weights * give)[:count]
        shares /= shares.sum()
        allowance = 2 * (1 / inner(shares, shares) - design.width) * inner(shares, terms.weights[:count])
        # Rows that are passed by upset the balance, which the last steps must restore.
        bold &= barrier > epsilon(params) ** 0.4 * terms.size

    def follow(products: _Ends, turn: Array) -> tuple[_Ends, _Ends, Array]:
        """How rooms and forces change if the slopes `turn`, and how fast each term nears its boundary."""
        widening = jnp.where(terms.bounded[0], turn, 0), jnp.where(terms.bounded[1], -turn, 0)
        pressing = each(lambda p, f, n, w: (p - f * w) * n - f, products, forces, nearness, widening)
        speeds = each(
            lambda f, n, w, p: jnp.where(f > 0, jnp.maximum(-w * n, -p / f), 0),
            forces,
            nearness,
            widening,
            pressing,
        )
        return widening, pressing, jnp.maximum(*speeds) / _TOWARD_BOUNDARY

    def longest(speeds: Array) -> Array:
        length = 1 / speeds.max(initial=1)
        if bold is None:
            return length
        passing = bold * allowance / total(terms.weights[:count], jnp.where(speeds > 1, speeds, 0)[:count])
        return jnp.fmax(length, jnp.minimum(passing, 1 / speeds[count:].max(initial=1)))

    def aimed(products: _Ends, turn: Array) -> _Ends:
        """The corrector's aim for room × force, from how far the predictor gets."""
        widening, pressing, speeds = follow(products, turn)
        length = longest(speeds)
        reached = each(lambda a, b: jnp.maximum(a + length * b, 0), (rooms, forces), (widening, pressing))
        left = jnp.minimum(barrier_of(terms, *reached) / barrier, 1) ** 3
        aim = terms.spans * mean * (left if bold is None else jnp.where(bold, left * left, left))
        return each(lambda w, p: aim - w * p * length, widening, pressing)

    def direction(number: Array, carry: tuple) -> tuple:
        # The corrector solves for what the predictor left, so it also repairs that one's rounding.
        # After fine solves, which may move far, a third one only repairs.
        products, moved, shifted, turn = carry
        products = update_if(number == 1, lambda products: aimed(products, turn), products)
        aims = products[0] * nearness[0] - products[1] * nearness[1]
        turn = give * (excess + shifted - terms.softness * slopes + aims)
        pulled, smooth = slopes + turn, 2 * l2 * (params + moved)
        pull = design.pull(pulled[:count]) + _of_coordinates(problem, terms, pulled) + smooth
        move = -solve(pull, fine & (number < 2))
        shift = _excesses(problem, move)
        return products, moved + move, shifted + shift, turn + give * shift

    zeros = each(jnp.zeros_like, (rooms, params, excess, slopes))
    products, move, shift, turn = lax.fori_loop(0, 2 + fine, direction, zeros)
    widening, pressing, speeds = follow(products, turn)
    length = longest(speeds)
    new = each(lambda a, b: a + length * b, iterate, Iterate(move, shift, turn, widening, pressing))
    if bold is not None:
        blocking = (length * speeds > 1 + 4 * epsilon(length)) & (jnp.arange(len(speeds)) < count)
        new = _passed_by(iterate, new, blocking)
    # Near an end at 0, the room has the digits that the slope has lost.
    slopes = jnp.where(terms.zeros[0], new.rooms[0], jnp.where(terms.zeros[1], -new.rooms[1], new.slopes))
    return new._replace(slopes=slopes)


def snapped(problem: Problem, iterate: Iterate) -> Array:
    """The parameters, exactly on the kinks and bounds that they are converging to."""
    penalty, count, params = problem.penalty, problem.design.count, iterate.params
    if not penalty.kinked:
        return params
    rooms, forces = jnp.stack(iterate.rooms), jnp.stack(iterate.forces)
    # Of a room and its force, one vanishes. They are compared as fractions of their usual sizes.
    usual = problem.design.mean(forces[:, :count].sum(axis=0)) / rooms[:, :count].sum(axis=0).mean()
    held = (forces < 1e-3 * usual * rooms)[:, count:].reshape(2, 3, -1)
    params = jnp.where(held[1, 1] & jnp.isfinite(penalty.lower), penalty.lower, params)
    params = jnp.where(held[0, 2] & jnp.isfinite(penalty.upper), penalty.upper, params)
    return penalty.project(jnp.where(held[0, 0] & held[1, 0] & (penalty.l1 > 0), 0, params))


def refreshed(problem: Problem, terms: Terms, iterate: Iterate, peak: Array) -> tuple[Iterate, Array]:
    """Excesses that are only ever updated would keep the rounding of their `peak`."""

    def renew(_: tuple) -> tuple:
        return jnp.where(terms.weights > 0, _excesses(problem, iterate.params) - terms.kinks, 0), reach

    reach = problem.reach(iterate.params)
    excess, peak = update_if(peak > _SHRUNK * reach, renew, (iterate.excess, jnp.maximum(peak, reach)))
    return iterate._replace(excess=excess), peak
