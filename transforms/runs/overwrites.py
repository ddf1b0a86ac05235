"""Checks the reads of a shared tensor that some samples overwrite after they have parted.

In a loop a sample sees the new value if an earlier sample has written it. A run sees it if an
earlier run has, and runs are not in the samples' order. Where the two differ, vmap raises.

A table that the function fills only once is taken to be filled by whichever sample reads it first,
so that all see the new value. To tell that case apart, the writing samples are run once more.

Reads are known only by their storage. So a write into a part of one is not checked: the other runs
may well read other parts, as they do in a table with a row for each key.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from torch import Tensor

from ..core import internals, memory
from .run import Group, Run, running
from .writes import View, Writes


class _ReadByPython(set[int]):
    """The shared storages that a run has read with no operator, as `tolist` does."""


def note_read_by_python(tensor: Tensor) -> None:
    for run in running():
        if internals.call_run_operator("is_older", run.level, tensor):
            run.part(_ReadByPython).add(memory.memory_of(tensor))


class Use(NamedTuple):
    """What one run has done with shared tensors."""

    #: The numbers of its members, in the vmap's arguments.
    rows: Sequence[int]
    #: The storages that it has read. None are listed if its results are discarded.
    read: Sequence[int]
    #: The views that it has written into.
    written: Sequence[View] = ()
    #: The views and whole storages that it has overwritten before any read, or before the samples
    #: parted. What it reads from those is its own value, and none that another run has left.
    prepared: Sequence[View | int] = ()
    #: Its members as a group, if it has written after the samples have parted.
    again: Group | None = None

    @classmethod
    def of(cls, run: Run) -> "Use":
        """Called at the end of the run, inside its level."""
        rows = run.rows if run.members is None else [run.rows[place] for place in run.members]
        read = [] if run.is_void else internals.call_run_operator("shared_reads", run.level)
        if _ReadByPython in run.parts and not run.is_void:
            read.extend(run.part(_ReadByPython))
        if Writes not in run.parts:
            return cls(rows, read)
        writes = run.part(Writes)
        written = [*writes.early, *writes.late]
        prepared = [view for view in writes.late if view[0] in writes.written_first]
        wholes = writes.reset & writes.written_first
        again = run.members_as_group() if writes.late else None
        return cls(rows, read, written, [*writes.early, *prepared, *wholes], again)

    def reads_what_others_left(self, view: View) -> bool:
        return view[0] in self.read and view not in self.prepared and view[0] not in self.prepared


def _refuse(target: Tensor) -> NoReturn:
    raise RuntimeError(
        "vmap: after the samples have taken different paths, some overwrite a tensor that they "
        f"share, of shape {tuple(target.shape)}, which is also read. What a sample reads would "
        "depend on the order of the samples. Map the tensor, or write into a clone."
    )


def check_order(first: Run, uses: Sequence[Use], repeat: Callable[[Group], Use | None]) -> None:
    """Raises if a run has read another value than its samples would have in a loop.

    `uses` are in the order of the runs. `repeat` runs a group again, and returns None if that run
    has taken another path.
    """
    repeats: dict[int, Use | None] = {}
    for view, original in first.part(Writes).originals.items():
        readers = [i for i, use in enumerate(uses) if use.reads_what_others_left(view)]
        writers = [i for i, use in enumerate(uses) if view in use.written]
        if not readers or not writers or not original.has_changed():
            continue
        first_row, writer = min(min(uses[i].rows) for i in writers), writers[0]
        too_early = [i for i in readers if i <= writer and max(uses[i].rows) > first_row]
        too_late = [i for i in readers if i > writer and min(uses[i].rows) <= first_row]
        if not too_early and not too_late:
            continue
        if len(writers) > 1 or any(i != writer for i in too_early):
            _refuse(original.target)
        if writer not in repeats:
            repeats[writer] = (again := uses[writer].again) and repeat(again)
        if not (repeated := repeats[writer]) or view in repeated.written:
            _refuse(original.target)
