"""The memory of L-BFGS, in a form whose product costs a few matrix-vector products.

With steps S, changes of gradient Y, R the upper triangle of SYᵀ and D its diagonal, the two loops of L-BFGS
are a = R⁻¹Sg, r = H₀(g − Yᵀa) and Hg = r + SᵀR⁻ᵀ(Da − Yr). R⁻¹ is kept: a new pair adds a column to it, and
forgetting the oldest clears a row and a column.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.matrices import epsilon, inner
from jaxrisk.parts.precision import matmul


def normalized(step: Array, change: Array) -> tuple[Array, Array, Array]:
    """A pair scaled so that its entry of D is 1, and whether it shows curvature. If not, it becomes 0."""
    bend = inner(step, change)
    usable = bend > epsilon(step) * inner(jnp.abs(step), jnp.abs(change))
    return jnp.where(usable, step / jnp.sqrt(bend), 0), jnp.where(usable, change / jnp.sqrt(bend), 0), usable


class Pairs(NamedTuple):
    """The latest steps, and the changes of gradient along them."""

    steps: Array
    changes: Array
    inverse: Array
    """R⁻¹. It is 0 in the rows and columns of pairs that are not in use."""
    learned: Array
    """How many pairs have entered since the memory was last cleared."""

    @classmethod
    def empty(cls, length: int, like: Array) -> "Pairs":
        """Room for `length` pairs of arrays `like` this one."""
        zeros = jnp.zeros((length, like.size), like.dtype)
        return cls(zeros, zeros, jnp.zeros((length, length), like.dtype), jnp.int32(0))

    def added(self, step: Array, change: Array, usable: Array) -> "Pairs":
        """The memory with a `normalized` pair in the place of its oldest."""
        slot = self.learned % len(self.steps)
        own = jnp.arange(len(self.steps)) == slot
        steps, changes = self.steps.at[slot].set(step.ravel()), self.changes.at[slot].set(change.ravel())
        inverse = jnp.where(own[:, None] | own[None], 0, self.inverse)
        column = jnp.where(own, usable, -matmul(inverse, matmul(steps, change.ravel())))
        return Pairs(steps, changes, jnp.where(own[None], column[:, None], inverse), self.learned + usable)

    def cleared_if(self, flag: Any) -> "Pairs":
        """The memory, with no pair in use if `flag` holds."""
        return self._replace(
            inverse=jnp.where(flag, 0, self.inverse), learned=jnp.where(flag, 0, self.learned)
        )

    def times(self, gradient: Array, diagonal: Array) -> Array:
        """Hg, for an H₀ with this `diagonal`."""
        first = matmul(self.inverse, matmul(self.steps, gradient.ravel()))
        middle = diagonal * (gradient.ravel() - matmul(first, self.changes))
        second = matmul(first - matmul(self.changes, middle), self.inverse)
        return (middle + matmul(second, self.steps)).reshape(gradient.shape)
