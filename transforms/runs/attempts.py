"""Tries code under the transforms that could instead loop over the samples by itself.

If a Function reads a value on which nearly all samples disagree, looping over that one Function is
much cheaper than running the whole mapped function for each sample.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, wrappers
from . import ways
from .run import Run, is_nearly_a_loop, running, unchecked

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


class _Lent(list[tuple[Tensor, Tensor]]):
    """The memory of samples that NumPy has been given during attempts, and copies of it."""

    attempts = 0


def note_lent_memory(run: Run, sample: Tensor) -> None:
    """For use outside all levels. NumPy may write into it, and a loop would do that again."""
    if _Lent in run.parts and (lent := run.part(_Lent)).attempts:
        lent.append((sample, sample.clone()))


class _Start:
    """One run's state before an attempt."""

    def __init__(self, run: Run) -> None:
        self.run, self.mark, self.effects = run, run.mark(), run.effects
        self.reads = run.reads
        self.lent = run.part(_Lent)
        self.lent_before = len(self.lent)
        self.births = internals.call_run_operator("count_births", run.level)

    def has_parted(self) -> bool:
        return self.run.members is not self.mark.members

    def is_nearly_a_loop(self) -> bool:
        groups = 1 + len(self.run.waiting) - self.mark.waiting
        samples = self.run.size if self.mark.members is None else len(self.mark.members)
        return groups == samples > 2 or is_nearly_a_loop(groups, samples)

    def has_left_traces(self) -> bool:
        """Whether the code has written into a tensor that it has not made."""
        oldest_written = internals.call_run_operator("count_births", self.run.level)[1]
        return bool(oldest_written < self.births[0] or self.run.effects > self.effects)

    def can_go_back(self) -> bool:
        """The samples that an error has parted must stay apart."""
        partings = (group.parting for group in self.run.waiting[self.mark.waiting :])
        return not self.run.is_void and all(p and p.operator != "error" for p in partings)


class _Attempt:
    """Notes the state of the running vmaps, so that the samples which leave can be taken back."""

    def __init__(self) -> None:
        self.starts = list(map(_Start, running()))

    def run(self, f: Callable[[], T]) -> T:
        for start in self.starts:
            start.lent.attempts += 1
        try:
            with ways.Scopes().of(0):
                return f()
        finally:
            self.lent = []
            for start in self.starts:
                start.lent.attempts -= 1
                self.lent += start.lent[start.lent_before :]
                del start.lent[start.lent_before :]

    def wants_loop(self, for_speed: bool) -> bool:
        parted = [start for start in self.starts if start.has_parted()]
        is_slow = any(start.is_nearly_a_loop() for start in parted)
        # A loop leaves an inner vmap whole, and the attempt may split it. If one run of an outer
        # vmap looped and another did not, they would read different values afterwards, as if the
        # function had not repeated itself. So all of them loop where an inner vmap would split.
        readers = [start.run.level for start in self.starts if start.run.reads > start.reads]
        splits_inner = any(level < start.run.level for level in readers for start in parted)
        prefers_loop = self.lent or (for_speed and (is_slow or splits_inner))
        return bool(parted and prefers_loop and not any(s.has_left_traces() for s in self.starts))

    def take_back(self) -> bool:
        """Returns False if it cannot."""
        parted = [start for start in self.starts if start.has_parted()]
        if not all(start.can_go_back() for start in parted):
            return False
        for start in parted:
            start.run.go_back_to(start.mark)
        # An inner vmap's answers hold only for the outer samples that had stayed.
        for start in self.starts if parted else ():
            start.run.forget_answers_since(start.mark)
        with levels.outside():
            for sample, before in reversed(self.lent):
                if not torch.equal(sample, before):
                    sample.data.copy_(before)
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
        result = attempt.run(batched)
    except (RuntimeError, TypeError) as error:
        if not may_loop(error):
            raise
        attempt.take_back()
    else:
        if not (attempt.wants_loop(loops_for_speed) and may_loop(None) and attempt.take_back()):
            return result
    try:
        return looped()
    except Exception as error:
        # Only the sample that has raised may see the exception, and a run of its own finds it.
        if not may_loop(error) or not _run_apart(tensors):
            raise
    return looped()
