"""Decorators and handlers for _hooks.py, where the series edits a line in the middle of a function.

Each gives stock's function only arguments that it gets right.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_functorch_wrapped_tensor
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._pytree import _broadcast_to_and_flatten, tree_map_only

Function = Callable[..., Any]

#: The compiled overlay, once it is loaded.
library: Any = None


def at_any_out_dim(unwrap: Function) -> Function:
    """Stock expands an unmapped output rightly only along a new first dimension."""

    def run(name: str, output: Any, level: int, size: int, out_dim: int | None) -> Any:
        if not out_dim or not isinstance(output, Tensor) or output.is_nested:
            return unwrap(name, output, level, size, out_dim)
        return unwrap(name, output, level, size, 0).movedim(0, out_dim)

    return run


def off_under_transforms(is_enabled: Function) -> Function:
    # Dynamo finds this function by its name, and then refuses to trace into stock's.
    mha = torch.backends.mha
    return lambda: mha._is_fastpath_enabled and not torch._C._are_functorch_transforms_active()


def unless_transformed(flatten: Function) -> Function:
    from torch_batchrules.transforms.handlers.wrapped_weights import are_transformed

    return lambda self: None if are_transformed(self._flat_weights) else flatten(self)


class _AllSamples(Tensor):
    """Its comparisons answer for all samples at once, so that they can be made a bool."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __lt__(self, other: Any) -> Tensor:
        return self.lt(other)._is_any_true()

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self.eq(other)._is_all_true()

    @classmethod
    def of(cls, x: Any) -> Any:
        is_eager = isinstance(x, Tensor) and not torch.compiler.is_dynamo_compiling()
        return x.as_subclass(cls) if is_eager and is_functorch_wrapped_tensor(x) else x


def checking_all_variances(loss: Function) -> Function:
    return lambda input, target, var, *args, **kwargs: loss(
        input, target, _AllSamples.of(var), *args, **kwargs
    )


def comparing_all_masks(is_causal: Function) -> Function:
    return lambda mask, *args, **kwargs: is_causal(_AllSamples.of(mask), *args, **kwargs)


def passing_other_leaves(unwrap: Function) -> Function:
    def run(tree: Any, level: int | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return unwrap(tree, level)
        try:
            return unwrap(tree, level)
        except RuntimeError:
            return tree_map_only(Tensor, lambda x: unwrap(x, level), tree)

    return run


def folding_around_writes(disallow: Function) -> Function:
    """linearize passes the function that folds its constants through this one."""
    from torch_batchrules.transforms.api.linearization import fold_constants

    return lambda f: fold_constants if f.__name__ == "split_const_subgraphs" else disallow(f)


def compiling_below_transforms(compile_graph: Function) -> Function:
    def run(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        from torch_batchrules.transforms.graphs.compilation import below_transforms

        return below_transforms(module, lambda: compile_graph(backend, module, *args, **kwargs))

    return run


def restoring_flat_weights(call: Function) -> Function:
    """Hooks functional_call, and tells Dynamo never to start compiling at the hook's own frame.

    Dynamo passes over the frames of torch's files, among which the series puts this hook. Here it
    would compile the module of a function that it has given up on, such as MAML's inner loop, whose
    gradients could then not be differentiated.
    """
    from torch_batchrules.transforms.graphs import compiled_layers

    hooked: Function = compiled_layers.restoring_flat_weights(call)
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(hooked.__code__)
    else:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(hooked.__code__, strategy)
    return hooked


@functools.cache
def _digest_of_sources() -> bytes:
    """Hashes the overlay's Python files, and the library that its C++ was compiled into."""
    digest, folders = hashlib.sha256(), os.walk(Path(__file__).parent, followlinks=True)
    files = [Path(at, name) for at, _, names in folders for name in names if name.endswith(".py")]
    for file in [*sorted(files), Path(library._name)]:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.digest()


def with_our_sources(torch_key: Callable[[], bytes]) -> Callable[[], bytes]:
    """The compilers' caches on disk are keyed by this hash of torch, on every thread.

    It keeps our graphs apart from stock's and from another build's. The wheel needs no such edit,
    since its version, which torch hashes, has the digest of the series in it.
    """
    return lambda: hashlib.sha256(torch_key() + _digest_of_sources()).digest()


def with_our_sources_in_hex(source_id: Callable[[Function], str]) -> Callable[[Function], str]:
    """Dynamo's own cache on disk, which `caching_precompile` turns on, does not use torch_key."""
    return lambda f: hashlib.sha256(source_id(f).encode() + _digest_of_sources()).hexdigest()


def of_parametrized_modules(stack: Function) -> Function:
    """Each has a class of its own, so stock is shown things of one class."""

    def run(models: Any) -> Any:
        if len(set(map(type_before_parametrizations, models))) == 1 < len(set(map(type, models))):
            names = "training", "named_parameters", "named_buffers"
            models = [SimpleNamespace(**{n: getattr(m, n) for n in names}) for m in models]
        return stack(models)

    return run


def keeping_unmapped_outputs(concatenate: Function) -> Function:
    def run(out_dims: Any, spec: Any, chunks: list[Any]) -> Any:
        dims = _broadcast_to_and_flatten(out_dims, spec)
        if dims is None or None not in dims:
            return concatenate(out_dims, spec, chunks)
        return [c[0] if d is None else torch.cat(c, d) for c, d in zip(chunks, dims, strict=True)]

    return run


def for_batched_gradients(older_vmap: Function) -> Function:
    from torch_batchrules.transforms.autograd.batched_gradients import vmap_gradients

    def run(func: Function, *args: Any, **kwargs: Any) -> Any:
        older = older_vmap(func, *args, **kwargs)
        is_ours = getattr(func, "__module__", None) == "torch.autograd"
        return (lambda seeds: vmap_gradients(func, older, seeds)) if is_ours else older

    return run


def once_for_each_layer(swap: Function) -> Function:
    """Under its second name, a layer that is used twice seems to have held the new tensor."""

    def run(accessor: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        before, absent = swap(accessor, tensors, *args, **kwargs)
        if len(set(accessor.memo.values())) < len(accessor.memo):
            first: dict[tuple[Any, str], Any] = {}
            for name, tensor in list(before.items()):
                path, _, attribute = name.rpartition(".")
                before[name] = first.setdefault((accessor.get_submodule(path), attribute), tensor)
        return before, absent

    return run


def read_attribute(get: Function, module: Any, name: str) -> Any:
    value = get(module, name)
    if type(value) is not Tensor or name not in module._buffers:
        return value
    from torch_batchrules.transforms.handlers.buffers import read_buffer

    return read_buffer(module, value)


def apply(stock: Function, function: type, *args: Any, **kwargs: Any) -> Any:
    """Where it is written in C, functorch's own Functions for one level share it."""
    if not issubclass(function, torch.autograd.Function):
        return stock(function, *args, **kwargs)
    from torch_batchrules.transforms.autograd.custom_functions import apply

    return apply(stock, function, *args, **kwargs)


def checkpoint(stock: Function, function: Function, args: Any, kwargs: Any, **options: Any) -> Any:
    from torch_batchrules.transforms.autograd.checkpointing import checkpoint

    # Transforms ignore those hooks.
    options.pop("respect_saved_tensors_hooks")
    return checkpoint(stock, functools.partial(function, **kwargs), *args, **options)


def get_requires_grad(get: Function, tensor: Tensor) -> Any:
    if not is_batchedtensor(tensor):
        return get(tensor)
    from torch_batchrules.transforms.autograd.inner_autograd import get_requires_grad

    return get_requires_grad(tensor)


def set_requires_grad(set: Function, tensor: Tensor, value: Any = None) -> None:
    if is_batchedtensor(tensor) and isinstance(value, bool):
        tensor.requires_grad_(value)
    else:
        set(tensor, value)


def backward(
    refusing: Function,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
    **kwargs: Any,
) -> None:
    """Stock's refuses before it does anything else."""
    autograd: Any = torch.autograd
    outputs, inputs = (
        tuple(x.values() if isinstance(x, dict) else x)
        if isinstance(x, list | tuple | dict)
        else (x,)
        for x in (tensors, () if inputs is None else inputs)
    )
    given = grad_variables if grad_tensors is None else grad_tensors
    if torch.overrides.has_torch_function(outputs):
        options = given, retain_graph, create_graph, None, inputs or None
        return torch.overrides.handle_torch_function(  # type: ignore[no-any-return]
            autograd.backward, outputs, outputs, *options, **kwargs
        )
    seeds = autograd._tensor_or_tensors_to_tuple(given, len(outputs))
    seeds = autograd._make_grads(outputs, seeds, is_grads_batched=False)
    keep = create_graph if retain_graph is None else retain_graph
    autograd._engine_run_backward(outputs, seeds, keep, create_graph, inputs, True, True, **kwargs)
