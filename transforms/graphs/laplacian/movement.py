"""The forward Laplacian's rules for operators that only rearrange or select elements.

The same move is applied to the Laplacian, to each slot of the Jacobian, and to the table.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, tracing, wrappers
from . import generic, jets, tables
from .jets import Jacobian, Jet
from .steps import Formula, Rule, Step, each, linear, selecting, untracked
from .tables import Shape

aten = torch.ops.aten


def _moved(step: Step, operator: Callable[..., Tensor], *args: Hashable, place: int = 0) -> Jet:
    """Applies `operator(x, lead, *args)`, where `lead` counts the dimensions to leave alone."""
    shape = step.results[place].shape
    return jets.moved(step.input, shape, lambda x, lead: operator(x, lead, *args), (operator, args))


def _unless_scalar(formula: Formula) -> Rule:
    """A scalar's dim 0 is no dimension of its Jacobian, so the generic rule takes scalars."""
    return linear(lambda step: formula(step) if step.input.shape else generic.by_backward(step))


def _permute(x: Tensor, lead: int, dims: Shape) -> Tensor:
    return x.permute(*range(lead), *(lead + dim for dim in dims))


def _permuted(step: Step) -> Jet:
    ndim = len(step.shape)
    return _moved(step, _permute, tuple(dim % ndim for dim in step.integers("dims")))


def _transposed(step: Step, first: int, second: int) -> Jet:
    dims = list(range(len(step.shape)))
    dims[first], dims[second] = dims[second], dims[first]
    return _moved(step, _permute, tuple(dims))


def _select(x: Tensor, lead: int, dim: int, index: int) -> Tensor:
    return x.select(lead + dim, index)


def _slice(x: Tensor, lead: int, dim: int, start: int, length: int, stride: int) -> Tensor:
    return aten.slice(x, lead + dim, start, start + length * stride, stride)  # type: ignore[no-any-return]


def _sliced(step: Step) -> Jet:
    dim, stride = step.dim(), step.integer("step")
    start = 0 if step.option("start") is None else step.integer("start")
    start = start if start >= 0 else max(start + step.input.shape[dim], 0)
    if step.shape == step.input.shape:
        return step.input
    return _moved(step, _slice, dim, start, step.shape[dim], stride if step.shape[dim] > 1 else 1)


def _split(step: Step) -> list[Jet | None]:
    dim = step.dim()
    lengths = [result.shape[dim] for result in step.results]
    starts = [0, *itertools.accumulate(lengths)]
    return [
        _moved(step, _slice, dim, starts[i], length, 1, place=i) if i in step.used else None
        for i, length in enumerate(lengths)
    ]


def _unbound(step: Step) -> list[Jet | None]:
    dim, used = step.dim(), set(step.used)
    places = range(len(step.results))
    return [_moved(step, _select, dim, i, place=i) if i in used else None for i in places]


def _diagonal(x: Tensor, lead: int, offset: int, first: int, second: int) -> Tensor:
    return x.diagonal(offset, lead + first, lead + second)


def _diagonal_of(step: Step) -> Jet:
    return _moved(step, _diagonal, step.integer("offset"), step.dim("dim1"), step.dim("dim2"))


def _trace(step: Step) -> Jet:
    shape = (min(step.input.shape),)
    jet = jets.moved(step.input, shape, lambda x, lead: _diagonal(x, lead, 0, 0, 1), "trace")
    return jets.reshaped(jets.summed(jet, [0]), ())


def _flip(x: Tensor, lead: int, dims: Shape) -> Tensor:
    return x.flip([lead + dim for dim in dims])


def _flipped(step: Step) -> Jet:
    return _moved(step, _flip, step.dims("dims")) if step.integers("dims") else step.input


def _roll(x: Tensor, lead: int, shifts: Shape, dims: Shape) -> Tensor:
    if not dims:
        return x.flatten(lead).roll(shifts, -1).reshape(x.shape)
    return x.roll(shifts, [dim if dim < 0 else lead + dim for dim in dims])


def _repeat(x: Tensor, lead: int, counts: Shape) -> Tensor:
    ones = (1,) * (len(counts) + lead - x.dim())
    return x.reshape(*x.shape[:lead], *ones, *x.shape[lead:]).repeat(*(1,) * lead, *counts)


def _triu(x: Tensor, _: int, diagonal: int) -> Tensor:
    return x.triu(diagonal)


def _tril(x: Tensor, _: int, diagonal: int) -> Tensor:
    return x.tril(diagonal)


def _pad(x: Tensor, _: int, widths: Shape) -> Tensor:
    return torch.constant_pad_nd(x, widths)


def _padded_by(operator: Callable[..., Tensor]) -> Rule:
    def pad(x: Tensor, _: int, widths: Shape) -> Tensor:
        count = len(widths) // 2
        padded = operator(x.reshape(-1, *x.shape[-count:]), widths)
        return padded.reshape(*x.shape[:-count], *padded.shape[1:])

    return linear(lambda step: _moved(step, pad, step.integers("padding")))


def _unfold(x: Tensor, lead: int, dim: int, size: int, stride: int) -> Tensor:
    return x.unfold(lead + dim, size, stride)


def _unfolded(step: Step) -> Jet:
    return _moved(step, _unfold, step.dim("dimension"), step.integer("size"), step.integer("step"))


def _diag_embed(x: Tensor, _: int, offset: int, first: int, second: int) -> Tensor:
    return x.diag_embed(offset, first, second)


def _from_end(step: Step, name: str) -> int:
    """Returns a saved dimension of the result, counted from the end."""
    return step.integer(name) % len(step.shape) - len(step.shape)


def _embedded_diagonal(step: Step) -> Jet:
    dims = _from_end(step, "dim1"), _from_end(step, "dim2")
    return _moved(step, _diag_embed, step.integer("offset"), *dims)


def _among_zeros(
    x: Tensor, lead: int, operator: Callable[..., Tensor], shape: Shape, *args: int
) -> Tensor:
    return operator(x, (*x.shape[:lead], *shape), *args)


def _unselected(step: Step) -> Jet:
    """For the backward of select, which a gradient inside the function calls."""
    place = _from_end(step, "dim"), step.integer("index")
    return _moved(step, _among_zeros, aten.select_backward, step.shape, *place)


def _unsliced(step: Step) -> Jet:
    place = _from_end(step, "dim"), *map(step.integer, ("start", "end", "step"))
    return _moved(step, _among_zeros, aten.slice_backward, step.shape, *place)


def _masked_select(step: Step) -> Jet:
    mask = step.tensor("mask")
    shape = tuple(map(int, torch.broadcast_shapes(mask.shape, step.input.shape)))
    step.inputs[0] = jets.broadcast(step.input, shape)
    return _indexed(step, _index, [mask.expand(shape)])


def _as_real(step: Step) -> Jet:
    def move(x: Tensor, _: int) -> Tensor:
        return torch.stack([x.real, x.imag] if x.is_complex() else [x, x], -1)

    return jets.moved(step.input, step.shape, move, "view_as_real")


def _joined(given: Sequence[Jet | None], lengths: Shape, dim: int, step: Step) -> Jet | None:
    """Concatenates jets, of which the constant ones are None."""
    shape, dtype, device = step.results[0]
    shapes = [(*shape[:dim], length, *shape[dim + 1 :]) for length in lengths]

    def cat(parts: list[Tensor | None], lead: Shape) -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=device)
        pairs = zip(parts, shapes, strict=True)
        whole = [jets.expand(zero if x is None else x, lead + sizes) for x, sizes in pairs]
        return torch.cat(whole, len(lead) + dim)

    def padded(values: Tensor, slots: int) -> Tensor:
        widths = (0, 0) * len(shape) + (0, slots - len(values))
        return values if len(values) == slots else torch.constant_pad_nd(values, widths)

    jacobian, laplacians = None, [jet and jet.laplacian for jet in given]
    if step.wants_jacobian:
        table = tables.joined(tuple(jet and jet.first.table for jet in given), lengths, dim)
        parts = [jet and padded(jet.first.values(), table.slots) for jet in given]
        jacobian = Jacobian.of(table, cat(parts, (table.slots,)))
    has_laplacian = any(x is not None for x in laplacians)
    return Jet(shape, jacobian, cat(laplacians, ()) if has_laplacian else None)


def _concatenated(step: Step) -> Jet | None:
    shape, dtype, device = step.results[0]
    dim = step.integer("dim") % len(shape)
    lengths = [jet.shape[dim] if jet else 0 for jet in step.inputs]
    if sum(lengths) < shape[dim]:
        # The node shows the sizes of constant parts only in its gradients, which are views.
        gradients = step.node(torch.zeros((), dtype=dtype, device=device).expand(shape))
        lengths = [int(x.shape[dim]) if x.numel() else 0 for x in gradients]
    parts = [step.typed(jet) for jet, length in zip(step.inputs, lengths, strict=True) if length]
    return _joined(parts, tuple(filter(None, lengths)), dim, step)


def _stacked(step: Step) -> Jet | None:
    dim = step.integer("dim") % len(step.shape)
    shape = (*step.shape[:dim], 1, *step.shape[dim + 1 :])
    parts = [jet and jets.reshaped(jet, shape) for jet in map(step.typed, step.inputs)]
    return _joined(parts, (1,) * len(parts), dim, step)


def _is_readable(index: Tensor) -> bool:
    plain = wrappers.plain(index)
    is_ordinary = type(plain) is Tensor and not internals.is_functorch_wrapped_tensor(plain)
    is_unwatched = tracing.has_values(index) and not internals.dispatch_mode_count()
    # Reading from an accelerator would wait for it.
    return is_ordinary and is_unwatched and plain.is_cpu and not wrappers.mapping_levels(index)


def readable(indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """Returns the plain tensors of indices, if all samples share them and they can be read."""
    if not all(x is None or _is_readable(x) for x in indices):
        return None
    return [x if x is None else wrappers.plain(x) for x in indices]


def _indexed(
    step: Step, operator: Callable[..., Tensor], indices: Sequence[Tensor | None], place: int = 0
) -> Jet:
    """Applies `operator(x, lead, indices)`. There is an index or None for each leading dimension.

    The table follows the indices of this very call. If they cannot be read, the table is first made
    constant along the indexed dimensions. Then any indices give the same table, and zeros serve.
    """
    jet, known = step.input, readable(indices)
    if jet.jacobian and known is None:
        has_mask = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices)
        dims = [dim for dim, x in enumerate(indices) if x is not None]
        dims = list(range(len(jet.shape))) if has_mask else dims
        jet = jet._replace(jacobian=jets.aligned(jet.jacobian, dims))
    shapes = [x if x is None else tuple(map(int, x.shape)) for x in indices]

    def on_table(ids: Tensor, lead: int) -> Tensor:
        if known is not None:
            return operator(ids, lead, known)
        zero = ids.new_zeros(())
        return operator(
            ids, lead, [shape if shape is None else zero.expand(shape) for shape in shapes]
        )

    shape = step.results[place].shape
    return jets.moved(jet, shape, lambda x, lead: operator(x, lead, indices), None, on_table)


def _index(x: Tensor, lead: int, indices: Sequence[Tensor | None]) -> Tensor:
    if not lead:
        return aten.index(x, indices)  # type: ignore[no-any-return]
    places = [dim for dim, index in enumerate(indices) if index is not None]
    if places[-1] - places[0] < len(places):
        return aten.index(x, [None, *indices])  # type: ignore[no-any-return]
    # The dimensions of indices that are not adjacent come first, before the slots too.
    return aten.index(x.movedim(0, -1), indices).movedim(-1, 0)  # type: ignore[no-any-return]


def _by_indices(step: Step) -> Jet:
    return _indexed(
        step, _index, [x if x is None else untracked(x) for x in step.option("indices")]
    )


def _index_select(x: Tensor, lead: int, indices: Sequence[Any]) -> Tensor:
    return x.index_select(lead + len(indices) - 1, indices[-1])


def _gather(x: Tensor, lead: int, indices: Sequence[Any]) -> Tensor:
    index = indices[-1]
    return x.gather(lead + len(indices) - 1, index.expand(*x.shape[:lead], *index.shape))


def _along_dim(operator: Callable[..., Tensor], name: str, step: Step) -> Jet:
    return _indexed(step, operator, [*[None] * step.dim(), step.tensor(name)])


def _chosen(step: Step) -> Jet:
    """For an operator that returns some values along a dimension, and their indices."""
    dim, index, shape = step.dim(), step.tensor("indices"), step.shape
    if len(shape) == len(step.input.shape):
        return _indexed(step, _gather, [*[None] * dim, index])

    def gather(x: Tensor, lead: int, indices: Sequence[Any]) -> Tensor:
        return _gather(x, lead, indices).squeeze(lead + dim)

    return _indexed(step, gather, [*[None] * dim, index.unsqueeze(dim)])


def _has_constant(varies: Sequence[bool]) -> bool:
    return not all(varies)


_RESHAPES = """
    View UnsafeView ReshapeAlias ReshapeCopy Unsqueeze Unsqueeze:1
    Squeeze Squeeze:1 Squeeze:2 Squeeze:3 Squeeze:4 Squeeze:5
"""

RULES: dict[str, Rule] = {
    **each(_RESHAPES, linear(lambda step: jets.reshaped(step.input, step.shape))),
    **each("Permute", _unless_scalar(_permuted)),
    **each("T T:1", _unless_scalar(lambda step: _transposed(step, 0, -1))),
    **each(
        "Transpose Transpose:1",
        _unless_scalar(lambda step: _transposed(step, step.dim("dim0"), step.dim("dim1"))),
    ),
    **each("Select", linear(lambda s: _moved(s, _select, s.dim(), s.integer("index")))),
    **each("Slice", linear(_sliced)),
    **each("Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes", linear(_split)),
    **each("Unbind", linear(_unbound)),
    **each("Diagonal", linear(_diagonal_of)),
    **each("Trace", linear(_trace)),
    **each("Flip", _unless_scalar(_flipped)),
    **each(
        "Roll", _unless_scalar(lambda s: _moved(s, _roll, s.integers("shifts"), s.integers("dims")))
    ),
    **each("Repeat", _unless_scalar(lambda s: _moved(s, _repeat, s.integers("repeats")))),
    **each("Triu", selecting(linear(lambda s: _moved(s, _triu, s.integer("diagonal"))))),
    **each("Tril", selecting(linear(lambda s: _moved(s, _tril, s.integer("diagonal"))))),
    **each("ConstantPadNd", selecting(linear(lambda s: _moved(s, _pad, s.integers("pad"))))),
    **each("ReflectionPad1D", _padded_by(aten.reflection_pad1d)),
    **each("ReflectionPad2D", _padded_by(aten.reflection_pad2d)),
    **each("ReflectionPad3D", _padded_by(aten.reflection_pad3d)),
    **each("ReplicationPad1D", _padded_by(aten.replication_pad1d)),
    **each("ReplicationPad2D", _padded_by(aten.replication_pad2d)),
    **each("ReplicationPad3D", _padded_by(aten.replication_pad3d)),
    **each("Unfold", _unless_scalar(_unfolded)),
    **each("DiagEmbed", selecting(linear(_embedded_diagonal))),
    **each("SelectBackward", selecting(linear(_unselected))),
    **each("SliceBackward", selecting(linear(_unsliced))),
    **each("MaskedSelect", _unless_scalar(_masked_select)),
    **each("ViewAsReal", linear(_as_real)),
    **each("Cat", linear(_concatenated)._replace(selects=_has_constant)),
    **each("Stack", linear(_stacked)._replace(selects=_has_constant)),
    **each("Index", linear(_by_indices)),
    **each("IndexSelect", _unless_scalar(functools.partial(_along_dim, _index_select, "index"))),
    **each("Gather", _unless_scalar(functools.partial(_along_dim, _gather, "index"))),
    **each("Max Min Sort Sort:1 Topk Kthvalue Median:1 Mode", _unless_scalar(_chosen)),
}
