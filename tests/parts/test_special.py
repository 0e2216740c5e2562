import jax
import numpy as np

from jaxrisk.parts.special import log1p_unit, log_positive


def test_log1p_unit_is_within_a_few_roundings(dtype):
    points = np.concatenate([np.linspace(0, 1, 10_001), np.logspace(-30, 0, 1_001)]).astype(dtype)
    wanted = np.log1p(points.astype(np.float64))
    np.testing.assert_allclose(jax.jit(log1p_unit)(points), wanted, rtol=3 * np.finfo(dtype).eps)


def test_log_positive_is_within_a_few_roundings(float64):
    points = np.concatenate([np.linspace(0.4, 2.5, 10_001), np.logspace(-300, 300, 1_001), [1, np.inf]])
    np.testing.assert_allclose(jax.jit(log_positive)(points), np.log(points), rtol=7e-16)
    values, slopes = jax.vmap(jax.value_and_grad(log_positive))(np.array([-1.0, 0.0, 4.0]))
    assert values[:2].tolist() == [0, 0] and slopes.tolist() == [0, 0, 0.25]
