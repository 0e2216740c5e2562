"""The numerical column space, and coordinates in which an ill-conditioned problem is a round one."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.matrices import (
    add_diagonal,
    cholesky,
    diagonal,
    epsilon,
    equilibrated,
    inner,
    inverse_factor,
)
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.separable import Separable
from jaxrisk.passes.design import Design
from jaxrisk.problems.linear import HESSIAN_ROUNDING, Problem

RANK_ROUNDING = 32
"""Singular values below this many ε of the largest are rounding. Duplicates gave at most a third of it."""

# Among more columns under `L1` or `Box`, few go free, and the decomposition would cost as much as the fit.
_MOST_PARTLY_WHITENED = 256


class Basis(NamedTuple):
    """θ = φ `forward`ᵀ and φ = θ `backward`. Coordinates that are not `live` have zero columns."""

    forward: Array
    backward: Array
    live: Array


def storage_noise(design: Design) -> Array:
    """The rounding error that each standardized column had before its center was taken off."""
    noise = epsilon(design) / 2 * jnp.abs(design.center) / design.scale
    return jnp.pad(noise, (0, int(design.intercept)))


def shows_full_rank(problem: Problem, hessian: Array, noise: float) -> Array:
    """Whether a Hessian, whose entries have this relative `noise`, proves that no column is redundant."""
    width = problem.design.width
    gram = jnp.trace(hessian.reshape(-1, width, len(hessian) // width, width), axis1=0, axis2=2)
    return is_regular(gram, noise, storage_noise(problem.design))


def is_regular(gram: Array, noise: float, storage: Array) -> Array:
    """Whether `gram` is definite beyond its relative `noise`, and the error of its columns in `storage`."""
    scaled, scale = equilibrated(gram)
    margin = 8 * noise + gram[-1, -1] * (16 * storage * scale) ** 2
    return ~jnp.isnan(inverse_factor(scaled - jnp.diag(margin))[-1, -1])


def shows_independent_rows(design: Design, gram: Array, factors: Any = 1.0) -> Array:
    """Whether the weighted rows' `gram`, of columns times `factors`, proves that no kept row is redundant."""
    sizes, storage = diagonal(gram), 16 * storage_noise(design) * factors
    margin = 8 * HESSIAN_ROUNDING * epsilon(gram) * sizes.max() + inner(storage, storage)
    return ~jnp.isnan(cholesky(add_diagonal(gram, jnp.where(design.weights > 0, -margin, 1)))[-1, -1])


def _norms(matrix: Array) -> Array:
    largest = jnp.abs(matrix).max(axis=0, initial=jnp.finfo(matrix.dtype).tiny)
    return largest * jnp.linalg.norm(matrix / largest[None], axis=0)


def _column_weights(design: Design, root: Array, strengths: Array) -> tuple[Array, Array]:
    """Each column's size, penalty included, and its reciprocal: 0 for one that varies by rounding alone."""
    norms = _norms(root)
    sizes = jnp.hypot(norms, strengths)
    return sizes, jnp.where((norms > storage_noise(design)) & (norms > 0), 1 / sizes, 0)


def _is_live(values: Array, noise: Array) -> Array:
    return values > jnp.maximum(RANK_ROUNDING * epsilon(values) * values.max(initial=0), noise)


def whitening(
    design: Design, root: Array, strengths: Array | None = None, span: Array | None = None
) -> Basis:
    """Coordinates in which RᵀR + diag(strengths²) is the identity on its numerical range.

    They give the least norm in standardized coordinates. A `span`, for columns of size 1, confines them.
    """
    sizes, reciprocals = _column_weights(
        design, root, jnp.zeros((), root.dtype) if strengths is None else strengths
    )
    stacked = root * reciprocals[None]
    if strengths is not None and span is None:
        stacked = jnp.concatenate([stacked, jnp.diag(strengths * reciprocals)])
    elif strengths is not None and span is not None:
        stacked = jnp.concatenate([matmul(stacked, span), (strengths * reciprocals)[:, None] * span])
    _, values, vectors = jnp.linalg.svd(stacked, full_matrices=False)
    vectors = vectors.T if span is None else matmul(span, vectors.T)
    live = _is_live(values, _norms((storage_noise(design) * reciprocals)[:, None] * vectors))
    forward = reciprocals[:, None] * vectors * jnp.where(live, 1 / values, 0)[None]
    return Basis(forward, sizes[:, None] * vectors * jnp.where(live, values, 0)[None], live)


def _orthonormal(columns: Array) -> Array:
    """A basis of the span, with zero columns beyond its dimension."""
    norms = _norms(columns)
    vectors, values, _ = jnp.linalg.svd(columns / jnp.where(norms > 0, norms, 1)[None], full_matrices=False)
    return vectors * (values > epsilon(values) * values[0])[None]


def _solution_span(problem: Problem, root: Array, strengths: Array) -> Array | None:
    """Coefficients are a combination of the few rows: one for the penalized columns, one for the rest."""
    if 2 * len(root) >= problem.design.width:
        return None
    sizes, reciprocals = _column_weights(problem.design, root, strengths)
    rows = root.T * reciprocals[:, None]
    freedom = jnp.minimum(sizes / strengths, jnp.finfo(root.dtype).max ** 0.4) ** 2
    parts = _graded_span(rows, jnp.where(strengths > 0, freedom, 0)), rows
    # Each on its own: a faint direction of the free columns would gather rounding from the penalized ones.
    masks = (((reciprocals > 0) & own)[:, None] for own in (strengths > 0, strengths == 0))
    return jnp.concatenate(
        [mask * _orthonormal(mask * a) for a, mask in zip(parts, masks, strict=True)], axis=1
    )


def _graded_span(rows: Array, factors: Array) -> Array:
    """A basis of the columns of diag(factors) `rows`, for factors that may be many orders apart.

    Householder's QR keeps the digits of small rows if the large ones come first and have no zeros.
    """
    size = rows.shape[1]
    mix = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0].astype(rows.dtype)
    graded = factors[:, None] * matmul(rows, mix)
    order = jnp.argsort(-jnp.abs(graded).max(axis=1))
    return jnp.linalg.qr(graded[order])[0][jnp.argsort(order)] * (factors > 0)[:, None]


def _partly_whitened(problem: Problem, root: Array) -> tuple[Problem, Basis]:
    """Under `L1` or `Box`, only the columns that no penalty touches may be mixed. They keep their places."""
    design, penalty = problem.design, problem.penalty
    untouched = (penalty.l1 + penalty.l2 == 0) & jnp.isinf(penalty.lower) & jnp.isinf(penalty.upper)
    untouched = untouched.reshape(-1, design.width).all(axis=0)
    basis, places = whitening(design, root * untouched[None]), jnp.cumsum(untouched) - 1
    both, others = untouched[:, None] & untouched[None], jnp.eye(design.width, dtype=design.dtype)
    forward, backward = (jnp.where(both, matrix[:, places], others) for matrix in basis[:2])
    live = basis.live[places] | ~untouched
    # Bounds hold the coordinates that are not live.
    lower, upper = (jnp.where(jnp.broadcast_to(live, a.shape), a, 0) for a in (penalty.lower, penalty.upper))
    penalty = dataclasses.replace(penalty, lower=lower, upper=upper, kinds=penalty.kinds | {"lower", "upper"})
    return _in_basis(problem, Basis(forward, backward, live), penalty)


def _in_basis(problem: Problem, basis: Basis, penalty: Separable) -> tuple[Problem, Basis]:
    design = problem.design.replace(basis=basis.forward, sizes=_norms(basis.forward))
    null = problem.null._replace(params=matmul(problem.null.params, basis.backward))
    return problem.replace(design=design, penalty=penalty, null=null), basis


def unseen_penalty(problem: Problem, params: Array) -> Array:
    """The part of the L2 penalty that whitening may take for rounding, and so leave unminimized."""
    least = (
        (4 * RANK_ROUNDING * epsilon(params)) ** 2
        * problem.design.width
        * problem.null.positive_curvature
        / 2
    )
    return problem.penalty.smooth(jnp.where(problem.penalty.l2 < least, params, 0))


def can_whiten(problem: Problem, root: Array) -> bool:
    """Whether `whitened` is worth its cost. Without columns, a quantile stays exactly one of the labels."""
    partly = len(root) == problem.design.width <= _MOST_PARTLY_WHITENED
    return len(problem.design.scale) > 0 and (partly or not problem.penalty.kinked)


def whitened(problem: Problem, root: Array) -> tuple[Problem, Basis]:
    """The same problem in coordinates where both the Gram matrix and an L2 penalty are diagonal."""
    design, penalty = problem.design, problem.penalty
    if penalty.kinked:
        return _partly_whitened(problem, root)
    if "l2" in penalty.kinds:
        l2 = penalty.l2.reshape(-1, design.width)[0]
        strengths = jnp.sqrt(2 * l2 / problem.null.positive_curvature)
        basis = whitening(design, root, strengths, _solution_span(problem, root, strengths))
        # Coordinates that are not live get a penalty far above the rest, which keeps them apart.
        live, roots = basis.live, jnp.sqrt(l2)[:, None] * basis.forward
        apart = jnp.diag(
            jnp.where(live, 0, 2 * jnp.linalg.norm(roots) + jnp.finfo(design.dtype).tiny ** 0.25)
        )
        _, values, turn = jnp.linalg.svd(jnp.concatenate([roots, apart]), full_matrices=False)
        live = jnp.arange(len(live)) >= (~live).sum()
        basis = Basis(
            matmul(basis.forward, turn.T) * live[None], matmul(basis.backward, turn.T) * live[None], live
        )
        l2 = jnp.where(values > epsilon(values) * values[0], values**2, 0)
    else:
        basis = whitening(design, root)
        l2 = jnp.zeros(basis.live.shape, design.dtype)
    zeros = jnp.zeros((*problem.null.params.shape[:-1], len(basis.live)), design.dtype)
    l2 = jnp.broadcast_to(jnp.where(basis.live, l2, problem.null.positive_curvature), zeros.shape)
    penalty = Separable(zeros, l2, zeros - jnp.inf, zeros + jnp.inf, penalty.valid, frozenset({"l2"}))
    return _in_basis(problem, basis, penalty)
