"""Time to a given accuracy.

Every contender starts from the same NumPy arrays, in its own process, and is scored by one NumPy objective.
Its time is its best warm run at the loosest tolerance that comes within the target (relative) of the best
objective that anyone found. Ours includes its checks, the transfer and the certificate.
"""

import math
import sys
import tempfile
from dataclasses import dataclass, field

from bench.contenders import CONTENDERS, is_ours, library
from bench.problem import save
from bench.worker import Worker, WorkerError

# A peer is stopped once a fit takes this many times the best peer's, which leaves room for noisy clocks.
PATIENCE = 3
# No limit is so short that a stall of the machine could trip it, nor so long that a fit could hang the run.
SHORTEST_MS, LONGEST_MS = 300, 60_000
# What a first call may take beyond the limit: to start thread pools, or to compile.
WARM_UP_MS, COMPILE_MS = 1_000, 60_000


@dataclass
class Result:
    """`outcome` is "reached", "stopped" (at `limit_ms`), "inaccurate", "missing" or "failed" (`error`)."""

    contender: str
    limit_ms: float
    outcome: str = "inaccurate"
    ms: float | None = None
    tol: float | None = None
    objective: float = math.inf
    first_call_ms: float | None = None
    default_ms: float | None = None
    read_ms: float | None = None
    error: str | None = None
    machine: dict = field(default_factory=dict)


class Race:
    """The contenders on one problem. `pythons` maps a library to the interpreter that has it."""

    def __init__(self, problem, pythons, apart):
        self.problem, self.pythons, self.apart = problem, pythons, apart
        self.best = math.inf
        self.results = {}

    def run(self, names):
        with tempfile.TemporaryDirectory() as folder:
            save(self.problem, folder)
            while names:
                for name in names:
                    self.results[name] = self._enter(name, folder)
                # A later contender may have found an objective that puts an earlier one off target.
                names = [r.contender for r in self._reached() if not self._on_target(r.objective)]
                for name in names:
                    del self.results[name]
        return list(self.results.values())

    def _reached(self):
        return [result for result in self.results.values() if result.outcome == "reached"]

    def _on_target(self, objective):
        return objective - self.best <= self.problem.target * abs(self.best)

    def _enter(self, name, folder):
        # Our own time never limits a peer's: the best peer is measured however slow it is.
        peer_ms = [result.ms for result in self._reached() if not is_ours(result.contender)]
        limited = peer_ms and not is_ours(name) and not self.apart
        limit_ms = min(max(PATIENCE * min(peer_ms), SHORTEST_MS), LONGEST_MS) if limited else LONGEST_MS
        result = Result(name, limit_ms)
        try:
            with Worker(self.pythons.get(library(name), sys.executable)) as worker:
                if worker.ask("enter", name, folder):
                    self._climb(worker, result, leads=not peer_ms)
                else:
                    result.outcome = "missing"
        except TimeoutError:
            result.outcome = "stopped"
        except (WorkerError, OSError) as error:
            result.outcome, result.error = "failed", str(error)
        return result

    def _fit(self, worker, tol, limit_ms):
        ms = worker.ask("fit", tol, seconds=limit_ms / 1e3)
        objective = worker.ask("score")
        self.best = min(self.best, objective)
        return ms, objective

    def _climb(self, worker, result, leads):
        contender, ours = CONTENDERS[result.contender], is_ours(result.contender)
        # The first call also finds the minimum: ours at its default, and the leading peer at its tightest,
        # so that neither side is judged by its own answer alone.
        first_tol = None if ours else contender.tolerances[-1 if leads else 0]
        grace_ms = COMPILE_MS if contender.compiles else WARM_UP_MS
        result.first_call_ms, _ = self._fit(worker, first_tol, result.limit_ms + grace_ms)
        result.machine = worker.ask("describe")
        if ours:
            result.default_ms = worker.ask("repeat", None)
        for tol in contender.tolerances:
            ms, result.objective = self._fit(worker, tol, result.limit_ms)
            if self._on_target(result.objective):
                result.outcome, result.tol, result.ms = "reached", tol, min(ms, worker.ask("repeat", tol))
                result.read_ms = worker.ask("read") if ours else None
                return
