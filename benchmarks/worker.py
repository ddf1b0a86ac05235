"""Runs one contestant, in a process of its own. usage: worker CONTESTANT DEVICE THREADS

Each line of input is a JSON list of a method of `Server` and its arguments. The answer is one line
of JSON, with the method's result or its error.
"""

import functools
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from .cases import CASES
from .contestants import IN_JAX, Contestant, Entry, Jax, Run, Torch, seconds_of

#: A shorter call is repeated, so that nobody pays for the others' use of the processor's caches.
_LONG_CALL_SECONDS = 0.3


class Server:
    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self.run: Run = dict
        self.compiler_cache = ExitStack()

    @functools.cached_property
    def contestant(self) -> Contestant:
        """Imports torch or JAX in the first request, so that its answer can report a failure."""
        return (Jax if self.name in IN_JAX else Torch)(self.name, self.device)

    def prepare_case(self, file: str, name: str) -> dict[str, Any]:
        return self._prepare(Path(file), lambda contestant: contestant.enter(CASES[name]))

    def prepare_job(self, file: str, name: str, scale: float) -> dict[str, Any]:
        def enter(contestant: Contestant) -> Entry | None:
            # The jobs import torch, which JAX's process does not need for the other cases.
            import torch

            from .jobs.tables import JOBS

            torch.manual_seed(0)
            return JOBS[name].enter(contestant, scale)

        return self._prepare(Path(file), enter)

    def _prepare(self, file: Path, enter: Callable[[Contestant], Entry | None]) -> dict[str, Any]:
        """Makes the first call, and saves its results to be checked."""
        contestant, self.run = self.contestant, dict
        self.compiler_cache.close()
        self.compiler_cache.enter_context(contestant.empty_cache(file.parent))
        contestant.about = {"version": contestant.version}
        if (entry := enter(contestant)) is None:
            return {"absent": "-"}
        start = time.perf_counter()
        with contestant.compiling() if contestant.first_call_compiles else nullcontext():
            results = entry.run()
        report = contestant.about | {"first_call_seconds": time.perf_counter() - start}
        if isinstance(results, dict):
            report["result_bytes"] = sum(t.nbytes for t in results.values())
        np.savez(file, **{k: contestant.to_numpy(t) for k, t in entry.checked(results).items()})
        self.run = entry.run
        return report

    def seconds(self, turn_seconds: float) -> float:
        """Returns the best time of the calls in one turn."""
        if (first := seconds_of(self.run)) >= _LONG_CALL_SECONDS:
            return first
        deadline = time.perf_counter() + turn_seconds
        best = seconds_of(self.run)
        while time.perf_counter() < deadline:
            best = min(best, seconds_of(self.run))
        return best

    def peak_bytes(self) -> int | None:
        return self.contestant.peak_bytes(self.run)

    def gemm_rate(self, dtype: str) -> float:
        size = 1536 if self.device == "cpu" else 8192
        run = self.contestant.product(size, dtype)
        return 2 * size**3 / min(seconds_of(run) for _ in range(4))

    def bandwidth(self) -> float:
        assert isinstance(self.contestant, Torch)
        return self.contestant.bandwidth()


def main(name: str, device: str, threads: str) -> None:
    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    # What a library prints goes to stderr, so that it cannot be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = Server(name, device)
    for line in sys.stdin:
        method, *args = json.loads(line)
        try:
            answer = {"result": getattr(server, method)(*args)}
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            answer = {
                "absent": "not installed" if isinstance(error, ModuleNotFoundError) else "raises",
                "error": f"{type(error).__name__}: {first_line}",
                "traceback": traceback.format_exc(),
            }
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
