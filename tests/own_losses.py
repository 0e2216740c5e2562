"""Losses as a user would write them."""

import jax.numpy as jnp

import jaxrisk as jxr


class PseudoHuber(jxr.losses.ConvexLoss):
    """√(1 + r²) − 1."""

    curvature = 1.0

    def value(self, action, label):
        return (action - label) ** 2 / (jnp.sqrt(1 + (action - label) ** 2) + 1)

    def slopes(self, label, like):
        return -1.0, 1.0

    def conjugate(self, slope, label):
        return slope * label + slope**2 / (1 + jnp.sqrt(1 - slope**2))


class Exponential(jxr.losses.ConvexLoss):
    """exp(−s a), for s = ±1."""

    def value(self, action, label):
        return jnp.exp(-label * action)

    def slopes(self, label, like):
        return jnp.where(label > 0, -jnp.inf, 0), jnp.where(label > 0, 0, jnp.inf)

    def conjugate(self, slope, label):
        size = jnp.abs(slope)
        return size * (jnp.log(jnp.where(size > 0, size, 1)) - 1)
