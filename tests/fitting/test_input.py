"""Bad input, refusals and warnings."""

import jax
import numpy as np
import pytest

import jaxrisk as jxr
from jaxrisk import losses, penalties, solvers
from tests.fitting.reference import check_gap, fit, minimum
from tests.fitting.samples import COLUMNS, ROWS, plain

CASE = plain("logistic")
X, Y, ONES = CASE.x, CASE.y, np.ones(ROWS)


def changed(array, value, row=5):
    array = np.array(array)
    array[(row, 2)[: array.ndim]] = value
    return array


def call(loss=CASE.loss, x=X, y=Y, weights=ONES, **options):
    return jxr.fit_linear(loss, x, y, weights=weights, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loss": losses.Logistic}, TypeError, "pass an instance"),
        ({"loss": "logistic"}, TypeError, "loss must be callable"),
        ({"loss": losses.ZeroOne()}, ValueError, "Fit Logistic, Hinge or Softmax"),
        ({"loss": losses.Cost(np.eye(2))}, ValueError, "with weights for any costs"),
        ({"loss": losses.LogLoss()}, ValueError, "Use Logistic or Softmax"),
        ({"loss": losses.NegativeLogDensity(), "y": None}, ValueError, "takes log densities"),
        ({"loss": lambda a, y: a, "y": {"first": Y}}, TypeError, "y to be one array"),
        ({"x": X[:, 0]}, ValueError, r"x\[:, None\]"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "no rows"),
        ({"x": X.astype(str)}, TypeError, "x holds text"),
        ({"x": X[:, :0], "intercept": False}, ValueError, "nothing to fit"),
        ({"y": Y[1:]}, ValueError, "x has 40 rows, but y has 39"),
        ({"y": None}, ValueError, "needs labels"),
        ({"y": X}, ValueError, "one number as a row's label"),
        ({"loss": losses.Squared(), "y": X.reshape(ROWS, 2, 2)}, ValueError, r"\(rows, outputs\)"),
        ({"weights": ONES[1:]}, ValueError, r"weights must have shape \(40,\)"),
        ({"offset": X}, ValueError, r"offset must have shape \(40,\)"),
        ({"loss": losses.Softmax(3), "offset": ONES}, ValueError, r"offset must have shape \(40, 3\)"),
        ({"penalty": 0.1}, TypeError, "penalty must be a penalty"),
        ({"penalty": penalties.L2}, TypeError, "penalty must be a penalty"),
        ({"penalty": penalties.L2([1.0, 2.0])}, ValueError, "2 entries, but there are 4 columns"),
        ({"intercept": 1.0}, TypeError, "intercept"),
        ({"solver": "lbfgs"}, TypeError, "solver must be None or an instance"),
        ({"solver": solvers.GradientDescent}, TypeError, "solver must be None or an instance"),
        ({"loss": losses.Hinge(), "solver": solvers.GradientDescent()}, ValueError, "Hinge has a kink"),
        ({"loss": losses.Hinge(), "penalty": lambda p: 0.0}, ValueError, "plain callable needs a smooth"),
        ({"loss": losses.Poisson(), "solver": solvers.QuadraticBound()}, ValueError, "needs a bound"),
        ({"solver": solvers.QuadraticBound(np.eye(4))}, ValueError, r"shape \(5, 5\)"),
        ({"init": np.zeros(4)}, TypeError, "init must be a jxr.Linear"),
        ({"init": jxr.Linear(np.zeros(3))}, ValueError, r"shape \(4,\)"),
        ({"init": jxr.Linear(np.full(4, np.nan))}, ValueError, "init holds NaN"),
        ({"init": jxr.Linear(np.zeros(4), 1.0), "intercept": False}, ValueError, "init has an intercept"),
        ({"tol": -1.0}, ValueError, "tol must be"),
        ({"tol": np.nan}, ValueError, "tol must be"),
        ({"max_steps": -1}, ValueError, "at least 0"),
        ({"max_steps": 2.5}, TypeError, "whole number"),
    ],
)
def test_mistakes_of_shape_type_and_setting(arguments, error, message):
    with pytest.raises(error, match=message):
        call(**arguments)


def test_mistakes_that_only_a_trace_can_make():
    with pytest.raises(ValueError, match=r"Softmax\(classes"):
        jax.jit(lambda y: call(losses.Softmax(), y=y))(Y)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda steps: call(max_steps=steps, history=True))(3)


@pytest.mark.parametrize(
    "make", [lambda: solvers.GradientDescent(0.0), lambda: solvers.QuadraticBound(-np.eye(5))]
)
def test_bad_constants_of_solvers(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize("name", ["logistic", "squared", "hinge", "softmax"])
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("x", np.nan, "x holds NaN in row 5, column 2"),
        ("x", -np.inf, "x holds -inf in row 5, column 2"),
        ("offset", np.nan, "offset holds NaN in row 5"),
        ("weights", -1.0, "row 5 has -1"),
        ("weights", np.inf, "row 5 has inf"),
        ("weights", np.nan, "row 5 has NaN"),
    ],
)
def test_bad_values_name_their_row(name, field, value, message):
    case = plain(name, offset=True).replace(kinds="l2", l2=np.ones(COLUMNS))
    with pytest.raises(ValueError, match=message):
        fit(case.replace(**{field: changed(getattr(case, field), value)}))
    with pytest.raises(ValueError, match="weights are all 0"):
        fit(case.replace(weights=0 * ONES))


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("logistic", 2.0, "y holds 2.0 in row 5"),
        ("logistic", -1.0, "mixes two codings"),
        ("hinge", 0.5, "y holds 0.5 in row 5"),
        ("softmax", 3, "y holds 3 in row 5"),
        ("softmax", -1, "y holds -1 in row 5"),
        ("poisson", -1.0, "y holds -1.0 in row 5"),
        ("gamma", 0.0, "y holds 0.0 in row 5"),
        ("squared", np.inf, "y holds inf in row 5"),
        ("pinball", np.nan, "y holds NaN in row 5"),
    ],
)
def test_bad_labels_name_their_row(name, label, message):
    case = plain(name)
    with pytest.raises(ValueError, match=message):
        fit(case.replace(y=changed(case.y, label)))


def test_a_class_must_be_whole():
    with pytest.raises(ValueError, match=r"y holds 1\.5 in row 5"):
        call(losses.Softmax(), y=changed(Y, 1.5))


def test_boxes_must_overlap():
    with pytest.raises(ValueError, match="no point in common"):
        call(penalty=penalties.Box(0, 1) + penalties.Box(2, 3))


@pytest.mark.parametrize("name", ["logistic", "hinge", "poisson"])
def test_an_infinite_offset_removes_a_row_or_makes_the_risk_infinite(name):
    case = plain(name, offset=True).replace(kinds="l2", l2=np.full(COLUMNS, 0.01))
    row = np.flatnonzero(case.y == 0)[0]
    harmless = case.replace(offset=changed(case.offset, -np.inf, row))
    result = fit(harmless)
    assert result.status == jxr.Status.OK
    far = case.replace(offset=changed(case.offset, -100.0, row))
    check_gap(far, result, minimum(far))
    result = fit(case.replace(offset=changed(case.offset, np.inf, row)))
    assert result.status == jxr.Status.INFINITE and result.objective == np.inf


def test_stopping_short_warns_once_with_the_remedy():
    with pytest.warns(
        jxr.RiskWarning, match=r"stopped after 1 steps?\. Raise max_steps.*MAX_STEPS"
    ) as caught:
        call(max_steps=1)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"loss": losses.Hinge(), "penalty": penalties.L2(1.0)},
        {"penalty": penalties.Box(0.0)},
        {"penalty": penalties.L2(changed(np.ones(5000), 0.0))},
    ],
)
def test_too_many_parameters_are_refused_with_the_remedy(arguments):
    with pytest.raises(ValueError, match=r"5,001 parameters.* smooth loss .* positive for every column"):
        call(x=np.zeros((ROWS, 5000)), **arguments)


def test_a_fit_too_large_for_memory_is_refused_at_once():
    with pytest.raises(ValueError, match=r"GB of working memory.* count from 0"):
        call(losses.Softmax(), y=changed(Y, 1e9), penalty=penalties.L2(1.0))
