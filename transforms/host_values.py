"""Tensor.numpy and tolist, which need memory that the wrappers of grad and jvp do not have."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import levels
from .levels import JVP, C


def _has_tangent(tensor: Tensor) -> bool:
    stack = levels.stack()
    for wrapper in levels.layers(tensor):
        if (level := C.maybe_get_level(wrapper)) > 0 and stack[level - 1].kind == JVP:
            with levels.outside(len(stack) - level):
                if forward_ad.unpack_dual(wrapper).tangent is not None:
                    return True
    return False


def _on_the_host(stock: Any, tensor: Tensor, **kwargs: Any) -> Any:
    if levels.mapping_levels(tensor):
        raise RuntimeError(
            "vmap: a mapped tensor has a value for each sample, so NumPy and Python cannot read "
            "it. Do that after vmap, or inside an autograd.Function, which then loops."
        )
    with levels.outside():
        return stock(levels.plain(tensor).detach(), **kwargs)


def numpy(stock: Any, tensor: Tensor, *, force: bool = False) -> Any:
    if not force and (
        (torch.is_grad_enabled() and levels.is_recorded(tensor))
        or (levels.in_forward_mode() and levels.is_inexact(tensor) and _has_tangent(tensor))
    ):
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    return _on_the_host(stock, tensor, force=force)


def tolist(stock: Any, tensor: Tensor) -> Any:
    if not C.is_functorch_wrapped_tensor(tensor) or levels.is_being_compiled():
        return stock(tensor)
    return _on_the_host(stock, tensor)
