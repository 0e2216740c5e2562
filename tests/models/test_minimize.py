"""`minimize`, the named solvers' own steps, and derivatives of a minimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrisk as jxr
from jaxrisk import Status
from jaxrisk.solvers import MM, GradientDescent, Optax, QuadraticBound

HESSIAN, CENTER = np.array([[2.0, 1.0], [1.0, 4.0]]), np.array([1.0, -2.0])
SHAPES = {
    "far": (lambda p: jnp.cosh(p).sum(), [40, -3], [0, 0]),
    "flat": (lambda p: (p**4).sum(), [1, 1], [0, 0]),
    "wall": (lambda p: jnp.where(p > 0, 100 * p - jnp.log(p), jnp.inf).sum(), [5, 1], [0.01, 0.01]),
    "kink": (lambda p: jnp.abs(p[0] - 2) + 3 * jnp.abs(p[0] + p[1] - 0.3), [0, 0], [2, -1.7]),
    "valley": (lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2, [-1.2, 1], [1, 1]),
    "endless": (lambda p: -p.sum(), [0, 0], None),
    "fading": (lambda p: jnp.exp(-p.sum()), [0, 0], None),
}


def shaped(params, number, scale, shift):
    return scale * jax.lax.switch(number, [shape[0] for shape in SHAPES.values()], params) + shift


def solved(name, start=None, scale=1.0, shift=0.0):
    args = np.int32(list(SHAPES).index(name)), scale, shift
    return jxr.minimize(shaped, SHAPES[name][1] if start is None else start, args=args)


def bowl(params, center):
    return (params - center) @ HESSIAN @ (params - center) / 2


def test_ok_means_stationary_at_any_scale(dtype):
    for name, (_, _, expected) in SHAPES.items():
        for scale in (1e-15, 1.0, 1e15):
            if expected is None:
                with pytest.warns(jxr.RiskWarning, match="STALLED"):
                    solved(name, scale=scale)
            else:
                solution = solved(name, scale=scale)
                np.testing.assert_allclose(solution.params, expected, atol=10 * np.finfo(dtype).eps ** 0.5)
                # From a start this near 0, a fourth power underflows before it can fall.
                assert name == "flat" or solved(name, solution.params, scale).status == Status.OK
    np.testing.assert_allclose(solved("valley", shift=1e6).params, 1, atol=1e-2)


@pytest.mark.slow
def test_a_direction_that_the_hessian_loses_in_rounding_is_not_flat():
    t = np.linspace(-1, 1, 50, dtype=np.float32)
    with pytest.warns(jxr.RiskWarning, match="STALLED"):
        jxr.minimize(lambda p: jnp.mean((p[0] * (t + 1e6) + p[1] - t) ** 2), [0, 0])


@pytest.mark.parametrize("columns", [2, 40])
@pytest.mark.slow
def test_a_column_far_from_0_is_found_in_a_closure_but_labels_may_lie_there(columns):
    z = np.random.default_rng(0).normal(size=(200, columns)).astype(np.float32)
    far = z + np.float32(3e5) * (np.arange(columns) == 0)[None]

    @jax.jit
    def logistic(params):
        return jnp.logaddexp(0, -np.sign(z[:, 0] + z[:, 1]) * (far @ params[1:] + params[0])).mean()

    with pytest.warns(jxr.RiskWarning, match="Subtract its mean.*STALLED"):
        jxr.minimize(logistic, jnp.zeros(columns + 1))
    mean = jxr.minimize(lambda p, y: jnp.mean((p[None] - y) ** 2), jnp.zeros(columns), args=(far,))
    assert mean.status == Status.OK
    np.testing.assert_allclose(mean.params, far.mean(axis=0, dtype=float), rtol=1e-6, atol=0.1)


@pytest.mark.slow
def test_keys_and_dates_in_args_are_no_columns():
    def objective(params, key, dates, _):
        targets = 3 + 0 * jax.random.normal(key, dates.shape)
        return jnp.where(dates > 20240110, (params.sum() - targets) ** 2, 0).mean()

    args = jax.random.key(0), 20240101 + np.arange(30), (np.zeros(0), np.ones(3, bool))
    assert abs(jxr.minimize(objective, [0, 0], args=args).params.sum() - 3) < 1e-2


def test_bad_starts():
    with pytest.warns(jxr.RiskWarning, match="INFINITE"):
        assert solved("wall", [-1, 1]).params.tolist() == [-1, 1]
    with pytest.raises(ValueError, match="NaN"):
        solved("valley", [np.nan, 1])
    with pytest.raises(ValueError, match="one real number"):
        jxr.minimize(lambda p: p, [1.0, 2.0])
    with pytest.raises(TypeError, match="Wrap it"):
        jxr.minimize(bowl, [0, 0], args=(CENTER,), solver=optax.sgd(0.1))


@pytest.mark.slow
def test_many_parameters_in_unlike_units(float64):
    units = np.logspace(-4, 4, 40)

    def chain(params):
        return jnp.sum((params * units - 1) ** 2) + jnp.sum(jnp.diff(params * units) ** 2)

    np.testing.assert_allclose(jxr.minimize(chain, np.zeros(40)).params * units, 1, atol=1e-5)


@pytest.mark.parametrize(
    ("solver", "inverse"),
    [
        (GradientDescent(5.0), np.eye(2) / 5),
        (QuadraticBound(np.diag([3.0, 5.0])), np.diag([1 / 3, 1 / 5])),
        (Optax(optax.sgd(0.1)), np.eye(2) / 10),
        (MM(lambda p, center: p - HESSIAN @ (p - center) / 6), np.eye(2) / 6),
    ],
    ids=lambda value: type(value).__name__,
)
def test_steps_are_the_textbooks_in_any_loop(solver, inverse):
    path = [CENTER - np.linalg.matrix_power(np.eye(2) - inverse @ HESSIAN, k) @ CENTER for k in range(4)]
    solution = jxr.minimize(bowl, [0, 0], args=(CENTER,), solver=solver, tol=0, max_steps=3, history=True)
    np.testing.assert_allclose(solution.history, [bowl(params, CENTER) for params in path], rtol=1e-5)
    params, state = jnp.zeros(2), solver.init(bowl, jnp.zeros(2), (CENTER,))
    for expected in path[1:]:
        params, state = solver.step(bowl, params, (CENTER,), state)
        np.testing.assert_allclose(params, expected, atol=1e-6)


def test_a_false_majorizer_is_refused_and_a_small_step_is_no_convergence():
    def overshoot(params, center, length):
        return params + length * (center - params)

    def objective(params, center, _):
        return bowl(params, center)

    for length in (2.5, 1e-12, 0.0, np.nan):
        with pytest.warns(jxr.RiskWarning, match="STALLED"):
            solution = jxr.minimize(objective, [3, 3], args=(CENTER, length), solver=MM(overshoot))
        assert solution.params.tolist() == [3, 3]
    solver, args = MM(overshoot), (CENTER, 2.5)
    params, state = solver.step(objective, [3, 3], args, solver.init(objective, [3, 3], args))
    assert params.tolist() == [3, 3] and state.status == Status.STALLED
    for center, status in ((1e30, Status.INFINITE), (np.nan, Status.INVALID)):
        assert solver.step(objective, [3, 3], (CENTER * center, 2.5), state)[1].status == status


def test_an_optimizer_backs_out_of_a_wall_and_keeps_its_best_on_diverging():
    solver = Optax(optax.sgd(0.5))

    def objective(params, steepness, wall):
        return jnp.where(params > wall, steepness * params**2, jnp.inf)

    assert abs(jxr.minimize(objective, 4.0, args=(1.5, -0.5), solver=solver).params) < 1e-4
    with pytest.warns(jxr.RiskWarning, match="diverged"):
        assert jxr.minimize(objective, 4.0, args=(30.0, -np.inf), solver=solver).params == 4


@pytest.mark.slow
def test_line_searches_find_the_minimum():
    for solver in (GradientDescent(), Optax(optax.lbfgs())):
        np.testing.assert_allclose(
            jxr.minimize(bowl, [0, 0], args=(CENTER,), solver=solver).params, CENTER, 1e-3
        )


def test_derivatives_reach_a_closure_and_are_nan_without_a_minimizer(float64):
    def logarithm(number):
        return jxr.minimize(lambda p: jnp.exp(p) - number * p, 0.0, max_steps=30).params

    first, second = jax.jit(jax.vmap(jax.value_and_grad(jax.jacfwd(logarithm))))(jnp.array([2.0, -1.0]))
    np.testing.assert_allclose([first, second], [[0.5, np.nan], [-0.25, np.nan]], rtol=1e-10)


@pytest.mark.slow
def test_only_the_objective_has_a_derivative_where_minimizers_tie():
    def results(number):
        solution = jxr.minimize(lambda p, a: (p.prod() - a) ** 2 + a**2, [1.0, 1.5], args=(number,))
        return solution.objective, solution.params

    objective, params = jax.jit(jax.jacrev(results))(3.0)
    assert objective == pytest.approx(6, rel=1e-4) and np.isnan(params).all()
