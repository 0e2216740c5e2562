"""The empirical risks of an ensemble's members, which are scored together where they are alike."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.parts.ensembles import architecture, is_listed, member_count, stack
from jaxrisk.parts.meshes import on_any_mesh, on_host
from jaxrisk.parts.precision import has_float64, is_bare
from jaxrisk.parts.predictors import Linear
from jaxrisk.passes.tiles import even_size
from jaxrisk.tasks.boundary.padding import padded
from jaxrisk.tasks.boundary.sample import Sample, read_sample
from jaxrisk.tasks.risk import check_predictor, scored_risk

# Members of a list are stacked, to be scored together, in groups of at most this many bytes.
_STACK_BYTES = 32 << 20


def member_groups(members: Any) -> Iterator[list[int]]:
    """Indices of members to score together. Only a list or tuple is known to hold all its members."""
    if not isinstance(members, list | tuple):
        yield from ([index] for index in range(len(members)))
        return
    alike: dict = {}
    for index, predictor in enumerate(members):
        alike.setdefault(architecture(predictor), []).append(index)
    for indices in alike.values():
        size = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(members[indices[0]]) if eqx.is_array(a))
        group = even_size(len(indices), _STACK_BYTES // size if size else 1)
        # The last group overlaps, so that one program scores all, and identical members tie exactly.
        yield from (
            indices[min(start, len(indices) - group) :][:group] for start in range(0, len(indices), group)
        )


def _ensemble_sample(loss: Any, x: Any, y: Any, weights: Any, linear: bool, summary: tuple | None) -> Sample:
    sample = read_sample(loss, x, y, weights, matrix=linear)
    return padded("risks", sample)[0] if summary is None else sample


def _listed_risks(members: Any, loss: Any, x: Any, y: Any, weights: Any, summary: tuple | None) -> Any:
    samples: dict[bool, Sample] = {}
    order, parts = [], []
    for indices in member_groups(members):
        predictors = [members[index] for index in indices]
        check_predictor(predictors[0])
        linear, stacked = isinstance(predictors[0], Linear), len(indices) > 1
        if linear not in samples:
            samples[linear] = _ensemble_sample(loss, x, y, weights, linear, summary)
        scored = stack(predictors) if stacked else predictors[0]
        part = scored_risk(scored, loss, samples[linear], stacked=stacked, in_ensemble=True, summary=summary)
        part = on_host(part) if is_bare() and isinstance(part, jax.Array) else part
        parts.append(part if stacked else part[None])
        order += indices
        del predictors, scored
    places = np.unique(order, return_index=True)[1]
    return (np if is_bare() else jnp).concatenate(parts)[places]


def _ensemble_risks(ensemble: Any, loss: Any, x: Any, y: Any, weights: Any, summary: tuple | None) -> Any:
    member_count(ensemble)
    if is_listed(ensemble):
        return _listed_risks(ensemble, loss, x, y, weights, summary)
    sample = _ensemble_sample(loss, x, y, weights, isinstance(ensemble, Linear), summary)
    return scored_risk(ensemble, loss, sample, stacked=True, in_ensemble=True, summary=summary)


def as_result(values: np.ndarray) -> Any:
    """Host `values` as a JAX array, unless JAX's mode would narrow them."""
    return values if has_float64(values) and not jax.enable_x64.value else jnp.asarray(values)


def term_means(
    ensemble: Any, loss: Any, x: Any, y: Any, weights: Any, terms: Any, baseline: Any = None
) -> Any:
    """Each member's weighted means of `terms(losses − baseline, 1)`, shape (K, terms), from one pass.

    Without `terms`, the loss is the one term. A mean of −∞ is left for the caller to explain. A bare call
    gives NumPy arrays, which are far cheaper to index.
    """
    means = _ensemble_risks(ensemble, loss, x, y, weights, None if terms is None else (terms, baseline))
    means = on_host(means) if is_bare() else means
    return means[:, None] if terms is None else means


@on_any_mesh
def empirical_risks(ensemble: Any, loss: Callable, x: Any, y: Any, *, weights: Any = None) -> Any:
    """Each member's empirical risk, shape (K,), in memory that does not grow as rows × members.

    `ensemble` is a stacked predictor, or a sequence that may mix architectures or load members lazily.

    >>> from jaxrisk.losses import Absolute
    >>> empirical_risks([Linear([1.0]), lambda row: 0.0], Absolute(), [[1], [3]], [1, 3]).tolist()
    [0.0, 2.0]
    """
    risks = _ensemble_risks(ensemble, loss, x, y, weights, None)
    return as_result(risks) if isinstance(risks, np.ndarray) else risks
