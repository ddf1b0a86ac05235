"""Tensor.data of the wrappers of a transform."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..autograd import attach
from ..core import batch_dims, internals, levels, modes, rebinding, tracing, wrappers
from ..core.memory import memory_of
from ..core.subclasses import ORDINARY

_UNCHANGED = attach.Derivative(
    "SetData", [], lambda saved, seeds, wanted: seeds, lambda saved, tangents: tangents
)


def get_data(stock: Any, tensor: Tensor) -> Any:
    """The same memory, with a version of its own and no derivative at any level."""
    *outer, inner = wrappers.layers(tensor)
    if not outer or has_torch_function_unary(tensor) or tracing.is_being_compiled():
        return stock(tensor)
    with levels.outside(), internals.DisableTorchFunction():
        data = stock(inner)
    for wrapper in reversed(outer):
        if internals.is_batchedtensor(wrapper):
            data = internals.add_batch_dim(
                data, internals.maybe_get_bdim(wrapper), internals.maybe_get_level(wrapper)
            )
        elif internals.maybe_get_level(wrapper) > 0:
            data = internals.wrap_for_grad(data, internals.maybe_get_level(wrapper))
    return data


def _is_saved_outside(tensor: Tensor) -> bool:
    """Whether a backward outside vmap holds the batch. In eager code it would see the new data."""
    batch = batch_dims.peel(tensor)[0]
    # The wrapper and the Python object are two users.
    return batch is not tensor and not batch.is_leaf and internals.use_count(batch) > 2


def _is_an_input(tensor: Tensor) -> bool:
    return bool(internals.is_gradtrackingtensor(tensor) and tensor.is_leaf and tensor.requires_grad)


def _as_a_leaf(tensor: Tensor) -> Tensor:
    """A leaf that has been used cannot be rebound, which would lose the gradient of that use."""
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


def set_data(stock: Any, tensor: Tensor, value: Any = None) -> None:
    """The tensor gets the value and keeps its history. If it cannot, stock says why."""
    if (
        not isinstance(value, Tensor)
        or has_torch_function_unary(tensor)
        or tracing.is_being_compiled()
    ):
        return stock(tensor, value)  # type: ignore[no-any-return]
    if _holds_already(tensor, value):
        return None
    level = internals.maybe_get_level(tensor)
    if any(number > level for number in wrappers.mapping_levels(value)):
        # If vmap's function has made the tensor, this write starts a run in which it is mapped.
        with contextlib.suppress(RuntimeError), modes.without_derivatives():
            tensor.copy_(value)
    elif level > 0 and rebinding.can_rebind(tensor) and not _is_saved_outside(tensor):
        with torch.enable_grad():
            if not wrappers.is_inexact(tensor) or not attach.is_differentiated([tensor]):
                return rebinding.rebind(tensor, value.detach())
            if (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
                new = attach.attach(_UNCHANGED, [tensor], [value])[0]
                return rebinding.rebind(tensor, _as_a_leaf(new) if _is_an_input(tensor) else new)
    stock(tensor, value)
