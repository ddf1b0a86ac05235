"""Makes a Python tensor object stand for another tensor.

A method such as `normal_` or `requires_grad_` changes its tensor in place. Under a transform the
changed tensor may need other wrappers than it has, so the object is pointed at a new one.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from . import batch_dims, internals, levels, modes, wrappers


def can_rebind(tensor: Tensor) -> bool:
    """Whether only Python refers to the tensor, so that nothing would keep seeing the old one."""
    is_plain_class = type(tensor) is Tensor or internals.is_functorch_wrapped_tensor(tensor)
    return is_plain_class and internals.use_count(tensor) == 1


def rebind(tensor: Tensor, other: Tensor) -> None:
    """Swaps what the two Python objects stand for."""
    internals.swap_tensor_impl(tensor, other)


def rebind_until_exit(
    tensor: Tensor, other: Tensor, level: int, settle: Callable[[Tensor, Tensor], object]
) -> None:
    """Rebinds the tensor until a level ends. Then it is swapped back, and settle(old, new) runs."""
    rebind(tensor, other)
    alive = weakref.ref(tensor)

    def restore() -> None:
        if (survivor := alive()) is not None and can_rebind(survivor):
            rebind(survivor, other)
            settle(survivor, other)

    levels.at_exit(level, restore)


def _has_memory_to_itself(tensor: Tensor) -> bool:
    if (inner := wrappers.plain(tensor)).layout != torch.strided:
        return False
    # Some releases keep a storage's Python object once it has been made. Holding one here makes
    # it the second user in all of them.
    _storage = inner.untyped_storage()
    return bool(internals.call_run_operator("storage_users", inner) == 2)


def become_mapped(tensor: Tensor, level: levels.Level) -> bool:
    """Gives each sample of a vmap its own copy of a shared tensor. Returns False if it cannot.

    It cannot where a view would miss the change. After the vmap the tensor holds the last sample's
    values, as it would after a loop.
    """
    if not can_rebind(tensor) or not level.size or not _has_memory_to_itself(tensor):
        return False

    def keep_last(old: Tensor, new: Tensor) -> None:
        if any(number > level.number for number in wrappers.mapping_levels(old)):
            # `old` has values for the samples of an inner vmap, which has ended, so it is unusable.
            return
        inner, dim = internals.unwrap_batched(wrappers.without_dead(new), level.number)
        with modes.without_derivatives():
            old.copy_(inner if dim is None else inner.select(dim, -1))

    mapped_true = batch_dims.numbers(level).ge(0).to(tensor.device)
    rebind_until_exit(tensor, tensor.where(mapped_true, tensor), level.number, keep_last)
    return True
