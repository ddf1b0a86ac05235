"""Decorators and handlers for _hooks.py, where the series edits a line in the middle of a function.

The overlay cannot make such an edit. So each of these adjusts the arguments or the result of
stock's function, which then sees only what it gets right.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_functorch_wrapped_tensor
from torch._functorch.vmap import _process_batched_inputs
from torch.nn import Module, RNNBase
from torch.nn.utils._named_member_accessor import NamedMemberAccessor
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._pytree import PyTree, TreeSpec, _broadcast_to_and_flatten, tree_map_only

from ._releases import never_compile_frames_of
from .transforms.autograd import batched_gradients, checkpointing, custom_functions, mapped_leaves
from .transforms.core import wrappers
from .transforms.graphs.constant_folding import fold_constants
from .transforms.graphs.dynamo import recurrent_layers
from .transforms.graphs.inductor.backend import below_transforms
from .transforms.handlers import buffers, wrapped_weights

Function = Callable[..., Any]


def at_any_out_dim(unwrap: Function) -> Function:
    """Moves vmap's batch dim afterwards: stock expands an unmapped output rightly only at dim 0."""

    def run(name: str, output: object, level: int, size: int, out_dim: int | None) -> object:
        if not out_dim or not isinstance(output, Tensor) or output.is_nested:
            return unwrap(name, output, level, size, out_dim)
        return unwrap(name, output, level, size, 0).movedim(0, out_dim)

    return run


def off_under_transforms(is_enabled: Callable[[], bool]) -> Callable[[], bool]:
    """Turns off the fused kernels of the transformer layers, which have no derivatives."""
    # Dynamo finds this function by its name, and then refuses to trace into stock's.
    mha = torch.backends.mha
    return lambda: mha._is_fastpath_enabled and not torch._C._are_functorch_transforms_active()


def unless_transformed(flatten: Callable[[RNNBase], None]) -> Callable[[RNNBase], None]:
    """Skips flatten_parameters for weights that a transform has wrapped, which have no storage."""
    return lambda self: (
        None if wrapped_weights.are_transformed(self._flat_weights) else flatten(self)
    )


class _AllSamples(Tensor):
    """A tensor whose comparisons answer for all samples at once, so that `if` can test them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __lt__(self, other: Tensor | complex) -> Tensor:
        return self.lt(other)._is_any_true()

    def __eq__(self, other: Tensor | complex) -> Tensor:  # type: ignore[override]
        return self.eq(other)._is_all_true()

    @classmethod
    def of(cls, x: object) -> object:
        if not isinstance(x, Tensor) or torch.compiler.is_dynamo_compiling():
            return x
        return x.as_subclass(cls) if is_functorch_wrapped_tensor(x) else x


def checking_all_variances(loss: Function) -> Function:
    """Lets gaussian_nll_loss look for a negative variance in a BatchedTensor."""
    return lambda input, target, var, *args, **kwargs: loss(
        input, target, _AllSamples.of(var), *args, **kwargs
    )


def comparing_all_masks(is_causal: Function) -> Function:
    """Makes a transformer take a mapped mask for causal only if every sample's mask is."""
    return lambda mask, *args, **kwargs: is_causal(_AllSamples.of(mask), *args, **kwargs)


def passing_other_leaves(unwrap: Function) -> Function:
    """Lets the aux output of grad hold other values than tensors, and dead wrappers."""

    def run(tree: PyTree, level: int | None = None) -> PyTree:
        if torch.compiler.is_dynamo_compiling():
            return unwrap(tree, level)
        try:
            return unwrap(tree, level)
        except RuntimeError:
            return tree_map_only(Tensor, lambda x: unwrap(wrappers.without_dead(x), level), tree)

    return run


def folding_around_writes(disallow: Function) -> Function:
    """Swaps in our constant folding, as linearize passes stock's through lazy_dynamo_disallow."""
    return lambda f: fold_constants if f.__name__ == "split_const_subgraphs" else disallow(f)


def compiling_below_transforms(call_inductor: Function) -> Function:
    """Puts our back end in front of torch.compile's default one, with its mode and options."""

    def run(inductor: object, *args: object, **kwargs: object) -> object:
        return below_transforms(functools.partial(call_inductor, inductor))(*args, **kwargs)

    return run


def register_symbolic_rules() -> None:
    """Imports the module, which registers its rules. That is slow, so it waits for Dynamo."""
    from .transforms.graphs import symbolic_rules  # noqa: F401


def restoring_flat_weights(call: Function) -> Function:
    """Hooks functional_call, and tells Dynamo never to start compiling at the hook's own frame.

    Dynamo passes over the frames of torch's files, among which the series puts this hook. Here it
    would compile the module of a function that it has given up on, such as MAML's inner loop, whose
    gradients could then not be differentiated.
    """
    return never_compile_frames_of(recurrent_layers.restoring_flat_weights(call))


@functools.cache
def _digest_of_sources() -> bytes:
    """Hashes the overlay's Python files, and the libraries that its C++ was compiled into."""
    digest, folders = hashlib.sha256(), os.walk(Path(__file__).parent, followlinks=True)
    files = (Path(folder, name) for folder, _, names in folders for name in names)
    for file in sorted(file for file in files if file.suffix in (".py", ".so")):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.digest()


def unless_of_a_zero_tensor(cache_key: Function) -> Function:
    """Keeps a fake ZeroTensor's views out of FakeTensorMode's cache.

    The key does not say that a tensor is a ZeroTensor, so an ordinary tensor's view would be found.
    """

    def run(mode: object, state: object, op: object, args: Sequence[Any], kwargs: object) -> object:
        viewed = args if getattr(op, "is_view", False) else ()
        if any(isinstance(x, Tensor) and x._is_zerotensor() for x in viewed):
            raise torch._subclasses.fake_tensor._BypassDispatchCache("ZeroTensor")
        return cache_key(mode, state, op, args, kwargs)

    return run


def with_our_sources(torch_key: Callable[[], bytes]) -> Callable[[], bytes]:
    """Adds the overlay to the hash of torch, by which the compilers key their caches on disk.

    That keeps our graphs apart from stock's and from another build's. `cache_key_tag` will not do:
    it belongs to the user, and is set per thread. The wheel needs no such edit, since its version,
    which torch hashes, has the digest of the series in it.
    """
    return lambda: hashlib.sha256(torch_key() + _digest_of_sources()).digest()


def with_our_sources_in_hex(source_id: Callable[[Function], str]) -> Callable[[Function], str]:
    """Does the same for the cache of Dynamo's `caching_precompile`, which has a key of its own."""
    return lambda f: hashlib.sha256(source_id(f).encode() + _digest_of_sources()).hexdigest()


def of_parametrized_modules(stack: Function) -> Function:
    """Lets stack_module_state take parametrized modules, though each has a class of its own."""

    def run(models: Sequence[Module]) -> object:
        originals = {type_before_parametrizations(model) for model in models}
        if len(originals) != 1 or len({type(model) for model in models}) == 1:
            return stack(models)
        # Stock demands objects of one class, and reads only these attributes.
        names = "training", "named_parameters", "named_buffers"
        return stack([SimpleNamespace(**{n: getattr(m, n) for n in names}) for m in models])

    return run


def keeping_unmapped_outputs(concatenate: Function) -> Function:
    """Lets a chunked vmap have an output whose out_dim is None, which stock would concatenate."""

    def run(out_dims: PyTree, spec: TreeSpec, chunks: list[list[Tensor]]) -> object:
        dims = _broadcast_to_and_flatten(out_dims, spec)
        if dims is None or None not in dims:
            return concatenate(out_dims, spec, chunks)
        return [c[0] if d is None else torch.cat(c, d) for c, d in zip(chunks, dims, strict=True)]

    return run


def unchunked_if_empty(vmap_impl: Function) -> Function:
    """Drops chunk_size for an empty batch. Stock would run no chunk, and so have no result."""

    def run(
        func: Function,
        in_dims: PyTree,
        out_dims: PyTree,
        randomness: str,
        chunk_size: int | None,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if chunk_size is not None and _process_batched_inputs(in_dims, args, func)[0] == 0:
            chunk_size = None
        return vmap_impl(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)

    return run


def for_batched_gradients(older_vmap: Function) -> Function:
    """Gives autograd.grad's `is_grads_batched` our batch rules. Other callers keep the old vmap."""

    def run(func: Function, *args: object, **kwargs: object) -> object:
        older = older_vmap(func, *args, **kwargs)
        if getattr(func, "__module__", None) != "torch.autograd":
            return older
        return lambda seeds: batched_gradients.vmap_gradients(func, older, seeds)

    return run


def once_for_each_layer(swap: Function) -> Function:
    """Makes functional_call restore the weights of a layer that its module holds under two names.

    Stock swaps such a weight twice, and takes the first swap's new tensor for the second's old one.
    """

    def run(
        accessor: NamedMemberAccessor, tensors: dict[str, Tensor], *args: object, **kwargs: object
    ) -> tuple[dict[str, Tensor], list[str]]:
        before, absent = swap(accessor, tensors, *args, **kwargs)
        if len(set(accessor.memo.values())) < len(accessor.memo):
            first: dict[tuple[Module, str], Tensor] = {}
            for name, tensor in list(before.items()):
                path, _, attribute = name.rpartition(".")
                before[name] = first.setdefault((accessor.get_submodule(path), attribute), tensor)
        return before, absent

    return run


def read_attribute(get: Callable[[Module, str], Any], module: Module, name: str) -> object:
    """Handles Module.__getattr__: a buffer is handed out in the wrappers of the transforms."""
    value = get(module, name)
    return buffers.read_buffer(module, value) if name in module._buffers else value


@never_compile_frames_of
def module_getattr(self: Module, name: str) -> object:
    """Does the work of Module.__getattr__ and of `read_attribute`, at the speed of the first.

    This code runs inside torch's function, and so sees the globals of that one's module.
    """
    state = self.__dict__
    if "_parameters" in state and name in (table := state["_parameters"]):
        return table[name]
    if "_buffers" in state and name in (table := state["_buffers"]):
        if not torch._C._are_functorch_transforms_active() or torch.compiler.is_dynamo_compiling():
            return table[name]
        from torch_batchrules.transforms.handlers.buffers import read_buffer

        return read_buffer(self, table[name])
    if "_modules" in state and name in (table := state["_modules"]):
        return table[name]
    raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")


def apply(stock: Function, function: type, /, *args: object, **kwargs: object) -> object:
    """Handles Function.apply. Where that is in C, functorch's single-level Functions share it."""
    if not issubclass(function, torch.autograd.Function):
        return stock(function, *args, **kwargs)
    return custom_functions.apply(stock, function, *args, **kwargs)


def checkpoint(
    stock: Function,
    function: Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    **options: Any,
) -> object:
    """Handles _checkpoint_impl, which takes the function's arguments apart from its own options."""
    # Transforms ignore those hooks.
    options.pop("respect_saved_tensors_hooks")
    return checkpointing.checkpoint(stock, functools.partial(function, **kwargs), *args, **options)


def get_requires_grad(get: Callable[[Tensor], bool], tensor: Tensor) -> bool:
    """Lets a BatchedTensor answer for the tensor that it wraps."""
    return mapped_leaves.get_requires_grad(tensor) if is_batchedtensor(tensor) else get(tensor)


def set_requires_grad(set: Callable[[Tensor, object], None], tensor: Tensor, value: object) -> None:
    if is_batchedtensor(tensor) and isinstance(value, bool):
        tensor.requires_grad_(value)
    else:
        set(tensor, value)


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    if isinstance(tensors, dict):
        return tuple(tensors.values())
    is_one = isinstance(tensors, Tensor | torch.autograd.graph.GradientEdge)
    return (tensors,) if is_one or not isinstance(tensors, Iterable) else tuple(tensors)


def backward(
    refusing: Function,
    tensors: object,
    grad_tensors: Tensor | Sequence[Tensor] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Tensor | Sequence[Tensor] | None = None,
    inputs: object = None,
    **kwargs: Any,
) -> object:
    """Does the work of torch.autograd.backward, whose first line refuses to run in a transform."""
    autograd = torch.autograd
    outputs, inputs = _as_tuple(tensors), () if inputs is None else _as_tuple(inputs)
    given = grad_variables if grad_tensors is None else grad_tensors
    if torch.overrides.has_torch_function(outputs):
        options = given, retain_graph, create_graph, None, inputs or None
        return torch.overrides.handle_torch_function(
            autograd.backward, outputs, outputs, *options, **kwargs
        )
    seeds = autograd._tensor_or_tensors_to_tuple(given, len(outputs))
    seeds = autograd._make_grads(outputs, seeds, is_grads_batched=False)
    keep = create_graph if retain_graph is None else retain_graph
    run_engine = autograd._engine_run_backward  # type: ignore[attr-defined]
    run_engine(outputs, seeds, keep, create_graph, inputs, True, True, **kwargs)
    return None
