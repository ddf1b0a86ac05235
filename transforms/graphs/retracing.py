"""Traces Dynamo's graph again, down to the ATen calls that its transforms make.

Dynamo's graph holds the transforms' own steps, such as `_add_batch_dim` and `autograd.grad`. The
per-sample gradients appear only below those, so that is where a pass can rewrite them.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ..core import internals, logs, wrappers
from . import compiler_internals
from .aliasing import Aliasing
from .nodes import GRADIENT_OF, function_name, takes_derivative, users_line

_log = logs.about("factors")


class _WatchingNoGrad(internals.TorchDispatchMode):
    """Looks after the operators that autograd outside the transforms must not record.

    A graph of ATen calls has no grad mode. Under the user's no_grad, their operands are detached
    instead. In the forward of a Function that would lose its backward, so the graph is refused.
    """

    is_users_no_grad = has_lost_a_derivative = False

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if op.namespace == "prim" or (torch.is_grad_enabled() and not self.is_users_no_grad):
            return op(*args, **kwargs)
        leaves, spec = internals.tree_flatten((args, kwargs))
        recorded = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        if not recorded or op == torch.ops.aten.detach.default:
            return op(*args, **kwargs)
        if not self.is_users_no_grad or torch.Tag.inplace_view in op.tags:
            self.has_lost_a_derivative = True
            return op(*args, **kwargs)
        detached = {id(x): torch.ops.aten.detach.default(x) for x in recorded}
        args, kwargs = internals.tree_unflatten([detached.get(id(x), x) for x in leaves], spec)
        # An in-place operator must return the tensor that it was given.
        originals = {id(detached[id(x)]): x for x in recorded}
        return internals.tree_map(lambda y: originals.get(id(y), y), op(*args, **kwargs))


def _is_checkpoint(node: fx.Node) -> bool:
    return function_name(node) == "tag_activation_checkpoint"


def _name_of_input(node: fx.Node) -> str:
    """Returns the user's expression for the input of Dynamo's graph that a wrapper holds."""
    while node.op != "placeholder" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", node.name)
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", name() if callable(name) else name)


class _Interpreter(fx.Interpreter):
    """Runs Dynamo's graph under make_fx, so that each ATen call gets the line that it is from."""

    def __init__(self, module: fx.GraphModule, watch: _WatchingNoGrad, outer: list[bool]) -> None:
        super().__init__(module)
        self.extra_traceback, self.watch = False, watch
        #: The grad mode in which each running grad or vjp was called. Autograd outside keeps it.
        self.outer_modes = outer
        #: The first node whose ATen calls would give autograd outside a wrong derivative.
        self.unfaithful: fx.Node | None = None

    def run_node(self, node: fx.Node) -> Any:
        name = function_name(node)
        if name == "_grad_increment_nesting":
            self.outer_modes.append(torch.is_grad_enabled())
        elif name == "_grad_decrement_nesting":
            self.outer_modes.pop()
        self.watch.is_users_no_grad = not all([torch.is_grad_enabled(), *self.outer_modes])
        if _is_checkpoint(node):
            # It only tags its calls for a backward pass that is traced later, and grad's is not.
            (body, *args), _ = self.fetch_args_kwargs_from_env(node)
            result = _Interpreter(body, self.watch, self.outer_modes).run(*args)
        else:
            result = super().run_node(node)
        if self.watch.has_lost_a_derivative and not self.unfaithful:
            self.unfaithful = node
        if name == "_autograd_grad":
            self._name_gradients(node, result)
        return result

    def _name_gradients(self, node: fx.Node, gradients: Any) -> None:
        mode, inputs = get_proxy_mode(), internals.tree_leaves(node.args[1])
        for place, (x, gradient) in enumerate(zip(inputs, gradients, strict=False)):
            stacked = wrappers.plain(gradient)
            slot = mode and get_proxy_slot(stacked, mode.tracer, None)
            if slot and stacked.dim() > gradient.dim():
                slot.proxy.node.meta[GRADIENT_OF] = place, _name_of_input(x)


class Traced(NamedTuple):
    module: fx.GraphModule
    #: Whether autograd outside records anything that the graph returns or writes.
    may_be_differentiated: bool
    #: Whether the graph has lost a checkpoint, which would save memory in that backward pass.
    had_checkpoints: bool


def example_inputs(module: fx.GraphModule) -> list[object]:
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def _is_plain(value: object) -> bool:
    if compiler_internals.is_fake_tensor(value):
        return value.layout == torch.strided and not value.is_conj() and not value.is_neg()
    return isinstance(value, torch.SymInt)


def _all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yields the graph's nodes, and those in the bodies of its checkpoints."""
    for node in module.graph.nodes:
        yield node
        if _is_checkpoint(node):
            yield from _all_nodes(getattr(module, str(node.all_input_nodes[0].target)))


def _can_trace(node: fx.Node) -> bool:
    """Rules out a module's call, a higher-order operator, and a size that depends on data."""
    is_opaque = node.op == "call_module" or compiler_internals.is_higher_order_operator(node.target)
    return (_is_checkpoint(node) or not is_opaque) and not node.meta.get("unbacked_bindings")


def _log_refusal(nodes: list[fx.Node], culprit: fx.Node | None, what: str) -> None:
    if _log.isEnabledFor(logging.INFO) and "_vmap_increment_nesting" in map(function_name, nodes):
        place = f" at {users_line(culprit)}" if culprit else ""
        _log.info(
            "All per-sample gradients of a graph are written out, because of %s%s", what, place
        )


def _fresh(x: object) -> object:
    """Returns a fake tensor like `x`, so that tracing cannot change the one that Dynamo holds."""
    if not isinstance(x, Tensor):
        return x
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    # Dynamo passes a float that changes as a tensor, which remembers the symbol for its value.
    if (symbol := getattr(x, "item_memo", None)) is not None:
        copy.item_memo = symbol  # type: ignore[attr-defined]
    return copy.requires_grad_(x.requires_grad)


def trace_aten_calls(module: fx.GraphModule) -> Traced | None:
    """Returns the ATen graph of Dynamo's graph.

    Returns None if that takes no derivative, or if its ATen calls would not behave as it does.
    """
    nodes, inputs = list(_all_nodes(module)), example_inputs(module)
    tensors = [x for x in inputs if compiler_internals.is_fake_tensor(x)]
    if not takes_derivative(nodes):
        return None
    if opaque := next((node for node in nodes if not _can_trace(node)), None):
        _log_refusal(nodes, opaque, function_name(opaque) or str(opaque.target))
        return None
    if not tensors or not all(map(_is_plain, inputs)):
        _log_refusal(nodes, None, "an input that is no ordinary dense tensor")
        return None
    watch, grad_mode = _WatchingNoGrad(), torch.is_grad_enabled()  # type: ignore[no-untyped-call]
    interpreter, is_recorded = _Interpreter(module, watch, []), False

    def run(*args: object) -> object:
        nonlocal is_recorded
        with watch if grad_mode else contextlib.nullcontext():
            results = interpreter.run(*args)
        returned = (x for x in internals.tree_leaves(results) if isinstance(x, Tensor))
        is_written = any(isinstance(x, Tensor) and x.grad_fn for x in args)
        is_recorded = grad_mode and (is_written or any(x.requires_grad for x in returned))
        return results

    fake_mode = tensors[0].fake_mode
    with fake_mode, compiler_internals.python_dispatcher(), torch.set_grad_enabled(grad_mode):
        with fx.traceback.preserve_node_meta():
            traced: fx.GraphModule = compiler_internals.make_fx(run)(*map(_fresh, inputs))
        is_mode_restored = torch.is_grad_enabled() == grad_mode
    if interpreter.unfaithful or not is_mode_restored:
        what = "a custom backward or a grad mode that autograd outside needs (detach the weights)"
        _log_refusal(nodes, interpreter.unfaithful, what)
        return None
    return Traced(traced, is_recorded, any(map(_is_checkpoint, nodes)))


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
