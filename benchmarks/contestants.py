"""Turns a function into a call that can be timed, in torch or in JAX, on one device."""

import ctypes
import gc
import importlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .cases import Case

CHECKED_SAMPLES = 8
#: The contestants that run on the overlay. Those in `OURS` include the wheel.
ON_OVERLAY = ("overlay", "compiled")
OURS = (*ON_OVERLAY, "wheel")
IN_JAX = ("jax", "folx", "sparse-folx", "asdex")
#: A call that returns when its result is there.
Run = Callable[[], Any]
#: A tensor of torch, or an array of JAX.
Array = Any


class Entry(NamedTuple):
    """One contestant's way to do one case."""

    run: Run
    #: Takes the result of `run`, and gives the arrays that are compared with plain autograd's.
    checked: Callable[[Any], Mapping[str, Array]] = dict


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_resident_bytes(run: Run) -> int:
    """Returns how far one call raises the resident memory, from a heap that holds nothing spare."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    run()
    return _status_bytes("VmHWM") - before


class Contestant:
    version: str
    #: Whether the first call compiles. JAX compiles before it, in `ready`.
    first_call_compiles = False

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        #: What goes into the report of the current case, beside the timings.
        self.about: dict[str, Any] = {}

    def enter(self, case: Case) -> Entry | None:
        """Returns None for a case that this contestant does not cover."""
        if (run := self._make(case)) is None:
            return None
        rows = slice(CHECKED_SAMPLES if case.vmapped else None)
        return Entry(run, lambda results: {name: t[rows] for name, t in results.items()})

    def _make(self, case: Case) -> Run | None:
        raise NotImplementedError

    def place(self, tensors: Any) -> Any:
        """Returns a tree of CPU tensors, or of modules, in this contestant's form and device."""
        raise NotImplementedError

    def ready(self, function: Callable[..., Any], *args: Any) -> Run:
        """Returns the call `function(*args)`, compiled if this contestant compiles."""
        raise NotImplementedError

    def product(self, size: int, dtype: str) -> Run:
        raise NotImplementedError

    def to_numpy(self, array: Array) -> Any:
        return np.asarray(array)

    def empty_cache(self, parent: Path) -> AbstractContextManager[object]:
        """Inside this context the compiler finds none of the code that it has made before."""
        return nullcontext()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Adds the time inside this context to the case's compile time."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.about["compile_seconds"] = self.about.get("compile_seconds", 0) + seconds

    def peak_bytes(self, run: Run) -> int | None:
        return _peak_resident_bytes(run) if self.device == "cpu" else None


class Jax(Contestant):
    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        jax.config.update("jax_enable_compilation_cache", False)
        self.jax, self.version = jax, jax.__version__
        self.jax_device = next(
            (d for d in jax.devices() if (d.platform == "cpu") == (device == "cpu")), None
        )

    def _make(self, case: Case) -> Run | None:
        from . import models_with_jax, with_jax

        spell = (vars(with_jax) | vars(models_with_jax)).get(case.kind)
        if self.jax_device is None or not spell:
            return None
        inputs = self.jax.device_put(case.inputs(), self.jax_device)

        def compiled(function: Callable[..., Any]) -> tuple[Run, float]:
            whole = self.jax.vmap(function, (None, 0)) if case.vmapped else function
            return self.ready(whole, *inputs), self.about.pop("compile_seconds")

        spellings = map(compiled, spell(**case.options))
        run, seconds = min(spellings, key=lambda s: min(seconds_of(s[0]) for _ in range(2)))
        self.about["compile_seconds"] = seconds
        return run

    def place(self, tensors: Any) -> Any:
        if self.jax_device is None:
            raise RuntimeError(f"this build of JAX cannot run on {self.device}")
        return self.jax.device_put(self.jax.tree.map(np.asarray, tensors), self.jax_device)

    def ready(self, function: Callable[..., Any], *args: Any) -> Run:
        with self.compiling():
            compiled = self.jax.jit(function).lower(*args).compile()
        return lambda: self.jax.block_until_ready(compiled(*args))

    def product(self, size: int, dtype: str) -> Run:
        a = self.jax.device_put(np.ones((size, size), dtype), self.jax_device)
        return lambda: (a @ a).block_until_ready()


class Torch(Contestant):
    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        import torch

        if name in ON_OVERLAY:
            importlib.import_module("torch_batchrules")
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"--device cuda, but torch {torch.__version__} sees no GPU")
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        torch.backends.cudnn.allow_tf32 = False
        self.torch, self.version = torch, torch.__version__
        self.first_call_compiles, self.is_warm = name.endswith("compiled"), False

    def _make(self, case: Case) -> Run | None:
        from . import models_with_torch, rivals, with_torch

        torch = self.torch
        shared, mapped = (
            {name: torch.tensor(a, device=self.device) for name, a in arrays.items()}
            for arrays in case.inputs()
        )
        if hasattr(rivals, self.name):
            run = getattr(rivals, self.name)(case, shared, mapped)
            return self.ready(run) if run else None
        derivatives = with_torch.PLAIN if self.name == "loop" else with_torch.TRANSFORMS
        spell = (vars(with_torch) | vars(models_with_torch))[case.kind]
        function = spell(derivatives, shared, **case.options)
        count = min(CHECKED_SAMPLES, case.samples)

        def loop() -> dict[str, Any]:
            rows = [function(shared, {k: t[i] for k, t in mapped.items()}) for i in range(count)]
            return {k: torch.stack([row[k].detach() for row in rows]) for k in rows[0]}

        if case.vmapped and self.name == "loop":
            self.about["scale"] = case.samples / count
            return self.ready(loop)
        whole = torch.func.vmap(function, (None, 0)) if case.vmapped else function
        if self.name == "loop":
            # cuDNN has no second derivative.
            whole = torch.backends.cudnn.flags(enabled=False)(whole)
        return self.ready(whole, shared, mapped)

    def place(self, tensors: Any) -> Any:
        from torch.utils._pytree import tree_map

        return tree_map(lambda t: t.to(self.device), tensors)

    def ready(self, function: Callable[..., Any], *args: Any) -> Run:
        if self.first_call_compiles:
            function = self.torch.compile(function, fullgraph=True)

        def awaited() -> Any:
            results = function(*args)
            self.torch.cuda.synchronize()
            return results

        return (lambda: function(*args)) if self.device == "cpu" else awaited

    def product(self, size: int, dtype: str) -> Run:
        a = self.torch.ones(size, size, dtype=getattr(self.torch, dtype), device=self.device)
        return self.ready(lambda: a @ a)

    def to_numpy(self, array: Array) -> Any:
        return array.detach().cpu().numpy()

    def empty_cache(self, parent: Path) -> AbstractContextManager[object]:
        if not self.first_call_compiles:
            return nullcontext()
        from torch._inductor.utils import fresh_inductor_cache

        if not self.is_warm:
            self._warm_up()
        self.torch.compiler.reset()
        return fresh_inductor_cache(dir=str(parent))

    def _warm_up(self) -> None:
        """Lets Inductor probe the processor and precompile its headers, as it does only once."""
        x = self.torch.ones(64, device=self.device)
        self.torch.compile(lambda x: x.sin().sum())(x)
        if self.name in ON_OVERLAY and self.device == "cpu":
            # Our compiled loops have a C++ wrapper, which has a header of its own.
            self.torch.compile(lambda x: x.cos().sum(), options={"cpp_wrapper": True})(x)
        self.is_warm = True

    def peak_bytes(self, run: Run) -> int | None:
        if self.device == "cpu":
            return super().peak_bytes(run)
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        run()
        return self.torch.cuda.max_memory_allocated() - before

    def bandwidth(self) -> float:
        """Returns the bytes read and written per second, by a copy that fits no cache."""
        source, target = self.torch.ones(2, 2**26, device=self.device)
        copy = self.ready(target.copy_, source)
        return 2 * int(source.nbytes) / min(seconds_of(copy) for _ in range(4))
