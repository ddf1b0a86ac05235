"""Tensor.numpy and tolist, which need memory that the wrappers of a transform do not have."""

from typing import Any

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, modes, tracing, wrappers
from ..runs import vmap_runs


def _one_sample(tensor: Tensor, shares_memory: bool) -> Tensor:
    """Returns the plain value, on which the samples must agree.

    With `shares_memory` the caller may write into it, so each sample must run alone.
    """
    inner, layout = batch_dims.peel(tensor, through_grad=True)
    for name in sorted((name for name in layout if name < 0), reverse=True):
        run = vmap_runs.run_at(-name)
        with levels.outside():
            rows = inner.detach().movedim(layout.index(name), 0)
            if shares_memory:
                keys = torch.arange(len(rows), device="cpu")
            else:
                values = rows.resolve_conj().resolve_neg().unsqueeze(-1).flatten(1)
                keys = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            if not len(rows) or not keys.eq(keys[0]).all():
                if run and len(rows):
                    run.give_up(keys)
                raise RuntimeError("vmap: the samples have no one value for Python to read")
            inner = rows[0]
        layout.remove(name)
    return inner


def _on_the_host(stock: Any, tensor: Tensor, shares_memory: bool, **kwargs: Any) -> Any:
    inner = _one_sample(tensor, shares_memory)
    with levels.outside(), internals.DisableTorchFunction():
        return stock(inner.detach(), **kwargs)


def numpy(stock: Any, tensor: Tensor, *, force: bool = False) -> Any:
    if torch.overrides.has_torch_function_unary(tensor):
        return stock(tensor, force=force)
    if not force and (
        (torch.is_grad_enabled() and wrappers.is_recorded(tensor))
        or (
            modes.in_forward_mode() and wrappers.is_inexact(tensor) and wrappers.has_tangent(tensor)
        )
    ):
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    return _on_the_host(stock, tensor, True, force=force)


def tolist(stock: Any, tensor: Tensor) -> Any:
    is_ours = type(tensor) in (Tensor, torch.nn.Parameter) or internals.is_functorch_wrapped_tensor(
        tensor
    )
    if (
        not is_ours
        or torch.overrides.has_torch_function_unary(tensor)
        or tracing.is_being_compiled()
    ):
        return stock(tensor)
    return _on_the_host(stock, tensor, False)
