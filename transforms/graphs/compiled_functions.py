"""An autograd.Function that Dynamo meets under a transform.

Dynamo would follow its forward, and so lose its jvp, its vmap and often its backward. It goes into
the graph as one call instead, which runs as it does in eager when the graph is traced. Dynamo then
never sees what its methods read, so `captured_state` describes that for a guard. A Function that
cannot be described breaks the graph, and runs eagerly.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..core import internals, levels, wrappers
from ..core.internals import tree_leaves
from .captured_state import Description, Unknown
from .double_backward import is_differentiated_twice, refusing_derivatives

Function = Callable[..., Any]

_LITERALS = bool, int, float, complex, str, type(None), torch.dtype, torch.device


class _Guard:
    """Dynamo compares `text` with its first value before each call of the compiled code."""

    def __init__(self, function: type) -> None:
        self.function, self.traced = function, Description(function)

    @property
    def text(self) -> str:
        try:
            return Description(self.function).text
        except Unknown:
            return ""

    def install(self, output: Any) -> None:
        from torch._dynamo import guards, source

        name = output.install_global_by_id("__captured", self)
        text = source.AttrSource(source.GlobalSource(name), "text")
        guards.install_guard(text.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def _graph_break(function: type, reason: str) -> Exception:
    return torch._dynamo.exc.Unsupported(
        f"The autograd.Function {function.__name__} cannot be compiled under a transform, because "
        f"it {reason}. Pass what it needs as tensors and literals, or leave out fullgraph=True."
    )


def _is_tensor_or_literal(variable: Any) -> bool:
    from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable

    return isinstance(variable, TensorVariable | SymNodeVariable) or (
        variable.is_python_constant()
        and all(isinstance(x, _LITERALS) for x in tree_leaves(variable.as_python_constant()))
    )


def _dynamo_keeps_backward(tx: Any, tensors: list[Any]) -> bool:
    """Whether Dynamo's own handling gives the right first derivative, and is the best there is.

    That derivative cannot be differentiated again, so a graph break is better if it might be.
    """
    if [level.kind for level in levels.stack()] != [levels.GRAD] or internals.has_dual_level():
        return False
    inputs = (node.meta.get("example_value") for node in tx.output.placeholders)
    is_recorded_outside = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    # Dynamo does not learn that the argument of grad itself has come to require a gradient.
    is_seen = any(variable.requires_grad for variable in tensors)
    return is_seen and (tx.output.root_tx.one_graph or not is_recorded_outside)


def as_one_call(call_apply: Function) -> Function:
    """Decorates AutogradFunctionVariable.call_apply."""

    @functools.wraps(call_apply)
    def run(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        from torch._dynamo.variables import TensorVariable, VariableTracker
        from torch._dynamo.variables.builder import wrap_fx_proxy

        function, in_forward_mode = variable.fn_cls, internals.has_dual_level()
        if not (levels.stack() or in_forward_mode or is_differentiated_twice(tx.output)):
            return call_apply(variable, tx, args, kwargs)
        given = [x.realize() for x in args]
        parts: list[Any] = []
        VariableTracker.visit(lambda x: parts.append(x.realize()), (given, kwargs))
        tensors = [x for x in parts if isinstance(x, TensorVariable)]
        is_recorded = torch.is_grad_enabled() and any(
            wrappers.is_recorded(x.as_proxy().node.meta["example_value"]) for x in tensors
        )
        has_rule = function.vmap is not torch.autograd.Function.vmap
        if not (in_forward_mode or is_recorded or has_rule):
            return call_apply(variable, tx, args, kwargs)
        try:
            guard = _Guard(function)
        except Unknown as error:
            raise _graph_break(function, f"{error}, which no guard can follow") from None
        if kwargs or guard.traced.has_tensors or not all(map(_is_tensor_or_literal, given)):
            if not _dynamo_keeps_backward(tx, tensors):
                reason = "captures a tensor, or takes other arguments than tensors and literals"
                raise _graph_break(function, reason)
            guard.install(tx.output)
            tx.output.function_traced_by_dynamo = function.__name__
            return call_apply(variable, tx, args, kwargs)
        guard.install(tx.output)

        def apply_function(*values: Any) -> Any:
            return function.apply(*values)

        # fx looks a function of torch's up by its name.
        apply_function.__module__ = "__main__"
        proxies = tuple(
            x.as_python_constant() if x.is_python_constant() else x.as_proxy() for x in given
        )
        return wrap_fx_proxy(
            tx, tx.output.create_proxy("call_function", apply_function, proxies, {})
        )

    return run


def refusing_lost_derivatives(call_backend: Function) -> Function:
    """Decorates OutputGraph.call_user_compiler.

    A backward that Dynamo has traced runs without gradients, so autograd outside would miss a part.
    """

    @functools.wraps(call_backend)
    def run(output: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        compiled = call_backend(output, module, *args, **kwargs)
        if output.export or not (name := getattr(output, "function_traced_by_dynamo", None)):
            return compiled
        why = (
            f"The result of a compiled grad through the autograd.Function {name} cannot be "
            "differentiated again. Give that Function only tensors and literals, let it capture no "
            "tensor, or do not compile it."
        )

        def refusing(*values: Any) -> Any:
            inputs = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
            results = compiled(*values)
            if not inputs or not torch.is_grad_enabled():
                return results
            return refusing_derivatives(results, inputs, why)

        return refusing

    return run
