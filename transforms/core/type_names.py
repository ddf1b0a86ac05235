"""Names for the types that many modules share."""

from collections.abc import Callable
from typing import Any

#: A function of torch or of the user, whatever its signature.
Function = Callable[..., Any]
#: Nested tuples, lists, dicts and other registered containers, or a single leaf.
PyTree = Any
#: The positional and the keyword arguments of a call that is passed on.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
