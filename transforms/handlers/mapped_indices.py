"""x[i] and x[i] = y, where i is a mapped integer with no dimensions.

Eager's x[i] is a view, and a gather is a copy. So the writes into both are watched. If one would
have shown in the other, the vmap runs again and reads the index, which splits the batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import tracing, wrappers
from ..core.memory import memory_of
from ..runs import vmap_runs
from ..runs.vmap_runs import Run, users_line


def _is_mapped_number(entry: Any) -> bool:
    return (
        isinstance(entry, Tensor)
        and entry.dim() == 0
        and entry.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.bool)
        and bool(wrappers.mapping_levels(entry))
    )


def _entries(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_ours(index: Any) -> bool:
    return any(map(_is_mapped_number, _entries(index))) and not tracing.is_being_compiled()


def _span(entry: Any) -> int:
    """How many dimensions it indexes."""
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if isinstance(entry, slice | int):
        return 1
    entry = torch.as_tensor(entry)
    return int(entry.dim()) if entry.dtype in (torch.bool, torch.uint8) else 1


def _take_apart(tensor: Tensor, index: Any) -> tuple[Tensor, Any, tuple[Any, ...]]:
    """A view with the dimensions of the mapped numbers first, those numbers, and the rest."""
    entries = _entries(index)
    if (spare := tensor.dim() - sum(map(_span, entries))) < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    dim, numbers, rest = 0, {}, []
    for entry in entries:
        if _is_mapped_number(entry):
            numbers[dim] = entry.long().unsqueeze(0).to(tensor.device)
        else:
            rest.append(entry)
        dim += spare if entry is Ellipsis else _span(entry)
    return tensor.movedim([*numbers], [*range(len(numbers))]), (*numbers.values(),), (*rest,)


@dataclass
class _Copy:
    memory: StorageWeakRef
    source: int
    call: tuple[int, int]
    written_at: tuple[str, int] | None = None


class _Watcher:
    def __init__(self, run: Run) -> None:
        self.run, self.copies = run, list[_Copy]()
        #: The copy that is being written back, as `x[i] += y` does.
        self.returning: _Copy | None = None

    def __call__(self, target: Tensor | None) -> None:
        memory = None if target is None else memory_of(target)
        for copy in self.copies:
            if memory == copy.memory.cdata:
                copy.written_at = copy.written_at or users_line()
            elif (target is None and copy.written_at) or (
                memory == copy.source and copy is not self.returning and not copy.memory.expired()
            ):
                self.run.needed().reads_indices = True
                self.run.give_up()

    def add(self, copy: Tensor, source: Tensor, call: tuple[int, int]) -> None:
        self.copies = [c for c in self.copies if c.written_at or not c.memory.expired()]
        memory = StorageWeakRef(wrappers.plain(copy).untyped_storage())
        self.copies.append(_Copy(memory, memory_of(source), call))
        for tensor in (copy, source):
            torch.ops._vmap.watch_writes(self.run.level, tensor)

    def expect_return(self, value: Any, call: tuple[int, int]) -> None:
        self.returning = None
        for copy in self.copies if isinstance(value, Tensor) else ():
            if (copy.memory.cdata, copy.call, copy.written_at) == (
                memory_of(value),
                call,
                users_line(),
            ):
                self.returning, copy.written_at = copy, None


def _run_of(index: Any) -> Run | None:
    numbers = filter(_is_mapped_number, _entries(index))
    return vmap_runs.run_at(max(max(wrappers.mapping_levels(number)) for number in numbers))


def _must_read(run: Run | None, index: Any) -> bool:
    has_flag = any(_is_mapped_number(e) and e.dtype == torch.bool for e in _entries(index))
    return has_flag or bool(run and run.needs and run.needs.reads_indices)


def _read(index: Any) -> tuple[Any, ...]:
    return tuple(entry.item() if _is_mapped_number(entry) else entry for entry in _entries(index))


def get_item(tensor: Tensor, index: Any) -> Any:
    if not _is_ours(index):
        return NotImplemented
    if _must_read(run := _run_of(index), index):
        return tensor[_read(index)]
    view, numbers, rest = _take_apart(tensor, index)
    copy = view[numbers].squeeze(0)
    if run:
        watcher: Any = run.watcher or _Watcher(run)
        run.watcher = watcher
        watcher.add(copy, tensor, (id(tensor), id(index)))
    return copy[rest] if rest else copy


def set_item(tensor: Tensor, index: Any, value: Any) -> Any:
    if not _is_ours(index):
        return NotImplemented
    if _must_read(run := _run_of(index), index):
        tensor[_read(index)] = value
        return None
    if watcher := run and run.watcher:
        watcher.expect_return(value, (id(tensor), id(index)))  # type: ignore[attr-defined]
    view, numbers, rest = _take_apart(tensor, index)
    whole = view[numbers]
    whole[0][rest] = value
    view[numbers] = whole
    if watcher:
        watcher.expect_return(None, (0, 0))  # type: ignore[attr-defined]
    return None
