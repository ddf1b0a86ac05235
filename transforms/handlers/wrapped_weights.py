"""Tells a recurrent layer when not to flatten its weights into cuDNN's buffer."""

from collections.abc import Iterable

import torch

from ..core import internals


def are_transformed(weights: Iterable[object]) -> bool:
    """Whether a transform is running, or the weights would lose something in that buffer.

    A transform's wrappers have no storage, and the buffer has no place for a tangent.
    """
    return internals.are_transforms_active() or any(
        internals.is_functorch_wrapped_tensor(w) or internals.unpack_dual(w).tangent is not None
        for w in weights
        if isinstance(w, torch.Tensor)
    )
