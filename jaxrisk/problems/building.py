"""From a user's sample to a `Problem`: weights, labels, the null model, standardization and the subset."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import update_if
from jaxrisk.parts.losses.base import ConvexLoss, PiecewiseLoss
from jaxrisk.parts.matrices import epsilon, totals
from jaxrisk.parts.penalties import other_terms, separable
from jaxrisk.parts.precision import float_dtype, matmul
from jaxrisk.parts.separable import Separable
from jaxrisk.passes import subset, survey
from jaxrisk.passes.blocks import first_kept
from jaxrisk.passes.design import Design
from jaxrisk.passes.labels import labels_valid
from jaxrisk.passes.storage.sharded import shard_count
from jaxrisk.passes.weights import scaled
from jaxrisk.problems.linear import Null, Problem, per_row


class Data(NamedTuple):
    """What a linear fit is asked, with shapes already checked."""

    x: Any
    y: Any
    weights: Any
    offset: Any
    loss: ConvexLoss
    penalty: Any
    intercept: bool
    shape: tuple[int, ...]
    """Of one action."""
    ranked: bool = True
    """False if nobody will read the fit's rank."""


def raw_design(data: Data, usable: Array | None = None) -> tuple[Design, Array]:
    """The rows as they are, with harmless values in those that are removed, and whether they are valid.

    Rows of weight 0 that are `usable` stay as they are, so that the derivative in their weight is right.
    """
    (count, columns), dtype, loss = data.x.shape, float_dtype(data.x), data.loss
    action = jnp.zeros(data.shape, dtype)
    given = data.weights
    found = scaled(given if usable is None else jnp.where(usable, given, lax.stop_gradient(given)), count)
    valid = found.valid & labels_valid(loss, action, data.y, found.kept)
    labels = None if data.y is None else jax.vmap(lambda label: loss.read(action, label)[1])(data.y)
    offset = None if data.offset is None else jnp.asarray(data.offset, dtype)
    weights = jnp.asarray(1 / count, dtype)
    if (kept := found.kept) is not None:
        weights = (found.shares / found.total).astype(dtype)
        if usable is None:
            weights = jnp.where(kept, jnp.maximum(weights, jnp.finfo(dtype).tiny), 0)
        kept = kept if usable is None else usable
        labels, offset = jax.tree.map(
            lambda a: jnp.where(per_row(kept, a), a, first_kept(a, kept)[None]), (labels, offset)
        )
    ones = jnp.ones(columns, dtype)
    sizes = jnp.ones(columns + data.intercept, dtype)
    design = Design(data.x, labels, offset, weights, 0 * ones, ones, sizes, data.intercept, kept=usable)
    return design.replace(shards=shard_count(data.x)), valid


def _null_intercept(loss: ConvexLoss, design: Design, action: Array) -> tuple[Array, bool, Array]:
    """The intercept to start from, whether it is the best one, and the signs of its infinite entries."""
    if not design.intercept or design.labels is None:
        return action, not design.intercept, action
    weights, labels, offset = jnp.broadcast_to(design.weights, design.count), design.labels, design.offset
    shifted = offset is not None and loss.quadratic
    best = loss.bayes_action(labels - offset if shifted else labels, weights)
    if best is None and isinstance(loss, PiecewiseLoss):
        # Tolerances are measured from the start, so it must not be as far away as large labels are from 0.
        rows = survey.pilot(design)
        kinks = jax.vmap(loss.kink)(rows.labels) - (0 if rows.offset is None else rows.offset)
        return jnp.median(jnp.where(jnp.isinf(kinks), 0, kinks), axis=0), False, action
    if best is None:
        return action, False, action
    best, far = best.astype(action.dtype), -math.log(epsilon(action))
    intercept = jnp.where(jnp.isinf(best), jnp.sign(best) * far, best)
    if offset is not None and not shifted:
        intercept -= matmul(weights, jnp.where(jnp.isinf(offset), 0, offset))
    intercept = intercept - intercept.mean() if loss.shift_invariant else intercept
    return intercept, offset is None or shifted, jnp.where(jnp.isinf(best), jnp.sign(best), 0)


def _null(loss: ConvexLoss, design: Design, penalty: Separable, shape: tuple[int, ...]) -> tuple[Null, Array]:
    """The null model and each row's loss under it. It reads no columns."""
    zero = jnp.zeros(shape, design.dtype)
    intercept, is_best, escape = _null_intercept(loss, design, zero)
    params = jnp.zeros_like(penalty.l2)
    params = penalty.project(params.at[..., -1].set(intercept) if design.intercept else params)

    def at_null(method: Any, rows: Any) -> Array:
        actions = jnp.broadcast_to(intercept, (len(rows.weights), *shape))
        return jax.vmap(method)(actions if rows.offset is None else actions + rows.offset, rows.labels)

    losses = design.map(lambda rows: at_null(loss.value, rows), work=zero.size)
    risk = design.mean(losses)
    reference = risk if is_best else jnp.zeros_like(risk)
    if design.intercept and design.labels is not None:
        # Equal labels have a null objective of 0, and then the objective at zero takes its place.
        first = first_kept(design.labels, None)
        equal = (totals((design.labels != first[None]).astype(jnp.float32))[0] == 0) & (
            design.offset is None or escape.any()
        )
        reference = jnp.where(equal, loss.value(zero, first), reference)
    if "lower" in penalty.kinds:
        reference = jnp.where((params[..., : len(design.scale)] == 0).all(), reference, 0)
    if isinstance(loss, PiecewiseLoss):
        curvature = jnp.asarray(loss.curvature or 0, design.dtype)
    else:
        curvature = jnp.abs(at_null(loss.curvatures, survey.pilot(design))).mean()
    offset_size: Any = 0.0
    if design.offset is not None:
        sizes = jnp.where(jnp.isinf(design.offset), 0, jnp.abs(design.offset))
        offset_size = design.mean(sizes.reshape(design.count, -1).mean(axis=1))
    return Null(params, risk, reference, curvature, offset_size, escape), losses


def standardized_penalty(data: Data, design: Design) -> Separable:
    """The built-in terms of the penalty, in the design's coordinates."""
    shape = (*data.shape, len(design.scale))
    form, scale = separable(data.penalty, shape, design.dtype), jnp.broadcast_to(design.scale, shape)
    info = jnp.finfo(design.dtype)

    def strength(given: Array, scaled: Array) -> Array:
        return jnp.where(given > 0, jnp.clip(scaled, info.tiny, info.max * info.eps), scaled)

    def with_intercept(values: Array, last: Any) -> Array:
        return jnp.pad(
            values, [(0, 0)] * len(data.shape) + [(0, int(design.intercept))], constant_values=last
        )

    return Separable(
        with_intercept(strength(form.l1, form.l1 / scale), 0),
        with_intercept(strength(form.l2, form.l2 / scale / scale), 0),
        with_intercept(form.lower * scale, -math.inf),
        with_intercept(form.upper * scale, math.inf),
        form.valid,
        form.kinds,
    )


def build(
    data: Data, *, exact: Any = False, order: int = 0, fits: int = 1, keep: bool = True
) -> tuple[Problem, Array]:
    """The problem, and whether its labels, weights and settings are valid. Bad rows show in the first pass.

    Columns are standardized from all rows if `exact` is True, or if it is None and the pilot finds one
    constant. The design gets a subset if that pays for `fits` Hessians of this `order`, and may `keep` Z.
    """
    problem, valid, losses = build_whole(data, exact=exact, keep=keep)
    return with_subset(problem, losses, subset.subset_size(data.x, order, fits)), valid


def with_subset(problem: Problem, losses: Any, size: int, leverage: Any = None) -> Problem:
    """The problem with a subset of this `size`, if any. The rows' `leverage` is found unless it is given."""
    design = problem.design
    if not size:
        return problem
    if leverage is None:
        seen, even = subset.outlook(design), jnp.zeros(design.count, jnp.float32)
        leverage = update_if(seen.unusual, lambda _: subset.leverages(design, seen), even)
    return problem.replace(design=design.replace(subset=subset.choose_subset(design, losses, leverage, size)))


def build_whole(data: Data, *, exact: Any = False, keep: bool = True) -> tuple[Problem, Array, Array]:
    """As `build`, without a subset. Last come the rows' losses under the null model."""
    raw, valid = raw_design(data)
    design = survey.roughly_standardized(raw)

    def refine(_: tuple) -> tuple:
        refined = survey.standardized(design)
        return refined.center, refined.scale

    loss = data.loss
    flat = loss.binary or not isinstance(loss, PiecewiseLoss)
    forgiving = flat and exact is not False
    exact = False if design.sparse else exact
    wanted = (survey.pilot_extremes(design) == 0).any() if exact is None else exact
    center, scale = update_if(wanted, refine, (design.center, design.scale))
    design = design.replace(center=center, scale=scale)
    design = design.kept_if_small() if keep else design
    penalty = standardized_penalty(data, design)
    null, losses = _null(data.loss, design, penalty, data.shape)
    null = null._replace(faintness=survey.faintness(raw, design)) if forgiving else null
    return Problem(data.loss, design, penalty, null, other_terms(data.penalty)), valid & penalty.valid, losses


def build_beside(data: Data, frame: Design, *, own_labels: bool) -> tuple[Problem, Array]:
    """As `build`, on the standardized rows of `frame`, which many fits then share.

    Without `own_labels`, the frame's labels serve too, and are taken to be valid.
    """
    raw, valid = raw_design(data)
    design = frame.replace(labels=raw.labels if own_labels else frame.labels, weights=raw.weights)
    valid = valid if own_labels else scaled(data.weights, raw.count).valid
    penalty = standardized_penalty(data, design)
    return Problem(
        data.loss, design, penalty, _null(data.loss, design, penalty, data.shape)[0]
    ), valid & penalty.valid


def unstandardized(problem: Problem) -> Problem:
    """A problem that does not keep Z, in the user's own coordinates."""
    design, penalty = problem.design, problem.penalty
    scale, sizes = (
        jnp.pad(values, (0, int(design.intercept)), constant_values=1)
        for values in (design.scale, design.scale + jnp.abs(design.center))
    )
    scale = jnp.broadcast_to(scale, penalty.l2.shape)
    arrays = penalty.l1 * scale, penalty.l2 * scale * scale, penalty.lower / scale, penalty.upper / scale
    design = design.replace(
        center=jnp.zeros_like(design.center), scale=jnp.ones_like(design.scale), sizes=sizes
    )
    return problem.replace(design=design, penalty=Separable(*arrays, penalty.valid, penalty.kinds))
