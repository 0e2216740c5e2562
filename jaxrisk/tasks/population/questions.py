"""One program for a rule's first linear fit at all sizes, where each size would else compile its own.

The rule is traced up to that fit, `fit_replicates` solves it for all samples, and the rule is traced again
and given the answers.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.precision import float_dtype
from jaxrisk.tasks.fitting.replicates import Terms, fit_replicates, suits, terms_of, tiled
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.solving import Job
from jaxrisk.tasks.fitting.substitute import first_fit_by
from jaxrisk.tasks.population.learned import Learned, first_rows, learned_from, read_result

# In units of ε.
_ROUNDING = 64


class _Stop(BaseException):
    """Leaves a rule at its first fit. The rule's own `except Exception` must not catch it."""


class _Question(eqx.Module):
    """The fits that a rule asks for; `terms` is None if they do not suit `fit_replicates`."""

    terms: Terms | None = None
    rows: Any = None
    """None if they are the rule's own, unchanged."""
    count: int = eqx.field(static=True, default=0)


def _capacity(samples: tuple) -> int:
    return jax.tree.leaves(samples)[0].shape[1]


def _question(job: Job, x: Any, y: Any, capacity: int) -> _Question:
    if not suits(job, capacity):
        return _Question()
    rows = None if job.data.x is x and job.data.y is y else (job.data.x, job.data.y)
    return _Question(terms_of(job), rows, len(job.data.x))


def _layout(tree: Any) -> tuple:
    return jax.tree.structure(tree), [(np.shape(a), jnp.result_type(a)) for a in jax.tree.leaves(tree)]


def _agree(first: Array, second: Array) -> Array:
    """Two programs may round one formula differently."""
    first, second = (jnp.asarray(a, float_dtype(a)) for a in (first, second))
    spread = jnp.abs(first - first[:1]).max(axis=0, keepdims=True) if first.ndim else 0
    return (jnp.abs(first - second) <= _ROUNDING * epsilon(first) * (jnp.abs(first) + spread)).all()


@compiled_light
def _questions(rule: Callable, samples: tuple, size: int) -> _Question:
    def stop(job: Job) -> Fit:
        raise _Stop(job)

    def one(sample: tuple) -> _Question:
        x, y = first_rows(sample, size)
        try:
            with first_fit_by(stop):
                rule(x, y)
        except _Stop as stopped:
            return _question(stopped.args[0], x, y, _capacity(samples))
        return _Question()

    return jax.vmap(one)(samples)


_tiled = compiled_light(tiled)


@compiled_light
def _answered(rule: Callable, loss: Any, samples: tuple, size: int, asked: _Question, fits: Fit) -> tuple:
    """What the rule makes of `fits`, and whether it `asked` the same again.

    One that draws from NumPy's generator, for instance, does not.
    """

    def one(sample: tuple, asked: _Question, fit: Fit) -> tuple:
        (x, y), again = first_rows(sample, size), []

        def answer(job: Job) -> Fit:
            again.append(_question(job, x, y, _capacity(samples)))
            if _layout(again[0]) != _layout(asked):
                raise _Stop
            return fit

        with first_fit_by(answer):
            result = rule(x, y)
        if not again:
            raise _Stop
        same = jnp.stack(jax.tree.leaves(jax.tree.map(_agree, asked, again[0]))).all()
        own = read_result(result)[0] is fit.predictor and asked.rows is None
        own = own and eqx.tree_equal(asked.terms.loss, loss) is True  # type: ignore[union-attr]
        return learned_from(result, loss, x, y, fit.risk if own else None), same

    try:
        return jax.vmap(one)(samples, asked, fits)
    except _Stop:
        return None, False


def shared_fits(rule: Callable, loss: Any, samples: tuple) -> Callable[[int], Learned | None]:
    """From a size to what the rule learns on that many rows; to None if the shared program cannot serve."""
    own_rows = functools.cache(lambda intercept: _tiled(*samples, intercept, _capacity(samples)))

    def at(size: int) -> Learned | None:
        asked = _questions(rule, samples, size)
        if (terms := asked.terms) is None:
            return None
        rows = asked.rows and _tiled(*asked.rows, terms.intercept, _capacity(samples))
        fits = fit_replicates(terms, rows or own_rows(terms.intercept), asked.count)
        learned, same = _answered(rule, loss, samples, size, asked, fits)
        return learned if np.asarray(same).all() else None

    return at
