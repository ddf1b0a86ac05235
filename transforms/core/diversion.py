"""Lets a function of torch have a handler for when a transform is running.

It imports nothing that imports those functions, and the handler's module only on first use.
"""

import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


@functools.cache
def handler(name: str) -> Function:
    """`name` is "module:function", in this package."""
    found: Function = pkgutil.resolve_name(f"{__name__.rsplit('.', 2)[0]}.{name}")
    return found


def under_transforms(name: str) -> Callable[[Function], Function]:
    """The handler gets the undecorated function, and then its arguments."""

    def decorate(usual: Function) -> Function:
        @functools.wraps(usual)
        def run(*args: Any, **kwargs: Any) -> Any:
            # In the other order Dynamo would put the question into its graph.
            if (
                torch.compiler.is_dynamo_compiling()
                or not torch._C._are_functorch_transforms_active()
            ):
                return usual(*args, **kwargs)
            return handler(name)(usual, *args, **kwargs)

        # TorchScript compiles the undecorated one.
        vars(run)["__prepare_scriptable__"] = lambda: usual
        return run

    return decorate


def method_under_transforms(name: str) -> Callable[[Function], Function]:
    """`under_transforms` for a method of a module that TorchScript may compile.

    TorchScript reads the undecorated source, but looks its names up in the globals of the function
    that the class holds. So that function is given the globals of the undecorated one.
    """

    def decorate(usual: Function) -> Function:
        diverted = under_transforms(name)(usual)

        def run(*args: Any, **kwargs: Any) -> Any:
            return diverted(*args, **kwargs)

        moved = types.FunctionType(run.__code__, usual.__globals__, closure=run.__closure__)
        return functools.wraps(usual)(moved)

    return decorate
