"""A decomposition to second order in the matrix, for the values that do not repeat.

A value that does not repeat is smooth in the matrix, and so are its vectors, whatever the other
values do. The usual formulas still differentiate the vectors of the repeated values on the way,
and lose every digit in quotients over their gaps. The Taylor polynomials here never do that.

Each function takes `change`, which is zero and has the derivative of the matrix, and returns zeros
that have the derivatives of the results. The columns that `is_repeated` marks get only their first
derivative. NOTE [ Repeated values ] in decompositions.py says when that is enough.
"""

import torch
from torch import Tensor


def _row(x: Tensor) -> Tensor:
    """Shapes one number for each value so that it scales that value's column."""
    return x.unsqueeze(-2)


def _column_sums(x: Tensor) -> Tensor:
    return x.sum(-2, keepdim=True)


def inverse_gaps(values: Tensor) -> Tensor:
    """Returns 1 / (values[j] - values[i]) at [i, j], and zeros on the diagonal."""
    diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    return torch.where(diagonal, 0, 1 / (_row(values) - values.unsqueeze(-1)))


def change_of_eigenvalues(change: Tensor, values: Tensor, is_repeated: Tensor) -> Tensor:
    """Here `change` is written in the basis of the eigenvectors."""
    mixing = change * torch.where(_row(is_repeated), 0, inverse_gaps(values))
    return change.diagonal(0, -2, -1) + (change.mT * mixing).sum(-2)


def change_of_eigenvectors(
    change: Tensor, values: Tensor, vectors: Tensor, is_repeated: Tensor
) -> Tensor:
    """Here `change` is written in the basis of the eigenvectors, which have length 1."""
    gaps = inverse_gaps(values)
    simple_gaps = torch.where(_row(is_repeated), 0, gaps)
    mixing = change * simple_gaps
    second = (change @ mixing - mixing * _row(change.diagonal(0, -2, -1))) * simple_gaps
    move, simple_move = vectors @ (change * gaps + second), vectors @ mixing

    # The other terms keep the length at 1.
    def along_vectors(x: Tensor) -> Tensor:
        return _column_sums(vectors.conj() * x).real

    stretch = along_vectors(simple_move)
    squares = _column_sums(simple_move.conj() * simple_move).real
    scaling = (3 * stretch * stretch - squares) / 2 - along_vectors(move)
    return move - simple_move * stretch + vectors * scaling


def change_of_singular_vectors(
    change: Tensor, left: Tensor, values: Tensor, right: Tensor, is_repeated: Tensor
) -> tuple[Tensor, Tensor]:
    """For a real matrix `left @ diag(values) @ right.mT` that is not wide."""
    gaps, rows, columns = inverse_gaps(values * values), values.unsqueeze(-1), _row(values)

    def solve(of_left: Tensor, of_right: Tensor) -> tuple[Tensor, Tensor]:
        """How the vectors mix to balance these terms of A v = s u and of A.mT u = s v."""
        return (
            (columns * of_left + rows * of_right) * gaps,
            (columns * of_right + rows * of_left) * gaps,
        )

    moved = change @ right
    square = left.mT @ moved
    is_simple, slopes = ~_row(is_repeated), _row(square.diagonal(0, -2, -1))
    first_left, first_right = solve(square, square.mT)
    mix_left, mix_right = first_left * is_simple, first_right * is_simple
    of_left = square @ mix_right - mix_left * slopes
    of_right = square.mT @ mix_left - mix_right * slopes
    # The terms in these squares keep the vectors' lengths at 1.
    squares = _column_sums(mix_left * mix_left)
    leaving = torch.zeros_like(left)
    if change.shape[-2] > change.shape[-1]:
        # The left vectors of a tall matrix also move out of the space that they span.
        outside = moved - left @ square
        drift = outside * is_simple / columns
        of_right = of_right + outside.mT @ drift
        squares = squares + _column_sums(drift * drift)
        leaving = (outside + outside @ mix_right - drift * slopes) / columns
    second_left, second_right = solve(of_left, of_right)
    return (
        left @ (first_left + second_left) + leaving - left * squares / 2,
        right @ (first_right + second_right) - right * _column_sums(mix_right * mix_right) / 2,
    )
