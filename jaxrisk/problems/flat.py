"""Any objective as a function of one vector."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.precision import float_dtype
from jaxrisk.problems.linear import Point
from jaxrisk.problems.objective import Objective

# The rounding error of an objective of which nothing is known, in units of ε times its size.
_ROUNDING = 8
# The same for the ε of a narrower leaf, whose errors in the rows partly cancel in a wider sum.
_NARROW_ROUNDING = 1 / 8


class Flat:
    """An objective as solvers see it: a function of one vector of at least float32."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.total = objective, objective.summer()
        self.dtype = float_dtype(*jax.tree.leaves(objective.start))
        self.start = self.ravel(objective.start)
        self._unravel = ravel_pytree(jax.tree.map(lambda a: jnp.asarray(a, self.dtype), objective.start))[1]
        self.penalty = objective.built_in(self.dtype)
        self._coarsest = max(map(epsilon, jax.tree.leaves(objective.start)))

    def ravel(self, params: Any) -> Array:
        """The trained leaves as a vector."""
        return ravel_pytree(jax.tree.map(lambda a: jnp.asarray(a, self.dtype), params))[0]

    def unravel(self, vector: Array) -> Any:
        """The inverse of `ravel`."""
        return jax.tree.map(
            lambda a, b: a.astype(jax.dtypes.canonicalize_dtype(b.dtype)),
            self._unravel(vector),
            self.objective.start,
        )

    def spacing(self) -> Any:
        """The relative spacing of each parameter's own floats, which may be coarser than the vector's."""
        if self._coarsest <= epsilon(self.start):
            return epsilon(self.start)
        return self.ravel(jax.tree.map(lambda a: jnp.full(a.shape, epsilon(a)), self.objective.start))

    def _on_vectors(self, term: Callable) -> Callable:
        return lambda vector: jnp.asarray(term(self.unravel(vector)), self.dtype)

    def _smooth_penalty(self, vector: Array) -> Array:
        others = self._on_vectors(self.objective.others)(vector)
        return others + self.penalty.smooth(vector) if "l2" in self.penalty.kinds else others

    def values(self, vector: Array) -> tuple[Array, Array]:
        """The objective and the risk."""
        risk = self.total(lambda term: self._on_vectors(term)(vector))
        return risk + self._smooth_penalty(vector) + self.penalty.sharp(vector), risk

    def evaluate(self, vector: Array) -> Point:
        """One pass, for the objective and the gradient of its smooth part."""
        risk, gradient = self.total(lambda term: jax.value_and_grad(self._on_vectors(term))(vector))
        penalty, pull = jax.value_and_grad(self._smooth_penalty)(vector)
        objective = risk + penalty + self.penalty.sharp(vector)
        error = max(_ROUNDING * epsilon(vector), _NARROW_ROUNDING * self._coarsest)
        rounding = error * (jnp.abs(risk) + jnp.abs(objective - risk))
        return Point(vector, risk, objective, gradient + pull, jnp.zeros_like(risk), rounding)

    def products(self, vector: Array, directions: Array) -> Array:
        """The smooth part's Hessian at `vector` times each row of `directions`."""

        def times(function: Callable) -> Array:
            # Reverse mode twice, because a function with a custom VJP has no forward mode.
            pull = jax.vjp(jax.grad(function), vector)[1]
            return jax.vmap(pull)(directions)[0] if len(directions) > 1 else pull(directions[0])[0][None]

        def differences(direction: Array) -> Array:
            reach = jnp.sqrt(inner(vector, vector))
            length = epsilon(vector) ** (1 / 3) * jnp.where(reach > 0, reach, 1) / jnp.abs(direction).max()
            ahead, behind = (self.evaluate(vector + s * length * direction).gradient for s in (1, -1))
            return jnp.where(direction.any(), (ahead - behind) / (2 * length), 0)

        try:
            risk = self.total(lambda term: times(self._on_vectors(term)), len(directions))
            return risk + times(self._smooth_penalty)
        except (ValueError, TypeError, NotImplementedError):
            # JAX cannot differentiate every gradient: not one that holds a while loop or a callback.
            return jax.lax.map(differences, directions)
