"""x[i], x[i:i + 3] and assignments to them, where i is a mapped integer with no dimensions.

Eager code reads i, which would part the samples. Here the elements are gathered and scattered
instead. runs/views.py watches for programs to which it matters that the result is a copy.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import tracing, wrappers
from ..runs import views
from ..runs.run import Run, unchecked

_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8


def _is_mapped_number(entry: object, dtypes: tuple[torch.dtype, ...] = _INTEGERS) -> bool:
    return (
        isinstance(entry, Tensor)
        and entry.dim() == 0
        and entry.dtype in dtypes
        and bool(wrappers.mapping_levels(entry))
    )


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
    with unchecked():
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

    def gather(self, tensor: Tensor) -> Tensor:
        """Returns a copy, with the windows' dimensions first."""
        copy: Tensor = torch.ops.aten.index.Tensor(self.first(tensor), self.indices)
        return copy

    def in_order(self, copy: Tensor) -> Tensor:
        front = list(range(len(self.window_dims)))
        return copy if self.window_dims == front else copy.movedim(front, self.window_dims)


def _take_apart(tensor: Tensor, entries: tuple[Any, ...]) -> _Index:
    if (spare := tensor.dim() - sum(map(_span, entries))) < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    dims, indices, window_dims, rest = [], list[Tensor](), list[int](), list[Any]()
    dim = 0
    for entry in entries:
        if _is_window(entry):
            window_dims.append(dim - (len(dims) - len(window_dims)))
            # Each window has a dimension of its own among the indices, which are broadcast.
            indices = [index[..., None] if index.dim() else index for index in indices]
            indices.append(_positions(entry, tensor.size(dim)).to(tensor.device))
            dims.append(dim)
            rest.append(slice(None))
        elif _is_mapped_number(entry):
            is_ready = entry.dtype == torch.int64 and entry.device == tensor.device
            indices.append(entry if is_ready else entry.to(tensor.device, torch.int64))
            dims.append(dim)
        else:
            rest.append(entry)
        dim += spare if entry is Ellipsis else _span(entry)
    return _Index(dims, indices, window_dims, tuple(rest))


def _mapped_parts(entries: tuple[Any, ...]) -> list[Tensor]:
    """Returns the mapped numbers, flags and bounds of windows, or none under a compiler."""
    found = [entry for entry in entries if _is_mapped_number(entry, (*_INTEGERS, torch.bool))]
    found += [entry.start for entry in entries if _is_window(entry)]
    return found if found and not tracing.is_being_compiled() else []


def _must_read(run: Run | None, parts: list[Tensor]) -> bool:
    """A flag decides the result's shape."""
    return bool(run and run.gives_views) or any(part.dtype == torch.bool for part in parts)


def _read(entries: tuple[Any, ...]) -> tuple[Any, ...]:
    def read(entry: Any) -> Any:
        if _is_window(entry):
            return slice(entry.start.item(), entry.stop.item(), entry.step)
        return entry.item() if _is_mapped_number(entry, (*_INTEGERS, torch.bool)) else entry

    with unchecked():
        return tuple(map(read, entries))


def get_item(tensor: Tensor, index: Any) -> Any:
    """Handles Tensor.__getitem__, or returns NotImplemented."""
    entries = index if isinstance(index, tuple) else (index,)
    if not (parts := _mapped_parts(entries)):
        return NotImplemented
    if _must_read(run := views.run_of(parts), parts):
        return tensor[_read(entries)]
    taken = _take_apart(tensor, entries)
    copy = taken.gather(tensor)
    if run:
        run.part(views.Copies).add(run, copy, tensor, (id(tensor), id(index)))
    return taken.in_order(copy)[taken.rest] if taken.rest else copy


def set_item(tensor: Tensor, index: Any, value: Any) -> Any:
    """Handles Tensor.__setitem__, or returns NotImplemented."""
    entries = index if isinstance(index, tuple) else (index,)
    if not (parts := _mapped_parts(entries)):
        return NotImplemented
    if _must_read(run := views.run_of(parts), parts):
        tensor[_read(entries)] = value
        return None
    taken = _take_apart(tensor, entries)
    copies = run.part(views.Copies) if run else views.Copies()
    with copies.assigning(run, value, (id(tensor), id(index))):
        whole = taken.gather(tensor)
        taken.in_order(whole)[taken.rest] = value
        taken.first(tensor).index_put_(tuple(taken.indices), whole)
    return None
