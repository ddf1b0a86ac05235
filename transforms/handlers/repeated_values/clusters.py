"""Singular values and eigenvalues to second order in the matrix, also where some of them repeat.

Values that are equal to rounding form a cluster. Every tensor here may have leading batch
dimensions. NOTE [ Repeated values ] in decompositions.py says how these pieces are used.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: Values whose relative gap is smaller count as equal. Dividing by such a gap would lose more
#: digits than are lost by treating it as zero.
_NARROW_GAP = 1e-8


def rounding(values: Tensor) -> float:
    """How far a decomposition may miss its values, relative to the largest of them."""
    return 8 * math.sqrt(values.shape[-1]) * torch.finfo(values.dtype).eps


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True)


def _squared(x: Tensor) -> Tensor:
    """The squared magnitude. Unlike abs, it has a second derivative at zero."""
    return (x * x.conj()).real


def _reciprocal(x: Tensor, left_out: Tensor) -> Tensor:
    return torch.where(left_out | (x == 0), 0, 1 / x)


def _zero_width(values: Tensor, resolves_small: bool) -> Tensor:
    eps = torch.finfo(values.dtype).eps
    return (eps * eps if resolves_small else rounding(values)) * _largest(values)


def _equals_previous(values: Tensor, resolves_small: bool) -> Tensor:
    """For sorted values: whether each but the first belongs to the cluster of the one before.

    A smooth function of singular values is even in each, so its gradient keeps its relative
    precision near zero. With `resolves_small`, small values therefore count as equal only if they
    are close relative to their own size.
    """
    sizes, width = values[..., 1:].abs(), rounding(values) * _largest(values)
    if resolves_small:
        width = torch.minimum(width, math.sqrt(torch.finfo(values.dtype).eps) * sizes)
    width = torch.maximum(width, _NARROW_GAP * sizes)
    return values.diff().abs() <= torch.maximum(width, _zero_width(values, resolves_small))


def _has_equal_neighbor(values: Tensor, resolves_small: bool) -> Tensor:
    equal, pad = _equals_previous(values, resolves_small), torch.nn.functional.pad
    return pad(equal, (1, 0)) | pad(equal, (0, 1))


def repeated_eigenvalues(values: Tensor) -> Tensor:
    """Whether each eigenvalue of a Hermitian matrix repeats."""
    return _has_equal_neighbor(values, resolves_small=False)


def repeated_singular_values(values: Tensor, matrix: Tensor, resolves_small: bool) -> Tensor:
    """Whether each singular value repeats.

    A single zero counts too if its vectors are not unique up to their sign, which is so in a
    complex matrix and in one that is not square.
    """
    repeated = _has_equal_neighbor(values, resolves_small)
    if matrix.is_complex() or matrix.shape[-1] != matrix.shape[-2]:
        return repeated | (values <= _zero_width(values, resolves_small))
    return repeated


def conditions(vectors: Tensor) -> Tensor:
    """The condition number of each eigenvalue. It is huge if the matrix is defective there."""
    inverse = torch.linalg.inv_ex(vectors).inverse
    norms: Tensor = torch.linalg.vector_norm(inverse, dim=-1)
    return norms.nan_to_num(math.inf)


def repeated_general_eigenvalues(values: Tensor, vectors: Tensor, matrix: Tensor) -> Tensor:
    """Whether each eigenvalue is closer to another than rounding may have moved either."""
    error = rounding(values) * _largest(matrix.flatten(-2)) * conditions(vectors)
    width = torch.maximum(error, _NARROW_GAP * values.abs())
    gaps = (values.unsqueeze(-1) - values.unsqueeze(-2)).abs()
    is_close = (gaps <= width.unsqueeze(-1)) | (gaps == 0)
    # Each value is close to itself.
    return (is_close | is_close.mT).sum(-1) > 1


class Clusters(NamedTuple):
    """A constant decomposition `left @ diag(values) @ right.mH` of a matrix that is not wide."""

    left: Tensor
    values: Tensor
    right: Tensor
    #: The number of each value's cluster, from 0.
    numbers: Tensor
    #: Whether each is in the cluster of zero singular values. It is None for eigenvalues.
    is_zero: Tensor | None

    @classmethod
    def of(cls, left: Tensor, values: Tensor, right: Tensor, singular: bool) -> "Clusters":
        numbers = torch.nn.functional.pad(~_equals_previous(values, singular), (1, 0)).cumsum(-1)
        if not singular:
            return cls(left, values, right, numbers, None)
        has_zeros = values[..., -1:] <= _zero_width(values, resolves_small=True)
        repeated = repeated_singular_values(values, left, resolves_small=True)
        has_zeros = has_zeros & repeated.any(-1, keepdim=True)
        return cls(left, values, right, numbers, has_zeros & (numbers == numbers[..., -1:]))

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "Clusters":
        left, values, right, numbers, *is_zero = tensors
        return cls(left, values, right, numbers, is_zero[0] if is_zero else None)

    def tensors(self) -> list[Tensor]:
        """The fields as `from_tensors` takes them, for a derivative that saves only tensors."""
        return [field for field in self if field is not None]

    def _together(self) -> Tensor:
        """Whether values i and j are in one cluster."""
        return self.numbers.unsqueeze(-1) == self.numbers.unsqueeze(-2)

    def _zeros(self) -> Tensor:
        if self.is_zero is None:
            return torch.zeros_like(self.values, dtype=torch.bool)
        return self.is_zero

    def _parts(self, change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A change of the matrix in this basis: Hermitian, skew, and outside the span of `left`."""
        moved = change @ self.right
        square = self.left.mH @ moved
        return (square + square.mH) / 2, (square - square.mH) / 2, moved - self.left @ square

    def _sum(self, x: Tensor) -> Tensor:
        """Gives each element the sum over its cluster."""
        return torch.where(self._together(), x.unsqueeze(-2), 0).sum(-1)

    def _departure(self, x: Tensor) -> Tensor:
        """Each element less its cluster's mean, which for zero singular values counts as zero."""
        return torch.where(self._zeros(), x, x - self._sum(x) / self._together().sum(-1))

    def _spread(self) -> Tensor:
        """For each value, the total distance of its cluster's values from their mean."""
        return self._sum(self._departure(self.values).abs())

    def _within(self, change: Tensor) -> Tensor:
        """The squared size of the change within each value's cluster, apart from the diagonal."""
        hermitian, skew, outside = self._parts(change)
        together = self._together()
        diagonal = torch.eye(together.shape[-1], dtype=torch.bool, device=together.device)
        size = torch.where(together & ~diagonal, _squared(hermitian), 0).sum(-1)
        of_zeros = torch.where(together, _squared(skew), 0).sum(-1) + _squared(outside).sum(-2)
        return size + torch.where(self._zeros(), of_zeros, 0)

    def change_of_values(self, change: Tensor) -> Tensor:
        """The values' Taylor polynomial of degree two, less the terms within clusters."""
        hermitian, skew, outside = self._parts(change)
        rows, columns = self.values.unsqueeze(-1), self.values.unsqueeze(-2)
        terms = _squared(hermitian) * _reciprocal(rows - columns, self._together())
        result = hermitian.diagonal(0, -2, -1).real + terms.sum(-1)
        if self.is_zero is None:
            return result
        both_zero = self.is_zero.unsqueeze(-1) & self.is_zero.unsqueeze(-2)
        result = result + (_squared(skew) * _reciprocal(rows + columns, both_zero)).sum(-1)
        if change.shape[-2] == change.shape[-1]:
            return result
        return result + _squared(outside).sum(-2) * _reciprocal(2 * self.values, self.is_zero)

    def change_within_clusters(self, change: Tensor) -> Tensor:
        """The terms that `change_of_values` lacks, as factors of each cluster's curvature."""
        return self._within(change) / 2

    def probe(self) -> Tensor:
        """A change of the values that moves those of each cluster apart, and keeps their mean."""
        positions = torch.ones_like(self.values).cumsum(-1)
        return self._departure(positions)

    def curvatures(self, response: Tensor) -> Tensor:
        """Each cluster's curvature, given how a function's gradient changes along `probe`."""
        probe = self.probe()
        norms = self._sum(probe * probe)
        return torch.where(norms == 0, 0, self._sum(response * probe) / norms)

    def diagonalizing(self, change: Tensor) -> "Clusters":
        """The same, with the vectors of each cluster chosen so that `change` is diagonal in it."""
        size = torch.linalg.matrix_norm(change, keepdim=True)
        hermitian, skew, outside = self._parts((change / size).nan_to_num(0, 0, 0))
        zeros = self._zeros()
        blocks = hermitian + torch.where(zeros.unsqueeze(-1), skew, 0)
        blocks = torch.where(self._together(), blocks, 0)
        # The blocks have a norm of at most 1, so these shifts keep the clusters in their order.
        if self.is_zero is None:
            shifted = blocks + torch.diag_embed(3 * self.numbers)
            vectors = self.left @ torch.linalg.eigh(shifted.nan_to_num()).eigenvectors
            return self._replace(left=vectors, right=vectors)
        shifts = torch.where(zeros, 0, 3 * (self.numbers[..., -1:] - self.numbers + 1))
        shifted = self.left @ (blocks + torch.diag_embed(shifts))
        shifted = shifted + torch.where(zeros.unsqueeze(-2), outside, 0)
        left, _, rotation = torch.linalg.svd(shifted.nan_to_num(), full_matrices=False)
        return self._replace(left=left, right=self.right @ rotation.mH)

    def are_split_by(self, change: Tensor) -> Tensor:
        """Whether a change of the matrix moves each value away from the rest of its cluster."""
        slopes = self._parts(change)[0].diagonal(0, -2, -1).real
        splitting = self._sum(self._within(change) + self._departure(slopes).square()).sqrt()
        size: Tensor = torch.linalg.matrix_norm(change).unsqueeze(-1)
        return splitting > 10 * rounding(self.values) * size

    def are_told_apart_by(self, gradient: Tensor) -> Tensor:
        """Whether a function with this gradient treats each value unlike its cluster."""
        tolerance = 100 * max(rounding(self.values), _NARROW_GAP) * _largest(gradient)
        # At a minimum the gradient is itself as small as the differences between the values.
        tolerance = tolerance + 1000 * self._spread() / _largest(self.values).clamp_min(1)
        return self._departure(gradient).abs() > tolerance

    def may_be_told_apart(self) -> Tensor:
        """Whether each value's cluster is so wide that a smooth function may resolve it."""
        count = self._together().sum(-1)
        too_wide = self._spread() > count * rounding(self.values) * self.values.abs()
        return too_wide & ~self._zeros()
