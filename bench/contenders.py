"""Each contender as `fit(problem, tol) -> coef, intercept`, with the penalty converted to its own scale.

Imports are inside the functions, because no one environment holds every peer.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from bench import many
from bench.problem import QUANTILE

OURS = "jaxrisk"
NEWEST = "newest"
"""jaxrisk again, in an environment with another release of JAX."""
# The tolerance, or else the clock, must be what ends a fit.
MAX_STEPS = 1_000_000
# Enough to factor a singular Hessian, and too little to move the objective by a target of 1e-8.
VANISHING_L2 = 1e-13


def jaxrisk_arguments(problem):
    """Everything but `tol` for `jxr.fit_linear(**arguments)`."""
    import jaxrisk as jxr

    kind = getattr(jxr.losses, problem.loss.capitalize())
    strengths = ((jxr.penalties.L1, problem.l1), (jxr.penalties.L2, problem.l2))
    terms = [penalty(strength) for penalty, strength in strengths if strength]
    return {
        "loss": kind(QUANTILE) if problem.loss == "pinball" else kind(),
        "x": problem.x,
        "y": problem.y,
        "offset": problem.offset,
        "penalty": sum(terms) if terms else None,
    }


def _jaxrisk(problem, tol):
    import jaxrisk as jxr

    fit = jxr.fit_linear
    if problem.weights is not None:
        fit = partial(jxr.fit_batch, weights=problem.weights)
    if problem.scales is not None:
        fit = partial(jxr.fit_path, scales=problem.scales)
    predictor = fit(**jaxrisk_arguments(problem), tol=tol).predictor
    return np.asarray(predictor.coef), np.asarray(predictor.intercept)


def _fitted(model, x, y, **options):
    model.fit(x, y, **options)
    return model.coef_, model.intercept_


def _inverse_strength(problem):
    """C in C Σ loss + ‖w‖₁, or in C Σ loss + ‖w‖²/2."""
    strength = problem.l1 or 2 * problem.l2
    return 1 / (len(problem.y) * strength) if strength else np.inf


def _sklearn(problem, tol, *, solver, package="sklearn", **options):
    models = import_module(f"{package}.linear_model")
    options |= {"solver": solver, "tol": tol, "max_iter": MAX_STEPS}
    if problem.loss == "poisson":
        # It has no offset. Rates weighted by exposure give the same sum, divided by Σ exposure instead of n.
        exposure = np.exp(problem.offset)
        model = models.PoissonRegressor(alpha=2 * problem.l2 / exposure.mean(), **options)
        return _fitted(model, problem.x, problem.y / exposure, sample_weight=exposure)
    model = models.LogisticRegression(C=_inverse_strength(problem), l1_ratio=float(problem.l1 > 0), **options)
    return _fitted(model, problem.x, problem.y)


def _rescued(fit, problem, tol):
    """An unpenalized fit as an expert would ask for it: standardized, and with a vanishing ridge.

    On raw columns and without the ridge, Newton's methods meet a singular Hessian and give up.
    """
    mean, scale = problem.x.mean(axis=0), problem.x.std(axis=0)
    x = problem.x - mean
    x /= scale
    coef, intercept = fit(problem._replace(x=x, l2=VANISHING_L2), tol)
    return coef / scale, intercept - (coef / scale) @ mean


def _ridge(problem, tol, *, package):
    model = import_module(f"{package}.linear_model").Ridge(alpha=len(problem.y) * problem.l2)
    return _fitted(model, problem.x, problem.y)


def _lasso(problem, tol, *, precompute):
    from sklearn.linear_model import Lasso

    model = Lasso(alpha=problem.l1 / 2, precompute=precompute, tol=tol, max_iter=MAX_STEPS)
    return _fitted(model, problem.x, problem.y)


def _svc(problem, tol):
    from sklearn.svm import LinearSVC

    model = LinearSVC(loss="hinge", C=_inverse_strength(problem), tol=tol, max_iter=MAX_STEPS, random_state=0)
    return _fitted(model, problem.x, problem.y)


def _rehline(problem, tol):
    from rehline import plq_Ridge_Classifier

    # Like liblinear it penalizes the intercept, but at this strength the harm is far below the target.
    model = plq_Ridge_Classifier({"name": "svm"}, C=_inverse_strength(problem), tol=tol, max_iter=MAX_STEPS)
    return _fitted(model, problem.x, problem.y)


def _glum(problem, tol):
    from glum import GeneralizedLinearRegressor

    # It minimizes half the deviance, which is our loss except for least squares.
    families = {"squared": ("normal", 0.5), "logistic": ("binomial", 1), "poisson": ("poisson", 1)}
    family, scale = families[problem.loss]
    strength = problem.l1 + 2 * problem.l2
    model = GeneralizedLinearRegressor(
        family=family,
        alpha=scale * strength,
        l1_ratio=problem.l1 / strength if strength else 0,
        gradient_tol=tol,
        max_iter=1_000,
    )
    return _fitted(model, problem.x, problem.y, offset=problem.offset)


def _skglm(problem, tol):
    from skglm import Lasso, SparseLogisticRegression

    if problem.l2:
        model = SparseLogisticRegression(alpha=2 * problem.l2, l1_ratio=0.0, tol=tol)
        return _fitted(model, problem.x, problem.y)
    if problem.loss == "squared":
        return _fitted(Lasso(alpha=problem.l1 / 2, tol=tol), problem.x, problem.y)
    return _fitted(SparseLogisticRegression(alpha=problem.l1, tol=tol), problem.x, problem.y)


def _with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def _highs(problem, tol, *, method):
    from scipy.optimize import linprog

    # The dual has a constraint per column, not per row, so it beats the primal that QuantileRegressor poses.
    design = _with_ones(problem.x).T
    solution = linprog(
        -problem.y,
        A_eq=design,
        b_eq=np.zeros(len(design)),
        bounds=(QUANTILE - 1, QUANTILE),
        method=method,
        options={"presolve": False},
    )
    params = -solution.eqlin.marginals
    return params[:-1], params[-1]


def _statsmodels(problem, tol):
    from statsmodels.regression.quantile_regression import QuantReg

    params = QuantReg(problem.y, _with_ones(problem.x)).fit(QUANTILE, p_tol=tol, max_iter=MAX_STEPS).params
    return params[:-1], params[-1]


@cache
def _optax_softmax(classes):
    """L-BFGS in one compiled loop, until a step lowers the objective by less than `tol` of it."""
    import jax
    import jax.numpy as jnp
    import optax

    @jax.jit
    def solve(x, y, l2, tol):
        def objective(params):
            coef, intercept = params
            losses = optax.losses.softmax_cross_entropy_with_integer_labels(x @ coef + intercept, y)
            return losses.mean() + l2 * (coef**2).sum()

        def step(carry):
            params, state, _ = carry
            value, grad = optax.value_and_grad_from_state(objective)(params, state=state)
            updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=objective)
            falling = value - optax.tree.get(state, "value") > tol * value
            return optax.apply_updates(params, updates), state, falling

        solver = optax.lbfgs()
        start = jnp.zeros((x.shape[1], classes)), jnp.zeros(classes)
        return jax.lax.while_loop(lambda carry: carry[2], step, (start, solver.init(start), True))[0]

    return solve


def _optax(problem, tol):
    coef, intercept = _optax_softmax(int(problem.y.max()) + 1)(problem.x, problem.y, problem.l2, tol)
    return np.asarray(coef).T, np.asarray(intercept)


def _ladder(loosest, tightest):
    """Powers of ten, given their exponents."""
    return tuple(10.0**exponent for exponent in range(loosest, tightest - 1, -1))


class Contender(NamedTuple):
    """`module` is imported before the clock starts. A contender that `compiles` gets a long first call."""

    module: str
    fit: Callable
    tolerances: tuple = _ladder(-1, -12)
    compiles: bool = False


DIRECT = (None,)
SKLEARN, INTEL = "sklearn.linear_model", "sklearnex.linear_model"

# The first word of a name is the library, which is what the options --only and --python take.
CONTENDERS = {
    **{
        f"sklearn {solver} loop": Contender(
            "sklearn.linear_model", partial(many.sklearn_bootstrap, solver=solver), _ladder(-2, -10)
        )
        for solver in ("newton-cholesky", "lbfgs")
    },
    "sklearn lasso_path": Contender("sklearn.linear_model", many.sklearn_path, _ladder(-2, -8)),
    "adelie path": Contender("adelie", many.adelie_path, _ladder(-5, -11)),
    "glum path": Contender("glum", many.glum_path, _ladder(-2, -7)),
    "skglm path": Contender("skglm", many.skglm_path, _ladder(-2, -7), compiles=True),
    **dict.fromkeys((OURS, NEWEST), Contender("jaxrisk", _jaxrisk, compiles=True)),
    "sklearn lbfgs": Contender(SKLEARN, partial(_sklearn, solver="lbfgs")),
    "sklearn newton-cholesky": Contender(SKLEARN, partial(_sklearn, solver="newton-cholesky")),
    "sklearn saga": Contender(SKLEARN, partial(_sklearn, solver="saga", random_state=0)),
    # liblinear penalizes the intercept; a large constant column puts the harm below the target.
    "sklearn liblinear": Contender(
        SKLEARN, partial(_sklearn, solver="liblinear", intercept_scaling=100, random_state=0)
    ),
    "sklearn liblinear-plain": Contender(
        SKLEARN, partial(_sklearn, solver="liblinear", intercept_scaling=10, random_state=0)
    ),
    "sklearn liblinear-dual": Contender(
        SKLEARN, partial(_sklearn, solver="liblinear", dual=True, intercept_scaling=10, random_state=0)
    ),
    "sklearn newton-cg": Contender(SKLEARN, partial(_sklearn, solver="newton-cg")),
    "sklearn ridge": Contender(SKLEARN, partial(_ridge, package="sklearn"), DIRECT),
    "sklearn lasso": Contender(SKLEARN, partial(_lasso, precompute=False)),
    "sklearn lasso-gram": Contender(SKLEARN, partial(_lasso, precompute=True)),
    "sklearn svc": Contender("sklearn.svm", _svc, _ladder(0, -6)),
    # On large data it overshoots the target even at a tolerance of 0.1, so its ladder starts higher.
    "intel lbfgs": Contender(INTEL, partial(_sklearn, solver="lbfgs", package="sklearnex"), _ladder(3, -8)),
    "intel newton-cg": Contender(INTEL, partial(_sklearn, solver="newton-cg", package="sklearnex")),
    "intel ridge": Contender(INTEL, partial(_ridge, package="sklearnex"), DIRECT),
    "glum": Contender("glum", _glum, _ladder(0, -10)),
    "skglm": Contender("skglm", _skglm, _ladder(-1, -9), compiles=True),
    "rehline": Contender("rehline", _rehline, _ladder(0, -6)),
    "highs ipm": Contender("scipy.optimize", partial(_highs, method="highs-ipm"), DIRECT),
    "highs simplex": Contender("scipy.optimize", partial(_highs, method="highs-ds"), DIRECT),
    "statsmodels": Contender("statsmodels.regression.quantile_regression", _statsmodels, _ladder(3, -6)),
    "optax lbfgs": Contender("optax", _optax, (1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6), compiles=True),
}
CONTENDERS |= {
    f"{name} standardized": CONTENDERS[name]._replace(fit=partial(_rescued, CONTENDERS[name].fit))
    for name in ("sklearn newton-cholesky", "intel lbfgs", "intel newton-cg", "glum")
}


def is_ours(name):
    return name in (OURS, NEWEST)


def library(name):
    return name.split()[0]
