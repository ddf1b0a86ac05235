"""Cheaper forms of a step's operators: small products and solves as sums, which Inductor fuses.

A call of BLAS or LAPACK costs microseconds however small its operands are, and keeps the operators
around it in separate kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import internals

aten = torch.ops.aten

#: The longest sum that is written out, and the most multiplications in a product.
MAX_TERMS, _MAX_WORK = 8, 1 << 16
_MAX_UNKNOWNS = 4


def _is_small(*tensors: Tensor) -> bool:
    return all(
        x.is_cpu and x.dtype in (torch.float32, torch.float64) and isinstance(x.numel(), int)
        for x in tensors
    )


def _product(a: Tensor, b: Tensor) -> Any:
    terms = a.shape[-1]
    if not _is_small(a, b) or not 0 < terms <= MAX_TERMS or a.numel() * b.shape[-1] > _MAX_WORK:
        return NotImplemented
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def _solve(matrix: Tensor, right: Tensor) -> Any:
    """Gaussian elimination with partial pivoting. Also returns LAPACK's code for a zero pivot."""
    size = matrix.shape[-1]
    if not _is_small(matrix, right) or not 0 < size <= _MAX_UNKNOWNS:
        return NotImplemented
    # Each row has the matrix's entries one by one, and then the right side's as one tensor.
    rows = [[*matrix[..., i, :].split(1, -1), right[..., i, :]] for i in range(size)]
    for k in range(size):
        for i in range(k + 1, size):
            swaps, pairs = (
                rows[i][k].abs() > rows[k][k].abs(),
                [*zip(rows[k], rows[i], strict=True)],
            )
            rows[k] = [b.where(swaps, a) for a, b in pairs]
            rows[i] = [a.where(swaps, b) for a, b in pairs]
        for i in range(k + 1, size):
            factor = rows[i][k] / rows[k][k]
            rows[i] = [b - factor * a for a, b in zip(rows[k], rows[i], strict=True)]
    solved: dict[int, Tensor] = {}
    code = matrix.new_zeros((), dtype=torch.int32)
    for k in reversed(range(size)):
        known = (rows[k][j] * x for j, x in solved.items())
        solved[k] = functools.reduce(torch.sub, known, rows[k][-1]) / rows[k][k]
        code = code.where(rows[k][k].squeeze(-1) != 0, k + 1)
    return torch.stack([solved[k] for k in range(size)], -2), code


def _tanh(x: Tensor) -> Any:
    """Is within a few units in the last place, and several times as fast as SLEEF's vector tanh."""
    if not x.is_cpu or x.dtype != torch.float32:
        return NotImplemented
    # Near zero 1 - decay would cancel. Lambert's continued fraction is exact to 4e-8 there.
    size, square = x.abs(), x * x
    is_small, decay = size < 0.2, (-2 * size).exp()
    above = torch.where(is_small, x * (15 + square), torch.where(x < 0, decay - 1, 1 - decay))
    return above / torch.where(is_small, 15 + 6 * square, 1 + decay)


def decompositions() -> dict[internals.OpOverload, Callable[..., object]]:
    return {
        aten.bmm.default: _product,
        aten.mm.default: _product,
        aten.tanh.default: _tanh,
        aten._linalg_small_solve.default: _solve,
    }
