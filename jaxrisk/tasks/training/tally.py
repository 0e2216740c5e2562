"""`RiskTally`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.control import any_lane
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.readable import Lean, Readable, brief, is_readable
from jaxrisk.passes.rows import with_derivative_of
from jaxrisk.passes.weights import signs
from jaxrisk.tasks.boundary.faults import raise_for_weights
from jaxrisk.tasks.training.values import raise_for_values, read_values


def _units(dtype: Any) -> np.ndarray:
    """What losses and weights are each multiplied by, so that one of three products is in range."""
    half = np.finfo(dtype).maxexp // 2
    return np.ldexp(1.0, [half, 0, -half - 12]).astype(dtype)


class RiskTally(Lean, Readable):
    """A risk that accumulates over batches. Up to rounding, it does not depend on the batching.

    It is a pytree of sums, so it can be a `scan` carry, and `jax.lax.psum(tally, axis)` joins devices.

    >>> tally = RiskTally().update([1.0, 1.0, 1.0]) + RiskTally().update([5.0, np.nan], weights=[1, 0])
    >>> float(tally.risk), float(tally.weight)
    (2.0, 4.0)
    """

    _sums: Array
    """Σ weight × loss over the finite rows in each of three units, their weight, and that of the others."""
    _lost: Array
    """What rounding dropped from the sums, without which the error would grow with the number of batches."""

    def __init__(self) -> None:
        self._sums, self._lost = jnp.zeros(5), jnp.zeros(5)

    def __repr__(self) -> str:
        if not (is_readable(self._sums) and self._sums.ndim == 1 and is_bare()):
            return super().__repr__()
        risk, _, weight = _summary(self)[:3]
        return f"RiskTally(risk={brief(risk)}, weight={brief(weight)})"

    @on_any_mesh
    def update(self, losses: Any, weights: Any = None) -> "RiskTally":
        """The tally with these rows too. `losses` has any shape, and `weights` the same."""
        losses, weights = read_values(losses, weights, "losses")
        tally, spoiled = _updated(self, losses, _in_range(weights))
        if is_bare() and np.asarray(spoiled):
            if weights is not None and np.any(weights):
                raise_for_weights(weights)
            raise_for_values(losses, weights, "losses")
        return tally

    def __add__(self, other: Any) -> "RiskTally":
        return _joined(self, other) if isinstance(other, RiskTally) else NotImplemented

    def __radd__(self, other: Any) -> "RiskTally":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    @property
    def risk(self) -> Array:
        """Σ wᵢ lossᵢ / Σ wᵢ, which is +∞ if any row with a positive weight is."""
        return self._checked(_summary(self)[0])

    @property
    def finite_risk(self) -> Array:
        """The risk of the rows whose loss is finite; +∞ if there are none."""
        return self._checked(_summary(self)[1])

    @property
    def weight(self) -> Array:
        """The weight of all rows: their count, without weights."""
        return _summary(self)[2]

    @property
    def infinite_weight(self) -> Array:
        """The weight of the rows whose loss is +∞."""
        return _summary(self)[3]

    def _checked(self, risk: Array) -> Array:
        if is_bare() and np.isnan(np.asarray(risk)).any() and not np.any(self.weight):
            raise ValueError("The tally has no row with a positive weight, so it has no risk yet.")
        return risk


def _in_range(weights: Any) -> Any:
    """Host weights in float32 if JAX's mode needs that. Batches share one scale, so none may be applied."""
    if not isinstance(weights, np.ndarray) or weights.dtype.itemsize < 8 or jax.enable_x64.value:
        return weights
    info, largest = np.finfo(np.float32), np.abs(weights[np.isfinite(weights)]).max(initial=0)
    if largest > info.max:
        raise ValueError("weights overflow float32. Rescale them, or turn on JAX's 64-bit mode.")
    lost = (weights != 0) & (np.abs(weights) < info.tiny)
    return np.where(lost, np.copysign(info.tiny, weights), weights).astype(np.float32)


def _plus(tally: RiskTally, sums: Array, lost: Any) -> RiskTally:
    """Knuth's sum of two floats with its exact error."""
    total = tally._sums + sums
    part = total - tally._sums
    error = (tally._sums - (total - part)) + (sums - part)
    lost = tally._lost + lost + lax.stop_gradient(jnp.where(jnp.isfinite(total), error, 0))
    # Handing the error back as soon as it counts keeps it too small to gather one of its own.
    back = lax.stop_gradient(jnp.where(jnp.isfinite(total), (total + lost) - total, 0))
    return jax.tree.unflatten(jax.tree.structure(tally), (total + back, lost - back))


@jax.jit
def _joined(left: RiskTally, right: RiskTally) -> RiskTally:
    return _plus(left, right._sums, right._lost)


def _careful_sums(losses: Array, weights: Array, kept: Array, negative: Array) -> Array:
    """A batch's five sums, whatever its numbers are. They are NaN if one is invalid."""
    dtype = losses.dtype
    spoiled = (negative | ~jnp.isfinite(weights) | kept & ~(losses > -jnp.inf)).any()
    # A CPU reads a subnormal weight as 0.
    weights += jnp.where(kept & (weights == 0), jnp.finfo(dtype).tiny, 0)
    finite = jnp.isfinite(losses)

    def total(unit: Any) -> Array:
        left, right = weights * unit, losses * unit
        fits = jnp.isfinite(left) & jnp.isfinite(right)
        # Select before multiplying: 0 × ∞ is NaN, in the value and in derivatives.
        product = jnp.where(fits, left, 0) * jnp.where(fits, right, 0)
        return jnp.where(kept & finite & ~fits, jnp.inf, product).sum()

    masses = jnp.where(finite, weights, 0).sum(), lax.stop_gradient(jnp.where(finite, 0, weights).sum())
    return jnp.stack([*map(total, _units(dtype)), *masses]) * jnp.where(spoiled, jnp.nan, 1)


def _is_small(total: Array) -> Array:
    """Whether the products in this sum may have lost digits to underflow."""
    info = jnp.finfo(total.dtype)
    return jnp.abs(total) < info.tiny / info.eps**2


@jax.jit
def _updated(tally: RiskTally, losses: Array, given: Array | None) -> tuple[RiskTally, Array]:
    dtype = tally._sums.dtype
    weights = jnp.ones(losses.shape, dtype) if given is None else given
    batch = losses.astype(dtype), weights.astype(dtype), *signs(weights)
    losses, weights, kept, negative = fixed = lax.stop_gradient(batch)
    # Most batches need one sum in place of five, which is several times faster. The other units follow.
    total = jnp.where(kept, weights * losses, 0).sum()
    mass = jnp.where(negative | kept & (weights == 0), jnp.nan, weights).sum()
    mass, unusual = (mass, _is_small(total)) if given is not None else (len(losses) + 0 * total, False)
    scaled = lax.optimization_barrier(total * _units(dtype)) * _units(dtype)
    sums = lax.cond(
        any_lane(unusual | ~jnp.isfinite(total + mass)),
        lambda: _careful_sums(*fixed),
        lambda: jnp.concatenate([scaled, jnp.stack([mass, 0 * mass])]),
    )
    return _plus(tally, with_derivative_of(sums, _careful_sums(*batch)), 0), jnp.isnan(sums[-1])


@jax.jit
def _summary(tally: RiskTally) -> tuple[Array, Array, Array, Array]:
    *totals, finite, infinite = jnp.moveaxis(tally._sums + tally._lost, -1, 0)
    info = jnp.finfo(finite.dtype)
    # The middle unit serves unless its sum has left the range in which products keep their digits.
    small = _is_small(totals[1]) & jnp.isfinite(totals[0])
    large = ~jnp.isfinite(totals[1])
    total, unit = (jnp.where(large, a[2], jnp.where(small, a[0], a[1])) for a in (totals, _units(info.dtype)))
    # The barrier keeps XLA from multiplying the two units together.
    mean = lax.optimization_barrier(total / (jnp.where(finite == 0, 1, finite) * unit)) / unit
    mean = jnp.where(mean == jnp.inf, info.max, mean)
    weight = finite + infinite
    mean *= jnp.where((weight > 0) & (weight < jnp.inf), 1, jnp.nan)
    risk, finite_risk = (mean + jnp.where(flag, jnp.inf, 0) for flag in (infinite > 0, finite == 0))
    return risk, finite_risk, weight, infinite
