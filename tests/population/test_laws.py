"""Laws, the Gaussian fit and the divergence, against SciPy and certified values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxrisk as jxr
from jaxrisk import laws

KEY = jax.random.key(0)
MEAN, COV = np.array([1.0, -2.0]), np.array([[2.0, 0.6], [0.6, 0.5]])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: laws.Discrete([1, 2], [1.5, -0.5]), "negative"),
        (lambda: laws.Finite([0, 1], [0, 1], [0.5, 0.4]), "sum to 1"),
        (lambda: laws.Finite([0, 1], [0], [0.5, 0.5]), "y must have one row"),
        (lambda: laws.Finite([0, np.nan], [0, 1], [0.5, 0.5]), "NaN in row 1"),
        (lambda: laws.Categorical([0.5, np.nan]), "NaN"),
        (lambda: laws.Bernoulli(1.25), "probability"),
        (lambda: laws.Uniform(1, 1), "below high"),
        (lambda: laws.Normal(0, -1), "positive"),
        (lambda: laws.Normal([0, 0], [1, 1, 1]), "shape"),
        (lambda: laws.Normal(1.7e9, 1).nodes(), "erase"),
        (lambda: laws.Normal(np.zeros(30), 1).nodes(), "too large"),
        (lambda: laws.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: laws.MultivariateNormal([0, 0], np.outer([0.1, 0.3], [0.1, 0.3])), "positive definite"),
        (lambda: laws.MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda: laws.Sampler(lambda key, n: jnp.zeros(3)), "rows"),
        (
            lambda: laws.Joint(laws.Discrete([0.5, 2], [0.5, 0.5]), laws.Bernoulli).nodes(),
            "at x = 2.0: p must",
        ),
        (lambda: laws.Finite([0, 1], [0, 1], [1, 0]).conditional(1), "probability 0"),
        (lambda: laws.gaussian_mle([[1.0], [np.nan], [2.0]]), "NaN in row 1"),
    ],
)
def test_errors_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_a_joint_law_has_the_moments_and_density_of_its_parts(float64):
    law = laws.Joint(laws.MultivariateNormal(MEAN, COV), lambda x: laws.Uniform(x[0], x[0] + 3))
    expected = np.array([[2.0, 0.6, 2.0], [0.6, 0.5, 0.6], [2.0, 0.6, 2.75]])
    x, y, weights = law.nodes()
    np.testing.assert_allclose(np.cov(np.c_[x, y].T, aweights=weights, bias=True), expected, rtol=1e-11)
    x, y = law.sample(KEY, 40_000)
    np.testing.assert_allclose(np.cov(np.c_[x, y].T), expected, atol=0.06)
    np.testing.assert_allclose(np.c_[x, y].mean(axis=0), [1, -2, 2.5], atol=0.04)
    y = np.r_[x[0, 0] - 1, y[1:]]
    logs = stats.multivariate_normal(MEAN, COV).logpdf(x) + stats.uniform(x[:, 0], 3).logpdf(y)
    np.testing.assert_allclose(law.log_prob(x, y), logs, rtol=1e-12)


def test_equal_points_add_up_and_impossible_ones_are_never_drawn():
    rng = np.random.default_rng(0)
    points, shares = rng.integers(4, size=(100, 2)), rng.random(100)
    shares = np.where(points[:, 0] == 3, 0, shares)
    law = laws.Discrete(points, shares / shares.sum())
    expected = np.zeros((5, 5))
    np.add.at(expected, tuple(points.T), law.probabilities)
    np.testing.assert_allclose(np.exp(law.log_prob(np.indices((5, 5)).T)).T, expected, rtol=1e-12)
    seen = np.zeros((5, 5))
    np.add.at(seen, tuple(np.asarray(law.sample(KEY, 40_000)).T), 1 / 40_000)
    np.testing.assert_allclose(seen, expected, atol=0.006)
    assert not seen[3].any()


def test_one_of_many_classes_is_looked_up():
    p = np.arange(40) / 780
    found = np.exp(laws.Categorical(p).log_prob([39, 1, 0, 40, -1, 1.5, np.nan]))
    np.testing.assert_allclose(found, [p[39], p[1], 0, 0, 0, 0, np.nan])


def test_gaussian_mle_reproduces_the_certified_values(data_dir):
    for path in sorted((data_dir / "nist_univariate").glob("*.dat")):
        text = path.read_text()
        mean, sd = (
            float(re.search(rf"Sample {name}.*?[:=]\s+(-?[\d.]+)", text)[1]) for name in ("Mean", "Standard")
        )
        values = np.loadtxt(text.rpartition("---")[2].splitlines())
        # Padding with weight 0 lets all files share one program.
        weights = np.arange(1001) < len(values)
        fit = laws.gaussian_mle(np.where(weights, np.resize(values, 1001), np.nan), weights=weights)
        np.testing.assert_allclose(fit.mean, mean, rtol=5e-15)
        # Reading the decimal data costs this much.
        rounding = 5e-15 + np.finfo(float).eps * abs(mean) / sd / 2
        np.testing.assert_allclose(np.sqrt(fit.cov * len(values) / (len(values) - 1)), sd, rtol=rounding)


def test_gaussian_mle_tells_ill_scaled_from_singular():
    t = np.random.default_rng(0).normal(size=(50, 2))
    x = t * [1e4, 1e-3] + [1.7e9, 0]
    fit = laws.gaussian_mle(x)
    assert fit.status == jxr.Status.OK
    np.testing.assert_allclose(fit.cov, np.cov(x.T, bias=True), rtol=1e-9)
    np.testing.assert_allclose(fit.law.log_prob(fit.mean), -np.linalg.slogdet(2 * np.pi * fit.cov)[1] / 2)
    for singular, cause in (t[:, :1] * [0.1, 0.3] + 1.7e9, "hyperplane"), (t * [1, 0] + 0.1, "column 1"):
        with pytest.warns(jxr.RiskWarning, match=cause):
            fit = laws.gaussian_mle(singular)
        assert fit.status == jxr.Status.NOT_ATTAINED and fit.law is None


def test_gaussian_mle_has_derivatives_in_its_weights():
    x, weights = jnp.array([[1.0], [2.0], [6.0], [jnp.nan]]), jnp.array([1.0, 1.0, 0.0, 0.0])
    slopes = jax.jit(jax.grad(lambda w: laws.gaussian_mle(x, weights=w).cov[0, 0]))(weights)
    # ((x − mean)² − variance) / Σw, and nothing for the row that is missing.
    np.testing.assert_allclose(slopes, [0, 0, 10, 0], atol=1e-5)


def test_divergences(float64):
    p, q = laws.MultivariateNormal(MEAN, COV), laws.Normal([0, 0], [2, 3])
    expected = (np.sum((np.diag(COV) + MEAN**2) / [4, 9]) - 2 + np.log(36 / np.linalg.det(COV))) / 2
    found = laws.kl_divergence(p, q)
    assert found.exact and found.error == 0 and found.value == pytest.approx(expected, rel=1e-13)

    found = laws.kl_divergence(laws.Uniform(0, 2), laws.Normal(0, 1))
    expected = integrate.quad(lambda x: (np.log(0.5) - stats.norm.logpdf(x)) / 2, 0, 2)[0]
    assert not found.exact and abs(found.value - expected) <= found.error < 1e-12

    slope = jax.grad(lambda high: laws.kl_divergence(laws.Uniform(0, high), laws.Normal(0, 1)).value)(2.0)
    assert slope == pytest.approx(2 / 3 - 1 / 2)

    p, q = [0.5, 0.5, 0], [0.25, 0.5, 0.25]
    assert laws.kl_divergence(*map(laws.Categorical, (p, q))).value == pytest.approx(stats.entropy(p, q))
    for p, q in [  # noqa: B020
        (laws.Categorical(q), laws.Categorical(p)),
        (laws.Normal(0, 1), laws.Uniform(-100, 100)),
        (laws.Uniform(0, 1 + 1e-12), laws.Uniform(0, 1)),
        (laws.Bernoulli(0.5), laws.Normal(0, 1)),
    ]:
        assert laws.kl_divergence(p, q).value == np.inf


@pytest.mark.slow
def test_a_divergence_of_joint_laws_has_a_derivative():
    def law(slope):
        return laws.Joint(laws.Normal(0, 1), lambda x: laws.Bernoulli(jax.nn.sigmoid(slope * x)))

    # The slope of the logistic risk at 0 is E (½ − p) x.
    expected = integrate.quad(lambda x: (0.5 - stats.logistic.cdf(x)) * x * stats.norm.pdf(x), -12, 12)[0]
    found = jax.grad(lambda slope: laws.kl_divergence(law(1.0), law(slope)).value)(0.0)
    assert found == pytest.approx(expected, rel=1e-4)
