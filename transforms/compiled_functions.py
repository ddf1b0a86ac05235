"""An autograd.Function that Dynamo meets under a transform.

Dynamo would follow its forward, and so lose its jvp, its vmap and often its backward. It goes into
the graph as one call instead, which runs as it does in eager when the graph is traced.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import levels

_LITERAL = bool, int, float, complex, str, type(None), torch.dtype, torch.device
_METHODS = "forward", "setup_context", "backward", "vjp", "jvp", "vmap"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def _is_torchs(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0] in ("torch", "builtins", "math") and (
        callable(value) or isinstance(value, ModuleType)
    )


def _reachable(value: Any, names: tuple[str, ...], seen: set[Any]) -> Iterator[Any]:
    """The literals and tensors that code with those names could read through this value."""
    value = inspect.unwrap(getattr(value, "__func__", value)) if inspect.isroutine(value) else value
    if isinstance(value, (*_LITERAL, Tensor)):
        yield value
        return
    if (key := (id(value), names)) in seen or (
        _is_torchs(value) and not isinstance(value, torch.nn.Module)
    ):
        return
    seen.add(key)
    if isinstance(value, FunctionType):
        yield id(value.__code__)
        names = tuple(_names(value.__code__))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [*cells, value.__defaults__, *(value.__globals__.get(name) for name in names)]
    elif isinstance(value, list | tuple | dict):
        parts = list(value.values() if isinstance(value, dict) else value)
    else:
        parts = [inspect.getattr_static(value, name, None) for name in names]
        parts += [getattr(value, name, None) for name in ("_parameters", "_buffers", "_modules")]
    for part in parts:
        yield from _reachable(part, names, seen)


class _Captured:
    """What the Function reads besides its arguments. A guard compares `text` before each call."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def values(self) -> list[Any]:
        seen: set[Any] = set()
        return [x for name in _METHODS for x in _reachable(getattr(self.function, name), (), seen)]

    @property
    def text(self) -> str:
        return repr([None if isinstance(x, Tensor) else x for x in self.values()])


def as_one_call(call_apply: Callable[..., Any]) -> Callable[..., Any]:
    """AutogradFunctionVariable.call_apply."""

    @functools.wraps(call_apply)
    def run(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        from torch._dynamo import exc, guards, source, variables
        from torch._dynamo.variables.builder import wrap_fx_proxy
        from torch._dynamo.variables.tensor import SymNodeVariable

        function, kinds = variable.fn_cls, {level.kind for level in levels.stack()}
        if not kinds and forward_ad._current_level < 0:
            return call_apply(variable, tx, args, kwargs)
        given = [x.realize() for x in args]
        tensors = [
            x.as_proxy().node.meta["example_value"]
            for x in given
            if isinstance(x, variables.TensorVariable)
        ]
        is_recorded = torch.is_grad_enabled() and any(map(levels.is_recorded, tensors))
        has_rule = function.vmap is not torch.autograd.Function.vmap
        if forward_ad._current_level < 0 and not is_recorded and not has_rule:
            return call_apply(variable, tx, args, kwargs)
        captured = _Captured(function)
        is_simple = all(
            isinstance(x, variables.TensorVariable | SymNodeVariable)
            or (
                x.is_python_constant()
                and all(
                    isinstance(leaf, _LITERAL)
                    for leaf in torch.utils._pytree.tree_leaves(x.as_python_constant())
                )
            )
            for x in given
        )
        if kwargs or not is_simple or any(isinstance(x, Tensor) for x in captured.values()):
            if (
                kinds == {levels.GRAD}
                and len(levels.stack()) == 1
                and forward_ad._current_level < 0
            ):
                return call_apply(variable, tx, args, kwargs)
            raise exc.Unsupported(
                f"Under a transform, {function.__name__} is compiled only if its arguments are "
                "tensors and literals, and it captures no tensor."
            )
        name = tx.output.install_global_by_id("__captured", captured)
        text = source.AttrSource(source.GlobalSource(name), "text")
        guards.install_guard(text.make_guard(guards.GuardBuilder.EQUALS_MATCH))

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
