"""A user's own majorizer."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers.base import Iteration, Solver


class MM(Solver):
    """θ ← update(θ, *args), the minimizer of the user's own majorizer at θ, such as a step of EM.

    A step that raises the objective is refused, and the run ends `STALLED`. In `fit_model`, `update` gets
    the predictor and then as many of `x`, `y` and `weights` as it has parameters for.

    >>> import jaxrisk as jxr
    >>> newton = MM(lambda root, square: (root + square / root) / 2)
    >>> solution = jxr.minimize(lambda root, square: root + square / root, 9.0, args=(4.0,), solver=newton)
    >>> round(float(solution.params), 3)
    2.0
    """

    checked: ClassVar[bool] = True
    update: Any

    def __init__(self, update: Callable) -> None:
        if not callable(update):
            raise TypeError(f"update must be callable as update(params, *args), but is {update!r}.")
        self.update = update

    def prepare(self, problem: Problem) -> Iteration:
        raise ValueError(
            "fit_linear keeps the rows in a form of its own, which it cannot hand to MM's update. Use "
            "jxr.fit_model(jxr.Linear(...), loss, x, y, solver=MM(update)), or QuadraticBound(bound) here."
        )

    def bind(self, flat: Flat) -> Iteration:
        objective = flat.objective

        def update(point: Point, _: None) -> tuple[Array, None]:
            params = flat.unravel(point.params)
            given = self.update(objective.whole(params), *objective.arguments())
            try:
                params = jax.tree.map(_trained, params, given, is_leaf=lambda leaf: leaf is None)
            except (ValueError, TypeError) as error:
                raise ValueError(f"MM's update must return parameters like those it gets: {error}") from error
            return flat.penalty.project(flat.ravel(params)), None

        return Iteration(flat, update)


def _trained(old: Any, new: Any) -> Any:
    if old is not None and jnp.asarray(new).shape != old.shape:
        raise ValueError(f"it turned shape {old.shape} into {jnp.asarray(new).shape}.")
    return None if old is None else jnp.asarray(new)
