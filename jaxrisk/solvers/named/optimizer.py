"""Any Optax transformation, as a solver."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxrisk.parts.predictors import Linear
from jaxrisk.problems.building import unstandardized
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.solvers.base import Iteration, Solver


class Optax(Solver):
    """The steps of an Optax `optimizer`, which sees the parameters in the user's own pytree.

    Line searches get the `value`, `grad` and `value_fn` that they need. `L1` adds its shortest subgradient,
    and a `Box` projects each step. Build the optimizer once: a new one compiles anew.

    >>> import jaxrisk as jxr
    >>> solution = jxr.minimize(lambda p: (p - 2) ** 2, 0.0, solver=Optax(optax.sgd(0.25)))
    >>> round(float(solution.params), 3)
    2.0
    """

    optimizer: Any

    def __init__(self, optimizer: Any) -> None:
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"optimizer must be an Optax transformation, such as optax.adam(1e-3), but is {optimizer!r}."
            )
        self.optimizer = optimizer

    def start(self, params: Any) -> Any:
        """The optimizer's first state, in types that a loop can carry."""
        memory = self.optimizer.init(params)
        return _like(memory, memory)

    def updates(self, function: Callable, params: Any, value: Array, gradient: Any, memory: Any) -> tuple:
        """What to add to `params`, and the next state. `function` has this `value` and `gradient` there."""
        updates, after = optax.with_extra_args_support(self.optimizer).update(
            gradient, memory, params, value=value, grad=gradient, value_fn=function
        )
        return updates, _like(after, memory)

    def prepare(self, problem: Problem) -> Iteration:
        problem = unstandardized(problem)

        def ravel(linear: Linear) -> Array:
            return problem.standardize(linear.coef, linear.intercept)

        return self._iteration(problem, ravel, problem.predictor)

    def bind(self, flat: Flat) -> Iteration:
        return self._iteration(flat, flat.ravel, flat.unravel)

    def _iteration(self, problem: Problem | Flat, ravel: Callable, unravel: Callable) -> Iteration:
        penalty = problem.penalty

        @jax.custom_jvp
        def function(vector: Array) -> Array:
            return problem.evaluate(vector).objective

        @function.defjvp
        def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            point = problem.evaluate(*primals)
            return point.objective, (
                penalty.least_subgradient(point.params, point.gradient) * tangents[0]
            ).sum()

        def update(point: Point, memory: Any) -> tuple[Array, Any]:
            gradient = unravel(penalty.least_subgradient(point.params, point.gradient))
            updates, memory = self.updates(
                lambda params: function(ravel(params)),
                unravel(point.params),
                point.objective,
                gradient,
                memory,
            )
            return penalty.project(point.params + ravel(updates)), memory

        return Iteration(problem, update, lambda start: self.start(unravel(start)), descends=False)


def _like(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.asarray(b).dtype), new, old)
