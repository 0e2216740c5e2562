"""Linear predictors, and the names of their columns."""

import copy
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.parts.arrays import as_array, narrowable
from jaxrisk.parts.columns import check_same, names_of, raise_for_missing
from jaxrisk.parts.precision import float_dtype, has_float64, matmul, widened
from jaxrisk.parts.readable import Readable


class Linear(Readable):
    """x ↦ coef·x + intercept, for one row or a batch. `coef` is (d,) or (k, d).

    With `columns`, which a fit on a data frame sets, it refuses a frame with other columns or another order.

    >>> Linear([1.0, 2.0], 0.5)([[1, 1], [0, 1]]).tolist()
    [3.5, 2.5]
    """

    coef: Any
    intercept: Any
    columns: tuple | None = eqx.field(static=True)
    # Stacking adds an axis to `coef` but leaves this alone, which tells K models from one with K outputs.
    _rank: int = eqx.field(static=True, repr=False)

    def __init__(self, coef: Any, intercept: Any = 0.0, *, columns: Any = None) -> None:
        wide = isinstance(coef, np.ndarray) and coef.dtype == np.float64
        coef, intercept = as_array(coef, "coef"), as_array(intercept, "intercept")
        if coef.ndim == 0:
            raise ValueError("coef must have shape (d,) or (k, d), but is a single number.")
        if intercept.shape == (1,) and coef.ndim == 1:
            intercept = intercept.reshape(())
        if intercept.shape not in ((), coef.shape[:-1]):
            raise ValueError(f"intercept has shape {intercept.shape}, but coef has shape {coef.shape}.")
        self.columns = None if columns is None else tuple(columns)
        if self.columns is not None and len(self.columns) != coef.shape[-1]:
            raise ValueError(f"columns has {len(self.columns)} names, but coef has shape {coef.shape}.")
        if wide and not isinstance(intercept, jax.core.Tracer):
            self.coef, self.intercept = np.array(coef), np.full(coef.shape[:-1], intercept, np.float64)
        else:
            # Host integers become floats here, because `jit` would wrap the large ones.
            dtype = float_dtype(coef)
            floats = (a if isinstance(a, jax.Array) else np.array(a, dtype) for a in (coef, intercept))
            self.coef, self.intercept = _parameters(*floats)
        self._rank = min(coef.ndim, 2)

    def __call__(self, x: Any) -> Any:
        """The actions for `x`, whose last axis holds the columns."""
        if self.columns is not None and getattr(x, "ndim", 0) == 1 and hasattr(x, "keys"):
            # One row of a pandas frame is a series, whose index holds the names.
            check_same(self.columns, labels if set(labels := tuple(x.keys())) & set(self.columns) else None)
        if hasattr(x, "tocsr"):
            raise TypeError("A Linear takes dense rows. For a sparse x, use jxr.predict(predictor, x).")
        x = as_array(x, "x")
        if x.ndim > 1:
            check_columns(self, x)
            raise_for_missing(x)
        Linear.check(self, x.shape)
        return widened(has_float64(self), lambda own: _affine(own, narrowable(x, "x", as_float=True)), self)

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse to act if this is an ensemble, or if rows of this `shape` do not fit."""
        if self.coef.ndim > self._rank:
            raise ValueError(
                f"Got an ensemble of {len(self.coef)} linear predictors where one predictor is expected. "
                "Take one out with jxr.member, or score them all with jxr.empirical_risks."
            )
        if shape[-1:] != self.coef.shape[-1:]:
            raise ValueError(
                f"The predictor has {self.coef.shape[-1]} coefficients, but a row of x has shape "
                f"{shape[-1:]}. A sample x must be (rows, columns); make one column with x[:, None]."
            )


@functools.partial(jax.jit, inline=True)
def _parameters(coef: Any, intercept: Any) -> tuple[jax.Array, jax.Array]:
    coef = jnp.array(coef, float_dtype(coef))
    return coef, jnp.array(jnp.full(coef.shape[:-1], intercept, coef.dtype))


def _is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def check_columns(predictor: Any, x: Any) -> None:
    """Refuse a data frame whose columns are not those that a linear predictor or ensemble was made for.

    A `Linear` inside another predictor may get other input than `x`, so only its order is checked.
    """
    if (found := names_of(x)) is None:
        return
    for node in filter(_is_linear, jax.tree.leaves(predictor, is_leaf=_is_linear)):
        if node is predictor or set(node.columns or ()) == set(found):
            check_same(node.columns, found)


def with_columns(tree: Any, columns: tuple | None) -> Any:
    """`tree` with these `columns` on each `Linear`. Names are static, so programs are run without them."""

    def rename(node: Any) -> Any:
        if _is_linear(node) and node.columns != columns:
            # The constructor would forget that an ensemble is one.
            node = copy.copy(node)
            object.__setattr__(node, "columns", columns)
        return node

    return jax.tree.map(rename, tree, is_leaf=_is_linear)


@jax.jit
def _affine(linear: Linear, x: Any) -> jax.Array:
    dtype = float_dtype(linear.coef, x)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4:
        dtype = float_dtype(x)
    product = matmul(x.astype(dtype), linear.coef.astype(dtype).T)
    return product + jnp.broadcast_to(jnp.asarray(linear.intercept, dtype), product.shape)


def itself(action: Any) -> Any:
    """The predictor for rows that are actions already."""
    return action
