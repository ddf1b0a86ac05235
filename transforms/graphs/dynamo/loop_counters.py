"""Makes a loop's counter, which in a graph is a tensor with no dims, behave as a Python int does.

Such a tensor is called a number here, and so is all that Python computes from numbers alone. A
float among them is kept in double precision, and gives way to the dtype of a tensor that it meets.
As an index a number cannot be read, so `x[i]` becomes a gather, and `x[i] = y` a scatter.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...core import internals
from ...handlers import mapped_indices
from ..nodes import as_target, function_name
from .mapped_writes import WRITES, is_write, storage_of, wrap_call

#: An attribute of a fake tensor, which stays the same object in the graph of a nested body.
_IS_NUMBER = "stands_for_a_number"
#: Keys in a node's `meta`.
_IS_GATHER, _RECIPROCAL_OF = "stands_for_a_view", "reciprocal_of"

#: What Dynamo makes of min, max and abs.
_BUILT_IN = abs, torch.abs, torch.clamp, torch.maximum, torch.minimum
_LOGICAL = operator.and_, operator.or_, operator.xor
_ARITHMETIC = {"add", "div", "mul", "pow", "sub", "truediv"}
#: Under a torch function mode, such as a default device, Python's operators reach the graph as
#: methods and functions of torch. These are their names, each with the one in `operator`.
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "neg")},
    **{name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"__{name}__": name for name in ("eq", "ne", "invert", "lshift", "rshift", "xor")},
    **{"__and__": "and_", "__or__": "or_", "div": "truediv", "floor_divide": "floordiv"},
    **{"positive": "pos", "remainder": "mod"},
}
_MATH = "acos asin atan cos cosh erf exp expm1 log log10 log1p log2 sin sinh sqrt tan tanh"

_get_item, _set_item = as_target(mapped_indices.gather), as_target(mapped_indices.scatter)


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_number(node: object) -> bool:
    return isinstance(value := _value(node), Tensor) and _IS_NUMBER in vars(value)


def mark(value: Tensor) -> None:
    vars(value)[_IS_NUMBER] = True


def stand_in(function: object) -> Callable[..., object] | None:
    """Returns what computes, for a number, a function that would read its value."""
    name = getattr(function, "__name__", "")
    if function is float:
        return as_target(Tensor.double)
    if name in _MATH.split() and function is getattr(math, name):
        return as_target(lambda x: getattr(torch, name)(x.double()))
    return None


def _as_python_does(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Computes with numbers alone."""
    leaves = internals.tree_leaves((args, kwargs))
    dtypes = [x.dtype if isinstance(x, Tensor) else type(x) for x in leaves]
    may_be_fraction = function is operator.truediv or (
        function is operator.pow and not (isinstance(args[1], int) and args[1] >= 0)
    )
    if complex in dtypes or torch.complex128 in dtypes:
        dtype = torch.complex128
    elif may_be_fraction or float in dtypes or torch.float64 in dtypes:
        dtype = torch.float64
    elif function in _LOGICAL:
        return function(*args, **kwargs)
    else:
        dtype = torch.int64
    args, kwargs = internals.tree_map_only(Tensor, lambda x: x.to(dtype), (args, kwargs))
    # With a tensor on its right only, `/` multiplies by the reciprocal, so 98 / 49 is below 2.
    return (torch.div if function is operator.truediv else function)(*args, **kwargs)


def _beside_tensors(
    places: list[bool], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls a function with the flagged leaves promoted as Python's numbers are."""
    leaves, spec = internals.tree_flatten((args, kwargs))
    pairs = [(x, flag) for x, flag in zip(leaves, places, strict=True) if isinstance(x, Tensor)]
    dtypes = [x.dtype for x, flag in pairs if not flag]
    dtypes += [x for x in leaves if isinstance(x, torch.dtype)]
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    dtype = functools.reduce(torch.promote_types, inexact or [torch.get_default_dtype()])
    # A kernel for a half type keeps its scalar in float32.
    wide = torch.promote_types(dtype, torch.float32)
    is_widened = wide != dtype and getattr(function, "__name__", "") in _ARITHMETIC

    def promoted(x: Any, is_a_number: bool) -> Any:
        if is_a_number and x.is_complex():
            return x.to(wide.to_complex())
        if is_a_number and x.is_floating_point():
            return x.to((wide if is_widened else dtype).to_real())
        return x.to(wide) if is_widened and isinstance(x, Tensor) else x

    args, kwargs = internals.tree_unflatten([*map(promoted, leaves, places)], spec)
    result = function(*args, **kwargs)
    return result.to(dtype) if is_widened and not result.is_complex() else result


def _follow_numbers(node: fx.Node) -> bool:
    """Returns whether the node's result is a number."""
    tensors = [x for x in node.all_input_nodes if isinstance(_value(x), Tensor)]
    if not any(map(is_number, tensors)):
        return False
    if getattr(node.target, "__module__", None) == "__main__":
        # `as_target` gives our own calls, such as a loop, that module. They take a number as it is.
        return False
    name = function_name(node)
    is_operator = getattr(operator, name, None) is node.target and not name.endswith("item")
    if all(map(is_number, tensors)) and (
        is_operator or node.target in _BUILT_IN or node.target == "abs"
    ):
        if is_operator:
            # `i += 1` makes a new int, and must not write into the old one.
            node.target = getattr(operator, name.removeprefix("i"), node.target)
        wrap_call(node, _as_python_does)
        return True
    if not is_write(node) and node.target is not operator.getitem:
        leaves = internals.tree_leaves(([*node.args], dict(node.kwargs)))
        wrap_call(node, functools.partial(_beside_tensors, [*map(is_number, leaves)]))
    return False


def has_window(node: fx.Node) -> bool:
    """Whether the node takes a slice whose bounds, and so whose length, depend on a number."""
    if node.target not in (operator.getitem, operator.setitem):
        return False
    slices = (x for x in internals.tree_leaves(node.args[1]) if isinstance(x, slice))
    return any(is_number(bound) for x in slices for bound in (x.start, x.stop, x.step))


def _select_as_index(node: fx.Node) -> None:
    is_select = node.target in ("select", torch.select) and len(node.args) == 3
    if is_select and isinstance(dim := node.args[1], int) and is_number(node.args[2]):
        entries = *[slice(None)] * (dim % _value(node.args[0]).dim()), node.args[2]
        node.op, node.target, node.args = "call_function", operator.getitem, (node.args[0], entries)


def _method_as_operator(node: fx.Node) -> None:
    """Undoes what a torch function mode has made of an operator that is given a number."""
    if node.kwargs or len(node.args) > 2 or not any(map(is_number, node.args)):
        return
    divisor = getattr(node.args[0], "meta", {}).get(_RECIPROCAL_OF)
    if divisor and (function_name(node) or node.target) == "mul":
        # `2 / i` arrives as `i.reciprocal() * 2`.
        node.op, node.target, node.args = "call_function", operator.truediv, (node.args[1], divisor)
        return
    is_torchs = getattr(torch, function_name(node), None) is node.target
    if node.op != "call_method" and not is_torchs:
        return
    name = function_name(node) or str(node.target)
    if is_number(node.args[0]) and not name.startswith("__"):
        # `i += 1` makes a new int.
        name = name.removesuffix("_")
    if name == "rsub":
        name, node.args = "sub", node.args[::-1]
    elif name == "reciprocal":
        node.meta[_RECIPROCAL_OF] = node.args[0]
        name, node.args = "div", (1, *node.args)
    if name in _OPERATORS:
        node.op, node.target = "call_function", getattr(operator, _OPERATORS[name])


def adjust(node: fx.Node, is_in_loop: bool) -> bool:
    """Changes a new node of Dynamo's graph before it first runs. Returns whether it is a number."""
    _select_as_index(node)
    _method_as_operator(node)
    if node.target not in (operator.getitem, operator.setitem):
        return _follow_numbers(node)
    entries = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:2]
    indices = (x for x in entries if is_in_loop or is_number(x))
    if isinstance(_value(node.args[0]), Tensor) and any(
        mapped_indices.is_number(_value(x)) for x in indices
    ):
        node.meta[_IS_GATHER] = node.target is operator.getitem
        node.meta[WRITES] = node.target is operator.setitem
        node.target = _get_item if node.meta[_IS_GATHER] else _set_item
    return False


class Gathers:
    """Notices code that can tell that `x[i]` is a copy: it writes into one, and reads the other."""

    def __init__(self) -> None:
        #: The gathers by their storage, and the storages that a view would have seen change.
        self.copies: dict[int | None, fx.Node] = {}
        self.stale: set[int | None] = set()
        #: A write into a copy, which the next node must assign, as `x[i] += y` does.
        self.unassigned: fx.Node | None = None

    def add(self, node: fx.Node, value: Any) -> None:
        if node.meta.get(_IS_GATHER):
            self.copies[storage_of(value)] = node

    def need_a_view(self, node: fx.Node) -> bool:
        """Is told each new node, before it runs."""
        if not self.copies:
            return False
        write, self.unassigned = self.unassigned, None
        if write:
            gather = self.copies[storage_of(write.args[0])]
            if node.target is not _set_item or node.args != (*gather.args, write):
                return True
        if any(storage_of(x) in self.stale for x in node.all_input_nodes):
            return True
        if node.args and is_write(node):
            written = storage_of(node.args[0])
            self.unassigned = node if written in self.copies else None
            self.stale |= {k for k, x in self.copies.items() if storage_of(x.args[0]) == written}
        return False
