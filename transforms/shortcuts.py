"""vmap and grad with little fixed cost. The general code keeps the compilers, and every error."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import levels, splitting
from .levels import C
from .quick_trees import map_leaves

Function = Callable[..., Any]


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or (
        torch._C._len_torch_function_stack() > 0
        and torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def _note_size(x: Any, dim: Any, sizes: list[Any]) -> None:
    is_mapped = isinstance(x, Tensor) and type(dim) is int and 0 <= dim < x.dim()
    sizes.append(x.size(dim) if is_mapped and not x.is_nested else None)


def _itself(x: Any) -> Any:
    return x


def _without_level(y: Any, func: Function, level: int, size: int) -> Any:
    if isinstance(y, Tensor):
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


def _is_extended() -> bool:
    """Libraries replace these two to map containers of their own."""
    general: Any = torch._functorch.vmap
    homes = general._create_batched_inputs.__module__, general._unwrap_batched.__module__
    return homes != (general.__name__,) * 2


def for_vmap(general: Function) -> Function:
    """vmap_impl, for one dimension an argument, out_dims=0 and no chunks."""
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
        if _is_traced() or chunk_size is not None or type(out_dims) is not int or out_dims:
            return general(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
        dims, sizes = in_dims if type(in_dims) is tuple else (in_dims,) * len(args), []  # type: ignore[var-annotated]
        for x, dim in zip(args, dims, strict=False):
            if dim is not None:
                map_leaves(_note_size, x, dim, sizes)
        size = sizes[0] if sizes else None
        if (
            type(size) is not int
            or _is_extended()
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
    return C._unwrap_for_grad(x, level) if isinstance(x, Tensor) else x


def _is_wanted_outside(output: Tensor, grad_mode: bool, backwards: int) -> bool:
    """Whether the gradients may be differentiated. A backward in Python may capture anything."""
    if forward_ad._current_level >= 0:
        return True
    if any(layer.key() != levels.VMAP for layer in C.get_interpreter_stack()[:-1]):
        return True
    return grad_mode and (
        levels.plain(output).requires_grad or levels.python_backwards != backwards
    )


def _compiles_autograd() -> bool:
    """Without importing the compiler, which takes seconds."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.compiled_autograd_enabled)


def _gradients(output: Tensor, inputs: list[Tensor], create_graph: bool) -> Any:
    general: Any = torch._functorch.eager_transforms
    is_usual = output.requires_grad and output.is_cpu and output.is_floating_point() and inputs
    if (
        not is_usual
        or C.maybe_get_level(output) != C.current_level()
        or torch._C._len_torch_function_stack()
        or _compiles_autograd()
    ):
        return general._autograd_grad((output,), inputs, create_graph=create_graph)
    engine: Any = torch.autograd.Variable._execution_engine
    seeds = (torch.ones_like(output),)
    found = engine.run_backward((output,), seeds, False, create_graph, tuple(inputs), True, False)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


def for_grad(general: Function) -> Function:
    """grad_and_value_impl. It builds a graph of the gradients only if that may be needed."""

    @functools.wraps(general)
    @levels.with_exits
    def run(func: Function, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
        if _is_traced() or torch.is_inference_mode_enabled():
            return general(func, argnums, has_aux, args, kwargs)
        grad_mode, backwards = torch.is_grad_enabled(), levels.python_backwards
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
            found = iter(
                _gradients(output, inputs, _is_wanted_outside(output, grad_mode, backwards))
            )
            gradients = map_leaves(lambda _: C._unwrap_for_grad(next(found), level), chosen)
            value = C._unwrap_for_grad(output, level)
            return gradients, (value, map_leaves(_unwrapped, aux, level)) if has_aux else value
        finally:
            torch._C._set_grad_enabled(grad_mode)
            torch._C._autograd._saved_tensors_hooks_set_tracing(had_hooks_off)
            C._grad_decrement_nesting()

    return run
