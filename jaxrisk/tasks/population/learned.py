"""What a rule returns on many samples, and how to stack it."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array

from jaxrisk.parts.ensembles import stack
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import Status
from jaxrisk.tasks.risk import check_predictor, empirical_risk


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


def read_result(result: Any) -> tuple[Any, Any]:
    """The predictor and the status in what a rule returned."""
    predictor = result if callable(result) else getattr(result, "predictor", result)
    if not callable(predictor):
        raise TypeError(f"rule must return a predictor or a Fit, but returned {type(result).__name__}.")
    check_predictor(predictor)
    return predictor, Status.OK if callable(result) else getattr(result, "status", Status.OK)


def unprinted(jaxpr: Any) -> Iterator[bytes]:
    """The arrays that are built into a program, which its text leaves out."""
    for equation in jaxpr.eqns:
        held = [v.val for v in equation.invars if isinstance(v, Literal)]
        held += [a for part in jax.tree.leaves(equation.params) for a in getattr(part, "consts", ())]
        for array in held:
            keyed = jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
            yield (repr(array).encode() if keyed else np.asarray(array).tobytes())
        for inner in jaxprs_in_params(equation.params):
            yield from unprinted(inner)


def learned_from(result: Any, loss: Any, x: Any, y: Any, training: Any = None) -> Learned:
    """What a traced rule returned on `x` and `y`. Its `training` risk is computed unless it is given."""
    predictor, status = read_result(result)
    training = empirical_risk(predictor, loss, x, y) if training is None else training
    arrays, rest = eqx.partition(predictor, eqx.is_array)
    program = "linear"
    if type(predictor) is not Linear:
        leaves, structure = jax.tree.flatten(x)
        row = structure, tuple(jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in leaves)
        example = _typed(jax.tree.map(lambda a: a[0], x), row)
        traced = jax.make_jaxpr(lambda arrays, one: eqx.combine(arrays, rest)(one))(arrays, example)
        program = f"{traced.jaxpr} {hash(tuple(unprinted(traced.jaxpr)))}"
        if traced.consts or not jax.tree.leaves(arrays):
            function = eqx.filter_closure_convert(lambda one: predictor(one), example)
            held, formula = eqx.partition(function, eqx.is_array)
            arrays, rest = eqx.partition(Closure(held, jnp.zeros(()), formula, row), eqx.is_array)
    return Learned(arrays, training, jnp.asarray(status, jnp.int32), rest, program)


def first_rows(sample: tuple, size: int) -> tuple:
    """A replicate's sample of this size."""
    return jax.tree.map(lambda a: a[:size], sample)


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
