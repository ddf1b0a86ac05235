"""Has Dynamo trace scan, while_loop, cond and map as our rolled loops, where there is a transform.

torch's own operators for them have no rule for grad or jvp, and their vmap rules take few cases. A
loop with no transform around it or inside it is left to them. See NOTE [ Rolled loops ].
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, fx

from ...core import levels, wrappers
from .. import compiler_internals
from ..nodes import as_target, function_name
from . import loop_counters
from .mapped_writes import mapped_by_all

if TYPE_CHECKING:
    from ..compiler_internals import OutputGraph, Translator, Variable
    from ..loops.bodies import Body

_NODE_NAME = "rolled_loop"


class _Captured(NamedTuple):
    body: Body
    #: The values of the enclosing graph that the body reads.
    values: list[fx.Proxy]


class _Frame:
    """What is known about the loops of the frame that Dynamo is tracing."""

    def __init__(self) -> None:
        self.graphs: list[_Captured] = []
        #: How many of our loops, and how many of torch's, enclose the code that is being traced.
        self.ours = self.stocks = 0


def _frame(output: OutputGraph) -> _Frame:
    if "loops" not in vars(output):
        vars(output)["loops"] = _Frame()
    frame: _Frame = vars(output)["loops"]
    return frame


def is_in_loop(output: OutputGraph) -> bool:
    """Whether Dynamo is tracing a body, whose later steps may be mapped or differentiated."""
    return _frame(output).ours > 0


def for_inductor(module: fx.GraphModule) -> contextlib.AbstractContextManager[object]:
    """Returns the context in which the default back end compiles a graph, and so its loops."""
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    if all(function_name(node) != _NODE_NAME for graph in graphs for node in graph.nodes):
        return contextlib.nullcontext()
    from ..loops import programs

    return programs.compiling_with_inductor()


def _example(x: Tensor, skipped_dims: int) -> Tensor:
    """Returns an operand for tracing a step. A state that is shared at first may be mapped later."""
    empty = torch.empty(x.shape[skipped_dims:], dtype=x.dtype, device=x.device)
    return mapped_by_all(empty) if wrappers.is_inexact(x) or wrappers.mapping_levels(x) else empty


def _capture(tx: Translator, function: Variable, values: Variable, rows: Variable) -> Variable:
    from ..loops.bodies import Body

    examples = [
        compiler_internals.add_call(tx, as_target(_example), [x.as_proxy(), skipped_dims])
        for skipped_dims, group in enumerate((values, rows))
        for x in compiler_internals.items_of(group)
    ]
    frame = _frame(tx.output)
    frame.ours += 1
    try:
        module, captured, leaves, spec = compiler_internals.trace_body(tx, function, examples)
    finally:
        frame.ours -= 1
    if loop_counters.needs_a_view(module.graph):
        raise _refusal(
            "x[i] in a loop is a copy, and cannot share a write with x. Write x[i, j] = y"
        )
    frame.graphs.append(_Captured(Body(module), captured))
    return compiler_internals.tuple_variable(len(frame.graphs) - 1, leaves, spec)


def _call(tx: Translator, name: Variable, numbers: Variable, *operands: Variable) -> Variable:
    from ..loops import bodies

    graphs = [_frame(tx.output).graphs[number] for number in numbers.as_python_constant()]
    function = getattr(bodies, name.as_python_constant())
    target = as_target(functools.partial(function, [graph.body for graph in graphs]))
    target.__name__ = _NODE_NAME
    groups = [[x.as_proxy() for x in compiler_internals.items_of(group)] for group in operands]
    return compiler_internals.add_call(tx, target, [[graph.values for graph in graphs], *groups])


def _refusal(reason: str) -> Exception:
    return compiler_internals.graph_break_class()(f"Under a compiled transform, {reason}.")


def _refuse(tx: Translator, reason: Variable) -> Variable:
    raise _refusal(reason.as_python_constant())


def _as_number(tx: Translator, tensor: Variable) -> Variable:
    tensor.as_proxy().node.meta[loop_counters.IS_NUMBER] = True
    return tensor


#: The functions of `loops.traced_calls` whose calls are handled here, and not traced.
_HANDLERS: dict[str, Callable[..., Variable]] = {
    "capture": _capture,
    "call": _call,
    "as_number": _as_number,
    "refuse": _refuse,
}


def _handler(function: object) -> Callable[..., Variable] | None:
    if not isinstance(function, types.FunctionType) or function.__name__ not in _HANDLERS:
        return None
    return _HANDLERS[function.__name__] if function.__module__.endswith(".traced_calls") else None


def rolling_loops(call_function: Callable[..., object]) -> Callable[..., object]:
    """Decorates InstructionTranslatorBase.call_function, which gets every call that Dynamo traces.

    torch.compiler.substitute_in_graph would replace the functions outside transforms too, and no
    public function traces a body into a graph of its own.
    """

    @functools.wraps(call_function)
    def run(
        tx: Translator, callee: Variable, args: Sequence[Variable], kwargs: dict[str, Variable]
    ) -> object:
        if tx.output.export:
            return call_function(tx, callee, args, kwargs)
        frame, log = _frame(tx.output), tx.output.root_tx.speculation_log
        if frame.stocks and levels.depth() and not vars(log).get("has_transform_in_loop"):
            # The body of one of torch's loops has begun a transform, so the loop must be ours.
            log.clear()
            vars(log)["has_transform_in_loop"] = True
            raise compiler_internals.restart_of_frame("a transform in the body of a loop")
        function, given, options = compiler_internals.resolve_call(callee, args, kwargs)
        if handler := _handler(function):
            return tx.push(handler(tx, *args))
        if function is getattr and (frame.ours or frame.stocks):
            # Dynamo takes it for a write when functools.wraps reads these, as each transform does.
            if empty := compiler_internals.unset_attribute_of_function(*given[:2]):
                return tx.push(empty)
        if not (name := compiler_internals.control_flow_names().get(id(function))):
            return call_function(tx, callee, args, kwargs)
        if levels.depth() or frame.ours or vars(log).get("has_transform_in_loop"):
            from ..loops import traced_calls

            ours = getattr(traced_calls, name)
            return tx.push(compiler_internals.inline_call(tx, ours, given, options))
        frame.stocks += 1
        try:
            return call_function(tx, callee, args, kwargs)
        finally:
            frame.stocks -= 1

    return run


def with_loop_counters(get_fake_value: Callable[..., object]) -> Callable[..., object]:
    """Decorates Dynamo's get_fake_value, which runs each new node of a graph on fake tensors."""

    @functools.wraps(get_fake_value)
    def run(node: fx.Node, tx: Translator, *args: object, **kwargs: object) -> object:
        frame = _frame(tx.output)
        if (frame.ours or frame.graphs) and "example_value" not in node.meta:
            loop_counters.adjust(node, is_in_loop(tx.output))
        return get_fake_value(node, tx, *args, **kwargs)

    return run
