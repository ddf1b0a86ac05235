"""Draws that vmap's rules refuse: in place into an unmapped tensor, and the same from a gamma."""

from typing import Any

import torch
from torch import Tensor

from ..core import batch_dims, levels
from ..core.levels import VMAP, C, Level


def _has_memory_to_itself(tensor: Tensor) -> bool:
    if (inner := levels.plain(tensor)).layout != torch.strided:
        return False
    # This object is the second user, as in some releases it would be even after its use.
    _storage = inner.untyped_storage()
    return bool(torch.ops._vmap.storage_users(inner) == 2)


def become_mapped(tensor: Tensor, level: Level) -> bool:
    """Gives each sample a copy, unless a view would miss that. In the end it is the last one's."""
    if not levels.can_rebind(tensor) or not level.size or not _has_memory_to_itself(tensor):
        return False

    def keep_last(old: Tensor, new: Tensor) -> None:
        while C.is_gradtrackingtensor(new) and C.maybe_get_level(new) < 0:
            new = C.get_unwrapped(new)
        inner, dim = C._unwrap_batched(new, level.number)
        with levels.without_derivatives():
            old.copy_(inner.select(dim, -1))

    yes = batch_dims.numbers(level).ge(0).to(tensor.device)
    levels.rebind_until_exit(tensor, tensor.where(yes, tensor), level.number, keep_last)
    return True


def draw_in_place(stock: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Tensor.normal_ and its relatives."""
    if not levels.is_being_compiled():
        mapped = levels.mapping_levels(tensor)
        for level in levels.stack():
            if (
                level.kind == VMAP
                and level.randomness == "different"
                and level.number not in mapped
            ):
                become_mapped(tensor, level)
        if stock.__name__ == "bernoulli_" and len(levels.mapping_levels(tensor)) > 1:
            # Only the rule for a tensor of probabilities works at two levels.
            p = kwargs.pop("p", args[0] if args else 0.5)
            args = (torch.as_tensor(p, dtype=None if isinstance(p, Tensor) else torch.float64),)
    return stock(tensor, *args, **kwargs)


class _Gamma(torch.autograd.Function):
    """How many numbers a draw uses up depends on its concentration, so this loops."""

    @staticmethod
    def forward(ctx: Any, concentration: Tensor) -> Tensor:
        ctx.save_for_backward(concentration, result := torch._standard_gamma(concentration))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * torch._standard_gamma_grad(*ctx.saved_tensors)


def standard_gamma(stock: Any, concentration: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Some releases also take a generator."""
    mapped = levels.mapping_levels(concentration)
    same = any(level.randomness == "same" and level.number in mapped for level in levels.stack())
    if same and not any((*args, *kwargs.values())):
        return _Gamma.apply(concentration)  # type: ignore[no-untyped-call]
    return stock(concentration, *args, **kwargs)
