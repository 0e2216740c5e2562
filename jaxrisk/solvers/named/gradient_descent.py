"""Gradient descent, as the textbook has it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import inner
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.settings import Setting, setting
from jaxrisk.problems.building import unstandardized
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import MOST_PARAMETERS, Point, Problem
from jaxrisk.solvers.base import Iteration, Solver
from jaxrisk.solvers.wolfe import cautious_length


def _is_positive(value: Any) -> Any:
    return (value > 0) & (value < np.inf)


class GradientDescent(Solver):
    """θ ← θ − ∇f / L in the user's own coordinates, followed by the proximal step of an `L1` or a `Box`.

    L is `lipschitz`. In a linear fit it defaults to c λmax(G) + 2 max(λ), for the loss's curvature bound
    c, the Gram matrix G of the rows with a column of ones, and L2 strengths λ. Without a bound, it is found
    by backtracking.

    >>> import jaxrisk as jxr
    >>> x, y = [[0], [1], [2], [3]], [0, 1, 0, 1]
    >>> fit = jxr.fit_linear(jxr.losses.Logistic(), x, y, solver=GradientDescent())
    >>> round(float(fit.objective), 4)
    0.5869
    """

    lipschitz: Setting | None

    def __init__(self, lipschitz: Any = None) -> None:
        given = lipschitz is not None
        self.lipschitz = (
            setting(lipschitz, "lipschitz", _is_positive, "a finite number above 0") if given else None
        )

    def prepare(self, problem: Problem) -> Iteration:
        problem = unstandardized(problem)
        design, penalty = problem.design, problem.penalty
        if self.lipschitz is not None:
            return _fixed(problem, self._given(design.dtype))
        if (
            problem.loss.curvature is None
            or problem.others
            or min(design.count, design.width) > MOST_PARAMETERS
        ):
            return Iteration(
                problem, lambda point, last: _backtrack(problem, point, last), jnp.ones((), design.dtype)
            )
        return _fixed(problem, problem.loss.curvature * _largest_eigenvalue(problem) + 2 * penalty.l2.max())

    def bind(self, flat: Flat) -> Iteration:
        if self.lipschitz is not None:
            return _fixed(flat, self._given(flat.dtype))

        def update(point: Point, last: Array) -> tuple[Array, Array]:
            # The first guess follows the objective's scale, which is unknown until there is a gradient.
            guess = 2 * jnp.abs(point.gradient).max() / cautious_length(point.params)
            return _backtrack(flat, point, jnp.where((last > 0) & (last < jnp.inf), last, guess))

        return Iteration(flat, update, jnp.zeros((), flat.dtype))

    def _given(self, dtype: Any) -> Array:
        lipschitz = jnp.asarray(self.lipschitz, dtype)
        return jnp.where(_is_positive(lipschitz), lipschitz, jnp.nan)


def _fixed(problem: Problem | Flat, lipschitz: Array) -> Iteration:
    length = jnp.where(lipschitz == 0, 0, 1 / lipschitz)
    return Iteration(
        problem, lambda point, _: (problem.penalty.prox(point.params - length * point.gradient, length), None)
    )


def _largest_eigenvalue(problem: Problem) -> Array:
    design = problem.design
    if design.count >= design.width:
        return jnp.linalg.eigvalsh(design.gram())[-1]
    rows = design.weighted_rows()
    return jnp.linalg.eigvalsh(matmul(rows, rows.T))[-1]


def _backtrack(problem: Problem | Flat, point: Point, last: Array) -> tuple[Array, Array]:
    """Double L, from half its `last` value, until its parabola lies above the objective at the step's end."""

    def attempt(state: tuple) -> tuple:
        lipschitz = 2 * state[1]
        trial = problem.evaluate(
            problem.penalty.prox(point.params - point.gradient / lipschitz, 1 / lipschitz)
        )
        step = trial.params - point.params
        change = trial.objective - point.objective - problem.penalty.sharp_change(point.params, trial.params)
        bend = change - inner(point.gradient, step)
        bend = jnp.where(
            jnp.abs(change) <= point.rounding, inner(trial.gradient - point.gradient, step) / 2, bend
        )
        return trial.params, lipschitz, trial.finite & (bend <= lipschitz / 2 * inner(step, step))

    start = point.params, jnp.maximum(last / 4, jnp.finfo(last.dtype).tiny), ~point.finite
    return lax.while_loop(lambda state: ~state[2] & (state[1] < jnp.inf), attempt, start)[:2]
