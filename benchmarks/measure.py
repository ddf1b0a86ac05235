"""Checks the contestants' results against plain autograd, then times them in turns."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .cases import CASES, Case

#: By contestant, what was measured.
Reports = dict[str, dict[str, Any]]
# Long enough for the previous contestant's threads to stop spinning.
PAUSE_SECONDS = 0.05
# A contestant sits out the remaining rounds of a case once its timings add up to this.
PATIENCE_SECONDS = 1.5


class Worker:
    def __init__(self, stack: ExitStack, command: list[str], env: dict[str, str]) -> None:
        self.name = command[3]
        self.file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "results.npz"
        # So that no contestant finds another's compiled code, or that of an earlier run.
        env["TORCHINDUCTOR_CACHE_DIR"] = str(self.file.parent / "compiled")
        self.process = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
            )
        )

    def ask(self, *request: str) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit(f"error: {self.name} failed"))

    def time_once(self) -> float:
        """A short call is repeated, so that nobody pays for the others' use of the caches."""
        time.sleep(PAUSE_SECONDS)
        seconds: float = self.ask("seconds")
        return self.ask("seconds") if seconds < 0.3 else seconds

    def rows(self, case: Case) -> Any:
        arrays = np.load(self.file)
        count = len(next(iter(arrays.values()))) if case.vmapped else 1
        return np.hstack([arrays[name].reshape(count, -1) for name in sorted(arrays)])


class Contest:
    """The contestants' processes, on one device and number of threads."""

    def __init__(
        self, stack: ExitStack, pythons: dict[str, str], device: str, threads: int, with_jax: bool
    ) -> None:
        self.stack, self.pythons, self.device, self.threads = stack, pythons, device, threads
        self.workers: dict[tuple[str, bool], Worker] = {}
        stock = self._worker("stock")
        self.bandwidth: float = stock.ask("bandwidth")
        judges = (stock, self._worker("jax")) if with_jax and device == "cpu" else (stock,)
        self.gemm_rates: dict[str, float] = {
            dtype: max(worker.ask("gemm_rate", dtype) for worker in judges)
            for dtype in ("float32", "float64")
        }

    def run(self, name: str, contestants: list[str], rounds: int) -> Reports:
        case = CASES[name]
        # With a pool of two threads JAX never returns from the Laplacian.
        workers = {c: self._worker(c, c == "jax" and case.kind == "laplacian") for c in contestants}
        reports: Reports = {c: w.ask("prepare", name, str(w.file)) for c, w in workers.items()}
        running = {c: w for c, w in workers.items() if "absent" not in reports[c]}
        want = workers["loop"].rows(case)
        for c, worker in list(running.items()):
            if c != "batched":
                errors = np.linalg.norm(worker.rows(case) - want, axis=1)
                error = float((errors / np.linalg.norm(want, axis=1)).max())
                if not error <= case.tolerance and c.startswith("stock"):
                    reports[c] = {"absent": "wrong"}
                    del running[c]
                elif not error <= case.tolerance:
                    sys.exit(f"error: on {name}, {c} differs from plain autograd by {error:.1e}")
                reports[c]["relative_error"] = error
        timings: dict[str, list[float]] = {c: [] for c in running}
        for _ in range(rounds):
            for c, worker in running.items():
                if sum(timings[c]) < PATIENCE_SECONDS or c in ("overlay", "wheel", "compiled"):
                    timings[c].append(worker.time_once())
        for c, worker in running.items():
            reports[c]["ms"] = [1e3 * s * reports[c].get("scale", 1) for s in timings[c]]
            if c != "loop" and min(timings[c]) < PATIENCE_SECONDS:
                reports[c]["peak_bytes"] = worker.ask("peak_bytes")
        return reports | {"floor": {"ms": [1e3 * self._floor(case, reports["overlay"])]}}

    def _floor(self, case: Case, ours: dict[str, Any]) -> float:
        moved = sum(a.nbytes for arrays in case.inputs() for a in arrays.values())
        moved += ours["result_bytes"]
        return max(case.flops / self.gemm_rates[case.dtype], moved / self.bandwidth)

    def _worker(self, name: str, wide_pool: bool = False) -> Worker:
        if (name, wide_pool) not in self.workers:
            python = self.pythons.get(name, sys.executable)
            command = [python, "-m", "benchmarks.worker", name, self.device, str(self.threads)]
            env = os.environ | ({"PJRT_NPROC": "8", "NPROC": "8"} if wide_pool else {})
            env |= {"THP_MEM_ALLOC_ENABLE": "1"} if name == "stock-huge" else {}
            self.workers[name, wide_pool] = Worker(self.stack, command, env)
        return self.workers[name, wide_pool]
