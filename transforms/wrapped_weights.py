"""For layers that keep their weights in a backend's buffer, which transforms never reach."""

from collections.abc import Iterable

import torch


def are_transformed(weights: Iterable[object]) -> bool:
    """Whether a transform is running, or has left wrappers, which have no storage, in a layer."""
    return torch._C._are_functorch_transforms_active() or any(
        isinstance(w, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(w)
        for w in weights
    )
