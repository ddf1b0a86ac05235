"""Records the ATen calls that carry a cotangent, below all transforms.

A tensor is described by where it lies in its storage, so views need no record, and a write through
one is seen by all others. Two backward passes with equal tapes have the same pattern.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ...core import internals, logs, wrappers
from ...core.eager_modes import EagerMode
from . import rules


class Place(NamedTuple):
    """Where a tensor lies. The tape numbers the storages in the order in which it meets them."""

    storage: int
    shape: torch.Size
    #: None for a tensor that has no plain strided memory, such as a sparse one.
    strides: tuple[int, ...] | None
    offset: int
    dtype: torch.dtype


class Known:
    """A copy of an index, a mask, or the coordinates of a sparse matrix. It compares by value."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and torch.equal(self.values, other.values)


class Step(NamedTuple):
    op: internals.OpOverload
    #: The arguments by name, with Places for the tensors.
    args: dict[str, Any]
    #: A Known or None for each tensor whose values the operator's rule reads.
    known: dict[str, Any]
    #: The tensors that it has made or written into.
    results: list[Place]
    #: The user's line, if the recorder was asked for it.
    line: str
    #: Whether it ran under no_grad, so that a transpose of the backward pass would miss it.
    is_unrecorded: bool


@dataclass
class Tape:
    cotangents: list[Place] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    #: The gradients of all arguments, as one vector.
    gradient: Place | None = None
    #: The dims that outer vmaps have added to that, in the order in which to remove them.
    batch_dims: list[int] = field(default_factory=list)
    #: Says where the cotangents went that the tape could not follow, if any did.
    loss: str = ""
    #: Whether a backward that is written in Python has hidden a cotangent from autograd.
    has_detached: bool = False
    has_python_backward: bool = False


class Memory:
    """What the recorder knows of one storage."""

    def __init__(self, is_captured: bool) -> None:
        self.number = -1
        #: Whether it was there before the function ran.
        self.is_captured = is_captured
        #: Whether it may depend on the cotangents.
        self.is_carrier = False
        #: Whether it may depend on the point, or on random numbers.
        self.varies = False
        #: Whether it may be a part of a sparse tensor or of a subclass, whose layout is hidden.
        self.is_hidden = False
        #: Whether it comes from torch.empty in the backward pass, and no operator has filled it.
        self.is_unwritten = False
        #: The captured storages from which it was computed, unless it varies.
        self.inputs: frozenset[Memory] = frozenset([self] if is_captured else [])


class _Traits(NamedTuple):
    names: tuple[str, ...]
    written: tuple[str, ...]
    read_by_rule: tuple[str, ...]
    is_view: bool
    is_random: bool
    is_empty: bool
    is_pointwise: bool
    reads_only_shapes: bool


_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_OF_SHAPES = _EMPTY | {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *("_new_zeros_with_same_feature_meta", "_has_same_storage_numel", "is_same_size"),
}


@functools.cache
def _traits(op: internals.OpOverload) -> _Traits:
    name, arguments = rules.name_of(op), internals.schema(op).arguments
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    return _Traits(
        names=tuple(a.name for a in arguments),
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        read_by_rule=tuple(a.name for a in arguments if a.name in rules.READS.get(name, ())),
        is_view=bool(name) and is_view,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_empty=name in _EMPTY,
        is_pointwise=rules.rule_for(op) is rules.pointwise,
        reads_only_shapes=name in _OF_SHAPES,
    )


def is_plain(tensor: Tensor) -> bool:
    """Returns whether a tensor's elements are where its strides say."""
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_ordinary and tensor.layout == torch.strided and not tensor.is_nested


def _shape(x: Tensor) -> torch.Size:
    return torch.Size() if x.is_nested else x.shape


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    found: list[Tensor] = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += tensors_in(x)
    return found


def _coordinates(matrix: Tensor) -> Tensor | None:
    """Returns the rows and the columns of a sparse matrix's entries, or None for another tensor."""
    layouts = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
    if matrix.layout not in layouts or matrix.dim() != 2 or matrix.sparse_dim() != 2:
        return None
    return internals.coo_indices(matrix.detach().to_sparse_coo())


class Recorder(EagerMode):
    """Makes the tape of the backward pass that runs between `begin` and `end`.

    Before that it watches the function itself, to learn which tensors depend on the point.
    """

    supports_higher_order_operators = True
    #: Whether the tensors that depend on the point hold their true values.
    has_values = True

    def __init__(self, wants_lines: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        #: The captured storages whose values have gone into the tape.
        self.read_inputs: set[Memory] = set()
        self._wants_lines = wants_lines
        self._memories: dict[object, Memory] = {}
        self._count = 0
        #: Holding these keeps their addresses from being used again.
        self._held: list[object] = []
        #: Carriers that were detached, as Tensor.numpy does, and the lines at which they were.
        self._detached: list[tuple[Tensor, str]] = []
        #: The number of the next autograd node at each call, and its line.
        self._forward_lines: list[tuple[int, str]] = []

    def memory(self, tensor: Tensor, is_new: bool = False) -> Memory:
        storage = tensor.untyped_storage() if is_plain(tensor) else None
        key = internals.address(tensor if storage is None else storage)
        if (found := self._memories.get(key)) is None:
            found = self._memories[key] = Memory(is_captured=not is_new)
            self._held.append(tensor if storage is None else StorageWeakRef(storage))
        return found

    def _place(self, x: object, is_result: bool = False) -> Any:
        if isinstance(x, list | tuple):
            return [self._place(y, is_result) for y in x]
        if not isinstance(x, Tensor):
            return x
        memory = self.memory(x)
        if not (memory.is_carrier or is_result):
            # Where such an operand lies has no bearing on the pattern.
            return Place(-1, _shape(x), () if is_plain(x) else None, 0, x.dtype)
        if memory.number < 0:
            memory.number, self._count = self._count, self._count + 1
        if is_plain(x):
            return Place(memory.number, x.shape, x.stride(), int(x.storage_offset()), x.dtype)
        return Place(memory.number, _shape(x), None, 0, x.dtype)

    def vary(self, tensors: Iterable[Tensor]) -> None:
        """Declares that the pattern must hold for any values of these tensors."""
        for x in tensors:
            self.memory(wrappers.plain(x)).varies = True

    def begin(self, cotangents: Sequence[Tensor]) -> None:
        tensors = [*map(wrappers.plain, cotangents)]
        self.vary(tensors)
        for x in tensors:
            self.memory(x).is_carrier = True
        self.tape.cotangents = self._place(tensors)

    def end(self, gradient: Tensor) -> None:
        *outer, inner = wrappers.layers(gradient)
        batch_dims = [internals.maybe_get_bdim(x) for x in outer if internals.is_batchedtensor(x)]
        if (memory := self.memory(inner)).is_unwritten or (
            memory.is_captured and not memory.is_carrier
        ):
            self._lose("a result that no ATen operator has made", self._line())
        self.tape.gradient, self.tape.batch_dims = self._place(inner, True), batch_dims[::-1]
        for tensor, line in self._detached:
            # NumPy's arrays pin the storage that they share.
            if not tensor.untyped_storage().resizable():
                self._lose("a conversion to NumPy", line)

    def _lose(self, what: str, line: str) -> None:
        self.tape.loss = self.tape.loss or f"{what} at {line}"

    def users_line(self) -> str:
        return str(logs.users_line())

    def _line(self) -> str:
        """Returns the user's line. In a backward pass it is that of the forward call."""
        if not self._wants_lines:
            return ""
        line = self.users_line()
        if (number := internals.running_node_number()) is not None:
            later = bisect.bisect_right(self._forward_lines, number, key=lambda pair: pair[0])
            line = self._forward_lines[later][1] if later < len(self._forward_lines) else line
        self._forward_lines.append((internals.next_node_number(), line))
        return line

    def _known(self, op: internals.OpOverload, x: object, given: dict[str, Any]) -> Any:
        if isinstance(x, list | tuple):
            return [self._known(op, y, given) for y in x]
        if not isinstance(x, Tensor):
            return None
        name, memory = rules.name_of(op), self.memory(x)
        # The shape of x[mask] depends on the mask's values anyway, so they count as a branch does.
        is_branch = self.has_values and x.dtype == torch.bool and "indices" in given
        if is_branch and "values" in given:
            is_branch = self.memory(given["values"]).is_carrier
        if memory.varies and not is_branch:
            return None
        # A captured mask may well change from call to call, and taking both sides costs little.
        if name in rules.SELECTIONS and memory.inputs:
            return None
        values = _coordinates(x) if rules.is_product(op) else x
        if values is None or not is_plain(values):
            return None
        self.read_inputs |= memory.inputs
        return Known(values.to("cpu", copy=True))

    def run(self, op: internals.OpOverload, args: Any, kwargs: Any) -> object:
        # A kernel that takes a conjugate view of its own, as pinv's does, would otherwise be wrong.
        with internals.with_lazy_values():
            return op(*args, **kwargs)

    def _note_view(self, op: internals.OpOverload, tensor: Tensor) -> None:
        line = self._line()
        if op is torch.ops.aten.detach.default and self.memory(tensor).is_carrier:
            self.tape.has_detached |= internals.is_in_python_backward()
            if tensor.is_cpu and tensor.untyped_storage().resizable():
                self._detached.append((tensor, line))

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, internals.OpOverload):
            return self._call_with_subgraphs(op, args, kwargs)
        traits = _traits(op)
        if traits.is_view and isinstance(args[0], Tensor) and is_plain(args[0]):
            self._note_view(op, args[0])
            return op(*args, **kwargs)

        given = dict(zip(traits.names, args, strict=False), **kwargs)
        operands = [] if traits.reads_only_shapes else tensors_in(given.values())
        written = tensors_in(given.get(name) for name in traits.written)
        line = self._line()
        for x in written:
            self.memory(x).is_unwritten = False
        sources = [*map(self.memory, operands)]
        if is_carrier := any(memory.is_carrier for memory in sources):
            # The numbers among a pointwise operator's arguments may change from call to call.
            kept = (k for k, x in given.items() if not traits.is_pointwise or isinstance(x, Tensor))
            places = {name: self._place(given[name]) for name in kept}
            known = {name: self._known(op, given.get(name), given) for name in traits.read_by_rule}

        result = self.run(op, args, kwargs)
        made = [x for x in tensors_in([result]) if not any(x is y for y in written)]
        self._spread(operands, sources, written + made, traits.is_random, line)
        if traits.is_empty and made[0].numel():
            self.memory(made[0]).is_unwritten = bool(self.tape.cotangents)
        if is_carrier:
            results, is_unrecorded = self._place(written + made), not torch.is_grad_enabled()
            self.tape.steps.append(Step(op, places, known, results, line, is_unrecorded))
            # Built-in formulas read a truth value only to check their arguments.
            is_in_python = internals.is_in_python_backward()
            self.tape.has_python_backward |= is_in_python
            is_read = isinstance(result, int) and is_in_python
            if is_read or isinstance(result, float | complex):
                self._lose("a conversion to a Python number", line)
        return result

    def _spread(
        self,
        operands: list[Tensor],
        sources: list[Memory],
        results: list[Tensor],
        is_random: bool,
        line: str,
    ) -> None:
        """Passes what is known of a call's operands on to its results."""
        is_carrier = any(memory.is_carrier for memory in sources)
        varies = is_random or any(memory.varies for memory in sources)
        targets = [self.memory(x, is_new=True) for x in results]
        if any(memory.is_unwritten for memory in sources):
            self._lose("a tensor that no ATen operator has filled", line)
        if is_carrier and any(memory.is_hidden and memory in sources for memory in targets):
            self._lose("a write into a sparse tensor or a subclass", line)
        for memory in targets:
            memory.is_carrier |= is_carrier
            memory.varies |= varies
            if not varies:
                memory.inputs = memory.inputs.union(*(source.inputs for source in sources))
        if not all(map(is_plain, results)):
            for memory in sources + targets:
                memory.is_hidden = True

    def _call_with_subgraphs(self, op: Any, args: Any, kwargs: Any) -> object:
        """Runs a higher-order operator, whose insides the recorder does not see."""
        operands = tensors_in(internals.tree_leaves((args, kwargs)))
        sources, result = [*map(self.memory, operands)], self.run(op, args, kwargs)
        if any(memory.is_carrier for memory in sources):
            self._lose(str(op.name()), self._line())
        self._spread(operands, sources, tensors_in(internals.tree_leaves(result)), True, "")
        return result
