"""Batches, paths and cross-validation, against single fits and scikit-learn."""

import warnings

import jax
import numpy as np
import pytest
from sklearn import linear_model, metrics

import jaxrisk as jxr
from jaxrisk import Status
from jaxrisk.losses import Logistic, Pinball, Poisson, Softmax, Squared, ZeroOne
from jaxrisk.penalties import L1, L2, Box, ElasticNet


def sample(rows=120, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) * np.geomspace(0.5, 5, columns) + 1
    margins = x[:, 0] - 1 + (x[:, 1] - 1) / 2
    return x, margins + rng.normal(size=rows), (margins + rng.logistic(size=rows) > 0).astype(int)


def assert_each_is_its_single_fit(fits, singles):
    for index, single in enumerate(singles):
        one = jax.tree.map(lambda a, index=index: a[index], fits)
        assert (one.status, one.rank) == (single.status, single.rank)
        assert -single.gap <= one.objective - single.objective <= one.gap
        assert one.gap <= (1e-9 if one.gap.dtype == np.float64 else 1e-4) * max(one.objective, 1)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        (Logistic(), None),
        (Logistic(), L1(0.02)),
        (Softmax(), L2(0.01)),
        (Squared(), None),
        (Pinball(0.3), None),
    ],
)
@pytest.mark.slow
def test_weighted_members_equal_single_fits(loss, penalty):
    x, _, y = sample()
    weights = np.asarray(jxr.bootstrap_weights(jax.random.key(0), len(x), 6))
    fits = jxr.fit_batch(loss, x, y, weights=weights, penalty=penalty)
    assert_each_is_its_single_fit(
        fits, [jxr.fit_linear(loss, x, y, weights=w, penalty=penalty) for w in weights]
    )
    assert jxr.empirical_risks(fits.predictor, loss, x, y).shape == (6,)
    with pytest.raises(ValueError, match="ensemble"):
        fits.predictor(x)


@pytest.mark.slow
def test_label_sets_with_weights_and_an_offset_in_float32():
    x = sample()[0].astype(np.float32)
    rng = np.random.default_rng(1)
    y, weights, offset = (
        rng.poisson(2, (len(x), 3)),
        rng.uniform(size=(3, len(x))),
        rng.normal(size=len(x)) / 4,
    )
    fits = jxr.fit_batch(Poisson(), x, y, y_axis=1, weights=weights, offset=offset)
    singles = [jxr.fit_linear(Poisson(), x, y[:, i], weights=weights[i], offset=offset) for i in range(3)]
    assert_each_is_its_single_fit(fits, singles)


def troubled_batch():
    """Members that are plain, separated, short of a column, and of one class; the last row is NaN."""
    x, _, y = sample()
    x[:, 3], x[-1] = np.arange(len(x)) < 10, np.nan
    rare = x[:, 3] == 1
    weights = np.array([np.ones(len(x)), ~rare | (y == 1), ~rare, y == 0, np.ones(len(x)), np.ones(len(x))])
    weights[:, -1] = 0
    return x, y, weights


@pytest.mark.slow
def test_members_in_trouble_get_their_own_status_and_one_warning():
    x, y, weights = troubled_batch()
    with pytest.warns(jxr.RiskWarning, match="2 of 6 fits.*member 1.*column 3") as caught:
        fits = jxr.fit_batch(Logistic(), x, y, weights=weights)
    assert len(caught) == 1
    with warnings.catch_warnings(action="ignore"):
        assert_each_is_its_single_fit(fits, [jxr.fit_linear(Logistic(), x, y, weights=w) for w in weights])


@pytest.mark.slow
def test_an_invalid_member_raises_when_bare_and_spoils_no_other_when_traced():
    x, y, weights = troubled_batch()
    weights[4, -1], weights[5, 7] = 1, -1
    with pytest.raises(ValueError, match="member 4: x holds NaN in row 119"):
        jxr.fit_batch(Logistic(), x, y, weights=weights)
    with jax.enable_x64(True):
        fits = jax.jit(lambda w: jxr.fit_batch(Logistic(), x, y, weights=w))(weights)
    ok, apart, invalid = Status.OK, Status.NOT_ATTAINED, Status.INVALID
    assert fits.status.tolist() == [ok, apart, ok, apart, invalid, invalid]
    assert np.isnan(np.asarray(fits.risk)[4:]).all()
    expected = jxr.fit_linear(Logistic(), x, y, weights=weights[0]).objective
    np.testing.assert_allclose(np.asarray(fits.objective)[0], expected, rtol=1e-9)


@pytest.mark.slow
def test_a_batch_holds_no_copy_of_x_for_each_member():
    x, weights = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((200_000, 30), (400, 200_000)))
    batch = jax.jit(lambda x, y, w: jxr.fit_batch(Logistic(), x, y, weights=w, penalty=L2(0.1)))
    memory = batch.lower(x, np.zeros(200_000), weights).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * 400 * (200_000 * 30 * 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs weights of shape"),
        ({"weights": np.ones((3, 7))}, "weights must have shape"),
        ({"weights": np.ones((0, 120))}, "at least 1"),
        ({"y_axis": 0}, "cannot hold label sets"),
        ({"weights": np.ones((3, 120)), "y": np.ones((2, 120)), "y_axis": 0}, "one number of members"),
        ({"y": np.ones((2, 120)), "y_axis": 1}, "x has 120 rows, but y has 2"),
    ],
)
def test_mismatched_batches_name_the_cause(arguments, message):
    x, y, _ = sample()
    with pytest.raises(ValueError, match=message):
        jxr.fit_batch(Squared(), x, **{"y": y} | arguments)


def test_bootstrap_weights_are_multinomial():
    weights = np.asarray(jxr.bootstrap_weights(jax.random.key(1), 5, 20_000))
    assert (weights.sum(axis=1) == 5).all()
    np.testing.assert_allclose(np.cov(weights.T), np.eye(5) - 0.2, atol=0.04)
    np.testing.assert_allclose((weights == 0).mean(), 0.8**5, atol=0.01)


@pytest.mark.parametrize(("rows", "columns"), [(120, 4), (30, 300), (3000, 500)])
@pytest.mark.slow
def test_the_lasso_path_matches_scikit_learn(rows, columns):
    x, y, _ = sample(rows, columns)
    path = jxr.fit_path(Squared(), x, y, penalty=L1(1.0), scales=12)
    centered = x - x.mean(axis=0), y - y.mean()
    largest = 2 * np.abs(centered[1] @ centered[0]).max() / rows
    np.testing.assert_allclose(path.scales, np.geomspace(largest, largest / 1000, 12), rtol=1e-6)
    coefs = linear_model.lasso_path(*centered, alphas=path.scales / 2, tol=1e-11, max_iter=10**6)[1].T
    theirs = ((centered[1] - coefs @ centered[0].T) ** 2).mean(axis=1) + path.scales * np.abs(coefs).sum(
        axis=1
    )
    assert (path.status == Status.OK).all()
    assert (path.objective - theirs <= path.gap).all()
    np.testing.assert_allclose(path.objective, theirs, rtol=1e-7)
    assert not path.predictor.coef[0].any()
    assert ((path.predictor.coef == 0) == (coefs == 0)).mean() > 0.999


@pytest.mark.parametrize("penalty", [L2(2.0), ElasticNet(1.0, 0.5) + Box(-0.2, 0.5)])
@pytest.mark.slow
def test_a_logistic_path_equals_single_fits(penalty):
    x, _, y = sample()
    path = jxr.fit_path(Logistic(), x, y, penalty=penalty, scales=6)
    assert (np.diff(path.scales) < 0).all()
    assert np.abs(path.predictor.coef[0]).max() < 0.01
    assert_each_is_its_single_fit(
        path, [jxr.fit_linear(Logistic(), x, y, penalty=s * penalty) for s in path.scales]
    )


@pytest.mark.parametrize(
    ("loss", "penalty"), [(Logistic(), L1(1.0)), (Squared(), ElasticNet(1.0, 0.5) + Box(-0.02, 0.3))]
)
@pytest.mark.slow
def test_a_wide_path_meets_the_optimality_conditions_without_a_fit_alone(loss, penalty, monkeypatch):
    monkeypatch.delattr("jaxrisk.tasks.fitting.members._alone")
    x, _, y = sample(400, 250)
    x[:, 100:] += x[:, 50:200]
    x[:, -1] = x[:, 0]
    path = jxr.fit_path(loss, x, y, penalty=penalty, scales=[0.3, 0.01, 0.1, 0.001, 0.002])
    assert (path.status == Status.OK).all() and (path.rank == 250).all()
    coef, scales = path.predictor.coef, path.scales[:, None]
    actions = coef @ x.T + path.predictor.intercept[:, None]
    slopes = 2 * (actions - y) if loss.quadratic else 1 / (1 + np.exp(-actions)) - y
    moved = coef - slopes @ x / len(x) - loss.quadratic * scales * coef
    fixed = moved - np.clip(moved, -scales, scales)
    np.testing.assert_allclose(coef, np.clip(fixed, -0.02, 0.3) if loss.quadratic else fixed, atol=2e-5)
    np.testing.assert_allclose(slopes.mean(axis=1), 0, atol=1e-5)


@pytest.mark.slow
def test_cross_validation_matches_a_loop_over_scikit_learn():
    x, _, y = sample()
    weights, scales = np.random.default_rng(0).uniform(size=len(x)), np.array([10, 0.03, 1e-5])
    result = jxr.cross_validate(
        Logistic(), x, y, penalty=L2(1.0), scales=scales, weights=weights, key=jax.random.key(0)
    )
    assert np.ptp([y[result.folds == fold].sum() for fold in range(5)]) <= 1, "stratified"
    assert (np.bincount(result.folds) == 24).all()
    narrow = jxr.cross_validate(
        Logistic(), np.float32(x), y, penalty=L2(1.0), scales=[1.0], key=jax.random.key(0)
    )
    np.testing.assert_array_equal(narrow.folds, result.folds)
    expected = np.zeros((5, 3))
    for fold, place in np.ndindex(5, 3):
        train = result.folds != fold
        model = linear_model.LogisticRegression(
            C=0.5 / scales[place] / weights[train].sum(), solver="newton-cholesky", tol=1e-12
        )
        model.fit(x[train], y[train], sample_weight=weights[train])
        expected[fold, place] = metrics.log_loss(
            y[~train], model.predict_proba(x[~train]), sample_weight=weights[~train]
        )
    np.testing.assert_allclose(result.risks, expected, rtol=1e-5)
    assert result.best_scale == scales[(np.bincount(result.folds, weights) @ expected).argmin()]
    single = jxr.fit_linear(Logistic(), x, y, penalty=L2(result.best_scale), weights=weights)
    np.testing.assert_allclose(result.fit.predictor.coef, single.predictor.coef, rtol=1e-6)


@pytest.mark.slow
def test_cross_validation_with_fold_ids_an_offset_and_a_metric_also_traced():
    x, _, y = sample()
    folds, offset, scales = np.arange(len(x)) // 40, np.linspace(-1, 1, len(x)), np.array([1.0, 0.01])
    signs = 2.0 * y - 1

    def run(x, signs):
        options = {"penalty": L2(1.0), "scales": scales, "folds": folds, "offset": offset, "intercept": False}
        return jxr.cross_validate(Squared(), x, signs, metric=ZeroOne(), **options).risks

    expected = np.zeros((3, 2))
    for fold, place in np.ndindex(3, 2):
        train = folds != fold
        coef = np.linalg.solve(
            x[train].T @ x[train] + 80 * scales[place] * np.eye(4), x[train].T @ (signs - offset)[train]
        )
        expected[fold, place] = ((x @ coef + offset > 0) != y)[~train].mean()
    np.testing.assert_allclose(run(x, signs), expected, rtol=1e-12)
    np.testing.assert_allclose(jax.jit(run)(x, signs), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 1}, "between 2 and"),
        ({"folds": np.arange(120) % 2 * 2}, "Fold 1 is empty"),
        ({"folds": np.arange(120) % 3, "weights": np.arange(120) % 3 > 0}, "Fold 0 is empty"),
        ({"folds": np.arange(119)}, "folds must have shape"),
        ({"y": np.arange(120) == 5}, "class 1 is in fold 4.*lacks the class"),
        ({"penalty": Box(0, 1)}, "strength to scale"),
        ({"metric": jxr.losses.LogLoss()}, "takes probabilities"),
        ({"metric": lambda action, label: jax.numpy.log(action)}, "metric is NaN on fold 0"),
        ({"scales": [1, -1]}, "scales must be"),
    ],
)
@pytest.mark.slow
def test_bad_folds_and_scales_name_the_cause(arguments, message):
    x, _, y = sample()
    with pytest.raises(ValueError, match=message):
        jxr.cross_validate(
            Logistic(), x, **{"y": y, "penalty": L2(1.0), "scales": [10, 0.03, 1e-5]} | arguments
        )
