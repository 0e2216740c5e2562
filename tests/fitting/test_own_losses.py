"""Losses and penalties that a user wrote."""

import numpy as np
import pytest
from scipy import optimize

import jaxrisk as jxr
from tests.fitting import reference
from tests.fitting.samples import ROWS, awkward, plain
from tests.own_losses import Exponential, PseudoHuber


def least(function, size):
    return optimize.minimize(function, np.zeros(size), method="BFGS", options={"gtol": 1e-9}).fun


def test_a_declared_loss_has_a_gap():
    for seed in range(10):
        case = plain("squared", seed, signal=3.0**seed / 100)

        def objective(params, case=case):
            residuals = case.x @ params[:-1] + params[-1] - case.y
            return np.mean(np.hypot(1, residuals) - 1) + 1e-3 * np.abs(params[:-1]) @ [1, 0, 1, 0]

        best, penalty = least(objective, 5), jxr.penalties.L1(1e-3 * np.array([1, 0, 1, 0]))
        for tol, steps in ((0.0, 1), (0.0, 3), (1e-10, 500)):
            result = jxr.fit_linear(PseudoHuber(), case.x, case.y, penalty=penalty, tol=tol, max_steps=steps)
            assert objective(np.r_[result.predictor.coef, result.predictor.intercept]) - best <= result.gap
        assert result.status == jxr.Status.OK and result.gap <= 1e-10 * objective(np.zeros(5))


def test_a_declared_loss_can_be_separated():
    case = plain("logistic")
    signs = 2 * case.y - 1
    result = jxr.fit_linear(Exponential(), case.x, signs)
    best = least(lambda params: np.exp(-signs * (case.x @ params[:-1] + params[-1])).mean(), 5)
    assert result.objective - best <= result.gap <= 1e-10
    x = np.c_[case.x[:, :3], (signs > 0) & (np.arange(ROWS) < 10)]
    with pytest.warns(jxr.RiskWarning, match="moves column 3"):
        assert jxr.fit_linear(Exponential(), x, signs).status == jxr.Status.NOT_ATTAINED


class Sharper(jxr.losses.Logistic):
    """Its curvature changes 20 times as fast as its parent's."""

    curvature = 100.0

    def value(self, action, label):
        return super().value(20 * action, label)

    def slopes(self, label, like):
        return -20 * label, 20 * (1 - label)

    def conjugate(self, slope, label):
        return super().conjugate(slope / 20, label)


def test_a_new_value_does_not_inherit_the_old_curvature():
    case = plain("logistic").replace(weights=None)
    best = reference.minimum(case)
    for steps in range(12):
        result = jxr.fit_linear(Sharper(), case.x, case.y, tol=0.0, max_steps=steps)
        assert result.objective - best <= result.gap + 1e-15
    assert result.gap <= 1e-10


def squared(action, label):
    return (action - label) ** 2


def ridge(predictor):
    return 0.1 * (predictor.coef**2).sum()


def test_a_plain_loss_has_no_gap_and_ok_means_stationary():
    for seed in range(20):
        case = awkward("squared", "", seed)
        result = jxr.fit_linear(squared, case.x, case.y, weights=case.weights)
        assert result.status == jxr.Status.OK and result.gap == np.inf
        error = reference.objective_of(case, result) - reference.minimum(case)
        assert error <= 1e-8 * reference.null_objective(case)


def test_a_plain_penalty_adds_to_a_built_in_one():
    case = plain("logistic").replace(l1=0.05, l2=0.1)
    result = jxr.fit_linear(
        case.loss, case.x, case.y, weights=case.weights, penalty=jxr.penalties.L1(0.05) + ridge
    )
    assert result.status == jxr.Status.OK and result.gap == np.inf
    assert result.objective == pytest.approx(float(reference.minimum(case)), abs=1e-10)
    np.testing.assert_array_equal(result.predictor.coef == 0, reference.minimizer(case)[0] == 0)


def test_a_plain_loss_that_falls_for_ever_is_not_ok():
    case = plain("squared")
    with pytest.warns(jxr.RiskWarning):
        result = jxr.fit_linear(lambda action, label: label - action, case.x, case.y, max_steps=50)
    assert result.status in (jxr.Status.MAX_STEPS, jxr.Status.STALLED)
