"""The one form of scan, while_loop, cond and map that the rules see; see NOTE [ Rolled loops ]."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...core import internals, levels, wrappers
from .. import compiler_internals

T = TypeVar("T")
U = TypeVar("U")


@dataclasses.dataclass(frozen=True)
class Parts(Generic[T]):
    """The operands or the results of a loop or of one step, or one fact about each of them."""

    #: The state, which each step hands to the next.
    carry: Sequence[T] = ()
    #: Step t reads row t of these operands, and writes row t of these results.
    rows: Sequence[T] = ()
    #: Every step reads these operands, which may also be sizes. These results are sums over steps.
    whole: Sequence[T] = ()

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(self.carry, self.rows, self.whole)

    def like(self, flat: Iterable[U]) -> Parts[U]:
        """Returns other values, divided into parts of these lengths."""
        values, first, second = [*flat], len(self.carry), len(self.carry) + len(self.rows)
        return Parts(values[:first], values[first:second], values[second:])

    def map(self, function: Callable[..., U], *others: Parts[Any]) -> Parts[U]:
        return self.like(function(*each) for each in zip(self, *others, strict=True))

    def where(self, flags: Parts[bool]) -> Parts[T]:
        """Returns only the flagged values."""
        pairs = (self.carry, flags.carry), (self.rows, flags.rows), (self.whole, flags.whole)
        return Parts(*([*itertools.compress(values, kept)] for values, kept in pairs))

    def spread(self, flags: Parts[bool]) -> Parts[T | None]:
        """Undoes `where`, with None in the places that are not flagged."""
        values = iter(self)
        return flags.map(lambda flag: next(values) if flag else None)

    def __add__(self, other: Parts[T]) -> Parts[T]:
        carry, rows = [*self.carry, *other.carry], [*self.rows, *other.rows]
        return Parts(carry, rows, [*self.whole, *other.whole])

    def split(self, first: Parts[Any]) -> tuple[Parts[T], Parts[T]]:
        """Undoes `+`, given anything with the lengths of its left operand."""
        i, j, k = len(first.carry), len(first.rows), len(first.whole)
        left = Parts(self.carry[:i], self.rows[:j], self.whole[:k])
        return left, Parts(self.carry[i:], self.rows[j:], self.whole[k:])


#: Tensors, and among the `whole` operands also symbolic sizes.
Values = Parts[Any]
Step = Callable[[Values], Values]


class Kind(enum.Enum):
    """What decides how often the step runs. The rules keep each operand named here in its place."""

    #: It runs once for each row of `rows[0]`.
    SCAN = enum.auto()
    #: It runs for as long as the bool `carry[0]` is true. All results are in `carry`.
    WHILE = enum.auto()
    #: It runs once if the bool `whole[0]` is true. The results are in `whole`, and else are zeros.
    WHEN = enum.auto()
    #: This is for the backward of a WHILE, which takes the steps again as a scan. It runs once, and
    #: gets as `rows[0]` a tensor with at least `whole[0]` rows to scan over. The results are in
    #: `whole`, so a length that depends on data never appears outside the step.
    SIZED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Loop:
    kind: Kind
    step: Step
    #: For a backward pass, the number of the level that it differentiates. A vmap with a greater
    #: number, or with this one once the level has ended, as in jacrev, began after the forward
    #: pass. So its samples share that pass's random draws.
    replays_level: int | None = None


#: Runs a loop under the levels that are running now.
Runner = Callable[[Loop, Values], Values]


def step_unless_stopped(loop: Loop, operands: Values, run: Runner) -> Values:
    """Takes one step of a WHILE if it is still running, and returns the state."""

    layout = operands.map(lambda _: None)

    def once(values: Values) -> Values:
        return Parts(whole=loop.step(layout.like(values.whole)).carry)

    after = run(Loop(Kind.WHEN, once, loop.replays_level), Parts(whole=[*operands])).whole
    goes, pairs = operands.carry[0], zip(after, operands.carry, strict=True)
    return Parts([new.where(goes.to(new.device), old) for new, old in pairs])


def leaving(level: int) -> contextlib.AbstractContextManager[object]:
    """Leaves the innermost level. Plain autograd has the number 0, and nothing to leave."""
    return levels.lowered() if level else contextlib.nullcontext()


def are_fake(values: Values) -> bool:
    """Whether a graph is being traced, so that the loop's operands have no values."""
    tensors = (wrappers.plain(x) for x in values if isinstance(x, Tensor))
    return internals.has_fake_mode() or any(map(internals.is_fake, tensors))


def _placeholder(x: object, skipped_dims: int = 0) -> object:
    if not isinstance(x, Tensor):
        return x
    return torch.empty(x.shape[skipped_dims:], dtype=x.dtype, device=x.device)


@contextlib.contextmanager
def trial(kind: Kind, operands: Values) -> Iterator[Values]:
    """Yields fake operands for one step, on which it can be tried with no level and no tracer."""
    tensors = [wrappers.plain(x) for x in operands if isinstance(x, Tensor)]
    fake_mode = compiler_internals.fake_mode_for(tensors)
    with (
        levels.outside(),
        internals.disable_dispatch_modes(),
        fake_mode,
        fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
        compiler_internals.python_dispatcher(),
    ):
        yield Parts(
            [_placeholder(x) for x in operands.carry],
            [_placeholder(x, skipped_dims=int(kind == Kind.SCAN)) for x in operands.rows],
            [_placeholder(x) for x in operands.whole],
        )


def fixed_point(
    flags: Parts[bool], of_results: Callable[[Parts[bool]], Parts[bool]]
) -> tuple[Parts[bool], Parts[bool]]:
    """Finds which operands and results have a property at some step, such as being mapped.

    `flags` are for the first step's operands, and `of_results` says what a step makes of them.
    """
    while True:
        results = of_results(flags)
        carry = [a or b for a, b in zip(flags.carry, results.carry, strict=True)]
        if carry == [*flags.carry]:
            return flags, dataclasses.replace(results, carry=carry)
        flags = dataclasses.replace(flags, carry=carry)


def takes_no_step(kind: Kind, operands: Values) -> bool:
    """Whether it is a branch that is not taken, or a scan over no rows."""
    if kind == Kind.WHEN:
        return not operands.whole[0]
    return kind == Kind.SCAN and not len(operands.rows[0])


def without_steps(kind: Kind, operands: Values, of_a_step: Values) -> Values:
    zeros = results_like(kind, operands, of_a_step, torch.zeros)
    return dataclasses.replace(zeros, carry=operands.carry)


def run_in_python(loop: Loop, operands: Values) -> Values:
    """Runs a loop on tensors that have values. This is the definition of each kind."""
    carry, whole = operands.carry, operands.whole
    if loop.kind == Kind.WHILE:
        while carry[0]:
            carry = loop.step(Parts(carry, (), whole)).carry
        return Parts(carry)
    if loop.kind == Kind.SIZED:
        # torch would specialise a symbolic length of 0 or 1, so the step is traced for longer ones.
        ticks = operands.rows[0].new_empty(max(int(whole[0]), 2))
        return loop.step(Parts((), [ticks], whole))
    if takes_no_step(loop.kind, operands):
        return without_steps(loop.kind, operands, one_steps_results(loop, operands))
    if loop.kind == Kind.WHEN:
        return loop.step(operands)
    rows, sums = [], None
    for row in zip(*operands.rows, strict=True):
        results = loop.step(Parts(carry, row, whole))
        carry = results.carry
        rows.append(results.rows)
        sums = results.whole if sums is None else [*map(torch.add, sums, results.whole)]
    return Parts(carry, [torch.stack(each) for each in zip(*rows, strict=True)], sums or ())


def step_at(loop: Loop, operands: Values, row: int, run: Runner) -> Values:
    """Takes one step of a SCAN on its own. Its results have no dim for the steps."""
    operands = dataclasses.replace(operands, rows=[x[row] for x in operands.rows])
    layout, results = operands.map(lambda _: None), list[Values]()

    def once(values: Values) -> Values:
        results[:] = [loop.step(layout.like(values.whole[1:]))]
        return Parts(whole=[*results[0]])

    always = torch.ones((), dtype=torch.bool, device="cpu")
    flat = run(Loop(Kind.WHEN, once, loop.replays_level), Parts(whole=[always, *operands]))
    return results[0].like(flat)


def one_steps_results(loop: Loop, operands: Values) -> Values:
    """Returns fake tensors with the shapes and dtypes of a step's results."""
    with trial(loop.kind, operands) as examples:
        return loop.step(examples)


def results_like(
    kind: Kind, operands: Values, of_a_step: Values, factory: Callable[..., Tensor] = torch.empty
) -> Values:
    """Returns new tensors with the shapes and dtypes of a whole loop's results."""

    def new(x: Tensor, *length: int) -> Tensor:
        return factory((*length, *x.shape), dtype=x.dtype, device=x.device)

    rows = [new(x, operands.rows[0].shape[0]) for x in of_a_step.rows if kind == Kind.SCAN]
    return Parts([*map(new, operands.carry)], rows, [*map(new, of_a_step.whole)])
