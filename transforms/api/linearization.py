"""Evaluates once all that does not depend on the tangents, in a graph that may work in place.

Nodes that share memory form a group. One into which a tangent is written is made anew in each
call. What reads any other gets a copy of the value that it had at that point.
"""

import operator
from typing import Any

import torch
from torch import fx

from ..core import internals
from ..core.internals import tree_leaves


def _aliased(node: fx.Node) -> list[tuple[fx.Node, bool]]:
    """The arguments that it views or writes to, and whether it writes."""
    if node.target is operator.getitem:
        parent: Any = node.args[0]
        return [(parent, False)] if _aliased(parent) else []
    if not isinstance(node.target, internals.OpOverload):
        return []
    arguments = internals.schema(node.target).arguments
    values = dict(zip((a.name for a in arguments), node.args, strict=False)) | dict(node.kwargs)
    # Their schemas do not say so.
    is_view = node.target.name().startswith(("aten::_unsafe_view", "aten::unsafe_"))
    return [
        (value, bool(a.alias_info and a.alias_info.is_write))
        for a in arguments
        if a.alias_info or is_view
        for value in tree_leaves(values.get(a.name))
        if isinstance(value, fx.Node)
    ]


def _groups(nodes: list[fx.Node]) -> list[tuple[set[fx.Node], list[fx.Node]]]:
    """Each group that is written to, with the nodes that write."""
    group = {node: {node} for node in nodes}
    for node in nodes:
        for other, _ in _aliased(node):
            if group[other] is not group[node]:
                group[other] |= group[node]
                group.update(dict.fromkeys(group[node], group[other]))
    written: dict[int, tuple[set[fx.Node], list[fx.Node]]] = {}
    for node in nodes:
        if any(writes for _, writes in _aliased(node)):
            written.setdefault(id(group[node]), (group[node], []))[1].append(node)
    return list(written.values())


def _later(nodes: list[fx.Node], groups: list[tuple[set[fx.Node], list[fx.Node]]]) -> set[fx.Node]:
    """The nodes that must run in each call."""
    later, count = {node for node in nodes if node.op in ("placeholder", "output")}, 0
    while count < (count := len(later)):
        later.update(node for node in nodes if not later.isdisjoint(node.all_input_nodes))
        for members, writers in groups:
            if not later.isdisjoint(writers):
                later |= members
    return later


def fold_constants(traced: fx.GraphModule) -> fx.GraphModule:
    nodes = list(traced.graph.nodes)
    groups = _groups(nodes)
    later = _later(nodes, groups)
    #: For each node, the writes to its memory that are still to come.
    writes = {node: writers for members, writers in groups for node in members}
    root, graph, interpreter = torch.nn.Module(), fx.Graph(), fx.Interpreter(traced)
    copies: dict[fx.Node, fx.Node] = {}
    waiting = {node: len(node.users) for node in nodes}

    def copy_of(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        value, name = interpreter.env[node], f"constant_{len(graph.nodes)}"
        setattr(root, name, internals.clone_preserve_strides(value) if writes.get(node) else value)
        return graph.get_attr(name)

    for node in nodes:
        if node.op == "get_attr":
            # What the graph writes to must not be the caller's tensor, nor an earlier call's.
            value = interpreter.run_node(node)
            interpreter.env[node] = (
                internals.clone_preserve_strides(value) if node in writes else value
            )
            if node in later:
                copies[node] = graph.call_function(torch.clone, (copy_of(node),))
        elif node in later:
            copies[node] = graph.node_copy(node, copy_of)
        else:
            interpreter.env[node] = interpreter.run_node(node)
        if node in writes.get(node, ()):
            writes[node].remove(node)
        for used in node.all_input_nodes:
            waiting[used] -= 1
            if not waiting[used]:
                interpreter.env.pop(used, None)
    return fx.GraphModule(root, graph)
