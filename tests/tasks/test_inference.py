"""Covariance, influence and leave-one-out, against statsmodels, published tables and refitting."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxrisk as jxr
from jaxrisk.losses import Gamma, Hinge, Huber, Logistic, Poisson, Softmax, Squared
from jaxrisk.penalties import L1, L2

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) * [0.1, 1, 30] + [0, 5, -100]
COUNTS = RNG.poisson(np.exp(X[:, 1] - 4.5))
WEIGHTS = RNG.integers(0, 4, 60).astype(float)
OFFSET = RNG.normal(size=60) / 5
FAMILIES = {
    "squared": (Squared(), COUNTS + OFFSET**2, sm.families.Gaussian()),
    "logistic": (Logistic(), 1.0 * (COUNTS > 1), sm.families.Binomial()),
    "poisson": (Poisson(), COUNTS, sm.families.Poisson()),
    "gamma": (Gamma(), COUNTS + 0.5, sm.families.Gamma(sm.families.links.Log())),
}


def with_intercept(linear):
    return np.concatenate([np.asarray(linear.intercept)[..., None], linear.coef], axis=-1)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_covariances_match_statsmodels_on_repeated_rows(name):
    loss, y, family = FAMILIES[name]
    options = {"weights": WEIGHTS, "offset": OFFSET}
    fit = jxr.fit_linear(loss, X, y, **options)
    rows = np.repeat(np.arange(60), WEIGHTS.astype(int))
    model = sm.GLM(y[rows], sm.add_constant(X[rows]), family, offset=OFFSET[rows])
    for kind, cov_type in (("model", "nonrobust"), ("sandwich", "HC0")):
        expected = model.fit(cov_type=cov_type, tol=1e-14, maxiter=200).cov_params()
        ours = jxr.covariance(fit, loss, X, y, kind=kind, frequency=True, **options)
        np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_precision_weights_match_weighted_least_squares():
    loss, y, _ = FAMILIES["squared"]
    fit, kept = jxr.fit_linear(loss, X, y, weights=WEIGHTS), WEIGHTS > 0
    theirs = sm.WLS(y[kept], sm.add_constant(X[kept]), WEIGHTS[kept]).fit()
    spoiled = np.where(kept[:, None], X, np.nan)
    for kind, expected in (("model", theirs.bse), ("sandwich", theirs.HC0_se)):
        errors = jxr.standard_errors(fit, loss, spoiled, y, kind=kind, weights=WEIGHTS)
        np.testing.assert_allclose(with_intercept(errors), expected, rtol=1e-9)


@pytest.mark.slow
def test_softmax_contrasts_match_statsmodels():
    y = np.minimum(COUNTS, 2)
    fit = jxr.fit_linear(Softmax(), X, y)
    contrast = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(4))
    for kind, cov_type in (("model", "nonrobust"), ("sandwich", "HC0")):
        expected = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-12, cov_type=cov_type).cov_params()
        ours = jxr.covariance(fit, Softmax(), X, y, kind=kind)
        np.testing.assert_allclose(contrast @ ours @ contrast.T, expected, rtol=1e-6)
        np.testing.assert_allclose(np.kron([1, 1, 1], np.eye(4)) @ ours, 0, atol=1e-10)


def test_several_outputs_and_duplicate_columns():
    x, y = X[:, [0, 1, 1]], np.c_[COUNTS, OFFSET + X[:, 1]]
    design = np.c_[np.ones(60), x]
    residuals = y - design @ np.linalg.pinv(design) @ y
    expected = np.kron(residuals.T @ residuals / 57, np.linalg.pinv(design.T @ design))
    ours = jxr.covariance(jxr.fit_linear(Squared(), x, y), Squared(), x, y, kind="model")
    np.testing.assert_allclose(ours, expected, rtol=1e-8)


@pytest.mark.parametrize("name", ["challenger", "saheart", "dobson", "prostate"])
@pytest.mark.slow
def test_published_standard_errors(data_dir, name):
    about = json.loads((data_dir / "published" / f"{name}.json").read_text())
    table, (published,) = pd.read_csv(data_dir / "published" / f"{name}.csv"), about["fits"]
    x, y = table[published["terms"][1:]].astype(float), table[about["response"]]
    if name == "prostate":
        x, y = ((x - x.mean()) / x.std())[table["train"] == 1], y[table["train"] == 1]
    loss = {"logistic": Logistic, "poisson": Poisson, "least_squares": Squared}[published["model"]]()
    errors = jxr.standard_errors(jxr.fit_linear(loss, x, y), loss, x, y, kind="model")
    np.testing.assert_allclose(with_intercept(errors), published["se"], atol=5e-5)


@pytest.mark.parametrize("name", ["Norris", "Pontius", "NoInt1", "Filip", "Longley", "Wampler3", "Wampler5"])
@pytest.mark.slow
def test_certified_standard_errors(data_dir, name):
    problem = json.loads((data_dir / "nist_linear" / f"{name}.json").read_text())
    x, y, intercept = np.array(problem["x"]), np.array(problem["y"]), problem["intercept"]
    x = x ** np.arange(1, problem["degree"] + 1) if problem["degree"] else x
    fit = jxr.fit_linear(Squared(), x, y, intercept=intercept)
    errors = jxr.standard_errors(fit, Squared(), x, y, kind="model", intercept=intercept)
    np.testing.assert_allclose(with_intercept(errors)[1 - intercept :], problem["certified_se"], rtol=1e-7)


@pytest.mark.slow
def test_influence_matches_refitting():
    loss, y, _ = FAMILIES["logistic"]
    options = {"offset": OFFSET, "penalty": L2(0.01)}

    def params(weights):
        return with_intercept(jxr.fit_linear(loss, X, y, weights=weights, tol=1e-15, **options).predictor)

    steps = 1e-4 * np.eye(60)
    expected = [
        (4 * params(WEIGHTS + s) - params(WEIGHTS + 2 * s) - 3 * params(WEIGHTS)) / 2e-4 for s in steps
    ]
    fit = jxr.fit_linear(loss, X, y, weights=WEIGHTS, **options)
    np.testing.assert_allclose(
        jxr.influence(fit, loss, X, y, weights=WEIGHTS, **options), expected, atol=1e-7
    )


def ridge_left_out(y, strength, xp=np):
    design, total = np.c_[np.ones(60), X], WEIGHTS.sum()
    risk = 0
    for row in np.flatnonzero(WEIGHTS):
        weighted = design.T * (WEIGHTS * (np.arange(60) != row))
        params = xp.linalg.solve(weighted @ design + total * strength * np.diag([0, 1, 1, 1]), weighted @ y)
        risk += WEIGHTS[row] / total * ((design[row] @ params - y[row]) ** 2).sum()
    return risk


@pytest.mark.parametrize("y", [1.0 * COUNTS, np.c_[COUNTS, OFFSET]])
def test_leave_one_out_is_exact_for_ridge(y):
    options = {"weights": WEIGHTS, "penalty": L2(0.05)}
    ours = jxr.leave_one_out_risk(jxr.fit_linear(Squared(), X, y, **options), Squared(), X, y, **options)
    np.testing.assert_allclose(ours, ridge_left_out(y, 0.05), rtol=1e-10)


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_leave_one_out_has_a_derivative():
    def ours(strength):
        options = {"weights": WEIGHTS, "penalty": L2(strength)}
        fit = jxr.fit_linear(Squared(), X, COUNTS, **options)
        return jxr.leave_one_out_risk(fit, Squared(), X, COUNTS, **options)

    expected = jax.grad(ridge_left_out, 1)(COUNTS, 0.05, jax.numpy)
    np.testing.assert_allclose(jax.grad(ours)(0.05), expected, rtol=1e-8)


@pytest.mark.slow
def test_leave_one_out_is_near_refitting_for_softmax():
    y = np.minimum(COUNTS, 2)
    fit = jxr.fit_linear(Softmax(), X, y, penalty=L2(0.1))
    refits = jxr.fit_batch(Softmax(), X, y, weights=1 - np.eye(60), penalty=L2(0.1 * 60 / 59)).predictor
    exact = np.mean([jxr.empirical_risk(jxr.member(refits, i), Softmax(), X[[i]], y[[i]]) for i in range(60)])
    ours = jxr.leave_one_out_risk(fit, Softmax(), X, y, penalty=L2(0.1))
    assert abs(ours - exact) < 0.05 * (exact - fit.risk)


def test_refusals_name_the_cause():
    loss, y, _ = FAMILIES["squared"]
    fit = jxr.fit_linear(loss, X, y, weights=WEIGHTS)
    lone = np.c_[X[:, :2], np.arange(60) == np.argmax(WEIGHTS)]
    calls = {
        "does not minimize": lambda: jxr.standard_errors(fit, loss, X, y, weights=WEIGHTS[::-1]),
        "y holds NaN in row": lambda: jxr.standard_errors(fit, loss, X, y * np.nan, weights=WEIGHTS),
        "status is not OK": lambda: jxr.standard_errors(
            fit.replace(status=np.array(3, np.int32)), loss, X, y, weights=WEIGHTS
        ),
        "needs a smooth fit": lambda: jxr.covariance(fit, Hinge(), X, y > 1),
        "no penalty but L2": lambda: jxr.influence(fit, loss, X, y, penalty=L1(0.1)),
        "no likelihood": lambda: jxr.covariance(fit, Huber(1.0), X, y, kind="model"),
        "kind must be": lambda: jxr.covariance(fit, loss, X, y, kind="HC0"),
        "3 coefficients": lambda: jxr.covariance(fit, loss, X[:, :2], y),
        "alone determines": lambda: jxr.leave_one_out_risk(jxr.fit_linear(loss, lone, y), loss, lone, y),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    traced = jax.jit(lambda weights: jxr.covariance(fit, loss, X, y, weights=weights))
    assert np.isfinite(traced(WEIGHTS)).all()
    assert np.isnan(traced(WEIGHTS[::-1])).all()


@pytest.mark.slow
def test_traced_answers_and_slopes_hold_on_columns_of_any_condition(float64):
    y = FAMILIES["logistic"][1]

    def variance(strength, fit, x):
        return jxr.covariance(fit, Logistic(), x, y, penalty=L2(strength), kind="model")[1, 1]

    def expected(strength, x):
        linear = jxr.fit_linear(Logistic(), x, y, penalty=L2(strength), tol=1e-15).predictor
        design, chances = np.c_[np.ones(60), x], np.asarray(jax.nn.sigmoid(linear(x)))
        risk = (design.T * chances * (1 - chances)) @ design / 60
        inverse = np.linalg.inv(risk + np.diag([0, 2, 2, 2]) * strength)
        return (inverse @ risk @ inverse)[1, 1] / 60

    traced = jax.jit(jax.value_and_grad(variance))
    for x in (X, np.c_[X[:, :2], X[:, 1] + 1e-3 * OFFSET], np.c_[X[:, :2], np.ones(60)]):
        value, slope = traced(1e-6, jxr.fit_linear(Logistic(), x, y, penalty=L2(1e-6)), x)
        np.testing.assert_allclose(value, expected(1e-6, x), rtol=1e-7)
        np.testing.assert_allclose(slope, (expected(1.01e-6, x) - expected(0.99e-6, x)) / 2e-8, rtol=2e-3)
