"""Lets a DistributedDataParallel model be called inside a transform.

Before a forward pass DDP may allocate new buckets and broadcast its buffers. Inside a transform
those tensors would be wrappers, which have no storage and die with their level.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core import internals, levels
from ..core.type_names import Function


def before_forward(
    stock: Function, model: nn.Module, /, *inputs: object, **kwargs: object
) -> object:
    """Handles _pre_forward: DDP's own work is done outside the transforms.

    That function also moves and casts the inputs, which must happen inside. So it gets an empty
    tensor in their place, and what it does to that is then done to them.
    """
    with levels.outside():
        probe = torch.empty(0, dtype=torch.float64, device="cpu")
        (moved,), _ = stock(model, probe)

    def like_the_probe(x: object) -> object:
        if not isinstance(x, Tensor | PackedSequence):
            return x
        x = x if moved.is_cpu else x.to(moved.device)
        is_cast = moved.dtype != probe.dtype and x.data.is_floating_point()
        return x.to(moved.dtype) if is_cast else x

    if moved is probe:
        return inputs, kwargs
    return internals.tree_map(
        like_the_probe, (inputs, kwargs), is_leaf=lambda x: isinstance(x, PackedSequence)
    )
