"""One call of a vmap's function, and which of its samples it is still for.

See NOTE [ Runs of a vmap ] in VmapRunState.h, and that section of docs/maintainers/architecture.md.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core import batch_dims, generators, internals, levels, tracing
from ..core.logs import Line, users_line
from . import answers
from .answers import Answer, Question

T = TypeVar("T")


class Mark(NamedTuple):
    """A moment of a run: its members then, and how long each of its lists was."""

    members: list[int] | None
    waiting: int
    answers: int
    draws: int


class Parting(NamedTuple):
    """Why some samples have left a run."""

    #: The operator that read their values or failed, or "" for Python.
    operator: str
    line: Line
    #: What their later run must meet again, if that can be checked.
    question: Question | None = None
    answer: Answer | None = None


class Group(NamedTuple):
    """Samples that have left a run, and wait for one of their own."""

    parent: Run
    #: Their places in the parent's batch.
    places: list[int]
    #: Up to this moment, the parent's answers and random numbers were theirs too.
    mark: Mark
    parting: Parting | None = None
    #: Whether their run must give those answers again.
    is_checked: bool = True
    #: Whether they get the parent's whole batch, with the others as riders. It rounds as before.
    has_parents_batch: bool = False
    #: How many of their runs have never come to the question at which they parted.
    misses: int = 0

    def batch(self) -> Sequence[int]:
        """Returns the places, in the parent's batch, of all the samples of their run."""
        return range(self.parent.size) if self.has_parents_batch else self.places


class Way(NamedTuple):
    """The samples of one vmap that take the running way of a cond or a while_loop."""

    #: A plain tensor of bools, with a dimension for each of `levels`. The last is this vmap's.
    is_taken: Tensor
    levels: list[int]
    #: The innermost level at that call, and the first epoch of the way or -1; see Riders in C++.
    depth: int
    epoch: int = -1


class _Rounded(set[Question]):
    """Of a first run: the questions whose answers are known to change only by rounding."""


class Endings(list[Callable[[], object]]):
    """Of a first run: what is called once all runs of the call are over."""


class LoopStarts(dict[Question, generators.States]):
    """Of a first run: the generators' states before each loop over samples, in any run."""


class Run:
    """Most runs read no mapped value. They never set the attributes that have defaults here."""

    #: The number of its vmap's level.
    level = 0
    #: For a later run: its samples, and the first run of their call.
    group: Group | None = None
    first: Run | None = None
    #: The places in the batch of the samples that the run is still for. None is all of them.
    members: list[int] | None = None
    way: Way | None = None
    scope = 0
    #: Whether anything has happened that the end of the run must look at.
    is_eventful = False
    #: Whether C++ keeps tensors for the run.
    has_draws = has_shadows = has_copies = False
    #: How often it has read a mapped value, and how often changed a tensor from outside.
    reads = effects = 0
    #: Outside a transform, torch compiles cond and its relatives, and refuses more.
    uses_control_flow = False
    #: Whether its answers go unrecorded for now.
    is_unchecked = False
    #: Whether nothing that it computes will be used.
    is_void = False
    #: Whether its members must run again, although its results are right.
    must_repeat = False
    #: The line at which it has given another answer than the earlier run.
    strayed_at: Line | None = None
    #: That question, if its answer is a real number.
    strayed_number: Question | None = None
    #: Of a first run: whether later ones follow.
    is_split = False

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness = size, randomness
        #: The groups that have left it.
        self.waiting: list[Group] = []
        #: Each answer, after the number of those before it.
        self.answers: dict[Question, tuple[int, Answer]] = {}
        self.repeats: dict[tuple[int, Line | str], int] = {}
        self.parts: dict[type, object] = {}

    @functools.cached_property
    def rows(self) -> Sequence[int]:
        """For each place in the batch, the number of that sample in the vmap's arguments.

        It is made on first use, since a range would fix a size that a tracer keeps symbolic.
        """
        return range(self.size)

    @classmethod
    def of(cls, group: Group) -> Run:
        """Returns the later run of a group."""
        parent, places = group.parent, group.batch()
        run = cls(len(places), parent.randomness)
        run.rows = [parent.rows[place] for place in places]
        run.group, run.first, run.is_eventful = group, parent.call(), True
        return run

    def part(self, kind: type[T]) -> T:
        """Returns this run's one instance of a class, in which a module keeps its own state."""
        self.is_eventful = True
        if kind not in self.parts:
            self.parts[kind] = kind()
        return self.parts[kind]  # type: ignore[return-value]

    def call(self) -> Run:
        """Returns the first run, which holds the state of the whole call of vmap."""
        return self.first or self

    def places(self) -> Sequence[int]:
        return range(self.size) if self.members is None else self.members

    def has_riders(self) -> bool:
        return self.members is not None or self.way is not None

    def question(self, place: Line | str, counts: bool = True) -> Question:
        """Names the event that is happening at that place."""
        self.is_eventful = True
        repeats = self.repeats.get((self.scope, place), 0)
        self.repeats[self.scope, place] = repeats + counts
        return Question(self.scope, place, repeats)

    def start_of_loop(self, now: generators.States) -> generators.States:
        """With randomness="same": the states from which a loop over the samples draws for each."""
        return self.call().part(LoopStarts).setdefault(self.question("loop"), now)

    def is_checked(self) -> bool:
        # A backward pass follows from the forward's answers, and its order depends on the batch.
        return not self.is_unchecked and internals.current_graph_task_id() == -1

    def _compare(self, question: Question, answer: Answer) -> None:
        if not (group := self.group) or not group.is_checked:
            return
        if group.parting and group.parting.question == question:
            expected = group.parting.answer
        else:
            position, expected = group.parent.answers.get(question, (0, None))
            expected = expected if position < group.mark.answers else None
        if expected is None:
            return
        rounded = self.call().part(_Rounded)
        is_real = bool(answer) and isinstance(answer[0], float | complex)
        if not answers.are_alike(expected, answer):
            if question not in rounded:
                self.stray(users_line(), question if is_real else None)
        elif group.has_parents_batch and is_real:
            # No coin gives the same real number twice, so other groups need not prove it again.
            rounded.add(question)

    def stray(self, line: Line, number: Question | None = None) -> None:
        """Notes that this later run has not repeated the earlier one."""
        if not self.is_void:
            self.strayed_at, self.strayed_number, self.is_void = line, number, True
            self.waiting.clear()

    def answer(self, question: Question, answer: Answer) -> None:
        """Writes down a value on which the members agree."""
        self._compare(question, answer)
        self.answers[question] = len(self.answers), answer

    def read(self, values: Sequence[Answer], operator: str) -> int:
        """Parts the members by their values. Returns the place of one that stays."""
        line = users_line()
        question = self.question(line) if self.is_checked() else None
        # Unlike the numbers themselves, their bytes tell 0 from -0, and take NaN for NaN.
        groups = self.grouped(lambda place: marshal.dumps(values[place], 2))
        staying = max(groups, key=len)
        leaving = [places for places in groups if places is not staying]
        self.part_with(
            [(places, Parting(operator, line, question, values[places[0]])) for places in leaving]
        )
        if question:
            for places in leaving:
                self._compare(question, values[places[0]])
            self.answer(question, values[staying[0]])
        return staying[0]

    def grouped(self, key: Callable[[int], Hashable]) -> list[list[int]]:
        """Returns the members' places, in groups that have the same key."""
        groups = defaultdict(list)
        for place in self.places():
            groups[key(place)].append(place)
        return list(groups.values())

    def mark(self) -> Mark:
        draws = internals.call_run_operator("count_draws", self.level) if self.has_draws else 0
        return Mark(self.members, len(self.waiting), len(self.answers), draws)

    def part_with(self, leaving: Sequence[tuple[list[int], Parting]]) -> None:
        """Makes riders of those members, and promises each of their groups a run."""
        if not leaving:
            return
        for outer in running():
            if outer.level < self.level and outer.way and outer.way.depth >= self.level:
                outer._part_with_those_who_skip(outer.way)
        mark = self.mark()
        if not self.is_void:
            self.waiting.extend(Group(self, places, mark, parting) for places, parting in leaving)
        gone = {place for places, _ in leaving for place in places}
        self.set_members([place for place in self.places() if place not in gone])

    def _part_with_those_who_skip(self, way: Way) -> None:
        """Parts with the riders of a way in which an inner vmap is splitting.

        Their own run will skip the way, and so group the inner samples differently. From here on,
        what this run reads says nothing on what theirs must read.
        """
        with levels.outside(), internals.DisableTorchFunction():
            takes = way.is_taken.view(-1, self.size).any(0).tolist()
        skipping = [place for place in self.places() if not takes[place]]
        if 0 < len(skipping) < len(self.places()):
            self.part_with([(skipping, Parting("", users_line()))])

    def go_back_to(self, mark: Mark) -> None:
        """Takes back the samples that have left since then, and forgets the answers."""
        del self.waiting[mark.waiting :]
        self.forget_answers_since(mark)
        self.set_members(mark.members)

    def forget_answers_since(self, mark: Mark) -> None:
        while len(self.answers) > mark.answers:
            self.answers.popitem()

    def run_again(self, group: Group) -> None:
        """Lets the run finish for nothing. That group runs in place of all its samples."""
        if not self.is_void:
            self.waiting[:], self.is_void = [group], True

    def members_as_group(self) -> Group:
        """At the end of the run: returns the group with which its members can run again."""
        is_checked = not (self.group and self.group.has_parents_batch)
        return Group(self, list(self.places()), self.mark(), None, is_checked)

    def repeat_for_members(self) -> None:
        """At the end of the run: discards its results, and gives its members a run of their own."""
        if not self.is_void:
            self.waiting.append(self.members_as_group())
            self.is_void = True

    def membership(self) -> Tensor:
        """For use outside all levels: a bool for each place in the batch."""
        is_member = torch.full((self.size,), self.members is None, device="cpu")
        if self.members is not None:
            is_member[self.members] = True
        return is_member

    def set_members(self, members: list[int] | None) -> None:
        self.members = members
        self.set_way(self.way)

    def set_way(self, way: Way | None) -> None:
        """Also tells C++ who the riders now are."""
        self.way, self.is_eventful = way, True
        if not self.has_riders():
            internals.call_run_operator("change_riders", self.level, None, None, 0, 0)
            return
        with levels.outside(), internals.DisableTorchFunction():
            is_member = way.is_taken if way else self.membership()
            if way and self.members is not None:
                is_member = is_member & self.membership().to(is_member.device)
            leader = is_member.to(torch.uint8).argmax(-1, keepdim=True)
        layout = [*(-number for number in way.levels[:-1]), 0] if way else [0]
        epoch = internals.call_run_operator(
            "change_riders",
            self.level,
            batch_dims.wrap(is_member, layout),
            batch_dims.wrap(leader, layout),
            *((way.depth, way.epoch) if way else (0, 0)),
        )
        if way and way.epoch < 0:
            self.way = way._replace(epoch=epoch)


def run_at(level: int) -> Run | None:
    """Returns None for a vmap that a compiler traces, or whose graph it runs."""
    run: Run | None = levels.run_at(level)
    return run if run and not tracing.is_being_compiled() else None


def running() -> list[Run]:
    """Returns the runs of the vmaps on the stack, the outermost first."""
    return [run for number in range(1, levels.depth() + 1) if (run := run_at(number))]


def is_nearly_a_loop(groups: int, samples: int) -> bool:
    return groups >= 4 and 2 * groups > samples


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """For reads of our own that a later run need not make, or for which it gets other answers."""
    runs = [run for run in running() if not run.is_unchecked]
    for run in runs:
        run.is_unchecked = True
    try:
        yield
    finally:
        for run in runs:
            run.is_unchecked = False
