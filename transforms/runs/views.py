"""x[i] and narrow at a mapped position, as gathers. See NOTE [ Copies that stand for views ]."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..core import internals, levels, tracing, wrappers
from .run import run_at


def gather(source: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Returns source[indices], such that a write into either shows in the other."""
    # A vmap stacks its results, so what it returns is no longer a view.
    number = levels.depth()
    while number and not levels.run_at(number):
        number -= 1
    if not (run := run_at(number)):
        return cast(Tensor, torch.ops.aten.index.Tensor(source, indices))
    run.has_copies = True
    return cast(Tensor, internals.call_run_operator("gather", number, source, indices))


def narrow(tensor: Tensor, dim: int, start: Tensor, length: int) -> list[Tensor]:
    """Returns the gather that stands for Tensor.narrow, or nothing to leave the call to torch."""
    is_number = start.dim() == 0 and start.dtype in (torch.int64, torch.int32, torch.int16)
    if not is_number or not wrappers.mapping_levels(start) or not tracing.has_values(start):
        return []
    if not -tensor.dim() <= dim < tensor.dim() or length < 0:
        return []
    size = tensor.size(dim)
    first = start.long().where(start >= 0, start + size)
    if not internals.is_all_true((first >= 0) & (first + length <= size)):
        return []
    positions = first.to(tensor.device) + torch.arange(length, device=tensor.device)
    return [gather(tensor, [*[None] * (dim % tensor.dim()), positions])]
