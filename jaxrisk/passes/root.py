"""A square root R of the Gram matrix ZᵀWZ that keeps its small singular values, which ZᵀWZ itself loses."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.matrices import (
    add_diagonal,
    cholesky,
    epsilon,
    equilibrated,
    lower_inverse,
    with_least_damping,
)
from jaxrisk.parts.precision import matmul
from jaxrisk.passes.design import Design

# Between rounds, a direction counts as at least this many times the size of its own rounding.
_NOISE_MARGIN = 16


def rounds(design: Design) -> int:
    """Passes that `gram_root` makes at most. Each resolves singular values smaller by about √ε."""
    return 2 if design.dtype == jnp.float64 else 3


def gram_root(design: Design) -> Array:
    """R, of shape (min(rows, width), width), by repeated Cholesky QR: matrix products alone read the rows."""
    if design.count <= design.width:
        return design.weighted_rows()

    def refine(state: tuple) -> tuple:
        number, root, basis, _ = state
        gram = design.replace(basis=basis).gram()
        # A redundant column is all rounding. Scaled up, that would swamp the columns after it.
        noise = (_NOISE_MARGIN * epsilon(gram)) ** 2 * matmul((root * root).sum(axis=0), basis * basis)
        gram = add_diagonal(gram, jnp.where((number > 0) & (number < rounds(design) - 1), noise, 0))
        scaled, scale = equilibrated(gram)
        lower = with_least_damping(cholesky, scaled)
        # Damping must not lend a zero column a size.
        root = matmul(lower.T * jnp.sqrt(jnp.diagonal(gram))[None], root)
        half = lower_inverse(lower)
        # A well-conditioned Gram matrix has lost only a third of its digits.
        rough = ~((half * half).sum(axis=0).max() < epsilon(gram) ** (-1 / 3))
        return number + 1, root, matmul(basis * scale[None], half.T), rough | (number > 0)

    identity = jnp.eye(design.width, dtype=design.dtype)
    start = jnp.int32(0), identity, identity, jnp.array(True)
    return lax.while_loop(lambda state: (state[0] < rounds(design)) & state[3], refine, start)[1]
