"""Tells torch's own functions from those that a library has monkeypatched in.

A shortcut that skips a function, or a tape that calls it again, relies on knowing what it does.
"""

import operator
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)

#: contextlib makes a function of each of torch's context managers.
_PACKAGES = "torch", "torch_batchrules", "contextlib"
_WRITTEN_IN_C = BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType


def with_wrapped(function: object) -> Iterator[object]:
    """Yields the function, and then each one that it wraps by functools.wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _module_of(function: object) -> str:
    """Names the function's real module. functools.wraps copies `__module__`, but not globals."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    if isinstance(function, _WRITTEN_IN_C):
        return str(getattr(function, "__objclass__", function).__module__)
    return ""


def is_stock(function: object) -> bool:
    """Whether the function, and each one that it wraps, is part of torch or of the overlay."""
    return all(_module_of(f).partition(".")[0] in _PACKAGES for f in with_wrapped(function))


class Watched:
    """Tells whether some functions of a module are still torch's own. Missing names are ignored."""

    def __init__(self, module: ModuleType, names: str) -> None:
        self._namespace = vars(module)
        self._read = operator.itemgetter(*(name for name in names.split() if name in vars(module)))
        self._known_as_stock: tuple[object, ...] = ()

    def are_stock(self) -> bool:
        functions = self._read(self._namespace)
        if functions == self._known_as_stock:
            return True
        if all_stock := all(map(is_stock, functions)):
            self._known_as_stock = functions
        return all_stock
