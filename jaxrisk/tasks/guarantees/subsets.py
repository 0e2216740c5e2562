"""Scoring some of an ensemble's members, in programs whose shapes do not depend on how many."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk.parts.control import any_lane
from jaxrisk.parts.ensembles import is_listed, member_count, members_at, stack
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.tasks.ensemble_risks import member_groups

# Members are scored a batch at a time. An ensemble has this many batches, which is about the most that
# skipping members can gain.
_BATCHES = 32
# Fewer linear members than this cost hardly less, since reading the rows takes the time.
_LINEAR_BATCH = 32
# Stacks made from a list are kept for the next round, up to this many.
_KEPT_STACKS = 4


class Subsets:
    """An ensemble, as groups of members that one program can score."""

    def __init__(self, ensemble: Any) -> None:
        self._ensemble, self._count = ensemble, member_count(ensemble)
        listed = is_listed(ensemble)
        self._groups = list(map(np.array, member_groups(ensemble))) if listed else [np.arange(self._count)]
        self._places = np.unique(np.concatenate(self._groups), return_index=True)[1]
        self._stack = functools.lru_cache(_KEPT_STACKS)(
            lambda number: stack([ensemble[i] for i in self._groups[number]]) if listed else ensemble
        )
        largest = max(range(len(self._groups)), key=lambda number: len(self._groups[number]))
        self.batch = _batch(self._stack(largest)) if len(self._groups[largest]) > 1 else 1
        """How many members cost no more to score than one."""

    def score(self, function: Callable, wanted: Any) -> tuple[Any, Any]:
        """`function(some members)`, which gives a row for each, for the `wanted` members: at least one.

        Returns all K rows, and which of them were computed. If most members are wanted, whole
        groups are scored, as `select` scores them.
        """
        xp: Any = np if is_bare() else jnp
        most = 2 * wanted.sum() > self._count
        most = most if is_bare() else any_lane(most)
        parts: list = []
        scored = []
        for number, indices in enumerate(self._groups):
            alone, some = len(indices) == 1 and is_listed(self._ensemble), wanted[indices]
            scored.append(some if alone else some | most)
            if is_bare() and not scored[-1].any():
                parts.append(None)
                continue
            members = [self._ensemble[int(indices[0])]] if alone else self._stack(number)
            parts.append(_score_group(function, members, some, most))
            del members
        like = next(part for part in parts if part is not None)
        parts = [
            np.full((len(indices), like.shape[1]), np.nan, like.dtype) if part is None else part
            for part, indices in zip(parts, self._groups, strict=True)
        ]
        return xp.concatenate(parts)[self._places], xp.concatenate(scored)[self._places]


def _batch(stacked: Any) -> int:
    count = member_count(stacked)
    fewest = min(_LINEAR_BATCH, -(-count // 8)) if isinstance(stacked, Linear) else 1
    return max(fewest, -(-count // _BATCHES))


def _score_group(function: Callable, members: Any, wanted: Any, most: Any) -> Any:
    if is_bare():
        whole = most or is_listed(members)
        return function(members) if whole else _in_batches(function, members, wanted, None)
    arrays, rest = eqx.partition(members, eqx.is_array)
    members = eqx.combine(lax.stop_gradient(arrays), rest)
    whole = jax.jit(lambda: lax.stop_gradient(function(members)))
    blank = jnp.full_like(jax.eval_shape(whole), jnp.nan)
    if is_listed(members):
        return lax.cond(any_lane(wanted[0]), whole, lambda: blank)
    return lax.cond(most, whole, lambda: _in_batches(function, members, wanted, blank))


def _in_batches(function: Callable, stacked: Any, wanted: Any, results: Any) -> Any:
    xp: Any = np if is_bare() else jnp
    size, order = _batch(stacked), xp.argsort(~wanted, stable=True)

    def step(number: Any, results: Any) -> Any:
        places = order[xp.minimum(number * size + xp.arange(size), len(order) - 1)]
        values = function(members_at(stacked, places))
        if not is_bare():
            return results.at[places].set(lax.stop_gradient(values))
        results = np.full((len(order), values.shape[1]), np.nan, values.dtype) if results is None else results
        results[places] = values
        return results

    batches = -(-wanted.sum() // size)
    if is_bare():
        return functools.reduce(lambda results, number: step(number, results), range(batches), results)
    return lax.fori_loop(0, batches, step, results)
