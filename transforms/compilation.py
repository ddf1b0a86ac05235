"""What the compilers need from the transforms: a graph of the ATen calls below them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
    """None unless Dynamo's graph has grad or jvp, and ATen calls can say all of it."""
    nodes = module.graph.nodes
    names = {getattr(node.target, "__name__", "") for node in nodes}
    values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    if not names & _DERIVATIVES or not all(map(_is_plain, values)):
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
    watch, grad_mode = _HiddenFromAutograd(), torch.is_grad_enabled()

    def fresh(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return copy.requires_grad_(x.requires_grad)

    def run(*args: Any) -> Any:
        with watch if grad_mode else contextlib.nullcontext():
            return module(*args)

    mode = next(x.fake_mode for x in values if isinstance(x, Tensor))  # type: ignore[attr-defined]
    with mode, torch._dispatch.python.enable_python_dispatcher(), torch.set_grad_enabled(grad_mode):
        traced: fx.GraphModule = proxy_tensor.make_fx(run)(*map(fresh, values))
        is_faithful = not watch.has_seen and torch.is_grad_enabled() == grad_mode
    return traced if is_faithful else None


@contextlib.contextmanager
def below_transforms(module: fx.GraphModule) -> Iterator[None]:
    """Rewrites Dynamo's graph, for the default backend to compile inside this block."""
    from torch._inductor.decomposition import decompositions

    from .factoring import keep_factors

    # Inductor would use the memory of a ZeroTensor again, though it has none.
    decompositions.setdefault(torch.ops.aten._efficientzerotensor.default, torch.zeros)
    if not (traced := _traced_below(module)):
        yield
        return
    keep_factors(traced)
    # The inputs keep all that Dynamo knows of them.
    graph, inputs = fx.Graph(), {}
    pairs = (m.graph.find_nodes(op="placeholder") for m in (module, traced))
    for given, own in zip(*pairs, strict=True):
        inputs[own] = graph.node_copy(given)
        vars(inputs[own]).update({k: v for k, v in vars(given).items() if k == "_dynamo_source"})
    graph.output(tuple(graph.graph_copy(traced.graph, inputs)))
    for node in graph.find_nodes(op="get_attr", sort=False):
        setattr(module, node.target, getattr(traced, node.target))
    module.graph = graph
    # Its casts are now in the graph.
    with torch._C._DisableAutocast():
        yield


def eager_for_duals(call_backend: Function) -> Function:
    """OutputGraph.call_user_compiler. A compiled graph would drop the tangents of its inputs."""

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
