"""The predictors that take the best action at every x."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.laws.base import Law, read_arrays, sampled
from jaxrisk.parts.laws.continuous import Continuous
from jaxrisk.parts.laws.discrete import Finite
from jaxrisk.parts.laws.finite import Categorical
from jaxrisk.parts.laws.groups import Groups
from jaxrisk.parts.laws.joint import Joint
from jaxrisk.parts.losses.regression import Absolute, Pinball, Squared
from jaxrisk.parts.precision import is_bare
from jaxrisk.passes.tiles import even_size, map_tiles, tile_bytes
from jaxrisk.tasks.boundary.faults import raise_for_sample
from jaxrisk.tasks.boundary.sample import Sample
from jaxrisk.tasks.population.actions import Decision, is_missing, unless

# Nodes on each axis of a continuous label, where its best action has no closed form.
_LABEL_NODES = 256


class Bayes(eqx.Module):
    """The predictor that takes the best action at each x."""

    law: Any
    decision: Decision

    def at(self, x: Any) -> Array:
        """The action for one x, unchecked."""
        raise NotImplementedError

    def labels_per_row(self) -> int:
        """How many labels one action weighs."""
        return 1

    def versions(self, number: Any) -> list:
        """The predictor for round `number`; and a coarser one, if its actions are only near the best."""
        return [self]

    def __call__(self, x: Any) -> Array:
        """The best action for one x. A class is an integer."""
        x = read_arrays(x, "x")
        action = _at(self, x)
        if is_bare() and is_missing(action):
            labels = self.law.conditional(x)
            if labels.extent.order(_LABEL_NODES) is not None:
                y, weights = labels.nodes(_LABEL_NODES)
                raise_for_sample(self.decision.loss, action, Sample(None, y, weights))
        return action

    def over(self, x: Any) -> Array:
        """The action for each row, in the memory of a tile."""
        count = len(jax.tree.leaves(x)[0])
        size = even_size(count, tile_bytes() // (16 * self.labels_per_row()))
        return map_tiles(lambda tile: jax.vmap(self.at)(tile.take(x)), count, size)


@compiled_light
def _at(bayes: Bayes, x: Any) -> Array:
    return bayes.at(x)


class JointBayes(Bayes):
    """For a `Joint`. A label that can only be sampled is represented by `draws` draws from `key`."""

    key: Any
    draws: int = eqx.field(static=True)
    nodes: int = eqx.field(static=True, default=_LABEL_NODES)

    def labels_per_row(self) -> int:
        extent = self.law.label_extent
        return extent.outcomes if extent.finite else self.draws if extent.opaque else self.nodes

    @property
    def _central(self) -> bool:
        return type(self.decision.loss) in (Squared, Absolute, Pinball) and self.decision.actions is None

    def versions(self, number: Any) -> list:
        extent = self.law.label_extent
        # Nodes find a smooth minimum as well as they find the risk.
        if extent.finite or (not extent.opaque and (self._central or not self.decision.stepwise)):
            return [self]
        key = jax.random.fold_in(self.key, number)
        return [
            JointBayes(self.law, self.decision, key, self.draws // part, self.nodes // part)
            for part in (1, 4)
        ]

    def at(self, x: Any) -> Array:
        labels: Law = self.law.conditional(x)
        loss, order = self.decision.loss, labels.extent.order(self.nodes ** min(labels.extent.axes, 2))
        if self._central and isinstance(labels, Continuous):
            action = labels.quantile(loss.tau if isinstance(loss, Pinball) else 0.5)
            return action.reshape(()) if action.shape == (1,) else action
        points = sampled(labels, self.key, self.draws) if order is None else labels.rule(order, 0)
        return self.decision.best(*points, vector=isinstance(labels, Categorical))


class FiniteBayes(Bayes):
    """For a `Finite` law, as a table. It has no action for an x that the law does not list."""

    groups: Groups
    table: Array

    def at(self, x: Any) -> Array:
        place, found = self.groups.find(x)
        return unless(found, self.table[place])


@compiled_light
def _tabulated(law: Finite, decision: Decision) -> tuple[Groups, Array]:
    (x, y), weights = law.rule(0, 0)
    groups = Groups(x)

    def best(index: Array, member: Array) -> Array:
        shares = jnp.where(member, weights[index], 0)
        # Where x cannot occur, any action is best. This one is, should its rows gain probability.
        shares = jnp.where(shares.sum() == 0, member, shares)
        return decision.best(jax.tree.map(lambda a: a[index], y), shares)

    return groups, groups.map(best)


def bayes_rule(loss: Any, law: Law, actions: Any, key: Any, draws: int) -> Bayes:
    """The best predictor of all, or of those that take one of `actions`."""
    decision = Decision(loss, actions, law.classes)
    if isinstance(law, Finite):
        return FiniteBayes(law, decision, *_tabulated(law, decision))
    if not isinstance(law, Joint):
        raise ValueError(
            f"The best action at each x needs the label's law given x, which a {type(law).__name__} does not "
            "have. Use jxr.laws.Joint or Finite, or pass a class of predictors as ensemble=."
        )
    # Fitting the action to m draws costs a part 1/m of the risk, which this keeps below the risk's error.
    own = jax.random.key(0) if key is None else jax.random.split(key)[1]
    return JointBayes(law, decision, own, 4 * math.isqrt(draws))
