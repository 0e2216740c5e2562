"""Every kind of data gives the result of a dense array on one device."""

import collections
import contextlib
import re

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import zarr
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

import jaxrisk as jxr
from jaxrisk.passes.storage import compressed, reader

ROWS, COLUMNS = 8000, 6
LOGISTIC, PENALTY = jxr.losses.Logistic(), jxr.penalties.L2(1e-3)
KINDS = ["auto", "explicit", "hdf5", "zarr", "sparse"]

pytestmark = pytest.mark.usefixtures("float64")


def mesh_of(kind):
    if kind == "explicit":
        return jax.make_mesh((2, 2), ("members", "rows"), devices=jax.devices()[:4])
    return Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("members", "rows"))


def shuffled_halves(x):
    """A CSR matrix with unsorted indices, in which every entry is stored as two halves."""
    rows, columns = (np.tile(a, 2) for a in np.nonzero(x))
    order = np.lexsort([np.random.default_rng(0).random(len(rows)), rows])
    starts = np.searchsorted(rows[order], np.arange(len(x) + 1))
    return scipy.sparse.csr_matrix((x[rows, columns][order] / 2, columns[order], starts), shape=x.shape)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def store(kind, tmp_path, monkeypatch):
    """Turn x, and any further arrays with one entry for each row, into this kind of data."""
    monkeypatch.setattr(reader, "tile_bytes", lambda: 72_000)
    with h5py.File(tmp_path / "rows.h5", "w") as file:

        def store(x, *others):
            if kind in ("auto", "explicit"):
                return jax.device_put((x, *others), NamedSharding(mesh_of(kind), PartitionSpec("rows")))
            if kind == "sparse":
                return shuffled_halves(x), *others
            if kind == "hdf5":
                return file.create_dataset(str(len(file)), data=x), *others
            return zarr.create_array({}, data=x, chunks=(1500, 4)), *others

        yield store


def sample():
    """Rows with zeros, empty rows and timestamps. Those of weight 0 hold NaN, and fill a whole shard."""
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, COLUMNS)) * (random.random((ROWS, COLUMNS)) < 0.4)
    y = (random.random(ROWS) < expit(x.sum(axis=1))).astype(float)
    weights = random.integers(0, 4, ROWS) * (np.arange(ROWS) >= ROWS // 4).astype(float)
    x[weights == 0, 1], y[weights == 0] = np.nan, 7
    return x, y, weights


def logistic_risk(coef, x, y, weights):
    """The risk and its gradient."""
    kept = weights > 0
    actions, shares = x[kept] @ coef, weights[kept] / weights.sum()
    return shares @ (np.logaddexp(0, actions) - y[kept] * actions), shares * (expit(actions) - y[kept]) @ x[
        kept
    ]


class Tanh(eqx.Module):
    coef: jax.Array

    def __call__(self, row):
        return jnp.tanh(row) @ self.coef


def test_risks_and_gradients(store, kind):
    x, y, weights = sample()
    rows, labels, given = store(x, y, weights)
    coef = np.linspace(-1, 1, COLUMNS)
    for make, features in ((jxr.Linear, x), (Tanh, np.tanh(x))):

        def risk(coef, make=make):
            return jxr.empirical_risk(make(coef), LOGISTIC, rows, labels, weights=given)

        expected, slope = logistic_risk(coef, features, y, weights)
        np.testing.assert_allclose(risk(coef), expected, rtol=1e-13)
        with jax.set_mesh(mesh_of(kind)) if kind == "explicit" else contextlib.nullcontext():
            np.testing.assert_allclose(jax.grad(risk)(coef), slope, rtol=1e-11)
    actions = np.where(weights > 0, x @ coef, 0)
    losses = jxr.row_losses(jxr.Linear(coef), LOGISTIC, rows, labels, weights=given)
    np.testing.assert_allclose(losses, (weights > 0) * (np.logaddexp(0, actions) - y * actions), rtol=1e-12)
    np.testing.assert_allclose(jxr.predict(jxr.Linear(coef), rows), x @ coef, atol=1e-14)


def test_selection_with_infinite_and_diverged_members(store, kind):
    x, y, weights = sample()
    x[-1, 0], y[-1], weights[-1] = 1e200, 0, 1e-30
    coefs = np.random.default_rng(1).normal(size=(4, COLUMNS))
    coefs[:, 0], coefs[1, 2] = [1e200, 0, -1, -0.5], np.nan
    ensemble = jxr.stack([jxr.Linear(jnp.asarray(coef)) for coef in coefs])
    if kind in ("auto", "explicit"):
        ensemble = jax.device_put(ensemble, NamedSharding(mesh_of(kind), PartitionSpec("members")))
    rows, labels, given = store(x, y, weights)
    with pytest.warns(jxr.RiskWarning, match="NaN"):
        chosen = jxr.select(ensemble, LOGISTIC, rows, labels, weights=given)
    finite = [logistic_risk(coef, x, y, weights)[0] for coef in coefs[2:]]
    np.testing.assert_allclose(chosen.risks, [np.inf, np.nan, *finite], rtol=1e-13)
    np.testing.assert_array_equal(chosen.predictor.coef, coefs[2 + np.argmin(finite)])


def test_a_fit_and_its_invalid_rows(store):
    x, y, weights = sample()
    kept = weights > 0
    peer = LogisticRegression(C=1 / (2e-3 * weights.sum()), solver="newton-cholesky", tol=1e-13)
    x[:, 5] = np.arange(ROWS) / 1024
    peer.fit(x[kept], y[kept], weights[kept])
    least = weights[kept] @ np.logaddexp(0, (1 - 2 * y[kept]) * peer.decision_function(x[kept]))
    least = least / weights.sum() + 1e-3 * np.sum(peer.coef_**2)
    x[:, 5] += 1.7e9

    def fit():
        rows, labels, given = store(x, y, weights)
        return jxr.fit_linear(LOGISTIC, rows, labels, weights=given, penalty=PENALTY)

    found = fit()
    assert (found.status, found.rank) == (jxr.Status.OK, COLUMNS + 1)
    assert -1e-14 <= found.objective - least <= found.gap <= 1e-10
    np.testing.assert_allclose(found.predictor.coef, peer.coef_[0], atol=1e-4)
    row = np.flatnonzero(kept)[-5]
    x[row, 5] = np.nan
    with pytest.raises(ValueError, match=f"NaN in row {row}, column 5"):
        fit()


@pytest.mark.parametrize("kind", ["hdf5", "sparse"])
def test_a_gaussian_keeps_float64_in_32_bit_mode(store):
    x, _, weights = sample()
    x[:, 5] = 1.7e9 + np.arange(ROWS) / 1024
    with jax.enable_x64(False):
        found = jxr.laws.gaussian_mle(*store(x), weights=weights)
    kept = weights > 0
    np.testing.assert_allclose(found.cov, np.cov(x[kept].T, aweights=weights[kept], bias=True), atol=1e-12)


def test_a_sparse_row_of_weight_zero_has_a_derivative_in_its_weight():
    x = scipy.sparse.csr_array([[1.0], [3.0], [np.nan]])

    def risk(weights):
        return jxr.empirical_risk(jxr.Linear([1.0]), jxr.losses.Squared(), x, np.zeros(3), weights=weights)

    assert jax.jit(jax.grad(risk))(np.array([1.0, 0, 0])).tolist() == [0, 9 - 1, 0]


@pytest.mark.parametrize("kind", ["sparse"])
def test_a_list_of_members_packs_a_sparse_matrix_once(store, monkeypatch):
    calls, packed = [], compressed.packed
    monkeypatch.setattr(compressed, "packed", lambda *given: calls.append(given) or packed(*given))
    x, y, weights = sample()
    coefs = np.linspace(-1, 1, 3 * COLUMNS).reshape(3, COLUMNS)
    lazy = collections.UserList(map(jxr.Linear, coefs))
    risks = jxr.empirical_risks(lazy, LOGISTIC, *store(x, y), weights=weights)
    np.testing.assert_allclose(risks, [logistic_risk(coef, x, y, weights)[0] for coef in coefs], rtol=1e-13)
    assert len(calls) == 1


def traffic(compiled):
    """The collective operations of a program, with the shapes that they move."""
    return sorted(re.findall(r"= (\S+|\(.*?\)) (all-\w+|collective-permute)\b.*?\(", compiled.as_text()))


def gradient(x, y, weights):
    return jax.grad(lambda c: jxr.empirical_risk(Tanh(c), LOGISTIC, x, y, weights=weights))(x.sum(axis=0))


def selection(x, y, weights):
    ensemble = jax.vmap(jxr.Linear)(np.ones((3, COLUMNS)))
    return jxr.select(ensemble, jxr.losses.ZeroOne(), x, y, weights=weights).index


def fit(x, y, weights):
    return jxr.fit_linear(LOGISTIC, x, y, weights=weights, penalty=PENALTY)


@pytest.mark.parametrize(("kind", "task"), [("auto", gradient), ("explicit", selection), ("auto", fit)])
def test_rows_stay_on_their_device(kind, task):
    """What travels is smaller than one number for each of a shard's rows, and is sent outside their loop."""
    sharding, count = NamedSharding(mesh_of(kind), PartitionSpec("rows")), 4 * 1_000_003
    shapes = [jax.ShapeDtypeStruct((count, *rest), float, sharding=sharding) for rest in ((COLUMNS,), (), ())]
    compiled = jax.jit(task).lower(*shapes).compile()
    sizes = [
        np.prod(eval(f"[{dims}]"))
        for shape, _ in traffic(compiled)
        for dims in re.findall(r"\[(.*?)\]", shape)
    ]
    assert sizes
    assert max(sizes) <= 256
    if task is not fit:
        entry = compiled.as_text().split("\nENTRY")[1]
        assert len(re.findall(r" (all-\w+|collective-permute)\b\S*\(", entry)) == len(traffic(compiled))


def test_a_predictor_may_close_over_arrays_on_an_explicit_mesh():
    x, y, weights = sample()
    with jax.set_mesh(mesh_of("explicit")):
        rows, labels, given = jax.device_put((x, y, weights), PartitionSpec("rows"))

        def risk(params):
            return jxr.empirical_risk(lambda row: row @ params["coef"], LOGISTIC, rows, labels, weights=given)

        params = {"coef": jnp.linspace(-1, 1, COLUMNS)}
        found = risk(params), jax.grad(risk)(params)["coef"]
    for one, expected in zip(found, logistic_risk(np.linspace(-1, 1, COLUMNS), x, y, weights), strict=True):
        np.testing.assert_allclose(one, expected, rtol=1e-11)


def test_gradients_and_intervals_inside_shard_map():
    x, y, weights = (a[ROWS // 2 :] for a in sample())
    coef = np.linspace(-1, 1, COLUMNS)

    @jax.jit
    @jax.shard_map(mesh=mesh_of("auto"), in_specs=PartitionSpec("rows"), out_specs=PartitionSpec("rows"))
    def local(x, y, weights):
        def risk(coef):
            return jxr.empirical_risk(jxr.Linear(coef), LOGISTIC, x, y, weights=weights)

        return jax.grad(risk)(coef)[None], jxr.mean_interval(y == 1).lower[None]

    slopes, lowers = local(x, y, weights)
    halves = list(zip(*(np.split(a, 2) for a in (x, y, weights)), strict=True))
    np.testing.assert_allclose(slopes[0], sum(logistic_risk(coef, *half)[1] for half in halves), rtol=1e-11)
    exact = [binomtest(int((half[1] == 1).sum()), ROWS // 4).proportion_ci().low for half in halves]
    np.testing.assert_allclose(lowers, exact, rtol=1e-9)


def test_padding_has_weight_zero():
    x, y = np.arange(10.0).reshape(5, 2), np.arange(5)
    rows, labels, weights = jxr.shard_rows(x, y, mesh=mesh_of("auto"))
    assert rows.sharding.shard_shape(rows.shape) == (2, 2)
    np.testing.assert_array_equal(weights, [1, 1, 1, 1, 1, 0, 0, 0])
    np.testing.assert_array_equal(np.c_[rows, labels][:5], np.c_[x, y])
    rows, *others = jxr.shard_rows(x[:4], None, mesh=mesh_of("explicit"), axis="rows")
    assert others == [None, None]
    np.testing.assert_array_equal(jxr.shard_rows(rows)[0], x[:4])
    with pytest.raises(ValueError, match="one number of rows"):
        jxr.shard_rows(x, y[:4])


class Failing:
    """Rows whose second half cannot be read."""

    def __init__(self, x):
        self.x, self.shape = x, x.shape

    def __getitem__(self, rows):
        if rows.stop > len(self.x) // 2:
            raise OSError("The disk is gone.")
        return self.x[rows]


@pytest.mark.parametrize("kind", ["hdf5"])
def test_a_failed_read_raises(store):
    x, y, weights = sample()
    with pytest.raises(OSError, match="disk is gone"):
        jxr.empirical_risk(jxr.Linear(np.ones(COLUMNS)), LOGISTIC, Failing(x), y, weights=weights)
    with pytest.raises(OSError, match="disk is gone"):
        jxr.fit_linear(LOGISTIC, Failing(x), y, weights=weights, penalty=PENALTY)


def test_a_million_columns_are_never_made_dense():
    """Each row has columns of its own, so the ridge fit is known in closed form."""
    count, width, strength = 20_000, 1_000_000, 1e-4
    y = np.random.default_rng(0).normal(size=count)
    x = scipy.sparse.csc_array(
        (np.ones(2 * count), (np.arange(2 * count) // 2, 25 * np.arange(2 * count))), (count, width)
    )
    found = jxr.fit_linear(jxr.losses.Squared(), x, y, penalty=jxr.penalties.L2(strength))
    coef = (y - y.mean()) / (2 + count * strength)
    assert (found.status, found.rank) == (jxr.Status.OK, None)
    np.testing.assert_allclose(found.predictor.coef, x.T @ coef, atol=1e-5)
    np.testing.assert_allclose(jxr.predict(found.predictor, x), 2 * coef + y.mean(), atol=1e-5)


def test_a_sparse_matrix_is_left_untouched():
    x = shuffled_halves(np.nan_to_num(sample()[0]))
    before = x.indices.copy(), x.data.copy()
    jxr.predict(jxr.Linear(np.ones(COLUMNS)), x)
    np.testing.assert_equal((x.indices, x.data), before)
