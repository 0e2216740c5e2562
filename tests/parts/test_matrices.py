"""Factorizations, against NumPy's."""

import jax
import numpy as np
import pytest

from jaxrisk.parts import matrices

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("order", [1, 31, 128, 129, 251])
def test_inverse_factor(order):
    rows = np.random.default_rng(order).normal(size=(2 * order, order))
    matrix, factor = rows.T @ rows, jax.jit(matrices.inverse_factor)
    np.testing.assert_allclose(factor(matrix), np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-12)
    matrix[order // 2, order // 2] *= -1
    assert np.isnan(factor(matrix)[-1, -1])


def test_damped_solver_solves_singular_and_ill_scaled_systems():
    random = np.random.default_rng(0)
    rows = random.normal(size=(3, 6)) * [1e-9, 1, 1e9, 0, 1, 1]
    matrix = rows.T @ rows
    vector = rows.T @ random.normal(size=3)
    solve = jax.jit(lambda matrix, vector: matrices.damped_solver(matrix)(vector))
    np.testing.assert_allclose(matrix @ np.asarray(solve(matrix, vector)), vector, rtol=1e-9)
    assert np.isnan(solve(np.nan * matrix, vector)).all()


@pytest.mark.parametrize("length", [0, 5, 100, 2000])
def test_totals_and_their_derivatives(length):
    left, right = jax.numpy.asarray(np.random.default_rng(length).normal(size=(2, length)))
    np.testing.assert_allclose(matrices.totals(left, right), [left.sum(), right.sum()], atol=1e-12)
    value, slope = jax.value_and_grad(lambda left: matrices.totals(left * right)[0])(left)
    np.testing.assert_allclose(np.r_[value, slope], np.r_[left @ right, right], atol=1e-12)
