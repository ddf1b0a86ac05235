"""Tables that tell which input each slot of a Jacobian stands for; see NOTE [ Forward Laplacian ].

They are small integer tensors on the CPU, which no transform or tracer sees. Equal tables are one
object, so that the functions here can remember their results by the identity of their arguments.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ...core import internals, levels, tracing

P = ParamSpec("P")
T = TypeVar("T")
Shape = tuple[int, ...]
#: Rearranges or selects the elements of a tensor, and may add zeros. The second argument is the
#: number of leading dimensions that it must leave alone.
Move = Callable[[Tensor, int], Tensor]

#: Remembered results are dropped once they hold this many integers, or are this many.
_MOST_INTEGERS, _MOST_RESULTS = 1 << 22, 1 << 12
#: Slots are collected by gathers if at most this many add up, and otherwise by one scatter_add.
_MOST_GATHERS = 2
#: If an element needs this share of all inputs in its tensor, each element gets a slot for each.
_NEARLY_DENSE = 0.75


class Table:
    """`ids[k, *position]` is the input, counted from 1, of slot k at that element of a tensor.

    It is 0 for an empty slot. No input has two slots at one element. `ids` has size 1 in each
    dimension along which it does not change. Make a table with `_table`.
    """

    def __init__(self, ids: Tensor) -> None:
        self.ids = ids
        self.slots: int = ids.shape[0]
        self.sizes: Shape = tuple(ids.shape[1:])

    def varies_along(self, *dims: int) -> bool:
        return any(self.sizes[dim] > 1 for dim in dims)


class Transfer(NamedTuple):
    """How the slots of one table add up to those of another. The tensors broadcast like `ids`."""

    #: For each gather, the slot that each new slot reads, and where it reads any. None is for all.
    gathers: Sequence[tuple[Tensor, Tensor | None]] = ()
    #: If there are no gathers, the new slot that each slot is added to. A slot that is empty or
    #: unwanted goes to one past the last, which is then thrown away.
    destinations: Tensor | None = None


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides operators from all transforms, tracers and modes."""
    with levels.outside(), internals.disable_dispatch_modes(), internals.DisableTorchFunction():
        yield


class _Memory:
    """The results of the functions below, which each call of the same model asks for again."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}
        self.integers = 0

    def find(self, key: Hashable, compute: Callable[[], T]) -> T:
        try:
            return self.results[key]  # type: ignore[no-any-return]
        except KeyError:
            pass
        with unseen():
            result = compute()
            held = (
                x.ids if isinstance(x, Table) else x for x in internals.tree_leaves((key, result))
            )
            self.integers += sum(x.numel() for x in held if isinstance(x, Tensor))
        self.results[key] = result
        if self.integers > _MOST_INTEGERS or len(self.results) > _MOST_RESULTS:
            self.results, self.integers = {}, 0
        return result


_memory = _Memory()
_tables: weakref.WeakValueDictionary[Hashable, Table] = weakref.WeakValueDictionary()


def _remembered(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return _memory.find((function, *args, *kwargs.items()), lambda: function(*args, **kwargs))

    return run


def _squeezed(x: Tensor) -> Tensor:
    """Shrinks to size 1 each dimension, but the first, along which `x` does not change."""
    for dim in range(1, x.dim()):
        first = x.narrow(dim, 0, 1)
        if x.stride(dim) == 0 or torch.equal(x, first.expand_as(x)):
            x = first
    return x.clone(memory_format=torch.contiguous_format)


def _table(ids: Tensor) -> Table:
    ids = _squeezed(ids)
    weights = torch.arange(ids.numel(), device="cpu").square() % 1_000_003
    key = ids.shape, int((ids.flatten() * weights).sum())
    found = _tables.get(key)
    if found is None or not torch.equal(found.ids, ids):
        found = _tables[key] = Table(ids)
    return found


def ranks(ids: Tensor) -> Tensor:
    """Returns for each slot how many earlier slots of the same element have the same input."""
    ordered, order = ids.sort(dim=0, stable=True)
    places = torch.arange(len(ids), device="cpu").view(-1, *[1] * (ids.dim() - 1))
    is_first = ordered.diff(dim=0, prepend=ordered[:1] - 1) != 0
    return torch.empty_like(ids).scatter_(0, order, places - (places * is_first).cummax(0).values)


def _merged(ids: Tensor) -> Table:
    """Returns a table with the fewest slots that has the inputs of `ids`, which may repeat."""
    ids = _squeezed(ids)
    ids = ids * (ranks(ids) == 0)
    slots = max(int((ids > 0).sum(0).max()), 1)
    inputs = ids[ids > 0].unique()
    if 0 < _NEARLY_DENSE * len(inputs) <= slots:
        # A few more slots cost less than later gathers between tables that are almost dense.
        return _table(inputs.view(-1, *[1] * (ids.dim() - 1)))
    # Slots stay in their order if they can. Then those of particle i in a pair (i, j) are the same
    # for all j, and a sum over j adds them without an index.
    used = ids[(ids > 0).reshape(len(ids), -1).any(1)]
    return _table(used if len(used) == slots else ids.sort(dim=0, descending=True).values[:slots])


def into_slots(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Merges some of the dimensions after the first into the first, and leaves them with size 1."""
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape[1:])]
    moved = x.movedim([dim + 1 for dim in dims], list(range(1, len(dims) + 1)))
    return moved.reshape(-1, *sizes)


@_remembered
def of_argument(shape: Shape, first: int) -> Table:
    """Returns the table of an argument whose elements are the inputs from number `first` on."""
    return _table(torch.arange(first, first + math.prod(shape), device="cpu").view(1, *shape))


@_remembered
def dense(first: int, count: int, ndim: int) -> Table:
    """Returns the table with one slot for each of `count` inputs, in their order."""
    return _table(torch.arange(first, first + count, device="cpu").view(-1, *[1] * ndim))


@_remembered
def viewed(table: Table, sizes: Shape) -> Table:
    """Adds or removes dimensions of size 1."""
    return _table(table.ids.view(table.slots, *sizes))


@_remembered
def union(tables: tuple[Table, ...], dims: tuple[int, ...] = ()) -> Table:
    """Returns a table with the inputs of all the tables, and that does not change along `dims`."""
    if len(set(tables)) == 1 and not tables[0].varies_along(*dims):
        return tables[0]
    parts = [into_slots(table.ids, dims) for table in tables]
    sizes = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    return _merged(torch.cat([part.expand(-1, *sizes) for part in parts]))


def moved(table: Table, shape: Shape, move: Move, key: Hashable | None) -> Table:
    """Returns the table of a moved tensor. It is remembered if there is a `key` for the move."""

    def compute() -> Table:
        return _table(move(table.ids.expand(-1, *shape), 1))

    if key is not None:
        return _memory.find((table, shape, key), compute)
    with unseen():
        return compute()


@_remembered
def joined(tables: tuple[Table | None, ...], lengths: Shape, dim: int) -> Table:
    """Returns the table of a concatenation. None is for a constant; the others are padded."""
    given = [table for table in tables if table]
    slots = max(table.slots for table in given)
    sizes = [max(sizes) for sizes in zip(*(table.sizes for table in given), strict=True)]
    sizes[dim] = sum(lengths)
    ids = torch.zeros(slots, *sizes, dtype=torch.int64, device="cpu")
    for part, table in zip(ids.split(lengths, dim + 1), tables, strict=True):
        if table:
            part[: table.slots] = table.ids
    return _table(ids)


def _places(ids: Tensor, table: Table) -> Tensor:
    """Returns the slot in the table of each input in `ids`, or else the number of its slots."""
    sizes = list(map(max, ids.shape[1:], table.sizes))
    wanted = ids.expand(-1, *sizes).movedim(0, -1).contiguous()
    ordered, order = table.ids.movedim(0, -1).sort()
    ordered, order = ordered.expand(*sizes, -1).contiguous(), order.expand(*sizes, -1)
    found = torch.searchsorted(ordered, wanted).clamp(max=table.slots - 1)
    is_there = (ordered.gather(-1, found) == wanted) & (wanted > 0)
    return order.gather(-1, found).where(is_there, table.slots).movedim(-1, 0)


def _transfer(ids: Tensor, table: Table) -> Transfer:
    places = _places(ids, table)
    turns = ranks(places).where(places < table.slots, -1)
    if (count := int(turns.max()) + 1) > _MOST_GATHERS:
        return Transfer(destinations=_squeezed(places))
    slots = torch.arange(len(ids), device="cpu").view(-1, *[1] * len(table.sizes)).expand_as(places)
    gathers = []
    for turn in range(count):
        sources = places.new_full((table.slots + 1, *places.shape[1:]), -1)
        sources = sources.scatter_(0, places.where(turns == turn, table.slots), slots)[:-1]
        is_read = None if sources.min() >= 0 else _squeezed(sources >= 0)
        gathers.append((_squeezed(sources.clamp(min=0)), is_read))
    return Transfer(gathers)


@_remembered
def transfer(old: Table, new: Table) -> Transfer:
    """Returns how to fill the slots of a new table. Inputs that it lacks are dropped."""
    return _transfer(old.ids, new)


class Sum(NamedTuple):
    """How to sum a Jacobian along some dimensions."""

    table: Table
    #: This many leading slots do not change along those dimensions, and are simply summed.
    steady: int
    #: It takes those sums, followed by the other slots after `into_slots`. None if they need none.
    transfer: Transfer | None


@_remembered
def sum_along(table: Table, dims: tuple[int, ...]) -> Sum:
    """Plans the sum along dimensions, along each of which the table changes."""
    first = table.ids
    for dim in dims:
        first = first.narrow(dim + 1, 0, 1)
    steady = int((table.ids == first).flatten(1).all(1).cumprod(0).sum())
    ids = torch.cat([first[:steady], into_slots(table.ids[steady:], dims)])
    merged = _merged(ids)
    is_in_order = len(ids) == merged.slots and bool((ids == merged.ids).all())
    return Sum(merged, steady, None if is_in_order else _transfer(ids, merged))


@_remembered
def is_disjoint_along(table: Table, dim: int) -> bool:
    """Whether no two elements that differ only along `dim` depend on the same input."""
    ids = into_slots(table.ids, [dim])
    return table.varies_along(dim) and not (ranks(ids) * ids).any()


@_remembered
def matches(a: Table, b: Table) -> Tensor | None:
    """Returns where slot k of `a` and slot l of `b` have one input, as [k, l, ...], if anywhere."""
    same = (a.ids.unsqueeze(1) == b.ids) & (b.ids > 0)
    return same if same.any() else None


def as_operand(constant: Tensor, device: torch.device) -> Tensor:
    """Returns a tensor from this module in a form that operators can take, also under a tracer."""
    if not tracing.is_traced():
        return constant.to(device)
    with unseen():
        values, dtype = constant.tolist(), constant.dtype
    with levels.outside():
        return torch.tensor(values, dtype=dtype, device=device)
