"""Values and derivatives of risks, on whole samples and in tiles."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import expit

import jaxrisk as jxr
from jaxrisk import losses
from jaxrisk.passes import tiles
from tests.loss_cases import CASES, INF, NAN, name_of

SQUARED, LOGISTIC = losses.Squared(), losses.Logistic()


def itself(action, label):
    return action


def first(row):
    return row[0]


def dot(coef, row):
    return coef @ row


def opaque(coef):
    """A linear predictor that the library cannot tell from a network."""
    return Partial(dot, coef)


def close(found, wanted, dtype=np.float32):
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance / 10)


@pytest.fixture(params=[9, 211], ids=["whole", "tiled"])
def sample(request, monkeypatch):
    """x, y and weights. The larger is cut into tiles that overlap; no other test compiles its shape."""
    if request.param > 9:
        monkeypatch.setattr(tiles, "_CPU_TILE_BYTES", 192)
    random = np.random.default_rng(0)
    count = request.param
    return random.normal(size=(count, 3)), 1.0 * (random.random(count) < 0.5), random.random(count) + 0.5


COEF = np.array([0.5, -1.0, 0.25])


def with_removed_rows(x, y, weights):
    """Rows 0, 2 and the last hold junk; row 3 is sound. All four have weight 0."""
    x, y, weights = x.copy(), y.copy(), weights.copy()
    x[0, 1], x[2], y[-1], weights[[0, 2, 3, -1]] = NAN, INF, -100, 0
    return x, y, weights


@pytest.mark.parametrize("make", [jxr.Linear, opaque])
def test_every_entry_point_agrees_with_numpy(make, sample):
    x, y, weights = sample
    coefs = np.float32([COEF, -COEF, 2 * COEF])
    table = np.logaddexp(0, coefs @ x.T) - y * (coefs @ x.T)
    members, dirty = [make(coef) for coef in coefs], with_removed_rows(*sample)
    close(jxr.predict(members[0], x), x @ COEF)
    close(jxr.empirical_risk(members[0], LOGISTIC, x, y), table[0].mean())
    data, weights = (LOGISTIC, *dirty[:2]), dirty[2]
    close(jxr.row_losses(members[0], *data, weights=weights), table[0] * (weights > 0))
    close(jxr.empirical_risk(members[0], *data, weights=weights), table[0] @ weights / weights.sum())
    close(jxr.empirical_risks(members, *data, weights=weights), table @ weights / weights.sum())


@pytest.mark.parametrize("make", [jxr.Linear, opaque])
@pytest.mark.slow
def test_removed_rows_reach_no_derivative_but_their_own_weights(make, sample, dtype):
    x, y, _ = sample
    arguments = [a.astype(dtype) for a in (COEF, *with_removed_rows(*sample))]

    def risk(coef, x, y, weights):
        return jxr.empirical_risk(make(coef), LOGISTIC, x, y, weights=weights)

    def derivatives(*arguments):
        forward = jax.jacfwd(risk)(*arguments)
        return jax.value_and_grad(risk, (0, 1, 2, 3))(*arguments), forward, jax.hessian(risk)(*arguments)

    (value, (by_coef, by_x, by_y, by_weight)), forward, hessian = jax.jit(derivatives)(*arguments)
    weights, margins = np.float64(arguments[3]), x @ COEF
    shares, values, p = weights / weights.sum(), np.logaddexp(0, margins) - y * margins, expit(margins)
    close(value, shares @ values, dtype)
    close([by_coef, forward], [(shares * (p - y)) @ x] * 2, dtype)
    close(by_x, np.outer(shares * (p - y), COEF), dtype)
    close(by_y, -shares * margins, dtype)
    close(hessian, (x.T * shares * p * (1 - p)) @ x, dtype)
    wanted = (values - shares @ values) / weights.sum()
    wanted[[0, 2, -1]] = 0
    close(by_weight, wanted, dtype)


@pytest.mark.parametrize("weighted", [False, True])
def test_infinite_rows_add_nothing_to_derivatives_of_a_users_loss(weighted, sample):
    x, y, weights = sample
    weights, y = weights if weighted else np.ones(len(x)), y + 1
    y[[1, -1]] = 0

    def risk(coef, scale, weights):
        def loss(action, label):
            return (scale * action) ** 2 / label

        return jxr.empirical_risk(jxr.Linear(coef), loss, x, y, weights=weights if weighted else None)

    def derivatives(*arguments):
        return jax.value_and_grad(risk, (0, 1, 2))(*arguments), jax.jacfwd(risk, 1)(*arguments)

    (value, (by_coef, by_scale, by_weight)), forward = jax.jit(derivatives)(COEF, 2.0, weights)
    finite, margins = y > 0, x @ COEF
    inverse = np.divide(1, y, where=finite, out=np.zeros_like(y))
    shares, values = weights / weights.sum(), 4 * margins**2 * inverse
    assert value == INF
    close(by_coef, (shares * 8 * margins * inverse) @ x)
    close([by_scale, forward], [shares @ values] * 2)
    if weighted:
        close(by_weight, finite * (values - weights @ values / (weights @ finite)) / weights.sum())


def test_labels_are_checked_across_tiles_and_blocks(sample):
    x, y = sample[0], np.ones(len(sample[0]))
    y[0], y[-1] = -1, 0

    def risk(x, y):
        return jxr.empirical_risk(jxr.Linear(COEF), LOGISTIC, x, y)

    assert np.isnan(jax.jit(risk)(x, y))
    with pytest.raises(ValueError, match=f"-1 in row 0 and 0.0 in row {len(y) - 1}"):
        risk(x, y)


def test_an_ensembles_derivatives_are_its_members(sample):
    x, y, weights = with_removed_rows(*sample)
    coefs, kept = np.array([COEF, -COEF, 2 * COEF]), weights > 0

    def total(coefs):
        return jxr.empirical_risks(jax.vmap(jxr.Linear)(coefs), LOGISTIC, x, y, weights=weights).sum()

    wanted = ((expit(coefs @ x[kept].T) - y[kept]) * weights[kept]) @ x[kept] / weights.sum()
    close(jax.jit(jax.grad(total))(coefs), wanted)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_every_loss_handles_removed_infinite_and_invalid_rows(case):
    action, label = np.float32(case.actions[1]), case.labels[-1]
    sound, finite = (action, label), float(case.formula(action.tolist(), label))
    infinite = [limit[:2] for limit in case.limits if limit[2] == INF]
    invalid = [(action * NAN, label), *((action, bad) for bad in case.bad_labels)]
    odd = [sound, *infinite, *invalid]
    lanes = [(row, weight) for weight in (0, 1) for row in odd]
    x = np.float32([[action, row[0]] for row, _ in lanes])
    y = None if label is None else np.float32([[label, row[1]] for row, _ in lanes])

    def risk(shift, x, y, weights):
        return jxr.empirical_risk(Partial(jnp.add, shift), case.loss, x, y, weights=weights)

    score = jax.jit(jax.vmap(jax.value_and_grad(risk), (None, 0, 0, 0)))
    values, slopes = map(np.asarray, score(0 * action, x, y, np.float32([[1, w] for _, w in lanes])))
    same = len(odd) + 1
    close(values, [finite] * same + [INF] * len(infinite) + [NAN] * len(invalid))
    assert np.isfinite(slopes[0]).all()
    close(slopes, [slopes[0]] * same + [slopes[0] / 2] * len(infinite) + [slopes[0] * NAN] * len(invalid))


def test_a_removed_row_is_replaced_where_the_predictor_has_a_derivative():
    def risk(scale):
        x, weights = jnp.array([[0.0], [4.0], [-1.0]]), jnp.array([0, 1, 0])
        return jxr.empirical_risk(lambda row: jnp.sqrt(scale * row[0]), itself, x, None, weights=weights)

    assert jax.value_and_grad(risk)(1.0) == (2, 1)


def test_settings_are_differentiated_past_removed_rows():
    def risk(tau):
        return jxr.empirical_risk(first, losses.Pinball(tau), [[0], [NAN]], [3, NAN], weights=[1, 0])

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(risk)))(np.array([0.25, 2.0]))
    np.testing.assert_array_equal([values, slopes], [[0.75, NAN], [3, NAN]])


def test_second_derivatives_in_the_weights_are_right():
    values, weights = np.array([2.0, 4.0, 7.0]), np.array([1.0, 3.0, 0.0])
    hessian = jax.jit(
        jax.hessian(lambda w: jxr.empirical_risk(first, itself, values[:, None], None, weights=w))
    )
    close(hessian(weights), -np.add.outer(values - 3.5, values - 3.5) / 16)


def test_a_removed_rows_tangent_may_overflow():
    x = np.float32([[1, 2], [np.finfo(np.float32).max] * 2])

    def risk(coef):
        return jxr.empirical_risk(jxr.Linear(coef), itself, x, None, weights=np.float32([1, 0]))

    assert jax.jvp(risk, (jnp.zeros(2),), (jnp.ones(2),))[1] == 3


def test_the_gradient_is_differentiated_in_weights():
    x, weights = np.array([[1.0], [2.0], [3.0], [NAN], [6.0]]), np.array([1.0, 2.0, 1.0, 0.0, 0.0])

    def slope(weights):
        return jax.grad(lambda m: jxr.empirical_risk(m, itself, x, None, weights=weights))(jxr.Linear([1.0]))

    close(jax.jit(jax.grad(lambda w: slope(w).coef[0]))(weights), [-0.25, 0, 0.25, 0, 1])


@pytest.mark.parametrize("way", ["linear", "closure", "ensemble", "actions", "no derivative at 0"])
@pytest.mark.slow
def test_mixed_derivatives_let_a_removed_row_come_back(way, sample):
    x, y, _ = sample
    dirty, labels, weights = (np.float32(a) for a in with_removed_rows(*sample))
    if way == "no derivative at 0":
        dirty[2] = 0

    def risk(coef, weights):
        if way == "actions":
            return jxr.risk(LOGISTIC, np.float32(x) @ coef + 0 * dirty.sum(axis=1), labels, weights=weights)
        if way == "ensemble":
            return jxr.empirical_risks(
                [opaque(-coef), opaque(coef)], LOGISTIC, dirty, labels, weights=weights
            )[1]
        predictor = {
            "linear": jxr.Linear(coef),
            "closure": lambda row: coef @ row,
            "no derivative at 0": lambda row: coef @ row + 0 * jnp.sqrt((coef @ row) ** 2),
        }[way]
        return jxr.empirical_risk(predictor, LOGISTIC, dirty, labels, weights=weights)

    def mixed(*arguments):
        outer = [jacobian(jax.grad(risk, 0), 1)(*arguments).T for jacobian in (jax.jacfwd, jax.jacrev)]
        return *outer, jax.jacrev(jax.grad(risk, 1), 0)(*arguments)

    slopes = (expit(x @ COEF) - y)[:, None] * x
    wanted = (slopes - weights @ slopes / weights.sum()) / weights.sum()
    sound = ~np.isin(np.arange(len(x)), [0, 2, len(x) - 1])
    with np.errstate(all="ignore"):
        for found in jax.jit(mixed)(np.float32(COEF), weights):
            close(found[sound], wanted[sound])
            close(found[np.array([0, -1])], 0)


@pytest.mark.parametrize(
    ("weights", "wanted"), [([1, 3, 0], 3.5), ([1, 3, 1e-60], INF), ([1e300, 3e300, 1e-300], INF)]
)
def test_an_infinite_loss_counts_exactly_when_its_weight_is_positive(weights, wanted, dtype):
    x, weights = np.float32([[2], [4], [INF]]), np.float64(weights)
    assert jxr.empirical_risk(first, itself, x, None, weights=weights) == wanted
    assert jxr.empirical_risks([jxr.Linear([1.0])] * 2, itself, x, None, weights=weights)[1] == wanted


@pytest.mark.parametrize("weights", [None, [1.0, 3.0, 7.0]])
def test_finite_losses_never_overflow(weights, dtype):
    largest = np.finfo(dtype).max
    close(jxr.empirical_risk(first, itself, np.full((3, 1), largest), None, weights=weights), largest, dtype)


@pytest.mark.parametrize("weighted", [False, True])
def test_long_float32_sums_keep_their_digits(weighted):
    x = np.full((5_000_000, 1), 0.1, np.float32)
    found = jxr.empirical_risk(first, itself, x, None, weights=x[:, 0] if weighted else None)
    np.testing.assert_allclose(found, 0.1, rtol=math.log2(len(x)) * 2**-24)


def test_x_decides_the_precision():
    x, weights = np.array([[1 / 3], [1 / 7], [1 / 9]]), np.float32([0.1, 0.7, 1e-3])
    with jax.enable_x64(True):
        model = jxr.Linear(np.ones(1, np.float32))
        assert jxr.empirical_risk(model, SQUARED, np.float32(x), np.zeros(3)).dtype == np.float32
        found = jxr.empirical_risk(model, SQUARED, x, np.zeros(3, np.float32), weights=weights)
    close(found, np.average(x[:, 0] ** 2, weights=np.float64(weights)), np.float64)


def test_integer_weights_are_repetitions():
    x, y, counts = np.arange(8.0).reshape(4, 2), np.array([1, 0, 0, 1]), np.array([2, 0, 3, 1])
    model = jxr.Linear([0.5, -0.25])
    repeated = jxr.empirical_risk(model, LOGISTIC, x.repeat(counts, axis=0), y.repeat(counts))
    close(jxr.empirical_risk(model, LOGISTIC, x, y, weights=counts), repeated)


def test_a_subclass_of_linear_keeps_its_own_formula():
    class Doubled(jxr.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    assert jxr.empirical_risk(Doubled([1.0]), itself, [[1], [3]], None, weights=[1, 1]) == 4


def test_a_multiclass_linear_takes_weights_and_padding_labels():
    x, y = np.array([[1.0, 0.0], [NAN, NAN], [0.0, 2.0]]), np.array([0, -100, 2])
    coef, wanted = np.eye(3, 2), np.array([[math.e, 1, 1], [1, math.e**2, 1]])
    wanted /= wanted.sum(axis=1, keepdims=True)

    def risk(model):
        return jxr.empirical_risk(model, losses.Softmax(), x, y, weights=[1, 0, 1])

    value, slope = jax.jit(jax.value_and_grad(risk))(jxr.Linear(coef.tolist()))
    close(value, -np.log(wanted[0, 0] * wanted[1, 2]) / 2)
    close(slope.coef, (wanted - np.eye(3)[[0, 2]]).T @ x[[0, 2]] / 2)
    close(slope.intercept, (wanted - np.eye(3)[[0, 2]]).mean(axis=0))


def test_risks_run_in_a_scan_with_pytree_rows():
    x, y = {"a": np.array([1.0, 2.0]), "b": np.array([[1, 0], [0, 1]])}, {"target": np.array([0.0, 1.0])}

    def step(scale, _):
        def predictor(row):
            return {"mean": scale * row["a"] + row["b"][0]}

        return scale + 1, jxr.empirical_risk(predictor, lambda a, b: abs(a["mean"] - b["target"]), x, y)

    assert jax.lax.scan(step, 1.0, length=2)[1].tolist() == [1.5, 3]


def test_a_network_is_differentiated_like_the_plain_formula():
    network = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    x, y = np.float32([[1, 2], [NAN, 0], [-1, 3]]), np.float32([1, 0, 2])

    @eqx.filter_jit
    def both(network):
        ours = eqx.filter_grad(jxr.empirical_risk)(network, SQUARED, x, y, weights=[1, 0, 1])
        return ours, eqx.filter_grad(lambda n: ((jax.vmap(n)(x[::2])[:, 0] - y[::2]) ** 2).mean())(network)

    jax.tree.map(close, *both(network))
