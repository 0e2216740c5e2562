"""What every law provides."""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.precision import has_float64, is_bare, widened
from jaxrisk.parts.settings import read_count, read_key

NODES = 1 << 18
"""How many nodes a quadrature rule may have. Scoring that many takes a few milliseconds."""
# One axis with this many nodes integrates a kink to 1e-6; with fewer than the least, stratified draws win.
_MOST_ORDER = 4096
_LEAST_ORDER = 7


class Extent(NamedTuple):
    """How large a law is, as far as shapes tell."""

    outcomes: int = 1
    """The number of values of its finite part."""
    axes: int = 0
    """The number of its continuous coordinates."""
    inputs: int = 0
    """How many uniform numbers make one draw."""
    entries: int = 1
    """How many numbers one point holds."""
    opaque: bool = False
    """Whether some part of it can only be sampled."""

    @property
    def finite(self) -> bool:
        """Whether it has finitely many outcomes."""
        return not (self.axes or self.opaque)

    def order(self, size: int) -> int | None:
        """The nodes on each axis of a rule with at most `size` in all; None if there is no such rule."""
        if self.finite:
            return 0
        order = 0 if self.opaque else int((size / self.outcomes) ** (1 / self.axes) + 1e-9)
        return min(order, _MOST_ORDER) if order >= _LEAST_ORDER else None


class Law(eqx.Module):
    """A probability distribution. A point that is a pair stands for (x, y)."""

    @property
    @abc.abstractmethod
    def extent(self) -> Extent:
        """How large it is."""

    @abc.abstractmethod
    def draws(self, key: Any, uniforms: Array) -> tuple[Any, Array]:
        """One point for each row of `uniforms`, and a weight that is 1, or NaN if the law is invalid.

        Derivatives in probabilities, which move no point, are carried by the weight.
        """

    @abc.abstractmethod
    def rule(self, order: int, variant: Any, axis: int = 0) -> tuple[Any, Array]:
        """Points and weights, with `order` nodes on each continuous axis, of which the first is `axis`."""

    @abc.abstractmethod
    def log_density(self, point: Any) -> Array:
        """`log_prob` of one point."""

    @abc.abstractmethod
    def shapes(self) -> Any:
        """The shape and type of each array in one point."""

    @property
    def classes(self) -> int | None:
        """The number of classes, if the labels are known to be classes."""
        return None

    def narrowed(self) -> "Law":
        """The law as JAX's present mode can hold it, or an error if float32 would erase its variation."""
        return self

    def raise_at(self, point: Any) -> None:
        """Say why this `point` has the weight NaN."""
        raise ValueError(f"The parameters of this {type(self).__name__} are out of range.")

    def sample(self, key: Any, n: int) -> Any:
        """`n` independent points along a new first axis; for a joint law, the pair `x, y`."""
        return _checked(self, *_sample(self.narrowed(), read_key(key), read_count(n, "n")))[0]

    def nodes(self, size: int = NODES) -> tuple:
        """`points, weights`; for a joint law, `x, y, weights`. The weights sum to 1.

        They are exact for a finite law, and else a quadrature rule with at most `size` nodes.
        """
        order = self.extent.order(read_count(size, "size"))
        if order is None:
            cause = "can only be sampled" if self.extent.opaque else f"is too large for {size:,} nodes"
            raise ValueError(f"This law {cause}. Use law.sample(key, n), or pass key= to a risk.")
        points, weights = _checked(self, *_rule(self.narrowed(), order))
        return (*points, weights) if is_pair(points) else (points, weights)

    def log_prob(self, point: Any, y: Any = None) -> Any:
        """The log density, or log probability, of one point or of a batch; −∞ outside the support.

        A joint law takes `log_prob(x, y)` or `log_prob((x, y))`.
        """
        point = point if y is None else (point, y)
        paired = is_pair(self.shapes()) and is_pair(point)
        point = tuple(read_arrays(part, "point") for part in point) if paired else read_arrays(point, "point")
        on_host = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(point))
        return widened(
            on_host and has_float64(self), lambda law, at: _log_prob(law.narrowed(), at), self, point
        )


def is_pair(point: Any) -> bool:
    """Whether `point` stands for (x, y)."""
    return isinstance(point, tuple) and len(point) == 2


def read_law(law: Any, name: str = "law") -> Law:
    """Refuse what is not a law."""
    if not isinstance(law, Law):
        raise TypeError(
            f"{name} must be a law from jxr.laws, but is {type(law).__name__}. Wrap another library's "
            "distribution, or a simulator, as jxr.laws.Sampler(lambda key, n: ...)."
        )
    return law


def read_arrays(value: Any, name: str) -> Any:
    """An array, or a pytree of arrays. Lists and tuples count as arrays."""
    return jax.tree.map(
        lambda leaf: as_array(leaf, name), value, is_leaf=lambda node: isinstance(node, list | tuple)
    )


def read_parameter(value: Any, name: str) -> Any:
    """A JAX array as it is, and host numbers as a copy in float64, so that no digit is lost early."""
    array = as_array(value, name)
    return array if isinstance(array, jax.Array) else np.array(array, np.float64)


def floats(value: Any) -> Array:
    """`value` in the float type of JAX's present mode."""
    return jnp.asarray(value).astype(float)


def unless_invalid(valid: Any, value: Array) -> Array:
    """`value`; it and its derivatives are NaN unless `valid`."""
    return value * jnp.where(valid, 1, jnp.nan)


def uniforms_from(bits: Array) -> Array:
    """The middles of equal cells of (0, 1), from 32 bits each."""
    if jax.enable_x64.value:
        return (floats(bits) + 0.5) * 2.0**-32
    return (floats(bits >> 9) + 0.5) * 2.0**-23


def sampled(law: Law, key: Array, count: int) -> tuple[Any, Array]:
    """`Law.draws` from independent uniforms. Invalid points are NaN, as far as their type allows."""
    # Only a sampler reads its key, and a split takes a tenth of a second to compile.
    first, second = jax.random.split(key) if law.extent.opaque else (key, key)
    points, weights = law.draws(
        first, uniforms_from(jax.random.bits(second, (count, law.extent.inputs), "uint32"))
    )

    def marked(part: Array) -> Array:
        valid = ~jnp.isnan(weights).reshape(count, *[1] * (part.ndim - 1))
        return unless_invalid(valid, part) if jnp.issubdtype(part.dtype, jnp.floating) else part

    return jax.tree.map(marked, points), weights


_sample = compiled_light(sampled)


@compiled_light
def _rule(law: Law, order: int) -> tuple[Any, Array]:
    return law.rule(order, 0)


def raise_for_weights(law: Law, points: Any, weights: Array) -> None:
    """In a bare call, raise if the law has given a point the weight NaN."""
    if is_bare() and (invalid := np.isnan(np.asarray(weights))).any():
        law.raise_at(jax.tree.map(lambda a: a[invalid.argmax()], points))


def _checked(law: Law, points: Any, weights: Array) -> tuple[Any, Array]:
    raise_for_weights(law, points, weights)
    return points, weights


@compiled_light
def _log_prob(law: Law, points: Any) -> Array:
    shapes = law.shapes()
    expected: Any = jax.tree.structure(shapes)
    if expected != jax.tree.structure(points):
        raise ValueError(f"A point of this law looks like {shapes}, but got {jax.tree.structure(points)}.")
    batches = set()
    for like, given in zip(jax.tree.leaves(shapes), jax.tree.leaves(points), strict=True):
        fits = given.shape[max(given.ndim - like.ndim, 0) :] == like.shape
        if not fits and (like.shape != (1,) or given.ndim):
            raise ValueError(f"A point of this law has shape {like.shape}, but got shape {given.shape}.")
        batches.add(given.shape[: given.ndim - like.ndim] if fits else ())
    if len(batches) > 1:
        raise ValueError(f"The parts of a batch of points must share their leading axes, but got {batches}.")
    (batch,) = batches
    rows = jax.tree.map(lambda like, a: a.reshape(math.prod(batch), *like.shape), shapes, points)
    return jax.vmap(law.log_density)(rows).reshape(batch)
