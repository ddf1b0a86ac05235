"""Draws that vmap's rules refuse: in place into an unmapped tensor, and the same from a gamma."""

from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, rebinding, tracing, wrappers
from ..core.levels import VMAP


def draw_in_place(stock: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Tensor.normal_ and its relatives."""
    if not tracing.is_being_compiled():
        mapped = wrappers.mapping_levels(tensor)
        for level in levels.stack():
            if (
                level.kind == VMAP
                and level.randomness == "different"
                and level.number not in mapped
            ):
                rebinding.become_mapped(tensor, level)
        if stock.__name__ == "bernoulli_" and len(wrappers.mapping_levels(tensor)) > 1:
            # Only the rule for a tensor of probabilities works at two levels.
            p = kwargs.pop("p", args[0] if args else 0.5)
            args = (torch.as_tensor(p, dtype=None if isinstance(p, Tensor) else torch.float64),)
    return stock(tensor, *args, **kwargs)


class _Gamma(torch.autograd.Function):
    """How many numbers a draw uses up depends on its concentration, so this loops."""

    @staticmethod
    def forward(ctx: Any, concentration: Tensor) -> Tensor:
        ctx.save_for_backward(concentration, result := internals.standard_gamma(concentration))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * internals.standard_gamma_grad(*ctx.saved_tensors)


def standard_gamma(stock: Any, concentration: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Some releases also take a generator."""
    mapped = wrappers.mapping_levels(concentration)
    same = any(level.randomness == "same" and level.number in mapped for level in levels.stack())
    if same and not any((*args, *kwargs.values())):
        return _Gamma.apply(concentration)  # type: ignore[no-untyped-call]
    return stock(concentration, *args, **kwargs)
