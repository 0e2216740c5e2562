"""Running a user's rule on many samples, and stacking what it returns."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array

from jaxrisk.parts.control import compiled, compiled_light
from jaxrisk.parts.ensembles import stack
from jaxrisk.parts.laws.jumps import jump_guard
from jaxrisk.parts.matrices import epsilon
from jaxrisk.parts.precision import float_dtype, is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import RiskWarning, Status
from jaxrisk.passes.tiles import tile_bytes
from jaxrisk.tasks.fitting.replicates import Terms, fit_replicates, suits, terms_of, tiled
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.solving import Job
from jaxrisk.tasks.fitting.substitute import first_fit_by
from jaxrisk.tasks.risk import check_predictor, empirical_risk

# Samples go side by side as long as the rule's largest array, for all of them, fits in this many tiles.
_LANE_TILES = 8
# In units of ε.
_ROUNDING = 64


class Learned(eqx.Module):
    """What a rule gave on each of many samples. A predictor is its `arrays` and the `rest`."""

    arrays: Any
    training: Any
    status: Any
    rest: Any = eqx.field(static=True)
    program: str | None = eqx.field(static=True)
    """Equal for predictors that differ in their arrays alone, even if their functions are made anew.
    It is None for a rule that ran on the host, and `arrays` then lists whole predictors."""


class Closure(eqx.Module):
    """A function, with the arrays that it closed over as leaves, so that it can be stacked."""

    arrays: Any
    mark: Array
    """Gives the stack its length, should there be no such arrays."""
    rest: Any = eqx.field(static=True, repr=False)
    row: tuple = eqx.field(static=True, repr=False)

    def __call__(self, x: Any) -> Any:
        return eqx.combine(self.arrays, self.rest)(_typed(x, self.row))


def _typed(x: Any, row: tuple) -> Any:
    structure, leaves = row
    given = structure.flatten_up_to(x)
    return structure.unflatten(jnp.asarray(a, b.dtype) for a, b in zip(given, leaves, strict=True))


def _read_result(result: Any) -> tuple[Any, Any]:
    predictor = result if callable(result) else getattr(result, "predictor", result)
    if not callable(predictor):
        raise TypeError(f"rule must return a predictor or a Fit, but returned {type(result).__name__}.")
    check_predictor(predictor)
    return predictor, Status.OK if callable(result) else getattr(result, "status", Status.OK)


def _unprinted(jaxpr: Any) -> Iterator[bytes]:
    """The arrays that are built into a program, which its text leaves out."""
    for equation in jaxpr.eqns:
        held = [v.val for v in equation.invars if isinstance(v, Literal)]
        held += [a for part in jax.tree.leaves(equation.params) for a in getattr(part, "consts", ())]
        for array in held:
            keyed = jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
            yield (repr(array).encode() if keyed else np.asarray(array).tobytes())
        for inner in jaxprs_in_params(equation.params):
            yield from _unprinted(inner)


def _learned(result: Any, loss: Any, x: Any, y: Any, training: Any = None) -> Learned:
    predictor, status = _read_result(result)
    training = empirical_risk(predictor, loss, x, y) if training is None else training
    arrays, rest = eqx.partition(predictor, eqx.is_array)
    program = "linear"
    if type(predictor) is not Linear:
        leaves, structure = jax.tree.flatten(x)
        row = structure, tuple(jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in leaves)
        example = _typed(jax.tree.map(lambda a: a[0], x), row)
        traced = jax.make_jaxpr(lambda arrays, one: eqx.combine(arrays, rest)(one))(arrays, example)
        program = f"{traced.jaxpr} {hash(tuple(_unprinted(traced.jaxpr)))}"
        if traced.consts or not jax.tree.leaves(arrays):
            function = eqx.filter_closure_convert(lambda one: predictor(one), example)
            held, formula = eqx.partition(function, eqx.is_array)
            arrays, rest = eqx.partition(Closure(held, jnp.zeros(()), formula, row), eqx.is_array)
    return Learned(arrays, training, jnp.asarray(status, jnp.int32), rest, program)


def _first(sample: tuple, size: int) -> tuple:
    return jax.tree.map(lambda a: a[:size], sample)


def _largest_bytes(jaxpr: Any) -> int:
    own = (
        v.aval.size * v.aval.dtype.itemsize for e in jaxpr.eqns for v in e.outvars if hasattr(v.aval, "dtype")
    )
    inner = (_largest_bytes(part) for e in jaxpr.eqns for part in jaxprs_in_params(e.params))
    return max([1, *own, *inner])


def _learn_traced(rule: Callable, loss: Any, samples: tuple, size: int, random: tuple = ()) -> Learned:
    @jax.jit
    def one(sample: tuple) -> Learned:
        x, y = _first(sample, size)
        return _learned(rule(x, y), loss, x, y)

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
        x, y = _first(sample, size)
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
        (x, y), again = _first(sample, size), []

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
        own = _read_result(result)[0] is fit.predictor and asked.rows is None
        own = own and eqx.tree_equal(asked.terms.loss, loss) is True  # type: ignore[union-attr]
        return _learned(result, loss, x, y, fit.risk if own else None), same

    try:
        return jax.vmap(one)(samples, asked, fits)
    except _Stop:
        return None, False


def _learn_on_host(rule: Callable, loss: Any, samples: tuple, size: int) -> Learned:
    samples, found = jax.tree.map(np.asarray, samples), []
    with warnings.catch_warnings():
        # The statuses are reported once, for the whole curve.
        warnings.simplefilter("ignore", RiskWarning)
        for lane in range(len(jax.tree.leaves(samples)[0])):
            x, y = jax.tree.map(lambda a, lane=lane: a[lane, :size].copy(), samples)
            predictor, status = _read_result(rule(*jax.tree.map(np.copy, (x, y))))
            found.append((predictor, empirical_risk(predictor, loss, x, y), np.int32(status)))
    predictors, training, status = zip(*found, strict=True)
    return Learned(list(predictors), np.stack(training), np.stack(status), None, None)


def learn(rule: Callable, loss: Any, samples: tuple, sizes: list[int], random: tuple) -> list[Learned]:
    """For each size, `rule` on that many first rows of each of `samples`, whose first axis counts them.

    `random` says whether x and y have continuous laws.
    """
    if not is_bare():
        return [_learn_traced(rule, loss, samples, size, random) for size in sizes]
    own_rows = functools.cache(lambda intercept: _tiled(*samples, intercept, _capacity(samples)))

    def at(size: int) -> Learned:
        try:
            asked = _questions(rule, samples, size)
            if (terms := asked.terms) is not None:
                rows = asked.rows and _tiled(*asked.rows, terms.intercept, _capacity(samples))
                fits = fit_replicates(terms, rows or own_rows(terms.intercept), asked.count)
                learned, same = _answered(rule, loss, samples, size, asked, fits)
                if np.asarray(same).all():
                    return learned
            return _learn_compiled(rule, loss, samples, size)
        # Assigning to an entry of x is a plain TypeError. A real mistake is raised again on the host.
        except (TypeError, jax.errors.JAXIndexError):
            return _learn_on_host(rule, loss, samples, size)

    return [at(size) for size in sizes]


def joined(parts: list[Learned], count: int | None = None) -> Learned | None:
    """The first `count` members of all `parts` as one; None if their predictors cannot be stacked."""
    first = parts[0]
    if any(part.program != first.program for part in parts):
        return None

    def join(*arrays: Any) -> Any:
        # On the host, where nothing compiles.
        return (np if is_bare() else jnp).concatenate(arrays)[:count]

    training, status = (join(*(getattr(part, name) for part in parts)) for name in ("training", "status"))
    if first.program is None:
        members = [predictor for part in parts for predictor in part.arrays][:count]
        return Learned(members, training, status, None, None)
    leaves = [jax.tree.leaves(part.arrays) for part in parts]
    if len({tuple(leaf.shape[1:] for leaf in part) for part in leaves}) > 1:
        return None
    arrays = jax.tree.unflatten(jax.tree.structure(first.arrays), map(join, *leaves))
    return Learned(arrays, training, status, first.rest, first.program)


def as_ensemble(learned: Learned) -> Any:
    """The predictors, stacked if they can be."""
    if learned.program is not None:
        return eqx.combine(learned.arrays, learned.rest)
    try:
        return stack(learned.arrays)
    except ValueError:
        return learned.arrays
