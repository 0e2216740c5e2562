"""Time public functions through each way of calling them, on shapes from a fresh seed, worst ratio first.

Each function meets each way once in each precision, on a shape that the seed draws. Its rival is the faster
of the plain JAX formula, called the same way but always compiled, and a host library for NumPy arguments.
"""

import argparse
import functools
import random
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal

from bench import report
from bench.cases import CASES, SMOOTH
from bench.clock import best_ms_in_turns
from bench.memory import watched

WAYS, DTYPES = (*SMOOTH, "estimator"), ("float32", "float64")
LANES = np.linspace(1, 1.5, 4).tolist()
HEADINGS = ("work", "ours", "first call", "peak MB", "against", "its time", "ratio", "needs", "remark")
# Results that are further apart than this part of their size get a remark.
AGREEMENT = 0.02


def _prime_above(number):
    return next(n for n in range(number, 2 * number) if all(n % k for k in range(2, int(n**0.5) + 1)))


def _usual(rng):
    return rng.normal(size=(rng.integers(5_000, 40_000), rng.integers(10, 60)))


SHAPES = {
    "tiny": lambda rng: rng.normal(size=(rng.integers(40, 200), rng.integers(2, 6))),
    "tall": lambda rng: rng.normal(size=(rng.integers(200_000, 400_000), rng.integers(4, 30))),
    "wide": lambda rng: rng.normal(size=(rng.integers(60, 150), rng.integers(200, 400))),
    "prime": lambda rng: rng.normal(size=(_prime_above(rng.integers(10_000, 60_000)), rng.integers(10, 60))),
    "Fortran": lambda rng: np.asfortranarray(_usual(rng)),
    "one class": _usual,
    "rare one-hot": lambda rng: np.c_[
        x := _usual(rng), np.eye(21)[rng.zipf(2.5, len(x)).clip(0, 21) - 1, 1:]
    ],
    "heavy tails": lambda rng: rng.standard_t(2, _usual(rng).shape),
    "correlated": lambda rng: scipy.signal.lfilter([0.14], [1, -0.99], _usual(rng)),
}


def _sample(shape, seed, dtype):
    rng = np.random.default_rng(seed)
    x = SHAPES[shape](rng)
    margins = x @ rng.normal(size=x.shape[1])
    margins = 2 * margins / margins.std() + rng.logistic(size=len(x))
    y = margins > np.quantile(margins, 0.999 if shape == "one class" else 0.5)
    return x.astype(dtype), y.astype(dtype)


def _arguments(case, way, x, y):
    first, *others = case.inputs(1.0, x, y)
    if way == "vmap":
        first = jax.tree.map(lambda *lanes: np.stack(lanes), *(case.inputs(t, x, y)[0] for t in LANES))
    if way in ("NumPy", "estimator"):
        return first, *others
    return jax.tree.map(lambda a: jnp.array(a) if isinstance(a, np.ndarray) else a, (first, *others))


def _squares(function, *arguments):
    return sum(jnp.square(a).sum() for a in jax.tree.leaves(function(*arguments)) if eqx.is_inexact_array(a))


def _transformed(function, way):
    if way == "vmap":
        return lambda first, *others: jax.vmap(lambda lane: function(lane, *others))(first)
    if way == "grad":
        return lambda *arguments: eqx.filter_grad(functools.partial(_squares, function))(*arguments)
    return function


def _distance(ours, theirs):
    ours, theirs = (
        np.concatenate([np.ravel(a) for a in jax.tree.leaves(r)], dtype=float) for r in (ours, theirs)
    )
    return np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-30)


def cell(name, way, dtype, seed, seconds):
    """One row of the table."""
    case, draw = CASES[name], random.Random(f"{seed} {name} {way} {dtype}")
    shape = draw.choice(list(SHAPES))
    x, y = _sample(shape, draw.randrange(10**6), dtype)
    arguments = _arguments(case, way, x, y)
    ours = case.estimator if way == "estimator" else _transformed(case.ours, way)
    functions = {
        "ours": jax.jit(ours) if way in ("jit", "vmap", "grad") else ours,
        "plain JAX": jax.jit(_transformed(case.plain, way)),
        **({"host library": case.host} if case.host and way in ("NumPy", "estimator") else {}),
    }
    calls = {who: lambda f=f: jax.block_until_ready(f(*arguments)) for who, f in functions.items()}
    first_ms, added = watched(calls["ours"])
    result = calls["ours"]()
    apart = {who: _distance(result, calls[who]()) for who in list(calls)[1:]}
    times = dict(zip(calls, best_ms_in_turns(calls.values(), seconds), strict=True))
    ms, best = times.pop("ours"), min(times, key=times.get)
    return {
        "work": f"{name}, {way}, {dtype}, {shape} {x.shape[0]:,} × {x.shape[1]}",
        "ours": ms,
        "first call": first_ms,
        "peak MB": round(added),
        "against": best,
        "its time": times[best],
        "ratio": times[best] / ms,
        "needs": 1 / case.allowance,
        "remark": "" if apart[best] <= AGREEMENT else f"the results differ by {apart[best]:.0%}",
    }


def show(rows, seed):
    short = [row for row in rows if row["ratio"] < row["needs"]]
    print(f"Seed {seed}: {len(short)} of {len(rows)} rows are below the ratio that they need.")
    print("A guarded risk may take 1.2 times as long as its rival. Peak memory includes compiling.")
    print(report.header(HEADINGS))
    for row in sorted(rows, key=lambda row: row["ratio"]):
        print(report.cells(row[heading] for heading in HEADINGS))


def main():
    functions = list(dict.fromkeys(name.split(",")[0] for name in CASES))
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(functions)}")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--way", action="append", choices=WAYS)
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument(
        "--seconds", type=float, default=0.2, help="how long each row's contenders take turns"
    )
    options, rows = parser.parse_args(), []
    if unknown := set(options.names) - set(functions):
        parser.error(f"no case for {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    cells = [
        (name, way, dtype)
        for name, case in CASES.items()
        for way in case.ways + ("estimator",) * bool(case.estimator)
        for dtype in options.dtype or DTYPES
        if name.split(",")[0] in (options.names or functions) and way in (options.way or WAYS)
    ]
    try:
        for name, way, dtype in cells:
            with jax.enable_x64(dtype == "float64"):
                rows.append(cell(name, way, dtype, options.seed, options.seconds))
            # So that each first call is one, and programs do not pile up.
            jax.clear_caches()
    finally:
        show(rows, options.seed)


if __name__ == "__main__":
    main()
