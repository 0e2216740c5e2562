"""The losses in `loss_cases` against their textbook formulas in 100 digits."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy.optimize import minimize

from jaxrisk import losses
from tests.loss_cases import CASES, INF, NAN, name_of

CONVEX = [case for case in CASES if isinstance(case.loss, losses.ConvexLoss)]
every_loss = pytest.mark.parametrize("case", CASES, ids=name_of)
every_convex_loss = pytest.mark.parametrize("case", CONVEX, ids=name_of)


def columns(pairs, dtype):
    actions, labels = zip(*pairs, strict=True)
    return np.array(actions, dtype), None if labels[0] is None else np.array(labels, dtype)


def grid(case):
    return list(itertools.product(case.actions, case.labels))


def exact(case, action, label):
    """The value, gradient and Hessian."""
    point = np.ravel(action).tolist()
    units = np.eye(len(point), dtype=int)

    def derivative(orders):
        if any(orders) and isinstance(case.loss, losses.ZeroOne | losses.Cost):
            return 0.0
        value = mp.diff(
            lambda *a: case.formula(a if np.ndim(action) else a[0], label), point, orders.tolist()
        )
        return float(mp.chop(value, 1e-60))

    with mp.workdps(100):
        hessian = [[derivative(u + v) for u in units] for v in units]
        return derivative(0 * units[0]), [derivative(u) for u in units], hessian


@functools.cache
def computed(name, dtype):
    """Values, gradients and Hessians for the grid, the limits, the bad labels and a NaN action."""
    (case,) = (case for case in CASES if case.name == name)
    groups = {
        "grid": grid(case),
        "limits": [limit[:2] for limit in case.limits],
        "bad": [(case.actions[0], label) for label in case.bad_labels],
    }
    groups["bad"].append((np.multiply(case.actions[0], NAN), case.labels[0]))

    def orders(action, label):
        return *jax.value_and_grad(case.loss)(action, label), jax.hessian(case.loss)(action, label)

    results = jax.jit(jax.vmap(orders))(*columns(itertools.chain(*groups.values()), dtype))
    ends = np.cumsum([len(group) for group in groups.values()])[:-1]
    return dict(zip(groups, zip(*(np.split(np.asarray(r), ends) for r in results), strict=True), strict=True))


@every_loss
def test_values_and_two_derivatives_keep_their_digits(case, dtype):
    found = computed(case.name, dtype)["grid"]
    wanted = zip(*(exact(case, *pair) for pair in grid(case)), strict=True)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype == dtype
        # exp(60) carries the rounding of its argument, 60 times over.
        np.testing.assert_allclose(
            ours, np.reshape(theirs, ours.shape), rtol=64 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny
        )
    low, high = case.loss.range
    assert ((low <= found[0]) & (found[0] <= high)).all()


@every_loss
def test_limits_are_values_and_finite_ones_have_derivatives(case, dtype):
    values, gradients, hessians = computed(case.name, dtype)["limits"]
    np.testing.assert_allclose(values, [limit[2] for limit in case.limits], rtol=4 * np.finfo(dtype).eps)
    assert np.isfinite(gradients[values < INF]).all()
    assert np.isfinite(hessians[values < INF]).all()


@every_loss
def test_bad_labels_and_nan_actions_give_nan(case, dtype):
    assert np.isnan(computed(case.name, dtype)["bad"][0]).all()


@every_convex_loss
@pytest.mark.slow
def test_conjugate_slopes_and_curvature_are_as_declared(case):
    loss, pairs = case.loss, [(a, y) for a, y in grid(case) if np.abs(a).max() <= 30]
    values, gradients, hessians = map(np.array, zip(*(exact(case, *pair) for pair in pairs), strict=True))
    actions, labels = columns(pairs, np.float64)
    slopes = gradients.reshape(actions.shape)

    def declared(action, label, slope):
        action, label = loss.read(action, label)
        gaps = jax.vmap(lambda other: loss.fenchel_gap(other, label, slope))(jnp.asarray(actions))
        bounds = [jnp.broadcast_to(bound, action.shape) for bound in loss.slopes(label, action)]
        others = jax.vmap(lambda other: loss.value(other, label))(jnp.asarray(actions))
        return loss.conjugate(slope, label), gaps, others, *bounds, loss.curvatures(action, label)

    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(declared))(actions, labels, slopes)
    conjugates, gaps, others, lower, upper, curvatures = map(np.asarray, found)
    products = gradients @ actions.reshape(gradients.shape).T
    # At its own derivative a convex function meets the Fenchel–Young inequality.
    np.testing.assert_allclose(conjugates, np.diag(products) - values, rtol=1e-11, atol=1e-12)
    rounding = 1e-14 * (1 + others + np.abs(conjugates[:, None]) + np.abs(products))
    assert (np.abs(gaps - (others + conjugates[:, None] - products)) <= rounding).all()
    assert (gaps >= -rounding).all()
    assert ((lower <= slopes) & (slopes <= upper)).all()
    np.testing.assert_allclose(
        curvatures.reshape(gradients.shape), np.einsum("ijj->ij", hessians), rtol=1e-12
    )
    if loss.curvature is not None:
        assert np.linalg.eigvalsh(hessians).max() <= loss.curvature
    if loss.shift_invariant:
        np.testing.assert_allclose(gradients.sum(axis=1), 0, atol=1e-15)
    if loss.quadratic:
        np.testing.assert_allclose(hessians, [loss.curvature * np.eye(gradients.shape[1])] * len(pairs))


@pytest.mark.parametrize("case", [case for case in CONVEX if not np.ndim(case.actions[0])], ids=name_of)
def test_slopes_are_the_limits_of_the_derivative(case):
    for label in case.labels:
        ends = [exact(case, action, label)[1][0] for action in (-1e7, 1e7)]
        wanted = [end if abs(end) < 1e6 else np.sign(end) * INF for end in ends]
        np.testing.assert_allclose(case.loss.slopes(jnp.float32(label), jnp.float32(0)), wanted)


@every_convex_loss
def test_no_constant_beats_the_bayes_action(case):
    weights = {2: [0.375, 0.625], 3: [0.125, 0.25, 0.625]}[len(case.labels)]
    action = eqx.filter_jit(case.loss.bayes_action)(np.float32(case.labels), np.float32(weights))
    if action is None:
        assert isinstance(case.loss, losses.Huber)
        return

    def risk(point):
        point = np.reshape(np.maximum(point, -50), action.shape).tolist()
        return float(sum(w * case.formula(point, y) for w, y in zip(weights, case.labels, strict=True)))

    best = minimize(risk, np.full(action.size, 0.3), method="Powell")
    assert risk(np.float64(action)) <= best.fun + 1e-9


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.loss.binary and not np.ndim(c.actions[0])], ids=name_of
)
def test_binary_codings_agree(case):
    def codings(action):
        return [[case.loss(action, y) for y in ys] for ys in ([0, 1], [-1, 1], [False, True], [-1.0, 1.0])]

    wanted = [float(case.formula(0.25, y)) for y in (0, 1)]
    np.testing.assert_allclose(jax.jit(codings)(0.25), [wanted] * 4, rtol=1e-6)


@every_loss
def test_shapes_never_broadcast(case):
    action, label = np.float32(case.actions[0]), case.labels[0]
    wrong = [(np.zeros((2, 2)), label), (action, np.zeros(2)), (action, 1.0 if label is None else None)]
    for arguments in wrong:
        with pytest.raises(ValueError, match=type(case.loss).__name__):
            jax.eval_shape(case.loss, *arguments)
    column = label if label is None or np.ndim(label) else np.float32([label])
    assert jax.eval_shape(case.loss, np.atleast_1d(action), column).shape == ()


def test_an_integer_action_is_the_class():
    actions, labels = np.array([0, 2, 2, 1]), np.array([0, 2, 1, 2])
    assert jax.jit(jax.vmap(losses.ZeroOne()))(actions, labels).tolist() == [0, 0, 1, 1]
    cost = losses.Cost(np.arange(9).reshape(3, 3))
    assert jax.jit(jax.vmap(cost))(actions, labels).tolist() == [0, 8, 7, 5]
    assert np.isnan(eqx.filter_jit(cost)(3, 0))


def test_small_integers_do_not_wrap():
    assert jax.jit(losses.Squared())(np.uint8(200), np.uint8(0)) == 40_000
    assert np.isnan(jax.jit(losses.Logistic())(0.0, np.uint8(255)))


@pytest.mark.parametrize(
    ("make", "good", "slope", "bad"),
    [(losses.Pinball, 0.25, 3.0, [0.0, 1.0, NAN]), (losses.Huber, 1.0, 2.0, [0.0, INF, NAN])],
)
def test_settings_are_checked_traced_and_differentiated(make, good, slope, bad):
    for value in [*bad, [good, good]]:
        with pytest.raises(ValueError, match="must be"):
            make(value)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda s: make(s)(0.0, 3.0))))(
        np.array([good, *bad])
    )
    assert slopes[0] == slope
    assert np.isnan(values[1:]).all()


@pytest.mark.parametrize(
    "make", [lambda: losses.Cost([[0, -1], [1, 0]]), lambda: losses.Cost([1, 2]), lambda: losses.Softmax(2.5)]
)
def test_bad_settings_raise(make):
    with pytest.raises(ValueError, match="must be"):
        make()
