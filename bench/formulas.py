"""What a user would write in plain JAX, or with SciPy, in place of each public function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.stats
from jax import lax
from jax.scipy.special import betainc, logsumexp

ALPHA = 0.05


def actions(linear, x):
    return x @ linear.coef + linear.intercept


def logistic(margins, y):
    return jnp.logaddexp(0, margins) - y * margins


def losses(linear, x, y):
    return logistic(actions(linear, x), y)


def risk(linear, x, y, weights=None):
    return jnp.average(losses(linear, x, y), weights=weights)


def risks(ensemble, x, y, weights=None):
    return jax.vmap(lambda linear: risk(linear, x, y, weights))(ensemble)


def errors(ensemble, x, y):
    """The 0-1 losses, shaped (members, rows)."""
    return jax.vmap(lambda linear: ((actions(linear, x) > 0) != y).astype(x.dtype))(ensemble)


def member(ensemble, index):
    return jax.tree.map(lambda leaf: leaf[index], ensemble)


def selection(ensemble, scores):
    index = scores.argmin()
    return index, member(ensemble, index), scores[index]


def tail_mean(values, level):
    mass = (1 - level) * len(values)
    worst = lax.top_k(values, int(mass) + 1)[0]
    return (worst[:-1].sum() + mass % 1 * worst[-1]) / mass


def _bisected(is_below, like):
    """Where in (0, 1) `is_below` turns false, to as many bits as the floats of `like` have."""

    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    return lax.fori_loop(0, jnp.finfo(like.dtype).nmant, halve, (0 * like, 0 * like + 1))[0]


def clopper_pearson(zeros_and_ones):
    """The exact intervals of each row, which hold together."""
    ones, count = zeros_and_ones.sum(axis=1), zeros_and_ones.shape[1]
    seen = jnp.stack([ones, count - ones])
    ends = _bisected(lambda p: betainc(seen, count - seen + 1, p) < ALPHA / 2 / len(ones), seen)
    return ends[0], 1 - ends[1]


def host_clopper_pearson(ensemble, x, y):
    ones = (y != (x @ np.asarray(ensemble.coef).T + np.asarray(ensemble.intercept) > 0).T).sum(axis=-1)
    seen = np.stack([ones, len(x) - ones])
    ends = scipy.stats.beta.ppf(ALPHA / 2 / ones.size, seen, len(x) - seen + 1)
    return ends[0], 1 - ends[1]


def betting(values):
    """The means at which a mixture of constant bets, on values in [0, 1], wins 2 / α times its stake."""
    both, stakes = jnp.stack([values, 1 - values]), (0.9 * 0.6 ** np.arange(16)).astype(values.dtype)

    def is_rejected(means):
        gains = jnp.log1p(stakes[:, None, None] * (both / means[:, None] - 1)[None]).sum(axis=-1)
        return logsumexp(gains, axis=0) > np.log(len(stakes) * 2 / ALPHA)

    ends = _bisected(is_rejected, both[:, 0])
    return ends[0], 1 - ends[1]


def bernstein(values):
    evidence, count = float(np.log(4 / ALPHA)), len(values)
    margin = jnp.sqrt(2 * values.var(ddof=1) * evidence / count) + 7 * evidence / (3 * (count - 1))
    return jnp.maximum(values.mean() - margin, 0), jnp.minimum(values.mean() + margin, 1)


def sign_tests(zeros_and_ones):
    """Which rows Holm's procedure keeps, by sign tests against the row of least mean."""
    differences = zeros_and_ones - zeros_and_ones[zeros_and_ones.sum(axis=1).argmin()][None]
    worse, better = (differences > 0).sum(axis=1), (differences < 0).sum(axis=1)
    chances = jnp.where(worse > better, betainc(worse, better + 1, jnp.asarray(0.5, differences.dtype)), 1)
    order, count = chances.argsort(), len(chances)
    passed = chances[order] > ALPHA / ((count - jnp.arange(count)) * (count - 1))
    return jnp.zeros(count, bool).at[order].set(passed.cumsum() > 0)


def _curvature(params, strength, x, y, weights=1.0):
    """The design, with the intercept first, the probabilities, and the objective's gradient and Hessian."""
    design = jnp.pad(x, ((0, 0), (1, 0)), constant_values=1)
    ridge = 2 * strength * (jnp.arange(len(params)) > 0)
    chances = jax.nn.sigmoid(design @ params)
    hessian = (design.T * (weights * chances * (1 - chances))) @ design / len(x) + jnp.diag(ridge)
    return design, chances, (weights * (chances - y)) @ design / len(x) + ridge * params, hessian


def _solve(matrix, right):
    return jax.scipy.linalg.solve(matrix, right, assume_a="pos")


def minimizer(params, strength, x, y, weights=1.0):
    """`params`, with the derivatives of the logistic fit that they are."""
    fixed = lax.stop_gradient(params)
    hessian = lax.stop_gradient(_curvature(fixed, strength, x, y, weights)[3])
    return lax.custom_root(
        lambda params: _curvature(params, strength, x, y, weights)[2],
        fixed,
        lambda _, start: start,
        lambda _, right: _solve(hessian, right),
    )


def newton(strength, x, y, weights=1.0):
    """A logistic fit, by steps until the decrement shows that the default tolerance is met."""

    def step(state):
        *_, gradient, hessian = _curvature(state[0], lax.stop_gradient(strength), x, y, weights)
        move = _solve(hessian, gradient)
        return state[0] - move, move @ gradient, state[2] + 1

    tol, start = 1e-10 if x.dtype == np.float64 else 1e-5, jnp.zeros(x.shape[1] + 1, x.dtype)
    params = lax.while_loop(lambda s: (s[1] > tol**0.5) & (s[2] < 50), step, (start, jnp.inf, 0))[0]
    return minimizer(params, strength, x, y, weights)


def ridge(strength, x, y):
    centered = x - x.mean(axis=0)
    gram = centered.T @ centered / len(x) + strength * jnp.eye(x.shape[1], dtype=x.dtype)
    return _solve(gram, y @ centered / len(x))


def _at_fit(linear, strength, x, y):
    params = minimizer(jnp.append(linear.intercept, linear.coef), strength, x, y)
    design, chances, _, hessian = _curvature(params, strength, x, y)
    return params, design, chances, _solve(hessian, jnp.eye(len(params), dtype=x.dtype))


def sandwich(linear, strength, x, y):
    _, design, chances, inverse = _at_fit(linear, strength, x, y)
    return inverse @ ((design.T * (chances - y) ** 2) @ design) @ inverse / len(x) / len(x)


def influence(linear, strength, x, y):
    _, design, chances, inverse = _at_fit(linear, strength, x, y)
    return ((chances - y) @ design / len(x) - design * (chances - y)[:, None]) @ inverse / len(x)


def leave_one_out(linear, strength, x, y):
    params, design, chances, inverse = _at_fit(linear, strength, x, y)
    reach = ((design @ inverse) * design).sum(axis=1) / len(x)
    return logistic(design @ params + reach * (chances - y) / (1 - chances * (1 - chances) * reach), y).mean()


def objective(params, strength, x, y):
    """The penalized logistic risk, with the intercept first."""
    return logistic(x @ params[1:] + params[0], y).mean() + strength * params[1:] @ params[1:]


def lbfgs(strength, x, y):
    """Optax's minimizer of `objective`."""
    solver, tol = optax.lbfgs(), 1e-7 if x.dtype == np.float64 else 1e-4

    def function(params):
        return objective(params, lax.stop_gradient(strength), x, y)

    def step(carry):
        value, grad = optax.value_and_grad_from_state(function)(carry[0], state=carry[1])
        updates, state = solver.update(grad, carry[1], carry[0], value=value, grad=grad, value_fn=function)
        return carry[0] + updates, state, jnp.linalg.norm(grad), carry[3] + 1

    start = jnp.zeros(x.shape[1] + 1, x.dtype)
    carry = start, solver.init(start), jnp.asarray(jnp.inf, x.dtype), 0
    return minimizer(lax.while_loop(lambda c: (c[2] > tol) & (c[3] < 1000), step, carry)[0], strength, x, y)
