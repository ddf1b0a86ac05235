"""Tells whether the running code is being traced into a graph, and so has no values to read.

Code that Dynamo itself may trace asks torch.compiler.is_dynamo_compiling(), which Dynamo replaces
by a constant. All other code asks here.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import internals

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_being_compiled() -> bool:
    """Whether torch.compile or torch.export is tracing on this thread.

    They keep only the operators, so what a handler does in Python would be lost.
    torch.compiler.is_compiling() alone is also true while another thread compiles.
    """
    if torch.compiler.is_dynamo_compiling() or internals.has_compile_context():
        return True
    return torch.compiler.is_compiling() and (
        internals.has_tracing_context() or internals.has_fake_mode()
    )


def is_traced() -> bool:
    """Whether any tracer is running: a compiler, make_fx or a FakeTensorMode."""
    return is_being_compiled() or internals.has_fake_mode() or internals.has_proxy_mode()


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values."""
    while internals.is_batchedtensor(tensor) or internals.is_gradtrackingtensor(tensor):
        tensor = internals.get_unwrapped(tensor)
    return not (tensor.is_meta or is_traced() or internals.is_fake(tensor))


def run_while_tracing(function: _Function) -> _Function:
    """Does what torch.compiler.assume_constant_result does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@contextlib.contextmanager
def deeper_stack() -> Iterator[None]:
    """Raises Python's recursion limit while Dynamo traces a call, which it does under its own lock.

    Dynamo needs a dozen frames for each that it inlines. Our hooks add to both, so without this
    four nested transforms, or a deep model that stock can trace, would exceed the limit.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(min(3 * limit, 2**31 - 1))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
