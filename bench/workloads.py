"""The fits to time. Needs only NumPy and SciPy.

    loss, x, y, offset, l1, l2, target = load("spambase")

Real data are `real/NAME.npz` in the folder that the environment variable JAXRISK_DATA names.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse

from bench.problem import Problem


class Workload(NamedTuple):
    """`peers` go likeliest winner first, since it bounds the others' time. `apart` compares with each."""

    group: str
    build: Callable[[], Problem]
    peers: tuple[str, ...]
    apart: bool = False


def _file(name):
    if "JAXRISK_DATA" not in os.environ:
        raise FileNotFoundError(f"set JAXRISK_DATA to the folder that holds real/{name}")
    return Path(os.environ["JAXRISK_DATA"], "real", name)


def real_sparse(name):
    """A logistic fit to a sparse data set, at scikit-learn's default strength, C = 1."""
    x, y = scipy.sparse.load_npz(_file(f"{name}.npz")), np.load(_file(f"{name}_y.npy"))
    return Problem("logistic", x.astype(np.float64), y.astype(np.float64), l2=0.5 / len(y), target=1e-6)


def text(rows, columns):
    """Documents of about 50 words, whose frequencies follow Zipf's law, as rows of length 1. C is 1."""
    rng = np.random.default_rng(0)
    lengths = np.maximum(rng.lognormal(np.log(50) - 0.3, 0.77, rows).astype(np.int32), 1)
    words = rng.permutation(columns).astype(np.int32)[(columns ** rng.random(lengths.sum())).astype(int) - 1]
    starts = np.r_[0, lengths.cumsum()].astype(np.int32)
    x = scipy.sparse.csr_array((np.ones(len(words)), words, starts), shape=(rows, columns))
    x.sum_duplicates()
    x.data /= np.repeat(np.sqrt(x.power(2).sum(axis=1)), np.diff(x.indptr))
    margins = x @ rng.standard_normal(columns)
    margins = 2 * (margins - margins.mean()) / margins.std()
    y = (margins + rng.logistic(size=rows) > 0).astype(np.float64)
    return Problem("logistic", x, y, l2=0.5 / rows, target=1e-6)


def real(name, loss, *, standardize=False, **settings):
    """A data set's raw columns, with the log of its exposure, if it has one, as the offset."""
    with np.load(_file(f"{name}.npz")) as data:
        x = np.ascontiguousarray(data["x"], np.float64)
        y = data["y"].astype(np.int64 if loss == "softmax" else np.float64)
        offset = np.log(data["exposure"]) if "exposure" in data else None
    if standardize:
        x = (x - x.mean(axis=0)) / x.std(axis=0)
    return Problem(loss, x, y, offset, **settings)


def simulated(loss, rows, columns, *, correlation=0.0, true_columns=None, **settings):
    """Gaussian columns, correlated as `correlation`^|i − j|, with margins of standard deviation 2."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((columns, rows))
    for j in range(1, columns):
        x[j] = correlation * x[j - 1] + np.sqrt(1 - correlation**2) * x[j]
    x = np.ascontiguousarray(x.T)
    coef = rng.standard_normal(columns) * (rng.permutation(columns) < (true_columns or columns))
    margins = x @ coef
    margins *= 2 / margins.std()
    if loss == "logistic":
        y = (margins + rng.logistic(size=rows) > 0).astype(np.float64)
    else:
        y = margins + rng.standard_normal(rows)
    return Problem(loss, x, y, **settings)


def lasso(loss, rows, columns, true_columns):
    """Correlated columns under L1, at 1/20 of the least strength that zeroes every coefficient."""
    problem = simulated(loss, rows, columns, correlation=0.9, true_columns=true_columns, target=1e-6)
    slopes = (2 if loss == "squared" else 1) * (problem.y - problem.y.mean())
    return problem._replace(l1=float(np.abs(slopes @ problem.x).max() / rows / 20))


def path(loss, rows, columns, true_columns):
    """As `lasso`, at 100 strengths from the largest down to 1/1000 of it."""
    return lasso(loss, rows, columns, true_columns)._replace(scales=np.geomspace(20, 0.02, 100))


def bootstrap(problem, replicates):
    """The problem with this many resamplings of its rows."""
    rows = len(problem.y)
    counts = np.random.default_rng(0).multinomial(rows, np.full(rows, 1 / rows), replicates)
    return problem._replace(weights=counts.astype(np.float64))


def probe(rows, columns, classes):
    """Float32 embeddings: overlapping clusters, whose spread differs by a factor of 4 between directions."""
    rng = np.random.default_rng(0)
    y = rng.permutation(rows) % classes
    x = 0.25 * rng.standard_normal((classes, columns))[y] + rng.standard_normal((rows, columns))
    rotation, _ = np.linalg.qr(rng.standard_normal((columns, columns)))
    x = (x * np.geomspace(1, 0.25, columns)) @ rotation
    return Problem("softmax", x.astype(np.float32), y, l2=1e-4, target=1e-4)


NEWTON, LBFGS = "sklearn newton-cholesky", "sklearn lbfgs"
LOGISTIC = (NEWTON, "intel lbfgs", "intel newton-cg", LBFGS, "glum")
WELL_SCALED = ("intel lbfgs", "intel newton-cg", LBFGS, NEWTON, "glum")
SEPARATED = tuple(f"{peer} standardized" for peer in LOGISTIC if peer != LBFGS)
LASSO = ("sklearn lasso-gram", "sklearn lasso", "skglm", "glum")
L1_LOGISTIC = ("glum", "sklearn liblinear", "skglm", "sklearn saga")
SPARSE = (
    "sklearn liblinear-plain",
    "sklearn liblinear",
    "sklearn newton-cg",
    LBFGS,
    "sklearn liblinear-dual",
    "sklearn saga",
    "skglm",
)

LASSO_PATH = ("sklearn lasso_path", "adelie path")
LOGISTIC_PATH = ("adelie path", "glum path", "skglm path")

WORKLOADS = {
    "spambase": Workload("logistic", lambda: real("spambase", "logistic", l2=1e-4), LOGISTIC),
    "covtype": Workload("logistic", lambda: real("covtype", "logistic", l2=1e-6), LOGISTIC),
    "simulated": Workload("logistic", lambda: simulated("logistic", 500_000, 100, l2=1e-6), WELL_SCALED),
    "correlated": Workload(
        "logistic", lambda: simulated("logistic", 50_000, 1_000, correlation=0.9, l2=1e-5), WELL_SCALED
    ),
    "small": Workload("small", lambda: simulated("logistic", 1_000, 10, l2=1e-4), (NEWTON, LBFGS)),
    "softmax": Workload("losses", lambda: real("letter", "softmax", l2=1e-4), (NEWTON, "intel lbfgs", LBFGS)),
    "poisson": Workload("losses", lambda: real("fremtpl2", "poisson", l2=1e-6), (NEWTON, "glum", LBFGS)),
    "hinge": Workload(
        "losses",
        lambda: real("credit_default", "hinge", standardize=True, l2=1e-4, target=1e-5),
        ("rehline", "sklearn svc"),
    ),
    "pinball": Workload(
        "losses",
        lambda: real("california_housing", "pinball", target=1e-6),
        ("highs ipm", "highs simplex", "statsmodels"),
    ),
    "ridge": Workload(
        "ridge", lambda: simulated("squared", 330_000, 32, l2=1e-6), ("sklearn ridge", "intel ridge"), True
    ),
    "lasso-wide": Workload("l1", lambda: lasso("squared", 10_000, 1_000, 50), LASSO),
    "lasso-tall": Workload("l1", lambda: lasso("squared", 200_000, 40, 10), LASSO),
    "l1-logistic-wide": Workload("l1", lambda: lasso("logistic", 10_000, 1_000, 50), L1_LOGISTIC),
    "l1-logistic-tall": Workload("l1", lambda: lasso("logistic", 200_000, 40, 10), L1_LOGISTIC),
    "golub-ridge": Workload("wide", lambda: real("golub", "squared", l2=1e-2), ("sklearn ridge",)),
    "ridge-wide": Workload("wide", lambda: simulated("squared", 500, 3_000, l2=1e-2), ("sklearn ridge",)),
    "logistic-wide": Workload("wide", lambda: simulated("logistic", 500, 3_000, l2=1e-3), WELL_SCALED[:3]),
    "lasso-full": Workload("wide", lambda: lasso("squared", 300, 1_000, 1_000), LASSO),
    "l1-logistic-full": Workload(
        "wide", lambda: lasso("logistic", 300, 1_000, 1_000), ("skglm", *SPARSE[:2])
    ),
    "redundant-bank": Workload("redundant", lambda: real("bank_marketing", "logistic", l2=1e-4), (NEWTON,)),
    "redundant-ridge": Workload(
        "redundant", lambda: real("bank_marketing", "squared", l2=1e-4), ("sklearn ridge",)
    ),
    "probe": Workload("probe", lambda: probe(50_000, 256, 1_000), ("optax lbfgs", LBFGS), True),
    "separated-bank": Workload("separated", lambda: real("bank_marketing", "logistic"), SEPARATED),
    "separated-credit": Workload("separated", lambda: real("credit_default", "logistic"), SEPARATED),
    "separated-covtype": Workload("separated", lambda: real("covtype", "logistic"), SEPARATED),
    "bootstrap": Workload(
        "bootstrap",
        lambda: bootstrap(real("credit_default", "logistic", standardize=True, l2=1e-4), 200),
        (f"{NEWTON} loop", f"{LBFGS} loop"),
    ),
    "lasso-path-wide": Workload("paths", lambda: path("squared", 10_000, 1_000, 50), LASSO_PATH),
    "lasso-path-tall": Workload("paths", lambda: path("squared", 200_000, 40, 10), LASSO_PATH),
    "l1-logistic-path-wide": Workload("paths", lambda: path("logistic", 2_000, 500, 20), LOGISTIC_PATH),
    "l1-logistic-path-tall": Workload("paths", lambda: path("logistic", 50_000, 40, 10), LOGISTIC_PATH),
    "a9a": Workload("sparse", lambda: real_sparse("a9a"), (NEWTON, *SPARSE)),
    "w8a": Workload("sparse", lambda: real_sparse("w8a"), (NEWTON, *SPARSE)),
    "sms_spam": Workload("sparse", lambda: real_sparse("sms_spam"), SPARSE),
    "sms_spam-l1": Workload(
        "sparse", lambda: real_sparse("sms_spam")._replace(l1=2e-4, l2=0.0), ("skglm", *SPARSE[:2])
    ),
    "text": Workload("sparse", lambda: text(500_000, 1_000_000), SPARSE),
}

HEADLINE = {
    "spambase": "logistic, spambase",
    "covtype": "logistic, covtype",
    "simulated": "logistic, 500,000 × 100",
    "correlated": "logistic, correlated 50,000 × 1,000",
    "softmax": "softmax, letter",
    "poisson": "Poisson, fremtpl2",
    "hinge": "hinge, credit_default",
    "pinball": "quantile 0.9, california_housing",
    "bootstrap": "200 bootstrap fits, credit_default",
    "ridge": "ridge, 330,000 × 32",
    "lasso-path-wide": "lasso path, 10,000 × 1,000",
}
"""The workloads that the README speaks of, with their titles."""


def load(name):
    """The workload's `Problem`; `FileNotFoundError` if its data are missing."""
    return WORKLOADS[name].build()
