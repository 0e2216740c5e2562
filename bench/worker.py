"""A contender's own process: `Worker` starts it, and `Service` answers inside it, in lines of JSON."""

import json
import os
import select
import subprocess
import sys
import traceback
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bench import machine
from bench.clock import best_ms, timed
from bench.contenders import CONTENDERS
from bench.problem import objective, restore

# These hold OpenBLAS to an old kernel, which would handicap the peers.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class WorkerError(Exception):
    """The worker raised or died."""


class Worker:
    """A context manager, so that a fit that overran never competes with the next one."""

    def __init__(self, python=sys.executable):
        self.process = subprocess.Popen(
            [python, "-m", "bench.worker"],
            cwd=Path(__file__).parents[1],
            env={name: value for name, value in os.environ.items() if name not in UNSET},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def ask(self, method, *arguments, seconds=None):
        """Call a method of `Service`; `TimeoutError` after `seconds`."""
        print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], seconds)[0]:
            raise TimeoutError
        error, answer = json.loads(self.process.stdout.readline() or '["the process died", null]')
        if error:
            raise WorkerError(error)
        return answer


class Service:
    def enter(self, name, folder):
        """Become this contender, on the problem saved in `folder`. False if it is not installed."""
        contender = CONTENDERS[name]
        if find_spec(contender.module.partition(".")[0]) is None:
            return False
        import_module(contender.module)
        self.solve, self.problem = contender.fit, restore(folder)
        return True

    def fit(self, tol):
        ms, self.params = timed(lambda: self.solve(self.problem, tol))
        return ms

    def score(self):
        return objective(self.problem, *self.params)

    def repeat(self, tol):
        return best_ms(lambda: self.solve(self.problem, tol))

    def read(self):
        """One read of x, as a product with a vector, which BLAS shares among the cores."""
        x = self.problem.x
        vector = np.ones(x.shape[1], x.dtype)
        return best_ms(lambda: x @ vector, 0.2)

    def table(self, module):
        return import_module(f"bench.{module}").run()

    def describe(self):
        return machine.describe()


def _serve():
    # Libraries print, some of them from C, so the answers move to a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Loose tolerances and separated data are meant, and the objective judges the result.
    warnings.showwarning = lambda *_, **__: None
    service = Service()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = None, getattr(service, method)(*arguments)
        except Exception as error:
            reply = traceback.format_exception_only(error)[0].splitlines()[0], None
        print(json.dumps(reply, default=float), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
