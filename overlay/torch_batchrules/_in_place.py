"""Hooks a Python function by replacing its code, so that it stays the object that it was.

Dynamo knows many functions by identity. And a library may have imported a function under another
name, wrapped it, or kept a bound method such as `Function.apply`. All of those reach the hook.

The new code has the parameters, the closure and the source position of the old. So `inspect`,
`help`, pickle and TorchScript see the function that they saw before.
"""

import functools
import inspect
import re
from collections.abc import Callable
from inspect import Parameter, Signature
from types import CodeType, FunctionType
from typing import Any

from . import _hooked

Function = Callable[..., Any]

_NAMESPACE = "_torch_batchrules"


def copy_of(function: FunctionType) -> FunctionType:
    """Returns a function that goes on doing what this one does now."""
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__dict__"):
        value = getattr(function, name)
        setattr(copy, name, dict(value) if name == "__dict__" else value)
    return copy


def _arguments(parameters: list[Parameter]) -> str:
    """Returns the text that passes the parameters on as most callers would: options by keyword."""
    takes_more = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    texts = []
    for p in parameters:
        is_option = p.kind == p.POSITIONAL_OR_KEYWORD and p.default is not p.empty
        if p.kind == p.KEYWORD_ONLY or (is_option and not takes_more):
            texts.append(f"{p.name}={p.name}")
        else:
            texts.append(str(Parameter(p.name, p.kind)))
    return ", ".join(texts)


def _forwarding_code(old: CodeType, parameters: list[Parameter], callee: str) -> CodeType:
    """Compiles the code of a function that hands all its arguments to the expression `callee`."""
    signature = Signature([Parameter(p.name, p.kind) for p in parameters])
    # A function cannot change its closure, so the new code must have the same free variables.
    cells = ", ".join(old.co_freevars)
    declaration = f"nonlocal {cells}; " if cells else ""
    source = (
        f"def outer({cells}):\n"
        f"    def inner{signature}: {declaration}return {callee}({_arguments(parameters)})"
    )
    code = compile(source, old.co_filename, "exec")
    for _ in ("outer", "inner"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    # Dynamo skips or traces a function by its file, and `inspect` finds the source by its line.
    return code.replace(
        co_name=old.co_name, co_qualname=old.co_qualname, co_firstlineno=old.co_firstlineno
    )


def _publish(target: str, role: str, function: Function) -> str:
    """Returns the expression by which forwarding code finds the function."""
    name = re.sub(r"\W", "_", f"{role}_{target}")
    setattr(_hooked, name, function)
    return f"{_NAMESPACE}.{name}"


def prepare(
    target: str,
    function: FunctionType,
    hook: Function,
    bypass: tuple[Callable[[], bool], Function] | None,
    options: dict[str, object],
) -> Callable[[], None]:
    """Returns the step that makes `function` call `hook`. Until that runs, torch is unchanged.

    `bypass` is a condition for calling the hook, and the function that gets the other calls.
    `options` are the keyword-only parameters that the hook adds, with their defaults.
    """
    # A bare copy has no `__wrapped__` or `__signature__` to hide the parameters of the code.
    bare = copy_of(function)
    vars(bare).clear()
    parameters = dict(inspect.signature(bare).parameters)
    added = {name: default for name, default in options.items() if name not in parameters}
    parameters |= {name: Parameter(name, Parameter.KEYWORD_ONLY) for name in added}
    # A hook makes parameters positional-only so that **kwargs, meant for the user's function, can
    # have the same names.
    for name in list(parameters)[: hook.__code__.co_posonlyargcount]:
        parameters[name] = Parameter(name, Parameter.POSITIONAL_ONLY)

    callee = _publish(target, "hook", hook)
    if bypass:
        when, stock = _publish(target, "when", bypass[0]), _publish(target, "stock", bypass[1])
        callee = f"({callee} if {when}() else {stock})"
    in_order = sorted(parameters.values(), key=lambda p: p.kind)
    code = _forwarding_code(function.__code__, in_order, callee)

    def install() -> None:
        function.__globals__[_NAMESPACE] = _hooked
        if added:
            function.__kwdefaults__ = (function.__kwdefaults__ or {}) | added
        vars(function).update({k: v for k, v in vars(hook).items() if k != "__wrapped__"})
        function.__code__ = code

    return install
