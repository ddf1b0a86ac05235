"""Tensor.data of the wrappers of a transform."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..autograd import attach
from ..core import batch_dims, levels
from ..core.levels import C

_UNCHANGED = attach.Derivative(
    "SetData", [], lambda saved, seeds, wanted: seeds, lambda saved, tangents: tangents
)


def get_data(stock: Any, tensor: Tensor) -> Any:
    """The same memory, with a version of its own and no derivative at any level."""
    *wrappers, inner = levels.layers(tensor)
    if not wrappers or has_torch_function_unary(tensor) or levels.is_being_compiled():
        return stock(tensor)
    with levels.outside(), torch._C.DisableTorchFunction():
        data = stock(inner)
    for wrapper in reversed(wrappers):
        if C.is_batchedtensor(wrapper):
            data = C._add_batch_dim(data, C.maybe_get_bdim(wrapper), C.maybe_get_level(wrapper))
        elif C.maybe_get_level(wrapper) > 0:
            data = C._wrap_for_grad(data, C.maybe_get_level(wrapper))
    return data


def _is_saved_outside(tensor: Tensor) -> bool:
    """Whether a backward outside vmap holds the batch. In eager code it would see the new data."""
    batch = batch_dims.peel(tensor)[0]
    # The wrapper and the Python object are two users.
    return batch is not tensor and not batch.is_leaf and batch._use_count() > 2  # type: ignore[attr-defined]


def _is_an_input(tensor: Tensor) -> bool:
    return bool(C.is_gradtrackingtensor(tensor) and tensor.is_leaf and tensor.requires_grad)


def _as_a_leaf(tensor: Tensor) -> Tensor:
    """A leaf that has been used cannot be rebound, which would lose the gradient of that use."""
    level = C.maybe_get_level(tensor)
    leaf: Tensor = C._wrap_for_grad(C._unwrap_for_grad(tensor, level), level)
    leaf.requires_grad = True
    return leaf


def set_data(stock: Any, tensor: Tensor, value: Any = None) -> None:
    """The tensor gets the value and keeps its history. If it cannot, stock says why."""
    if (
        not isinstance(value, Tensor)
        or has_torch_function_unary(tensor)
        or levels.is_being_compiled()
    ):
        return stock(tensor, value)  # type: ignore[no-any-return]
    level = C.maybe_get_level(tensor)
    if any(number > level for number in levels.mapping_levels(value)):
        # If vmap's function has made the tensor, this write starts a run in which it is mapped.
        with contextlib.suppress(RuntimeError), levels.without_derivatives():
            tensor.copy_(value)
    elif level > 0 and levels.can_rebind(tensor) and not _is_saved_outside(tensor):
        with torch.enable_grad():
            if not levels.is_inexact(tensor) or not attach.is_differentiated([tensor]):
                return levels.rebind(tensor, value.detach())
            if (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
                new = attach.attach(_UNCHANGED, [tensor], [value])[0]
                return levels.rebind(tensor, _as_a_leaf(new) if _is_an_input(tensor) else new)
    stock(tensor, value)
