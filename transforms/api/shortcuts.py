"""Fast paths of vmap and grad, which skip most of the fixed cost of torch's general Python code.

They take only eager calls on ordinary tensors, and only while no library has monkeypatched a
function that they skip. The general code takes all other calls, and raises every error.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ..autograd import deferred_gradients
from ..core import internals, levels, quick_trees, subclasses, wrappers
from ..core.quick_trees import map_leaves
from ..core.stock_functions import Watched, is_stock
from ..core.type_names import Function, PyTree
from ..runs import splitting
from ..runs.run import Run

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
    """Returns whether nothing traces the call, and all that the fast path skips is torch's own."""
    if torch.compiler.is_compiling() or not enabled:
        return False
    pre_dispatch = internals.DispatchKey.PreDispatch
    if internals.function_mode_count() and internals.is_dispatch_key_included(pre_dispatch):
        return False
    return quick_trees.is_registry_stock() and all(map(Watched.are_stock, _watched(transform)))


def _note_size(x: Tensor, dim: object, sizes: list[int | None]) -> None:
    """Adds the size of the mapped dimension, or None for a leaf that the shortcut does not take."""
    if type(x) in subclasses.ORDINARY and type(dim) is int and 0 <= dim < x.dim():
        sizes.append(None if x.is_nested else x.size(dim))
    else:
        sizes.append(None)


def _itself(x: object) -> object:
    return x


def _without_level(y: object, func: Function, level: int, size: int) -> object:
    if type(y) is Tensor:
        return internals.remove_batch_dim(y, level, size, 0)
    return internals.maybe_remove_batch_dim(internals.function_name(func), y, level, size, 0)


@levels.with_exits
def _map_once(func: Function, size: int, dims: Any, args: Any, randomness: str, kwargs: Any) -> Any:
    level = internals.vmap_increment_nesting(size, randomness)
    try:
        mapped = [
            map_leaves(_itself, x)
            if dim is None
            else map_leaves(internals.add_batch_dim, x, dim, level)
            for x, dim in zip(args, dims, strict=False)
        ]
        return map_leaves(_without_level, func(*mapped, **kwargs), func, level, size)
    finally:
        internals.vmap_decrement_nesting()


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
            internals.lazy_load_decompositions()
            is_loaded = True

        def run_first(runner: Function) -> PyTree:
            return _map_once(runner, size, dims, args, randomness, kwargs)

        def flattened() -> splitting.Arguments:
            _, flat_dims, leaves, spec = internals.process_batched_inputs(in_dims, args, func)
            return splitting.Arguments(flat_dims, leaves, spec, are_ordinary=True)

        first = Run(size, randomness)
        return splitting.run_all(func, first, run_first, flattened, out_dims, kwargs)

    return run


def _wrapped(x: object, level: int) -> object:
    return internals.wrap_for_grad(x, level) if isinstance(x, Tensor) else x


def _unwrapped(x: object, level: int) -> object:
    if type(x) is Tensor:
        return internals.unwrap_for_grad(wrappers.without_dead(x), level)
    return internals.undo_create_differentiable(x, level)


def _require_grad(inputs: list[object]) -> None:
    """Makes grad's new wrappers require gradients, or raises torch's error for a non-tensor."""
    was_allowed = internals.get_inplace_requires_grad_allowed()
    internals.set_inplace_requires_grad_allowed(True)
    try:
        for x in inputs:
            if isinstance(x, Tensor):
                x.requires_grad_()
            else:
                internals.create_differentiable(x)
    finally:
        internals.set_inplace_requires_grad_allowed(was_allowed)


def _gradients(output: Tensor, inputs: list[Tensor], grad_mode: bool) -> Any:
    """Runs the backward pass, with create_graph=True unless nothing can differentiate its result.

    torch always passes create_graph=True. `grad_mode` is that of grad's caller.
    """
    has_outer_derivative = internals.has_dual_level() or any(
        layer.key() != levels.VMAP for layer in internals.get_interpreter_stack()[:-1]
    )
    if type(output) is not Tensor or internals.maybe_get_level(output) != internals.current_level():
        return internals.autograd_grad((output,), inputs, create_graph=True)
    with internals.DisableTorchFunction():
        is_built_in = internals.direct_call(torch.ops._vmap.has_built_in_graph.default)(output)
        # A hook or a Function may read a tensor that requires a gradient, even if this does not.
        is_recorded = not is_built_in or wrappers.plain(output).requires_grad
    create_graph = has_outer_derivative or (grad_mode and is_recorded)
    is_usual = is_built_in and output.is_cpu and output.is_floating_point() and inputs
    if not is_usual or internals.function_mode_count() or deferred_gradients.compiles_autograd():
        return internals.autograd_grad((output,), inputs, create_graph=create_graph)
    seeds = (torch.ones_like(output),)
    arguments = (output,), seeds, False, create_graph, tuple(inputs), True, False
    backward = functools.partial(internals.run_engine, *arguments)
    found = deferred_gradients.with_one_product_each(backward, (output,), inputs)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


def for_grad(general: Function) -> Function:
    """Decorates grad_and_value_impl. It does the same steps with fewer calls and pytree walks."""
    if not is_stock(general):
        return general

    @functools.wraps(general)
    @levels.with_exits
    def run(
        func: Function, argnums: object, has_aux: bool, args: object, kwargs: dict[str, object]
    ) -> object:
        if (
            not _may_skip("grad")
            or torch.is_inference_mode_enabled()
            or subclasses.occur_in((args, kwargs) if kwargs else args)
        ):
            return general(func, argnums, has_aux, args, kwargs)
        grad_mode = torch.is_grad_enabled()
        level = internals.grad_increment_nesting()
        had_hooks_off = internals.ignore_saved_tensor_hooks(True)
        internals.set_grad_enabled(True)
        try:
            given = map_leaves(_wrapped, args, level)
            if type(argnums) is int and argnums == 0 and given:
                chosen = given[0]
            else:
                chosen = internals.slice_argnums(given, argnums, as_tuple=False)
            inputs: list[Any] = []
            map_leaves(inputs.append, chosen)
            _require_grad(inputs)
            output = result = func(*given, **(kwargs and map_leaves(_wrapped, kwargs, level)))
            if has_aux:
                is_pair = isinstance(result, tuple) and len(result) == 2
                output, aux = result if is_pair else (None, None)
            if not isinstance(output, Tensor) or output.dim():
                # The general code raises its error for this result, without a second call of func.
                return general(lambda *_, **__: result, argnums, has_aux, args, kwargs)
            # func may have changed its argument's container, and torch looks at it only now.
            inputs.clear()
            map_leaves(inputs.append, chosen)
            found = iter(_gradients(output, inputs, grad_mode))
            gradients = map_leaves(lambda _: _unwrapped(next(found), level), chosen)
            value = _unwrapped(output, level)
            return gradients, (value, map_leaves(_unwrapped, aux, level)) if has_aux else value
        finally:
            internals.set_grad_enabled(grad_mode)
            internals.ignore_saved_tensor_hooks(had_hooks_off)
            internals.grad_decrement_nesting()

    return run
