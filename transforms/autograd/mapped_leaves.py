"""Tensor.requires_grad, requires_grad_ and retain_grad inside a transform.

Autograd acts at the innermost level that is no vmap, or on plain tensors if there is none. It never
sees a BatchedTensor, so these methods act on the batch inside that wrapper.
"""

import itertools
import weakref

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, rebinding, tracing, wrappers
from ..core.batch_dims import Layout
from ..core.levels import VMAP, Level
from ..core.type_names import Function
from . import nested_passes


class _MappedLeaves(dict[int, tuple[Tensor, Layout, weakref.ref[Tensor]]]):
    """The mapped tensors of one vmap that get a `.grad`.

    Autograd fills that of the batch inside. So each entry has, by that batch's id: the batch, its
    layout, and the mapped tensor to which the gradient is moved.
    """


def _note_leaf(batch: Tensor, layout: Layout, mapped: Tensor) -> None:
    outermost = -max(name for name in layout if name < 0)
    leaves = levels.state(outermost).part(_MappedLeaves)
    leaves.setdefault(id(batch), (batch, layout, weakref.ref(mapped)))


def acting_level() -> tuple[int, list[Level]]:
    """Returns the number of the level at which autograd acts, and the vmaps inside that."""
    stack = levels.stack()
    inside = list(itertools.takewhile(lambda level: level.kind == VMAP, reversed(stack)))
    return len(stack) - len(inside), inside[::-1]


def get_requires_grad(mapped: Tensor) -> bool:
    """Returns Tensor.requires_grad for a BatchedTensor, whose own flag is always False."""
    return not tracing.is_being_compiled() and bool(internals.get_unwrapped(mapped).requires_grad)


def _set(stock: Function, tensor: Tensor, value: bool) -> Tensor:
    """Calls stock's requires_grad_, which a transform otherwise forbids."""
    internals.set_inplace_requires_grad_allowed(True)
    try:
        stock(tensor, value)
    finally:
        internals.set_inplace_requires_grad_allowed(False)
    return tensor


def requires_grad_(stock: Function, tensor: Tensor, requires_grad: bool = True) -> object:
    """Handles Tensor.requires_grad_."""
    if internals.get_inplace_requires_grad_allowed() or tracing.is_being_compiled():
        return stock(tensor, requires_grad)
    if torch.overrides.has_torch_function_unary(tensor):
        return stock(tensor, requires_grad)
    acting, vmaps = acting_level()
    if (
        requires_grad
        and wrappers.is_inexact(tensor)
        and not (tensor.requires_grad and tensor.is_leaf)
    ):
        # Each sample needs a leaf of its own, or all would get the sum of their gradients.
        for level in vmaps:
            if level.number not in wrappers.mapping_levels(tensor):
                rebinding.become_mapped(tensor, level)
    inner, layout = batch_dims.peel(tensor, acting)
    is_captured = acting > 0 and internals.maybe_get_level(inner) != acting
    if not requires_grad or (inner.requires_grad and not is_captured):
        _set(stock, inner, requires_grad)
    elif (inner is tensor and not is_captured) or not rebinding.can_rebind(tensor):
        _set(stock, inner, True)
    else:
        # A view becomes the leaf, since the tensor may be the caller's, or belong to no level.
        with torch.enable_grad():
            leaf = _set(stock, inner.view_as(inner), True)
        if inner is tensor:
            rebinding.rebind_until_exit(tensor, leaf, acting, lambda old, new: None)
        else:
            rebinding.rebind(tensor, batch_dims.wrap(leaf, layout))
            _note_leaf(leaf, layout, tensor)
    return tensor


def retain_grad(stock: Function, tensor: Tensor) -> None:
    """Handles Tensor.retain_grad."""
    nested_passes.refuse_recomputed([tensor])
    inner, layout = batch_dims.peel(tensor, acting_level()[0])
    with levels.outside():
        stock(inner)
    if inner is not tensor:
        _note_leaf(inner, layout, tensor)


def noted() -> list[tuple[Tensor, Layout, Tensor]]:
    """Returns each mapped tensor that awaits a `.grad`, after its batch and that batch's layout."""
    states = map(levels.state, range(1, levels.depth() + 1))
    entries = (entry for state in states for entry in state.part(_MappedLeaves).values())
    return [(batch, layout, t) for batch, layout, alive in entries if (t := alive()) is not None]
