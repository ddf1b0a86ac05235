"""Handles Tensor.numpy and tolist, which need a storage that a transform's wrappers lack."""

from typing import Any

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, modes, tracing, wrappers
from ..core.subclasses import ORDINARY
from ..core.type_names import Function
from ..runs import attempts, no_samples, overwrites, private_calls, writes
from ..runs.run import run_at


def _memory_of_one_sample(tensor: Tensor) -> Tensor:
    """Returns a plain view of one sample. NumPy may write into it, so each sample runs alone."""
    inner, layout = batch_dims.peel(tensor, through_grad=True)
    stack, run = levels.stack(), None
    for name in sorted((name for name in layout if name < 0), reverse=True):
        place = attempts.read_alone(stack[-name - 1])
        if (run := run_at(-name)) and run.group:
            writes.note_outside_levels(tensor, [run])
        with levels.outside():
            inner = inner.detach().select(layout.index(name), place)
        layout.remove(name)
    if run:
        with levels.outside():
            attempts.note_lent_memory(run, inner)
    return inner


def _on_the_host(stock: Function, tensor: Tensor, shares_memory: bool, **kwargs: object) -> Any:
    """Calls stock's method on the plain value."""
    if not wrappers.mapping_levels(tensor):
        overwrites.note_read_by_python(tensor)
    inner = no_samples.made_up_value(tensor)
    if inner is None and shares_memory:
        inner = _memory_of_one_sample(tensor)
    elif inner is None:
        inner = internals.call_run_operator("read_value", tensor)
    if internals.is_functorch_wrapped_tensor(inner):
        raise RuntimeError("Under functionalize a tensor has no memory for Python to read.")
    with levels.outside(), internals.DisableTorchFunction():
        if internals.dispatch_mode_count() and inner.numel() and not tracing.is_traced():
            # Neither method calls an operator, so a mode would not see that values leave torch.
            inner[(0,) * inner.dim()].item()
        return stock(inner.detach(), **kwargs)


def _is_no_grad_the_functions_own() -> bool:
    """Whether the transformed function has turned grad mode off itself, and not jvp's caller."""
    if internals.current_graph_task_id() != -1:
        # The autograd engine has turned it off, for a backward whose tangents still matter.
        return False
    stack = levels.stack()
    jvps = [level.number for level in stack if level.kind == levels.JVP]
    inside = stack[jvps[-1] - 1 :] if jvps else []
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
    array = _on_the_host(stock, tensor, True, force=force)
    # A write through NumPy would not reach the tensor that x[i] has been gathered from.
    # And clipped_grad would not see one into a tensor that outlives it.
    if internals.call_run_operator("is_gathered_copy", tensor) or private_calls.outlives(tensor):
        array.flags.writeable = False
    return array


def tolist(stock: Function, tensor: Tensor) -> object:
    is_ours = type(tensor) in ORDINARY or internals.is_functorch_wrapped_tensor(tensor)
    if (
        not is_ours
        or torch.overrides.has_torch_function_unary(tensor)
        or tracing.is_being_compiled()
    ):
        return stock(tensor)
    return _on_the_host(stock, tensor, False)
