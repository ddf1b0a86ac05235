"""Traces Dynamo's graph again, down to the ATen calls that its transforms make.

Dynamo's graph holds the transforms' own steps, such as `_add_batch_dim` and `autograd.grad`. The
per-sample gradients appear only below those, so that is where a pass can rewrite them.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ..core import internals
from . import compiler_internals
from .aliasing import Aliasing
from .nodes import takes_derivative


class _NoticingNoGrad(internals.TorchDispatchMode):
    """Notices an operator that autograd must not record, under no_grad or in a Function's forward.

    A graph of ATen calls cannot say that, so autograd outside would differentiate it wrongly.
    """

    has_noticed = False

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if not torch.is_grad_enabled() and op.namespace != "prim":
            tensors = (x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            self.has_noticed |= any(x.requires_grad for x in tensors)
        return op(*args, **kwargs or {})


def example_inputs(module: fx.GraphModule) -> list[object]:
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def _is_plain(value: object) -> bool:
    if compiler_internals.is_fake_tensor(value):
        return value.layout == torch.strided and not value.is_conj() and not value.is_neg()
    return isinstance(value, torch.SymInt)


def _can_trace(node: fx.Node) -> bool:
    """Rules out a module's call, a higher-order operator, and a size that depends on data."""
    is_opaque = node.op == "call_module" or compiler_internals.is_higher_order_operator(node.target)
    return not is_opaque and not node.meta.get("unbacked_bindings")


def _fresh(x: object) -> object:
    """Returns a fake tensor like `x`, so that tracing cannot change the one that Dynamo holds."""
    if not isinstance(x, Tensor):
        return x
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return copy.requires_grad_(x.requires_grad)


def trace_aten_calls(module: fx.GraphModule) -> fx.GraphModule | None:
    """Returns the ATen graph of Dynamo's graph.

    Returns None if that takes no derivative, or if its ATen calls would not behave as it does.
    """
    nodes, inputs = module.graph.nodes, example_inputs(module)
    tensors = [x for x in inputs if compiler_internals.is_fake_tensor(x)]
    if not takes_derivative(nodes) or not all(map(_can_trace, nodes)):
        return None
    if not tensors or not all(map(_is_plain, inputs)):
        return None
    watch, grad_mode = _NoticingNoGrad(), torch.is_grad_enabled()  # type: ignore[no-untyped-call]

    def run(*args: object) -> object:
        with watch if grad_mode else contextlib.nullcontext():
            return module(*args)

    fake_mode = tensors[0].fake_mode
    with fake_mode, compiler_internals.python_dispatcher(), torch.set_grad_enabled(grad_mode):
        traced: fx.GraphModule = make_fx(run)(*map(_fresh, inputs))
        is_faithful = not watch.has_noticed and torch.is_grad_enabled() == grad_mode
    return traced if is_faithful else None


def _views_to_reshapes(graph: fx.Graph) -> None:
    """Turns each view back into a reshape, unless a later write needs it to share memory.

    The back end traces the graph again, and its decompositions may give other strides, for which
    the view would be impossible.
    """
    aliasing = Aliasing(graph)
    for view in graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        if not aliasing.is_written(view, since=view):
            view.target = torch.ops.aten.reshape.default


def replace_graph(module: fx.GraphModule, traced: fx.GraphModule) -> None:
    """Gives Dynamo's module the traced graph. Its inputs keep all that Dynamo knows of them."""
    _views_to_reshapes(traced.graph)
    graph = fx.Graph()
    placeholders = (m.graph.find_nodes(op="placeholder") for m in (module, traced))
    inputs = {
        ours: compiler_internals.copy_placeholder(graph, dynamos)
        for dynamos, ours in zip(*placeholders, strict=True)
    }
    results: Any = graph.graph_copy(traced.graph, inputs)
    graph.output(tuple(results))
    for node in graph.find_nodes(op="get_attr", sort=False):
        setattr(module, node.target, getattr(traced, node.target))
    module.graph = graph
