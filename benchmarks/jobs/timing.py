"""Checks a job's contestants against plain autograd, and then times them in turns."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..measure import PAUSE_SECONDS
from ..worker import Run, peak_resident_bytes, seconds_of

P = ParamSpec("P")
T = TypeVar("T")

#: The contestant that all others are compared with.
OURS = "ours"
#: In each of its turns, a contestant is called again until this time is up.
_TURN_SECONDS = 0.1


@dataclass(frozen=True)
class Options:
    compile: bool = False
    #: Multiplies the size of the job: its samples, steps, particles or unknowns.
    scale: int = 1

    def compiled(self, function: Callable[P, T]) -> Callable[P, T]:
        """Returns the function, under torch.compile if the user has asked for that."""
        return torch.compile(function, fullgraph=True) if self.compile else function


@dataclass(frozen=True)
class Job:
    #: By contestant, the call to time. It returns when its result is there. One is named `OURS`.
    runs: Mapping[str, Run]
    #: The result by plain autograd, as a tree of tensors or arrays, dense or sparse.
    want: object
    #: The calls whose results must equal `want`, if not `runs`: with dropout off, for example.
    checked: Mapping[str, Run] | None = None
    #: The largest error, relative to the norm of the whole result.
    tolerance: float = 2e-3


class Case(NamedTuple):
    summary: str
    #: It is called with torch's generator seeded.
    prepare: Callable[[Options], Job]


@dataclass
class Measurement:
    #: This includes the time to compile.
    first_call_seconds: float
    ms: list[float]
    peak_bytes: int = 0


class WrongResult(Exception):
    """A contestant's result differs from that of plain autograd."""


def _as_vector(result: object) -> Any:
    def dense(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().to_dense()
        return x.todense() if hasattr(x, "todense") else x

    return np.concatenate([np.asarray(dense(x)).ravel() for x in tree_leaves(result)])


def _check(name: str, result: object, job: Job) -> None:
    found, want = _as_vector(result), _as_vector(job.want)
    if found.shape != want.shape:
        raise WrongResult(f"{name} returns {found.size} numbers, and plain autograd {want.size}")
    if not (error := np.linalg.norm(found - want) / np.linalg.norm(want)) <= job.tolerance:
        raise WrongResult(f"{name} differs from plain autograd by {error:.1e}")


def _best_of_turn(run: Run) -> float:
    time.sleep(PAUSE_SECONDS)
    deadline = time.perf_counter() + _TURN_SECONDS
    best = seconds_of(run)
    while time.perf_counter() < deadline:
        best = min(best, seconds_of(run))
    return best


def measure(job: Job, rounds: int) -> dict[str, Measurement]:
    """Raises WrongResult before anything is timed, if a contestant is wrong."""
    for name, run in (job.checked or {}).items():
        _check(name, run(), job)
    found = {}
    for name, run in job.runs.items():
        start = time.perf_counter()
        result = run()
        found[name] = Measurement(time.perf_counter() - start, [])
        if job.checked is None:
            _check(name, result, job)
        del result
    for _ in range(rounds):
        for name, run in job.runs.items():
            found[name].ms.append(1e3 * _best_of_turn(run))
    for name, run in job.runs.items():
        found[name].peak_bytes = peak_resident_bytes(run)
    return found
