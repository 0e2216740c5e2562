"""Reading a sample: shapes and types now, values only once something is known to be wrong."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk.parts.arrays import AnyArray, narrowable
from jaxrisk.parts.losses.base import Loss, is_stepwise
from jaxrisk.parts.meshes import on_host
from jaxrisk.passes.storage.placement import as_rows, in_memory, narrowed_rows


class Sample(NamedTuple):
    """Rows, labels and weights as arrays or pytrees of arrays, with one row count."""

    x: Any
    y: Any
    weights: AnyArray | None


def check_loss(loss: Any) -> None:
    """Refuse what cannot be called as `loss(action, label)`."""
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}; pass an instance, such as {loss.__name__}().")
    if not callable(loss):
        raise TypeError(f"loss must be callable as loss(action, label), but is {type(loss).__name__}.")


def check_has_slopes(loss: Any) -> None:
    """Refuse to fit a loss whose gradient is 0 wherever it has one."""
    if is_stepwise(loss):
        raise ValueError(
            f"{type(loss).__name__} is flat or jumps, so no slope leads to its minimum. Fit Logistic, "
            "Hinge or Softmax, with weights for any costs, and score with it; or choose among given "
            "predictors with jxr.select."
        )


def _is_nested_numbers(node: Any) -> bool:
    if not isinstance(node, list | tuple):
        return False
    return not node or isinstance(node[0], numbers.Number | np.generic | str) or _is_nested_numbers(node[0])


def as_tree(value: Any, name: str, read: Callable = in_memory) -> Any:
    """A pytree whose leaves, and lists of numbers, are arrays."""
    return jax.tree.map(lambda leaf: read(leaf, name), value, is_leaf=_is_nested_numbers)


def _row_count(tree: Any, name: str) -> int:
    leading = {leaf.shape[:1] for leaf in jax.tree.leaves(tree)}
    if len(leading) != 1 or () in leading:
        shapes = ", ".join(str(leaf.shape) for leaf in jax.tree.leaves(tree)) or "none"
        raise ValueError(
            f"{name} must hold arrays whose first axis counts the rows, but its shapes are {shapes}."
        )
    ((count,),) = leading
    return count


def read_rows(x: Any, *, matrix: bool) -> Any:
    """`x` as a `matrix`, or else as any pytree of arrays."""
    x = as_rows(x, "x") if matrix else as_tree(x, "x", as_rows)
    if matrix and x.ndim != 2:
        hint = " Make one column with x[:, None], or x.to_frame() for a series." if x.ndim == 1 else ""
        raise ValueError(f"x must have shape (rows, columns), but has shape {x.shape}.{hint}")
    if _row_count(x, "x") == 0:
        raise ValueError("x has no rows.")
    return x


def read_per_row(value: Any, name: str, count: int, shape: tuple[int, ...] = ()) -> AnyArray | None:
    """An optional array with `shape` for each of `count` rows."""
    if value is None:
        return None
    array = in_memory(value, name)
    if array.shape != (count, *shape) and (shape or array.shape != (count, 1)):
        raise ValueError(f"{name} must have shape {(count, *shape)}, but has shape {array.shape}.")
    return array if array.shape == (count, *shape) else array.reshape(count)


def read_sample(loss: Any, x: Any, y: Any, weights: Any, *, matrix: bool) -> Sample:
    """Check the shapes and types of a call's data."""
    check_loss(loss)
    x = read_rows(x, matrix=matrix)
    count = jax.tree.leaves(x)[0].shape[0]
    if y is not None:
        y = in_memory(y, "y") if isinstance(loss, Loss) else as_tree(y, "y")
        if _row_count(y, "y") != count:
            raise ValueError(f"x has {count} rows, but y has {_row_count(y, 'y')}.")
    return Sample(x, y, read_per_row(weights, "weights", count))


def asks_for_float64(x: Any) -> bool:
    """Whether `x` is float64 or integer data on the host, in memory or not."""
    return not isinstance(x, jax.Array) and (x.dtype == np.float64 or x.dtype.kind in "biu")


def narrowed_weights(weights: AnyArray | None) -> AnyArray | None:
    """Host weights in float32 if JAX's mode needs that, with every sign kept, however small."""
    if not isinstance(weights, np.ndarray) or weights.dtype.itemsize < 8 or jax.enable_x64.value:
        return weights
    return keeping_signs(weights, -np.frexp(weights.max())[1])


def keeping_signs(weights: np.ndarray, exponent: Any) -> np.ndarray:
    """weights × 2^exponent in float32, where none that is not 0 becomes 0."""
    with np.errstate(all="ignore"):
        narrow = np.ldexp(weights, exponent, out=np.empty(len(weights), np.float32))
    lost = (narrow == 0) & (weights != 0)
    narrow[lost] = np.copysign(np.finfo(np.float32).smallest_subnormal, weights[lost])
    return narrow


def host_kept(weights: Any) -> np.ndarray | None:
    """Where weights are positive, if they are given and not traced."""
    return None if weights is None or isinstance(weights, jax.core.Tracer) else on_host(weights) > 0


def narrowed(sample: Sample, *, x_as_float: bool) -> Sample:
    """The sample as JAX's present mode can hold it."""
    if jax.enable_x64.value or all(a.dtype.itemsize < 8 for a in jax.tree.leaves(sample)):
        return sample
    kept = host_kept(sample.weights) if isinstance(sample.weights, np.ndarray) else None
    x = jax.tree.map(lambda a: narrowed_rows(a, "x", as_float=x_as_float, kept=kept), sample.x)
    y = jax.tree.map(lambda a: narrowable(a, "y", as_float=True, kept=kept), sample.y)
    return Sample(x, y, narrowed_weights(sample.weights))
