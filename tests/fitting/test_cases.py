"""Small fits whose answers are known by hand."""

import itertools
import re

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxrisk as jxr
from jaxrisk.losses import Absolute, Logistic, Pinball, Squared
from tests.fitting import reference
from tests.fitting.reference import OPEN, Case, check, fit
from tests.fitting.samples import ROWS, awkward, plain

LABELS = np.array([0, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1.0])


def test_float64_host_data_stay_float64():
    x, y = 1.7e9 + np.arange(4.0)[:, None], np.arange(4.0)
    result = jxr.fit_linear(Squared(), x, y)
    assert not jax.enable_x64.value
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(result))
    np.testing.assert_allclose(result.predictor.coef, [1], rtol=1e-14)
    assert jxr.empirical_risk(result.predictor, Squared(), x, y) < 1e-10


@pytest.mark.parametrize("column", [1.7e9 + 3600 * np.arange(12), 1e-5 * np.arange(12)])
def test_convergence_does_not_depend_on_units(column):
    assert jxr.fit_linear(Logistic(), column[:, None], LABELS).risk == pytest.approx(0.41892793, abs=5e-9)


def test_label_codings_give_one_fit():
    x = np.arange(12.0)[:, None]
    first, *others = (
        jxr.fit_linear(Logistic(), x, y) for y in (LABELS, 2 * LABELS - 1, LABELS > 0, LABELS[:, None])
    )
    for other in others:
        np.testing.assert_allclose(other.predictor.coef, first.predictor.coef, rtol=1e-14)
    with pytest.raises(ValueError, match=re.escape("{0, 1}, {-1, +1} or booleans")):
        jxr.fit_linear(Logistic(), x, LABELS + 1)


def test_separation_is_not_success():
    x, y = np.array([[0], [0], [0], [0], [1], [1], [1]]), [0, 1, 0, 0, 1, 1, 1]
    with pytest.warns(jxr.RiskWarning, match="No minimizer exists.* moves column 0") as caught:
        result = jxr.fit_linear(Logistic(), x, y)
    assert len(caught) == 1
    assert result.status == jxr.Status.NOT_ATTAINED and result.objective == pytest.approx(
        0.32133437, abs=5e-9
    )
    assert result.direction.coef[0] > 0 and result.direction.intercept == 0
    with pytest.warns(jxr.RiskWarning, match="moves column 'rare'"):
        jxr.fit_linear(Logistic(), pd.DataFrame(x, columns=["rare"]), y)


def test_duplicate_and_constant_columns():
    t = np.arange(10.0)
    result = jxr.fit_linear(Squared(), np.c_[t, t, 7 + 0 * t], 1.2 * t + 3)
    np.testing.assert_allclose(
        np.r_[result.predictor.coef, result.predictor.intercept], [0.6, 0.6, 0, 3], rtol=1e-13
    )


def test_no_columns_give_the_mean_the_median_and_quantiles():
    for seed in range(20):
        random = np.random.default_rng(seed)
        y, counts = random.standard_t(2, 31) * 10.0 ** random.integers(-9, 9), random.integers(1, 4, 31)
        counts[0] += 1 - counts.sum() % 2
        repeated = y.repeat(counts)

        def constant(loss, y=y, counts=counts):
            return jxr.fit_linear(loss, np.empty((31, 0)), y, weights=counts).predictor.intercept

        assert abs(constant(Squared()) - repeated.mean()) <= 1e-15 * np.abs(y).max()
        assert constant(Absolute()) == np.median(repeated)
        for tau in (0.0123, 0.2571, 0.9001):
            assert constant(Pinball(tau)) == np.quantile(repeated, tau, method="inverted_cdf")


@pytest.mark.parametrize("name", OPEN)
def test_separation_agrees_with_a_linear_program(name):
    """Few rows on a coarse grid are separated in every way: completely, in part, and barely not."""
    separated = 0
    for seed in range(60):
        random, case = np.random.default_rng(seed), plain(name, seed, signal=2.0)
        x = np.round(case.x) if seed % 2 else 1.0 * (case.x > 0.8)
        y = np.floor(case.y / 3) if name == "poisson" else case.y
        case = case.replace(x=x, y=y, weights=1.0 * (np.arange(ROWS) < random.integers(8, ROWS)))
        result = fit(case)
        check(case, result)
        separated += result.status == jxr.Status.NOT_ATTAINED
    assert 5 < separated < 57


@pytest.mark.parametrize("overlap", [1e-2, 1e-6, 1e-9, 1e-11, 0.0, -1e-11, -1e-9, -1e-6, -1e-2])
@pytest.mark.parametrize(("lowest", "edge"), [(-5, 0), (-50, 7)])
def test_the_edge_of_separation(overlap, lowest, edge):
    column = edge + np.r_[lowest, -4:0, overlap, -overlap, 1:6]
    case = Case("logistic", column[:, None], np.repeat([0.0, 1.0], 6))
    result = fit(case)
    assert result.status == (jxr.Status.OK if overlap > 0 else jxr.Status.NOT_ATTAINED)
    reference.check_gap(case, result, reference.minimum(case) if overlap >= 0 else 0.0)


@pytest.mark.parametrize("name", OPEN)
def test_separation_does_not_depend_on_the_sizes_of_weights(name):
    for seed in range(30):
        random, case = np.random.default_rng(seed), plain(name, seed, signal=2.0)
        weights = 10 ** random.uniform(-15, 0, ROWS) * (np.arange(ROWS) < random.integers(8, ROWS))
        y = np.floor(case.y / 3) if name == "poisson" else case.y
        case = case.replace(x=np.round(case.x), y=y, weights=weights)
        assert fit(case).status == (
            jxr.Status.NOT_ATTAINED if reference.is_separated(case) else jxr.Status.OK
        )


@pytest.mark.parametrize(
    ("name", "kinds", "dtype"),
    [("logistic", "", "float32"), ("logistic", "l2", "float32"), ("logistic", "", "float64")]
    + [
        pytest.param(*rest, marks=pytest.mark.slow)
        for rest in [("logistic", "net+box", "float32"), ("hinge", "l2", "float32")]
    ],
)
def test_one_huge_entry_hides_nothing_from_the_gap(name, kinds, dtype):
    """The row that holds it is classified so surely that the others alone decide the minimum."""
    case = plain(name, signal=2.0).replace(kinds=kinds, l2=1e-4 * bool(kinds), weights=None)
    case = case.replace(x=np.c_[2 * case.y - 1 + 2 * case.x[:, 0], case.x[:, 1:]])
    for row, size in itertools.product((0, 17), np.geomspace(10, 1e3 / np.finfo(dtype).eps, 9)):
        x = case.x.copy()
        x[row, 0] = size * (2 * case.y[row] - 1)
        others = fit(case.replace(weights=1.0 * (np.arange(ROWS) != row)))
        spoiled = case.replace(x=x).astype(dtype)
        result = fit(spoiled)
        assert result.status != jxr.Status.NOT_ATTAINED and not result.direction.coef.any()
        assert result.gap < 0.01 if result.status == jxr.Status.OK else size > np.finfo(dtype).eps ** -0.4
        error = reference.objective_of(spoiled, result) - reference.objective_of(spoiled, others)
        assert float(error) <= float(result.gap), (row, size)


@pytest.mark.slow
def test_one_huge_sparse_entry_hides_nothing_from_the_gap():
    case = plain("logistic", signal=2.0).replace(kinds="l1", l1=1e-4, weights=None)
    x = np.c_[(2 * case.y - 1 + 2 * case.x[:, 0]) * (np.arange(ROWS) % 4 > 0), case.x[:, 1:]]
    others = fit(case.replace(x=x, weights=1.0 * (np.arange(ROWS) != 1)))
    x[1, 0] = 1e9 * (2 * case.y[1] - 1)
    spoiled = case.replace(x=x).astype(np.float32)
    result = fit(spoiled.replace(x=sparse.csr_array(spoiled.x)))
    assert reference.objective_of(spoiled, result) - reference.objective_of(spoiled, others) <= float(
        result.gap
    )


def test_a_missing_class_is_named():
    case = plain("softmax")
    with pytest.warns(jxr.RiskWarning, match="a class is missing"):
        result = jxr.fit_linear(jxr.losses.Softmax(), case.x, 2 * (case.y > 0), penalty=jxr.penalties.L2(0.1))
    assert result.predictor.coef.shape == (3, 4) and result.direction.intercept.argmin() == 1


def test_labels_may_be_probabilities():
    for name in ("logistic", "softmax"):
        case, random = plain(name), np.random.default_rng(0)
        shares = random.dirichlet(np.ones(3), ROWS)
        case = case.replace(y=shares if name == "softmax" else shares[:, 0])
        result = fit(case)
        assert result.status == jxr.Status.OK and result.gap < 1e-10
        reference.check_gap(case, result, reference.minimum(case))


@pytest.mark.parametrize(("name", "kinds"), [("logistic", ""), ("pinball", "net+box"), ("gamma", "l2")])
@pytest.mark.slow
def test_without_an_intercept(name, kinds):
    for seed in range(20):
        case = awkward(name, kinds, seed).replace(intercept=False)
        result = fit(case)
        check(case, result)
        assert result.predictor.intercept == 0


@pytest.mark.parametrize("name", ["logistic", "absolute"])
def test_init(name):
    case = plain(name)
    best, null = fit(case), reference.null_objective(case)
    assert fit(case, init=best.predictor).objective <= best.objective + 1e-15
    for size in (0.0, 1.0, 1e3, 1e12):
        init = jxr.Linear(size * np.array([1.0, -1.0, 2.0, 0.5]), -size)
        check(case, fit(case, init=init))
        unmoved = fit(case, init=init, max_steps=0)
        np.testing.assert_allclose(unmoved.predictor.coef, init.coef, rtol=1e-13)
        assert fit(case, init=init, max_steps=1).objective <= null + 1e-12


def test_a_looser_tol_takes_fewer_steps():
    case = plain("hinge")
    loose, tight = fit(case, tol=1e-3), fit(case, tol=1e-30)
    assert loose.steps < tight.steps and loose.status == tight.status == jxr.Status.OK
    assert tight.gap < 1e-12 and loose.gap <= 1e-3 * reference.null_objective(case)
