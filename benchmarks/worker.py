"""One contestant on one case, in a process of its own. usage: worker CONTESTANT CASE THREADS FILE

It saves the first samples' results in FILE and prints a line; then it times a call for each line
that it reads. Every line that it prints is JSON.
"""

import importlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .cases import CASES, Case

CHECKED_SAMPLES = 8
Run = Callable[[], dict[str, Any]]


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def jax_contestant(case: Case, about: dict[str, Any]) -> Run | None:
    if case.kind == "laplacian":
        # With a pool of two threads JAX never returns from this case.
        os.environ.update(PJRT_NPROC="8", NPROC="8")
    import jax

    from . import with_jax

    if not hasattr(with_jax, case.kind):
        return None
    jax.config.update("jax_enable_x64", True)
    inputs = jax.tree.map(jax.numpy.asarray, case.inputs())

    def compiled(sample: Callable[..., Any]) -> Run:
        start = time.perf_counter()
        function = jax.jit(jax.vmap(sample, (None, 0))).lower(*inputs).compile()
        about.update(version=jax.__version__, compile_seconds=time.perf_counter() - start)
        return lambda: jax.block_until_ready(function(*inputs))

    runs = map(compiled, getattr(with_jax, case.kind)(**case.options))
    return min(runs, key=lambda run: min(seconds_of(run) for _ in range(3)))


def torch_contestant(name: str, case: Case, threads: int, about: dict[str, Any]) -> Run | None:
    import torch

    from . import with_torch

    if name == "overlay":
        importlib.import_module("torch_batchrules")
    torch.set_num_threads(threads)
    about["version"] = torch.__version__
    shared, mapped = ({k: torch.from_numpy(v).clone() for k, v in d.items()} for d in case.inputs())
    make = getattr(with_torch, case.kind)
    sample = make(
        with_torch.PLAIN if name == "loop" else with_torch.TRANSFORMS, shared, **case.options
    )

    def loop() -> dict[str, Any]:
        rows = [
            sample(shared, {k: t[i] for k, t in mapped.items()}) for i in range(CHECKED_SAMPLES)
        ]
        return {k: torch.stack([row[k].detach() for row in rows]) for k in rows[0]}

    def zero_and_copy() -> dict[str, Any]:
        blocks = list(mapped.values())
        n = blocks[0].shape[-1]
        matrix = torch.zeros(case.samples, n * len(blocks), n * len(blocks))
        for i, block in enumerate(blocks):
            matrix.narrow(1, i * n, n).narrow(2, i * n, n).copy_(block)
        return {"matrix": matrix}

    if name == "loop":
        return loop
    if name == "floor":
        return zero_and_copy if case.kind == "block_diag" and not case.options["gradient"] else None
    batched = sample if case.kind == "eager_backward" else torch.func.vmap(sample, (None, 0))
    return lambda: batched(shared, mapped)


def main(name: str, case_name: str, threads: str, file: str) -> None:
    warnings.simplefilter("ignore")
    case = CASES[case_name]
    about: dict[str, Any] = {}
    try:
        run = (
            jax_contestant(case, about)
            if name == "jax"
            else torch_contestant(name, case, int(threads), about)
        )
        if run is None:
            about["absent"] = "-"
        else:
            results: dict[str, Any] = {k: np.asarray(t[:CHECKED_SAMPLES]) for k, t in run().items()}
            np.savez(file, **results)
    except RuntimeError:
        if name != "stock":
            raise
        about["absent"] = "raises"
    print(json.dumps(about), flush=True)
    for _ in sys.stdin:
        assert run is not None
        print(seconds_of(run), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
