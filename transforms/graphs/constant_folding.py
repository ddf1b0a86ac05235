"""Constant folding for torch.func.linearize, in a graph that may have in-place operators.

linearize traces a jvp whose only inputs are the tangents, and evaluates the rest of that graph
once. torch's own pass ignores writes, so a folded constant could change after it was read, or from
one call to the next. Here a tensor into which a tangent is written is made anew in each call, and a
constant that is written later is copied at the point where it is read.
"""

import functools
import operator

import torch
from torch import fx

from ..core import internals
from .aliasing import Aliasing


def _varying_nodes(graph: fx.Graph, aliasing: Aliasing) -> set[fx.Node]:
    """Returns the nodes that must run in each call, because a tangent may reach their memory."""
    varying = {node for node in graph.nodes if node.op in ("placeholder", "output")}
    count = 0
    while count < len(varying):
        count = len(varying)
        for node in graph.nodes:
            if not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
            if not varying.isdisjoint(aliasing.writers(node)):
                varying.add(node)
                # Running getitem again would only pick the same tensor from a constant tuple.
                if node.target is operator.getitem:
                    varying.update(node.all_input_nodes)
    return varying


def _snapshot(value: object, keeps_offset: bool) -> object:
    """Copies a tensor with its strides. Keeping its offset also copies the memory before it."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or (value.is_contiguous() and not keeps_offset):
        return value.clone()
    return internals.clone_preserve_strides(value)


def fold_constants(traced: fx.GraphModule) -> fx.GraphModule:
    """Returns a module that runs only the nodes that depend on the inputs of `traced`."""
    aliasing = Aliasing(traced.graph)
    varying = _varying_nodes(traced.graph, aliasing)
    root, graph, interpreter = torch.nn.Module(), fx.Graph(), fx.Interpreter(traced)
    copies: dict[fx.Node, fx.Node] = {}
    snapshots: dict[object, object] = {}
    reads_storage = any("strided" in str(node.target) for node in traced.graph.nodes)
    users_left = {node: len(node.users) for node in traced.graph.nodes}

    def in_new_graph(node: fx.Node, reader: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        value, name = interpreter.env[node], f"constant_{len(graph.nodes)}"
        will_change = aliasing.is_written(node, since=reader)
        setattr(root, name, internals.clone_preserve_strides(value) if will_change else value)
        return graph.get_attr(name)

    for node in traced.graph.nodes:
        if node.op == "get_attr":
            # The graph must not write into the caller's tensor, nor into an earlier call's. Nor may
            # it see a later update by the caller, which the folded constants would miss.
            value = interpreter.run_node(node)
            if aliasing.writers(node):
                interpreter.env[node] = internals.clone_preserve_strides(value)
            else:
                if node.target not in snapshots:
                    snapshots[node.target] = _snapshot(value, reads_storage)
                interpreter.env[node] = snapshots[node.target]
            if node in varying:
                copies[node] = graph.call_function(torch.clone, (in_new_graph(node, node),))
        elif node in varying:
            copies[node] = graph.node_copy(node, functools.partial(in_new_graph, reader=node))
        else:
            interpreter.env[node] = interpreter.run_node(node)
        for used in node.all_input_nodes:
            users_left[used] -= 1
            if not users_left[used]:
                interpreter.env.pop(used, None)
    return fx.GraphModule(root, graph)
