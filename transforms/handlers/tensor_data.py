"""Handles reading and assigning Tensor.data under a transform."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..autograd import attach
from ..core import batch_dims, internals, levels, rebinding, tracing, wrappers
from ..core.memory import memory_of
from ..core.subclasses import ORDINARY
from ..core.type_names import Function

#: The derivative of assigning `.data`: gradients and tangents pass as if nothing had happened.
_UNCHANGED = attach.Derivative(
    "SetData", [], lambda saved, seeds, wanted: seeds, lambda saved, tangents: tangents
)


def get_data(stock: Function, tensor: Tensor) -> object:
    """Returns a tensor on the same memory, with its own version and no derivative at any level."""
    inner = wrappers.plain(tensor)
    if inner is tensor or has_torch_function_unary(tensor) or tracing.is_being_compiled():
        return stock(tensor)
    with levels.outside(), internals.DisableTorchFunction():
        data = stock(inner)
    return wrappers.wrapped_like(tensor, data)


def _is_saved_outside(tensor: Tensor) -> bool:
    """Whether a backward outside vmap holds the batch. In eager code it would see the new data."""
    batch = batch_dims.peel(tensor)[0]
    # The wrapper and the Python object are two users.
    return batch is not tensor and not batch.is_leaf and internals.use_count(batch) > 2


def _is_an_input(tensor: Tensor) -> bool:
    return bool(internals.is_gradtrackingtensor(tensor) and tensor.is_leaf and tensor.requires_grad)


def _as_a_leaf(tensor: Tensor) -> Tensor:
    """Returns the tensor as a new leaf of its level, to stand for an input of grad.

    Only an input that has not been used yet is rebound, so no gradient is lost.
    """
    level = internals.maybe_get_level(tensor)
    leaf: Tensor = internals.wrap_for_grad(internals.unwrap_for_grad(tensor, level), level)
    leaf.requires_grad = True
    return leaf


def _holds_already(tensor: Tensor, value: Tensor) -> bool:
    """Whether the value is the tensor's own data, as after a conversion to its own dtype."""
    (a, layout), (b, other) = (batch_dims.peel(t, through_grad=True) for t in (tensor, value))
    if any(type(t) not in ORDINARY or t.layout != torch.strided or t.is_nested for t in (a, b)):
        return False
    first, second = (
        (memory_of(t), t.storage_offset(), t.shape, t.stride(), t.dtype, t.is_conj(), t.is_neg())
        for t in (a, b)
    )
    return layout == other and first == second


def set_data(stock: Function, tensor: Tensor, value: object = None) -> None:
    """Gives the tensor the value, and keeps its history. If that cannot be done, stock raises."""
    if (
        not isinstance(value, Tensor)
        or has_torch_function_unary(tensor)
        or tracing.is_being_compiled()
    ):
        stock(tensor, value)
        return None
    if _holds_already(tensor, value):
        return None
    level = internals.maybe_get_level(tensor)
    # A tensor that vmap's function has made may become mapped. One from outside may not.
    vmaps = [number for number in wrappers.mapping_levels(value) if number > level]
    is_own = not any(internals.call_run_operator("is_older", number, tensor) for number in vmaps)
    may_rebind = is_own and (level > 0 or vmaps) and rebinding.can_rebind(tensor)
    if may_rebind and not _is_saved_outside(tensor):
        with torch.enable_grad():
            if not wrappers.is_inexact(tensor) or not attach.is_differentiated([tensor]):
                return rebinding.rebind(tensor, value.detach())
            if (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
                new = attach.attach(_UNCHANGED, [tensor], [value])[0]
                return rebinding.rebind(tensor, _as_a_leaf(new) if _is_an_input(tensor) else new)
    stock(tensor, value)
