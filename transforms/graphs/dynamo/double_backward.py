"""Makes a second derivative through compiled code right, or makes it raise.

AOTAutograd compiles a backward pass that cannot be differentiated, and treats the intermediate
tensors that it saves as constants. So a graph that ends at a call of autograd with
`create_graph=True`, as in a loss on forces, is not compiled. Where that call cannot be seen in
time, as when it is outside the compiled function, differentiating its result raises.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx
from torch.autograd.function import FunctionCtx

from ...core import internals, tracing, wrappers
from .. import compiler_internals
from ..nodes import function_name, tensors_of

if TYPE_CHECKING:
    from ..compiler_internals import OutputGraph, Translator, Variable

_MESSAGE = (
    "torch.compile does not support double backward: a gradient that was taken with "
    "create_graph=True through a compiled graph is being differentiated. Call autograd.grad in the "
    "same compiled function, with no graph break before it, or use torch.func.grad there, or do "
    "not compile that part."
)

_PIECEWISE_LINEAR = {
    *("abs", "add", "amax", "amin", "cat", "clamp", "clone", "contiguous", "expand", "flatten"),
    *("float", "gather", "getitem", "l1_loss", "leaky_relu", "max", "maximum", "mean", "min"),
    *("minimum", "neg", "permute", "relu", "reshape", "rsub", "squeeze", "stack", "sub", "sum"),
    *("t", "to", "transpose", "unsqueeze", "view", "where"),
}
#: These are linear as long as only one operand needs a gradient.
_PRODUCTS = {"bmm", "conv1d", "conv2d", "dot", "einsum", "linear", "matmul", "mm", "mul", "mv"}

#: Whether the graph that this thread is compiling is known to have a second derivative of zero.
_is_compiling_linear = contextvars.ContextVar("is_compiling_linear", default=False)


@compiler_internals.without_dynamo
def refusing_derivatives(
    results: Sequence[object], inputs: Sequence[Tensor], why: str
) -> list[object]:
    """Returns the same values. Differentiating them in any of the inputs raises `why`."""
    failing = internals.tree_leaves(compiler_internals.with_failing_backward(inputs, why))[0]
    # The sum of no elements is zero even if the input holds NaN, and it keeps the failing node.
    zero = failing.reshape(-1)[:0].sum().real.cpu()

    def tied(x: object) -> object:
        if isinstance(x, Tensor) and wrappers.is_inexact(x) and x.layout == torch.strided:
            return x - zero.to(x.dtype)
        return x

    return list(map(tied, results))


@compiler_internals.without_dynamo
def _holds_tensors(ctx: FunctionCtx) -> bool:
    in_attributes = any(isinstance(x, Tensor) for x in internals.tree_leaves(vars(ctx)))
    return in_attributes or compiler_internals.has_saved_tensors(ctx)


def _requires_grad(node: fx.Node) -> bool:
    return any(x.requires_grad for x in tensors_of(node))


def _is_piecewise_linear(node: fx.Node) -> bool:
    """Returns whether a node of Dynamo's graph is known to have a second derivative of zero."""
    if node.op in ("placeholder", "get_attr", "output"):
        return True
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), operands.append)
    varying = [*filter(_requires_grad, operands)]
    # A node that returns no tensor, such as setitem, may have written a varying operand somewhere.
    if not _requires_grad(node) and (tensors_of(node) or not varying):
        return True
    package = str(getattr(node.target, "__module__", None)).partition(".")[0]
    is_torchs = node.op == "call_method" or package in ("torch", "_operator")
    if not is_torchs or any(x.is_complex() for y in varying for x in tensors_of(y)):
        return False
    name = function_name(node) or node.target
    if name in ("div", "truediv"):
        return varying == [*node.args[:1]]
    return name in _PIECEWISE_LINEAR or (name in _PRODUCTS and len(varying) == 1)


def refusing_double_backward(post_compile: Callable[..., object]) -> Callable[..., object]:
    """Decorates RuntimeWrapper.post_compile, which is given each Function that AOTAutograd makes.

    Stock raises only for those inputs that the Function happens to save, and gives zero for others.
    Zero is right for a piecewise linear graph, such as a hinge loss, so that is left as it is. No
    back end or pass is shown that Function.
    """

    def refusing(backward: Callable[..., Sequence[object]]) -> Callable[..., Sequence[object]]:
        @functools.wraps(backward)
        def run(ctx: FunctionCtx, *cotangents: object) -> Sequence[object]:
            if not torch.is_grad_enabled():
                return backward(ctx, *cotangents)
            # A backward pass that reads no saved tensor does not depend on the inputs.
            is_linear = not _holds_tensors(ctx)
            gradients = backward(ctx, *cotangents)
            if is_linear or not (inputs := torch.ops._vmap.running_node_inputs()):
                return gradients
            return tuple(refusing_derivatives(gradients, inputs, _MESSAGE))

        # Dynamo would try to compile this frame whenever a compiled function calls backward().
        compiler_internals.skip_frames_of(run.__code__)  # type: ignore[attr-defined]
        return run

    @functools.wraps(post_compile)
    def run(wrapper: object, compiled: object, *args: object, **kwargs: object) -> object:
        function = getattr(compiled, "__self__", None)
        is_function = isinstance(function, type) and issubclass(function, torch.autograd.Function)
        if is_function and not _is_compiling_linear.get():
            function.backward = staticmethod(refusing(function.backward))  # type: ignore[union-attr]
        return post_compile(wrapper, compiled, *args, **kwargs)

    return run


def _create_graph_argument(
    callee: Variable, args: Sequence[Variable], kwargs: dict[str, Variable]
) -> Variable | None:
    """Returns the `create_graph` argument, if the call runs autograd's engine and passes one."""
    value = getattr(callee, "value", None)
    if value is torch.autograd.grad:
        place = 4
    elif value is torch.autograd.backward or value is Tensor.backward:
        place = 3
    elif getattr(callee, "name", None) == "backward":
        place = 2
    else:
        return None
    return args[place] if place < len(args) else kwargs.get("create_graph")


def _create_graph_arguments(output: OutputGraph) -> list[Variable]:
    """Returns the `create_graph` arguments of the calls that have broken this frame's graph.

    Dynamo traces the frame again after a graph break, and only its speculation log outlives that.
    """
    log = vars(output.root_tx.speculation_log)
    arguments: list[Variable] = log.setdefault("create_graph_arguments", [])
    return arguments


def is_differentiated_twice(output: OutputGraph) -> bool:
    """Returns whether the graph that is being built ends at a call with create_graph=True."""
    arguments = _create_graph_arguments(output)
    return any(not x.is_python_constant() or x.as_python_constant() for x in arguments)


def noticing_create_graph(call_function: Callable[..., object]) -> Callable[..., object]:
    """Decorates InstructionTranslatorBase.call_function, to note a graph break at autograd.grad.

    A back end is told where its graph was broken, but not the arguments of that call.
    """

    @functools.wraps(call_function)
    def run(
        tx: Translator, callee: Variable, args: Sequence[Variable], kwargs: dict[str, Variable]
    ) -> object:
        try:
            with tracing.deeper_stack() if tx is tx.output.root_tx else contextlib.nullcontext():
                return call_function(tx, callee, args, kwargs)
        except compiler_internals.graph_break_class():
            was_known = is_differentiated_twice(tx.output)
            if (argument := _create_graph_argument(callee, args, kwargs)) is not None:
                _create_graph_arguments(tx.output).append(argument.realize())
            if was_known or not is_differentiated_twice(tx.output) or tx.output.root_tx.one_graph:
                raise
        # Custom Functions are traced in another way from now on, so the log no longer applies.
        tx.output.root_tx.speculation_log.clear()
        raise compiler_internals.restart_of_frame("create_graph=True")

    return run


def eager_for_double_backward(call_backend: Callable[..., object]) -> Callable[..., object]:
    """Decorates OutputGraph.call_user_compiler, so that no back end compiles such a graph."""

    @functools.wraps(call_backend)
    def run(output: OutputGraph, module: fx.GraphModule, *args: object, **kwargs: object) -> object:
        # `create_graph=self.training` needs one graph for training and another for evaluation.
        for argument in _create_graph_arguments(output):
            if argument.is_python_constant():
                compiler_internals.guard_constant(argument)
        if is_differentiated_twice(output):
            return module.forward
        token = _is_compiling_linear.set(all(map(_is_piecewise_linear, module.graph.nodes)))
        try:
            return call_backend(output, module, *args, **kwargs)
        finally:
            _is_compiling_linear.reset(token)

    return run
