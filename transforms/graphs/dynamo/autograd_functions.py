"""Keeps the rules of a custom autograd.Function when Dynamo meets it under a transform.

Dynamo would trace its forward, and so lose its jvp, its vmap and often its backward. The Function
goes into the graph as one call instead, which runs as it does in eager when the graph is traced.
Dynamo then never sees what its methods read, so `captured_state` describes that for a guard. A
Function that cannot be described breaks the graph, and runs eagerly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...core import internals, levels, wrappers
from .. import compiler_internals
from ..nodes import as_target, tensors_of
from . import control_flow
from .captured_state import Description, Unknown
from .double_backward import is_differentiated_twice, refusing_derivatives

if TYPE_CHECKING:
    from ..compiler_internals import OutputGraph, TensorVariable, Translator, Variable

_LITERALS = bool, int, float, complex, str, type(None), torch.dtype, torch.device


class _Guard:
    """Dynamo compares `text` with its first value before each call of the compiled code."""

    def __init__(self, function: type) -> None:
        # The first description keeps alive the objects that the text names by their id.
        self.function, self.first = function, Description(function)

    @property
    def text(self) -> str:
        try:
            return Description(self.function).text
        except Unknown:
            return ""


def _graph_break(function: type, reason: str) -> Exception:
    return compiler_internals.graph_break_class()(
        f"The autograd.Function {function.__name__} cannot be compiled under a transform, because "
        f"it {reason}. Pass what it needs as tensors and literals, or leave out fullgraph=True."
    )


def _is_tensor_or_literal(x: Variable) -> bool:
    if compiler_internals.is_tensor_variable(x) or compiler_internals.is_size_variable(x):
        return True
    return x.is_python_constant() and all(
        isinstance(leaf, _LITERALS) for leaf in internals.tree_leaves(x.as_python_constant())
    )


def _may_leave_to_dynamo(tx: Translator, tensors: list[TensorVariable]) -> bool:
    """Returns whether Dynamo's own tracing gives the right first derivative, and is the best way.

    That derivative cannot be differentiated again, so a graph break is better if it might be.
    """
    if control_flow.is_in_loop(tx.output):
        return False
    if [level.kind for level in levels.stack()] != [levels.GRAD] or internals.has_dual_level():
        return False
    inputs = (x for node in tx.output.placeholders for x in tensors_of(node))
    is_recorded_outside = any(x.requires_grad for x in inputs)
    # Dynamo does not learn that the argument of grad itself has come to require a gradient.
    traces_backward = any(variable.requires_grad for variable in tensors)
    return traces_backward and (tx.output.root_tx.one_graph or not is_recorded_outside)


def as_one_call(call_apply: Callable[..., Variable]) -> Callable[..., Variable]:
    """Decorates AutogradFunctionVariable.call_apply, by which Dynamo traces `Function.apply`.

    torch.compiler.allow_in_graph also makes one call of a Function, but it must be told of each
    class, applies outside transforms too, and guards nothing.
    """

    @functools.wraps(call_apply)
    def run(
        variable: compiler_internals.AutogradFunctionVariable,
        tx: Translator,
        args: Sequence[Variable],
        kwargs: dict[str, Variable],
    ) -> Variable:
        function, in_forward_mode = variable.fn_cls, internals.has_dual_level()
        # A loop's state may require a gradient only from the second step on.
        in_loop = control_flow.is_in_loop(tx.output)
        if not (levels.stack() or in_forward_mode or in_loop or is_differentiated_twice(tx.output)):
            return call_apply(variable, tx, args, kwargs)
        given = [x.realize() for x in args]
        parts = compiler_internals.variables_in((given, kwargs))
        tensors = [x for x in parts if compiler_internals.is_tensor_variable(x)]
        is_recorded = torch.is_grad_enabled() and (
            in_loop
            or any(wrappers.is_recorded(x.as_proxy().node.meta["example_value"]) for x in tensors)
        )
        has_vmap_rule = function.vmap is not torch.autograd.Function.vmap
        if not (in_forward_mode or is_recorded or has_vmap_rule):
            return call_apply(variable, tx, args, kwargs)
        try:
            guard = _Guard(function)
        except Unknown as error:
            raise _graph_break(function, f"{error}, which no guard can follow") from None
        fits_a_node = not kwargs and all(map(_is_tensor_or_literal, given))
        is_one_call = fits_a_node and not guard.first.has_tensors
        if not is_one_call and not _may_leave_to_dynamo(tx, tensors):
            reason = "captures a tensor, or takes other arguments than tensors and literals"
            raise _graph_break(function, reason)
        compiler_internals.guard_attribute(tx.output, guard, "text")
        if not is_one_call:
            vars(tx.output)["function_traced_by_dynamo"] = function.__name__
            return call_apply(variable, tx, args, kwargs)
        values = [x.as_python_constant() if x.is_python_constant() else x.as_proxy() for x in given]
        return compiler_internals.add_call(tx, as_target(function.apply), values)

    return run


def refusing_lost_derivatives(
    call_backend: Callable[..., Callable[..., Sequence[object]]],
) -> Callable[..., object]:
    """Decorates OutputGraph.call_user_compiler, for a graph in which Dynamo traced a backward.

    That backward runs under no_grad, so autograd outside would miss a part of a second derivative.
    This holds for every back end, and only the OutputGraph knows of it.
    """

    @functools.wraps(call_backend)
    def run(output: OutputGraph, *args: object, **kwargs: object) -> object:
        compiled = call_backend(output, *args, **kwargs)
        if output.export or not (name := vars(output).get("function_traced_by_dynamo")):
            return compiled
        why = (
            f"The result of a compiled grad through the autograd.Function {name} cannot be "
            "differentiated again. Give that Function only tensors and literals, let it capture no "
            "tensor, or do not compile it."
        )

        def refusing(*values: object) -> Sequence[object]:
            inputs = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
            results = compiled(*values)
            if not inputs or not torch.is_grad_enabled():
                return results
            return refusing_derivatives(results, inputs, why)

        return refusing

    return run
