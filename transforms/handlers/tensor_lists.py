"""torch.tensor([[a, 0], [0, b]]) and its relatives, where some of the numbers are mapped tensors.

Eager code reads each of them. Here torch builds the tensor with zeros in their places, which
settles its shape, dtype and errors, and then they are put in. As in eager, no derivative flows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import levels, tracing, wrappers

#: The position of an element in nested lists.
Path = tuple[int, ...]

_NUMBERS = {bool, int, float, complex}


def _with_zeros(data: Any, path: Path, mapped: dict[Path, Tensor]) -> Any:
    """Returns the data with a plain zero for each mapped number, which goes into `mapped`."""
    if isinstance(data, list | tuple) and not _NUMBERS.issuperset(map(type, data)):
        return [_with_zeros(x, (*path, i), mapped) for i, x in enumerate(data)]
    if not isinstance(data, Tensor) or not wrappers.mapping_levels(data):
        return data
    mapped[path] = data
    with levels.outside():
        return torch.zeros(data.shape, dtype=data.dtype, device="cpu")


def from_list(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Handles torch.tensor, as_tensor and asarray, and Tensor.new_tensor."""
    mapped: dict[Path, Tensor] = {}

    def prepared(argument: Any) -> Any:
        return _with_zeros(argument, (), mapped) if isinstance(argument, list | tuple) else argument

    if tracing.is_being_compiled():
        return stock(*args, **kwargs)
    plain_args, options = list(map(prepared, args)), {k: prepared(v) for k, v in kwargs.items()}
    if not mapped:
        return stock(*args, **kwargs)
    requires_grad = bool(options.pop("requires_grad", False))
    frame = stock(*plain_args, **options)
    values = [x.detach().reshape(()).to(frame.device, frame.dtype) for x in mapped.values()]
    indices = torch.tensor(list(mapped), device=frame.device).unbind(1)
    result = frame.index_put(indices, torch.stack(values))
    return result.requires_grad_() if requires_grad else result
