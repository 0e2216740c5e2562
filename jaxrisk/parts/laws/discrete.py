"""Laws on points that a user lists."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.arrays import narrowable
from jaxrisk.parts.laws.base import Extent, Law, floats, read_arrays
from jaxrisk.parts.laws.finite import Tabulated, equal_rows, narrowed_probabilities, read_probabilities
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.settings import is_known

# Larger whole numbers are taken for counts, not for classes.
_MOST_CLASSES = 1 << 12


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
        self.probabilities = read_probabilities(probabilities, "probabilities")
        self.points = _read_points(points, "points", self.probabilities)
        self._classes = _class_count(self.points, self.probabilities)

    @property
    def extent(self) -> Extent:
        entries = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.points))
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
        parts = points, narrowed_probabilities(self.probabilities)
        return jax.tree.unflatten(jax.tree.structure(self), jax.tree.leaves(parts))


class Finite(Discrete):
    """The pair `x[i], y[i]` with probability `probabilities[i]`. Rows that share an x form its label law.

    >>> law = Finite([[0], [0], [1]], [0, 1, 1], [0.375, 0.125, 0.5])
    >>> law.conditional([0]).probabilities.tolist()
    [0.75, 0.25]
    """

    def __init__(self, x: Any, y: Any, probabilities: Any) -> None:
        self.probabilities = read_probabilities(probabilities, "probabilities")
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
        equal = equal_rows(self.narrowed().x, read_arrays(x, "x"))  # type: ignore[attr-defined]
        if not is_bare():
            shares = jnp.where(equal, shares, 0)
            return Discrete(y, shares / shares.sum())
        y, shares = jax.tree.map(lambda a: np.asarray(a)[np.asarray(equal)], (y, shares))
        if not shares.any():
            raise ValueError(f"x = {x} has probability 0 under this law, so it has no label law.")
        return Discrete(y, shares / shares.sum())
