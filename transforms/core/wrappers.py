"""Questions about a tensor that must look through the wrappers of all levels.

vmap wraps a tensor in a BatchedTensor, and grad and jvp in a TensorWrapper. The wrapper of the
innermost level is on the outside, and a tensor's own attributes speak for that level alone.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import internals, levels

#: The runs of a vmap, on any thread, in which a tensor has been given a shadow.
runs_with_shadows: set[object] = set()


def shadow_or_self(tensor: Tensor) -> Tensor:
    """Returns what operators get in the tensor's place; see NOTE [ Shadows ] in VmapShadows.h.

    Code that takes wrappers off by itself must begin with this.
    """
    if (
        torch.compiler.is_dynamo_compiling()
        or not runs_with_shadows
        or not internals.are_transforms_active()
    ):
        return tensor
    found: Tensor = internals.call_run_operator("shadow_or_self", tensor)
    return found


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor, and then what each of its wrappers holds."""
    yield (tensor := shadow_or_self(tensor) if runs_with_shadows else tensor)
    while internals.is_batchedtensor(tensor) or internals.is_gradtrackingtensor(tensor):
        yield (tensor := internals.get_unwrapped(tensor))


def plain(tensor: Tensor) -> Tensor:
    """Returns the tensor inside all wrappers, which has the memory."""
    return [*layers(tensor)][-1]


def wrapped_like(model: Tensor, inner: Tensor) -> Tensor:
    """Puts new wrappers, like the live ones of `model`, around a plain tensor of its shape."""
    for wrapper in reversed([*layers(model)][:-1]):
        level = internals.maybe_get_level(wrapper)
        if internals.is_batchedtensor(wrapper):
            inner = internals.add_batch_dim(inner, internals.maybe_get_bdim(wrapper), level)
        elif level > 0:
            inner = internals.wrap_for_grad(inner, level)
    return inner


def without_dead(tensor: Tensor) -> Tensor:
    """Takes off the outer wrappers whose grad or jvp has ended."""
    while internals.is_dead_tensor_wrapper(tensor):
        tensor = internals.get_unwrapped(tensor)
    return tensor


def mapping_levels(tensor: Tensor) -> set[int]:
    """Returns the numbers of the vmaps for which the tensor has a batch dim."""
    return {internals.maybe_get_level(t) for t in layers(tensor) if internals.is_batchedtensor(t)}


def is_inexact(value: object) -> bool:
    """Whether it is a tensor whose dtype can have a derivative."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def is_recorded(tensor: Tensor) -> bool:
    """Whether the tensor requires a gradient at any level."""
    return any(t.requires_grad for t in layers(tensor))


def has_tangent(tensor: Tensor) -> bool:
    """Whether the tensor has a tangent at any running jvp."""
    jvps = {level.number for level in levels.stack() if level.kind == levels.JVP}
    for wrapper in layers(tensor):
        if (number := internals.maybe_get_level(wrapper)) in jvps:
            with levels.down_to(number):
                if internals.unpack_dual(wrapper).tangent is not None:
                    return True
    return False
