"""Lets a function of ours choose which part of it torch.compile compiles.

Dynamo compiles a function again for sizes 0 and 1, and for each length of a Python loop. A function
that cuts its batch into chunks avoids that, if it compiles only the work on one chunk.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from .type_names import Function

#: torch.compile, with the user's options.
Compiler = Callable[[Function], Function]

_ATTRIBUTE = "_compiled_form"


def register(function: Function, make: Callable[[Compiler], Function]) -> None:
    """Makes `torch.compile(function)` return `make(compiler)`."""
    if not torch.compiler.is_dynamo_compiling():
        # functools.wraps copies attributes to a user's wrapper, so this one names its owner.
        setattr(function, _ATTRIBUTE, (function, make))


def using_compiled_forms(compile: Function) -> Function:
    """Decorates torch.compile. Any function that has registered no form goes to it unchanged."""

    @functools.wraps(compile)
    def run(model: Any = None, **options: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and isinstance(model, types.FunctionType):
            owner, make = getattr(model, _ATTRIBUTE, (None, None))
            if make and owner is model:
                return make(lambda part: compile(part, **options))
        return compile(model, **options)

    return run
