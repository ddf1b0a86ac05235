"""Second derivatives through compiled code, as in a loss that calls autograd.grad.

AOTAutograd compiles a backward pass that cannot be differentiated, and treats the intermediate
tensors that it saves as constants. So a graph that ends at a call of autograd with
`create_graph=True` is not compiled. Where that call cannot be seen in time, as when it is outside
the compiled function, differentiating its result raises.
"""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._compile import _disable_dynamo

from ..core.internals import tree_leaves

Function = Callable[..., Any]

_MESSAGE = (
    "torch.compile does not support double backward: a gradient that was taken with "
    "create_graph=True through a compiled graph is being differentiated. Call autograd.grad in the "
    "same compiled function, with no graph break before it, or use torch.func.grad there, or do "
    "not compile that part."
)

_PIECEWISE_LINEAR = {
    *("abs", "add", "amax", "amin", "cat", "clamp", "clone", "contiguous", "expand", "flatten"),
    *("float", "gather", "getitem", "l1_loss", "leaky_relu", "max", "maximum", "mean", "min"),
    *("minimum", "neg", "permute", "relu", "reshape", "squeeze", "stack", "sub", "sum", "t", "to"),
    *("transpose", "unsqueeze", "view", "where"),
}
#: These are linear as long as only one operand needs a gradient.
_PRODUCTS = {"bmm", "conv1d", "conv2d", "dot", "einsum", "linear", "matmul", "mm", "mul", "mv"}

#: Whether the graph that this thread is compiling is known to have no second derivative.
_is_compiling_linear = contextvars.ContextVar("is_compiling_linear", default=False)


@_disable_dynamo
def refusing_derivatives(results: Sequence[Any], inputs: Sequence[Tensor], why: str) -> list[Any]:
    """Returns the same values. Differentiating them in any of the inputs raises `why`."""
    failing = torch._C._functions.DelayedError(why, len(inputs))(*inputs)
    zero = tree_leaves(failing)[0].reshape(-1)[:0].sum().real.cpu()

    def tied(x: Any) -> Any:
        is_inexact = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        return x - zero.to(x.dtype) if is_inexact and x.layout == torch.strided else x

    return list(map(tied, results))


@_disable_dynamo
def _holds_tensors(ctx: Any) -> bool:
    return any(isinstance(x, Tensor) for x in tree_leaves(vars(ctx)))


def _values(node: fx.Node) -> list[Any]:
    return tree_leaves(node.meta.get("example_value"))


def _needs_gradient(node: Any) -> bool:
    values = _values(node) if isinstance(node, fx.Node) else ()
    return any(isinstance(x, Tensor) and x.requires_grad for x in values)


def _is_piecewise_linear(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph is known to have no second derivative."""
    if node.op in ("placeholder", "get_attr", "output"):
        return True
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), operands.append)
    varying = [*filter(_needs_gradient, operands)]
    tensors = [x for x in _values(node) if isinstance(x, Tensor)]
    if not _needs_gradient(node) and (tensors or not varying):
        return True
    package = str(getattr(node.target, "__module__", None)).partition(".")[0]
    is_known = node.op == "call_method" or package in ("torch", "_operator")
    if not is_known or any(x.is_complex() for y in varying for x in _values(y)):
        return False
    name = getattr(node.target, "__name__", node.target)
    if name in ("div", "truediv"):
        return varying == [*node.args[:1]]
    return name in _PIECEWISE_LINEAR or (name in _PRODUCTS and len(varying) == 1)


def refusing_double_backward(post_compile: Function) -> Function:
    """Decorates RuntimeWrapper.post_compile, which is given each Function that AOTAutograd makes.

    Stock raises only for those inputs that the Function happens to save, and gives zero for others.
    Zero is right for a piecewise linear graph, such as a hinge loss, so that is left as it is.
    """

    def refusing(backward: Function) -> Function:
        @functools.wraps(backward)
        def run(ctx: Any, *cotangents: Any) -> Any:
            if not torch.is_grad_enabled():
                return backward(ctx, *cotangents)
            # A backward pass that reads no saved tensor does not depend on the inputs.
            is_linear = not ctx._raw_saved_tensors and not _holds_tensors(ctx)
            gradients = backward(ctx, *cotangents)
            if is_linear or not (inputs := torch.ops._vmap.running_node_inputs()):
                return gradients
            return tuple(refusing_derivatives(gradients, inputs, _MESSAGE))

        # Dynamo would try to compile this frame whenever a compiled function calls backward().
        torch._dynamo.eval_frame.skip_code(run.__code__)  # type: ignore[attr-defined]
        return run

    @functools.wraps(post_compile)
    def run(wrapper: Any, compiled: Function, *args: Any, **kwargs: Any) -> Any:
        function: Any = getattr(compiled, "__self__", None)
        is_function = isinstance(function, type) and issubclass(function, torch.autograd.Function)
        if is_function and not _is_compiling_linear.get():
            function.backward = staticmethod(refusing(function.backward))
        return post_compile(wrapper, compiled, *args, **kwargs)

    return run


def _create_graph_argument(callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns Dynamo's variable for that argument if the call runs autograd's engine, or None."""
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


def _ending_calls(output: Any) -> list[Any]:
    """Returns the `create_graph` arguments of the calls that have broken this frame's graph.

    Dynamo starts the frame again after a graph break, and only its log outlives that.
    """
    return vars(output.root_tx.speculation_log).setdefault("create_graph_arguments", [])  # type: ignore[no-any-return]


def noticing_create_graph(call_function: Function) -> Function:
    """Decorates InstructionTranslatorBase.call_function."""

    @functools.wraps(call_function)
    def run(tx: Any, callee: Any, args: Any, kwargs: Any) -> Any:
        try:
            return call_function(tx, callee, args, kwargs)
        except torch._dynamo.exc.Unsupported:
            was_known = is_differentiated_twice(tx.output)
            if (argument := _create_graph_argument(callee, args, kwargs)) is not None:
                _ending_calls(tx.output).append(argument.realize())
            if was_known or not is_differentiated_twice(tx.output) or tx.output.root_tx.one_graph:
                raise
        # Custom Functions are traced in another way from now on, so the log no longer applies.
        tx.output.root_tx.speculation_log.clear()
        raise torch._dynamo.exc.RestartAnalysis(restart_reason="create_graph=True")

    return run


def is_differentiated_twice(output: Any) -> bool:
    """Whether the graph that an OutputGraph is building ends at a call with create_graph=True."""
    return any(not x.is_python_constant() or x.as_python_constant() for x in _ending_calls(output))


def eager_for_double_backward(call_backend: Function) -> Function:
    """Decorates OutputGraph.call_user_compiler."""

    @functools.wraps(call_backend)
    def run(output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.guards import GuardBuilder, install_guard

        # `create_graph=self.training` needs one graph for training and another for evaluation.
        for argument in _ending_calls(output):
            if argument.source and argument.is_python_constant():
                install_guard(argument.source.make_guard(GuardBuilder.CONSTANT_MATCH))
        if is_differentiated_twice(output):
            return module.forward
        token = _is_compiling_linear.set(all(map(_is_piecewise_linear, module.graph.nodes)))
        try:
            return call_backend(output, module, *args, **kwargs)
        finally:
            _is_compiling_linear.reset(token)

    return run


def with_uncompiled_function(differentiate: Function) -> Function:
    """Decorates the functions of torch.autograd.functional.

    Inside a compiled function, Dynamo would compile the function that they are given.
    """
    uncompiled = _disable_dynamo(differentiate)
    is_first_order = differentiate.__name__ in ("jacobian", "vjp")
    place = list(inspect.signature(differentiate).parameters).index("create_graph")

    @functools.wraps(differentiate)
    def run(*args: Any, **kwargs: Any) -> Any:
        create_graph = args[place] if place < len(args) else kwargs.get("create_graph")
        if (is_first_order and not create_graph) or "torch._dynamo" not in sys.modules:
            return differentiate(*args, **kwargs)
        return uncompiled(*args, **kwargs)

    return run
