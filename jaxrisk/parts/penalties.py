"""Penalties on coefficients, and which of a predictor's arrays they cover."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.precision import float_dtype, has_float64, widened
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.readable import Readable
from jaxrisk.parts.separable import Separable
from jaxrisk.parts.settings import Setting, is_known, is_nonnegative, setting


class Penalty(Readable):
    """The base of the built-in penalties. Call one on a predictor for its value."""

    @abc.abstractmethod
    def terms(self) -> list[tuple[str, Any]]:
        """Pairs of a field of `Separable` and its value, or of "other" and a callable of the predictor."""

    def __add__(self, other: Any) -> "Penalty":
        return Sum((self, other)) if callable(other) else NotImplemented

    def __radd__(self, other: Any) -> "Penalty":
        return self if isinstance(other, int) and other == 0 else self.__add__(other)

    def __mul__(self, scale: Any) -> "Penalty":
        return Scaled(self, setting(scale, "scale", is_nonnegative, "a finite number >= 0"))

    __rmul__ = __mul__
    # NumPy must leave `array * penalty` to `__rmul__`.
    __array_ufunc__ = None

    def __call__(self, predictor: Any) -> Any:
        """The penalty on each `Linear`'s `coef`, and on other arrays with two or more axes longer than 1."""
        return widened(has_float64(_covered(predictor)), _total, self, predictor)


def _covered(predictor: Any) -> list:
    return [leaf for leaf, covered in _coverage(predictor) if covered]


def _coverage(predictor: Any) -> list[tuple[Any, bool]]:
    """Each leaf, and whether built-in penalties cover it."""
    found = []
    for node in jax.tree.leaves(predictor, is_leaf=lambda node: isinstance(node, Linear)):
        if isinstance(node, Linear):
            found += [(leaf, leaf is node.coef) for leaf in jax.tree.leaves(node)]
        else:
            found.append((node, _is_matrix(node)))
    if not any(covered for _, covered in found):
        raise ValueError(
            "The penalty covers nothing: the predictor has no Linear and no weight matrix to train. "
            "For other arrays, pass a function of the predictor as the penalty."
        )
    return found


def leaf_penalties(penalty: Any, params: Any, dtype: Any) -> list[Separable]:
    """The built-in terms of `penalty` on each leaf of `params`."""
    built_in = any(kind != "other" for kind, _ in terms_of(penalty))
    leaves = _coverage(params) if built_in else [(leaf, False) for leaf in jax.tree.leaves(params)]
    return [separable(penalty if covered else None, leaf.shape, dtype) for leaf, covered in leaves]


def _total(penalty: Penalty, predictor: Any) -> Any:
    others = sum(term(predictor) for term in other_terms(penalty))
    return sum((_value(penalty, jnp.asarray(coef)) for coef in _covered(predictor)), others)


def _is_matrix(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf) and sum(size > 1 for size in leaf.shape) >= 2


def _value(penalty: Penalty, coef: Array) -> Array:
    form = separable(penalty, coef.shape, float_dtype(coef))
    inside = ((form.lower <= coef) & (coef <= form.upper) | jnp.isnan(coef)).all()
    value = form.smooth(coef) + form.sharp(coef) + jnp.where(inside, 0, jnp.inf)
    return jnp.where(form.valid, value, jnp.nan)


def _strength(value: Any, name: str) -> Setting:
    return setting(value, name, is_nonnegative, "a finite number >= 0, or one for each column", ranks=(0, 1))


class L2(Penalty):
    """strength × ‖w‖², with no factor ½.

    >>> float(L2(0.5)(Linear([1.0, 3.0], 7.0)))
    5.0
    """

    strength: Setting

    def __init__(self, strength: Any) -> None:
        self.strength = _strength(strength, "strength")

    def terms(self) -> list[tuple[str, Any]]:
        return [("l2", self.strength)]


class L1(Penalty):
    """strength × ‖w‖₁.

    >>> float(L1([1.0, 0.0])(Linear([-2.0, 3.0])))
    2.0
    """

    strength: Setting

    def __init__(self, strength: Any) -> None:
        self.strength = _strength(strength, "strength")

    def terms(self) -> list[tuple[str, Any]]:
        return [("l1", self.strength)]


class ElasticNet(Penalty):
    """`L1(l1) + L2(l2)`.

    >>> float(ElasticNet(1.0, 0.5)(Linear([-2.0])))
    4.0
    """

    l1: Setting
    l2: Setting

    def __init__(self, l1: Any, l2: Any) -> None:
        self.l1, self.l2 = _strength(l1, "l1"), _strength(l2, "l2")

    def terms(self) -> list[tuple[str, Any]]:
        return [("l1", self.l1), ("l2", self.l2)]


class Box(Penalty):
    """0 if lower ≤ w ≤ upper, else +∞. A bound may be infinite, and may be one number per column.

    >>> float(Box(0.0, np.inf)(Linear([1.0, -1.0])))
    inf
    """

    lower: Setting
    upper: Setting

    def __init__(self, lower: Any = -np.inf, upper: Any = np.inf) -> None:
        each = "or one for each column"
        self.lower = setting(
            lower, "lower", lambda v: v < np.inf, f"a number below +inf, {each}", ranks=(0, 1)
        )
        self.upper = setting(
            upper, "upper", lambda v: v > -np.inf, f"a number above -inf, {each}", ranks=(0, 1)
        )
        if self.lower.ndim and self.upper.ndim and self.lower.shape != self.upper.shape:
            raise ValueError(f"lower has {len(self.lower)} entries, but upper has {len(self.upper)}.")
        if is_known(self.lower, self.upper) and np.any(np.asarray(self.lower) > np.asarray(self.upper)):
            raise ValueError(f"The box is empty: lower ({lower}) is above upper ({upper}).")

    def terms(self) -> list[tuple[str, Any]]:
        return [("lower", self.lower), ("upper", self.upper)]


class Sum(Penalty):
    """What `+` makes of penalties and callables."""

    parts: tuple

    def terms(self) -> list[tuple[str, Any]]:
        return [term for part in self.parts for term in terms_of(part)]


class Scaled(Penalty):
    """What `*` makes of a penalty and a number. A `Box` stays as it is."""

    penalty: Any
    scale: Setting

    def terms(self) -> list[tuple[str, Any]]:
        def scaled(kind: str, value: Any) -> Any:
            if kind == "other":
                return lambda predictor: self.scale * value(predictor)
            return value if kind in ("lower", "upper") else self.scale * value

        return [(kind, scaled(kind, value)) for kind, value in terms_of(self.penalty)]


def terms_of(penalty: Any) -> list[tuple[str, Any]]:
    """`Penalty.terms`, also for None and for a plain callable."""
    if isinstance(penalty, Penalty):
        # Through the class, because Equinox takes 20 µs to bind a method.
        return type(penalty).terms(penalty)
    return [] if penalty is None else [("other", penalty)]


def other_terms(penalty: Any) -> tuple[Callable, ...]:
    """The plain callables in `penalty`."""
    return tuple(value for kind, value in terms_of(penalty) if kind == "other")


def separable(penalty: Any, shape: tuple[int, ...], dtype: Any) -> Separable:
    """The built-in terms of `penalty`, on coefficients of this `shape`."""
    fields = {"l1": 0.0, "l2": 0.0, "lower": -np.inf, "upper": np.inf}
    total = {kind: jnp.full(shape, start, dtype) for kind, start in fields.items()}
    combine = {"l1": jnp.add, "l2": jnp.add, "lower": jnp.maximum, "upper": jnp.minimum}
    terms = [(kind, value) for kind, value in terms_of(penalty) if kind != "other"]
    valid = jnp.array(True)
    for kind, value in terms:
        if np.shape(value) not in ((), shape[-1:]):
            raise ValueError(f"The penalty has {len(value)} entries, but there are {shape[-1]} columns.")
        total[kind] = combine[kind](total[kind], jnp.broadcast_to(jnp.asarray(value, dtype), shape))
        if kind in ("l1", "l2"):
            valid &= jnp.all(is_nonnegative(value))
    valid &= (
        (total["lower"] <= total["upper"]) & (total["lower"] < np.inf) & (total["upper"] > -np.inf)
    ).all()
    return Separable(**total, valid=valid, kinds=frozenset(kind for kind, _ in terms))
