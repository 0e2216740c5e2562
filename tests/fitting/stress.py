"""Check the linear fits of seeds FIRST to STOP − 1 against independent solvers, and list those that fail."""

import argparse
import contextlib
import faulthandler
import functools
import itertools
import tempfile
import time
import warnings
from unittest import mock

import h5py
import jax
import numpy as np
import pytest
from scipy import sparse

import jaxrisk as jxr
from jaxrisk.passes import tiles
from tests.fitting import reference
from tests.fitting.families import SEEDS, SPARSE_SHARE, draw, draw_weights, family_of, spoiled

_MEMBERS = 3
_SCALES = np.array([64, 1, 1 / 64])
_HANG_SECONDS = 300


def _sparse(x):
    """Zeros are stored too, from the first row on, until every matrix of this shape has as many entries."""
    stored = (x != 0).ravel()
    stored[np.flatnonzero(~stored)[: int(SPARSE_SHARE * x.size) - stored.sum()]] = True
    places = np.nonzero(stored.reshape(x.shape))
    return sparse.csr_array((x[places], places), shape=x.shape)


@contextlib.contextmanager
def _stored(family, x):
    if family.storage == "disk":
        with tempfile.TemporaryFile() as file, h5py.File(file, "w") as table:
            yield table.create_dataset("x", data=x)
    else:
        yield {"dense": np.asarray, "fortran": np.asfortranarray, "sparse": _sparse}[family.storage](x)


def _call(case, function=jxr.fit_linear, **options):
    options = {"weights": case.weights, "offset": case.offset, "penalty": case.penalty} | options
    return function(case.loss, case.x, case.y, intercept=case.intercept, **options)


@functools.lru_cache(1)
def _traced(family):
    def solve(numbers):
        return _call(reference.Case(family.name, kinds=family.kinds, **numbers))

    return jax.jit(jax.vmap(solve) if family.call == "vmap" else solve)


def _fits(family, case, random):
    """The problems that one call solves, the first of them `case`, and their stacked fits."""
    if family.call == "bare":
        with _stored(family, case.x) as x:
            return [case], jax.tree.map(lambda a: np.asarray(a)[None], reference.fit(case.replace(x=x)))
    if family.call == "jit":
        return [case], jax.tree.map(lambda a: np.asarray(a)[None], _traced(family)(case.numbers))
    if family.call == "vmap":
        cases = [case, *(draw(family, random) for _ in range(_MEMBERS - 1))]
        return cases, _traced(family)(jax.tree.map(lambda *a: np.stack(a), *(c.numbers for c in cases)))
    with warnings.catch_warnings(action="ignore", category=jxr.RiskWarning):
        if family.call == "path":
            cases = [case.replace(l1=scale * case.l1, l2=scale * case.l2) for scale in _SCALES]
            return cases, _call(case, jxr.fit_path, scales=_SCALES)
        others = (draw_weights(family, random).astype(family.dtype) for _ in range(_MEMBERS - 1))
        weights = np.stack([case.weights, *others])
        return [case.replace(weights=w) for w in weights], _call(case, jxr.fit_batch, weights=weights)


def _lane(fits, index):
    return jax.tree.map(lambda a: np.asarray(a)[index], fits)


def _judge(case, result, remarks):
    """The gap is true and the status is right. Returns the least objective found, where that is fair."""
    status = jxr.Status(int(result.status))
    value, best = reference.objective_of(case, result), reference.minimum(case, result.predictor)
    wrong = value - best > result.gap or (status == jxr.Status.OK and reference.is_separated(case))
    if wrong and reference.has_faint_directions(case, result):
        # The promises hold over the numerical column space, which the other solvers have left.
        remarks.add("faint")
        best = value
    elif wrong:
        assert status != jxr.Status.OK or not reference.is_separated(case), "OK on separated data"
    reference.check_gap(case, result, best)
    reference.check_rank(case, result)
    assert status in (jxr.Status.OK, jxr.Status.NOT_ATTAINED), f"{status.name} with gap {result.gap}"
    if status == jxr.Status.NOT_ATTAINED:
        reference.check_direction(case, result.direction)
    if not reference.is_within_tolerance(case, result, float(result.gap)):
        # The fit claims the rounding floor, so it must be as near the minimum as `tol` asks.
        assert reference.is_within_tolerance(case, result, value - best), (
            f"{status.name}, off by {value - best}"
        )
        remarks.add("loose")
    return min(best, value)


def _check_invalid(family, case, random, remarks):
    case, name = spoiled(case, random)
    if family.call not in ("jit", "vmap"):
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            _fits(family, case, random)
        return
    cases, fits = _fits(family, case, random)
    bad = _lane(fits, 0)
    values = jax.tree.leaves((bad.predictor, bad.objective, bad.risk, bad.gap))
    assert bad.status == jxr.Status.INVALID and all(np.isnan(v).all() for v in values), f"accepted bad {name}"
    for index in range(1, len(cases)):
        _judge(cases[index], _lane(fits, index), remarks)


def check_seed(family, seed):
    """Draw a problem, and check its fit. Some are also stopped early, and some made invalid.

    Returns remarks: "loose" if a fit within `tol` proved only a larger gap, and "faint" if another solver
    did better along directions that are lost in the rounding of x.
    """
    random, remarks = np.random.default_rng(seed), set()
    case = draw(family, random)
    small = mock.patch.multiple(tiles, _CPU_TILE_BYTES=1 << 15, _CPU_STREAMING_BYTES=1 << 14)
    wide = family.call in ("jit", "vmap") and family.dtype == "float64"
    with jax.enable_x64(wide), small if family.tiled else contextlib.nullcontext():
        cases, fits = _fits(family, case, random)
        best = [_judge(member, _lane(fits, index), remarks) for index, member in enumerate(cases)]
        if family.call == "bare" and seed % 3 == 0:
            with _stored(family, case.x) as x:
                early = reference.fit(case.replace(x=x), max_steps=random.integers(10))
            reference.check_gap(case, early, best[0])
        if seed % 10 == 0:
            _check_invalid(family, case, random, remarks)
    return remarks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=SEEDS)
    arguments, failed = parser.parse_args(), []
    for family, group in itertools.groupby(range(arguments.first, arguments.stop), family_of):
        seeds, began = list(group), time.process_time()
        for seed in seeds:
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            try:
                for remark in check_seed(family, seed):
                    print(f"  seed {seed}: {remark}", flush=True)
            except (Exception, pytest.fail.Exception) as error:
                failed.append(seed)
                print(f"  seed {seed} failed: {type(error).__name__}: {error}", flush=True)
        faulthandler.cancel_dump_traceback_later()
        shown = " ".join(str(field) for field in (*family[:3], *family[4:8]) if field)
        print(
            f"{seeds[0]} to {seeds[-1]}: {shown}, {time.process_time() - began:.0f} CPU-seconds", flush=True
        )
    print(f"{len(failed)} of {arguments.stop - arguments.first} failed.", *failed)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
