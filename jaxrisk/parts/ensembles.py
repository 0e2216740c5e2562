"""Ensembles: one pytree whose arrays have a leading axis, or a sequence of predictors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.settings import is_known


class Chosen(eqx.Module):
    """The member of a mixed list that a traced `index` picks."""

    index: jax.Array
    members: tuple

    def __call__(self, x: Any) -> Any:
        """The chosen member's action. Actions of different float types are promoted to one."""
        actions = [jax.eval_shape(lambda m=member: jnp.asarray(m(x))) for member in self.members]
        shapes = {a.shape if a.size > 1 else () for a in actions}
        if len(shapes) > 1 or len({jnp.issubdtype(a.dtype, jnp.floating) for a in actions}) > 1:
            raise ValueError(
                "The members give different kinds of action, so a traced index cannot switch among them. "
                "Use the selection's index outside the transformation."
            )
        dtype = jnp.result_type(*(a.dtype for a in actions))
        shape = actions[0].shape

        def branch(member: Callable) -> Callable:
            return lambda row: jnp.asarray(member(row), dtype).reshape(shape)

        return lax.switch(self.index, [branch(member) for member in self.members], x)


def is_listed(ensemble: Any) -> bool:
    """Whether `ensemble` is a Python sequence, and not one stacked predictor."""
    if callable(ensemble):
        return False
    if not (hasattr(ensemble, "__len__") and hasattr(ensemble, "__getitem__")) or isinstance(ensemble, dict):
        raise TypeError(
            f"An ensemble is a stacked predictor or a sequence of predictors, not {type(ensemble).__name__}."
        )
    return True


def member_count(ensemble: Any) -> int:
    """How many members `ensemble` has; an error if it has none, or is not an ensemble."""
    if is_listed(ensemble):
        count = len(ensemble)
    else:
        leading = {leaf.shape[:1] for leaf in jax.tree.leaves(ensemble) if eqx.is_array(leaf)}
        if len(leading) != 1 or () in leading:
            raise ValueError(
                "A stacked ensemble's arrays must all share one leading axis. For a single predictor, "
                "pass [predictor]; to stack several, use jxr.stack."
            )
        ((count,),) = leading
    if count == 0:
        raise ValueError("The ensemble is empty.")
    return count


def architecture(predictor: Any) -> tuple:
    """A key that two predictors share if they differ only in the values of their arrays."""
    leaves, structure = jax.tree.flatten(predictor)
    return structure, tuple((a.shape, a.dtype) if eqx.is_array(a) else _identity(a) for a in leaves)


def _identity(leaf: Any) -> Any:
    return (type(leaf), leaf) if isinstance(leaf, int | float | str) else id(leaf)


def stack(predictors: Sequence) -> Any:
    """One ensemble from predictors of one architecture: every array gains a leading axis.

    >>> stack([Linear([1.0]), Linear([2.0])]).coef.tolist()
    [[1.0], [2.0]]
    """
    members = list(predictors)
    if not members:
        raise ValueError("The ensemble is empty.")
    flat: list = [jax.tree.flatten(m) for m in members]
    first, structure = flat[0]
    forms = [*map(_form, first)]
    for index, (leaves, other) in enumerate(flat):
        if other != structure or [*map(_form, leaves)] != forms:
            raise ValueError(
                f"Member {index} differs from member 0 in more than the values of its arrays, so they "
                "cannot be stacked. Pass them as a list instead."
            )
    if not any(map(eqx.is_array, first)):
        raise ValueError("These predictors hold no arrays to stack. Pass them as a list instead.")
    return jax.tree.unflatten(structure, map(_stack_leaf, zip(*(leaves for leaves, _ in flat), strict=True)))


def _form(leaf: Any) -> Any:
    """What must be equal in leaves that are stacked. No leaf is a tuple, so none passes for a shape."""
    return leaf.shape if eqx.is_array(leaf) else leaf


def _stack_leaf(leaves: tuple) -> Any:
    if not eqx.is_array(leaves[0]):
        return leaves[0]
    if not is_known(leaves) or any(getattr(d, "kind", "V") not in "biuf" for d in {a.dtype for a in leaves}):
        return jnp.stack(leaves)
    # On the host, because `jnp.stack` compiles anew for every count, and would narrow float64.
    stacked = np.array([*map(np.asarray, leaves)])
    return stacked if stacked.dtype != jax.dtypes.canonicalize_dtype(stacked.dtype) else jnp.asarray(stacked)


@jax.jit
def _indexed(arrays: list, index: Any) -> list:
    return jax.tree.map(lambda a: a.at[index].get(mode="fill"), arrays)


def members_at(stacked: Any, index: Any) -> Any:
    """Every array of `stacked` at `index`, in one dispatch. Host arrays stay there unless it is traced."""
    leaves, structure = jax.tree.flatten(stacked)
    sent = (jax.Array, np.ndarray) if isinstance(index, jax.core.Tracer) else jax.Array
    arrays = [a if isinstance(a, sent) else None for a in leaves]
    taken = _indexed(arrays, index) if any(a is not None for a in arrays) else arrays
    return jax.tree.unflatten(
        structure,
        (
            new if new is not None else np.array(a[index]) if isinstance(a, np.ndarray) else a
            for a, new in zip(leaves, taken, strict=True)
        ),
    )


@on_any_mesh
def member(ensemble: Any, index: Any) -> Any:
    """The predictor at `index`, which may be traced.

    >>> member(stack([Linear([1.0]), Linear([2.0])]), 1).coef.tolist()
    [2.0]
    """
    count = member_count(ensemble)
    if not isinstance(index, jax.core.Tracer):
        index = operator.index(index)
        if not -count <= index < count:
            raise IndexError(f"Index {index} is out of range for an ensemble of {count}.")
        if is_listed(ensemble):
            return ensemble[index]
    elif is_listed(ensemble):
        members = tuple(ensemble[i] for i in range(count))
        if len({architecture(m) for m in members}) > 1 or not any(
            map(eqx.is_array, jax.tree.leaves(members))
        ):
            return Chosen(index, members)
        ensemble = stack(members)

    taken = members_at(ensemble, index)
    # A Linear that was built with the members' axis, not stacked, still counts that axis as its own.
    return (
        Linear(taken.coef, taken.intercept, columns=taken.columns)
        if type(taken) is Linear and taken.coef.ndim < taken._rank
        else taken
    )
