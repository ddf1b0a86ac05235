"""Copying, saving and printing a tensor that a transform has wrapped, or has left wrapped.

A tensor that is made inside grad or jvp and kept, as a cached table is, stays in its wrappers when
the transform has ended. Operators look through those, but a wrapper has no storage. So the methods
of Tensor that read the storage are given the tensor inside.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, wrappers
from ..core.subclasses import Identity
from ..core.type_names import Function


def _is_wrapped(x: object) -> bool:
    """`x` may be any object with a __torch_function__, on which those methods also work."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(x, Tensor):
        return False
    return internals.is_gradtrackingtensor(x) or internals.is_batchedtensor(x)


def _with_identity_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Gives the tensor the class and the Python attributes that a wrapper has."""
    identity = Identity.of(model)
    return identity.given_to(tensor) if identity != Identity(Tensor, {}) else tensor


def through_dead_wrappers(method: Function) -> Function:
    """Decorates a method of Tensor that needs the storage, or that would show the wrappers."""

    @functools.wraps(method)
    def run(self: Tensor, *args: object, **kwargs: object) -> object:
        self = wrappers.shadow_or_self(self)
        if _is_wrapped(self) and internals.is_dead_tensor_wrapper(self):
            inner = wrappers.without_dead(self)
            if not _is_wrapped(inner):
                with levels.outside():
                    return method(_with_identity_of(self, inner), *args, **kwargs)
            self = inner
        return method(self, *args, **kwargs)

    return run


def copying_through_wrappers(deepcopy: Function) -> Function:
    """Decorates Tensor.__deepcopy__. Under a transform, only a constant can be copied."""

    @functools.wraps(deepcopy)
    def run(self: Tensor, memo: dict[int, Any]) -> Any:
        if not _is_wrapped(wrappers.shadow_or_self(self)):
            return deepcopy(self, memo)
        live = wrappers.without_dead(wrappers.shadow_or_self(self))
        if _is_wrapped(live) and (wrappers.is_recorded(live) or wrappers.has_tangent(live)):
            raise RuntimeError(
                "deepcopy would cut a tensor off from the transform that differentiates it. Use "
                "clone() to keep its derivative, or detach() it first."
            )
        with levels.outside():
            copied = copy.deepcopy(wrappers.plain(live), memo)
        if wrappers.mapping_levels(live):
            copied = wrappers.wrapped_like(live, copied)
        elif internals.are_transforms_active():
            # As for torch.tensor, this gives it wrappers of grad and jvp that allow a write. A
            # clone would no longer share its storage with the other copies of this deepcopy.
            copied = torch.ops.aten.lift_fresh.default(copied)
        identity = Identity.of(self)
        if identity == Identity(Tensor, {}):
            return copied
        return Identity(identity.kind, copy.deepcopy(identity.attributes, memo)).given_to(copied)

    return run
