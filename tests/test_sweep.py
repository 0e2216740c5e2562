"""The benchmark's sweep keeps up with the public names."""

import inspect

import jaxrisk as jxr
from bench.cases import CASES


def test_the_sweep_times_every_public_function():
    named = {name: getattr(module, name) for module in (jxr, jxr.laws) for name in module.__all__}
    functions = {name for name, value in named.items() if inspect.isfunction(value)}
    assert functions <= {name.split(",")[0] for name in CASES}
