"""Every private name of torch's compilers and tracers that this package uses.

`core.internals` has all other private names. Importing Dynamo or Inductor takes seconds, and they
import our hooks in turn, so each function here imports what it needs when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeGuard, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

if TYPE_CHECKING:
    from torch import fx
    from torch._dynamo.output_graph import OutputGraph as OutputGraph
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import AutogradFunctionVariable as AutogradFunctionVariable
    from torch._dynamo.variables import TensorVariable as TensorVariable
    from torch._dynamo.variables import VariableTracker
    from torch._dynamo.variables.builder import VariableBuilder as VariableBuilder

    Translator: TypeAlias = InstructionTranslatorBase
    Variable: TypeAlias = VariableTracker

P = ParamSpec("P")
T = TypeVar("T")

#: The attributes in which a recurrent layer keeps the weights of its last call.
RNN_WEIGHT_CACHES = "_flat_weights", "_flat_weight_refs"

is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# Dynamo


def without_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """Does what torch.compiler.disable does, but imports Dynamo only at the first call."""
    return cast("Callable[P, T]", _disable_dynamo(function))


def skip_frames_of(code: CodeType) -> None:
    torch._dynamo.eval_frame.skip_code(code)


def graph_break_class() -> type[Exception]:
    return torch._dynamo.exc.Unsupported


def restart_of_frame(reason: str) -> Exception:
    return torch._dynamo.exc.RestartAnalysis(restart_reason=reason)


def allowing_rnn() -> AbstractContextManager[object]:
    patch: AbstractContextManager[object] = torch._dynamo.config.patch(allow_rnn=True)
    return patch


def is_tensor_variable(variable: Variable) -> TypeGuard[TensorVariable]:
    return isinstance(variable, torch._dynamo.variables.TensorVariable)


def is_size_variable(variable: Variable) -> bool:
    return isinstance(variable, torch._dynamo.variables.tensor.SymNodeVariable)


def variables_in(tree: object) -> list[Variable]:
    """Returns all of Dynamo's variables in a container, and those that they contain."""
    found: list[Variable] = []
    torch._dynamo.variables.VariableTracker.visit(lambda x: found.append(x.realize()), tree)
    return found


def add_call(tx: Translator, function: Callable[..., object], args: Sequence[object]) -> Variable:
    """Adds a call to Dynamo's graph, without tracing into it."""
    proxy = tx.output.create_proxy("call_function", function, tuple(args), {})
    return torch._dynamo.variables.builder.wrap_fx_proxy(tx, proxy)


def guard_dual_level() -> None:
    guards, source = torch._dynamo.guards, torch._dynamo.source.GlobalStateSource()
    guards.install_guard(source.make_guard(guards.GuardBuilder.DUAL_LEVEL))


def guard_constant(variable: Variable) -> None:
    guards = torch._dynamo.guards
    if variable.source:
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))


def guard_attribute(output: OutputGraph, owner: object, name: str) -> None:
    """Makes the compiled frame valid only while `owner.name` equals its present value."""
    guards, sources = torch._dynamo.guards, torch._dynamo.source
    as_global = sources.GlobalSource(output.install_global_by_id("__captured", owner))
    source = sources.AttrSource(as_global, name)
    guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def copy_placeholder(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Copies an input of Dynamo's graph, with its source, which is not in `meta`."""
    copy = graph.node_copy(node)
    vars(copy).update({k: v for k, v in vars(node).items() if k == "_dynamo_source"})
    return copy


# AOTAutograd and Inductor


def has_saved_tensors(ctx: Any) -> bool:
    """Answers without unpacking them, which a checkpoint allows only once."""
    return bool(ctx._raw_saved_tensors)


def with_failing_backward(tensors: Sequence[Tensor], message: str) -> Tensor | tuple[Tensor, ...]:
    """Returns the tensors again, behind an autograd node that raises when it runs."""
    node: Callable[..., Tensor] = torch._C._functions.DelayedError(message, len(tensors))
    return node(*tensors)


def inductor_decompositions() -> dict[Any, Callable[..., object]]:
    from torch._inductor.decomposition import decompositions

    return decompositions


def reinplaced_operators() -> Container[object]:
    """Returns the operators that Inductor may make write into their first argument."""
    from torch._inductor.fx_passes.reinplace import inplaceable_ops

    return inplaceable_ops


def add_clone(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Adds a clone, with its fake value, to the graph that Inductor is compiling."""
    from torch._inductor.fx_passes.reinplace import graph_call_function

    return cast("fx.Node", graph_call_function(graph, torch.ops.aten.clone.default, node))


# Tracing


def decomposition_of(op: torch._ops.OpOverload) -> Callable[..., object]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def evaluate_size(size: torch.SymInt, symbols: Mapping[Any, fx.Proxy]) -> object:
    """Computes a symbolic size from a proxy for each symbol."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(symbols), size.node.expr)


def python_dispatcher() -> AbstractContextManager[object]:
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def excluding(key: torch.DispatchKey) -> AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key))


def is_fake_tensor(value: object) -> TypeGuard[torch._subclasses.FakeTensor]:
    return isinstance(value, torch._subclasses.FakeTensor)


def is_tracers_tensor(tensor: Tensor) -> bool:
    from torch._subclasses.functional_tensor import FunctionalTensor

    return type(tensor) in (torch._subclasses.FakeTensor, FunctionalTensor)


def is_higher_order_operator(value: object) -> bool:
    return isinstance(value, torch._ops.HigherOrderOperator)


def is_operator(value: object) -> bool:
    """Returns whether it is an operator of any kind, or a method of Tensor that is written in C."""
    kinds = (
        torch._ops.OperatorBase,
        torch._ops.OpOverloadPacket,
        torch._library.custom_ops.CustomOpDef,
    )
    return isinstance(value, kinds) or getattr(value, "__objclass__", None) is torch._C.TensorBase
