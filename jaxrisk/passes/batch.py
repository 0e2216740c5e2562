"""One tile of a linear fit's rows, and its products."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.precision import matmul
from jaxrisk.passes.storage.sparse import Centered


class Batch(NamedTuple):
    """One tile of a design. Its rows count with `weights × boost`."""

    z: Any
    """An array if the pass asked for `dense` rows. Otherwise only the methods below may read it."""
    labels: Any
    offset: Array | None
    weights: Array
    boost: Any
    values: Any
    """This tile's part of the design's `values`."""
    ones: Array | None = None
    """The intercept's column, if `z` lacks it. A pass is then a third faster."""

    def times(self, params: Array) -> Array:
        """Z paramsᵀ."""
        if isinstance(self.z, Centered):
            return self.z.times(params)
        coef = params if self.ones is None else params[..., :-1]
        product = matmul(self.z, coef.T.astype(self.z.dtype)).astype(params.dtype)
        return product if self.ones is None else product + jnp.multiply.outer(self.ones, params[..., -1])

    def pull(self, values: Array) -> Array:
        """valuesᵀ Z."""
        if isinstance(self.z, Centered):
            return self.z.pull(values)
        product = matmul(values.T.astype(self.z.dtype), self.z).astype(values.dtype)
        if self.ones is None:
            return product
        last = (values.T * jnp.broadcast_to(self.ones, values.T.shape)).sum(axis=-1, keepdims=True)
        # Joining the two would compile a kernel for each.
        padded = jnp.pad(product, [(0, 0)] * (product.ndim - 1) + [(0, 1)])
        is_last = jnp.arange(padded.shape[-1]) == product.shape[-1]
        return jnp.where(jnp.broadcast_to(is_last, padded.shape), last, padded)

    def moments(self) -> Array:
        """Each column's Σ w z and Σ w z², and about its Σ w |z|."""
        if isinstance(self.z, Centered):
            return self.z.moments(self.weights)
        # Under `vmap`, weights that the lanes share would make XLA transpose all their rows.
        weights = self.weights + 0 * self.z[:, -1]
        powers = self.z, self.z * self.z, jnp.abs(self.z)
        return jnp.stack([self._replace(z=power).pull(weights) for power in powers])
