"""The forward Laplacian's rules for operators that write into some elements of a tensor.

Each numbers the elements of the result, and finds the numbers of those that the operator writes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from . import generic, jets, movement, tables
from .jets import Jet
from .steps import (
    Edge,
    Found,
    Rule,
    Step,
    each,
    linear,
    nonlinear,
    results_of,
    selecting,
    untracked,
)
from .tables import Shape

aten = torch.ops.aten


def _numbers(shape: Shape) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


def _taken(jet: Jet, sources: Tensor) -> Jet:
    """Returns the elements that have these numbers, and zero where the number is negative."""
    with tables.unseen():
        shape, index, is_taken = tuple(sources.shape), sources.clamp(min=0).flatten(), sources >= 0
        is_whole = bool(is_taken.all())

    def take(x: Tensor, lead: int, operand: Callable[[Tensor], Tensor]) -> Tensor:
        flat = x.reshape(*x.shape[:lead], -1)
        found = flat.index_select(lead, operand(index)).reshape((*x.shape[:lead], *shape))
        return found if is_whole else torch.where(operand(is_taken), found, 0)

    return jets.moved(
        jet,
        shape,
        lambda x, lead: take(x, lead, lambda constant: tables.as_operand(constant, x.device)),
        None,
        lambda ids, lead: take(ids, lead, lambda constant: constant),
    )


def _added_at(jet: Jet, sources: Tensor, destinations: Tensor, shape: Shape) -> Jet | None:
    """Adds the elements with the numbers `sources` to those of a zero tensor at `destinations`."""
    with tables.unseen():
        if not destinations.numel():
            return None
        sources, destinations = sources.flatten(), destinations.flatten()
    jacobian, laplacian = jet.jacobian, jet.laplacian
    if laplacian is not None:
        read, written = (tables.as_operand(x, laplacian.device) for x in (sources, destinations))
        terms = jets.expand(laplacian, jet.shape).flatten().index_select(0, read)
        laplacian = terms.new_zeros(math.prod(shape)).index_add(0, written, terms).reshape(shape)
    if jacobian:
        # Row r holds the r-th element that each destination gets, and the rows are then summed.
        with tables.unseen():
            ranks = tables.ranks(destinations)
            taken = destinations.new_full((int(ranks.max()) + 1, math.prod(shape)), -1)
            taken[ranks, destinations] = sources
            taken = taken.view(-1, *shape)
        rows = _taken(jet._replace(laplacian=None), taken)
        jacobian = jets.reshaped(jets.summed(rows, [0]), shape).jacobian
    return Jet(shape, jacobian, laplacian)


def _written(
    step: Step, base: Jet | None, new: Jet | None, sources: Tensor, destinations: Tensor
) -> Jet | None:
    """Puts elements of `new` in the place of some of `base`."""
    if base:
        with tables.unseen():
            kept = _numbers(step.shape).flatten().index_fill_(0, destinations.flatten(), -1)
            kept = kept.view(step.shape)
        base = _taken(base, kept)
    return jets.total([base, new and _added_at(new, sources, destinations, step.shape)])


#: Takes the numbers of the result's elements, those of the source's, and the indices. Returns the
#: numbers that are read, and those of the places that they go to.
Places = Callable[[Tensor, Tensor, Sequence[Any]], tuple[Tensor, Tensor]]


def _scattered(
    step: Step,
    indices: Sequence[Tensor | None],
    places: Places,
    overwrites: bool,
    alpha: complex = 1,
) -> Found:
    base, new = map(step.typed, step.inputs) if len(step.inputs) > 1 else (step.typed_input, None)
    if not new:
        return generic.by_backward(step, dims=()) if overwrites else base
    known = movement.readable(indices)
    if known is None or not step.shape:
        return _with_unknown_places(step, indices, new)
    with tables.unseen():
        sources, destinations = places(_numbers(step.shape), _numbers(new.shape), known)
    if overwrites:
        return _written(step, base, new, sources, destinations)
    added = _added_at(new, sources, destinations, step.shape)
    return jets.total([base, added and jets.scaled(added, alpha)])


def _with_unknown_places(step: Step, indices: Sequence[Tensor | None], new: Jet) -> Found:
    dim = len(indices) - 1
    others = [(*shape[:dim], *shape[dim + 1 :]) for shape in (new.shape, step.shape)]
    is_along_dim = len(new.shape) == len(step.shape) > 0 and others[0] == others[1]
    has_one_index = step.node.name().startswith(("Scatter", "IndexAdd", "IndexCopy"))
    return generic.by_backward(step, [dim] if is_along_dim and has_one_index else None)


def _index_put(step: Step) -> Found:
    def places(result: Tensor, source: Tensor, indices: Sequence[Any]) -> tuple[Tensor, Tensor]:
        destinations = aten.index(result, indices)
        extra = max(source.dim() - destinations.dim(), 0)
        return source.view(source.shape[extra:]).expand(destinations.shape), destinations

    indices = [x if x is None else untracked(x) for x in step.option("indices")]
    return _scattered(step, indices, places, overwrites=not step.option("accumulate"))


def _along_dim(step: Step) -> list[Tensor | None]:
    return [*[None] * (step.integer("dim") % max(len(step.shape), 1)), step.tensor("index")]


def _by_slices(result: Tensor, source: Tensor, indices: Sequence[Any]) -> tuple[Tensor, Tensor]:
    return source, result.index_select(len(indices) - 1, indices[-1])


def _by_elements(result: Tensor, source: Tensor, indices: Sequence[Any]) -> tuple[Tensor, Tensor]:
    index = torch.atleast_1d(indices[-1])
    read = torch.atleast_1d(source)[tuple(map(slice, index.shape))]
    return read, result.gather(len(indices) - 1, index)


def _as_strided(step: Step) -> Found:
    """Finds which element of the argument each one of an as_strided view is.

    Python cannot read the argument's strides from the node. But the transpose of the node's
    backward is the view itself, so that is applied to the numbers of the argument's elements.
    """
    shape = step.input.shape
    try:
        with tables.unseen():
            seed = torch.zeros(step.shape, dtype=torch.float64, device="cpu", requires_grad=True)
            numbers = _numbers(shape).double() + 1
            (found,) = torch.autograd.grad(step.node(seed), seed, numbers, retain_graph=True)
            (counts,) = torch.autograd.grad(step.node(seed), seed, numbers.square())
            sources = found.long() - 1
            # If elements of the argument share memory, the transpose returns the mean of their
            # numbers. Only then does it matter whether they are squared before it or after.
            is_move = torch.equal(found.square(), counts)
    except RuntimeError:
        # The node's sizes are symbolic, and no kernel takes those.
        is_move = False
    return _taken(step.input, sources) if is_move else generic.by_backward(step)


def _find_write(step: Step) -> tuple[Tensor, Tensor] | None:
    """Returns descriptions of the base and the view of a CopySlices; see ViewWrites.cpp."""
    if not step.walk.view_writes:
        find = internals.direct_call(torch.ops._vmap.view_writes.default)
        with internals.DisableTorchFunction():
            found = [x for y in step.walk.outputs for x in find(y)]
        pairs = zip(found[::2], found[1::2], strict=True)
        step.walk.view_writes.update({base.grad_fn: (base, view) for base, view in pairs})
    return step.walk.view_writes.get(step.node)


#: The rules for these nodes read only the value of the saved result, and not its history.
_READING_RESULTS = {f"{name}Backward0" for name in ("Exp", "Relu", "Sigmoid", "Sqrt", "Tanh")}


def _write_into_view(step: Step) -> Found:
    """Takes the in-place operator's own rule on the view, and puts the result into the base."""
    if not (write := _find_write(step)):
        return generic.by_backward(step)
    base, view = write
    inner: Edge = view.grad_fn, 0
    # A result that the inner node has saved is a view of the new base. A backward pass from it
    # reaches the old base and skips the inner node's own edge, so the curvature would be missed.
    has_own_rule = not internals.saves(inner[0], "result") or inner[0].name() in _READING_RESULTS
    dtype = step.results[0].dtype
    if not has_own_rule or dtype.is_complex or results_of(inner[0])[0].dtype != dtype:
        return generic.by_backward(step)
    base_strides, strides, sizes = (
        list(map(int, x)) for x in (base.stride(), view.stride(), view.shape)
    )
    offset = int(view.storage_offset()) - int(base.storage_offset())
    with tables.unseen():
        numbers = torch.empty_strided(step.shape, base_strides, dtype=torch.int64, device="cpu")
        destinations = numbers.copy_(_numbers(step.shape)).as_strided(sizes, strides, offset)
        sources = _numbers(tuple(sizes))
    (new,) = step.jets_at([inner], step.wants_jacobian)
    old = step.inputs[0] and step.for_linear_part(step.input)
    return _written(step, old, new, sources, destinations)


def _overwriting(places: Places) -> Rule:
    return selecting(linear(lambda step: _scattered(step, _along_dim(step), places, True)))


RULES: dict[str, Rule] = {
    **each("IndexPut IndexPutImpl", selecting(linear(_index_put))),
    **each("IndexCopy", _overwriting(_by_slices)),
    **each("Scatter Scatter:1", _overwriting(_by_elements)),
    **each(
        "IndexAdd",
        selecting(
            linear(lambda s: _scattered(s, _along_dim(s), _by_slices, False, s.option("alpha")))
        ),
    ),
    **each(
        "ScatterAdd", selecting(linear(lambda s: _scattered(s, _along_dim(s), _by_elements, False)))
    ),
    **each("AsStrided", linear(_as_strided)),
    "torch::autograd::CopySlices": selecting(nonlinear(_write_into_view)),
}
