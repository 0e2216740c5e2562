"""Learning curves and the examples, against theory and SciPy."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxrisk as jxr
from examples import convergence, likelihood, memorizing, three_terms
from jaxrisk import laws, losses
from jaxrisk.tasks.fitting.replicates import Terms, fit_replicates, tiled
from jaxrisk.tasks.population import rules

KEY = jax.random.key(0)
LAW = laws.Joint(laws.Discrete([[0.0], [1.0]], [0.5, 0.5]), lambda x: laws.Normal(x[0], 1.0))


@pytest.mark.parametrize("strength", [0.0, 0.05])
def test_replicate_fits_prove_their_gaps(strength, float64):
    rng, count = np.random.default_rng(0), 12
    t = rng.normal(size=(24, 70, 2))
    y = 1.0 * (rng.random((24, 70)) < 1 / (1 + np.exp(-2 * t[..., 0])))
    y[0], x = 1, t * [1, 0.1] + [0, 50]
    terms = Terms(np.tile([strength, strength, 0], (24, 1)), np.full(24, 1e-10), losses.Logistic(), True)
    fits = jax.tree.map(np.asarray, fit_replicates(terms, tiled(x, y, True, 70), count))
    assert set(fits.status) == {jxr.Status.OK, jxr.Status.NOT_ATTAINED}
    for lane, (rows, labels) in enumerate(zip(x[:, :count], y[:, :count], strict=True)):

        def objective(coef, intercept, rows=rows, labels=labels):
            # Centered, so that the reference's own rounding stays below the gap.
            margins = (2 * labels - 1) * ((rows - [0, 50]) @ coef + (intercept + 50 * coef[1]))
            return np.logaddexp(0, -margins).mean() + strength * coef @ coef

        own, least = objective(fits.predictor.coef[lane], fits.predictor.intercept[lane]), 0
        if fits.status[lane] == jxr.Status.OK:
            least = optimize.minimize(
                lambda v: objective(v[:2], v[2] - 50 * v[1]), np.zeros(3), jac="3-point", tol=1e-10
            ).fun
        else:
            moves = rows @ fits.direction.coef[lane] + fits.direction.intercept[lane]
            assert ((2 * labels - 1) * moves > 0).all()
        assert own == pytest.approx(fits.objective[lane], abs=1e-12)
        assert own - least <= fits.gap[lane] < 1e-10


def test_a_rule_sees_its_own_rows_however_it_runs():
    seen = []

    def traced(x, y):
        seen.append((x.shape, y.shape))
        mean = y.mean()
        return lambda row: mean

    def on_host(x, y):
        return jxr.Linear([0.0], float(np.mean(y)))

    def curve(rule):
        return jxr.learning_curve(rule, losses.Squared(), LAW, sizes=[3, 5], replicates=4, key=KEY)

    first = curve(traced)
    assert set(seen) == {((3, 1), (3,)), ((5, 1), (5,))}
    means = np.asarray(jax.vmap(jax.vmap(lambda predictor: predictor([0.0])))(first.predictors))
    assert len(set(means.ravel())) == 8
    np.testing.assert_allclose(first.excess, (means - 0.5) ** 2 + 0.25, atol=1e-5)
    np.testing.assert_allclose(curve(on_host).predictors.intercept, means, atol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda: curve(traced).training)(), first.training, rtol=1e-5)


def test_a_rule_that_draws_from_numpy_draws_for_each_replicate():
    rng = np.random.default_rng(0)
    for rule in (
        lambda x, y: jxr.Linear([0.0], 0 * y.mean() + rng.normal()),
        lambda x, y: jxr.Linear([0.0], (0 * y + rng.normal(size=len(y))).mean()),
        lambda x, y: jxr.Linear(rng.normal(size=1).astype(np.float32), rng.normal()),
    ):
        curve = jxr.learning_curve(rule, losses.Squared(), LAW, sizes=[3, 5], replicates=4, key=KEY)
        assert len(np.unique(curve.predictors.intercept)) == 8


LINE = laws.Joint(laws.Normal([1.0], 1.0), lambda x: laws.Normal(x[0] ** 2, 1.0))


def ridge(x, y, strength=0.0, weights=None):
    weights = np.ones(len(x)) if weights is None else weights
    z = np.c_[x, np.ones(len(x))].astype(float)
    weighted = z.T * weights / weights.sum()
    return np.linalg.solve(weighted @ z + np.diag([strength] * x.shape[1] + [0]), weighted @ y)


def fitted(x, y, strength=None, **options):
    penalty = None if strength is None else jxr.penalties.L2(strength)
    line = jxr.fit_linear(losses.Squared(), x, y, penalty=penalty, **options).predictor
    return jnp.append(line.coef, line.intercept)


def preprocessed(fit, x, y):
    return fit(x[1:] ** 2 - x.mean(), 2 * y[1:], 1 / len(x))


def weighted(fit, x, y):
    return fit(x, y, 0.1, weights=np.arange(len(x), dtype=np.float32))


def twice(fit, x, y):
    first = fit(x, y)
    return first + fit(x**2, y - first[0] * x[:, 0], 0.5)


def rescaled_at_random(fit, x, y):
    scale = np.float32(np.random.default_rng().uniform(1, 10))
    return fit(x * scale, y) * jnp.array([scale, 1])


def assigning(fit, x, y):
    x = x.copy()
    x[0] = 0
    return fit(x, y)


@pytest.mark.parametrize(
    "recipe",
    [
        preprocessed,
        *(pytest.param(r, marks=pytest.mark.slow) for r in (weighted, twice, rescaled_at_random, assigning)),
    ],
)
def test_a_rule_gets_the_answer_to_its_own_fit(recipe, monkeypatch):
    if recipe in (preprocessed, twice):
        # These must be served by the shared program.
        monkeypatch.delattr(rules, "_learn_compiled")

    def curve(fit):
        def rule(x, y):
            params = recipe(fit, x, y)
            return jxr.Linear(params[:1], params[1])

        return jxr.learning_curve(rule, losses.Squared(), LINE, sizes=[9], replicates=3, key=KEY)

    found, expected = curve(fitted), curve(ridge)
    np.testing.assert_allclose(found.predictors.coef, expected.predictors.coef, atol=1e-4)
    np.testing.assert_allclose(found.training, expected.training, rtol=1e-3)


def test_unsettled_replicates_go_through_the_usual_stages():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 20, 2)).astype(np.float32), rng.normal(size=(3, 20)).astype(np.float32)
    x[1, :12, 1], strengths = x[1, :12, 0], np.zeros((3, 3), np.float32)
    strengths[2] = np.nan
    terms = Terms(strengths, np.full(3, 1e-5, np.float32), losses.Squared(), True)
    fits = fit_replicates(terms, tiled(x, y, True, 20), 12)
    assert fits.status.tolist() == [jxr.Status.OK, jxr.Status.OK, jxr.Status.INVALID]
    assert fits.rank[:2].tolist() == [3, 2]
    for lane in range(2):
        expected = np.linalg.lstsq(np.c_[x[lane, :12], np.ones(12)], y[lane, :12])[0]
        np.testing.assert_allclose(fits.predictor.coef[lane], expected[:2], atol=1e-5)


@pytest.mark.slow
def test_a_curve_refuses_the_derivative_of_discrete_draws():
    def excess(p, mean):
        law = laws.Joint(laws.Bernoulli(p), lambda x: laws.Normal(mean, 1.0))
        curve = jxr.learning_curve(
            lambda x, y: lambda row: y.mean(), losses.Squared(), law, sizes=[2], replicates=2, key=KEY
        )
        return curve.excess.mean()

    with pytest.raises(ValueError, match="discrete draw"):
        jax.eval_shape(jax.grad(excess), 0.5, 0.0)
    jax.eval_shape(jax.grad(excess, 1), 0.5, 0.0)


def chosen(x, y):
    return jxr.select(jxr.stack([jxr.Linear([0.0]), jxr.Linear([1.0])]), losses.Squared(), x, y).predictor


@pytest.mark.parametrize(
    ("rule", "jumps"),
    [
        (lambda x, y: jxr.Linear([0.0], jnp.where(jnp.abs(y.mean()) > 1, y.mean(), 0)), True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (chosen, True),
                (lambda x, y: jxr.Linear(jnp.linalg.solve(x.T @ x, y @ x), jnp.median(y)), False),
                (lambda x, y: jxr.Linear(jnp.linalg.lstsq(x, y)[0]), False),
                (lambda x, y: jxr.fit_linear(losses.Squared(), x, y), False),
            ]
        ),
    ],
    ids=["threshold", "select", "solve", "lstsq", "fit"],
)
def test_a_curve_refuses_the_derivative_of_a_rule_that_jumps(rule, jumps):
    def excess(slope):
        law = laws.Joint(laws.Normal([0.0], 1.0), lambda x: laws.Normal(slope * x[0], 1.0))
        return jxr.learning_curve(rule, losses.Squared(), law, sizes=[4], replicates=2, key=KEY).excess.mean()

    with pytest.raises(ValueError, match="jumps") if jumps else nullcontext():
        jax.eval_shape(jax.grad(excess), 0.5)


@pytest.mark.slow
def test_sizes_keep_the_constants_of_their_own_predictors():
    def rule(x, y):
        table = np.full(2, 1 / len(x), np.float32)
        return jax.jit(lambda row: jnp.asarray(table)[row[0].astype(int)])

    curve = jxr.learning_curve(rule, losses.Squared(), LAW, sizes=[1, 2], replicates=1, key=KEY)
    np.testing.assert_allclose(curve.excess, [[0.5], [0.25]], atol=1e-5)


def test_infinite_risks_are_marked():
    law = laws.Finite([0, 0], [0, 1], [0.5, 0.5])

    def frequency(x, y):
        return jax.tree_util.Partial(lambda p, row: p, jnp.mean(y))

    with pytest.warns(jxr.RiskWarning, match="INFINITE"):
        curve = jxr.learning_curve(frequency, losses.LogLoss(), law, sizes=[2], replicates=20, key=KEY)
    certain = np.asarray(curve.training) == 0
    assert 0 < certain.sum() < 20
    np.testing.assert_array_equal(curve.status, np.where(certain, jxr.Status.INFINITE, jxr.Status.OK))
    np.testing.assert_allclose(curve.excess, np.where(certain, np.nan, 0), atol=1e-6)


@pytest.mark.slow
def test_the_convergence_example_meets_the_asymptotic_rates(tmp_path):
    np.testing.assert_allclose(convergence.main(tmp_path, sizes=(256,)), [1, 3, 1.5], rtol=0.12)


@pytest.mark.slow
def test_the_likelihood_example_levels_off_under_the_wrong_model(tmp_path):
    right, wrong = likelihood.main(tmp_path)
    assert right[-1] == pytest.approx(1 / likelihood.SIZES[-1], rel=0.25)
    assert wrong[-1] == pytest.approx(np.log(2 * np.pi * np.e / 12) / 2, abs=1e-3)


def test_the_three_terms_example_keeps_its_bound(tmp_path):
    parts = three_terms.main(tmp_path)
    assert parts.best_index == 10 and parts.terms[1] <= 0 < parts.excess <= 2 * parts.uniform_deviation


@pytest.mark.slow
def test_the_memorizing_example_doubles_the_bayes_risk(tmp_path):
    curve = memorizing.main(tmp_path, sizes=(64, 128))
    assert not np.any(curve.training)
    assert float(np.mean(curve.population[-1])) == pytest.approx(2 * memorizing.NOISE**2, rel=0.05)
