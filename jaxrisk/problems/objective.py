"""Any differentiable function of a pytree, and its form as a function of one vector."""

import abc
import dataclasses
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array, narrowable
from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.penalties import separable
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.readable import Lean
from jaxrisk.parts.separable import Separable
from jaxrisk.problems.linear import Point

# The rounding error of an objective of which nothing is known, in units of ε times its size.
_ROUNDING = 8
# The same for the ε of a narrower leaf, whose errors in the rows partly cancel in a wider sum.
_NARROW_ROUNDING = 1 / 8


class Objective(Lean):
    """A risk, which is a sum of terms, plus penalties. Both are functions of the trained leaves."""

    start: Any
    """The trained leaves, with None in place of the others."""
    rest: Any

    @abc.abstractmethod
    def summer(self) -> Callable:
        """`total(summary, width)` = Σ `summary(term)`. A summary may take `width` times a term's memory."""

    @abc.abstractmethod
    def arguments(self) -> tuple:
        """What a user's own update gets after the parameters."""

    def others(self, params: Any) -> Any:
        """The penalties that are plain callables."""
        return 0.0

    def built_in(self, dtype: Any) -> Separable:
        """The built-in penalties, on the parameters as one vector."""
        return separable(None, (self.size,), dtype)

    def valid(self) -> Array:
        """Whether the data hold no bad value."""
        return jnp.array(True)

    def least_spread(self, dtype: Any) -> Array:
        """The least relative variation among the columns of the data that vary by more than rounding."""
        return jnp.ones((), dtype)

    def for_derivative(self, params: Any, moves: Any) -> dict:
        """The fields to replace, so that derivatives at `params` are right for the inputs in `moves`."""
        return {}

    @property
    def penalized(self) -> bool:
        """Whether the objective is more than the risk."""
        return False

    @property
    def rows(self) -> int:
        """How many rows a pass reads, as far as that is known."""
        return 1

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.start))

    def whole(self, params: Any) -> Any:
        """`params` in the user's own pytree."""
        return eqx.combine(params, self.rest)

    def replace(self, **fields: Any) -> Any:
        """An objective that differs in these `fields`."""
        return dataclasses.replace(self, **fields)


class Function(Objective):
    """`function(params, *args)`."""

    function: Any
    args: tuple

    def summer(self) -> Callable:
        def term(params: Any) -> Array:
            return as_number(self.function(self.whole(params), *self.args), "objective")

        return lambda summary, width=1: summary(term)

    def arguments(self) -> tuple:
        return self.args


def as_number(value: Any, name: str) -> Array:
    """What the user's function `name` gave, if that is one real number."""
    if not eqx.is_array_like(value) or np.size(value) != 1 or jnp.iscomplexobj(value):
        found = f"{value.dtype} of shape {value.shape}" if eqx.is_array(value) else type(value).__name__
        raise ValueError(f"The {name} must give one real number, but gave {found}.")
    value = jnp.reshape(value, ())
    return value.astype(float_dtype(value))


def _is_module(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(node, eqx.Module) or (nnx is not None and isinstance(node, nnx.Module))


def _is_list_of_numbers(node: Any) -> bool:
    return (
        isinstance(node, list)
        and bool(node)
        and all(isinstance(item, numbers.Real) or _is_list_of_numbers(item) for item in node)
    )


def with_arrays(tree: Any, convert: Callable[[Any], Any], *, lists: bool = True) -> Any:
    """`tree` with its leaves and `lists` of numbers converted. In a module, those are settings and stay."""

    def visit(node: Any) -> Any:
        return node if _is_module(node) else convert(np.array(node) if isinstance(node, list) else node)

    return jax.tree.map(
        visit, tree, is_leaf=lambda node: _is_module(node) or (lists and _is_list_of_numbers(node))
    )


def _as_parameter(leaf: Any) -> Any:
    whole = isinstance(leaf, int) or (eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer))
    return jnp.asarray(leaf, float) if isinstance(leaf, float) or (whole and type(leaf) is not bool) else leaf


def _as_argument(leaf: Any) -> Any:
    if isinstance(leaf, float):
        return jnp.asarray(leaf)
    if hasattr(leaf, "__array__") and not eqx.is_array(leaf):
        leaf = as_array(leaf, "args")
    return narrowable(leaf, "args", as_float=False) if isinstance(leaf, np.ndarray) else leaf


def split(tree: Any, trained: Any, name: str) -> tuple[Any, Any]:
    """The float arrays among the `trained` leaves, and all the rest."""
    chosen, frozen = eqx.partition(tree, trained)
    params, others = eqx.partition(chosen, eqx.is_inexact_array)
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(
            f"{name} has no array of floats to train. Its parameters must be leaves of a pytree, such as an "
            "Equinox module or jax.tree_util.Partial(function, params); a closure hides them."
        )
    if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
        raise TypeError(f"{name} holds complex numbers. Train their real and imaginary parts as two arrays.")
    return params, eqx.combine(frozen, others)


def read_function(function: Any, params: Any, args: Any) -> Function:
    """Check a user's objective. Numbers become arrays, so that a new value does not recompile."""
    if not callable(function):
        raise TypeError(
            f"objective must be callable as objective(params, *args), but is {type(function).__name__}."
        )
    args = with_arrays(args if isinstance(args, tuple) else (args,), _as_argument)
    return Function(*split(with_arrays(params, _as_parameter), True, "init"), function, args)


def hoisted(function: Any, *example: Any) -> Any:
    """`function`, with any traced values in its closure as leaves, where derivatives can reach them."""
    if is_bare():
        return function
    converted = eqx.filter_closure_convert(operator.call, function, *example)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(converted))
    return eqx.Partial(converted, function) if traced else function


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
