"""Running a user's rule on many samples."""

import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxrisk.parts.control import compiled, compiled_light
from jaxrisk.parts.laws.jumps import jump_guard
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.status import RiskWarning
from jaxrisk.passes.tiles import tile_bytes
from jaxrisk.tasks.population.learned import Learned, first_rows, learned_from, read_result, unprinted
from jaxrisk.tasks.population.questions import shared_fits
from jaxrisk.tasks.risk import empirical_risk

# Samples go side by side as long as the rule's largest array, for all of them, fits in this many tiles.
_LANE_TILES = 8


def _largest_bytes(jaxpr: Any) -> int:
    own = (
        v.aval.size * v.aval.dtype.itemsize for e in jaxpr.eqns for v in e.outvars if hasattr(v.aval, "dtype")
    )
    inner = (_largest_bytes(part) for e in jaxpr.eqns for part in jaxprs_in_params(e.params))
    return max([1, *own, *inner])


def _learn_traced(rule: Callable, loss: Any, samples: tuple, size: int, random: tuple = ()) -> Learned:
    @jax.jit
    def one(sample: tuple) -> Learned:
        x, y = first_rows(sample, size)
        return learned_from(rule(x, y), loss, x, y)

    count = len(jax.tree.leaves(samples)[0])
    need = _largest_bytes(jax.make_jaxpr(one)(jax.tree.map(lambda a: a[0], samples)).jaxpr)
    # A divisor of the count, so that the rule is compiled once.
    lanes = max(
        n
        for n in range(1, count + 1)
        if count % n == 0 and (n == 1 or n * need <= _LANE_TILES * tile_bytes())
    )
    learned = jax.vmap(one)(samples) if lanes == count else lax.map(one, samples, batch_size=lanes)
    # No replicate sees the expected curve change as a rule such as `select` changes its choice.
    guard = jump_guard(lambda x, y: one((x, y)).arrays, samples, random)
    return jax.tree.map(lambda a: a + jnp.asarray(guard, a.dtype) if eqx.is_inexact_array(a) else a, learned)


_learn_compiled = compiled(_learn_traced, "whole")


@compiled_light
def _repeats_itself(rule: Callable, loss: Any, samples: tuple, size: int) -> bool:
    """Whether two traces hold the same numbers. One trace would give every replicate the same NumPy draws."""

    def numbers() -> list[bytes]:
        def one(sample: tuple) -> Learned:
            x, y = first_rows(sample, size)
            return learned_from(rule(x, y), loss, x, y, training=0.0)

        # The outer call makes the constants part of an equation, where `unprinted` finds them.
        return list(unprinted(jax.make_jaxpr(jax.jit(one))(jax.tree.map(lambda a: a[0], samples)).jaxpr))

    return numbers() == numbers()


def _learn_on_host(rule: Callable, loss: Any, samples: tuple, size: int) -> Learned:
    samples, found = jax.tree.map(np.asarray, samples), []
    with warnings.catch_warnings():
        # The statuses are reported once, for the whole curve.
        warnings.simplefilter("ignore", RiskWarning)
        for lane in range(len(jax.tree.leaves(samples)[0])):
            x, y = jax.tree.map(lambda a, lane=lane: a[lane, :size].copy(), samples)
            predictor, status = read_result(rule(*jax.tree.map(np.copy, (x, y))))
            found.append((predictor, empirical_risk(predictor, loss, x, y), np.int32(status)))
    predictors, training, status = zip(*found, strict=True)
    return Learned(list(predictors), np.stack(training), np.stack(status), None, None)


def learn(rule: Callable, loss: Any, samples: tuple, sizes: list[int], random: tuple) -> list[Learned]:
    """For each size, `rule` on that many first rows of each of `samples`, whose first axis counts them.

    `random` says whether x and y have continuous laws.
    """
    if not is_bare():
        return [_learn_traced(rule, loss, samples, size, random) for size in sizes]
    shared = shared_fits(rule, loss, samples)

    def at(size: int) -> Learned:
        try:
            if learned := shared(size):
                return learned
            if _repeats_itself(rule, loss, samples, max(sizes)):
                return _learn_compiled(rule, loss, samples, size)
        # Assigning to an entry of x is a plain TypeError. A real mistake is raised again on the host.
        except (TypeError, jax.errors.JAXIndexError):
            pass
        return _learn_on_host(rule, loss, samples, size)

    return [at(size) for size in sizes]
