"""Minimizing a fixed quadratic majorizer again and again."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.matrices import add_diagonal, epsilon
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.settings import Setting, setting
from jaxrisk.passes.root import gram_root
from jaxrisk.problems.building import unstandardized
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import MOST_PARAMETERS, Point, Problem
from jaxrisk.problems.stationarity import spectrum
from jaxrisk.problems.whitening import whitening
from jaxrisk.solvers.active_set import minimize_quadratic
from jaxrisk.solvers.base import Iteration, Solver


class QuadraticBound(Solver):
    """θ ← θ − B⁺∇f, where B bounds the objective's Hessian and is factored once.

    B is the L2 penalty's Hessian plus `bound`: a matrix with the intercept first, or a number that stands
    for that multiple of I. By default the bound is cG, for the loss's curvature bound c and the Gram matrix
    G of the rows with a column of ones. Under `L1` or `Box`, each step minimizes the majorizer exactly.
    Outside `fit_linear` the bound must be given, and its rows follow the parameters' leaves in their order.

    >>> import jaxrisk as jxr
    >>> x, y = [[0], [1], [2], [3]], [0, 1, 0, 1]
    >>> fit = jxr.fit_linear(jxr.losses.Logistic(), x, y, solver=QuadraticBound())
    >>> round(float(fit.objective), 4)
    0.5869
    """

    bound: Setting | None

    def __init__(self, bound: Any = None) -> None:
        expected = "a number above 0 or a positive semidefinite matrix"
        self.bound = None if bound is None else setting(bound, "bound", _is_bound, expected, ranks=(0, 2))

    def prepare(self, problem: Problem) -> Iteration:
        design, curvature = problem.design, problem.loss.curvature
        if self.bound is None and (curvature is None or problem.others):
            raise ValueError(
                "QuadraticBound needs a bound on the curvature, and this loss or penalty declares none. "
                "Pass bound=, or use GradientDescent or the default solver."
            )
        if design.width > MOST_PARAMETERS:
            raise ValueError(
                f"QuadraticBound factors a square matrix, which is limited to {MOST_PARAMETERS:,} columns, "
                f"but there are {design.width:,}. Use GradientDescent or the default solver."
            )
        if self.bound is not None:
            problem = unstandardized(problem)
        l2 = 2 * problem.penalty.l2.reshape(-1, design.width)[0]
        if self.bound is not None or problem.penalty.kinked:
            bound = add_diagonal(
                curvature * design.gram() if self.bound is None else self._matrix(problem), l2
            )
            if problem.penalty.kinked:
                return _kinked(problem, bound)
            inverse = _inverse(bound)
        else:
            inverse = _pseudoinverse(problem, l2)

        def update(point: Point, _: None) -> tuple[Array, None]:
            if not problem.loss.shift_invariant or self.bound is not None:
                return point.params - matmul(point.gradient, inverse), None
            # Along a shift of all classes, B is the penalty's curvature alone.
            step = matmul(point.gradient - point.gradient.mean(axis=0, keepdims=True), inverse)
            return point.params - step - (point.params.mean(axis=0) * (l2 > 0))[None], None

        return Iteration(problem, update)

    def bind(self, flat: Flat) -> Iteration:
        if self.bound is None:
            raise ValueError(
                "QuadraticBound needs a bound on the curvature, which only fit_linear can derive. "
                "Pass bound=, or use GradientDescent or the default solver."
            )
        penalty, bound = flat.penalty, self._given(len(flat.start), flat.dtype)
        if bound.ndim == 0:
            length = 1 / (jnp.where(bound > 0, bound, jnp.nan) + 2 * penalty.l2)
            return Iteration(flat, lambda p, _: (penalty.prox(p.params - length * p.gradient, length), None))
        bound = add_diagonal(bound, 2 * penalty.l2)
        if penalty.kinked:
            return _kinked(flat, bound)
        # The inverse is the memory, so that a user's own loop factors once too.
        return Iteration(
            flat, lambda p, inverse: (p.params - matmul(p.gradient, inverse), inverse), _inverse(bound)
        )

    def _given(self, width: int, dtype: Any) -> Array:
        bound = jnp.asarray(self.bound, dtype)
        if bound.shape not in ((), (width, width)):
            raise ValueError(
                f"bound must be a number or have shape {(width, width)}, but has shape {bound.shape}."
            )
        return bound

    def _matrix(self, problem: Problem) -> Array:
        width = problem.design.width
        bound = self._given(width, problem.design.dtype)
        if bound.ndim == 0:
            return bound * jnp.eye(width, dtype=bound.dtype)
        return jnp.roll(bound, -int(problem.design.intercept), axis=(0, 1))


def _kinked(problem: Problem | Flat, bound: Array) -> Iteration:
    floor = jnp.zeros((), bound.dtype)
    return Iteration(
        problem, lambda p, _: (minimize_quadratic(bound, floor, problem.penalty, p.params, p.gradient), None)
    )


def _inverse(bound: Array) -> Array:
    """B⁺. A bound that is merely ill-scaled is not mistaken for a singular one."""
    values, vectors, scale = spectrum(bound)
    half = vectors / scale[:, None]
    regular = values[0] > 10 * len(bound) * epsilon(bound) * values[-1]
    return jnp.where(regular, matmul(half / values[None], half.T), jnp.linalg.pinv(bound, hermitian=True))


def _is_bound(bound: Any) -> np.bool_:
    if bound.ndim == 0 or not np.isfinite(bound).all() or bound.shape != bound.T.shape:
        return np.bool_(bound.ndim == 0 and 0 < bound < np.inf)
    slack = 1e-5 * np.abs(bound).max()
    return np.bool_(np.abs(bound - bound.T).max() <= slack and np.linalg.eigvalsh(bound)[0] >= -slack)


def _pseudoinverse(problem: Problem, l2: Array) -> Array:
    """What takes a standardized gradient to the standardized form of the step B⁺∇f in the user's coordinates.

    Standardized coordinates keep its digits. They differ in which of many equal steps is the shortest.
    """
    design, curvature = problem.design, problem.loss.curvature
    basis = whitening(
        design, gram_root(design), jnp.sqrt(l2 / curvature) if "l2" in problem.penalty.kinds else None
    )
    inverse = matmul(basis.forward, basis.forward.T) / curvature
    identity = jnp.eye(design.width, dtype=design.dtype)
    to_user = identity / jnp.pad(design.scale, (0, int(design.intercept)), constant_values=1)[:, None]
    from_user = identity * jnp.pad(design.scale, (0, int(design.intercept)), constant_values=1)[:, None]
    if design.intercept:
        to_user = to_user.at[:-1, -1].set(-design.center / design.scale)
        from_user = from_user.at[:-1, -1].set(design.center)
    null = matmul(identity - matmul(basis.backward, basis.forward.T), to_user)
    null = jnp.linalg.svd(null)[2] * (jnp.arange(design.width) < design.width - basis.live.sum())[:, None]
    return inverse - matmul(matmul(matmul(inverse, to_user), null.T), matmul(null, from_user))
