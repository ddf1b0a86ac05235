"""Puts the results of a vmap's groups of samples together, in the order of the samples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import internals, levels
from ..core.internals import tree_flatten, tree_unflatten
from ..core.memory import memory_of

#: From this many elements a sample, copying each is faster than index_copy_.
_LONG_ROW = 1 << 14

_READ = "a value was read, as by `if`, .item() or .tolist()"
_CAUSES = {
    "": _READ,
    "aten::_local_scalar_dense": _READ,
    "aten::bincount": "bincount's length follows the values. Pass a minlength above them all",
    "aten::repeat_interleave": "the repeats do not have the same sum in every sample",
    "aten::_pack_padded_sequence": (
        "lengths cannot be mapped over where packed data is returned. Pad and mask it"
    ),
}


def cause(operator: str, file: str, line: int) -> str:
    """Why the samples ran apart, for the error if their results do not fit together."""
    why = _CAUSES.get(operator, f"{operator} has a dynamic shape. Pad its result, or reduce it")
    return f"\nThe samples ran apart at {file}:{line}: {why}."


class Part(NamedTuple):
    rows: Sequence[int]
    leaves: list[Any]
    spec: Any
    #: Whether the results have a place for every sample, though only those of `rows` are right.
    is_padded: bool

    @classmethod
    def of(cls, rows: Sequence[int], result: Any, is_padded: bool) -> "Part":
        return cls(rows, *tree_flatten(result), is_padded)


def is_ordinary(value: Any) -> bool:
    """Whether it has no derivatives, and so may be written freely."""
    return not isinstance(value, Tensor) or (
        type(value) is Tensor
        and value.layout == torch.strided
        and not value.requires_grad
        and levels.innermost() is None
        and not internals.has_dual_level()
    )


def are_alike(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return a is b or (type(a) is type(b) and bool(a == b))
    return a is b or (a.shape == b.shape and bool((a.eq(b) | (a.isnan() & b.isnan())).all()))


def _index(rows: Sequence[int], beside: Tensor) -> Tensor:
    return torch.tensor(rows, device=beside.device)


def _join(parts: Sequence[Part], values: list[Tensor], size: int, is_own: bool) -> Tensor:
    """The values have their samples first. `is_own`: the last one has its memory to itself."""
    last, into = values[-1], None
    in_place = all(is_ordinary(y) and y.dtype == last.dtype for y in values)
    if parts[-1].is_padded:
        is_dense = last.untyped_storage().nbytes() == last.nbytes and 0 not in last.stride()
        if in_place and is_own and is_dense:
            into, values = last, values[:-1]
        else:
            values[-1] = last.index_select(0, _index(parts[-1].rows, last))
    if not in_place:
        order = [row for part in parts for row in part.rows]
        return torch.cat(values).index_select(0, _index(order, last).argsort())
    if into is None:
        # Under a transform, a large tensor asks for huge pages.
        with internals.vmap_level(1, "error"):
            into = last.new_empty(size, *last.shape[1:])
    for part, y in zip(parts, values, strict=False):
        if y[0].numel() < _LONG_ROW:
            into.index_copy_(0, _index(part.rows, y), y)
        else:
            for row, sample in zip(part.rows, y, strict=True):
                into[row] = sample
    return into


def join(parts: Sequence[Part], out_dims: Any, size: int, causes: str) -> Any:
    """Only the last part may be padded."""
    spec = parts[0].spec
    if other := next((part.spec for part in parts if part.spec != spec), None):
        raise RuntimeError(
            f"vmap: the samples' results differ in structure: {spec} and {other}.{causes}"
        )
    is_alone = spec.is_leaf() and isinstance(out_dims, tuple)
    dims: Any = out_dims if is_alone else internals.broadcast_to_and_flatten(out_dims, spec)
    users = Counter(memory_of(y) for y in parts[-1].leaves if isinstance(y, Tensor))
    joined = []
    for i, dim in enumerate(dims):
        values = [part.leaves[i] for part in parts]
        if dim is not None:
            is_own = users[memory_of(values[-1])] == 1
            values = [y.movedim(dim, 0) for y in values]
            if len(shapes := {tuple(y.shape[1:]) for y in values}) > 1:
                raise RuntimeError(
                    "vmap: the samples' results cannot be stacked, since their shapes differ: "
                    f"{', '.join(map(str, sorted(shapes)))}.{causes}"
                )
            joined.append(_join(parts, values, size, is_own).movedim(0, dim))
        elif all(are_alike(values[0], y) for y in values[1:]):
            joined.append(values[0])
        else:
            raise ValueError("vmap: a result whose out_dim is None differs between the samples")
        for part in parts:
            part.leaves[i] = None
    return tree_unflatten(joined, spec)
