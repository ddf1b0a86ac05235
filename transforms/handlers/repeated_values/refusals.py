"""Raises for the derivatives that do not exist at repeated values, once a pass asks for them.

NOTE [ Repeated values ] in decompositions.py says which those are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...autograd import attach
from ...core import errors, internals, levels, tracing, wrappers
from ...core.batch_dims import Tensors
from .clusters import Clusters
from .passes import Mode, Pass, at_level, watched, with_backward


class Refusal(NamedTuple):
    """Raises the errors of one call."""

    #: The operator's name, such as "linalg.svdvals".
    name: str

    def message(self, reason: str) -> str:
        kind = "eigenvalues" if "eig" in self.name else "singular values"
        return f"{self.name}: the matrix has repeated {kind}, where {reason}"

    def where(self, condition: Tensor, reason: str) -> None:
        """Raises if `condition` holds anywhere in any sample. In a graph it does so at run time."""
        holds, message = internals.is_any_true(condition), self.message(reason)
        if tracing.has_values(holds):
            if holds:
                raise RuntimeError(message)
        else:
            errors.raise_in_graph(holds, message)

    def if_not_smooth(self, clusters: Clusters, gradient: Tensor, is_split: Tensor) -> None:
        self.where(clusters.are_told_apart_by(gradient.detach()) & is_split, NOT_SMOOTH)


NOT_SMOOTH = (
    "a function that treats them differently has no second derivative. Values count as repeated "
    "if rounding could explain their gap, so float64 may help"
)
OF_VECTORS = (
    "their vectors have no second derivative. If only the values are needed, use svdvals or "
    "eigvalsh. If only other vectors are needed, index them and use torch.func.hessian"
)
NOT_HERMITIAN = "they have no second derivative. For a Hermitian matrix, use eigvalsh"
TRACED = "a compiled or traced function has no second derivative. Call it uncompiled"
THIRD = "derivatives beyond the second are not implemented"


def refusing_in(source: Tensor, x: Tensor, message: str) -> Tensor:
    """Returns `x`, made to depend on `source` through a zero whose derivative raises that error."""
    (zero,) = attach.refusing_derivatives([torch.zeros_like(x)], [source], message)
    return x if zero is None else x + zero


def only_once(matrix: Tensor, message: str) -> Tensor:
    """Returns `matrix`, in which a second derivative raises that error."""

    def marking(saved: Sequence[Tensor], given: Tensors, *_: object) -> Tensors:
        return given if given[0] is None else [refusing_in(saved[0], given[0], message)]

    # The copy keeps this working if the caller later writes into the matrix.
    copy = matrix.clone()
    return attach.attach(attach.Derivative(message, [0], marking, marking), [copy], [copy])[0]


def with_undefined_curvature(
    results: Sequence[Tensor], matrix: Tensor, repeats: Tensor
) -> list[Tensor]:
    """Returns the results, whose second derivative is NaN for a matrix that `repeats` marks.

    This stands in for `_only_once` in a graph, which keeps no backward that is written in Python.
    It adds |x|^1.5 at x = 0, whose value and slope are zero and whose curvature is infinite.
    """
    change = torch.where(repeats, (matrix - matrix.detach()).sum((-2, -1)).real, 1)
    zero = torch.where(repeats, change.abs().pow(1.5), 0).unsqueeze(-1)
    return [y + (zero if y.dim() == zero.dim() else zero.unsqueeze(-1)) for y in results]


def if_ignored(
    x: Tensor, is_repeated: Tensor, passes: Sequence[Pass], refusal: Refusal, reason: str
) -> Tensor:
    """Returns `x`, whose second derivative raises unless the function ignores the marked elements.

    It ignores them if its gradient there is zero, and stays zero when the matrix moves. This runs
    at the level of the inner derivative, and one of the two must be in reverse mode.
    """
    inner, outer = passes[:2]

    def must_be_zero(given: Tensor, is_repeated: Tensor) -> None:
        refusal.where(is_repeated & (given != 0), reason)

    def checked(x: Tensor) -> Tensor:
        return watched(x, must_be_zero, [is_repeated], refusal.name)

    if inner.mode is Mode.FORWARD:
        dual: Tensor = internals.make_dual(*map(checked, internals.unpack_dual(x)))
        return dual

    # The outer backward pass takes a second derivative only if it goes through the inner gradient.
    is_second_pass = False

    def note_second_pass(*_: Tensor) -> None:
        nonlocal is_second_pass
        is_second_pass = True

    def check_outer_gradient(saved: Sequence[Tensor], given: Tensors, *_: object) -> Tensors:
        if is_second_pass and given[0] is not None:
            must_be_zero(given[0].detach(), *saved)
        return [None]

    def checking_zeros(x: Tensor, is_repeated: Tensor) -> Tensor:
        derivative = attach.Derivative(refusal.name, [2], check_outer_gradient, lambda *_: [None])
        return attach.attach(derivative, [x], [torch.zeros_like(x)], [is_repeated])[0]

    def check_inner_gradient(gradient: Tensor) -> Tensor:
        if internals.is_any_true(is_repeated & (gradient != 0)):
            return refusing_in(x, gradient, refusal.message(reason))
        if outer.mode is Mode.FORWARD:
            return checked(gradient)
        return watched(gradient, note_second_pass, [], refusal.name)

    if outer.mode is Mode.REVERSE:
        x = x + at_level(outer.level, checking_zeros, x, is_repeated)
    return with_backward(x, check_inner_gradient, refusal.name)


def change_of(matrix: Tensor, passes: Sequence[Pass], message: str) -> Tensor:
    """Returns zeros with the derivative of `matrix`, which raise if a third derivative follows.

    That could be a further pass of plain autograd, or come from `create_graph=True`.
    """
    # This wrapper dies when the inner level ends. Until then, that level can differentiate its own
    # gradient, which would be one derivative more than `passes` lists.
    witness = matrix.detach()
    change, source = matrix - witness, wrappers.plain(matrix)

    def refuse(_: Tensor) -> Tensor:
        raise RuntimeError(message)

    def at_inner_level(gradient: Tensor) -> Tensor:
        if internals.is_dead_tensor_wrapper(witness):
            return gradient
        return at_level(passes[0].level, lambda g: with_backward(g, refuse, message), gradient)

    def in_plain_autograd(gradient: Tensor) -> Tensor:
        return refusing_in(source, gradient, message)

    if not passes[-1].is_certain:
        with levels.outside():
            wrappers.plain(change).register_hook(refuse if len(passes) > 2 else in_plain_autograd)
    return with_backward(change, at_inner_level, message)
