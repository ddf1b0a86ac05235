"""Has Dynamo trace scan, while_loop, cond and map as our rolled loops, where there is a transform.

torch's own operators for them have no rule for grad or jvp, and their vmap rules take few cases. A
forward_ad.dual_level counts as a transform, since they drop its tangents. A loop with no transform
around it or inside it is left to them. See NOTE [ Rolled loops ].
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from ...core import internals, levels, wrappers
from .. import compiler_internals
from ..nodes import as_target, function_name, tensors_of
from . import loop_counters
from .mapped_writes import LOOP_DEPTH, is_write, storage_of

if TYPE_CHECKING:
    from ..compiler_internals import OutputGraph, Translator, Variable
    from ..loops.bodies import Body

_NODE_NAME = "rolled_loop"
_IS_SEEN = "seen_for_counters"
_NO_VALUE = (
    "an int in the state of while_loop is a tensor, whose value cannot be read. Use it in "
    "arithmetic, or as an index, as in x[i] or x[i + torch.arange(3)]"
)
_NO_VIEW = "x[i] for a counter is a copy, and cannot share a write with x. Write x[i, j] = y"


class _Captured(NamedTuple):
    body: Body
    #: The values of the enclosing graph that the body reads.
    values: list[fx.Proxy]
    #: Which of the tensors that it returns stand for Python numbers.
    are_numbers: list[bool]


class _Frame:
    """What is known about the loops of the frame that Dynamo is tracing."""

    def __init__(self) -> None:
        self.graphs: list[_Captured] = []
        self.gathers = loop_counters.Gathers()
        #: The places in the code of torch's own loops that enclose what is being traced.
        self.stocks: list[object] = []
        #: Whether the user's code in the bodies so far may have asked for `requires_grad`.
        self.may_read_requires_grad = False


def _frame(output: OutputGraph) -> _Frame:
    if "loops" not in vars(output):
        vars(output)["loops"] = _Frame()
    frame: _Frame = vars(output)["loops"]
    return frame


def is_in_loop(output: OutputGraph) -> bool:
    """Whether Dynamo is tracing a body, whose later steps may be mapped or differentiated."""
    return bool(vars(output).get(LOOP_DEPTH))


def for_inductor(module: fx.GraphModule) -> contextlib.AbstractContextManager[object]:
    """Returns the context in which the default back end compiles a graph, and so its loops."""
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    if all(function_name(node) != _NODE_NAME for graph in graphs for node in graph.nodes):
        return contextlib.nullcontext()
    from ..loops import programs

    return programs.compiling_with_inductor()


def _example(x: Tensor, is_row: bool) -> Tensor:
    """Returns an operand for tracing a step. It is never a constant, which Dynamo would fold."""
    x = x.sum(0, dtype=x.dtype) if is_row else x
    return x.new_empty(x.shape) + x


_EXAMPLE = as_target(_example)


def _with_constant_floats(module: fx.GraphModule, captured: list[fx.Proxy]) -> list[fx.Proxy]:
    """Puts each captured Python float's value into a body, with a guard. Returns the others."""
    placeholders = module.graph.find_nodes(op="placeholder")[::-1]
    others, unused = [], []
    for proxy, node in zip(captured[::-1], placeholders, strict=False):
        value = node.meta["example_value"]
        if not isinstance(value, torch.SymFloat | torch.SymBool):
            others.append(proxy)
            continue
        if not value.node.has_hint():
            raise _refusal("a loop cannot capture a float that was read from a tensor")
        constant = float(value) if isinstance(value, torch.SymFloat) else bool(value)
        with module.graph.inserting_after(placeholders[0]):
            node.replace_all_uses_with(module.graph.call_function(type(constant), (constant,)))
        unused.append(node)
    for node in unused:
        module.graph.erase_node(node)
    return others[::-1]


def _state_gains_a_history(values: Variable, results: list[fx.Node]) -> bool:
    firsts = (x.as_proxy().node for x in compiler_internals.items_of(values))
    return any(
        wrappers.is_recorded(tensors_of(later)[0])
        and not wrappers.is_recorded(tensors_of(first)[0])
        for first, later in zip(firsts, results, strict=False)
    )


def _check_self_contained(graph: fx.Graph) -> None:
    """Refuses a body that uses more of a tensor from outside than its value."""
    outside = graph.find_nodes(op="placeholder")
    storages = {storage_of(node) for node in outside} - {None}
    for node in graph.nodes:
        if node.args and is_write(node) and storage_of(node.args[0]) in storages:
            raise _refusal(
                "the body of a loop or a branch writes into a tensor that it has not made. Write "
                "into a clone, and return that"
            )
        is_backward = function_name(node) in ("_autograd_grad", "grad")
        if is_backward and any(x in outside for x in internals.tree_leaves(node.args[1:2])):
            raise _refusal(
                "the body of a loop or a branch calls the pullback of a vjp from outside. Call vjp "
                "in the body: the part that no step changes is still computed only once"
            )


def _capture(tx: Translator, function: Variable, values: Variable, rows: Variable) -> Variable:
    from ..loops.bodies import Body

    frame, examples = _frame(tx.output), []
    for is_row, group in (False, values), (True, rows):
        for x in compiler_internals.items_of(group):
            examples.append(compiler_internals.add_call(tx, _EXAMPLE, [x.as_proxy(), is_row]))
            if loop_counters.is_number(x.as_proxy().node):
                _as_number(tx, examples[-1])
    vars(tx.output)[LOOP_DEPTH] = (depth := vars(tx.output).get(LOOP_DEPTH, 0)) + 1
    try:
        module, captured, leaves, spec = compiler_internals.trace_body(tx, function, examples)
    finally:
        vars(tx.output)[LOOP_DEPTH] = depth
    (output,) = module.graph.find_nodes(op="output")
    if frame.gathers.need_a_view(output):
        raise _refusal(_NO_VIEW)
    results = [
        x for x in internals.tree_leaves(output.args) if isinstance(x, fx.Node) and tensors_of(x)
    ]
    _check_self_contained(module.graph)
    if frame.may_read_requires_grad and _state_gains_a_history(values, results):
        raise _refusal(
            "the body of a loop cannot ask for requires_grad if the first state does not require "
            "a gradient and a later one does"
        )
    captured = _with_constant_floats(module, captured)
    frame.graphs.append(_Captured(Body(module), captured, [*map(loop_counters.is_number, results)]))
    return compiler_internals.tuple_variable(len(frame.graphs) - 1, leaves, spec)


def _call(tx: Translator, name: Variable, numbers: Variable, *operands: Variable) -> Variable:
    from ..loops import bodies

    graphs = [_frame(tx.output).graphs[number] for number in numbers.as_python_constant()]
    function = getattr(bodies, name.as_python_constant())
    target = as_target(functools.partial(function, [graph.body for graph in graphs]))
    target.__name__ = _NODE_NAME
    groups = [[x.as_proxy() for x in compiler_internals.items_of(group)] for group in operands]
    results = compiler_internals.add_call(tx, target, [[graph.values for graph in graphs], *groups])
    pairs = zip(compiler_internals.items_of(results), graphs[-1].are_numbers, strict=True)
    for result, is_number in pairs:
        if is_number and result.as_proxy().node.meta["example_value"].dim() == 0:
            _as_number(tx, result)
    return results


def _refusal(reason: str) -> Exception:
    return compiler_internals.graph_break_class()(f"Under a compiled transform, {reason}.")


def _refuse(tx: Translator, reason: Variable) -> Variable:
    raise _refusal(reason.as_python_constant())


def _as_number(tx: Translator, tensor: Variable) -> Variable:
    loop_counters.mark(tensor.as_proxy().node.meta["example_value"])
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


def _special_call(tx: Translator, function: object, args: list[Variable]) -> Variable | None:
    """Returns the result of a call that Dynamo cannot trace because of a loop, or else None."""
    if function is getattr and (is_in_loop(tx.output) or _frame(tx.output).stocks):
        # Dynamo takes it for a write when functools.wraps reads these, as each transform does.
        return compiler_internals.unset_attribute_of_function(*args[:2])
    if len(args) != 1 or not (stand_in := loop_counters.stand_in(function)):
        return None
    x = args[0].realize()
    if not compiler_internals.is_tensor_variable(x) or not loop_counters.is_number(
        x.as_proxy().node
    ):
        return None
    return _as_number(tx, compiler_internals.add_call(tx, stand_in, [x.as_proxy()]))


def _choices(tx: Translator) -> dict[object, bool]:
    """Returns, for loops with a transform only inside them, whether they are ours.

    Dynamo traces the frame again after each choice, and only its speculation log outlives that.
    """
    choices: dict[object, bool] = vars(tx.output.root_tx.speculation_log).setdefault("loops", {})
    return choices


def _choose(tx: Translator, place: object, is_ours: bool) -> None:
    """Restarts the frame with that choice. A loop that we have given back stays torch's."""
    if is_ours and place in _choices(tx):
        return
    _choices(tx)[place] = is_ours
    tx.output.root_tx.speculation_log.clear()
    raise compiler_internals.restart_of_frame("a transform in the body of a loop")


def _trace_ours(
    tx: Translator, name: str, args: list[Variable], kwargs: dict[str, Variable], place: object
) -> Variable:
    """`place` is given if no transform is around the loop, so that torch may take it back."""
    from ..loops import traced_calls

    name = "outermost_while_loop" if place and name == "while_loop" else name
    try:
        return compiler_internals.inline_call(tx, getattr(traced_calls, name), args, kwargs)
    except Exception as error:
        if place and not _is_restart(error):
            _choose(tx, place, is_ours=False)
        raise


def _is_restart(error: Exception) -> bool:
    return isinstance(error, type(compiler_internals.restart_of_frame("")))


def _transforms() -> list[levels.Level]:
    """Returns the running transforms but functionalize, for which torch's loops have a rule."""
    return [level for level in levels.stack() if level.kind != levels.FUNCTIONALIZE]


def _push(tx: Any, result: Variable) -> object:
    """Ends a call as call_function does: its result goes on Dynamo's stack."""
    return tx.push(result)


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
        frame = _frame(tx.output)
        if frame.stocks and _transforms():
            # The body of one of torch's loops has begun a transform, so the loop should be ours.
            _choose(tx, frame.stocks[0], is_ours=True)
        function, given, options = compiler_internals.resolve_call(callee, args, kwargs)
        if handler := _handler(function):
            return _push(tx, handler(tx, *args))
        has_loops = is_in_loop(tx.output) or frame.stocks or frame.graphs
        if has_loops and (result := _special_call(tx, function, given)):
            return _push(tx, result)
        if not (name := compiler_internals.control_flow_names().get(id(function))):
            return call_function(tx, callee, args, kwargs)
        if not compiler_internals.HAS_LOOPS_IN_CPP:
            # Of these, an older release compiles only cond, and only under vmap.
            if any(name != "cond" or level.kind != levels.VMAP for level in _transforms()):
                raise _refusal(f"{name} needs torch 2.13 or later. Leave out fullgraph=True")
            return call_function(tx, callee, args, kwargs)
        place = tx.f_code, tx.instruction_pointer
        is_inside = bool(_transforms() or is_in_loop(tx.output) or internals.has_dual_level())
        if is_inside or _choices(tx).get(place):
            return _push(tx, _trace_ours(tx, name, given, options, None if is_inside else place))
        frame.stocks.append(place)
        try:
            return call_function(tx, callee, args, kwargs)
        finally:
            frame.stocks.pop()

    return run


def _mentions_requires_grad(tx: Translator) -> bool:
    """Whether the function that is being traced is the user's, and has that name in its code.

    Dynamo reads `x.requires_grad` without adding a node, so the name is the only sign of a read.
    """
    # With a default device, each call of torch passes through frames of these modules.
    while tx.f_globals.get("__name__") in ("torch._tensor", "torch.utils._device") and tx.parent:
        tx = tx.parent
    is_users = not tx.f_globals.get("__name__", "").startswith("torch.")
    return is_users and "requires_grad" in tx.f_code.co_names


def with_loop_counters(get_fake_value: Callable[..., object]) -> Callable[..., object]:
    """Decorates Dynamo's get_fake_value, which runs each new node of a graph on fake tensors."""

    @functools.wraps(get_fake_value)
    def run(node: fx.Node, tx: Translator, *args: object, **kwargs: object) -> object:
        frame, in_loop = _frame(tx.output), is_in_loop(tx.output)
        if not (in_loop or frame.graphs) or "example_value" in node.meta or _IS_SEEN in node.meta:
            return get_fake_value(node, tx, *args, **kwargs)
        node.meta[_IS_SEEN], has_number = (
            True,
            any(map(loop_counters.is_number, node.all_input_nodes)),
        )
        frame.may_read_requires_grad |= in_loop and _mentions_requires_grad(tx)
        if loop_counters.has_window(node):
            raise _refusal(_NO_VALUE)
        is_number = loop_counters.adjust(node, in_loop)
        if frame.gathers.need_a_view(node):
            raise _refusal(_NO_VIEW)
        try:
            value: Any = get_fake_value(node, tx, *args, **kwargs)
        except Exception as error:
            if not has_number or _is_restart(error):
                raise
            raise _refusal(f"{_NO_VALUE}. The call failed with: {error}") from error
        if is_number:
            loop_counters.mark(value)
        frame.gathers.add(node, value)
        return value

    return run
