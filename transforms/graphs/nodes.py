"""Reads the nodes of an fx graph.

Dynamo's graph calls Python functions, among them those that start and end each transform. An ATen
graph, which make_fx traces, calls operators. In both, a node keeps a fake tensor as its value.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from ..core import internals, logs
from ..core.internals import tree_leaves

#: A key of a node's `meta`: the place and name of the input whose per-sample gradients it holds.
GRADIENT_OF = "gradient_of"


def users_line(node: fx.Node) -> str:
    """Returns the "file:line" of the user's code from which a node was traced."""
    return logs.users_line_in(node.stack_trace or "")


def function_name(node: fx.Node) -> str:
    """Returns the name of the Python function that a node calls, or "" if it calls none."""
    return getattr(node.target, "__name__", "")


def takes_derivative(nodes: Iterable[fx.Node]) -> bool:
    """Returns whether these nodes of Dynamo's graph start a grad, a vjp or a jvp."""
    starts = "_grad_increment_nesting", "_jvp_increment_nesting"
    return any(function_name(node) in starts for node in nodes)


def aten_name(node: object) -> str:
    """Returns "add" for a node that calls any overload of aten.add, and "" for a non-ATen value."""
    target = node.target if isinstance(node, fx.Node) else None
    if isinstance(target, internals.OpOverload) and target.namespace == "aten":
        return str(target.overloadpacket.__name__)
    return ""


def schema_of(node: fx.Node) -> torch.FunctionSchema | None:
    return internals.schema(node.target) if isinstance(node.target, internals.OpOverload) else None


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Returns all arguments of an operator's call by name, in the order of its schema."""
    schema = schema_of(node)
    defaults = {a.name: a.default_value for a in schema.arguments} if schema else {}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def tensors_of(node: fx.Node) -> list[Tensor]:
    """Returns the fake tensors in a node's value, which may be a tuple."""
    value = node.meta.get("val", node.meta.get("example_value"))
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def dense_value(node: object) -> Tensor | None:
    """Returns the value of a node of an ATen graph, if that is a single strided tensor."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) and value.layout == torch.strided else None


def shape_of(node: fx.Node) -> list[int]:
    return list(node.meta["val"].shape)


def as_target(function: Callable[..., object]) -> Callable[..., object]:
    """Wraps a function so that a node can call it.

    In the code that fx generates, a function from one of torch's modules is looked up by its
    qualified name, which fails for a closure. Any other function is held by reference.
    """

    def call(*args: object) -> object:
        return function(*args)

    call.__module__ = "__main__"
    return call
