"""Makes a loop's counter, which in a graph is a tensor with no dims, behave as a Python int does.

As an index it must not be read, since it has no value while it is traced. So `x[i]` becomes a gather,
and `x[i] = y` a scatter. And where the user's counter was an int, `0.1 * i` must be in double precision.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...handlers import mapped_indices
from ..nodes import as_target, function_name
from .mapped_writes import WRITES, is_write, storage_of

#: The keys in a node's `meta` that say that it stands for a Python number, or is a gather.
IS_NUMBER, _IS_GATHER = "stands_for_a_number", "stands_for_a_view"

_get_item, _set_item = as_target(mapped_indices.gather), as_target(mapped_indices.scatter)


def _value(node: object) -> object:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _in_double(target: Callable[..., Any], *args: Any) -> Any:
    is_integer = lambda x: isinstance(x, Tensor) and not x.is_floating_point()  # noqa: E731
    return target(*(x.double() if is_integer(x) else x for x in args))


def _with_weak_floats(target: Any, places: list[int], args: Any, kwargs: Any) -> Any:
    """Calls a function with some operands as Python's floats are: of the other tensors' dtype."""
    others = (x for i, x in enumerate(args) if i not in places and isinstance(x, Tensor))
    dtype = next((x.dtype for x in others if x.is_floating_point()), torch.get_default_dtype())
    args = [x.to(dtype) if i in places else x for i, x in enumerate(args)]
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _follow_numbers(node: fx.Node) -> None:
    tensors = [x for x in node.all_input_nodes if isinstance(_value(x), Tensor)]
    if not any(IS_NUMBER in x.meta for x in tensors):
        return
    is_python_operator = getattr(operator, function_name(node), None) is node.target
    floats = [
        i
        for i, x in enumerate(map(_value, node.args))
        if isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point())
    ]
    if is_python_operator and all(IS_NUMBER in x.meta for x in tensors):
        node.meta[IS_NUMBER], name = True, function_name(node)
        # `i += 1` makes a new int, and must not write into the old one.
        pure = getattr(operator, name.removeprefix("i"), node.target)
        needs_double = floats or pure is operator.truediv
        node.target = as_target(functools.partial(_in_double, pure)) if needs_double else pure
    elif places := [i for i in floats if IS_NUMBER in getattr(node.args[i], "meta", ())]:
        if not is_write(node):
            call = as_target(functools.partial(_with_weak_floats, node.target, places))
            node.op, node.target = "call_function", call
            node.args, node.kwargs = ([*node.args], dict(node.kwargs)), {}


def adjust(node: fx.Node, is_in_loop: bool) -> None:
    """Changes a new node of Dynamo's graph, before it first runs."""
    _follow_numbers(node)
    if not is_in_loop or node.target not in (operator.getitem, operator.setitem):
        return
    entries = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:2]
    if isinstance(_value(node.args[0]), Tensor) and any(
        mapped_indices.is_number(_value(entry)) for entry in entries
    ):
        node.meta[_IS_GATHER] = node.target is operator.getitem
        node.meta[WRITES] = node.target is operator.setitem
        node.target = _get_item if node.meta[_IS_GATHER] else _set_item


def needs_a_view(graph: fx.Graph) -> bool:
    """Whether a body can tell that `x[i]` is a copy: it writes into one, and then reads the other."""
    nodes = [*graph.nodes]
    writes = [node for node in nodes if node.args and is_write(node)]
    for gather in (node for node in nodes if node.meta.get(_IS_GATHER)):
        later = nodes[nodes.index(gather) + 1 :]
        copy, source = storage_of(gather), storage_of(gather.args[0])
        for write in (node for node in writes if node in later):
            after = later[later.index(write) + 1 :]
            # `x[i] += y` writes into the copy, and then assigns it.
            is_assigned = bool(after) and after[0].target is _set_item
            is_assigned = is_assigned and after[0].args == (*gather.args, write)
            if storage_of(write.args[0]) == copy and not is_assigned:
                return True
            reads = (storage_of(x) for node in after for x in node.all_input_nodes)
            if storage_of(write.args[0]) == source and copy in reads:
                return True
    return False
