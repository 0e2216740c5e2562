"""Results read well, and survive being saved."""

import pickle

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxrisk as jxr
from jaxrisk.parts.readable import Readable

SQUARED = jxr.losses.Squared()
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(40, 3)), columns=["age", "dose", "weight"])
Y = X @ [2.0, -1.0, 0.0] + RNG.normal(size=40)


@pytest.fixture(scope="module")
def fit():
    return jxr.fit_linear(SQUARED, X, Y)


def test_every_public_pytree_has_the_short_repr():
    classes = [value for value in vars(jxr).values() if isinstance(value, type)]
    assert [c for c in classes if issubclass(c, eqx.Module) and not issubclass(c, Readable)] == []


def test_a_repr_shows_values_and_the_status_in_words(fit):
    assert (
        repr(jxr.Linear([1, 2.5], 3, columns="ab"))
        == "Linear(coef=[1, 2.5], intercept=3, columns=('a', 'b'))"
    )
    assert "status=OK" in repr(fit) and f"risk={float(fit.risk):.6g}" in repr(fit)
    assert "MAX_STEPS (the steps ran out)" in repr(fit.replace(status=np.int32(3)))
    many = jxr.stack([fit] * 999 + [fit.replace(status=np.int32(1))])
    assert "[999 OK, 1 NOT_ATTAINED (no minimizer exists)]" in repr(many)
    assert len(repr(many)) < 600


def test_a_traced_result_has_a_repr(fit):
    seen = []
    jax.eval_shape(lambda fit: seen.append(repr(fit)), fit)
    assert "status=i32[]" in seen[0]


def test_the_coefficient_table_is_that_of_statsmodels(fit):
    table = jxr.coefficient_table(fit, SQUARED, X, Y, alpha=0.1)
    peer = sm.OLS(Y, sm.add_constant(X)).fit(cov_type="HC0")
    frame = pd.DataFrame(table.to_dict()).set_index("name")
    expected = np.c_[peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)]
    np.testing.assert_allclose(frame, expected, rtol=1e-9)
    lines = repr(table).splitlines()
    assert lines[0].startswith("90%")
    assert [line.split()[0] for line in lines[2:]] == ["intercept", "age", "dose", "weight"]


def test_a_float64_fit_is_loaded_bit_for_bit_in_32_bit_mode(fit, tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "fit.eqx", fit)
    like = jxr.fit_linear(SQUARED, X, Y, tol=0, max_steps=0)
    assert not eqx.tree_equal(like, fit)
    for loaded in eqx.tree_deserialise_leaves(tmp_path / "fit.eqx", like), pickle.loads(pickle.dumps(fit)):
        assert eqx.tree_equal(loaded, fit, typematch=True)
        assert jxr.predict(loaded.predictor, X).dtype == np.float64


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_an_ensemble_is_loaded_as_an_ensemble(kind, tmp_path):
    def ensemble(coefs):
        return jxr.stack([jxr.Linear(coef, 1 / 3, columns=X.columns) for coef in coefs.astype(kind)])

    coefs = RNG.normal(size=(2, 3))
    eqx.tree_serialise_leaves(tmp_path / "lines.eqx", ensemble(coefs))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "lines.eqx", ensemble(np.zeros((2, 3))))
    np.testing.assert_array_equal(jxr.member(loaded, 1).coef, coefs[1].astype(kind), strict=True)
    with pytest.raises(ValueError, match="ensemble of 2"):
        loaded(X)
    with pytest.raises(ValueError, match="another order"):
        jxr.member(loaded, 1)(X[["dose", "age", "weight"]])
