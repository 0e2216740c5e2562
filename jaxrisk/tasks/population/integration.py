"""Expectations under a law, as risks on a few weighted samples whose disagreement gives the error."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.laws.base import NODES, Law, is_pair, raise_for_weights, read_law, uniforms_from
from jaxrisk.parts.laws.joint import Joint
from jaxrisk.parts.laws.quadrature import VARIANTS
from jaxrisk.parts.losses.base import Loss, is_stepwise
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.settings import read_count, read_key
from jaxrisk.tasks.population.result import Estimate

DRAWS = 1 << 17
"""The default number of draws."""
# The fewest rounds. Their spread then gives the error to 13% and to 2%; stratified draws gain from few.
_STRATIFIED_ROUNDS = 32
_PLAIN_ROUNDS = 1024
# A round holds at most this many draws and this many numbers, which keeps it in the cache.
_ROUND_DRAWS = 1 << 15
_ROUND_ENTRIES = 1 << 20
# With more inputs than this, a round has too few draws to stratify them.
_MOST_STRATIFIED = 1024
# Labels with at most this many outcomes are summed over, not drawn.
_SUMMED_OUTCOMES = 32
# The rounding error of a risk on nodes, in units of ε.
_ROUNDING = 8


class Nodes(NamedTuple):
    """A weighted sample that stands for a law."""

    x: Any
    y: Any
    weights: Array


class Integration(NamedTuple):
    """How a law is integrated: on `rounds` samples, each a rule of this `order` or else `size` draws."""

    law: Law
    key: Any
    rounds: int
    order: int | None
    size: int
    role: str = "sample"
    """A point is a "sample" row (x or a pair), a "label", or as a whole an "instance"."""

    @property
    def exact(self) -> bool:
        """Whether the one round is the law itself."""
        return self.order == 0

    @property
    def random(self) -> tuple[bool, bool]:
        """Whether x and y may have continuous laws."""
        if self.role == "sample" and isinstance(self.law, Joint):
            x = not self.law.marginal.extent.finite
            # The points of a finite label's law may move with x.
            return x, not self.law.label_extent.finite or (x and self.law.classes is None)
        continuous = not self.law.extent.finite
        return continuous and self.role != "label", continuous

    def points(self, number: Any) -> tuple[Any, Array]:
        """The points and weights of one round."""
        law = self.law
        if self.order is not None:
            return law.rule(self.order, number)
        first, second = jax.random.split(jax.random.fold_in(self.key, number))
        if isinstance(law, Joint) and _summed(law):
            x, weights = law.marginal.draws(first, _stratified(second, self.size, law.marginal.extent.inputs))
            return law.with_label_rule(x, weights, 0, 0, 0)
        return law.draws(first, _stratified(second, self.size, law.extent.inputs))

    def nodes(self, number: Any) -> Nodes:
        """One round as a sample. Under a `Joint`, the nodes of one x are neighbours."""
        return self.as_nodes(*self.points(number))

    def as_nodes(self, points: Any, weights: Array) -> Nodes:
        """`points` in their `role`."""
        if self.role == "label":
            return Nodes(jnp.zeros(len(weights)), points, weights)
        x, y = points if self.role == "sample" and is_pair(points) else (points, None)
        return Nodes(x, y, weights)

    def repeats(self) -> int:
        """How many neighbouring nodes share their x."""
        law = self.law
        if not isinstance(law, Joint) or (self.order is None and not _summed(law)):
            return 1
        x = (
            jax.eval_shape(lambda: law.marginal.rule(self.order or 0, 0)[1]).size
            if self.order is not None
            else self.size
        )
        return jax.eval_shape(lambda: self.points(0)[1]).size // x

    def block(self, first: Any, count: int) -> Nodes:
        """`count` rounds as one sample, without any beyond the last. A bare call checks the law."""
        points, weights = _block(self, np.int32(first) if isinstance(first, int) else first, count)
        raise_for_weights(self.law, points, weights)
        return self.as_nodes(points, weights)

    def each(self, function: Callable[[Any], Any]) -> Any:
        """`function(number)` for every round, stacked, in the memory of one."""
        if self.rounds == 1:
            return jax.tree.map(lambda a: a[None], function(0))
        return lax.map(jax.checkpoint(function), jnp.arange(self.rounds))


@compiled_light
def _block(how: Integration, first: Any, count: int) -> tuple[Any, Array]:
    if count == 1:
        return how.points(first)
    numbers = first + jnp.arange(count)
    points, weights = jax.vmap(how.points)(numbers)
    weights = jnp.where((numbers < how.rounds)[:, None], weights, 0)
    return jax.tree.map(lambda a: a.reshape(weights.size, *a.shape[2:]), (points, weights))


def _summed(law: Law) -> int:
    """How many labels are summed over for each drawn x; 0 if the label is drawn too."""
    finite = isinstance(law, Joint) and law.label_extent.finite
    outcomes = law.label_extent.outcomes if finite else 0  # type: ignore[attr-defined]
    return outcomes if outcomes <= _SUMMED_OUTCOMES else 0


@functools.lru_cache(16)
def _sobol(count: int, inputs: int) -> np.ndarray:
    # Imported here, because it takes longer than all of jaxrisk.
    from scipy.stats import qmc

    return (qmc.Sobol(inputs, scramble=False, bits=32).random(count) * 2.0**32).astype(np.uint32)


def _stratified(key: Array, count: int, inputs: int) -> Array:
    """A power of two of uniform points, one in each cell of each axis: Sobol's, jittered and shifted.

    Each point alone is uniform, so means are unbiased. The shift moves the cells' edges: without it, a
    jump near an edge would look the same in every round.
    """
    bits = jax.random.bits(key, (count + 1, inputs), "uint32")
    if not 0 < inputs <= _MOST_STRATIFIED:
        return uniforms_from(bits[1:])
    return uniforms_from(_sobol(count, inputs) + (bits[1:] >> (count.bit_length() - 1)) + bits[:1])


def _drawn(law: Law, key: Any, draws: int, rounds: int, role: str) -> Integration:
    entries = max(law.extent.entries, 1) * (_summed(law) or 1)
    size = 1 << (max(min(draws // rounds, _ROUND_DRAWS, _ROUND_ENTRIES // entries), 1).bit_length() - 1)
    return Integration(law, key, -(-draws // size), None, size, role)


def integration(law: Any, loss: Any, key: Any, draws: Any, role: str = "sample") -> Integration:
    """How to integrate `loss` under `law`, from a user's arguments."""
    law = read_law(law).narrowed()
    extent = law.extent
    if key is None and (draws is not None or extent.opaque):
        cause = "A Sampler needs" if extent.opaque else "draws need"
        raise ValueError(f"{cause} a key: pass key=jax.random.key(0).")
    key = None if key is None else read_key(key)
    if draws is None and (extent.finite or key is None) and (rule := quadrature(law, loss, NODES, role)):
        return rule
    draws = DRAWS if draws is None else read_count(draws, "draws", 2)
    rounds = _PLAIN_ROUNDS if extent.opaque else _STRATIFIED_ROUNDS
    return _drawn(law, jax.random.key(0) if key is None else key, draws, rounds, role)


def quadrature(law: Law, loss: Any, size: int, role: str = "sample") -> Integration | None:
    """By a rule of at most `size` nodes, if there is one that suits the loss."""
    order = law.extent.order(size)
    if order is None or (order and is_stepwise(loss)):
        return None
    return Integration(law, None, VARIANTS if order else 1, order, 0, role)


def value_only(law: Law, loss: Any, key: Array, draws: Any, size: int) -> Integration:
    """As `integration`, on about `size` nodes, for risks that need no error. A key forces no draws."""
    if draws is None and (rule := quadrature(law, loss, size)):
        return rule._replace(rounds=1)
    # The caller folds small numbers into the same key.
    key = jax.random.fold_in(key, np.uint32(2**32 - 1))
    return _drawn(
        law, key, size // (_summed(law) or 1) if draws is None else read_count(draws, "draws", 2), 1, "sample"
    )


def estimate(how: Integration, values: Array, size: Array, loss: Any, bias: Any = 0.0) -> Estimate:
    """From each round's value, and a `bias` that all share.

    `size` is that of the terms that make up a value, for its rounding error.
    """
    fixed = lax.stop_gradient(values)
    infinite, spoiled = (fixed == jnp.inf).any(), jnp.isnan(fixed).any()
    value = (values / len(values)).sum() if how.order is None else values[0]
    finite = jnp.where(jnp.isfinite(fixed), fixed, 0)
    deviations = finite - finite[0]
    error = jnp.abs(deviations).max()
    if how.order is None:
        spread = error * jnp.std(deviations / jnp.where(error > 0, error, 1), ddof=1) / math.sqrt(len(values))
        # Rounds that all agree may have missed an event that is rarer than one draw.
        low, high = loss.range if isinstance(loss, Loss) else (0.0, math.inf)
        unseen = lax.stop_gradient(jnp.where(jnp.isfinite(high - low), high - low, 0)) / float(
            how.rounds * how.size
        )
        error = jnp.where(error > 0, spread, unseen).astype(values.dtype)
    error = jnp.hypot(error, bias)
    rounding = _ROUNDING * epsilon(values) * jnp.where(jnp.isfinite(size), lax.stop_gradient(size), 0).max()
    exact = (infinite | how.exact) & ~spoiled
    error = jnp.where(exact, 0, jnp.maximum(error, jnp.maximum(rounding, jnp.finfo(values.dtype).tiny)))
    value = (value + jnp.where(infinite, jnp.inf, 0)) * jnp.where(spoiled, jnp.nan, 1)
    return Estimate(value, jnp.where(spoiled, jnp.nan, error), exact)
