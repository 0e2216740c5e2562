"""Short reprs that show values, and statuses in words."""

import dataclasses
import textwrap
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxrisk.parts.status import Status

_LINE = 100
_MOST_SHOWN = 6
_MEANINGS = {
    Status.NOT_ATTAINED: "no minimizer exists",
    Status.INFINITE: "the risk is +inf",
    Status.MAX_STEPS: "the steps ran out",
    Status.STALLED: "no more progress",
    Status.INVALID: "a bad value",
}


class Lean(eqx.Module):
    """A module whose bound methods are not pytrees. Equinox would build a module at each use, in 30 µs."""

    __getattribute__ = object.__getattribute__


class Readable(eqx.Module):
    """A module whose repr shows its values. It leaves out fields that are None or have `repr=False`."""

    def __repr__(self) -> str:
        values = {f.name: getattr(self, f.name, None) for f in dataclasses.fields(self) if f.repr}
        shown = {"status": _statuses(values.pop("status"))} if "status" in values else {}
        shown |= {name: brief(value) for name, value in values.items() if value is not None}
        return _call_like(type(self).__name__, shown)


def _call_like(name: str, arguments: dict) -> str:
    """`name(key=text, ...)`, on one line if it fits."""
    parts = [f"{key}={text}" for key, text in arguments.items()]
    line = f"{name}({', '.join(parts)})"
    if len(line) <= _LINE and "\n" not in line:
        return line
    return f"{name}(\n" + textwrap.indent(",\n".join(parts), "  ") + "\n)"


def is_readable(value: Any) -> bool:
    """Whether `value` is an array of real numbers that this process can read."""
    if isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or value.is_deleted() or not value.is_fully_addressable:
            return False
        return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def brief(value: Any) -> str:
    """Any field in a few words: small arrays in full, and others by their shape and range."""
    if isinstance(value, Readable | str | int):
        return repr(value)
    if isinstance(value, tuple | list):
        items = [brief(item) for item in value[:_MOST_SHOWN]] + ["..."] * (len(value) > _MOST_SHOWN)
        return f"({', '.join(items)})"
    if is_readable(value) and value.size <= _MOST_SHOWN:
        return _spelled(np.asarray(value).tolist())
    if is_readable(value):
        low, high = (f"{float(end(np.asarray(value))):.4g}" for end in (np.min, np.max))
        span = "some NaN" if low == "nan" else f"all {low}" if low == high else f"{low} to {high}"
        return f"<{'x'.join(map(str, value.shape))} values: {span}>"
    if callable(value):
        return getattr(value, "__name__", None) or f"{type(value).__name__}(...)"
    return textwrap.shorten(eqx.tree_pformat(value), _LINE, placeholder=" ...")


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _statuses(status: Any) -> str:
    if not (is_readable(status) or isinstance(status, int)) or not np.isin(status, list(Status)).all():
        return brief(status)
    codes, counts = np.unique(np.asarray(status), return_counts=True)
    found = [Status(int(code)) for code in codes]
    words = [s.name + (f" ({_MEANINGS[s]})" if s in _MEANINGS else "") for s in found]
    if not np.ndim(status):
        return words[0]
    return f"[{', '.join(f'{count} {word}' for count, word in zip(counts, words, strict=True))}]"
