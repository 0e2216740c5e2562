"""`decompose_excess_risk`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.meshes import on_any_mesh
from jaxrisk.parts.precision import is_bare
from jaxrisk.tasks.ensemble_risks import empirical_risks
from jaxrisk.tasks.population.expectation import enter, member_risks, nan_unless, raise_infinite
from jaxrisk.tasks.population.integration import Integration
from jaxrisk.tasks.population.result import Decomposition
from jaxrisk.tasks.selection import select_index


@compiled_light
def _decomposed(true: Any, seen: Any) -> tuple[Decomposition, Array]:
    # A member with a NaN risk is absent from both.
    absent = jnp.isnan(true) | jnp.isnan(seen)
    index, best = (select_index(jnp.where(absent, jnp.nan, risks)) for risks in (seen, true))
    chain = jnp.stack([true[index], seen[index], seen[best], true[best]])
    defined = jnp.isfinite(chain).all()
    finite = jnp.where(jnp.isfinite(chain), chain, 0) + nan_unless(defined, chain)
    # Two infinite risks agree.
    apart = ~absent & (true != seen)
    deviation = jnp.abs(jnp.where(apart, seen, 0) - jnp.where(apart, true, 0)).max()
    deviation = jnp.where(absent.all(), jnp.nan, deviation)
    return Decomposition(finite[0] - finite[3], finite[:3] - finite[1:], deviation, index, best), chain


@on_any_mesh
def decompose_excess_risk(
    ensemble: Any, loss: Any, law: Any, x: Any, y: Any, *, key: Any = None, draws: Any = None
) -> Decomposition:
    """Split the excess risk of the member that `select` takes on the sample `x`, `y` into three terms.

    >>> from jaxrisk import laws, losses
    >>> law = laws.Finite([0, 0], [0, 1], [0.25, 0.75])
    >>> parts = decompose_excess_risk([lambda x: 0, lambda x: 1], losses.ZeroOne(), law, [0], [0])
    >>> float(parts.excess), parts.terms.tolist()
    (0.5, [0.75, -1.0, 0.75])
    """

    def task(ensemble: Any, loss: Any, how: Integration) -> Decomposition:
        seen, true = empirical_risks(ensemble, loss, x, y), member_risks(ensemble, loss, how)
        parts, chain = _decomposed(true, seen)
        if is_bare():
            if (infinite := np.isinf(np.asarray(chain))).any():
                kind = "population" if infinite.argmax() in (0, 3) else "empirical"
                raise_infinite(
                    f"the {kind} risk of member {parts.index if infinite.argmax() < 2 else parts.best_index}"
                )
            # For its warning about members whose risk is NaN.
            select_index(np.where(np.isnan(true), np.nan, seen))
        return parts

    return enter(task, ensemble, loss, law, key, draws)
