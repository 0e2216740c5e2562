"""The problems of the stress test. A family fixes all that a program depends on; a seed draws the rest."""

import itertools
from typing import NamedTuple

import numpy as np

from tests.fitting.reference import OPEN, SHARP, SMOOTH
from tests.fitting.samples import COLUMNS, ROWS, awkward_columns, labelled, penalized

SPARSE_SHARE = 0.75
"""A sparse family's matrices have at most this part of their entries filled."""


class Family(NamedTuple):
    """Problems that share their compiled programs."""

    name: str
    kinds: str
    dtype: str
    count: int
    """How many of every `SEEDS` it gets."""
    rows: int = ROWS
    columns: int = COLUMNS
    call: str = "bare"
    """Or jit, vmap, batch, path."""
    storage: str = "dense"
    """Or fortran, sparse, disk."""
    weighted: bool = True
    intercept: bool = True
    tiled: bool = False
    """Whether tiles are made so small that these rows take the paths of large data."""


def _small():
    """Every loss, penalty and precision. Losses that can separate or have a kink get every combination."""
    combinations = list(itertools.product(["", "l2", "net+box"], ["float64", "float32"]))
    for place, name in enumerate(SMOOTH + SHARP):
        every = name in (*OPEN, "hinge", "pinball")
        for kinds, dtype in combinations if every else combinations[place % 3 :: 3]:
            yield Family(name, kinds, dtype, 180)


FAMILIES = [
    *_small(),
    Family("logistic", "", "float64", 30, rows=1, columns=2, weighted=False),
    Family("squared", "l1", "float32", 30, rows=2, columns=1, weighted=False),
    Family("logistic", "box", "float64", 150, intercept=False, storage="fortran"),
    Family("softmax", "box", "float64", 150),
    Family("logistic", "", "float32", 150, rows=307, columns=20, weighted=False),
    Family("absolute", "l1", "float32", 150, rows=307, columns=20, weighted=False),
    Family("squared_hinge", "", "float64", 100, rows=307, columns=20, storage="fortran"),
    Family("logistic", "l2", "float64", 100, rows=12, columns=30),
    Family("hinge", "l2", "float32", 100, rows=12, columns=30),
    Family("squared", "l1", "float64", 60, rows=50, columns=250),
    Family("logistic", "net", "float32", 60, rows=50, columns=250),
    Family("logistic", "", "float64", 70, rows=7001, columns=6, tiled=True),
    Family("poisson", "l2", "float32", 70, rows=7001, columns=6, tiled=True, storage="fortran"),
    Family("softmax", "l2", "float32", 30, rows=7001, columns=6, tiled=True, weighted=False),
    Family("pinball", "l2", "float32", 20, rows=7001, columns=6, tiled=True, weighted=False),
    Family("squared", "", "float32", 50, rows=20_011, columns=8),
    Family("logistic", "l2", "float32", 10, rows=60_013, columns=44, weighted=False),
    Family("logistic", "", "float64", 150, rows=101, columns=8, storage="sparse"),
    Family("squared", "net+box", "float32", 150, rows=101, columns=8, storage="sparse"),
    Family("pinball", "l2", "float64", 100, rows=101, columns=8, storage="sparse", weighted=False),
    Family("poisson", "l2", "float32", 50, rows=7001, columns=6, storage="sparse", tiled=True),
    Family("softmax", "", "float32", 80, rows=101, storage="disk"),
    Family("logistic", "l2", "float64", 40, rows=7001, columns=6, storage="disk", tiled=True),
    Family("huber", "l2", "float32", 100, call="jit"),
    Family("logistic", "", "float32", 100, call="vmap"),
    Family("pinball", "net+box", "float64", 50, call="vmap"),
    Family("logistic", "", "float64", 100, call="batch"),
    Family("poisson", "net+box", "float32", 70, call="batch"),
    Family("logistic", "net+box", "float64", 60, call="path"),
    Family("softmax", "l2", "float32", 60, call="path"),
    Family("squared", "l2", "float64", 100, rows=30, columns=80),
    Family("outputs", "l2", "float32", 60, rows=30, columns=80),
    Family("logistic", "l2", "float32", 100, rows=30, columns=80, weighted=False),
    Family("poisson", "l2", "float64", 80, rows=30, columns=80),
    Family("huber", "l2", "float64", 80, rows=30, columns=80),
    Family("squared_hinge", "l2", "float32", 60, rows=30, columns=80),
    Family("gamma", "l2", "float64", 40, rows=30, columns=80, intercept=False),
    Family("pinball", "l2", "float64", 80, rows=30, columns=80),
    Family("hinge", "l2", "float64", 60, rows=70, columns=100, weighted=False),
    Family("squared", "net+box", "float64", 80, rows=150, columns=80),
    Family("logistic", "l1", "float32", 60, rows=150, columns=80),
    Family("logistic", "l2", "float64", 100, rows=2003, columns=8),
    Family("squared", "l2", "float32", 100, rows=2003, columns=8),
    Family("squared", "l1", "float64", 20, rows=200, columns=250),
    Family("logistic", "net", "float32", 20, rows=300, columns=250),
]
_BY_SEED = [family for family in FAMILIES for _ in range(family.count)]
SEEDS = len(_BY_SEED)


def family_of(seed):
    """Neighbouring seeds share a family, so a range of them compiles little."""
    return _BY_SEED[seed % SEEDS]


def _columns(family, random, digits):
    rows, columns = family.rows, family.columns
    x = awkward_columns(random, rows, columns, digits)
    trait = random.integers(10)
    if trait == 0:
        x = np.round((x / 30 + x[:, :1]) * 4.0**digits) / 4.0**digits
    elif trait == 1:
        # All levels of a factor, some of them rare.
        levels = random.integers(1, columns + 1)
        chances = random.dirichlet(np.full(levels, 0.5))
        x[:, :levels] = random.choice(levels, rows, p=chances)[:, None] == np.arange(levels)
    elif trait == 2:
        x[:, -1] = x[:, 0]
    elif trait == 3:
        x = np.round(x)
    if family.storage == "sparse":
        x[:, 2:] *= random.random((rows, 1 if random.random() < 0.5 else columns - 2)) < 0.3
    return x


def _labels(family, x, random):
    name, signal = family.name, random.choice([0.3, 1, 1, 3, 10])
    case = labelled(name, x, random, signal=signal, offset=family.kinds == "l2")
    trait = random.integers(8)
    if trait == 0 and (name in OPEN or "hinge" in name):
        common = random.permutation(len(x)) >= max(1, len(x) // 1000)
        return case.replace(y=np.where(common, 0, np.maximum(case.y, 1)))
    if trait < 3 and name not in ("logistic", "softmax") and "hinge" not in name:
        unit = 10.0 ** random.integers(-6, 7)
        return case.replace(y=case.y * unit, setting=case.setting * (unit if name == "huber" else 1))
    return case


def draw_weights(family, random):
    """Even, uneven or spanning many orders of magnitude, and 0 in all but any number of rows."""
    rows, span = family.rows, np.finfo(family.dtype).precision
    weights = random.lognormal(0, random.choice([0, 1, 2]), rows)
    if random.random() < 0.15:
        weights = 10 ** random.uniform(-span / 2, span / 2, rows)
    kept = random.choice([1, 3, rows // 4, rows // 2, *[rows] * 6])
    return np.where(random.permutation(rows) < kept, weights, 0)


def draw(family, random):
    """One valid problem. Rows of weight 0 hold NaN."""
    columns, digits = family.columns, np.finfo(family.dtype).precision
    x = _columns(family, random, digits)
    case = _labels(family, x, random)
    scale = 2 ** np.round(random.uniform(-13, 13, columns) * (random.random() < 0.5))
    shifted = (random.random(columns) < 0.2) & ((family.storage != "sparse") | (np.arange(columns) < 2))
    x = (x + np.round(10 ** random.uniform(0, digits / 5, columns)) * shifted) * scale
    if family.intercept and random.random() < 0.1:
        x[:, 0], scale[0] = 1.7e9 + 3600 * random.integers(10_000, size=family.rows), 1e7
    weights = draw_weights(family, random) if family.weighted else None
    if weights is not None and family.call != "batch":
        x = np.where((weights[:, None] > 0) | (x == 0), x, np.nan)
    order = np.argsort(case.y.reshape(len(x), -1)[:, 0]) if random.random() < 0.2 else np.arange(len(x))
    rows = {"x": x, "y": case.y, "weights": weights, "offset": case.offset}
    case = case.replace(**{name: None if a is None else a[order] for name, a in rows.items()})
    return penalized(case.replace(intercept=family.intercept), random, family.kinds, scale).astype(
        family.dtype
    )


def spoiled(case, random):
    """The case with one invalid value in a kept row, and the name of the argument that holds it."""
    row = random.choice(
        len(case.x), p=None if case.weights is None else (case.weights > 0) / (case.weights > 0).sum()
    )
    label = {"softmax": 3, "logistic": 2, "hinge": 0.5, "poisson": -1, "gamma": 0}.get(case.name, np.inf)
    faults = [
        ("x", np.nan),
        ("x", -np.inf),
        ("y", label),
        ("weights", -1),
        ("weights", np.nan),
        ("offset", np.nan),
    ]
    faults = [fault for fault in faults if getattr(case, fault[0]) is not None]
    name, value = faults[random.integers(len(faults))]
    array = np.array(getattr(case, name))
    array[(row, *(random.integers(size) for size in array.shape[1:]))] = value
    return case.replace(**{name: array}), name
