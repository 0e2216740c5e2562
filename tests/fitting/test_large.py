"""The methods for many rows, many columns and many classes."""

import jax
import numpy as np
import pytest
from sklearn import linear_model

import jaxrisk as jxr
from jaxrisk.passes import tiles
from tests.fitting import reference
from tests.fitting.reference import Case, check, check_direction, check_gap, fit, objective
from tests.fitting.samples import labelled, plain

ROWS, COLUMNS = 50_000, 12


def tall(name, trait, seed=0):
    """Rows too many to keep, which a subset or a pilot may fail to represent."""
    random = np.random.default_rng(seed)
    x, weights = random.normal(size=(ROWS, COLUMNS)), np.ones(ROWS)
    if trait == "rare":
        x[:, :4] = random.permutation(ROWS)[:, None] // 30 == np.arange(4)
    elif trait == "tails":
        x = random.standard_t(1.5, size=x.shape)
    elif trait == "collinear":
        x[:, 1] = x[:, 0] + 1e-6 * x[:, 1]
    elif trait == "duplicates":
        x[:, 1], x[:, 2] = x[:, 0], 3.0
    elif trait == "few":
        weights = 1.0 * (random.random(ROWS) < 0.004)
    case = labelled(name, x, random)
    order = np.argsort(case.y, kind="stable") if trait == "sorted" else np.arange(ROWS)
    x = np.where(weights[:, None] > 0, x * 2.0 ** np.arange(-6, 6) + (np.arange(COLUMNS) == 5) * 1e4, np.nan)
    return case.replace(x=x[order], y=case.y[order], weights=weights)


def check_without_program(case, result):
    """As `check`, for data that are known to have a minimizer."""
    check_gap(case, result, reference.minimum(case))
    assert result.status == jxr.Status.OK
    assert result.gap <= 1e-10 * reference.null_objective(case) + 2048 * reference.rounding(case, result)


@pytest.mark.parametrize("trait", ["plain", "rare", "tails", "collinear", "duplicates", "few", "sorted"])
@pytest.mark.parametrize(("name", "kinds"), [("logistic", ""), ("squared", ""), ("poisson", "l1")])
@pytest.mark.slow
def test_many_rows(name, kinds, trait):
    case = tall(name, trait).replace(kinds=kinds, l1=1e-4 * bool(kinds))
    before = case.x.copy()
    result = fit(case)
    check_without_program(case, result)
    assert result.rank == COLUMNS + 1 - 2 * (trait == "duplicates")
    check_gap(case, fit(case, max_steps=2), reference.objective_of(case, result))
    np.testing.assert_array_equal(case.x, before)


@pytest.mark.parametrize("name", ["logistic", "squared"])
def test_cores_share_the_rows(name, monkeypatch):
    """Small tiles make these rows large data. A strong signal leaves few rows with any curvature."""
    monkeypatch.setattr(tiles, "_CPU_TILE_BYTES", 1 << 18)
    monkeypatch.setattr(tiles, "_CPU_STREAMING_BYTES", 1 << 17)
    for trait in ("plain", "rare", "tails", "sorted", "strong"):
        case = tall(name, trait).replace(kinds="l2", l2=1e-9)
        if trait == "strong":
            case = case.replace(y=1.0 * (case.x[:, 6] + case.x[:, 7] + 0.002 * np.cos(np.arange(ROWS)) > 0))
        result = fit(case)
        check_without_program(case, result)
        check_gap(case, fit(case, max_steps=1), reference.objective_of(case, result))
    case.x[-1, -1] = np.nan
    with pytest.raises(ValueError, match=f"{ROWS - 1}"):
        fit(case)


@pytest.mark.parametrize("name", ["logistic", "squared", pytest.param("hinge", marks=pytest.mark.slow)])
def test_a_penalty_settles_more_columns_than_rows(name):
    case = plain(name, rows=8, columns=30).replace(kinds="l2", l2=0.01)
    for weights in (np.ones(8), np.arange(8.0) % 4):
        case = case.replace(weights=weights)
        result = fit(case)
        check(case, result)
        assert result.rank == np.count_nonzero(weights) and result.passes < 12
    start = jxr.Linear(result.predictor.coef + 0.01 * case.x[0], result.predictor.intercept)
    check(case, fit(case, init=start))
    # Beside a timestamp, the rows' products show nothing of the other columns.
    stamped = case.replace(x=np.c_[1.7e12 + 1e10 * case.x[:, 0], case.x[:, 1:]])
    assert fit(stamped, tol=0, max_steps=30).objective <= fit(stamped).objective + 1e-9


def test_a_few_rows_and_a_pass_give_the_rank_of_redundant_columns():
    case = plain("squared", rows=2003, columns=8).replace(kinds="l2", l2=0.01, weights=None)
    levels = np.arange(2003) % 3
    levels[1001] = 3
    x = np.c_[case.x[:, :3], levels[:, None] == np.arange(4), case.x[:, :3].sum(axis=1)]
    once, faintly = x.copy(), x.copy()
    once[1500, -1] += 1
    faintly[:, -1] += 1e-11 * case.x[:, 3]
    # A constant column's size must not excuse the others.
    beside = faintly.copy()
    beside[:, 3:7] = 1e9
    for rows, rank in ((x, 7), (beside, 5), (once, 8), (faintly, 8)):
        assert fit(case.replace(x=rows)).rank == rank


@pytest.mark.slow
def test_a_rare_column_separates_many_rows():
    case = tall("logistic", "rare")
    case = case.replace(y=np.where(case.x[:, 2] > 0, 1.0, case.y))
    result = fit(case)
    assert result.status == jxr.Status.NOT_ATTAINED and np.flatnonzero(result.direction.coef).tolist() == [2]
    check_direction(case, result.direction)
    check_gap(case, result, reference.minimum(case))


@pytest.mark.parametrize("layout", ["fortran", "strided", "integer", "boolean", "device"])
@pytest.mark.slow
def test_layouts_and_types_of_x(layout):
    random = np.random.default_rng(0)
    x = random.integers(2 if layout == "boolean" else 250, size=(ROWS, COLUMNS))
    y = x @ random.normal(size=COLUMNS) + random.normal(size=ROWS)
    given = {
        "fortran": lambda: np.asfortranarray(x, float),
        "strided": lambda: np.repeat(x, 2, axis=0).repeat(3, axis=1).astype(float)[1::2, 2::3],
        "integer": lambda: x.astype(np.uint8),
        "boolean": lambda: x.astype(bool),
        "device": lambda: jax.numpy.asarray(x, np.float32),
    }[layout]()
    result = jxr.fit_linear(jxr.losses.Squared(), given, y)
    expected = np.linalg.lstsq(np.c_[x, np.ones(ROWS)], y)[0][:-1]
    np.testing.assert_allclose(result.predictor.coef, expected, atol=1e-5 if layout == "device" else 1e-10)


def test_an_exact_fit_to_many_rows_has_all_its_digits():
    case = tall("squared", "plain")
    coef = 2.0 ** np.arange(6, -6, -1)
    result = fit(case.replace(y=case.x @ coef))
    np.testing.assert_allclose(result.predictor.coef, coef, rtol=1e-12)


@pytest.mark.slow
def test_credit_default_is_separated(data_dir):
    with np.load(data_dir / "real" / "credit_default.npz") as data:
        case = Case("logistic", data["x"], data["y"].astype(float))
    result = fit(case)
    assert result.status == jxr.Status.NOT_ATTAINED and result.gap <= 1e-10
    check_direction(case, result.direction)
    check_gap(case, result, reference.minimum(case))


@pytest.mark.parametrize(
    ("name", "kinds", "l1", "l2"),
    [
        ("logistic", "l2", 0, 0.01),
        ("logistic", "l1", 0.01, 0),
        ("logistic", "", 0, 0),
        ("hinge", "l2", 0, 0.1),
    ],
)
@pytest.mark.slow
def test_golub(data_dir, name, kinds, l1, l2):
    with np.load(data_dir / "real" / "golub.npz") as data:
        case = Case(name, data["x"], data["y"].astype(float), kinds=kinds, l1=l1, l2=l2)
    result = fit(case)
    if kinds == "l2":
        # The minimizer is a combination of the rows.
        span = np.linalg.svd(case.x, full_matrices=False)[2]
        best = reference.minimum(case.replace(x=case.x @ span.T))
    else:
        best = reference.minimum(case) if kinds else 0.0
    check_gap(case, result, best)
    assert result.status == (jxr.Status.OK if kinds else jxr.Status.NOT_ATTAINED)
    assert result.gap <= 1e-10 and result.rank == 38
    if kinds == "l1":
        assert 0 < np.count_nonzero(result.predictor.coef) < 38
    if not kinds:
        check_direction(case, result.direction)


@pytest.mark.parametrize(("rows", "columns"), [(300, 260), (60, 4200)])
@pytest.mark.slow
def test_working_sets_of_any_fullness(rows, columns):
    case = plain("squared", rows=rows, columns=columns, signal=5.0)
    weights = case.weights / case.weights.sum()
    strongest = np.abs(2 * weights * (case.y - weights @ case.y) @ case.x).max()
    for fraction in (1.01, 0.3, 0.02):
        case = case.replace(kinds="l1", l1=fraction * strongest)
        result = fit(case)
        peer = linear_model.Lasso(case.l1 / 2, tol=1e-12, max_iter=100_000).fit(case.x, case.y, weights)
        assert result.status == jxr.Status.OK and result.gap <= 1e-10 * np.cov(
            case.y, aweights=weights, ddof=0
        )
        for stop in (result, fit(case, max_steps=1)):
            check_gap(case, stop, objective(case, peer.coef_, peer.intercept_))
        np.testing.assert_array_equal(result.predictor.coef == 0, peer.coef_ == 0)


@pytest.mark.parametrize(("kinds", "l1", "l2"), [("l2", 0.0, 1e-3), ("net", 1e-3, 1e-4)])
@pytest.mark.slow
def test_many_classes_need_no_hessian(kinds, l1, l2):
    case = plain("softmax", rows=600, columns=70, classes=60).replace(kinds=kinds, l1=l1, l2=l2)
    case = case.replace(y=np.r_[np.arange(60), case.y[60:]])
    result, best = fit(case), reference.minimum(case)
    assert result.status == jxr.Status.OK and result.gap <= 1e-10 * np.log(60) and result.rank is None
    for stop in (result, fit(case, max_steps=0), fit(case, max_steps=10)):
        check_gap(case, stop, best)


def test_more_columns_than_rows_interpolate_with_the_least_norm():
    case = plain("squared", rows=8, columns=30).replace(weights=None)
    result = fit(case)
    check(case, result)
    spread = case.x.std(axis=0)
    expected = np.linalg.pinv((case.x - case.x.mean(axis=0)) / spread, rcond=1e-10) @ case.y / spread
    np.testing.assert_allclose(result.predictor.coef, expected, atol=1e-12)
    assert result.rank == 8
