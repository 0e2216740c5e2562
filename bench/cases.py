"""What the sweep times: each public function, beside rivals with the same arguments and result."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

import jaxrisk as jxr
from bench import formulas as plain
from jaxrisk.estimators import RiskClassifier, RiskRegressor

LOGISTIC, SQUARED, ZERO_ONE = jxr.losses.Logistic(), jxr.losses.Squared(), jxr.losses.ZeroOne()
L2, LAWS = jxr.penalties.L2, jxr.laws
STRENGTH, MEMBERS, FITS, FOLDS, SCALES = 1e-3, 64, 8, 5, np.geomspace(100, 1, 8)
DRAWS, SIZES, REPLICATES = 1 << 16, (64, 256), 512
GUARDED = 1.2
"""A risk that guards its value and its derivatives may take this many times as long as the plain formula."""

BARE, FLAT = ("NumPy", "JAX"), ("NumPy", "JAX", "jit", "vmap")
SMOOTH = (*FLAT, "grad")


class Case(NamedTuple):
    inputs: Callable
    """`inputs(t, x, y)` makes the arguments, untimed. The first depends on `t`, which is near 1: `vmap` maps
    over that argument, and `grad` differentiates in it."""
    ours: Callable
    plain: Callable
    ways: tuple = SMOOTH
    allowance: float = 1.0
    host: Callable | None = None
    estimator: Callable | None = None


def _coefs(t, x):
    return (t * np.random.default_rng(0).normal(size=(MEMBERS, x.shape[1])) / x.shape[1]).astype(x.dtype)


def _ensemble(t, x, y):
    return jxr.stack([jxr.Linear(jnp.asarray(coef)) for coef in _coefs(t, x)]), x, y


def _linear(t, x, y):
    return jxr.Linear(jnp.asarray(_coefs(t, x)[0])), x, y


def _weighted(t, x, y):
    return *_linear(t, x, y), np.random.default_rng(0).poisson(2, len(x)).astype(x.dtype)


def _two_layers(first, second, row):
    return jnp.tanh(first @ row) @ second


def _network(t, x, y):
    first = jnp.asarray(_coefs(t, x)[:32])
    return jax.tree_util.Partial(_two_layers, first, first[:, 0]), x, y


def _margins(t, x, y):
    return x @ _coefs(t, x)[0], y


def _values(t, x, y):
    """Values in (0, 1), one for each row."""
    return (1 / (2 + np.abs(_margins(t, x, y)[0])),)


def _strength(t, x, y):
    return np.asarray(t * STRENGTH, x.dtype), x, y


def _resampled(t, x, y):
    counts = np.random.default_rng(0).poisson(size=(FITS, len(x)))
    return *_strength(t, x, y), (counts / counts.mean(axis=1, keepdims=True)).astype(x.dtype)


def _fitted(t, x, y):
    strength, *_ = _strength(t, x, y)
    return (strength, _fit(strength, x, y)), x, y


def _chances(t, x, y):
    (values,) = _values(t, x, y)
    return values / values.sum(dtype=np.float64).astype(x.dtype)


def _on_law(inputs):
    return lambda t, x, y: (inputs(t, x, y)[0], LAWS.Finite(*map(jnp.asarray, (x, y, _chances(1, x, y)))))


def _nodes(law):
    return law.x, law.y, law.probabilities


def _fit(strength, x, y):
    return jxr.fit_linear(LOGISTIC, x, y, penalty=L2(strength))


def _sklearn(strength, x, y):
    tol = 1e-7 if x.dtype == np.float64 else 1e-4
    return LogisticRegression(C=0.5 / (strength * len(x)), solver="newton-cholesky", tol=tol).fit(x, y).coef_


def _path(strength, x, y, weights=1.0):
    return jax.lax.map(lambda scale: plain.newton(scale * strength, x, y, weights), SCALES.astype(x.dtype))


def _folds(strength, x, y):
    def held_out(fold):
        held = (jnp.arange(len(x)) % FOLDS == fold).astype(x.dtype)
        path = _path(strength, x, y, (1 - held) / (1 - held).mean())
        return plain.logistic(path[:, 1:] @ x.T + path[:, :1], y[None]) @ held / held.sum()

    return jax.lax.map(held_out, jnp.arange(FOLDS))


def _inference(function, formula, ours=lambda result: result):
    """A question about a fit that was made beforehand."""
    return Case(
        _fitted,
        lambda fitted, x, y: ours(function(fitted[1], LOGISTIC, x, y, penalty=L2(fitted[0]))),
        lambda fitted, x, y: formula(fitted[1].predictor, fitted[0], x, y),
    )


def _standard_errors(*arguments):
    return jnp.sqrt(jnp.diagonal(plain.sandwich(*arguments)))


def _chosen(selection):
    return selection.index, selection.predictor, selection.risk


def _least(ensemble, law):
    return plain.risks(ensemble, *_nodes(law)).min()


def _decomposition(ensemble, law, x, y):
    true, seen = plain.risks(ensemble, *_nodes(law)), plain.risks(ensemble, x, y)
    return -jnp.diff(jnp.stack([true[seen.argmin()], seen.min(), seen[true.argmin()], true.min()]))


@jax.tree_util.Partial
def _label_law(x):
    return LAWS.Bernoulli(jax.nn.sigmoid(x[0]))


def _normal_law(t, x, y):
    return (
        _linear(t, x, y)[0],
        LAWS.Joint(LAWS.Normal(np.zeros(x.shape[1]), 1.0), _label_law),
        jax.random.key(0),
    )


def _drawn_risk(linear, law, key):
    x = jax.random.normal(key, (DRAWS, len(linear.coef)), linear.coef.dtype)
    return plain.risk(linear, x, jax.nn.sigmoid(x[:, 0]))


def _curve_law(t, x, y):
    return LAWS.Joint(LAWS.Normal(np.zeros(3), 1.0), _label_law), jax.random.key(0)


def _rule(x, y):
    return _fit(STRENGTH, x, y)


def _curve(law, key):
    """The mean population risk at each size, by as many nodes as `learning_curve` takes."""
    keys = jax.random.split(key, 3)
    x, nodes = jax.random.normal(keys[0], (REPLICATES, max(SIZES), 3)), jax.random.normal(keys[1], (2**15, 3))
    y = jax.random.bernoulli(keys[2], jax.nn.sigmoid(x[..., 0])).astype(x.dtype)

    def score(x, y):
        return plain.objective(plain.newton(STRENGTH, x, y), 0, nodes, jax.nn.sigmoid(nodes[:, 0]))

    return jnp.stack([jax.vmap(score)(x[:, :size], y[:, :size]).mean() for size in SIZES])


def _counts(key, rows):
    draws = jax.random.randint(key, (FITS, len(rows)), 0, len(rows))
    return jax.vmap(lambda drawn: jnp.bincount(drawn, length=len(rows)))(draws).astype(float)


def _guarded(inputs, ours, formula, ways=SMOOTH):
    return Case(inputs, ours, formula, ways, GUARDED)


CASES = {
    "Linear": Case(_linear, lambda p, x, y: p(x), lambda p, x, y: plain.actions(p, x)),
    "predict": Case(_linear, lambda p, x, y: jxr.predict(p, x), lambda p, x, y: plain.actions(p, x)),
    "member": Case(_ensemble, lambda e, x, y: jxr.member(e, 3), lambda e, x, y: plain.member(e, 3)),
    "stack": Case(
        lambda t, x, y: ([jxr.Linear(jnp.asarray(coef)) for coef in _coefs(t, x)],),
        jxr.stack,
        lambda members: jax.tree.map(lambda *leaves: jnp.stack(leaves), *members),
        BARE,
    ),
    "shard_rows": Case(lambda t, x, y: (x, y), jxr.shard_rows, lambda x, y: (x + 0, y + 0), BARE),
    "row_losses": _guarded(_linear, lambda p, x, y: jxr.row_losses(p, LOGISTIC, x, y), plain.losses),
    "empirical_risk": _guarded(_linear, lambda p, x, y: jxr.empirical_risk(p, LOGISTIC, x, y), plain.risk),
    "empirical_risk, weighted": _guarded(
        _weighted, lambda p, x, y, w: jxr.empirical_risk(p, LOGISTIC, x, y, weights=w), plain.risk
    ),
    "empirical_risk, network": _guarded(
        _network,
        lambda p, x, y: jxr.empirical_risk(p, LOGISTIC, x, y),
        lambda p, x, y: plain.logistic(jax.vmap(p)(x), y).mean(),
    ),
    "empirical_risks": _guarded(
        _ensemble, lambda e, x, y: jxr.empirical_risks(e, LOGISTIC, x, y), plain.risks
    ),
    "empirical_risks, weighted": _guarded(
        lambda t, x, y: (*_ensemble(t, x, y), _weighted(t, x, y)[-1]),
        lambda e, x, y, w: jxr.empirical_risks(e, LOGISTIC, x, y, weights=w),
        plain.risks,
    ),
    "select": _guarded(
        _ensemble,
        lambda e, x, y: _chosen(jxr.select(e, LOGISTIC, x, y)),
        lambda e, x, y: plain.selection(e, plain.risks(e, x, y)),
    ),
    "select_index": Case(_values, jxr.select_index, jnp.argmin, FLAT),
    "is_minimizer": Case(_values, lambda v: jxr.is_minimizer(v, 0.25, eta=0.125), lambda v: v <= 0.375, FLAT),
    "check_rule": _guarded(
        _linear,
        lambda p, x, y: jxr.check_rule(lambda x, y: p, LOGISTIC, x, y, 0.7).is_minimizer,
        lambda p, x, y: plain.risk(p, x, y) <= 0.7,
        FLAT,
    ),
    "risk": _guarded(
        _margins, lambda a, y: jxr.risk(LOGISTIC, a, y), lambda a, y: plain.logistic(a, y).mean()
    ),
    "RiskTally": _guarded(
        lambda t, x, y: (*_values(t, x, y), jxr.RiskTally(), jnp.zeros(2)),
        lambda v, tally, sums: tally.update(v).risk,
        lambda v, tally, sums: (sums[0] + v.sum()) / (sums[1] + len(v)),
    ),
    "cvar": _guarded(_values, lambda v: jxr.cvar(v, 0.9), lambda v: plain.tail_mean(v, 0.9)),
    "mean_interval": Case(
        _values, lambda v: tuple(jxr.mean_interval(v, support=(0, 1))), plain.betting, FLAT
    ),
    "mean_interval, Bernstein": _guarded(
        _values, lambda v: tuple(jxr.mean_interval(v, support=(0, 1), method="bernstein")), plain.bernstein
    ),
    "risk_interval": _guarded(
        _linear,
        lambda p, x, y: tuple(jxr.risk_interval(p, ZERO_ONE, x, y)),
        lambda p, x, y: plain.clopper_pearson(plain.errors(plain.member(p, None), x, y)),
        FLAT,
    )._replace(host=plain.host_clopper_pearson),
    "risk_intervals": _guarded(
        _ensemble,
        lambda e, x, y: tuple(jxr.risk_intervals(e, ZERO_ONE, x, y)),
        lambda e, x, y: plain.clopper_pearson(plain.errors(e, x, y)),
        FLAT,
    )._replace(host=plain.host_clopper_pearson),
    "confidence_set": _guarded(
        _ensemble,
        lambda e, x, y: jxr.confidence_set(e, ZERO_ONE, x, y),
        lambda e, x, y: plain.sign_tests(plain.errors(e, x, y)),
        FLAT,
    ),
    "race": _guarded(
        lambda t, x, y: (*_ensemble(t, x, y), jax.random.key(0)),
        lambda e, x, y, key: _chosen(jxr.race(e, ZERO_ONE, x, y, key=key)),
        lambda e, x, y, key: plain.selection(e, plain.errors(e, x, y).mean(axis=1)),
        FLAT,
    ),
    "population_risk": _guarded(
        _on_law(_linear),
        lambda p, law: jxr.population_risk(p, LOGISTIC, law).value,
        lambda p, law: plain.risk(p, *_nodes(law)),
    ),
    "population_risk, draws": _guarded(
        _normal_law,
        lambda p, law, key: jxr.population_risk(p, LOGISTIC, law, key=key, draws=DRAWS).value,
        _drawn_risk,
        ("JAX", "grad"),
    ),
    "conditional_risk": _guarded(
        lambda t, x, y: (np.asarray(t, x.dtype), LAWS.Discrete(*map(jnp.asarray, (y, _chances(1, x, y))))),
        lambda action, law: jxr.conditional_risk(action, LOGISTIC, law).value,
        lambda action, law: plain.logistic(action, law.points) @ law.probabilities,
    ),
    "bayes_predictor": _guarded(
        _on_law(_ensemble),
        lambda e, law: jxr.bayes_predictor(LOGISTIC, law, ensemble=e),
        lambda e, law: plain.member(e, plain.risks(e, *_nodes(law)).argmin()),
        FLAT,
    ),
    "bayes_risk": _guarded(
        _on_law(_ensemble), lambda e, law: jxr.bayes_risk(LOGISTIC, law, ensemble=e).value, _least
    ),
    "excess_risk": _guarded(
        lambda t, x, y: (*_on_law(_linear)(2 * t, x, y), _ensemble(1, x, y)[0]),
        lambda p, law, e: jxr.excess_risk(p, LOGISTIC, law, ensemble=e).value,
        lambda p, law, e: plain.risk(p, *_nodes(law)) - _least(e, law),
    ),
    "decompose_excess_risk": _guarded(
        lambda t, x, y: (*_on_law(_ensemble)(t, x, y), x[::8].copy(), y[::8].copy()),
        lambda e, law, x, y: jxr.decompose_excess_risk(e, LOGISTIC, law, x, y).terms,
        _decomposition,
        FLAT,
    ),
    "learning_curve": Case(
        _curve_law,
        lambda law, key: jxr.learning_curve(
            _rule, LOGISTIC, law, sizes=SIZES, replicates=REPLICATES, key=key
        ).population.mean(axis=1),
        _curve,
        ("JAX",),
    ),
    "gaussian_mle": Case(
        lambda t, x, y: (np.multiply(x, t, dtype=x.dtype),),
        lambda x: LAWS.gaussian_mle(x).cov,
        lambda x: jnp.cov(x, rowvar=False, bias=True),
        host=lambda x: np.cov(x, rowvar=False, bias=True),
    ),
    "kl_divergence": _guarded(
        lambda t, x, y: tuple(LAWS.Categorical(jnp.asarray(_chances(s, x, y))) for s in (9 * t, 1)),
        lambda p, q: LAWS.kl_divergence(p, q).value,
        lambda p, q: jax.scipy.special.rel_entr(p.p / p.p.sum(), q.p).sum(),
    ),
    "minimize": Case(
        _strength,
        lambda s, x, y: (
            jxr.minimize(plain.objective, np.zeros(x.shape[1] + 1, x.dtype), args=(s, x, y)).params
        ),
        plain.lbfgs,
    ),
    "fit_model": Case(
        lambda t, x, y: (*_strength(t, x, y), _linear(0, x, y)[0]),
        lambda s, x, y, start: jxr.fit_model(start, LOGISTIC, x, y, penalty=L2(s)).predictor.coef,
        lambda s, x, y, start: plain.lbfgs(s, x, y)[1:],
    ),
    "covariance": _inference(jxr.covariance, plain.sandwich),
    "standard_errors": _inference(
        jxr.standard_errors, lambda *a: _standard_errors(*a)[1:], lambda errors: errors.coef
    ),
    "coefficient_table": _inference(jxr.coefficient_table, _standard_errors, lambda t: t.standard_error),
    "influence": _inference(jxr.influence, plain.influence),
    "leave_one_out_risk": _inference(jxr.leave_one_out_risk, plain.leave_one_out),
    "bootstrap_weights": Case(
        lambda t, x, y: (jax.random.key(0), y),
        lambda key, y: jxr.bootstrap_weights(key, len(y), FITS).sum(),
        lambda key, y: _counts(key, y).sum(),
        ("JAX", "jit"),
    ),
    "fit_linear": Case(
        _strength,
        lambda s, x, y: _fit(s, x, y).predictor.coef,
        lambda s, x, y: plain.newton(s, x, y)[1:],
        host=_sklearn,
        estimator=lambda s, x, y: RiskClassifier(penalty=L2(s)).fit(x, y).coef_,
    ),
    "fit_linear, ridge": Case(
        _strength,
        lambda s, x, y: jxr.fit_linear(SQUARED, x, y, penalty=L2(s)).predictor.coef,
        plain.ridge,
        host=lambda s, x, y: Ridge(float(s) * len(x)).fit(x, y).coef_,
        estimator=lambda s, x, y: RiskRegressor(penalty=L2(s)).fit(x, y).coef_,
    ),
    "fit_batch": Case(
        _resampled,
        lambda s, x, y, w: jxr.fit_batch(LOGISTIC, x, y, weights=w, penalty=L2(s)).predictor.coef,
        lambda s, x, y, w: jax.lax.map(lambda own: plain.newton(s, x, y, own)[1:], w),
    ),
    "fit_path": Case(
        _strength,
        lambda s, x, y: jxr.fit_path(LOGISTIC, x, y, scales=SCALES, penalty=L2(s)).predictor.coef,
        lambda s, x, y: _path(s, x, y)[:, 1:],
    ),
    "cross_validate": Case(
        _strength,
        lambda s, x, y: (
            jxr.cross_validate(
                LOGISTIC, x, y, scales=SCALES, penalty=L2(s), folds=np.arange(len(x)) % FOLDS
            ).risks
        ),
        _folds,
    ),
}
