"""What the compilers need from the transforms: a graph of the ATen calls below them."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import internals, wrappers
from ..core.internals import TorchDispatchMode, tree_leaves

Function = Callable[..., Any]

_DERIVATIVES = {"_grad_increment_nesting", "_jvp_increment_nesting"}


class _HiddenFromAutograd(TorchDispatchMode):
    """Notices what a graph of ATen calls cannot say: no_grad, or a Function's own backward."""

    has_seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled() and op.namespace != "prim":
            tensors = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            self.has_seen |= any(x.requires_grad for x in tensors)
        return op(*args, **kwargs or {})


def _is_plain(value: Any) -> bool:
    if isinstance(value, torch._subclasses.FakeTensor):
        return value.layout == torch.strided and not value.is_conj() and not value.is_neg()
    return isinstance(value, torch.SymInt)


def _traced_below(module: fx.GraphModule) -> fx.GraphModule | None:
    """Traces Dynamo's graph down to the ATen calls below its transforms.

    Returns None if it has no grad or jvp, or if those calls would not behave as it does.
    """
    nodes = module.graph.nodes
    values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    if not _calls(module) & _DERIVATIVES or not all(map(_is_plain, values)):
        return None
    if any(
        n.op == "call_module"
        or isinstance(n.target, torch._ops.HigherOrderOperator)
        or n.meta.get("unbacked_bindings")
        for n in nodes
    ):
        return None
    if not any(isinstance(x, Tensor) for x in values):
        return None
    watch, grad_mode = _HiddenFromAutograd(), torch.is_grad_enabled()  # type: ignore[no-untyped-call]

    def fresh(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return copy.requires_grad_(x.requires_grad)

    def run(*args: Any) -> Any:
        with watch if grad_mode else contextlib.nullcontext():
            return module(*args)

    mode = next(x.fake_mode for x in values if isinstance(x, Tensor))  # type: ignore[attr-defined]
    with mode, enable_python_dispatcher(), torch.set_grad_enabled(grad_mode):
        traced: fx.GraphModule = proxy_tensor.make_fx(run)(*map(fresh, values))
        is_faithful = not watch.has_seen and torch.is_grad_enabled() == grad_mode
    return traced if is_faithful else None


def _loosen_views(graph: fx.Graph) -> None:
    """Turns each view back into a reshape, unless a later write needs it to share memory.

    The backend traces the graph again, and its decompositions may give other strides.
    """

    def storages(nodes: Iterable[fx.Node]) -> set[StorageWeakRef]:
        values = tree_leaves([node.meta.get("val") for node in nodes])
        dense = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
        return {StorageWeakRef(x.untyped_storage()) for x in dense}

    written: set[StorageWeakRef] = set()
    for node in reversed(graph.nodes):
        if node.target is torch.ops.aten.view.default and written.isdisjoint(storages([node])):
            node.target = torch.ops.aten.reshape.default
        elif (
            isinstance(node.target, internals.OpOverload)
            and internals.schema(node.target).is_mutable
        ):
            written |= storages(node.all_input_nodes)


def _lower(module: fx.GraphModule) -> bool:
    """Replaces the graph by its ATen calls, with factors kept. Returns whether it could."""
    from torch._inductor.decomposition import decompositions

    from .factoring import keep_factors

    # Inductor would use the memory of a ZeroTensor again, though it has none.
    decompositions.setdefault(torch.ops.aten._efficientzerotensor.default, torch.zeros)
    if not (traced := _traced_below(module)):
        return False
    values = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    is_recorded = any(isinstance(x, Tensor) and x.requires_grad for x in values)
    keep_factors(traced, may_be_differentiated=is_recorded and torch.is_grad_enabled())
    _loosen_views(traced.graph)
    # The inputs keep all that Dynamo knows of them.
    graph, inputs = fx.Graph(), {}
    pairs = (m.graph.find_nodes(op="placeholder") for m in (module, traced))
    for given, own in zip(*pairs, strict=True):
        inputs[own] = graph.node_copy(given)
        vars(inputs[own]).update({k: v for k, v in vars(given).items() if k == "_dynamo_source"})
    results: Any = graph.graph_copy(traced.graph, inputs)
    graph.output(tuple(results))
    for node in graph.find_nodes(op="get_attr", sort=False):
        setattr(module, node.target, getattr(traced, node.target))
    module.graph = graph
    return True


def _calls(module: fx.GraphModule) -> set[str]:
    return {getattr(node.target, "__name__", "") for node in module.graph.nodes}


def _may_have_large_tensors(module: fx.GraphModule) -> bool:
    values = tree_leaves(
        [n.meta.get("val", n.meta.get("example_value")) for n in module.graph.nodes]
    )
    plain = (wrappers.plain(x) for x in values if isinstance(x, Tensor))
    return any(x.is_cpu and not statically_known_true(x.numel() < 1 << 18) for x in plain)


def _with_huge_pages(compiled: Function) -> Function:
    advise = internals.direct_call(torch.ops._vmap.advise_huge_pages.default)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        advise(True)
        try:
            return compiled(*args)
        finally:
            advise(False)

    return run


def _without_autocast(compiled: Function) -> Function:
    # With the attributes of `compiled`, torch 2.6 would take this for its own wrapper and drop it.
    @functools.wraps(compiled, updated=())
    def run(*args: Any) -> Any:
        with internals.disable_autocast():
            return compiled(*args)

    return run


def below_transforms(module: fx.GraphModule, compile_module: Callable[[], Any]) -> Any:
    """Rewrites Dynamo's graph, and then has the default backend compile it."""
    has_transforms = _calls(module) & {*_DERIVATIVES, "_vmap_increment_nesting"}
    # A rewritten graph has autocast's casts in it, and must get no others, now or when it runs.
    has_casts = _lower(module) and torch._C._is_any_autocast_enabled()
    is_large = has_transforms and _may_have_large_tensors(module)
    compiled = (
        _without_autocast(_without_autocast(compile_module)()) if has_casts else compile_module()
    )
    return _with_huge_pages(compiled) if is_large else compiled


def eager_for_duals(call_backend: Function) -> Function:
    """Decorates OutputGraph.call_user_compiler, so that a graph runs eagerly in a dual level.

    A compiled graph would drop the tangents of its inputs.
    """

    @functools.wraps(call_backend)
    def run(output: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import GlobalStateSource

        if not output.export:
            install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
            if getattr(output, "dual_level", forward_ad._current_level) >= 0:
                return module.forward
        return call_backend(output, module, *args, **kwargs)

    return run
