"""A race against the selection rule on risks that NumPy computes."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import sparse, stats

import jaxrisk as jxr
from jaxrisk.tasks.guarantees.race import _uniform_rows

ZERO_ONE, ROWS, KEY = jxr.losses.ZeroOne(), 6400, jax.random.key(0)
# The rows are sorted by label, and the first members nearly tie.
X = ((np.arange(ROWS, dtype=np.float32) + 0.5) / ROWS)[:, None]
Y = (np.arange(ROWS) >= ROWS // 2) ^ (np.arange(ROWS) % 7 == 0)
X, Y = X[np.argsort(Y, kind="stable")], np.sort(Y)
CUTS = np.float32([0.58, 0.53, 0.501, 0.499, 0.5, 0.5, *np.linspace(0, 0.3, 17), *np.linspace(0.7, 1, 17)])


@pytest.fixture(autouse=True)
def _always_racing(monkeypatch):
    monkeypatch.setattr("jaxrisk.tasks.guarantees.race._LEAST_WORK", 0)


def classifiers(cuts):
    return jxr.stack([jxr.Linear([1.0], -cut) for cut in cuts])


def risks_of(cuts):
    return ((cuts < X) != Y[:, None]).mean(axis=0)


MEMBERS, RISKS = classifiers(CUTS), risks_of(CUTS)


def first_within(risks, eta):
    return np.argmax(risks <= np.nanmin(risks) + eta)


@jax.jit
def races(keys, eta, alpha):
    return jax.vmap(lambda key: jxr.race(MEMBERS, ZERO_ONE, X, Y, eta=eta, alpha=alpha, key=key))(keys)


KEYS = jax.random.split(KEY, 100)


@pytest.mark.parametrize("eta", [0.0, 0.03, 0.06])
def test_the_index_is_selects_at_the_stated_rate(eta):
    found = races(KEYS, eta, 0.1)
    partial, risks = np.asarray(found.partial), np.asarray(found.risks)
    assert (found.index == first_within(RISKS, eta)).mean() >= 0.9
    assert partial.mean() > 0.75
    np.testing.assert_allclose(np.where(partial, RISKS, risks), np.tile(RISKS, (100, 1)), rtol=1e-6)
    np.testing.assert_allclose(found.risk, RISKS[np.asarray(found.index)], rtol=1e-6)


def test_a_traced_mistake_is_invalid():
    found = races(KEYS, 0.0, 1.5)
    assert (found.status == jxr.Status.INVALID).all()
    assert np.isnan(found.risk).all()


def test_a_bare_race_is_the_traced_one_for_stacks_and_lists():
    expected = jax.tree.map(lambda a: a[0], races(KEYS, 0.03, 0.1))
    listed = [jxr.member(MEMBERS, i) for i in range(len(CUTS))]
    for ensemble in (MEMBERS, listed):
        found = jxr.race(ensemble, ZERO_ONE, X, Y, eta=0.03, alpha=0.1, key=KEYS[0])
        assert isinstance(found, jxr.Selection)
        assert eqx.tree_equal(found, expected, rtol=1e-6)


def test_when_all_tie_the_first_wins_and_every_risk_is_exact():
    found = jxr.race(classifiers(np.full(len(CUTS), 0.4, np.float32)), ZERO_ONE, X, Y, key=KEY)
    assert (found.index, found.partial.any()) == (0, False)
    np.testing.assert_allclose(found.risks, risks_of(0.4)[0], rtol=1e-6)


def test_so_little_work_is_done_in_full(monkeypatch):
    monkeypatch.undo()
    found = jxr.race(MEMBERS, ZERO_ONE, X, Y, eta=0.03, key=KEY)
    assert (found.index, found.partial.any()) == (first_within(RISKS, 0.03), False)
    np.testing.assert_allclose(found.risks, RISKS, rtol=1e-6)


def test_padding_rows_do_not_count():
    weights = np.arange(ROWS) % 4 > 0
    risks = ((CUTS < X) != Y[:, None])[weights].mean(axis=0)
    found = jxr.race(MEMBERS, ZERO_ONE, np.where(weights[:, None], X, np.nan), Y, key=KEY, weights=weights)
    assert found.index == risks.argmin() and found.partial.mean() > 0.5
    np.testing.assert_allclose(found.risk, risks.min(), rtol=1e-6)
    with pytest.raises(ValueError, match="weights must be 0"):
        jxr.race(MEMBERS, ZERO_ONE, X, Y, key=KEY, weights=2.0 * weights)


def test_a_leader_that_diverges_on_one_row_drops_nobody():
    def fragile(row):
        return jax.numpy.where(row[0] == X[0, 0], np.nan, row[0] - 0.5)

    members = [fragile, jxr.Linear([1.0], -0.05), jxr.Linear([1.0], -0.2)]
    with pytest.warns(jxr.RiskWarning, match="risk NaN"):
        assert jxr.race(members, ZERO_ONE, X, Y, key=KEY).index == 2


@pytest.mark.slow
def test_a_declared_support_serves_any_loss_and_gradients_reach_the_winner():
    def risk(shifts):
        members = [lambda row: shifts[0], jxr.Linear([0.0], shifts[1])]
        found = jxr.race(members, jxr.losses.Squared(), X, Y, key=KEY, support=(0, 9))
        return found.risk, found

    gradient, found = eqx.filter_jit(jax.grad(risk, has_aux=True))(np.float32([-1.5, 0.25]))
    assert found.partial.tolist() == [True, False]
    np.testing.assert_allclose(gradient, [0, 2 * (0.25 - Y.mean())], rtol=1e-5)
    assert found.risks[0] == pytest.approx(np.mean((Y + 1.5) ** 2), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sparse", "sharded"])
def test_other_kinds_of_rows_give_the_same_guarantees(kind):
    def guarantees(x):
        test = MEMBERS, jxr.losses.Cost([[0, 2], [1, 0]]), x, Y
        return jxr.race(*test, key=KEY).risks, *jxr.risk_intervals(*test), jxr.confidence_set(*test)

    split = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    found = guarantees(sparse.csr_array(X) if kind == "sparse" else jax.device_put(X, split))
    np.testing.assert_allclose(np.array(found), np.array(guarantees(X)), rtol=1e-5)


def test_rows_are_drawn_evenly_however_many_there_are():
    # Plain remainders of 32 bits would give the first half of these rows 60% of the draws.
    count = 2**33 // 5
    first_half = int((np.asarray(_uniform_rows(KEY, 0, count, 4000)) < count // 2).sum())
    assert stats.binomtest(first_half, 4000).pvalue > 1e-3


def test_mistakes_say_what_to_do():
    with pytest.raises(ValueError, match="race needs a bounded loss"):
        jxr.race(MEMBERS, jxr.losses.Logistic(), X, Y, key=KEY)
    with pytest.raises(TypeError, match="JAX random key"):
        jxr.race(MEMBERS, ZERO_ONE, X, Y, key=0)
    with pytest.raises(ValueError, match="outside the support"):
        jxr.race(MEMBERS, jxr.losses.Absolute(), X, Y, key=KEY, support=(0, 0.5))
    for rows in (slice(5000, 5001), slice(5000, None)):
        x = X.copy()
        x[rows] = np.nan
        with pytest.raises(ValueError, match="x holds NaN in row 5000"):
            jxr.race(MEMBERS, ZERO_ONE, x, Y, key=KEY)
