"""Sets of input elements, each named by a number, so that a tensor can hold one per element.

An operator that only moves elements then moves numbers, and a set that many elements share is
stored once. All tensors here are int64 on the CPU.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

#: The numbers of the empty set, and of the set of all inputs.
NONE, ALL = 0, 1
_FIRST_SINGLE = 2

#: A union writes out about this many members at a time, before it drops the duplicates.
_MEMBERS_AT_ONCE = 1 << 23


def ranges(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenates the ranges. Returns, for each of their elements, its range and its value."""
    owners = torch.repeat_interleave(sizes)
    return owners, torch.arange(len(owners)) + (starts - sizes.cumsum(0) + sizes)[owners]


def _scrambled(numbers: Tensor) -> Tensor:
    """Returns a hash of each number, such that different sums of hashes rarely agree."""
    for factor in 0x2545F4914F6CDD1D, 0x1B03738712FAD5C9:
        numbers = numbers * factor
        numbers = numbers ^ (numbers >> 31)
    return numbers


def _put(store: Tensor, start: int, values: Tensor) -> Tensor:
    """Writes the values from `start` on, into a larger copy of the store if they do not fit."""
    if (end := start + len(values)) > len(store):
        store = torch.cat([store[:start], store.new_empty(2 * end - start)])
    store[start:end] = values
    return store


def without_repeats(sets: Tensor) -> Tensor:
    """Shrinks to size 1 each dim along which all elements have the same set."""
    for dim in range(sets.dim()):
        if sets.shape[dim] > 1:
            first = sets.narrow(dim, 0, 1)
            if sets.stride(dim) == 0 or torch.equal(sets, first.expand_as(sets)):
                sets = first
    return sets


class Sets:
    """A growing table of subsets of `range(inputs)`."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self._count = _FIRST_SINGLE + inputs
        # The sorted members of set i are _members[_bounds[i] : _bounds[i + 1]].
        self._members = torch.arange(inputs).repeat(2)
        self._bounds = torch.cat([torch.tensor([0, 0]), inputs + torch.arange(inputs + 1)])

    def singles(self) -> Tensor:
        """Returns, for each input, the set that holds it alone."""
        return torch.arange(self.inputs) + _FIRST_SINGLE

    def sizes(self, sets: Tensor) -> Tensor:
        return self._bounds[sets + 1] - self._bounds[sets]

    def members(self, sets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the pairs of a position in `sets` and a member of that set, in sorted order."""
        owners, places = ranges(self._bounds[sets], self.sizes(sets))
        return owners, self._members[places]

    def _add_unions(self, groups: Tensor, sets: Tensor, count: int) -> Tensor:
        owners, members = self.members(sets)
        pairs = torch.unique(groups[owners] * self.inputs + members)
        sizes = torch.bincount(pairs // self.inputs, minlength=count)
        end = int(self._bounds[self._count])
        self._members = _put(self._members, end, pairs % self.inputs)
        self._bounds = _put(self._bounds, self._count + 1, end + sizes.cumsum(0))
        self._count += count
        return torch.arange(self._count - count, self._count).where(sizes < self.inputs, ALL)

    def by_group(self, groups: Tensor, sets: Tensor, count: int) -> Tensor:
        """Returns the union of the sets in each of `count` groups. The arguments broadcast."""
        groups, sets = (x.reshape(-1) for x in torch.broadcast_tensors(groups, sets))
        groups, sets = groups[sets != NONE], sets[sets != NONE]
        # Groups that list the same sets form a class, with one union. Should two hashes collide,
        # both groups get the union of both, so no member is ever lost.
        hashes = torch.zeros(count, dtype=torch.int64).index_add_(0, groups, _scrambled(sets))
        distinct, classes = torch.unique(hashes, return_inverse=True)
        pairs = torch.unique(classes[groups] * self._count + sets)
        groups, sets = pairs // self._count, pairs % self._count

        unions = torch.zeros_like(distinct)
        unions.scatter_reduce_(0, groups, sets, "amin", include_self=False)
        is_new = (torch.bincount(groups, minlength=len(unions)) > 1) & (unions != ALL)
        groups, sets = groups[is_new[groups]], sets[is_new[groups]]
        work = torch.zeros_like(unions).index_add_(0, groups, self.sizes(sets)).cumsum(0)
        lengths = torch.unique_consecutive(work[groups] // _MEMBERS_AT_ONCE, return_counts=True)[1]
        start = 0
        for end in lengths.cumsum(0).tolist():
            new, places = torch.unique_consecutive(groups[start:end], return_inverse=True)
            unions[new] = self._add_unions(places, sets[start:end], len(new))
            start = end
        return unions[classes]

    def along(self, sets: Tensor, dims: Iterable[int]) -> Tensor:
        """Returns the unions along the dims, which are kept with size 1."""
        reduced = {dim % max(sets.dim(), 1) for dim in dims}
        shape = [1 if dim in reduced else size for dim, size in enumerate(sets.shape)]
        sets = without_repeats(sets)
        kept = [1 if dim in reduced else size for dim, size in enumerate(sets.shape)]
        if kept != list(sets.shape):
            groups = torch.arange(torch.Size(kept).numel()).view(kept)
            sets = self.by_group(groups, sets, groups.numel()).view(kept)
        return sets.expand(shape)

    def whole(self, sets: Tensor) -> Tensor:
        """Returns the union of all elements' sets, as a tensor with no dims."""
        return self.along(sets, range(sets.dim())).reshape(())

    def union(self, operands: Iterable[Tensor]) -> Tensor:
        """Returns the union for each element, in a shape that broadcasts to the operands' own."""
        distinct = [x for x in map(without_repeats, operands) if x.any()]
        if len(distinct) < 2:
            return distinct[0] if distinct else torch.tensor(NONE)
        return self.along(torch.stack(torch.broadcast_tensors(*distinct)), [0])[0]
