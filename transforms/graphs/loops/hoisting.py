"""Moves work out of a traced loop: before it what no step changes, and after it weights' gradients.

A weight's gradient is a sum over the steps of a product, such as the state times its cotangent.
The loop stacks the two factors instead, and one matrix product then sums over all steps. That
product is in the outer graph, where `factored.rewrite` can keep it in factors.
"""

import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .. import sizes
from ..nodes import aten_name, dense_value, tensors_of
from . import step_graphs
from .loop import Kind, Parts, Values
from .step_graphs import StepGraph

#: Tests turn this off, to compare the results.
enabled = True

_PRODUCTS = {"bmm", "mm", "mul"}
#: These are linear in all their tensor arguments together.
_SUMS = {"add", "cat", "stack", "sub"}
#: These are linear in their first argument.
_LINEAR = {"clone", "flip", "neg", "select_backward", "slice_backward", "sum", "_to_copy", "div"}
#: These only rearrange or repeat elements.
_RESHAPES = {"alias", "expand", "permute", "reshape", "squeeze", "t", "transpose", "unsqueeze"}


def _invariant_nodes(step: StepGraph, kind: Kind) -> set[fx.Node]:
    """Returns the nodes that have one value at all steps, and may be computed before the first."""
    found = set(step.inputs.whole)
    for node in step.nodes:
        # A while_loop may take no step, and must not raise for one that it does not take.
        may_move = step_graphs.is_pure(node) and (
            kind == Kind.SCAN or step_graphs.never_raises(node)
        )
        is_constant = node.op == "get_attr" or step_graphs.is_size(node)
        if is_constant or (may_move and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def _element_count(node: Any) -> int:
    return sizes.numel_hint(node.meta["val"].shape)


class _Hoisting:
    """Plans one loop, and then adds it to the outer graph with what comes before and after it."""

    def __init__(self, step: StepGraph, kind: Kind, operands: Values) -> None:
        self.step, self.invariant = step, _invariant_nodes(step, kind)
        #: The values of invariant nodes.
        self.values: dict[fx.Node, Any] = dict(zip(step.inputs.whole, operands.whole, strict=True))
        #: The values of other nodes at all steps, and their sums over the steps.
        self.stacks: dict[fx.Node, Tensor] = dict(zip(step.inputs.rows, operands.rows, strict=True))
        self.sums: dict[fx.Node, Tensor] = {}
        #: The nodes whose sum over the steps is computed after the loop.
        self.late: set[fx.Node] = set()
        for node in step.nodes:
            if self._is_large_product(node) or self.late.intersection(self._summands(node)):
                self.late.add(node)

    def _varying(self, node: fx.Node) -> list[fx.Node]:
        arguments: list[fx.Node] = []
        fx.node.map_arg((node.args, node.kwargs), arguments.append)
        return [x for x in arguments if x not in self.invariant]

    def _is_large_product(self, node: fx.Node) -> bool:
        """Whether it is a product whose factors have fewer elements than it has."""
        if aten_name(node) not in _PRODUCTS or node in self.invariant:
            return False
        values = [*map(dense_value, (node, *node.args))]
        if any(x is None or x.dtype != node.meta["val"].dtype for x in values):
            return False
        return sum(map(_element_count, node.args)) < _element_count(node)

    def _summands(self, node: fx.Node) -> list[fx.Node]:
        """Returns the arguments from whose sums the node's sum follows, if it is linear in any."""
        name, varying = aten_name(node), self._varying(node)
        tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
        if not all(x.is_floating_point() or x.is_complex() for x in tensors):
            return []
        if name in _SUMS:
            terms = node.args[0] if name in ("cat", "stack") else node.args
            are_tensors = all(dense_value(x) is not None for x in terms)  # type: ignore[union-attr]
            return [*terms] if are_tensors and set(varying) <= set(terms) else []  # type: ignore[arg-type, misc]
        if name in _PRODUCTS:
            return varying if len(varying) == 1 and dense_value(varying[0]) is not None else []
        is_linear = name in _LINEAR | _RESHAPES and "rounding_mode" not in node.kwargs
        return varying if is_linear and varying == [*node.args[:1]] else []

    def _is_reshape(self, node: fx.Node) -> bool:
        return aten_name(node) in _RESHAPES and self._varying(node) == [*node.args[:1]]

    def plan(self) -> Parts[fx.Node]:
        """Returns the outputs of the step that remains in the loop."""
        rows, sums = dict.fromkeys(self.step.outputs.rows), dict[fx.Node, None]()
        waiting, seen = [*self.step.outputs.whole], set[fx.Node]()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if node not in self.late:
                sums[node] = None
            elif summands := self._summands(node):
                waiting += summands
            else:
                for factor in node.all_input_nodes:
                    while self._is_reshape(factor):
                        factor = factor.all_input_nodes[0]
                    if factor not in self.stacks:
                        rows[factor] = None
        return Parts(self.step.outputs.carry, [*rows], [*sums])

    def _call(self, node: fx.Node, argument: Callable[[fx.Node], Any]) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def value(self, node: fx.Node) -> Any:
        """Computes an invariant node."""
        if step_graphs.is_size(node) and node not in self.values:
            return node.meta["val"]
        if node.op == "get_attr":
            return getattr(self.step.module, str(node.target))
        if node not in self.values:
            # In the graph's order, since a long chain of nodes would be too deep for recursion.
            needed = step_graphs.ancestors([node], until=self.values.keys() | self._sizes())
            for each in self.step.nodes:
                if each in needed and step_graphs.is_pure(each) and each not in self.values:
                    self.values[each] = self._call(each, self.value)
        return self.values[node]

    def _sizes(self) -> set[fx.Node]:
        return set(filter(step_graphs.is_size, self.invariant))

    def _stack(self, node: fx.Node) -> Tensor:
        """Returns a factor's values at all steps."""
        if node in self.stacks:
            return self.stacks[node]
        source, name = node.all_input_nodes[0], aten_name(node)
        rows, shape, rank = self._stack(source), node.meta["val"].shape, source.meta["val"].dim()
        if name == "permute":
            return rows.permute(0, *(dim % rank + 1 for dim in node.args[1]))  # type: ignore[union-attr]
        if name in ("t", "transpose") and rank > 1:
            return rows.transpose(*(dim % rank + 1 for dim in node.args[1:] or (0, 1)))
        if name == "expand":
            ones = [1] * (len(shape) - rank)
            return rows.reshape(rows.shape[0], *ones, *rows.shape[1:]).expand(-1, *shape)
        return rows.reshape(rows.shape[0], *shape)

    def _product(self, node: fx.Node) -> Tensor:
        a, b = map(self._stack, node.args)  # type: ignore[arg-type]
        if aten_name(node) != "mul":
            return a.movedim(0, -2).flatten(-2) @ b.movedim(0, -3).flatten(-3, -2)
        letters = string.ascii_letters[1 : 1 + node.meta["val"].dim()]
        first, second = (letters[len(letters) - x.dim() + 1 :] for x in (a, b))
        return torch.einsum(f"a{first},a{second}->{letters}", a, b)

    def sum(self, node: fx.Node) -> Tensor:
        """Returns the sum over the steps of a node that `plan` has met."""
        if node not in self.sums:
            if summands := self._summands(node):
                argument = lambda x: self.sum(x) if x in summands else self.value(x)  # noqa: E731
                self.sums[node] = self._call(node, argument)
            else:
                self.sums[node] = self._product(node)
        return self.sums[node]

    def early(self) -> set[fx.Node]:
        """Returns the invariant nodes worth keeping in memory. Inductor fuses the others."""
        found = set(self.step.inputs.whole)
        for node in self.invariant:
            is_free = step_graphs.is_view(node) or step_graphs.is_fill(node)
            if node.op == "call_function" and dense_value(node) is not None and not is_free:
                found.add(node)
        return found


def run_hoisted(
    step: StepGraph, kind: Kind, operands: Values, run: Callable[[StepGraph, Values], Values]
) -> Values:
    """Computes a SCAN or a WHILE, and calls `run` for the part that must stay in the loop."""
    if not enabled or any(aten_name(node).startswith("as_strided") for node in step.nodes):
        return run(step, operands)
    hoisting = _Hoisting(step, kind, operands)
    outputs, early = hoisting.plan(), hoisting.early()
    needed = step_graphs.ancestors([*outputs, *step.checks()], until=early)
    # The first rows give the number of steps, even if nothing reads them.
    rows = [node for i, node in enumerate(step.inputs.rows) if node in needed or i == 0]
    whole = [node for node in step.nodes if node in early and node in needed]
    inputs = Parts(step.inputs.carry, rows, whole)
    given = Parts(operands.carry, [hoisting.stacks[x] for x in rows], [*map(hoisting.value, whole)])
    results = run(step.part(inputs, outputs, step.checks()), given)
    hoisting.stacks |= zip(outputs.rows, results.rows, strict=True)
    hoisting.sums |= zip(outputs.whole, results.whole, strict=True)
    stacks = [hoisting.stacks[node] for node in step.outputs.rows]
    return _distinct(Parts(results.carry, stacks, [*map(hoisting.sum, step.outputs.whole)]))


def _distinct(results: Values) -> Values:
    """Copies a tensor that is given twice, since the caller may write into one of them."""
    seen = set[int]()

    def own(x: Tensor) -> Tensor:
        is_repeated = id(x) in seen
        seen.add(id(x))
        return x.clone() if is_repeated else x

    return results.map(own)
