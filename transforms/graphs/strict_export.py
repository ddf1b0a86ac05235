"""Lets torch.export with strict=True take derivatives.

Strict export has Dynamo make a graph that holds the transforms' own steps, and then traces that
graph. There it loses track of the wrappers of grad, and bakes a fake tensor into the program. So
each transformed stretch of the graph becomes one call, which `exporting` handles as usual.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from ..core import internals, levels
from .exporting import exportable, in_reverse_mode

Function = Callable[..., Any]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _transformed_stretches(graph: fx.Graph) -> list[list[fx.Node]]:
    """Returns the runs of nodes inside transforms. One lasts while a wrapper is still needed."""
    stretches: list[list[fx.Node]] = []
    depth = 0
    # The nodes that may hold wrappers, each with its users that are yet to come.
    wanted: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        begins = _name(node).endswith("_increment_nesting")
        if node.op in ("placeholder", "get_attr", "output") or not (begins or depth or wanted):
            continue
        if not depth and not wanted:
            stretches.append([])
        stretches[-1].append(node)
        depth += begins - _name(node).endswith("_decrement_nesting")
        if depth > (_name(node) in ("_unwrap_for_grad", "_remove_batch_dim")):
            wanted[node] = set(node.users)
        wanted = {x: rest for x, users in wanted.items() if (rest := users - {node})}
    return stretches


def _refuse_ignored_weights(stretch: list[fx.Node]) -> None:
    """torch 2.6 keeps a module as one call, with its own weights and not functional_call's."""
    bookkeeping = {"_set_tensor_requires_grad", "_autograd_grad", "_make_dual"}
    inputs = [node for node in stretch if _name(node) == "_make_dual"]
    inputs += [n.all_input_nodes[0] for n in stretch if _name(n) == "_set_tensor_requires_grad"]
    is_unused = any(bookkeeping.issuperset(map(_name, x.users)) for x in inputs)
    if is_unused and any(node.op == "call_module" for node in stretch):
        raise RuntimeError(
            "In this release of torch, strict export ignores the weights that functional_call "
            "gives a module, so their derivatives would be zero. Pass strict=False."
        )


def _make_one_call(module: fx.GraphModule, stretch: list[fx.Node]) -> None:
    """Replaces the nodes by one call, which traces them below the transforms when it is run."""
    inside, inner = set(stretch), fx.Graph()
    inputs = list(dict.fromkeys(x for n in stretch for x in n.all_input_nodes if x not in inside))
    outputs = [node for node in stretch if not inside.issuperset(node.users)]
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in stretch:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))
    run = exportable(in_reverse_mode(fx.GraphModule(module, inner).forward))

    def transformed(*args: Any) -> Any:
        return run(*args)

    # fx looks a function of torch's up by its name.
    transformed.__module__ = "__main__"
    with module.graph.inserting_before(stretch[-1].next):
        call = module.graph.call_function(transformed, tuple(inputs))
        call.meta = {k: v for k, v in stretch[0].meta.items() if k not in ("val", "example_value")}
        for place, node in enumerate(outputs):
            result = module.graph.call_function(operator.getitem, (call, place))
            result.meta = dict(node.meta)
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(stretch):
        module.graph.erase_node(node)


def with_transforms_as_calls(capture: Function) -> Function:
    """Decorates _export_to_torch_ir, which returns Dynamo's graph for strict export."""

    @functools.wraps(capture)
    def run(*args: Any, **kwargs: Any) -> Any:
        module = capture(*args, **kwargs)
        for stretch in _transformed_stretches(module.graph):
            if {"_grad_increment_nesting", "_jvp_increment_nesting"} & set(map(_name, stretch)):
                _refuse_ignored_weights(stretch)
                _make_one_call(module, stretch)
                module.recompile()
        return module

    return run


def cloning_outside_transforms(clone_input: Function) -> Function:
    """Decorates Dynamo's clone_input, which strict export calls on a weight when it is first read.

    Inside a transform the new tensor would be a wrapper, which has no address to align.
    """

    @functools.wraps(clone_input)
    def run(x: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = isinstance(x, Tensor) and not internals.is_functorch_wrapped_tensor(x)
        with levels.outside() if is_plain else contextlib.nullcontext():
            return clone_input(x, *args, **kwargs)

    return run
