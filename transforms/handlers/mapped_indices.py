"""x[i], x[i:i + 3] and assignments to them, where i is a mapped integer with no dimensions.

Eager code reads i, which would part the samples. Here the elements are gathered and scattered
instead. See NOTE [ Copies that stand for views ].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..core import internals, tracing, wrappers
from ..core.subclasses import ORDINARY
from ..runs import views

_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8


def _is_mapped_number(entry: object, dtypes: tuple[torch.dtype, ...] = _INTEGERS) -> bool:
    return (
        isinstance(entry, Tensor)
        and entry.dim() == 0
        and entry.dtype in dtypes
        and bool(wrappers.mapping_levels(entry))
    )


def is_number(entry: object) -> bool:
    """Whether it is an integer tensor with no dimensions, mapped or not."""
    return isinstance(entry, Tensor) and entry.dim() == 0 and entry.dtype in _INTEGERS


def _is_window(entry: object) -> bool:
    """Whether it is a slice with two mapped bounds, whose length all samples may agree on."""
    return (
        isinstance(entry, slice)
        and _is_mapped_number(entry.start)
        and _is_mapped_number(entry.stop)
        and (entry.step is None or (isinstance(entry.step, int) and entry.step > 0))
    )


def _span(entry: Any) -> int:
    """Returns how many dimensions an entry of an index stands for."""
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if isinstance(entry, slice | int):
        return 1
    entry = entry if isinstance(entry, Tensor) else torch.as_tensor(entry)
    return int(entry.dim()) if entry.dtype in (torch.bool, torch.uint8) else 1


def _positions(window: slice, size: int) -> Tensor:
    """Returns those that a slice selects. Samples whose slices differ in length are parted."""
    start, stop = (
        bound.long().where(bound >= 0, bound.long() + size).clamp(0, size)
        for bound in (window.start, window.stop)
    )
    step = window.step or 1
    length = int((stop - start + step - 1).clamp(min=0) // step)
    positions: Tensor = start + torch.arange(0, length * step, step, device=start.device)
    return positions


class _Index(NamedTuple):
    """An index, taken apart into one gather and the rest."""

    #: The dimensions that have mapped entries, and the gather's index for each.
    dims: list[int]
    indices: list[Tensor]
    #: Where the windows' dimensions belong, among those that the numbers leave.
    window_dims: list[int]
    #: What remains to be applied to the gathered tensor.
    rest: tuple[Any, ...]

    def first(self, tensor: Tensor) -> Tensor:
        """Returns a view with those dimensions first."""
        front = list(range(len(self.dims)))
        return tensor if self.dims == front else tensor.movedim(self.dims, front)

    def in_order(self, copy: Tensor) -> Tensor:
        """Moves the windows' dimensions, which a gather puts first, to their places."""
        front = list(range(len(self.window_dims)))
        return copy if self.window_dims == front else copy.movedim(front, self.window_dims)


def _take_apart(
    tensor: Tensor, entries: tuple[Any, ...], is_gathered: Callable[[Any], bool] = _is_mapped_number
) -> _Index:
    if (spare := tensor.dim() - sum(map(_span, entries))) < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    dims, indices, window_dims, rest = list[int](), list[Tensor](), list[int](), list[Any]()
    dim = 0
    for entry in entries:
        if _is_window(entry):
            window_dims.append(dim - (len(dims) - len(window_dims)))
            # Each window has a dimension of its own among the indices, which are broadcast.
            indices = [index[..., None] if index.dim() else index for index in indices]
            indices.append(_positions(entry, tensor.size(dim)).to(tensor.device))
            dims.append(dim)
            rest.append(slice(None))
        elif is_gathered(entry):
            is_ready = entry.dtype == torch.int64 and entry.device == tensor.device
            indices.append(entry if is_ready else entry.to(tensor.device, torch.int64))
            dims.append(dim)
        else:
            rest.append(entry)
        dim += spare if entry is Ellipsis else _span(entry)
    return _Index(dims, indices, window_dims, tuple(rest))


def _is_ours(entries: tuple[Any, ...]) -> bool:
    has_mapped = any(_is_mapped_number(entry) or _is_window(entry) for entry in entries)
    return has_mapped and not tracing.is_being_compiled()


def _with_flags_read(entries: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A mapped bool decides the result's shape, so it is read. Returns None if there is none."""
    are_flags = [_is_mapped_number(entry, (torch.bool,)) for entry in entries]
    if not any(are_flags) or tracing.is_being_compiled():
        return None
    return tuple(bool(x) if is_flag else x for x, is_flag in zip(entries, are_flags, strict=True))


def get_item(tensor: Tensor, index: Any) -> Any:
    """Handles Tensor.__getitem__, or returns NotImplemented."""
    entries = index if isinstance(index, tuple) else (index,)
    if read := _with_flags_read(entries):
        return tensor[read]
    # A subclass's __torch_function__ comes first, and brings the call here again.
    if not _is_ours(entries) or (type(tensor) not in ORDINARY and has_torch_function_unary(tensor)):
        return NotImplemented
    taken = _take_apart(tensor, entries)
    copy = views.gather(taken.first(tensor), taken.indices)
    return taken.in_order(copy)[taken.rest] if taken.rest else copy


def set_item(tensor: Tensor, index: Any, value: Any) -> Any:
    """Handles Tensor.__setitem__, or returns NotImplemented."""
    entries = index if isinstance(index, tuple) else (index,)
    if read := _with_flags_read(entries):
        tensor[read] = value
        return None
    if not _is_ours(entries):
        return NotImplemented
    if tracing.has_values(tensor) and internals.call_run_operator("may_overlap", tensor):
        return NotImplemented
    _scatter(tensor, _take_apart(tensor, entries), value)
    return None


def _scatter(tensor: Tensor, taken: _Index, value: Any) -> None:
    # The function may change an index in place before a backward pass reads it.
    view, indices = taken.first(tensor), tuple(index.clone() for index in taken.indices)
    whole = torch.ops.aten.index.Tensor(view, indices)
    taken.in_order(whole)[taken.rest] = value
    view.index_put_(indices, whole)


def gather(tensor: Tensor, index: Any) -> Tensor:
    """Returns a copy of tensor[index], and reads no number of the index, mapped or not."""
    taken = _take_apart(tensor, index if isinstance(index, tuple) else (index,), is_number)
    copy: Tensor = torch.ops.aten.index.Tensor(taken.first(tensor), taken.indices)
    return taken.in_order(copy)[taken.rest] if taken.rest else copy


def scatter(tensor: Tensor, index: Any, value: Any) -> None:
    """Does tensor[index] = value, and reads no number of the index, mapped or not."""
    entries = index if isinstance(index, tuple) else (index,)
    _scatter(tensor, _take_apart(tensor, entries, is_number), value)
