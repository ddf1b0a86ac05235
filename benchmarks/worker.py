"""One contestant, in a process of its own. usage: worker CONTESTANT DEVICE THREADS

It answers each line, a JSON list of a method of `Contestant` and its arguments, with one of JSON.
"""

import ctypes
import gc
import importlib
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .cases import CASES, Case

CHECKED_SAMPLES = 8
Run = Callable[[], Any]


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_resident_bytes(run: Run) -> int:
    """Returns how far one call raises the resident memory, from a heap that holds nothing spare."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    run()
    return _status_bytes("VmHWM") - before


class Contestant:
    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self.run: Run = dict
        self.about: dict[str, Any] = {}

    def make(self, case: Case) -> Run | None:
        """The call to time, which returns when its results are there."""
        raise NotImplementedError

    def product(self, size: int, dtype: str) -> Run:
        raise NotImplementedError

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)

    def prepare(self, case: str, file: str) -> dict[str, Any]:
        """Runs the case once, and saves the results to be checked."""
        self.run, self.about = dict, {}
        try:
            if (run := self.make(CASES[case])) is None:
                return {"absent": "-"}
            start = time.perf_counter()
            results = run()
            if self.name.endswith("compiled"):
                self.about["compile_seconds"] = time.perf_counter() - start
        except RuntimeError:
            if not self.name.startswith("stock"):
                raise
            return {"absent": "raises"}
        self.run = run
        checked = slice(CHECKED_SAMPLES if CASES[case].vmapped else None)
        np.savez(file, **{name: self.to_numpy(t[checked]) for name, t in results.items()})
        return self.about | {"result_bytes": sum(t.nbytes for t in results.values())}

    def seconds(self) -> float:
        return seconds_of(self.run)

    def peak_bytes(self) -> int | None:
        return peak_resident_bytes(self.run) if self.device == "cpu" else None

    def gemm_rate(self, dtype: str) -> float:
        size = 1536 if self.device == "cpu" else 8192
        run = self.product(size, dtype)
        return 2 * size**3 / min(seconds_of(run) for _ in range(4))


class Jax(Contestant):
    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        self.jax = jax
        self.place = next(
            (d for d in jax.devices() if (d.platform == "cpu") == (device == "cpu")), None
        )

    def make(self, case: Case) -> Run | None:
        from . import models_with_jax, with_jax

        spell = (vars(with_jax) | vars(models_with_jax)).get(case.kind)
        if self.place is None or not spell:
            return None
        jax = self.jax
        inputs = jax.device_put(case.inputs(), self.place)

        def compiled(function: Callable[..., Any]) -> tuple[Run, float]:
            start = time.perf_counter()
            function = jax.vmap(function, (None, 0)) if case.vmapped else function
            ready = jax.jit(function).lower(*inputs).compile()
            return lambda: jax.block_until_ready(ready(*inputs)), time.perf_counter() - start

        spellings = map(compiled, spell(**case.options))
        run, seconds = min(spellings, key=lambda s: min(seconds_of(s[0]) for _ in range(2)))
        self.about = {"version": jax.__version__, "compile_seconds": seconds}
        return run

    def product(self, size: int, dtype: str) -> Run:
        a = self.jax.device_put(np.ones((size, size), dtype), self.place)
        return lambda: (a @ a).block_until_ready()


class Torch(Contestant):
    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        import torch

        if name in ("overlay", "compiled"):
            importlib.import_module("torch_batchrules")
        if device == "cuda" and not torch.cuda.is_available():
            sys.exit(f"error: --device cuda, but torch {torch.__version__} sees no GPU")
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        torch.backends.cudnn.allow_tf32 = False
        self.torch = torch

    def make(self, case: Case) -> Run | None:
        from . import models_with_torch, rivals, with_torch

        torch = self.torch
        self.about = {"version": torch.__version__}
        shared, mapped = (
            {name: torch.tensor(a, device=self.device) for name, a in arrays.items()}
            for arrays in case.inputs()
        )
        if hasattr(rivals, self.name):
            run = getattr(rivals, self.name)(case, shared, mapped)
            return self._awaited(run) if run else None
        derivatives = with_torch.PLAIN if self.name == "loop" else with_torch.TRANSFORMS
        spell = (vars(with_torch) | vars(models_with_torch))[case.kind]
        function = spell(derivatives, shared, **case.options)
        count = min(CHECKED_SAMPLES, case.samples)

        def loop() -> dict[str, Any]:
            rows = [function(shared, {k: t[i] for k, t in mapped.items()}) for i in range(count)]
            return {k: torch.stack([row[k].detach() for row in rows]) for k in rows[0]}

        if case.vmapped and self.name == "loop":
            self.about["scale"] = case.samples / count
            return self._awaited(loop)
        whole = torch.func.vmap(function, (None, 0)) if case.vmapped else function
        if self.name == "loop":
            # cuDNN has no second derivative.
            whole = torch.backends.cudnn.flags(enabled=False)(whole)
        if self.name.endswith("compiled"):
            torch._dynamo.reset()
            whole = torch.compile(whole, fullgraph=True)
        return self._awaited(lambda: whole(shared, mapped))

    def product(self, size: int, dtype: str) -> Run:
        a = self.torch.ones(size, size, dtype=getattr(self.torch, dtype), device=self.device)
        return self._awaited(lambda: a @ a)

    def to_numpy(self, array: Any) -> Any:
        return array.detach().cpu().numpy()

    def peak_bytes(self) -> int | None:
        if self.device == "cpu":
            return super().peak_bytes()
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        self.run()
        return self.torch.cuda.max_memory_allocated() - before

    def bandwidth(self) -> float:
        """Bytes read and written per second, by a copy that fits no cache."""
        source, target = self.torch.ones(2, 2**26, device=self.device)
        copy = self._awaited(lambda: target.copy_(source))
        return 2 * int(source.nbytes) / min(seconds_of(copy) for _ in range(4))

    def _awaited(self, run: Run) -> Run:
        def awaited() -> Any:
            results = run()
            self.torch.cuda.synchronize()
            return results

        return run if self.device == "cpu" else awaited


def main(name: str, device: str, threads: str) -> None:
    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    contestant = (Jax if name == "jax" else Torch)(name, device)
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(contestant, method)(*args)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
