"""What the series changes in torch's Python files, applied to a stock torch."""

import functools

import torch
from torch import nn


def _guard_flatten_parameters() -> None:
    stock = nn.RNNBase.flatten_parameters

    @functools.wraps(stock)
    def flatten_parameters(self: nn.RNNBase) -> None:
        # Transforms never reach cuDNN, and their wrappers have no storage to flatten.
        if torch._C._are_functorch_transforms_active() or any(
            isinstance(w, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(w)
            for w in self._flat_weights
        ):
            return
        stock(self)

    nn.RNNBase.flatten_parameters = flatten_parameters  # type: ignore[method-assign]


def install() -> None:
    _guard_flatten_parameters()
