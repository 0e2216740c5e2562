"""How the minimizer of any smooth objective moves with its inputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.precision import matmul
from jaxrisk.problems import stationarity
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.implicit import conjugate_gradients, defined_if, jvp, root_tangent

# Up to this many parameters, the Hessian is formed. Its eigenvalues then tell whether it is singular.
_MOST_FORMED = 512
# The least eigenvalue, in units of ε times the largest, that rounding could not have made from 0.
_REGULAR = 16


def _inverse(flat: Flat, root: Array, free: Array) -> tuple[Callable, Array]:
    """A solver for the Hessian, and whether that is positive definite. Fixed parameters get a unit one."""
    products = stationarity.free_products(flat, root, free)
    if len(root) > _MOST_FORMED:

        def product(vector: Array) -> Array:
            return products(vector[None])[0] + jnp.where(free, 0, vector)

        # A singular Hessian can still solve for a vector in its range, but not for a random one.
        probe = conjugate_gradients(product, jax.random.normal(jax.random.key(0), root.shape, root.dtype))
        regular = jnp.isfinite(probe).all()
        return lambda vector: conjugate_gradients(product, jnp.where(regular, vector, 0)), regular
    size = min(len(root), stationarity.DENSE)
    basis = jnp.eye(-(-len(root) // size) * size, len(root), dtype=root.dtype)
    hessian = lax.map(products, basis.reshape(-1, size, len(root))).reshape(-1, len(root))[: len(root)]
    values, vectors, scale = stationarity.spectrum(hessian + jnp.diag(~free))
    regular = values[0] > _REGULAR * epsilon(root) * values[-1]
    half = jnp.where(regular, vectors / scale[:, None] * lax.rsqrt(values)[None], 0)
    return lambda vector: matmul(half, matmul(vector, half)), regular


def minimizer_tangent(inputs: Any, moves: Any, params: Any, stationary: Array) -> tuple[Any, Array, Array]:
    """The changes in the parameters, the objective and the risk, as `inputs.objective` moves.

    All are NaN unless `params` is `stationary`. The objective's alone needs no regular Hessian.
    """
    fixed = Flat(inputs.objective)
    root, penalty = fixed.ravel(params), fixed.penalty
    low, high = root <= penalty.lower, root >= penalty.upper
    free = ~penalty.at_kink(root)
    adapted = inputs.objective.for_derivative(params, moves.objective)

    def flat_of(inputs: Any) -> Flat:
        return Flat(inputs.objective.replace(**adapted))

    def placed(vector: Array, flat: Flat) -> Array:
        """A parameter at a kink stays there, and moves with its bound."""
        if not penalty.kinked:
            return vector
        return jnp.where(
            free, vector, jnp.where(low, flat.penalty.lower, jnp.where(high, flat.penalty.upper, 0))
        )

    def gradient(vector: Array, inputs: Any) -> Array:
        flat = flat_of(inputs)
        slope = flat.evaluate(placed(vector, flat)).gradient
        if not penalty.kinked:
            return slope
        return jnp.where(free, slope + flat.penalty.l1 * jnp.sign(root), vector)

    def values(vector: Array, inputs: Any) -> tuple[Array, Array]:
        flat = flat_of(inputs)
        return flat.values(placed(vector, flat))

    solve, regular = _inverse(fixed, root, free)

    def moved(moves: Any) -> tuple:
        change = root_tangent(gradient, root, inputs, moves, lambda _, vector: solve(vector))
        vector = jvp(lambda v, i: placed(v, flat_of(i)), (root, inputs), (change, moves))
        return fixed.unravel(vector), jvp(values, (root, inputs), (change, moves))[1]

    # At a minimum, the parameters' own change does not reach the objective.
    objective = defined_if(stationary, lambda m: jvp(lambda i: values(root, i)[0], (inputs,), (m,)), moves)
    changes, risk = defined_if(stationary & regular, moved, moves)
    results = changes, objective, risk if inputs.objective.penalized else objective
    # The NaN of a missing derivative is a constant. Through the root, its own derivative is NaN too.
    return jax.tree.map(lambda change: change * (1 + 0 * root[0]).astype(change.dtype), results)
