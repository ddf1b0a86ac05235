"""A fast path of functional_call under a transform, for a filter or a cell that calls it each step.

torch walks the module several times in each call, to find tied weights and each given name. This
walks it once. It takes only ordinary modules without ties, and leaves every error to torch.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ..core import internals
from ..core.stock_functions import Watched

Module = torch.nn.Module
#: For each given weight: its full name, its module, and its name in that.
Places = list[tuple[str, Module, str]]

#: Tests turn it off, to compare it with torch's code.
enabled = True

#: The methods by which torch's code finds a module's tensors.
_LOOKUPS = (
    "__getattr__",
    "__getattribute__",
    "_named_members",
    "named_buffers",
    "named_modules",
    "named_parameters",
)


@functools.cache
def _watched() -> Watched:
    names = "_reparametrize_module _untie_named_tensors_map"
    return Watched(sys.modules["torch.nn.utils.stateless"], names)


@functools.lru_cache(1024)
def _is_ordinary(kind: type) -> bool:
    if issubclass(kind, torch.nn.DataParallel | torch.jit.ScriptModule):
        return False
    if any(base.__module__.startswith("torch.distributed") for base in kind.__mro__):
        return False
    return issubclass(kind, Module) and all(
        getattr(kind, n) is getattr(Module, n) for n in _LOOKUPS
    )


def places_of(module: Module, weights: dict[str, Any]) -> Places | None:
    """Returns None unless each weight replaces one parameter or buffer, and nothing is on meta."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if not enabled or is_traced or not _watched().are_stock():
        return None
    places, pending, seen = [], [("", module)], set()
    for prefix, part in pending:
        kind: Any = type(part)
        if not _is_ordinary(kind) or id(part) in seen:
            return None
        seen.add(id(part))
        for table in internals.parameters_of(part), internals.buffers_of(part):
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if id(tensor) in seen or tensor.is_meta:
                    return None
                seen.add(id(tensor))
                if isinstance(weights.get(path := prefix + name), Tensor):
                    places.append((path, part, name))
        for name, child in internals.children_of(part).items():
            if child is not None:
                pending.append((f"{prefix}{name}.", child))
    return places if len(places) == len(weights) else None


def call(places: Places, module: Module, weights: dict[str, Any], args: object, kwargs: Any) -> Any:
    """As torch does, it leaves in `weights` what the module held last."""
    swap = internals.swap_module_tensor()
    own = [swap(part, name, weights[path]) for path, part, name in places]
    try:
        args = () if args is None else args if isinstance(args, tuple) else (args,)
        return module(*args, **kwargs or {})
    finally:
        for (path, part, name), tensor in zip(places, own, strict=True):
            weights[path] = swap(part, name, tensor, True)
