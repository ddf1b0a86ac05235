"""One step of a loop as a graph of ATen calls that write into nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...core import errors, internals
from .. import compiler_internals
from ..nodes import arguments_of, aten_name, schema_of, tensors_of
from . import draws
from .loop import Kind, Loop, Parts, Values, trial

aten = torch.ops.aten

_SIZES = torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool
_FILLS = {
    *("_efficientzerotensor", "arange", "empty", "empty_like", "full", "full_like", "new_empty"),
    *("new_full", "new_ones", "new_zeros", "ones", "ones_like", "scalar_tensor", "zeros"),
    "zeros_like",
}
_NEVER_RAISING = {
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data", "all"),
    *("_to_copy", "amax", "amin", "any", "argmax", "cat", "constant_pad_nd", "cumsum", "eye"),
    *("diagonal_scatter", "fill", "flip", "lift_fresh_copy", "linalg_vector_norm", "max", "mean"),
    *("min", "select_backward", "select_scatter", "slice_backward", "slice_scatter", "stack"),
    *("sum", "addmm", "bmm", "dot", "mm", "mv", "_unsafe_view"),
}
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}


def is_size(node: fx.Node) -> bool:
    """Whether the node's value is a number that follows from the operands' shapes."""
    value = node.meta.get("val")
    return isinstance(value, _SIZES) and not free_unbacked_symbols(value)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    is_operator = isinstance(node.target, internals.OpOverload)
    return is_operator and (node.target.is_view or aten_name(node) == "_unsafe_view")  # type: ignore[union-attr]


def is_fill(node: fx.Node) -> bool:
    """Whether the node makes a tensor without reading the values of any."""
    return aten_name(node) in _FILLS


def is_check(node: fx.Node) -> bool:
    """Whether the node is there only to raise an error."""
    return (schema := schema_of(node)) is not None and not schema.returns


def never_raises(node: fx.Node) -> bool:
    """Whether the node is known to end without an error or a draw, whatever values it is given."""
    name, target = aten_name(node), node.target
    if node.op != "call_function" or target is operator.getitem or is_size(node):
        return True
    if not name or any(free_unbacked_symbols(x) for x in tensors_of(node)):
        return False
    if name in _DIVISIONS:
        return all(x.is_floating_point() or x.is_complex() for x in tensors_of(node))
    if name == "index_select":
        # This is how riders get their leader's operands.
        _, dim, index = node.args
        return bool(aten_name(index) == "argmax" and dim == 0 and _same_length(node.args[0], index))
    is_pointwise = torch.Tag.pointwise in target.tags  # type: ignore[union-attr]
    return (is_pointwise or is_view(node) or is_fill(node) or name in _NEVER_RAISING) and (
        not is_draw(node) and all(map(is_size, _numbers_among(node.all_input_nodes)))
    )


def _same_length(source: Any, argmax: Any) -> bool:
    searched = argmax.args[0].meta["val"]
    return searched.dim() == 1 and str(searched.shape[0]) == str(source.meta["val"].shape[0])


def _numbers_among(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if isinstance(node.meta.get("val"), _SIZES)]


def is_draw(node: fx.Node) -> bool:
    """Whether two calls with the same arguments may give different results."""
    if not isinstance(node.target, internals.OpOverload):
        return False
    return draws.is_draw(node.target, arguments_of(node))


def is_pure(node: fx.Node) -> bool:
    """Whether the node is known to be a function of its arguments, and to do nothing else."""
    if node.op != "call_function":
        return False
    is_known = bool(aten_name(node)) or node.target is operator.getitem
    depends_on_data = free_unbacked_symbols(internals.tree_leaves(tensors_of(node)))
    is_number = isinstance(node.meta.get("val"), _SIZES)
    return is_known and not (is_draw(node) or is_check(node) or depends_on_data or is_number)


@dataclasses.dataclass(frozen=True)
class StepGraph:
    module: fx.GraphModule
    inputs: Parts[fx.Node]
    outputs: Parts[fx.Node]

    def __call__(self, operands: Values) -> Values:
        with internals.disable_autocast():
            return self.outputs.like(self.module.forward(*operands))

    @property
    def nodes(self) -> list[fx.Node]:
        return [*self.module.graph.nodes]

    def checks(self) -> list[fx.Node]:
        return [*filter(is_check, self.nodes)]

    def part(
        self, inputs: Parts[fx.Node], outputs: Parts[fx.Node], checks: Iterable[fx.Node]
    ) -> StepGraph:
        """Returns the graph that computes some of the nodes from others, each value only once."""
        needed = ancestors([*outputs, *checks], until=set(inputs))
        graph, seen = fx.Graph(), dict[str, fx.Node]()
        placeholders = inputs.like(graph.placeholder(f"operand_{i}") for i, _ in enumerate(inputs))
        copies = dict(zip(inputs, placeholders, strict=True))
        for node, placeholder in zip(inputs, placeholders, strict=True):
            placeholder.meta["val"] = node.meta.get("val")
        for node in self.nodes:
            if node in copies or node not in needed:
                continue
            call = repr(
                (node.target, fx.node.map_arg((node.args, node.kwargs), copies.__getitem__))
            )
            if not (is_pure(node) and call in seen):
                seen[call] = graph.node_copy(node, copies.__getitem__)
            copies[node] = seen[call]
        results = outputs.map(copies.__getitem__)
        graph.output([*results])
        return StepGraph(fx.GraphModule(self.module, graph), placeholders, results)


def ancestors(nodes: Iterable[fx.Node], until: set[fx.Node]) -> set[fx.Node]:
    """Returns the nodes, and all that they are computed from. The search stops at `until`."""
    found, waiting = set[fx.Node](), [*nodes]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node in until else node.all_input_nodes
    return found


class _NoticingNoGrad(internals.TorchDispatchMode):
    """Notices an operator that autograd does not record, which a graph of ATen calls cannot say."""

    has_noticed = False

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        tensors = (x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if op is draws.seeded_draw or (not torch.is_grad_enabled() and op.namespace != "prim"):
            self.has_noticed |= any(x.requires_grad for x in tensors)
        return op(*args, **kwargs or {})


def _copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Stands for aten.copy, which has no derivative."""
    return source.to(destination.device, destination.dtype).expand(destination.shape).clone()


def _writes(node: fx.Node) -> bool:
    return (schema := schema_of(node)) is not None and schema.is_mutable


def _without_writes(module: fx.GraphModule, examples: list[Any]) -> fx.GraphModule:
    if not any(map(_writes, module.graph.nodes)):
        return module
    inputs = [x.detach() if isinstance(x, Tensor) else x for x in examples]
    pure: fx.GraphModule = make_fx(torch.func.functionalize(module), {aten.copy.default: _copy})(
        *inputs
    )
    if any(map(_writes, pure.graph.nodes)):
        raise errors.refusal(
            "The body of a compiled scan, while_loop, cond or map writes into a tensor that it has "
            "not made. Write into a clone, and return that."
        )
    return pure


def _with_plain_operators(module: fx.GraphModule) -> None:
    """Replaces the operators that depend on how a tensor is stored, which the passes change."""
    replacements = {
        aten.view.default: aten.reshape.default,
        aten._unsafe_view.default: aten.reshape.default,
        aten._efficientzerotensor.default: aten.zeros.default,
        # The step may run inside a dispatch mode, where kernels ignore these lazy bits.
        aten._conj.default: aten.conj_physical.default,
        aten._neg_view.default: aten.neg.default,
    }
    for node in module.graph.nodes:
        if aten_name(node) in ("_conj", "clone") and isinstance(number := node.args[0], complex):
            # A formula has conjugated a Python number, which ATen had wrapped in a tensor.
            number = number.conjugate() if aten_name(node) == "_conj" else number
            for user in [*node.users]:
                user.args = tuple(number if x is node else x for x in user.args)
        node.target = replacements.get(node.target, node.target)


def trace(loop: Loop, operands: Values, is_recorded: bool) -> tuple[StepGraph, bool]:
    """Traces a loop's step. Also returns whether autograd gets the right derivative from the graph.

    `is_recorded` says whether autograd outside may differentiate the loop, which formulas ask.
    """
    watch, shapes = _NoticingNoGrad(), list[Values]()  # type: ignore[no-untyped-call]
    with trial(loop.kind, operands) as examples:
        if loop.kind == Kind.SIZED:
            ticks = examples.rows[0].new_empty(compiler_internals.new_size(at_least=2))
            examples = dataclasses.replace(examples, rows=[ticks])
        flags = operands.map(lambda x: isinstance(x, Tensor) and x.requires_grad)
        flags = dataclasses.replace(flags, carry=[True] * len(flags.carry))
        for x in examples.where(flags) if is_recorded else ():
            x.requires_grad_(x.is_floating_point() or x.is_complex())

        def step(*flat: object) -> list[Tensor]:
            with watch if is_recorded else contextlib.nullcontext():
                shapes.append(loop.step(examples.like(flat)))
            return [*shapes[0]]

        module = _without_writes(compiler_internals.make_fx(step)(*examples), [*examples])
    _with_plain_operators(module)
    inputs = examples.like(module.graph.find_nodes(op="placeholder"))
    outputs = shapes[0].like(module.graph.find_nodes(op="output")[0].args[0])
    whole = StepGraph(module, inputs, outputs)
    return whole.part(inputs, outputs, whole.checks()), not watch.has_noticed
