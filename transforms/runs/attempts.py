"""Tries code under the transforms that could instead loop over the samples by itself.

If a Function reads a value on which nearly all samples disagree, looping over that one Function is
much cheaper than running the whole mapped function for each sample.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from ..core import batch_dims, internals, levels, wrappers
from . import ways
from .run import Mark, Run, is_nearly_a_loop, running, unchecked

T = TypeVar("T")


def read_alone(level: levels.Level) -> int:
    """Parts all members of a vmap from each other. Returns the place of the one that stays."""
    with unchecked():
        return int(internals.call_run_operator("read_value", batch_dims.numbers(level)).item())


def _run_apart(tensors: Sequence[Tensor]) -> bool:
    """Does that for each vmap that maps any of the tensors. Returns whether any sample has left."""
    numbers = set().union(*map(wrappers.mapping_levels, tensors))
    runs = [run for run in running() if run.level in numbers and len(run.places()) > 1]
    before = [run.members for run in runs]
    for run in runs:
        read_alone(levels.stack()[run.level - 1])
    return before != [run.members for run in runs]


class _Attempt:
    """Notes the state of the running vmaps, so that the samples which leave can be taken back."""

    def __init__(self) -> None:
        self.starts = [(run, run.mark(), run.memory_reads) for run in running()]

    def _parted(self) -> list[tuple[Run, Mark, int]]:
        return [start for start in self.starts if start[0].members is not start[1].members]

    def has_read_memory(self) -> bool:
        """Whether the code has handed the memory of one of several samples to NumPy."""
        return any(run.memory_reads > reads for run, _, reads in self._parted())

    def is_nearly_a_loop(self) -> bool:
        for run, mark, _ in self._parted():
            groups = 1 + len(run.waiting) - mark.waiting
            samples = run.size if mark.members is None else len(mark.members)
            if groups == samples > 2 or is_nearly_a_loop(groups, samples):
                return True
        return False

    def take_back(self) -> bool:
        """Returns False, and leaves the samples apart, if an error has parted any."""
        for run, mark, _ in self._parted():
            partings = (group.parting for group in run.waiting[mark.waiting :])
            if run.is_void or any(p is None or p.operator == "error" for p in partings):
                return False
        for run, mark, _ in self._parted():
            run.go_back_to(mark)
        return True


def count_reads() -> list[tuple[Run, int]]:
    return [(run, run.reads) for run in running()]


def mapped_where_read(before: list[tuple[Run, int]], value: T) -> T:
    """Maps a result by each vmap whose values have been read since `count_reads`.

    A loop would have mapped it, and another run may loop where this one has not.
    """
    for run, reads in before:
        if run.reads > reads:
            flag = batch_dims.numbers(levels.stack()[run.level - 1]) >= 0
            value = ways.mapped_like(flag, value)
    return value


def batched_or_looped(
    batched: Callable[[], T],
    looped: Callable[[], T],
    tensors: Sequence[Tensor],
    may_loop: Callable[[Exception | None], bool],
    loops_for_speed: bool = True,
) -> T:
    """Returns batched(), or looped() if that needs plain tensors or parts nearly all samples.

    `may_loop` is given the error of `batched`, if there is one. `tensors` are what the loop maps.
    """
    attempt = _Attempt()
    try:
        with ways.Scopes().of(0):
            result = batched()
    except (RuntimeError, TypeError) as error:
        if not may_loop(error):
            raise
        attempt.take_back()
    else:
        wants_loop = attempt.has_read_memory() or (loops_for_speed and attempt.is_nearly_a_loop())
        if not (wants_loop and may_loop(None) and attempt.take_back()):
            return result
    try:
        return looped()
    except Exception as error:
        # Only the sample that has raised may see the exception, and a run of its own finds it.
        if not may_loop(error) or not _run_apart(tensors):
            raise
    return looped()
