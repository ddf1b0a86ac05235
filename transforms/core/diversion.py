"""Decorators that send a function of torch to a handler while a torch.func transform is running.

torch's own files import this module before most of torch exists, so it begins by importing nothing
of ours.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def keep_signature(wrapper: Function, stock: Function) -> None:
    """Serves inspect.getfullargspec, which does not follow the link that functools.wraps makes."""
    vars(wrapper)["__signature__"] = inspect.signature(stock)


in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def in_transform_or_dual_level() -> bool:
    """Whether a transform is running, or a block of torch.autograd.forward_ad.dual_level."""
    from . import internals

    return in_transform() or internals.has_dual_level()


def under_transforms(
    handler: Function, when: Callable[[], bool] = in_transform
) -> Callable[[Function], Function]:
    """While `when()` holds, the decorated function calls `handler(stock, *args, **kwargs)`.

    `stock` is the undecorated function. A file that torch imports too early for the handler's
    module passes a function that imports the handler and calls it.
    """

    def decorate(stock: Function) -> Function:
        @functools.wraps(stock)
        def run(*args: Any, **kwargs: Any) -> Any:
            # Dynamo is asked first, or it would put the second call into its graph.
            if torch.compiler.is_dynamo_compiling() or not when():
                return stock(*args, **kwargs)
            return handler(stock, *args, **kwargs)

        # TorchScript compiles the undecorated function.
        vars(run)["__prepare_scriptable__"] = lambda: stock
        if hasattr(stock, "__objclass__"):
            # It is a method of Tensor's base class in C, and pickle must find it by its name.
            run.__module__, run.__qualname__ = "torch", f"Tensor.{stock.__name__}"
        elif inspect.isfunction(inspect.unwrap(stock)):
            keep_signature(run, stock)
        return run

    return decorate


def method_under_transforms(handler: Function) -> Callable[[Function], Function]:
    """Acts as `under_transforms`, on a method of a module that TorchScript may compile.

    TorchScript reads the undecorated source, but looks its names up in the globals of the function
    that the class holds. So that function is given the globals of the undecorated one. Here Dynamo
    traces the handler too.
    """

    def decorate(stock: Function) -> Function:
        def diverted(*args: Any, **kwargs: Any) -> Any:
            if torch._C._are_functorch_transforms_active():
                return handler(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            return diverted(*args, **kwargs)

        moved = types.FunctionType(run.__code__, stock.__globals__, closure=run.__closure__)
        keep_signature(moved, stock)
        return functools.wraps(stock)(moved)

    return decorate
