"""vmap and grad with little fixed cost, for the calls on which that is known to change nothing.

Those are eager calls on ordinary tensors, while no library has replaced a function that the
shortcut skips. torch's general code takes all others, and raises every error.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core import levels, quick_trees, subclasses
from ..core.levels import C
from ..core.quick_trees import map_leaves
from ..core.stock_functions import Watched, is_stock
from ..runs import splitting

Function = Callable[..., Any]

#: Tests turn the shortcuts off, to compare them with the general code.
enabled = True

#: By module, the functions that the general code calls and the shortcut does not.
_SKIPPED = {
    "vmap": {
        "torch._functorch.vmap": """
            _add_batch_dim _broadcast_to_and_flatten _check_out_dims_is_int_or_int_pytree
            _create_batched_inputs _flat_vmap _maybe_remove_batch_dim _process_batched_inputs
            _remove_batch_dim _unwrap_batched _validate_and_get_batch_size _vmap_decrement_nesting
            _vmap_increment_nesting lazy_load_decompositions tree_flatten tree_unflatten
            vmap_increment_nesting"""
    },
    "grad": {
        "torch._functorch.eager_transforms": """
            _as_tuple _autograd_grad _create_differentiable _grad_decrement_nesting
            _grad_increment_nesting _set_tensor_requires_grad _slice_argnums
            _undo_create_differentiable _unwrap_for_grad _wrap_all_tensors _wrap_for_grad
            _wrap_tensor_for_grad enable_inplace_requires_grad grad_increment_nesting tree_flatten
            tree_map tree_map_ tree_unflatten""",
        "torch.autograd": "_engine_run_backward _make_grads grad",
    },
}


@functools.cache
def _watched(transform: str) -> list[Watched]:
    return [Watched(sys.modules[module], names) for module, names in _SKIPPED[transform].items()]


def _may_skip(transform: str) -> bool:
    if torch.compiler.is_compiling() or not enabled:
        return False
    if torch._C._len_torch_function_stack() and torch._C._dispatch_tls_is_dispatch_key_included(
        torch._C.DispatchKey.PreDispatch
    ):
        return False
    return quick_trees.is_registry_stock() and all(map(Watched.are_stock, _watched(transform)))


def _note_size(x: Any, dim: Any, sizes: list[Any]) -> None:
    """Adds the size of the mapped dimension, or None for a leaf that the shortcut does not take."""
    is_mapped = type(x) in subclasses.ORDINARY and type(dim) is int and 0 <= dim < x.dim()
    sizes.append(x.size(dim) if is_mapped and not x.is_nested else None)


def _itself(x: Any) -> Any:
    return x


def _without_level(y: Any, func: Function, level: int, size: int) -> Any:
    if type(y) is Tensor:
        return C._remove_batch_dim(y, level, size, 0)
    general: Any = torch._functorch.vmap
    return general._maybe_remove_batch_dim(general._get_name(func), y, level, size, 0)


@levels.with_exits
def _map_once(func: Function, size: int, dims: Any, args: Any, randomness: str, kwargs: Any) -> Any:
    level = C._vmap_increment_nesting(size, randomness)
    try:
        mapped = [
            map_leaves(_itself, x) if dim is None else map_leaves(C._add_batch_dim, x, dim, level)
            for x, dim in zip(args, dims, strict=False)
        ]
        return map_leaves(_without_level, func(*mapped, **kwargs), func, level, size)
    finally:
        C._vmap_decrement_nesting()


def for_vmap(general: Function) -> Function:
    """Decorates vmap_impl. It takes one dimension for each argument, out_dims=0 and no chunks."""
    if not is_stock(general):
        return general
    is_loaded = False

    @functools.wraps(general)
    def run(
        func: Any,
        in_dims: Any,
        out_dims: Any,
        randomness: str,
        chunk_size: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        nonlocal is_loaded
        if not _may_skip("vmap") or chunk_size is not None or type(out_dims) is not int or out_dims:
            return general(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
        dims, sizes = in_dims if type(in_dims) is tuple else (in_dims,) * len(args), []  # type: ignore[var-annotated]
        for x, dim in zip(args, dims, strict=False):
            if dim is not None:
                map_leaves(_note_size, x, dim, sizes)
        size = sizes[0] if sizes else None
        if (
            type(size) is not int
            or sizes.count(size) != len(sizes)
            or len(dims) != len(args)
            or any(type(d) is not int and d is not None for d in dims)
        ):
            return general(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
        if not is_loaded:
            torch._functorch.vmap.lazy_load_decompositions()  # type: ignore[attr-defined]
            is_loaded = True
        call = func, size, dims, args, randomness, kwargs
        first, result = splitting.run_first(_map_once, call, {})
        if not first.reason:
            return result
        module: Any = torch._functorch.vmap
        flat = func, *module._process_batched_inputs(in_dims, args, func), out_dims, randomness
        return splitting.run_again(module._flat_vmap.once, flat, kwargs, first)

    return run


def _wrapped(x: Any, level: int) -> Any:
    return C._wrap_for_grad(x, level) if isinstance(x, Tensor) else x


def _unwrapped(x: Any, level: int) -> Any:
    if type(x) is Tensor:
        return C._unwrap_for_grad(x, level)
    general: Any = torch._functorch.eager_transforms
    return general._undo_create_differentiable(x, level)


def _compiles_autograd() -> bool:
    """Asks without importing the compiler, which takes seconds."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.compiled_autograd_enabled)


def _gradients(output: Tensor, inputs: list[Tensor], grad_mode: bool) -> Any:
    """Runs the backward pass. It records a graph unless it knows that nothing will use one.

    `grad_mode` is that of grad's caller.
    """
    general: Any = torch._functorch.eager_transforms
    has_outer_derivative = forward_ad._current_level >= 0 or any(
        layer.key() != levels.VMAP for layer in C.get_interpreter_stack()[:-1]
    )
    if type(output) is not Tensor or C.maybe_get_level(output) != C.current_level():
        return general._autograd_grad((output,), inputs, create_graph=True)
    with torch._C.DisableTorchFunction():
        is_built_in = torch.ops._vmap.has_built_in_graph.default._op(output)
        # A hook or a Function may read a tensor that requires a gradient, even if this does not.
        is_recorded = not is_built_in or levels.plain(output).requires_grad
    create_graph = has_outer_derivative or (grad_mode and is_recorded)
    is_usual = is_built_in and output.is_cpu and output.is_floating_point() and inputs
    if not is_usual or torch._C._len_torch_function_stack() or _compiles_autograd():
        return general._autograd_grad((output,), inputs, create_graph=create_graph)
    engine: Any = torch.autograd.Variable._execution_engine
    seeds = (torch.ones_like(output),)
    found = engine.run_backward((output,), seeds, False, create_graph, tuple(inputs), True, False)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


def for_grad(general: Function) -> Function:
    """Decorates grad_and_value_impl."""
    if not is_stock(general):
        return general

    @functools.wraps(general)
    @levels.with_exits
    def run(func: Function, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
        if (
            not _may_skip("grad")
            or torch.is_inference_mode_enabled()
            or subclasses.occur_in((args, kwargs) if kwargs else args)
        ):
            return general(func, argnums, has_aux, args, kwargs)
        grad_mode = torch.is_grad_enabled()
        level = C._grad_increment_nesting()
        had_hooks_off = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
        torch._C._set_grad_enabled(True)
        try:
            given, inputs = map_leaves(_wrapped, args, level), []  # type: ignore[var-annotated]
            module: Any = torch._functorch.eager_transforms
            is_first = type(argnums) is int and argnums == 0 and given
            chosen = given[0] if is_first else module._slice_argnums(given, argnums, as_tuple=False)
            map_leaves(inputs.append, chosen)
            was_allowed = C.get_inplace_requires_grad_allowed()
            C.set_inplace_requires_grad_allowed(True)
            try:
                for x in inputs:
                    x.requires_grad_() if isinstance(x, Tensor) else module._create_differentiable(
                        x
                    )
            finally:
                C.set_inplace_requires_grad_allowed(was_allowed)
            output = result = func(*given, **(kwargs and map_leaves(_wrapped, kwargs, level)))
            if has_aux:
                output, aux = (
                    result if isinstance(result, tuple) and len(result) == 2 else (None, None)
                )
            if not isinstance(output, Tensor) or output.dim():
                return general(lambda *_, **__: result, argnums, has_aux, args, kwargs)
            inputs.clear()
            map_leaves(inputs.append, chosen)
            found = iter(_gradients(output, inputs, grad_mode))
            gradients = map_leaves(lambda _: _unwrapped(next(found), level), chosen)
            value = _unwrapped(output, level)
            return gradients, (value, map_leaves(_unwrapped, aux, level)) if has_aux else value
        finally:
            torch._C._set_grad_enabled(grad_mode)
            torch._C._autograd._saved_tensors_hooks_set_tracing(had_hooks_off)
            C._grad_decrement_nesting()

    return run
