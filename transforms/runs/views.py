"""Copies that stand in for views: x[i] and x[i:i + 3] at a mapped position.

Eager's result is a view, and a gather is a copy. So the writes into both are watched. If one would
have shown in the other, the run is void. Its samples run again and read the position, which parts
them, and then get real views.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import internals, wrappers
from .answers import Line, users_line
from .run import Mark, Run, run_at, unchecked

#: Tells one indexing expression from another: the ids of its tensor and of its index.
Expression = tuple[int, int]


@dataclass
class _Copy:
    memory: StorageWeakRef
    expression: Expression
    #: Where and when it was first written to, unless that has since been assigned to its source.
    written: tuple[Line, Mark] | None = None


class Copies:
    """Those of one run. C++ names the memory of each watched tensor by a tag."""

    def __init__(self) -> None:
        self.by_tag: dict[int, _Copy] = {}
        #: By the tag of a source, those of its copies.
        self.of_source: dict[int, list[int]] = {}
        #: The tag of the copy that is being assigned to its source, as `x[i] += y` does.
        self.returning: int | None = None
        #: Of a first run: whether the later ones must read positions.
        self.needs_views = False

    def add(self, run: Run, copy: Tensor, source: Tensor, expression: Expression) -> None:
        tag, of_source = internals.call_run_operator("watch_writes", run.level, [copy, source])
        self.by_tag[tag] = _Copy(StorageWeakRef(wrappers.plain(copy).untyped_storage()), expression)
        self.of_source.setdefault(of_source, []).append(tag)

    def before_write(self, run: Run, tag: int) -> None:
        if (copy := self.by_tag.get(tag)) and not copy.written:
            copy.written = users_line(), run.mark()
        if copies := self.of_source.get(tag):
            copies[:] = [other for other in copies if not self.by_tag[other].memory.expired()]
            if any(other != self.returning for other in copies):
                self._give_views(run, run.mark())

    @contextlib.contextmanager
    def assigning(self, run: Run | None, value: object, expression: Expression) -> Iterator[None]:
        """Runs around an assignment, whose value may be the changed copy of the same place."""
        if run and self.by_tag and isinstance(value, Tensor):
            (tag,) = internals.call_run_operator("watch_writes", run.level, [value])
            copy = self.by_tag.get(tag)
            line = copy.written[0] if copy and copy.written else None
            if copy and (copy.expression, line) == (expression, users_line()):
                self.returning, copy.written = tag, None
        try:
            yield
        finally:
            self.returning = None

    def check_all_returned(self, run: Run) -> None:
        if any(copy.written for copy in self.by_tag.values()):
            self._give_views(run, run.mark())

    def _give_views(self, run: Run, now: Mark) -> None:
        marks = [copy.written[1] for copy in self.by_tag.values() if copy.written]
        run.call().part(Copies).needs_views = True
        run.void_since(min(*marks, now, key=lambda mark: mark[1:]) if marks else now)


def run_of(positions: list[Tensor]) -> Run | None:
    """Returns the run of the innermost vmap that maps any of those tensors."""
    return run_at(max(max(wrappers.mapping_levels(position)) for position in positions))


def narrow(tensor: Tensor, dim: int, start: Tensor, length: int) -> list[Tensor]:
    """Returns the gather that stands for Tensor.narrow, or nothing to leave the call to torch."""
    is_number = start.dim() == 0 and start.dtype in (torch.int64, torch.int32, torch.int16)
    if not is_number or not wrappers.mapping_levels(start) or not (run := run_of([start])):
        return []
    if run.gives_views:
        with unchecked():
            return [tensor.narrow(dim, int(start), length)]
    if not -tensor.dim() <= dim < tensor.dim() or length < 0:
        return []
    size = tensor.size(dim)
    first = start.long().where(start >= 0, start + size)
    if not internals.is_all_true((first >= 0) & (first + length <= size)):
        return []
    positions = first.to(tensor.device) + torch.arange(length, device=tensor.device)
    copy: Tensor = torch.ops.aten.index.Tensor(tensor, [*[None] * (dim % tensor.dim()), positions])
    run.part(Copies).add(run, copy, tensor, (0, 0))
    return [copy]
