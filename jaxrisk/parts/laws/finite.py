"""Laws with finitely many outcomes."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.arrays import narrowable
from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.laws.base import Extent, Law, floats, read_arrays, read_parameter, unless_invalid
from jaxrisk.parts.laws.groups import Groups, like
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.settings import is_known

# Probabilities that were computed in float32 sum to 1 this nearly. They are then normalized.
_SUM_TOLERANCE = 1e-5
# Larger whole numbers are taken for counts, not for classes.
_MOST_CLASSES = 1 << 12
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


def _read_probabilities(value: Any, name: str) -> Any:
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


def _narrowed(probabilities: Any) -> Any:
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
        total = given.sum()
        valid = (given >= 0).all() & (jnp.abs(total - 1) <= _SUM_TOLERANCE)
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

    def log_density(self, point: Any) -> Array:
        points, weights = self.rule(0, 0)
        if len(weights) <= _FEW:
            mass = (weights * _equal_rows(points, point)).sum()
        else:
            groups = Groups(points)
            place, found = groups.find(point)
            mass = groups.sums(weights)[place] * found
        missing = jnp.stack([jnp.isnan(part).any() for part in jax.tree.leaves(point)]).any()
        return unless_invalid(~missing, _log(mass))


@compiled_light
def _equal_rows(rows: Any, row: Any) -> Array:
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
        return eqx.tree_at(lambda law: law.p, self, _narrowed(self.p))


class Categorical(Tabulated):
    """The class k with probability `p[k]`.

    >>> round(float(Categorical([0.5, 0.25, 0.25]).log_prob(0)), 4)
    -0.6931
    """

    p: Any

    def __init__(self, p: Any) -> None:
        self.p = _read_probabilities(p, "The probabilities p")

    @property
    def extent(self) -> Extent:
        return Extent(outcomes=self.classes, inputs=1)

    @property
    def classes(self) -> int:
        return self.p.shape[-1]

    def table(self) -> tuple[Any, Array]:
        return jnp.arange(self.classes), floats(self.p)

    def narrowed(self) -> Law:
        return eqx.tree_at(lambda law: law.p, self, _narrowed(self.p))


def _read_points(points: Any, name: str, probabilities: Any) -> Any:
    points = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, read_arrays(points, name))
    for leaf in jax.tree.leaves(points) or [np.zeros(())]:
        if leaf.shape[:1] != probabilities.shape:
            raise ValueError(
                f"{name} must have one row for each of the {len(probabilities)} probabilities, "
                f"but has shape {leaf.shape}."
            )
        if is_known(leaf, probabilities):
            missing = np.isnan(np.asarray(leaf)).reshape(len(leaf), -1).any(axis=1)
            if (missing := missing & (np.asarray(probabilities) > 0)).any():
                raise ValueError(f"{name} holds NaN in row {missing.argmax()}, whose probability is not 0.")
    return points


def _class_count(labels: Any, probabilities: Any) -> int | None:
    if not eqx.is_array(labels) or not is_known(labels) or labels.shape[1:] not in ((), (1,)):
        return None
    labels = np.asarray(labels).astype(np.float64).ravel()
    whole = (labels == np.floor(labels)) & (labels >= -1) & (labels < _MOST_CLASSES)
    kept = np.asarray(probabilities) > 0 if is_known(probabilities) else np.isfinite(labels)
    # Beside the label −1, any larger one than 1 is padding.
    whole &= (labels <= 1) | ~(labels[kept] == -1).any()
    return max(int(labels[whole].max(initial=0)) + 1, 2) if whole[kept].all() else None


class Discrete(Tabulated):
    """`points[i]` with probability `probabilities[i]`. Equal points add up.

    >>> round(float(np.exp(Discrete([1.5, 2.0, 1.5], [0.25, 0.5, 0.25]).log_prob(1.5))), 4)
    0.5
    """

    points: Any
    probabilities: Any
    _classes: int | None = eqx.field(static=True, repr=False)

    def __init__(self, points: Any, probabilities: Any) -> None:
        self.probabilities = _read_probabilities(probabilities, "probabilities")
        self.points = _read_points(points, "points", self.probabilities)
        self._classes = _class_count(self.points, self.probabilities)

    @property
    def extent(self) -> Extent:
        entries = sum(int(np.prod(leaf.shape[1:])) for leaf in jax.tree.leaves(self.points))
        return Extent(outcomes=self.probabilities.shape[-1], inputs=1, entries=entries)

    @property
    def classes(self) -> int | None:
        return self._classes

    def table(self) -> tuple[Any, Array]:
        return self.points, floats(self.probabilities)

    def shapes(self) -> Any:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape[1:], jax.dtypes.canonicalize_dtype(a.dtype)), self.points
        )

    def narrowed(self) -> Law:
        if jax.enable_x64.value:
            return self
        kept = np.asarray(self.probabilities) > 0 if is_known(self.probabilities) else None
        points = jax.tree.map(
            lambda a: narrowable(a, "the law's points", as_float=True, kept=kept), self.points
        )
        parts = points, _narrowed(self.probabilities)
        return jax.tree.unflatten(jax.tree.structure(self), jax.tree.leaves(parts))


class Finite(Discrete):
    """The pair `x[i], y[i]` with probability `probabilities[i]`. Rows that share an x form its label law.

    >>> law = Finite([[0], [0], [1]], [0, 1, 1], [0.375, 0.125, 0.5])
    >>> law.conditional([0]).probabilities.tolist()
    [0.75, 0.25]
    """

    def __init__(self, x: Any, y: Any, probabilities: Any) -> None:
        self.probabilities = _read_probabilities(probabilities, "probabilities")
        self.points = _read_points(x, "x", self.probabilities), _read_points(y, "y", self.probabilities)
        self._classes = _class_count(self.y, self.probabilities)

    @property
    def x(self) -> Any:
        """The instance of each row."""
        return self.points[0]

    @property
    def y(self) -> Any:
        """The label of each row."""
        return self.points[1]

    def conditional(self, x: Any) -> Discrete:
        """The label's law at this `x`, which must have a probability above 0."""
        y, shares = self.y, self.probabilities
        equal = _equal_rows(self.narrowed().x, read_arrays(x, "x"))  # type: ignore[attr-defined]
        if not is_bare():
            shares = jnp.where(equal, shares, 0)
            return Discrete(y, shares / shares.sum())
        y, shares = jax.tree.map(lambda a: np.asarray(a)[np.asarray(equal)], (y, shares))
        if not shares.any():
            raise ValueError(f"x = {x} has probability 0 under this law, so it has no label law.")
        return Discrete(y, shares / shares.sum())
