"""Handles Tensor.numpy and tolist, which need a storage that a transform's wrappers lack."""

import itertools

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, modes, tracing, wrappers
from ..core.subclasses import ORDINARY
from ..core.type_names import Function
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


def _on_the_host(stock: Function, tensor: Tensor, shares_memory: bool, **kwargs: object) -> object:
    """Calls stock's method on the plain value."""
    inner = _one_sample(tensor, shares_memory)
    with levels.outside(), internals.DisableTorchFunction():
        return stock(inner.detach(), **kwargs)


def _is_no_grad_the_functions_own() -> bool:
    """Whether the transformed function has turned grad mode off itself, and not jvp's caller."""
    if internals.current_graph_task_id() != -1:
        # The autograd engine has turned it off, for a backward whose tangents still matter.
        return False
    inside = itertools.dropwhile(lambda level: level.kind != levels.JVP, levels.stack())
    return any(
        level.kind == levels.GRAD or levels.state(level.number).began_with_grad for level in inside
    )


def _would_lose_a_derivative(tensor: Tensor) -> bool:
    """Tangents also flow under no_grad, but code that says no_grad wants no derivative there."""
    if torch.is_grad_enabled() and wrappers.is_recorded(tensor):
        return True
    if not (modes.in_forward_mode() and wrappers.is_inexact(tensor)):
        return False
    return wrappers.has_tangent(tensor) and (
        torch.is_grad_enabled() or not _is_no_grad_the_functions_own()
    )


def numpy(stock: Function, tensor: Tensor, *, force: bool = False) -> object:
    if torch.overrides.has_torch_function_unary(tensor):
        return stock(tensor, force=force)
    if not force and _would_lose_a_derivative(tensor):
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    return _on_the_host(stock, tensor, True, force=force)


def tolist(stock: Function, tensor: Tensor) -> object:
    is_ours = type(tensor) in ORDINARY or internals.is_functorch_wrapped_tensor(tensor)
    if (
        not is_ours
        or torch.overrides.has_torch_function_unary(tensor)
        or tracing.is_being_compiled()
    ):
        return stock(tensor)
    return _on_the_host(stock, tensor, False)
