"""Any differentiable function of a pytree, and how a user's is read."""

import abc
import dataclasses
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array, narrowable
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.penalties import separable
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.readable import Lean
from jaxrisk.parts.separable import Separable

GLANCE = 64
"""Rows read to find a column that lies far from 0."""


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

    @abc.abstractmethod
    def glance(self) -> list:
        """About `GLANCE` rows of each array that may hold columns of data."""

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
        least = jnp.ones((), dtype)
        for rows in self.glance():
            rows = jnp.asarray(rows, dtype).reshape(len(rows), -1)
            spread = jnp.std(rows / rows[:1] - 1, axis=0)
            least = jnp.minimum(least, jnp.where(spread > 2 * epsilon(spread), spread, 1).min(initial=1))
        return least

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

    def glance(self) -> list:
        # Its trace shows the arrays that it reads, whether from `args` or from its closure.
        read = _constants(jax.make_jaxpr(lambda params: self.summer()(lambda term: term(params)))(self.start))
        real = (a for a in read if jnp.issubdtype(a.dtype, jnp.number) and not jnp.iscomplexobj(a))
        return [a[:: -(-len(a) // GLANCE)] for a in real if a.ndim and a.size]


def _constants(program: ClosedJaxpr) -> Iterator:
    """Those that its arithmetic reads. One that is only compared, as for a mask, is left out."""
    used = set(map(id, program.jaxpr.outvars))
    for equation in reversed(program.eqns):
        results = (made for made in equation.outvars if getattr(made.aval, "dtype", None) != np.bool_)
        if not used.isdisjoint(map(id, results)):
            used.update(map(id, equation.invars))
            for inner in equation.params.values():
                yield from _constants(inner) if isinstance(inner, ClosedJaxpr) else ()
    for name, array in zip(program.jaxpr.constvars, program.consts, strict=True):
        if id(name) in used:
            yield array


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
