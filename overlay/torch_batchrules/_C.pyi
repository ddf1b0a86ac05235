"""The extension module, whose source is in overlay/csrc/python/."""

from collections.abc import Callable
from types import GetSetDescriptorType, ModuleType, WrapperDescriptorType
from typing import TypeVar

from torch import Tensor

_T = TypeVar("_T")

def register_kernels(overrides: str, /) -> str:
    """Registers all kernels or none. entry_points.h has the format of the two strings."""

def has_cuda_kernels() -> bool: ...
def adopt_node_types(stock_types: ModuleType, /) -> None:
    """Gives each of our autograd nodes the Python type of the stock node that it derives from."""

def undiverted_copy(target: _T, /) -> _T:
    """Returns a copy that stays as it is. Raises TypeError if the target cannot be diverted."""

def divert_function(target: object, hook: Callable[..., object], only_sequences: bool, /) -> None:
    """Sends the calls of a built-in function to `hook` while a transform runs.

    With `only_sequences`, the hook gets only calls whose first argument is a list or a tuple.
    """

def divert_method(target: object, hook: Callable[..., object], only_sequences: bool, /) -> None:
    """Does the same for a method or a class method. The hook gets `self` first."""

def divert_attribute(
    target: GetSetDescriptorType,
    get: Callable[[Tensor], object],
    set: Callable[[Tensor, object], object],
    /,
) -> None: ...
def divert_indexing(target: WrapperDescriptorType, hook: Callable[..., object], /) -> None:
    """Diverts `__getitem__` or `__setitem__`, for an index that holds a tensor.

    A slice holds its start and its stop. The hook returns NotImplemented to leave a call to stock.
    """
