"""`fit_model`, against NIST's certified values, NumPy and SciPy."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.tree_util import Partial
from scipy.special import expit

import jaxrisk as jxr
from jaxrisk.losses import Logistic, Squared
from jaxrisk.passes import shuffle
from jaxrisk.penalties import L1, L2, Box
from jaxrisk.solvers import Optax
from tests import nist_models

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 3))
Y = X @ [1.0, -2.0, 0.0] + 1 + RNG.normal(size=50)
ZERO = np.zeros(3, np.float32)


@pytest.mark.parametrize("name", ["MGH10", "MGH17"])
def test_nists_hardest_problems_from_both_starts(name, data_dir):
    x, y, starts, certified = nist_models.read(data_dir, name)
    curve = functools.partial(nist_models.MODELS[name], jnp)
    for start in starts:
        fit = jxr.fit_model(Partial(curve, start), Squared(), x, y)
        assert nist_models.digits(fit.predictor.args[0], certified) > 4


@pytest.mark.slow
def test_weights_remove_rows_and_have_derivatives_at_zero(float64):
    weights, x, strength = np.arange(50.0) % 3, X.copy(), 0.1
    x[0] = np.nan

    def coef(weights):
        fit = jxr.fit_model(jxr.Linear(jnp.zeros(3)), Squared(), x, Y, weights=weights, penalty=L2(strength))
        return fit.predictor.coef[0]

    def expected(weights):
        design, shares = np.c_[X, np.ones(50)], weights / weights.sum()
        gram = design.T * shares @ design + strength * np.diag([1, 1, 1, 0])
        return np.linalg.solve(gram, design.T * shares @ Y)[0]

    value, slopes = jax.jit(jax.value_and_grad(coef))(weights)
    differences = [expected(weights + 1e-20j * row).imag * 1e20 for row in np.eye(50)]
    np.testing.assert_allclose(value, expected(weights), rtol=1e-12)
    np.testing.assert_allclose(slopes, [0, *differences[1:]], atol=1e-12)


@pytest.mark.slow
def test_kinked_penalties_on_enough_rows_to_rehearse():
    x = np.random.default_rng(1).normal(size=(4000, 3))
    margins = x @ [1.0, -2.0, 0.0] + np.random.default_rng(2).logistic(size=4000)
    x, y = x[np.argsort(margins)], np.sort(margins) > 0
    fit = jxr.fit_model(jxr.Linear(ZERO), Logistic(), x, y, penalty=L1(0.02) + Box(-1.0, 2.0), history=True)
    coef, residuals = fit.predictor.coef, expit(x @ fit.predictor.coef + fit.predictor.intercept) - y
    slopes = residuals @ x / len(x)
    assert coef[1:].tolist() == [-1, 0] and slopes[1] > 0.02 > abs(slopes[2])
    np.testing.assert_allclose([slopes[0], residuals.mean()], [-0.02, 0], atol=3e-4)
    assert fit.gap == np.inf and np.diff(fit.history).max() < 1e-6


@pytest.mark.parametrize(
    ("loss", "columns"), [(Squared(), 3), pytest.param(Logistic(), 40, marks=pytest.mark.slow)], ids=str
)
def test_a_column_far_from_zero_is_solved_or_not_called_ok(loss, columns):
    x = np.c_[X, np.tile(X[:, 2:], columns - 3)].astype(np.float32)
    y = Y if isinstance(loss, Squared) else (Y > 0) ^ (np.arange(50) % 5 == 0)

    def fit(shift, start):
        line = jxr.Linear(np.full(columns, start, np.float32))
        return jxr.fit_model(line, loss, x + np.float32(shift * np.eye(columns)[1]), y)

    least = float(fit(0, 0).objective)
    for start in (0, 1):
        assert fit(1e3, start).objective == pytest.approx(least, rel=1e-3)
        for shift in (1e5, 1e6):
            with pytest.warns(jxr.RiskWarning, match="Subtract its mean.*STALLED"):
                fit(shift, start)


def test_frozen_leaves_and_bad_values():
    start = jxr.Linear(ZERO, 5.0)
    options = {"trainable": eqx.tree_at(lambda p: (p.coef, p.intercept), start, (True, False))}
    fit = jxr.fit_model(start, Squared(), X, Y, **options)
    assert fit.predictor.intercept == 5
    np.testing.assert_allclose(fit.predictor.coef, np.linalg.lstsq(X, Y - 5)[0], atol=1e-4)
    with pytest.raises(ValueError, match="y holds NaN in row 7"):
        jxr.fit_model(start, Squared(), X, np.where(np.arange(50) == 7, np.nan, Y), **options)
    with pytest.raises(ValueError, match="covers nothing"):
        jxr.fit_model(Partial(jnp.dot, ZERO), Squared(), X, Y, penalty=L2(1.0))
    with pytest.raises(ValueError, match="closure hides"):
        jxr.fit_model(lambda row: row @ ZERO, Squared(), X, Y)
    with pytest.raises(ValueError, match="needs a key"):
        jxr.fit_model(start, Squared(), X, Y, batch_size=8)


@pytest.mark.slow
def test_a_flax_models_statistics_are_not_trained():
    # NNX reads JAX's private names, so it may not import under the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Normalized(nnx.Module):
        def __init__(self):
            self.mean, self.coef = nnx.BatchStat(jnp.ones(3)), nnx.Param(jnp.zeros(3))

        def __call__(self, row):
            return (row - self.mean[...]) @ self.coef[...]

    start = Normalized()
    fitted = jxr.fit_model(start, Squared(), X, Y).predictor
    assert fitted.mean[...].tolist() == [1, 1, 1] and not start.coef[...].any()
    np.testing.assert_allclose(fitted.coef[...], np.linalg.lstsq(X - 1, Y)[0], atol=1e-4)


def test_every_epoch_holds_every_row_once():
    draw = jax.jit(lambda key: shuffle.shuffled(shuffle.seeds(key), jnp.int32(3), jnp.int32(0), 7000, 7))
    epochs = np.reshape(draw(jax.random.key(0)), (1000, 7))
    assert (np.sort(epochs) == np.arange(7)).all()
    # Chance alone gives about 907 distinct orders, and each first row 143 ± 11 times.
    assert len(np.unique(epochs, axis=0)) > 850 and np.abs(np.bincount(epochs[:, 0]) - 143).max() < 45


def test_minibatches_weigh_rows_alike_back_out_and_diverge_safely():
    solver = Optax(optax.sgd(lambda step: 1 / (step + 2)))

    def walled(action, label):
        return jnp.where(action > label[1], label[2] * (action - label[0]) ** 2, jnp.inf)

    def fit(start, wall, steepness, **options):
        labels = np.c_[np.where(weights > 0, Y, np.nan), np.full((50, 2), [wall, steepness])]
        options |= {"weights": weights, "batch_size": 16, "key": jax.random.key(0), "max_steps": 2000}
        return jxr.fit_model(Partial(constant, start), walled, X, labels, solver=solver, **options)

    def constant(level, row):
        return level

    weights = np.arange(50) % 3
    mean = np.average(Y, weights=weights)
    for start, wall, steepness in ((0.0, -np.inf, 1.0), (20.0, mean - 3, 2.0)):
        with pytest.warns(jxr.RiskWarning, match="MAX_STEPS"):
            found = fit(start, wall, steepness, tol=1e-12)
        assert abs(found.predictor.args[0] - mean) < 0.02 and found.steps == 2000
    with pytest.warns(jxr.RiskWarning, match="STALLED"):
        assert fit(20.0, -np.inf, 1e4).predictor.args[0] == 20
    with pytest.warns(jxr.RiskWarning, match="INFINITE"):
        assert fit(0.0, 1.0, 1.0).steps == 0


@pytest.mark.slow
def test_optax_in_a_linear_fit_has_a_gap():
    def objective(params):
        actions = X @ params[:3] + params[3]
        return np.mean(np.logaddexp(0, actions) - (Y > 0) * actions)

    fit = jxr.fit_linear(Logistic(), X, Y > 0, solver=Optax(optax.adam(0.1)), tol=1e-6)
    assert (
        0 <= fit.objective - scipy.optimize.minimize(objective, np.zeros(4), tol=1e-9).fun <= fit.gap < 1e-6
    )


@pytest.mark.slow
def test_optax_in_a_linear_fit_backs_out_of_a_wall_and_keeps_its_best():
    def walled(action, label):
        return jnp.where(jnp.abs(action) < 30, (action - label) ** 2, jnp.inf)

    def fit(*rates, **options):
        solver = Optax(optax.sgd(lambda step: jnp.array(rates)[jnp.minimum(step, len(rates) - 1)]))
        return jxr.fit_linear(walled, X, Y, solver=solver, **options)

    least = np.linalg.lstsq(np.c_[X, np.ones(50)], Y)[1][0] / 50
    with pytest.warns(jxr.RiskWarning, match="STALLED"):
        found = fit(0.2, 0.2, 0.2, 5.0, history=True)
    assert found.steps == 3 and (np.diff(found.history) < 0).all()
    np.testing.assert_allclose(np.mean((found.predictor(X) - Y) ** 2), found.objective, rtol=1e-9)
    np.testing.assert_allclose(fit(50.0, 0.1).objective, least, rtol=1e-6)


def test_bfloat16_parameters_end_at_their_own_rounding():
    x, line = jnp.asarray(X + 1, jnp.bfloat16), Partial(jnp.dot, jnp.zeros(3, jnp.bfloat16))
    fit = jxr.fit_model(line, Logistic(), x, Y > 0)
    margins = np.asarray(x, float) * np.where(Y > 0, 1, -1)[:, None]

    def risk(coef):
        return np.logaddexp(0, -margins @ np.asarray(coef, float)).mean()

    assert fit.status == jxr.Status.OK and fit.predictor.args[0].dtype == jnp.bfloat16
    assert risk(fit.predictor.args[0]) < 1.002 * scipy.optimize.minimize(risk, np.zeros(3)).fun


@pytest.mark.slow
def test_memory_grows_by_a_few_numbers_a_row():
    network = eqx.nn.MLP(16, "scalar", 32, 1, key=jax.random.key(0))
    fit = jax.jit(lambda x, y: jxr.fit_model(network, Squared(), x, y).objective)

    def memory(rows):
        x, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, 16), (rows,)))
        return fit.lower(x, y).compile().memory_analysis().temp_size_in_bytes

    assert memory(4_000_000) - memory(2_000_000) < 16 * 2_000_000
