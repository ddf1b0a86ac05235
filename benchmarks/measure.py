"""Checks the contestants' results against plain autograd, then times them in turns."""

import json
import math
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .contestants import IN_JAX, OURS

#: What was measured of one contestant. With no timings it has "absent", a word for the table.
Report = dict[str, Any]
#: By contestant.
Reports = dict[str, Report]
#: The contestant that uses plain autograd, and whose results count as right.
REFERENCE = "loop"
# Long enough for the previous contestant's threads to stop spinning.
PAUSE_SECONDS = 0.05


class Trial(NamedTuple):
    #: The worker's method that prepares the case, and its arguments after the file.
    request: tuple[object, ...]
    #: How far a result may be from plain autograd's, relative to its norm.
    tolerance: float
    #: Whether the arrays have a row for each sample, so that each sample is checked apart.
    by_sample: bool
    #: Whether JAX gets eight threads. With a pool of two it deadlocks in some calls of LAPACK.
    wide_pool: bool


class Pace(NamedTuple):
    rounds: int
    #: In each turn, a short call is repeated for this long.
    turn_seconds: float = 0
    #: A rival sits out the remaining rounds of a case once its timings add up to this.
    patience_seconds: float = math.inf
    #: A worker that has not answered by then is killed.
    limit_seconds: float | None = None
    times_reference: bool = True


class Failure(Exception):
    """A contestant has no result. The report says why."""

    def __init__(self, **report: str) -> None:
        super().__init__(report["error"])
        self.report: Report = report


class Worker:
    def __init__(
        self, stack: ExitStack, command: list[str], env: dict[str, str], limit_seconds: float | None
    ) -> None:
        self.limit_seconds = limit_seconds
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.file = Path(folder) / "results.npz"
        # So that no contestant finds another's compiled code, or that of an earlier run.
        env["TORCHINDUCTOR_CACHE_DIR"] = str(self.file.parent / "compiled")
        self.process = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=env
            )
        )

    def ask(self, *request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(f"{json.dumps(request)}\n".encode())
        except BrokenPipeError:
            raise self._crash() from None
        if not select.select([self.process.stdout], [], [], self.limit_seconds)[0]:
            self.process.kill()
            self.process.wait()
            raise Failure(absent="times out", error=f"no answer in {self.limit_seconds} s")
        if not (line := self.process.stdout.readline()):
            raise self._crash()
        if "result" not in (answer := json.loads(line)):
            raise Failure(**answer)
        return answer["result"]

    def _crash(self) -> Failure:
        return Failure(absent="crashes", error=f"its process ended with {self.process.wait()}")

    def rows(self, by_sample: bool) -> NDArray[Any]:
        with np.load(self.file) as saved:
            arrays = [saved[name] for name in sorted(saved)]
        count = len(arrays[0]) if by_sample else 1
        return np.hstack([array.reshape(count, -1) for array in arrays])


def relative_error(found: NDArray[Any], want: NDArray[Any], tolerance: float) -> float:
    """Returns the largest error of a row, or raises Failure if that is above the tolerance."""
    if found.shape != want.shape:
        raise Failure(absent="wrong", error=f"{found.size} numbers in place of {want.size}")
    error = float((np.linalg.norm(found - want, axis=1) / np.linalg.norm(want, axis=1)).max())
    if not error <= tolerance:
        raise Failure(absent="wrong", error=f"it differs from plain autograd by {error:.1e}")
    return error


class Contest:
    """The contestants' processes, on one device and number of threads."""

    def __init__(
        self, stack: ExitStack, pythons: dict[str, str], device: str, threads: int, pace: Pace
    ) -> None:
        self.stack, self.pythons, self.device, self.threads = stack, pythons, device, threads
        self.pace = pace
        self.workers: dict[tuple[str, bool], Worker] = {}

    def run(self, trial: Trial, contestants: Sequence[str]) -> Reports:
        """Returns the reports. One contestant's failure stops no other, unless it is REFERENCE."""
        pace = self.pace
        running = {c: self.worker(c, trial.wide_pool) for c in contestants}
        reports: Reports = {c: {"absent": "-"} for c in contestants}

        @contextmanager
        def dropped_if_it_fails(contestant: str) -> Iterator[None]:
            try:
                yield
            except Failure as failure:
                reports[contestant] = failure.report
            if "absent" in reports[contestant]:
                del running[contestant]

        def prepare(contestant: str) -> None:
            method, *args = trial.request
            worker = running[contestant]
            reports[contestant] = worker.ask(method, str(worker.file), *args)

        with dropped_if_it_fails(REFERENCE):
            prepare(REFERENCE)
        if REFERENCE not in running:
            return reports
        want = running[REFERENCE].rows(trial.by_sample)
        for c in [c for c in running if c != REFERENCE]:
            with dropped_if_it_fails(c):
                prepare(c)
                # An ordinary backward pass has another result: the mean of the gradients.
                if c != "batched" and "absent" not in reports[c]:
                    found = running[c].rows(trial.by_sample)
                    reports[c]["relative_error"] = relative_error(found, want, trial.tolerance)
        if not pace.times_reference:
            del running[REFERENCE]

        timings: dict[str, list[float]] = {c: [] for c in running}
        for _ in range(pace.rounds):
            for c, worker in list(running.items()):
                if c in OURS or sum(timings[c]) < pace.patience_seconds:
                    time.sleep(PAUSE_SECONDS)
                    with dropped_if_it_fails(c):
                        timings[c].append(worker.ask("seconds", pace.turn_seconds))
        for c, worker in list(running.items()):
            reports[c]["ms"] = [1e3 * s * reports[c].get("scale", 1) for s in timings[c]]
            if c != REFERENCE and min(timings[c]) < pace.patience_seconds:
                with dropped_if_it_fails(c):
                    reports[c]["peak_bytes"] = worker.ask("peak_bytes")
        return reports

    def worker(self, name: str, wide_pool: bool = False) -> Worker:
        """Returns the contestant's process, and starts one if it has none that is alive."""
        wide_pool = wide_pool and name in IN_JAX
        known = self.workers.get((name, wide_pool))
        if known is None or known.process.poll() is not None:
            python = self.pythons.get(name, sys.executable)
            command = [python, "-m", "benchmarks.worker", name, self.device, str(self.threads)]
            env = os.environ | ({"PJRT_NPROC": "8", "NPROC": "8"} if wide_pool else {})
            env |= {"THP_MEM_ALLOC_ENABLE": "1"} if name == "stock-huge" else {}
            known = Worker(self.stack, command, env, self.pace.limit_seconds)
            self.workers[name, wide_pool] = known
        return known
