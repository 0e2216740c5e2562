"""The named solvers, step for step against the textbook in NumPy."""

import jax
import numpy as np
import pytest

import jaxrisk as jxr
from jaxrisk.solvers import GradientDescent, QuadraticBound
from tests.fitting import reference
from tests.fitting.reference import check_gap, fit
from tests.fitting.samples import plain

CURVATURES = {
    "logistic": 0.25,
    "squared": 2.0,
    "outputs": 2.0,
    "huber": 1.0,
    "squared_hinge": 2.0,
    "softmax": 0.5,
}


def lopsided(name, offset=False, **fields):
    """Columns that standardizing would change."""
    case = plain(name, 1, offset=offset)
    return case.replace(x=case.x * [1, 3, 0.5, 1] + [2, 0, -1, 0], **fields).astype(np.float64)


def deficient(name):
    case = lopsided(name)
    return case.replace(x=np.c_[case.x[:, :2], 3 * case.x[:, 0] + 1, np.full(len(case.x), 7.0)])


STRENGTHS = np.array([0.1, 0.0, 0.02, 0.3])
BOX = {"lower": np.array([-np.inf, -0.1, 0.05, -1]), "upper": np.array([np.inf, 0.1, 1, 0.0])}
CASES = {
    "logistic": lopsided("logistic"),
    "deficient": deficient("logistic"),
    "ridge": lopsided("logistic", True, kinds="l2", l2=STRENGTHS),
    "softmax": lopsided("softmax", True, kinds="l2", l2=STRENGTHS),
    "outputs": deficient("outputs"),
    "proximal": lopsided("huber", kinds="net+box", l1=STRENGTHS, l2=STRENGTHS[::-1], **BOX),
}


class Textbook:
    """The objective as a function of θ, with the intercept last."""

    def __init__(self, case):
        self.case = case = case.kept()
        self.x = np.c_[case.x, np.ones(len(case.x))]
        self.l1, self.l2, self.lower, self.upper = (
            np.r_[np.broadcast_to(value, case.x.shape[1]), last]
            for value, last in zip(
                (case.l1, case.l2, case.lower, case.upper), (0, 0, -np.inf, np.inf), strict=True
            )
        )
        self.gram = self.x.T * case.weights @ self.x
        self.start = np.clip(np.zeros((*case.shape, len(self.gram))), self.lower, self.upper)

    def gradient(self, params):
        slopes = reference.losses_and_slopes(self.case, self.x @ params.T + self.case.offset)[1]
        return slopes.T * self.case.weights @ self.x + 2 * self.l2 * params

    def descend(self, params, lipschitz=None):
        lipschitz = (
            lipschitz or CURVATURES[self.case.name] * np.linalg.eigvalsh(self.gram)[-1] + 2 * self.l2.max()
        )
        moved = params - self.gradient(params) / lipschitz
        return np.clip(
            np.sign(moved) * np.maximum(np.abs(moved) - self.l1 / lipschitz, 0), self.lower, self.upper
        )

    def majorize(self, params, bound=None):
        outputs = np.eye(params.size // len(self.gram))
        coupling = outputs - 1 / len(outputs) if self.case.name == "softmax" else outputs
        bound = np.kron(coupling, CURVATURES[self.case.name] * self.gram) if bound is None else bound
        bound, gradient = bound + np.kron(outputs, np.diag(2 * self.l2)), self.gradient(params).ravel()
        if "box" not in self.case.kinds:
            return params - (np.linalg.pinv(bound, rcond=1e-12) @ gradient).reshape(params.shape)
        goal = params.copy()
        for j in list(range(len(params))) * 2000:
            moved = goal[j] - (gradient[j] + bound[j] @ (goal - params)) / bound[j, j]
            shrunk = np.sign(moved) * max(abs(moved) - self.l1[j] / bound[j, j], 0)
            goal[j] = min(max(shrunk, self.lower[j]), self.upper[j])
        return goal

    def iterates(self, step, count, start=None):
        found = [self.start if start is None else start]
        for _ in range(count):
            found.append(step(found[-1]))
        return found

    def objective(self, params):
        return float(reference.objective(self.case, params[..., :-1], params[..., -1]))


def parameters(result):
    return np.concatenate([result.predictor.coef, result.predictor.intercept[..., None]], axis=-1)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("solver", "method"), [(GradientDescent, "descend"), (QuadraticBound, "majorize")])
def test_iterates_are_the_textbooks(name, solver, method):
    case, textbook = CASES[name], Textbook(CASES[name])
    best = reference.minimum(case)
    for steps, expected in enumerate(textbook.iterates(getattr(textbook, method), 6)):
        result = fit(case, solver=solver(), tol=0.0, max_steps=steps)
        np.testing.assert_allclose(parameters(result), expected, rtol=1e-9, atol=1e-12)
        assert result.steps == steps
        check_gap(case, result, best)


@pytest.mark.parametrize(("solver", "method"), [(GradientDescent, "descend"), (QuadraticBound, "majorize")])
def test_history_from_a_given_start(solver, method):
    case, textbook = CASES["ridge"], Textbook(CASES["ridge"])
    start = np.array([0.5, -1.0, 2.0, 0.0, -1.0])
    options = {
        "solver": solver(),
        "init": jxr.Linear(start[:-1], start[-1]),
        "max_steps": 200,
        "history": True,
    }
    expected = [
        textbook.objective(params) for params in textbook.iterates(getattr(textbook, method), 200, start)
    ]
    np.testing.assert_allclose(fit(case, tol=0.0, **options).history, expected, rtol=1e-11)

    result, best, null = (
        fit(case, tol=1e-2, **options),
        reference.minimum(case),
        reference.null_objective(case),
    )
    assert result.status == jxr.Status.OK and 0 < result.steps < 200 and result.gap <= 1e-2 * null
    np.testing.assert_allclose(result.history, expected[: result.steps + 1], rtol=1e-11)
    check_gap(case, result, best)


def test_given_constants_are_used():
    case, textbook = CASES["ridge"], Textbook(CASES["ridge"])
    bound = textbook.gram + np.diag([1.0, 2, 3, 4, 5])
    for solver, step in [
        (GradientDescent(20.0), lambda params: textbook.descend(params, 20.0)),
        (QuadraticBound(np.roll(bound, 1, axis=(0, 1))), lambda params: textbook.majorize(params, bound)),
    ]:
        result = fit(case, solver=solver, tol=0.0, max_steps=4)
        np.testing.assert_allclose(parameters(result), textbook.iterates(step, 4)[-1], rtol=1e-10)


def test_a_constant_that_is_no_bound_stalls_without_a_rise():
    case = CASES["ridge"]
    result = fit(case, solver=GradientDescent(0.01))
    assert result.status == jxr.Status.STALLED and result.steps == 0 and not result.predictor.coef.any()
    check_gap(case, result, reference.minimum(case))


@pytest.mark.parametrize("history", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_that_overflow_go_back_to_the_best_point(history):
    case = CASES["ridge"]
    result = fit(case, solver=GradientDescent(0.01), tol=0.0, max_steps=200, history=history)
    assert result.status == jxr.Status.STALLED and result.steps == 0 and not parameters(result).any()
    check_gap(case, result, reference.minimum(case))


def test_backtracking_reaches_the_minimum_without_a_bound():
    case = lopsided("poisson")
    reference.check(case, fit(case, solver=GradientDescent(), history=True))


@pytest.mark.slow
def test_separated_data_are_not_called_ok():
    case = CASES["logistic"]
    case = case.replace(y=1.0 * (case.x[:, 0] > 2))
    result = fit(case, solver=QuadraticBound(), tol=0.05)
    assert result.status == jxr.Status.NOT_ATTAINED
    check_gap(case, result, 0.0)
    reference.check_direction(case, result.direction)
    assert fit(case, solver=QuadraticBound(), max_steps=50).status == jxr.Status.MAX_STEPS


def test_traced_history_is_padded_with_its_last_value():
    case = plain("squared").astype(np.float32)
    textbook = Textbook(case)

    def solve(x, tol):
        options = {"solver": GradientDescent(), "tol": tol, "max_steps": 50, "history": True}
        return jxr.fit_linear(case.loss, x, case.y, weights=case.weights, **options)

    result = jax.jit(solve)(case.x, 1e-3)
    expected = [
        textbook.objective(params) for params in textbook.iterates(textbook.descend, int(result.steps))
    ]
    assert result.status == jxr.Status.OK and 0 < result.steps < 50
    np.testing.assert_allclose(result.history, np.pad(expected, (0, 51 - len(expected)), "edge"), rtol=1e-5)
