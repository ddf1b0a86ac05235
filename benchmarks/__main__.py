"""Times the workloads. Each result is first checked against a per-sample loop of plain autograd."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .cases import CASES

# Long enough for the previous contestant's threads to stop spinning.
PAUSE_SECONDS = 0.25
TOLERANCE = {"float32": 1e-4, "float64": 1e-5}


class Worker:
    def __init__(self, stack: ExitStack, python: str, name: str, case: str, threads: int) -> None:
        self.name = name
        self.file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "results.npz"
        command = [python, "-m", "benchmarks.worker", name, case, str(threads), str(self.file)]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self.report: dict[str, Any] = self._read()

    def time_once(self) -> None:
        """Times the second of two calls, so that no contestant pays for the others' use of the caches."""
        assert self.process.stdin
        time.sleep(PAUSE_SECONDS)
        for _ in range(2):
            print(file=self.process.stdin, flush=True)
            seconds = self._read()
        self.report.setdefault("ms", []).append(1e3 * seconds)

    def relative_error(self, reference: "Worker") -> float:
        def rows(worker: Worker) -> Any:
            arrays = np.load(worker.file)
            return np.hstack([arrays[k].reshape(len(arrays[k]), -1) for k in sorted(arrays)])

        got, want = rows(self), rows(reference)
        return float((np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max())

    def _read(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline() or sys.exit(f"error: {self.name} failed"))


def measure(case: str, pythons: dict[str, str], rounds: int, threads: int) -> dict[str, Any]:
    with ExitStack() as stack:
        reference = Worker(stack, sys.executable, "loop", case, threads)
        workers = [Worker(stack, python, name, case, threads) for name, python in pythons.items()]
        running = [worker for worker in workers if "absent" not in worker.report]
        for worker in running:
            error = worker.report["relative_error"] = worker.relative_error(reference)
            if not error <= TOLERANCE[CASES[case].dtype]:
                sys.exit(f"error: on {case}, {worker.name} differs from the loop by {error:.1e}")
        for _ in range(rounds):
            for worker in running:
                worker.time_once()
        return {worker.name: worker.report for worker in workers}


def cell(report: dict[str, Any]) -> str:
    if "absent" in report:
        return str(report["absent"])
    return f"{min(report['ms']):.1f} ({statistics.median(report['ms']):.1f})"


def speedup(report: dict[str, Any], ours: dict[str, Any]) -> str:
    return "-" if "absent" in report else f"{min(report['ms']) / min(ours['ms']):.1f}x"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="PREFIX", help=f"of {', '.join(CASES)}")
    parser.add_argument(
        "--rounds", type=int, default=9, help="interleaved timings of each contestant"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every timing here")
    parser.add_argument("--wheel-python", metavar="PYTHON", help="what --wheel PATH sets up")
    args = parser.parse_args()
    if unknown := [p for p in args.cases if not any(case.startswith(p) for case in CASES)]:
        parser.error(f"no case starts with {unknown[0]}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    wheel = {"wheel": args.wheel_python} if args.wheel_python else {}
    pythons = (
        {"overlay": sys.executable}
        | wheel
        | dict.fromkeys(("stock", "jax", "floor"), sys.executable)
    )
    threads = len(os.sched_getaffinity(0))
    print(f"Milliseconds, best (median) of {args.rounds} interleaved rounds, on {threads} cores\n")
    columns = ["case", *pythons, "stock / overlay", "jax / overlay", "what"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    results = {}
    for case in (c for c in CASES if c.startswith(tuple(args.cases) or "")):
        reports = results[case] = measure(case, pythons, args.rounds, threads)
        ratios = (speedup(reports[peer], reports["overlay"]) for peer in ("stock", "jax"))
        row = [case, *map(cell, reports.values()), *ratios, CASES[case].summary]
        print("| " + " | ".join(row) + " |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
