"""Population risks against rational arithmetic, closed forms and SciPy's integrals."""

from contextlib import nullcontext
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import integrate, optimize, stats

import jaxrisk as jxr
from jaxrisk import laws, losses
from jaxrisk.parts.laws.jumps import jump_guard

KEY = jax.random.key(0)
X, Y, COUNTS = [2, 0, 1, 0, 2, 0, 1, 2], [1, 0, 2, 1, 0, 2, 0, 2], [5, 4, 1, 3, 2, 2, 6, 0]
SHARES = [Fraction(count, sum(COUNTS)) for count in COUNTS]
FINITE = laws.Finite(np.array(X)[:, None], Y, np.array(SHARES, float))
COSTS = [[0, 4, 9], [1, 0, np.inf], [2, 3, 0]]


def noisy(x):
    return laws.Normal(2 * x + 1, 0.5)


def coin(x):
    return laws.Bernoulli(jax.nn.sigmoid(2 * x))


def shifted(t, x):
    return x - t


REGRESSION, CLASSES = laws.Joint(laws.Normal(0, 1), noisy), laws.Joint(laws.Normal(0, 1), coin)


def normal_mean(function, *breaks):
    return integrate.quad(
        lambda x: function(x) * stats.norm.pdf(x), -12, 12, points=breaks or None, epsabs=1e-14
    )[0]


def mistakes(t):
    return normal_mean(lambda x: stats.logistic.cdf(-2 * x if x > t else 2 * x), t)


def rational_risk(formula, action, x):
    return sum(p * formula(action, y) for at, y, p in zip(X, Y, SHARES, strict=True) if at == x and p)


@pytest.mark.parametrize(
    ("loss", "formula", "candidates"),
    [
        (losses.Squared(), lambda a, y: (a - y) ** 2, [Fraction(k, 63) for k in range(127)]),
        (losses.Pinball(0.8), lambda a, y: max(Fraction(4, 5) * (y - a), Fraction(1, 5) * (a - y)), range(3)),
        (losses.ZeroOne(), lambda a, y: int(a != y), range(3)),
        (losses.Cost(COSTS), lambda a, y: COSTS[a][y], range(3)),
    ],
    ids=["squared", "pinball", "zero-one", "cost"],
)
def test_finite_bayes_agrees_with_rational_arithmetic(loss, formula, candidates, float64):
    best = [min(candidates, key=lambda a, x=x: rational_risk(formula, a, x)) for x in range(3)]
    found = jxr.bayes_risk(loss, FINITE)
    assert found.exact and found.error == 0
    expected = sum(rational_risk(formula, action, x) for x, action in enumerate(best))
    assert found.value == pytest.approx(float(expected), rel=1e-14)
    actions = jxr.predict(jxr.bayes_predictor(loss, FINITE), [[0], [1], [2]])
    np.testing.assert_allclose(actions, np.array(best, float), rtol=1e-14)


@pytest.mark.slow
def test_groups_of_any_size_get_their_own_action(float64):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.repeat(np.arange(30), [100, 9, 8, 1, 2] * 6))
    y, shares = 5 * rng.normal(size=len(x)), rng.dirichlet(np.ones(len(x)))
    law, loss = laws.Finite(np.c_[x % 5, x // 5], y, shares), losses.Huber(3.0)

    def least(group):
        def risk(action):
            r = np.abs(y[x == group] - action)
            return shares[x == group] @ np.where(r <= 3, r * r / 2, 3 * (r - 1.5))

        return optimize.minimize_scalar(risk, tol=1e-12).fun

    assert jxr.bayes_risk(loss, law).value == pytest.approx(sum(map(least, range(30))), rel=1e-12)


def test_infinite_losses_count_only_if_they_can_occur():
    def law(p):
        return laws.Finite([0, 0], [0, 1], [1 - p, p])

    def never(x):
        return 0.0

    loss = losses.LogLoss()
    assert jxr.population_risk(never, loss, law(0.0)).value == 0
    assert jxr.population_risk(never, loss, law(1e-60)).value == np.inf
    assert laws.Bernoulli(1 - 1e-12).nodes()[1][0] > 0
    with pytest.raises(ValueError, match="predictor's risk is infinite"):
        jxr.excess_risk(never, loss, law(0.5))
    values = jax.vmap(lambda p: jxr.excess_risk(never, loss, law(p)).value)(jnp.array([0.0, 0.5, 1.5]))
    np.testing.assert_array_equal(values, [0, np.nan, np.nan])


def test_smooth_and_kinked_integrals(float64):
    found = jxr.excess_risk(Partial(shifted, jnp.array(0.5)), losses.Logistic(), CLASSES)

    def divergence(x):
        return stats.entropy(stats.logistic.cdf([2 * x, -2 * x]), stats.logistic.cdf([x - 0.5, 0.5 - x]))

    assert not found.exact and 0 < found.error < 1e-13
    assert found.value == pytest.approx(normal_mean(divergence), abs=1e-13)
    found = jxr.bayes_risk(losses.Pinball(0.9), REGRESSION)
    assert abs(found.value - 0.5 * stats.norm.pdf(stats.norm.ppf(0.9))) <= found.error < 1e-4
    assert jxr.bayes_predictor(losses.Pinball(0.9), REGRESSION)(1.0) == pytest.approx(
        stats.norm.ppf(0.9, 3, 0.5)
    )


@pytest.mark.parametrize("law", [laws.Normal(0, 1), laws.Uniform(-2, 2)], ids=["normal", "uniform"])
def test_quadrature_owns_up_to_a_jump_that_it_was_not_told_of(law, float64):
    places = np.linspace(-1.9, 1.9, 200)
    found = jax.vmap(lambda t: jxr.conditional_risk(t, lambda a, y: 1.0 * (y < a), law))(places)
    truth = (stats.norm() if isinstance(law, laws.Normal) else stats.uniform(-2, 4)).cdf(places)
    assert np.mean(np.abs(found.value - truth) <= 2 * found.error) > 0.97
    assert found.error.max() < 3e-3


def draw_pairs(key, n):
    x, noise = jax.random.normal(key, (2, n))
    return x, (2 * x + 1 + noise / 2)


@pytest.mark.parametrize(
    ("loss", "law", "truth"),
    [(losses.ZeroOne(), CLASSES, mistakes(0.7)), (losses.Squared(), laws.Sampler(draw_pairs), 1.25 + 1.7**2)],
    ids=["stratified", "plain"],
)
def test_the_reported_error_is_the_real_one(loss, law, truth):
    def estimate(key):
        return jxr.population_risk(lambda x: x - 0.7, loss, law, key=key, draws=2048)

    found = jax.vmap(estimate)(jax.random.split(KEY, 400))
    scores = (found.value - truth) / found.error
    assert abs(scores.mean()) < 0.25 and 0.85 < scores.std() < 1.2


def test_derivatives_in_the_predictor_and_the_law(float64):
    def risk(params):
        slope, mean, sd = params
        law = laws.Joint(laws.Normal(mean, 1), lambda x: laws.Normal(x, sd))
        return jxr.population_risk(lambda x: slope * x, losses.Squared(), law).value

    # The risk is (slope − 1)² (mean² + 1) + sd².
    np.testing.assert_allclose(jax.grad(risk)(jnp.array([3.0, 0.5, 2.0])), [5, 4, 4], rtol=1e-12)

    def entropy(p):
        law = laws.Finite([0, 0, 1], [0, 1, 1], jnp.array([1 - p, p, 1]) / 2)
        return jxr.bayes_risk(losses.Logistic(), law).value

    assert jax.jacfwd(jax.grad(entropy))(0.25) == pytest.approx(-1 / (2 * 0.25 * 0.75))


def with_hidden_threshold(t):
    def kernel(x):
        mean = 1.0 * (x > t)
        return laws.Sampler(lambda key, n: mean + jax.random.normal(key, (n,)))

    return laws.Joint(laws.Normal(0, 1), kernel)


def with_threshold(t):
    return laws.Joint(laws.Normal(0, 1), lambda x: laws.Bernoulli(jnp.where(x > t, 0.9, 0.1)))


@pytest.mark.parametrize(
    "risk",
    [
        lambda t: jxr.population_risk(lambda x: x - t, losses.ZeroOne(), CLASSES),
        lambda t: jxr.population_risk(jnp.sin, losses.ZeroOne(), laws.Joint(laws.Normal(t, 1), coin)),
        lambda t: jxr.population_risk(lambda x: jnp.where(x > t, x, 0), losses.Squared(), CLASSES),
        lambda t: jxr.conditional_risk(t, lambda a, y: 1.0 * (y < a), laws.Normal(0, 1)),
        lambda t: jxr.bayes_risk(losses.Squared(), with_threshold(t)),
        lambda t: jxr.conditional_risk(
            0.0, losses.Squared(), laws.Sampler(lambda key, n: jax.random.bernoulli(key, t, (n,))), key=KEY
        ),
        lambda t: jxr.population_risk(
            lambda x: jnp.where(x > 0, x + 1, 0), losses.Squared(), laws.Joint(laws.Normal(t, 1), coin)
        ),
        lambda t: jxr.population_risk(jnp.sin, losses.Squared(), with_hidden_threshold(t), key=KEY),
        lambda t: jxr.population_risk(
            lambda x: 0.0,
            lambda a, y: 1.0 * (y < a),
            laws.Joint(laws.Normal(0, 1), lambda x: laws.Discrete(jnp.stack([x, x + t]), [0.5, 0.5])),
        ),
    ],
    ids=[
        "predictor",
        "marginal",
        "threshold",
        "own loss",
        "kernel",
        "sampler",
        "branches",
        "hidden",
        "points",
    ],
)
def test_a_derivative_that_moves_a_jump_is_refused(risk):
    with pytest.raises(ValueError, match="jumps"):
        jax.eval_shape(jax.grad(lambda t: risk(t).value), 0.5)


@pytest.mark.parametrize(
    ("function", "derivatives"),
    [
        (lambda x, t: jnp.where(x > t, x + t, x), 0),
        (lambda x, t: (x > t) * x * t, 0),
        (lambda x, t: jnp.where(jnp.abs(x - t) < 1e-3, x + t, x), 0),
        (lambda x, t: jnp.where(x > 1e6, x + 1, x), 0),
        (lambda x, t: jnp.where(t == 1, jnp.where(x > t, x + t, x), 0), 0),
        (lambda x, t: x * (jax.nn.relu(x - t) == 0), 0),
        (lambda x, t: x * (x == jnp.stack([x, t]).max()), 0),
        (lambda x, t: x % t, 0),
        (lambda x, t: jnp.where(x > t, x, t), 1),
        (lambda x, t: jax.nn.leaky_relu(x * t), 1),
        (lambda x, t: jax.nn.relu(x - t), 1),
        (lambda x, t: losses.Pinball(0.3)(x, t), 1),
        (lambda x, t: jax.nn.softplus(x * t), 2),
        (lambda x, t: jax.nn.log_softmax(jnp.stack([x, t])), 2),
        (lambda x, t: jax.scipy.stats.norm.cdf(x * t), 2),
        (lambda x, t: jnp.where(jnp.abs(x) < 0.1, x * x / 2, 0.1 * jnp.abs(x) - 0.005), 2),
    ],
)
def test_a_switch_allows_as_many_derivatives_as_its_pieces_share(function, derivatives):
    def guarded(t):
        return t * t + jump_guard(lambda x: function(x, t), (t + jnp.zeros(1),), (True,))

    for order, derivative in enumerate([jax.grad(guarded), jax.hessian(guarded)][: derivatives + 1]):
        with (
            pytest.raises(ValueError, match=("jumps", "kink")[order])
            if order == derivatives
            else nullcontext()
        ):
            jax.eval_shape(derivative, 0.5)


def test_draws_give_no_derivative_in_a_probability_of_zero():
    def slopes(p):
        def risk(p):
            found = (
                jxr.conditional_risk(0.0, losses.Squared(), law, key=KEY, draws=4096).value
                for law in (laws.Categorical(p), laws.Bernoulli(p[2]))
            )
            return jnp.stack(list(found))

        return jax.jacfwd(risk)(p), jax.jacrev(risk)(p)

    for found in jax.jit(slopes)(jnp.array([0.5, 0.5, 0.0])):
        np.testing.assert_allclose(found, [[-0.5, 0.5, np.nan], [0, 0, np.nan]], atol=0.02)


class Outside(losses.Loss):
    indicator = True

    def value(self, action, label):
        return jnp.where(jnp.abs(action - label) > 1, 1.0, 0.0)

    def bayes_action(self, labels, weights):
        return labels[jnp.argmax(weights)]


def test_an_indicator_of_ones_own_is_stepwise_everywhere():
    def least(p):
        law = laws.Joint(laws.Normal(0, 1), lambda x: laws.Discrete([0.0, 5.0], jnp.stack([p, 1 - p])))
        return jxr.bayes_risk(Outside(), law).value

    with pytest.raises(ValueError, match="kink"):
        jax.eval_shape(jax.hessian(least), 0.3)
    with pytest.raises(ValueError, match="flat or jumps"):
        jxr.fit_linear(Outside(), [[0.0]], [0.0])
    with pytest.raises(ValueError, match="flat or jumps"):
        jxr.fit_model(jxr.Linear([0.0]), Outside(), [[0.0]], [0.0])


def test_a_kink_of_ones_own_refuses_a_second_derivative():
    def risk(a):
        return jxr.conditional_risk(a, lambda a, y: jnp.abs(a - y), laws.Normal(0, 1)).value

    with pytest.raises(ValueError, match="kink"):
        jax.eval_shape(jax.hessian(risk), 0.5)


@pytest.mark.slow
def test_the_error_covers_actions_that_are_fitted_to_draws():
    law = laws.Joint(
        laws.Normal(0, 1), lambda x: laws.Sampler(lambda key, n: x + jax.random.normal(key, (n,)))
    )

    def excess(key):
        return jxr.excess_risk(lambda x: x, losses.Squared(), law, key=key, draws=8192)

    found = jax.lax.map(excess, jax.random.split(KEY, 20))
    assert 0.4 < np.sqrt(np.mean((found.value / found.error) ** 2)) < 1.2


def test_a_kink_allows_one_derivative_and_a_fixed_jump_any():
    def kinked(a):
        return jxr.conditional_risk(a, losses.Absolute(), laws.Normal(0, 1)).value

    assert jax.grad(kinked)(0.5) == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=2e-3)
    with pytest.raises(ValueError, match="kink"):
        jax.eval_shape(jax.hessian(kinked), 0.5)

    def wrong(p):
        law = laws.Joint(laws.Normal(0, 1), lambda x: laws.Bernoulli(p))
        return jxr.population_risk(lambda x: x - 1, losses.ZeroOne(), law).value

    assert jax.grad(wrong)(0.3) == pytest.approx(2 * stats.norm.cdf(1) - 1, abs=1e-3)


def test_an_ensemble_and_the_three_terms():
    places = np.array([-1.0, 0.2, 0.9])
    ensemble, loss = Partial(shifted, jnp.asarray(places)), losses.ZeroOne()
    x, y = np.array([-0.5, 0.5, 0.6, 2.0]), np.array([0, 0, 0, 1])
    true, seen = np.array([mistakes(t) for t in places]), np.array([0.75, 0.5, 0])
    assert jxr.bayes_predictor(loss, CLASSES, ensemble=ensemble).args[0] == np.float32(0.2)
    parts = jxr.decompose_excess_risk(ensemble, loss, CLASSES, x, y)
    assert (parts.index, parts.best_index) == (2, 1)
    np.testing.assert_allclose(parts.terms, [true[2], -0.5, 0.5 - true[1]], atol=2e-4)
    assert parts.uniform_deviation == pytest.approx(np.abs(true - seen).max(), abs=2e-4)
    found = jxr.excess_risk(jxr.member(ensemble, 2), loss, CLASSES, ensemble=ensemble)
    assert abs(found.value - (true[2] - true[1])) < 4 * found.error
    assert found.value == pytest.approx(float(parts.excess), abs=1e-6)


def test_new_values_do_not_recompile():
    traces = []

    def square(x):
        traces.append(x)
        return -x * x

    jxr.population_risk(square, losses.NegativeLogDensity(), laws.Normal(0, 1))
    traces.clear()
    assert jxr.population_risk(square, losses.NegativeLogDensity(), laws.Normal(1, 2)).value == pytest.approx(
        5
    )
    assert not traces


def test_requests_that_cannot_be_met():
    with pytest.raises(ValueError, match="needs a key"):
        jxr.population_risk(jnp.sin, losses.Squared(), laws.Sampler(draw_pairs))
    with pytest.raises(ValueError, match="no Bayes action"):
        jxr.bayes_predictor(lambda a, y: (a - y) ** 4, REGRESSION)
    with pytest.raises(ValueError, match="label's law given x"):
        jxr.bayes_risk(losses.Squared(), laws.Sampler(draw_pairs), key=KEY)
    with pytest.raises(ValueError, match="holds 2 in row 2"):
        jxr.population_risk(jxr.Linear([1.0]), losses.Logistic(), FINITE)
    with pytest.raises(TypeError, match="Sampler"):
        jxr.population_risk(jnp.sin, losses.Squared(), stats.norm())
