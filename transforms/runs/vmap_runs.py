"""One run of a vmap's function. See NOTE [ Running a vmap again ]."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core import internals, levels, tracing, wrappers
from ..core.memory import memory_of
from .draws import Draws

#: A first run may well be the only one, so it copies no more than this to be able to undo writes.
_FREE_BYTES = 1 << 20
_OURS = tuple(f"{at}{os.sep}" for at in (Path(torch.__file__).parent, Path(__file__).parents[2]))


def users_line() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class GiveUp(BaseException):
    """No Exception, so that the function's own handlers let it through.

    With `keys`, a row for each sample, those whose rows differ must run apart, because `operator`
    or else Python reads them. Without, the run's needs have grown.
    """

    def __init__(self, run: "Run", keys: Tensor | None, operator: str) -> None:
        super().__init__("vmap will run its function again")
        self.run, self.keys, self.operator, self.line = run, keys, operator, users_line()

    def withdraw(self) -> None:
        """For whoever has caught it, and found another way."""
        if self.run.reason is self:
            self.run.reason = None


@dataclass
class Needs:
    """What a function has turned out to need."""

    born_mapped: list[int] = field(default_factory=list)
    requests: Counter[int] = field(default_factory=Counter)
    records_draws: bool = False
    reads_indices: bool = False

    def copy(self) -> "Needs":
        return replace(self, born_mapped=[*self.born_mapped], requests=self.requests.copy())


@dataclass
class Write:
    """Into a tensor that is older than the run, as the levels outside see that tensor."""

    target: Tensor
    before: Tensor | None
    grad_mode: bool

    def put(self, value: Tensor) -> None:
        with torch.set_grad_enabled(self.grad_mode):
            self.target.copy_(value)

    def read(self) -> Tensor:
        with torch.set_grad_enabled(self.grad_mode):
            return self.target.clone()


@functools.cache
def _listen() -> None:
    """Not on import, since torch imports vmap before it can define an operator."""
    importlib.import_module(".vmap_events", __package__)


class Run:
    # Most runs need none of these, and so do not pay for them.
    reason: GiveUp | None = None
    needs: Needs | None = None
    #: If it has only some of the samples: their numbers, and the call that they belong to.
    rows: Sequence[int] | None = None
    call: Any = None
    free_bytes: float = _FREE_BYTES
    #: Called with each tensor whose writes are watched, and with None at the end.
    watcher: Callable[[Tensor | None], None] | None = None

    def __init__(self, level: int) -> None:
        self.level = level

    @functools.cached_property
    def draws(self) -> Draws:
        return Draws()

    @functools.cached_property
    def writes(self) -> dict[Any, Write]:
        return {}

    @functools.cached_property
    def undos(self) -> list[Callable[[], object]]:
        """For effects that the groups of samples add up."""
        return []

    def needed(self) -> Needs:
        self.needs = self.needs or Needs()
        return self.needs

    def give_up(self, keys: Tensor | None = None, operator: str = "") -> NoReturn:
        reason = GiveUp(self, keys, operator)
        self.reason = self.reason or reason
        raise reason

    def before_write(self, target: Tensor, can_undo: bool = True) -> None:
        """For use outside this level."""
        inner = wrappers.plain(target)
        is_dense = inner.layout == torch.strided and not inner.is_nested
        place = (inner.storage_offset(), inner.shape, inner.stride()) if is_dense else ()
        if (key := (memory_of(inner), *place, can_undo)) not in self.writes:
            self.writes[key] = write = Write(target, None, torch.is_grad_enabled())
            if can_undo and (size := inner.numel() * inner.element_size()) <= self.free_bytes:
                self.free_bytes -= size
                write.before = write.read()

    def undo_writes(self) -> None:
        for write in reversed(self.writes.values()):
            if write.before is None:
                raise RuntimeError(
                    "vmap must run its function again, but that has already changed a tensor "
                    f"from outside, of shape {tuple(write.target.shape)}. A write of over 1 MiB, "
                    "or a change of shape, cannot be undone. Let it work on a clone."
                )
            write.put(write.before)

    def __call__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """If it was given up, `reason` says so, even where the function has caught that."""
        _listen()
        runs, level = _state.runs, self.level
        paused, runs[level] = runs.get(level), self
        if has_plan := self.needs or (paused and paused.needs):
            self._set_plan()
        try:
            try:
                return f(*args, **kwargs)
            finally:
                if self.watcher:
                    self.watcher(None)
        except (Exception, GiveUp) as error:
            if not self.reason or (isinstance(error, GiveUp) and error.run.level < level):
                raise
            # Its frames hold the run's tensors.
            self.reason.__traceback__ = self.reason.__context__ = None
        finally:
            runs[level] = paused
            if has_plan:
                (paused or Run(level))._set_plan()

    def _set_plan(self) -> None:
        needs = self.needs or Needs()
        with internals.DisableTorchFunction(), internals.disable_dispatch_modes():
            torch.ops._vmap.set_plan(self.level, needs.born_mapped, needs.records_draws)


class _State(threading.local):
    def __init__(self) -> None:
        self.runs: dict[int, Run | None] = {}


_state = _State()


def run_at(level: int) -> Run | None:
    return None if tracing.is_being_compiled() else _state.runs.get(level)


def running() -> list[Run]:
    """The outermost first."""
    found = (run_at(level.number) for level in levels.stack() if level.kind == levels.VMAP)
    return [run for run in found if run]


def is_nearly_a_loop(groups: int, samples: int) -> bool:
    return groups >= 4 and 2 * groups > samples


@contextlib.contextmanager
def refusing_loops() -> Iterator[None]:
    """Raises where nearly all samples would run apart, for code that can loop more cheaply."""
    try:
        yield
    except GiveUp as reason:
        if (keys := reason.keys) is not None:
            with levels.outside():
                is_plain = not wrappers.mapping_levels(keys)
                groups = len(wrappers.plain(keys).unique(dim=0)) if is_plain else len(keys)
            if groups == len(keys) > 2 or is_nearly_a_loop(groups, len(keys)) or keys.dim() == 1:
                reason.withdraw()
                raise RuntimeError("vmap: the samples disagree on a value that is read") from None
        raise
