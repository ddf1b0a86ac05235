"""One weight's per-sample gradients, held as factors where those are smaller.

A linear layer's gradient for one sample is g = Σₜ leftₜ rightₜᵀ, over its positions t. So |g|² is a
sum over two Gram matrices, and a weighted sum over the samples is one matrix product. All tensors
here are plain, and have the B samples as their first dimension.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...autograd.deferred_gradients import Place, Term
from .problem import wide


class Measure(NamedTuple):
    """For each sample, in float64: |g|², and sizes that bound its error.

    With dₜ = |leftₜ|² |rightₜ|², see NOTE [ Cancellation among factors ].
    """

    squares: Tensor
    #: Σ dₜ, of which the usual rounding error is a few ε.
    magnitude: Tensor
    #: (Σ √dₜ)², which takes its place if all rounding errors have the same sign.
    worst: Tensor
    #: How much can have been lost because a square has underflowed.
    underflow: Tensor


def sum_of(measures: Sequence[Measure]) -> Measure:
    """Adds them on the device of the first, in two kernels however many there are."""
    device = measures[0].squares.device
    parts = torch.stack([part.to(device) for measure in measures for part in measure])
    return Measure(*parts.unflatten(0, (len(measures), len(Measure._fields))).sum(0))


def squared_norms(x: Tensor) -> Tensor:
    """Sums |x|² over all but the first dimension. vector_norm rounds too much in a long sum."""
    x = x.to(wide(x.dtype))
    squares = (x.abs() if x.is_complex() else x).square()
    return (squares.flatten(1).sum(1) if x.dim() > 1 else squares).double()


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


@dataclass
class _Block:
    """The terms at one place of a weight."""

    place: Place
    #: [B, G, T, m] and [B, G, T, n].
    lefts: list[Tensor] = field(default_factory=list)
    rights: list[Tensor] = field(default_factory=list)
    #: [B, T] and [B, T, n], for the rows that were looked up.
    indices: list[Tensor] = field(default_factory=list)
    rows: list[Tensor] = field(default_factory=list)

    def join(self, dtype: torch.dtype) -> None:
        """Leaves at most one product and one set of rows, in which no row comes twice."""
        if self.lefts:
            self.lefts, self.rights = [_joined(self.lefts, 2)], [_joined(self.rights, 2)]
        if self.rows:
            indices, rows = _joined(self.indices, 1).contiguous(), _joined(self.rows, 1).to(dtype)
            ordered = indices.sort(1).values
            starts = torch.arange(len(rows), device=rows.device)[:, None] * rows.shape[1]
            firsts = (torch.searchsorted(ordered, indices) + starts).flatten()
            merged = rows.new_zeros(rows.shape)
            merged.flatten(0, 1).index_add_(0, firsts, rows.flatten(0, 1))
            self.indices, self.rows = [ordered], [merged]

    def numel(self) -> int:
        return sum(math.prod(x.shape[1:]) for x in (*self.lefts, *self.rights, *self.rows))

    def may_overlap(self, other: "_Block") -> bool:
        """Knows only blocks that follow each other in memory, and columns of the same rows."""
        first, second = sorted((self.place, other.place), key=lambda place: place.offset)
        gap = second.offset - first.offset
        if gap > sum((n - 1) * step for n, step in zip(first.size, first.stride, strict=True)):
            return False
        are_alike = first.stride == second.stride and first.size[0] == second.size[0] == 1
        _, row, column = first.stride
        return not (are_alike and column == 1 and first.size[2] <= gap <= row - second.size[2])

    def measure(self, dtype: torch.dtype) -> Measure:
        if not self.lefts:
            squares = squared_norms(self.rows[0])
            return Measure(squares, squares, squares, torch.zeros_like(squares))
        left, right = self.lefts[0].to(dtype), self.rights[0].to(dtype)
        exact = torch.promote_types(dtype, torch.float64)
        grams = [(x @ x.mH).to(exact) for x in (left, right)]
        squares = (grams[0] * grams[1]).real.sum((1, 2, 3))
        lefts, rights = (gram.diagonal(0, 2, 3).real for gram in grams)
        sizes = lefts * rights
        magnitude, worst = sizes.sum((1, 2)), sizes.sqrt().sum(2).square().sum(1)
        count = left.shape[2] * max(self.place.size)
        underflow = (lefts + rights).sum((1, 2)) * (count * torch.finfo(dtype).tiny)
        if self.rows:
            # Tied weights: the cross term of the rows and the product.
            rows, columns = self.rows[0], self.indices[0][:, None].expand(-1, left.shape[2], -1)
            cross = left[:, 0].gather(2, columns).double() * (right[:, 0] @ rows.mT)
            own = squared_norms(rows)
            squares, magnitude, worst = (
                squares + own + 2 * cross.sum((1, 2)),
                magnitude + own,
                worst + own,
            )
        return Measure(squares, magnitude, worst, underflow)

    def add_sum(self, total: Tensor, scales: Tensor, samples: Tensor | slice) -> None:
        """Adds the weighted sum of those samples to a tensor of the weight's shape."""
        target = total.as_strided(*self.place[:2], total.storage_offset() + self.place.offset)
        for left, right in zip(self.lefts, self.rights, strict=True):
            left, right = left[samples].to(total.dtype), right[samples].to(total.dtype)
            if left.numel() < right.numel():
                left = left * scales.view(-1, 1, 1, 1)
            else:
                right = right * scales.view(-1, 1, 1, 1)
            left, right = (x.transpose(0, 1).flatten(1, 2) for x in (left, right))
            if len(target) == 1:
                target[0].addmm_(left[0].T, right[0])
            else:
                target.add_(left.mT @ right)
        for indices, rows in zip(self.indices, self.rows, strict=True):
            scaled = rows[samples] * scales.view(-1, 1, 1)
            target[0].index_add_(0, indices[samples].flatten(), scaled.flatten(0, 1))

    def add_each(self, gradients: Tensor) -> None:
        """Adds each sample's gradient to its row of a contiguous tensor."""
        size, stride, offset = self.place
        target = gradients.as_strided(
            (len(gradients), *size), (gradients.stride(0), *stride), offset
        )
        for left, right in zip(self.lefts, self.rights, strict=True):
            target.add_(left.to(target.dtype).mT @ right.to(target.dtype))
        for indices, rows in zip(self.indices, self.rows, strict=True):
            target[:, 0].scatter_add_(1, indices[..., None].expand_as(rows), rows)


class Gradients:
    """The gradients of one weight, for the samples of one run."""

    def __init__(self, weight: Tensor, ordinary: Tensor | None, terms: Sequence[Term]) -> None:
        self.shape, self.dtype, self.device = weight.shape, wide(weight.dtype), weight.device
        self.ordinary = (
            ordinary.to_dense() if ordinary is not None and ordinary.is_sparse else ordinary
        )
        blocks: dict[Place, _Block] = {}
        for _, place, left, right in terms:
            if left.dtype == torch.long:
                block = blocks.setdefault(place, _Block(place))
                block.indices.append(left)
                block.rows.append(right[:, 0])
                continue
            (groups, m, n), (outer, row, column), offset = place
            if row < column:
                place, left, right = (
                    Place((groups, n, m), (outer, column, row), offset),
                    right,
                    left,
                )
            block = blocks.setdefault(place, _Block(place))
            block.lefts.append(left)
            block.rights.append(right)
        self.blocks = list(blocks.values())
        for block in self.blocks:
            block.join(self.dtype)
        #: Why they are written out, if that was decided here.
        self.reason = self._reason_to_write_out() if self.blocks else ""
        if self.reason:
            self._write_out(len(terms[0].right))

    def _reason_to_write_out(self) -> str:
        if self.ordinary is not None:
            return "one of its uses has no factors"
        if any(a.may_overlap(b) for a, b in itertools.combinations(self.blocks, 2)):
            return "it is used in pieces that interleave or overlap"
        if sum(block.numel() for block in self.blocks) >= math.prod(self.shape):
            return "its factors are larger than its gradient"
        return ""

    def _write_out(self, samples: int) -> None:
        gradients = torch.zeros(samples, *self.shape, dtype=self.dtype, device=self.device)
        for block in self.blocks:
            block.add_each(gradients)
        self.ordinary = gradients if self.ordinary is None else gradients.add_(self.ordinary)
        self.blocks = []

    def measures(self) -> list[Measure]:
        if self.ordinary is None:
            return [block.measure(self.dtype) for block in self.blocks]
        squares, tiny = squared_norms(self.ordinary), torch.finfo(self.dtype).tiny
        return [
            Measure(
                squares, squares, squares, torch.full_like(squares, math.prod(self.shape) * tiny)
            )
        ]

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def add_sum(self, total: Tensor, scales: Tensor, samples: Tensor | slice) -> None:
        """Adds the gradients of those samples, each times its scale, to a contiguous tensor."""
        scales = scales.to(total)
        samples = samples.to(self.device) if isinstance(samples, Tensor) else samples
        if self.ordinary is not None:
            rows = self.ordinary[samples].to(self.dtype)
            # The gradient of a matrix often lies column by column, and flatten would copy it.
            order = sorted(range(total.dim()), key=lambda dim: -rows.stride(dim + 1))
            rows = rows.permute(0, *(dim + 1 for dim in order))
            total.permute(order).add_(torch.tensordot(scales, rows, 1))
        for block in self.blocks:
            block.add_sum(total, scales, samples)

    def of_sample(self, sample: int) -> Tensor:
        gradient = self.zeros()
        self.add_sum(gradient, gradient.new_ones(1), slice(sample, sample + 1))
        return gradient
