"""What all laws with finitely many outcomes share, and those on classes."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.laws.base import Extent, Law, floats, read_parameter, unless_invalid
from jaxrisk.parts.laws.groups import Groups, like
from jaxrisk.parts.losses.classes import is_class
from jaxrisk.parts.settings import is_known

# Probabilities that were computed in float32 sum to 1 this nearly. They are then normalized.
_SUM_TOLERANCE = 1e-5
# Labels with at most this many outcomes are found by comparing with all, which beats a binary search.
_FEW = 32


@jax.custom_jvp
def _underflow(left: Array, right: Array) -> Array:
    product = left * right
    lost = (left > 0) & (right > 0) & (product == 0)
    return jnp.zeros_like(product) + jnp.where(lost, jnp.finfo(product.dtype).tiny, 0)


# Declared, so that this step is not taken for a jump of the integrand.
_underflow.defjvps(None, None)


def positive_product(left: Array, right: Array) -> Array:
    """`left * right`, which does not underflow to 0: an outcome that can occur still can."""
    return left * right + _underflow(*lax.stop_gradient((left, right)))


@jax.custom_jvp
def _undrawn(probabilities: Array) -> Array:
    """0, with the derivative NaN in each probability of 0: no draw meets that outcome, to tell its loss."""
    return jnp.zeros((), probabilities.dtype)


@_undrawn.defjvp
def _undrawn_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    never = primals[0] == 0
    # Unlike a product with NaN, a linear solve can spare the directions that leave those outcomes alone.
    change = lax.custom_linear_solve(
        lambda move: move,
        tangents[0],
        lambda _, move: jnp.where(never & (move != 0), jnp.nan, jnp.zeros_like(move)),
        lambda _, move: jnp.where(never, jnp.nan, jnp.zeros_like(move)),
    )
    return _undrawn(*primals), change.sum()


def read_probabilities(value: Any, name: str) -> Any:
    """A vector of probabilities, checked as far as it is known."""
    array = read_parameter(value, name)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must be a vector that is not empty, but has shape {array.shape}.")
    if is_known(array):
        known = np.asarray(array, np.float64)
        if (bad := ~(known >= 0)).any():
            raise ValueError(
                f"{name} must not be negative or NaN, but entry {bad.argmax()} is {known[bad][0]}."
            )
        if not abs(known.sum() - 1) <= _SUM_TOLERANCE:
            raise ValueError(f"{name} must sum to 1, but the sum is {known.sum():.8g}.")
    return array


def narrowed_probabilities(probabilities: Any) -> Any:
    """Host probabilities in JAX's present mode, where none is rounded to 0 or to 1."""
    if jax.enable_x64.value or not isinstance(probabilities, np.ndarray):
        return probabilities
    least = np.finfo(np.float32).tiny
    narrow = np.where(probabilities > 0, np.maximum(probabilities, least), probabilities).astype(np.float32)
    return np.where((probabilities < 1) & (narrow == 1), np.nextafter(narrow, np.float32(0)), narrow)


def _log(probability: Array) -> Array:
    # Replace before taking the log, so that the derivative at an impossible outcome is 0.
    return jnp.where(probability == 0, -jnp.inf, jnp.log(jnp.where(probability == 0, 1, probability)))


class Tabulated(Law):
    """A law that lists its outcomes."""

    @abc.abstractmethod
    def table(self) -> tuple[Any, Array]:
        """The points and their probabilities, as they were given."""

    def rule(self, order: int, variant: Any, axis: int = 0) -> tuple[Any, Array]:
        points, given = self.table()
        total = jnp.where(given >= 0, given, jnp.nan).sum()
        valid = jnp.abs(total - 1) <= _SUM_TOLERANCE
        return jax.tree.map(jnp.asarray, points), unless_invalid(valid, positive_product(given, 1 / total))

    def draws(self, key: Any, uniforms: Array) -> tuple[Any, Array]:
        points, weights = self.rule(0, 0)
        fixed = lax.stop_gradient(weights)
        # Rounding in the sums must give no room to an outcome of probability 0.
        reached = lax.cummax(jnp.where(fixed > 0, jnp.cumsum(fixed), 0))
        method = "compare_all" if len(fixed) <= _FEW else "scan"
        index = jnp.searchsorted(reached, uniforms[:, 0] * reached[-1], method=method)
        return jax.tree.map(lambda a: a[index], points), weights[index] / fixed[index] + _undrawn(
            self.table()[1]
        )

    def shapes(self) -> Any:
        return jax.ShapeDtypeStruct((), jnp.result_type(int))

    def mass(self, point: Any) -> Array:
        """The probability of one point."""
        points, weights = self.rule(0, 0)
        if len(weights) <= _FEW:
            return (weights * equal_rows(points, point)).sum()
        groups = Groups(points)
        place, found = groups.find(point)
        return groups.sums(weights)[place] * found

    def log_density(self, point: Any) -> Array:
        missing = jnp.stack([jnp.isnan(part).any() for part in jax.tree.leaves(point)]).any()
        return unless_invalid(~missing, _log(self.mass(point)))


@compiled_light
def equal_rows(rows: Any, row: Any) -> Array:
    """Which of the `rows` equal `row`."""
    equal = jax.tree.map(lambda a, b: (a == b[None]).reshape(len(a), -1).all(axis=1), rows, like(row, rows))
    return jnp.stack(jax.tree.leaves(equal)).all(axis=0)


class Bernoulli(Tabulated):
    """1 with probability `p`, and else 0.

    >>> Bernoulli(0.25).nodes()[1].tolist()
    [0.75, 0.25]
    """

    p: Any

    def __init__(self, p: Any) -> None:
        p = read_parameter(p, "p")
        if p.shape not in ((), (1,)):
            raise ValueError(f"p must be one probability, but has shape {p.shape}. See Categorical.")
        if is_known(p) and not 0 <= np.asarray(p).item() <= 1:
            raise ValueError(f"p must be a probability, neither negative nor above 1, but is {p}.")
        self.p = p

    @property
    def extent(self) -> Extent:
        return Extent(outcomes=2, inputs=1)

    @property
    def classes(self) -> int:
        return 2

    def table(self) -> tuple[Any, Array]:
        p = floats(self.p).reshape(())
        return jnp.arange(2), jnp.where(jnp.arange(2) == 1, p, 1 - p)

    def draws(self, key: Any, uniforms: Array) -> tuple[Any, Array]:
        p = floats(self.p).reshape(())
        ones = uniforms[:, 0] < p
        chances = jnp.where(ones, p, 1 - p)
        weights = chances / lax.stop_gradient(chances) + _undrawn(self.table()[1])
        return ones.astype(int), unless_invalid((p >= 0) & (p <= 1), weights)

    def narrowed(self) -> Law:
        return eqx.tree_at(lambda law: law.p, self, narrowed_probabilities(self.p))


class Categorical(Tabulated):
    """The class k with probability `p[k]`.

    >>> round(float(Categorical([0.5, 0.25, 0.25]).log_prob(0)), 4)
    -0.6931
    """

    p: Any

    def __init__(self, p: Any) -> None:
        self.p = read_probabilities(p, "The probabilities p")

    @property
    def extent(self) -> Extent:
        return Extent(outcomes=self.classes, inputs=1)

    @property
    def classes(self) -> int:
        return self.p.shape[-1]

    def table(self) -> tuple[Any, Array]:
        return jnp.arange(self.classes), floats(self.p)

    def mass(self, point: Any) -> Array:
        if self.classes <= _FEW:
            return super().mass(point)
        points, weights = self.rule(0, 0)
        point = like(point, points)
        found = is_class(point, self.classes)
        return weights[jnp.where(found, point, 0).astype(int)] * found

    def narrowed(self) -> Law:
        return eqx.tree_at(lambda law: law.p, self, narrowed_probabilities(self.p))
