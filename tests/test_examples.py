"""Each example gives an answer that is known beforehand."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import jaxrisk as jxr
from examples import (
    bootstrap_intervals,
    compare_checkpoints,
    demo,
    find_mislabelled,
    last_layer,
    tune_strengths,
    two_processes,
)


def test_demo(tmp_path):
    fits, selection = demo.main(tmp_path)
    (x, y), _ = demo.load()
    peer = LogisticRegression(C=1 / (2 * demo.STRENGTH * len(y)), solver="newton-cholesky", tol=1e-12)
    actions = peer.fit(x, y).decision_function(x)
    least = np.mean(np.logaddexp(0, actions) - y * actions) + demo.STRENGTH * np.sum(peer.coef_**2)
    for fit in fits.values():
        assert fit.status == jxr.Status.OK
        assert -1e-14 <= fit.objective - least <= fit.gap <= 1e-10
    assert fits["default"].steps < fits["QuadraticBound"].steps < fits["GradientDescent"].steps
    assert np.isinf(selection.risks).tolist() == [True, False, True, False]
    assert selection.index == 3
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")


def test_tuning_shrinks_the_useless_columns():
    strengths, before, after = tune_strengths.main()
    useful = tune_strengths.COEF != 0
    assert np.median(strengths[~useful]) > 10 * np.median(strengths[useful])
    assert 0.9 < after < 1.25 < before


@pytest.mark.slow
def test_the_lightest_rows_are_the_mislabelled_ones():
    suspects, flipped = find_mislabelled.main()
    assert np.isin(suspects, flipped).mean() >= 0.9


@pytest.mark.slow
def test_the_network_comes_near_the_noise():
    before, after = last_layer.main()
    assert 0.9 * last_layer.NOISE**2 < after < 2 * last_layer.NOISE**2 < before / 10


def test_both_intervals_agree_with_the_textbook_sandwich():
    sandwich, bootstrap = bootstrap_intervals.main()
    x, y = bootstrap_intervals.load()
    design = np.c_[np.ones(len(y)), x]
    inverse = np.linalg.pinv(design)
    params = inverse @ y
    errors = np.sqrt(inverse**2 @ (y - design @ params) ** 2)[1:]
    np.testing.assert_allclose(sandwich, params[1:] + np.outer([-1.96, 1.96], errors), rtol=1e-8)
    assert (np.abs(bootstrap - sandwich) < 0.35 * errors).all()


def test_the_checkpoints_intervals_hold_their_error_rates_on_many_more_rows():
    checkpoints, (lower, upper), may_be_best = compare_checkpoints.main()
    x, y = compare_checkpoints.draw(np.random.default_rng(1), 100_000)
    hidden, last = checkpoints.layers
    units = np.maximum(np.einsum("khd,nd->nkh", hidden.weight, x) + np.asarray(hidden.bias), 0)
    actions = np.einsum("nkh,kh->nk", units, last.weight[:, 0]) + np.asarray(last.bias)[:, 0]
    rates = ((actions > 0) != y[:, None]).mean(axis=0)
    assert ((lower < rates) & (rates < upper)).all()
    assert may_be_best[rates.argmin()] and not may_be_best[:2].any()


def test_two_processes_agree_with_one():
    first, second = two_processes.main()
    alone = two_processes.analyse(*map(np.concatenate, zip(*map(two_processes.load, (0, 1)), strict=True)))
    assert first == second
    assert abs(first["objective"] - alone["objective"]) <= max(first["gap"], alone["gap"]) <= 1e-5
    np.testing.assert_allclose(first["coef"], alone["coef"], atol=1e-2)
    np.testing.assert_allclose(first["risks"], alone["risks"], rtol=1e-6)
