"""The one form that every sum of built-in penalties has, which is all that solvers see of them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array


class Separable(eqx.Module):
    """Σⱼ l1ⱼ|θⱼ| + l2ⱼθⱼ², subject to lowerⱼ ≤ θⱼ ≤ upperⱼ. Each array has the shape of θ.

    Which terms a user wrote is static, so that solvers compile only what they need.
    """

    l1: Array
    l2: Array
    lower: Array
    upper: Array
    valid: Array
    kinds: frozenset = eqx.field(static=True)

    @property
    def kinked(self) -> bool:
        """Whether there is an `L1` or a `Box`."""
        return bool(self.kinds & {"l1", "lower"})

    def smooth(self, params: Array) -> Array:
        """The L2 part."""
        return (self.l2 * params * params).sum()

    def sharp(self, params: Array) -> Any:
        """The L1 part."""
        return (self.l1 * jnp.abs(params)).sum() if "l1" in self.kinds else 0.0

    def project(self, params: Array) -> Array:
        """The nearest point in the box."""
        return jnp.clip(params, self.lower, self.upper) if "lower" in self.kinds else params

    def prox(self, params: Array, step: Any) -> Array:
        """The minimizer over θ in the box of ‖θ − params‖² / (2 step) + the L1 part."""
        if "l1" in self.kinds:
            params = params - jnp.clip(params, -step * self.l1, step * self.l1)
        return self.project(params)

    def least_subgradient(self, params: Array, gradient: Array) -> Array:
        """The shortest subgradient of the L1 part, the box and a function with this `gradient`."""
        if not self.kinked:
            return gradient
        rising = gradient + jnp.where(params >= 0, self.l1, -self.l1)
        falling = gradient + jnp.where(params > 0, self.l1, -self.l1)
        upward = jnp.where(params < self.upper, jnp.minimum(rising, 0), 0)
        return upward + jnp.where(params > self.lower, jnp.maximum(falling, 0), 0)

    def face(self, params: Array, subgradient: Array) -> tuple[Array, Array]:
        """The interval without a kink in which each coordinate lies, or which it enters as it descends."""
        side = jnp.where(self.l1 > 0, jnp.where(params == 0, -subgradient, params), 0)
        lower = jnp.where(side > 0, jnp.maximum(self.lower, 0), self.lower)
        return lower, jnp.where(side < 0, jnp.minimum(self.upper, 0), self.upper)

    def within_face(self, params: Array, gradient: Array, trial: Array) -> Array:
        """`trial`, stopped at the first kink of each coordinate on its way from `params`."""
        if not self.kinked:
            return trial
        return jnp.clip(trial, *self.face(params, self.least_subgradient(params, gradient)))

    def leaving_kinks(self, params: Array, subgradient: Array, direction: Array) -> Array:
        """`direction`, with 0 for each coordinate that it would take uphill from a kink."""
        if not self.kinked:
            return direction
        return jnp.where(self.at_kink(params) & (direction * subgradient >= 0), 0, direction)

    def at_kink(self, params: Array) -> Array:
        """Which coordinates are on a bound, or at 0 under L1."""
        return (params <= self.lower) | (params >= self.upper) | (params == 0) & (self.l1 > 0)

    def sharp_change(self, params: Array, moved: Array) -> Any:
        """sharp(moved) − sharp(params), without cancellation."""
        return (self.l1 * (jnp.abs(moved) - jnp.abs(params))).sum() if "l1" in self.kinds else 0.0

    def map(self, function: Callable[[Array], Array]) -> "Separable":
        """The penalty with its coordinates rearranged by `function`."""
        arrays = (function(a) for a in (self.l1, self.l2, self.lower, self.upper))
        return Separable(*arrays, self.valid, self.kinds)  # type: ignore[call-arg,arg-type]
