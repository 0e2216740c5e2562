"""Every exported loss of a real action that has no case in `loss_cases`, against its own `value`.

So a new loss is tested as soon as it is exported. Each of its settings is taken to be 0.5.
"""

import functools
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxrisk as jxr
from jaxrisk import losses
from tests.loss_cases import CASES
from tests.own_losses import PseudoHuber

EXPORTED = {getattr(losses, name) for name in losses.__all__} - {type(case.loss) for case in CASES}
NEW = sorted(EXPORTED - {losses.Loss, losses.ConvexLoss, losses.PiecewiseLoss} | {PseudoHuber}, key=str)
CONVEX = [kind for kind in NEW if issubclass(kind, losses.ConvexLoss)]
# No action is at a label, or at a margin of 1. All are exact in float32.
ACTIONS, LABELS = np.array([-6.5, -2.25, -0.125, 0.375, 0.625, 3.5, 8.5]), np.array([-3, 0, 0.25, 1, 2, 7])
STEP = 2.0**-17

pytestmark = pytest.mark.usefixtures("float64")


class Table(NamedTuple):
    """Arrays with a row for each accepted label, and a column for each action."""

    loss: losses.Loss
    labels: np.ndarray
    values: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray


def on_grid(function, actions, labels):
    found = jax.jit(jax.vmap(jax.vmap(function, (0, None)), (None, 0)))(actions, labels)
    return jax.tree.map(np.asarray, found)


@functools.cache
def table(kind):
    needed = [p for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    loss = kind(*[0.5] * len(needed))
    labels = LABELS[~np.isnan(on_grid(loss, np.array([0.375]), LABELS)[:, 0])]
    assert labels.size, "No label of the grid is accepted. Give this loss a case in tests/loss_cases.py."
    orders = on_grid(lambda a, y: (*jax.value_and_grad(loss)(a, y), jax.hessian(loss)(a, y)), ACTIONS, labels)
    return Table(loss, labels, *orders)


@pytest.mark.parametrize("kind", NEW)
def test_values_keep_their_range_their_digits_and_their_slopes(kind):
    loss, labels, values, slopes, _ = table(kind)
    finite = np.isfinite(values)
    assert (np.isnan(values) | (loss.range[0] <= values) & (values <= loss.range[1])).all() and finite.any()
    assert not loss.indicator or np.isin(values, [0, 1]).all()
    narrow = on_grid(loss, np.float32([*ACTIONS, np.nan]), np.float32([*labels, np.nan]))
    assert narrow.dtype == np.float32 and np.isnan(narrow[-1]).all() and np.isnan(narrow[:, -1]).all()
    np.testing.assert_allclose(narrow[:-1, :-1], values, rtol=1e-5)
    below, above = np.split(on_grid(loss, np.r_[ACTIONS - STEP, ACTIONS + STEP], labels), 2, axis=1)
    np.testing.assert_allclose(slopes[finite], (above[finite] - below[finite]) / (2 * STEP), 1e-6, 1e-8)


@pytest.mark.parametrize("kind", CONVEX)
def test_conjugate_slopes_and_curvature_are_as_declared(kind):
    loss, labels, values, slopes, curvatures = table(kind)

    def declared(action, label):
        action, label = loss.read(action, label)
        ends = [jnp.asarray(end, float) for end in loss.slopes(label, action)]
        return loss.conjugate(jax.grad(loss.value)(action, label), label), *ends

    conjugates, lower, upper = on_grid(declared, ACTIONS, labels)
    # At its own derivative a convex function meets the Fenchel–Young inequality.
    np.testing.assert_allclose(conjugates, slopes * ACTIONS - values, rtol=1e-8, atol=1e-8)
    assert ((lower <= slopes) & (slopes <= upper)).all() and (np.diff(slopes) >= 0).all()
    assert (curvatures >= 0).all() and (loss.curvature is None or (curvatures <= loss.curvature).all())


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONVEX)
def test_a_fit_has_a_true_gap(kind):
    loss, labels, *_ = table(kind)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 1)), rng.choice(labels, 60)
    risk = jax.jit(lambda p: jax.vmap(loss)(p[0] * x[:, 0] + p[1], y).mean())
    best = optimize.minimize(risk, [0.1, 0.1], method="Nelder-Mead", tol=1e-12).fun
    for options in ({"tol": 0.0, "max_steps": 1}, {}):
        fit = jxr.fit_linear(loss, x, y, **options)
        assert risk(np.r_[fit.predictor.coef, fit.predictor.intercept]) - best <= fit.gap
    assert fit.status == jxr.Status.OK and fit.gap < 1e-8
