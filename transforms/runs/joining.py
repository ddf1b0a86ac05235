"""Puts the results of a vmap's runs together, in the order of the samples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import internals, levels, memory, subclasses, wrappers
from ..core.quick_trees import tree_flatten, tree_unflatten
from .run import Parting

#: From this size of a result, it pays to copy each element only once.
_LARGE_BYTES = 1 << 18
#: From this many elements a sample, copying each is faster than index_copy_.
_LONG_ROW = 1 << 14

_LEAF = internals.tree_flatten(None)[1]
_READ = "a value was read, as by `if`, .item() or .tolist()"
_CAUSES = {
    "": _READ,
    "aten::_local_scalar_dense": _READ,
    "aten::bincount": "bincount's length follows the values. Pass a minlength above them all",
    "aten::repeat_interleave": "the repeats do not have the same sum in every sample",
    "aten::_pack_padded_sequence": (
        "lengths cannot be mapped over where packed data is returned. Pad and mask it"
    ),
    "error": "an operator raised for some of them",
}


def cause(parting: Parting) -> str:
    """Says why the samples ran apart, for the error if their results do not fit together."""
    (file, line), operator = parting.line, parting.operator
    why = _CAUSES.get(operator, f"{operator} has a dynamic shape. Pad its result, or reduce it")
    return f"\nThe samples ran apart at {file}:{line}: {why}."


class Leaf(NamedTuple):
    """A leaf of a run's result, as the levels outside the vmap see it."""

    value: Any
    batch_dim: int | None = None
    #: Whether it is a large tensor whose memory nothing else uses.
    is_own: bool = False


class Result:
    """What a run has returned. It is taken apart inside the vmap, where a container such as a
    TensorDict does not yet have the size of the batch."""

    def __init__(
        self, returned: object, level: int, batch: Sequence[int], members: list[int] | None = None
    ) -> None:
        """`batch` has the numbers of the run's samples, and `members` the places of those kept."""
        self.level, self.members = level, members
        self.rows = batch if members is None else [batch[place] for place in members]
        leaves, self.spec = (
            ([returned], _LEAF) if type(returned) is Tensor else tree_flatten(returned)
        )
        self.count = len(leaves)
        #: By a leaf's position: its tensor subclass, and the structure of its attributes, whose
        #: leaves follow those of the result.
        self.classes: dict[int, tuple[type, internals.TreeSpec]] = {}
        for i in range(self.count):
            if subclasses.is_subclass(leaves[i]):
                kind, attributes = subclasses.Identity.of(leaves[i])
                more, spec = tree_flatten(attributes)
                self.classes[i], leaves[i] = (kind, spec), Tensor.as_subclass(leaves[i], Tensor)
                leaves += more
        self.leaves = [
            Leaf(*internals.unwrap_batched(y, level)) if isinstance(y, Tensor) else Leaf(y)
            for y in leaves
        ]

    def find_own_memory(self) -> None:
        """The first run's results have a row for every sample, so the others can be put there."""
        users = Counter(memory.memory_of(y) for y, *_ in self.leaves if isinstance(y, Tensor))
        for i, (y, dim, _) in enumerate(self.leaves):
            if dim is not None and _is_large(y) and users[memory.memory_of(y)] == 1:
                is_dense = y.untyped_storage().nbytes() == y.nbytes and 0 not in y.stride()
                is_older = internals.call_run_operator("is_older", self.level, y)
                self.leaves[i] = Leaf(y, dim, is_dense and not is_older)

    def may_be_differentiated(self) -> bool:
        """Whether a backward pass outside the vmap can reach the run's graph."""
        tensors = [y for y, *_ in self.leaves if wrappers.is_inexact(y)]
        # A tangent may have a graph though its primal has none.
        has_tangents = internals.has_dual_level() and torch.is_grad_enabled()
        return any(has_tangents or wrappers.is_recorded(y) for y in tensors)

    def batch(self, position: int) -> Tensor:
        """Returns a leaf for those samples, which are its first dimension."""
        value, dim, _ = self.leaves[position]
        if dim is None:
            return value.expand(len(self.rows), *value.shape)  # type: ignore[no-any-return]
        batch: Tensor = value.movedim(dim, 0) if dim else value
        members = self.members
        return batch if members is None else batch.index_select(0, _index(members, batch))

    def put_together(self, *leaves: Any) -> Any:
        """Returns a result of the same structure, with other leaves."""
        own, start = list(leaves[: self.count]), self.count
        for i, (kind, spec) in self.classes.items():
            attributes = tree_unflatten(leaves[start : (start := start + spec.num_leaves)], spec)
            own[i] = subclasses.Identity(kind, attributes).given_to(own[i])
        return tree_unflatten(own, self.spec)


def _is_large(value: Tensor) -> bool:
    """Whether it is large, and has no derivative or wrapper that a write would have to follow."""
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not value.requires_grad
        and value.is_inference() == torch.is_inference_mode_enabled()
        and not internals.is_functorch_wrapped_tensor(value)
        and not internals.has_dual_level()
        and value.nbytes >= _LARGE_BYTES
    )


def are_alike(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return a is b or (type(a) is type(b) and bool(a == b))
    return a is b or (a.shape == b.shape and bool((a.eq(b) | (a.isnan() & b.isnan())).all()))


def _index(rows: Sequence[int], beside: Tensor) -> Tensor:
    return torch.tensor(rows, device=beside.device)


def _copy_rows(into: Tensor, rows: Sequence[int], batch: Tensor) -> None:
    if batch[0].numel() < _LONG_ROW:
        into.index_copy_(0, _index(rows, into), batch)
    else:
        for row, sample in zip(rows, batch, strict=True):
            into[row] = sample


def _stack(results: Sequence[Result], position: int, order: Tensor, causes: str) -> Tensor:
    """Returns one leaf for all samples. `order` tells where each is, in the runs' own order."""
    whole, dim, is_own = results[0].leaves[position]
    others = results[1:] if is_own else results
    batches = [result.batch(position) for result in others]
    everything = [whole.movedim(dim, 0), *batches] if is_own else batches
    if len(shapes := {y.shape[1:] for y in everything}) > 1:
        raise RuntimeError(
            "vmap: the samples' results cannot be stacked, since their shapes differ: "
            f"{', '.join(str(tuple(shape)) for shape in sorted(shapes))}.{causes}"
        )
    model = everything[0]
    may_write = levels.depth() == 0 and (is_own or any(map(_is_large, batches)))
    if not may_write or any(y.requires_grad or y.dtype != model.dtype for y in batches):
        batches = [results[0].batch(position), *batches] if is_own else batches
        return torch.cat(batches).index_select(0, order.to(model.device))
    into = model
    if not is_own:
        # Under a transform, a large tensor asks for huge pages.
        with internals.vmap_level(1, "error"):
            into = model.new_empty(len(order), *model.shape[1:])
    for result, batch in zip(others, batches, strict=True):
        _copy_rows(into, result.rows, batch)
    return into


def join(results: Sequence[Result], out_dims: Any, randomness: str, causes: str) -> Any:
    """Returns what the vmap does. It frees the results' leaves as it goes."""
    first = results[0]
    for other in results[1:]:
        if (other.spec, other.classes) != (first.spec, first.classes):
            raise RuntimeError(
                f"vmap: the samples' results differ in structure: {first.spec} and {other.spec}."
                f"{causes}"
            )
    is_alone = first.spec.is_leaf() and isinstance(out_dims, tuple)
    dims = out_dims if is_alone else internals.broadcast_to_and_flatten(out_dims, first.spec)
    rows = [row for result in results for row in result.rows]
    order = torch.tensor(rows, device="cpu").argsort()
    leaves, in_dims = [], list[int | None]()
    for i, (value, *_) in enumerate(first.leaves):
        found = [result.leaves[i] for result in results]
        is_attribute = i >= first.count
        are_tensors = all(isinstance(leaf.value, Tensor) for leaf in found)
        must_be_shared = not are_tensors or bool(not is_attribute and dims and dims[i] is None)
        is_shared = (must_be_shared or is_attribute) and all(
            leaf.batch_dim is None and are_alike(value, leaf.value) for leaf in found
        )
        if must_be_shared and not is_shared:
            raise ValueError(
                "vmap: a result that is no tensor, or whose out_dim is None, differs between the "
                f"samples.{causes}"
            )
        leaves.append(value if is_shared else _stack(results, i, order, causes))
        in_dims.append(None if is_shared else 0)
        for result in results:
            result.leaves[i] = Leaf(None)
    # A last vmap returns the leaves, so that torch and other libraries treat them as they would.
    spec = tree_flatten((None,) * len(leaves))[1]
    return internals.flat_vmap(
        first.put_together, len(rows), in_dims, leaves, spec, out_dims, randomness
    )
