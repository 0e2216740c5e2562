"""What a script that fits once waits for, before and after JAX's persistent cache is filled."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from bench.clock import best_ms, timed
from bench.contenders import CONTENDERS, OURS
from bench.report import compared
from bench.workloads import simulated

FITS = (("squared", 2_000, 20), ("logistic", 2_000, 20), ("logistic", 20_000, 40), ("logistic", 200_000, 40))


def _in_new_process(fit, **settings):
    """The milliseconds of the first call and of a warm one."""
    command = [sys.executable, "-m", "bench.first", *map(str, fit)]
    output = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True)
    return tuple(map(float, output.stdout.split()))


def run():
    rows = []
    for fit in FITS:
        with tempfile.TemporaryDirectory() as folder:
            cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            for how in ("empty cache", "cached"):
                first, warm = _in_new_process(fit, **cache)
                rows.append(compared("first {} fit, {:,} × {}, {}".format(*fit, how), first, "warm", warm))
    return rows


if __name__ == "__main__":
    import jaxrisk  # noqa: F401

    problem = simulated(sys.argv[1], *map(int, sys.argv[2:]), l2=1e-4)
    call = partial(CONTENDERS[OURS].fit, problem, None)
    print(timed(call)[0], best_ms(call, 0.1))
