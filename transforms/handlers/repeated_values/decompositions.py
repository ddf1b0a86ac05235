"""Second derivatives of singular values and eigenvalues that repeat.

NOTE [ Repeated values ]
A smooth symmetric function f of a matrix's values s is smooth in the matrix, also where values
repeat. Its Hessian holds the quotients (f_i - f_j) / (s_i - s_j), which the usual formulas turn
into 0 / 0 there. The limit is f_ii - f_ij, called the cluster's curvature here. It depends on f,
which no formula of the decomposition can see.

If no values repeat, the usual formulas are left alone. Otherwise the values keep their bits, and
get the derivatives of their Taylor polynomial of degree two. Its terms within a cluster are found
in one of two ways:

- If one of the two derivatives is in forward mode, the vectors of each cluster are chosen so that
  its tangent is diagonal there. Then those terms vanish.
- If both are in reverse mode, the inner backward pass measures the curvature, by differentiating
  the gradient that it receives.

Vectors, and the values of a matrix that is not Hermitian, have a second derivative only where the
value does not repeat. That is enough for a function that ignores the rest, such as the leading
component of data that lacks full rank. simple_values.py has those derivatives, and a backward pass
shows what the function ignores.

The rest raises: a third derivative, and a function that treats repeated values differently, such as
the largest of them. A traced graph cannot choose its formulas by the values, so there only
torch.func.hessian of a function that uses no vector and no repeated value is allowed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, levels, tracing
from ...core.levels import GRAD, JVP, VMAP
from . import clusters
from .passes import Mode, Pass, at_level, passes_of, with_backward
from .refusals import (
    NOT_HERMITIAN,
    NOT_SMOOTH,
    OF_VECTORS,
    THIRD,
    TRACED,
    Refusal,
    only_once,
    with_undefined_curvature,
)
from .second_order import can_ignore_repeated, to_second_order, where_simple

_SUPPORTED = GRAD, JVP, VMAP


def _in_a_graph(
    values: Tensor, is_repeated: Tensor, passes: Sequence[Pass], refusal: Refusal
) -> Tensor:
    """Returns the values of a traced jvp over grad, with their usual formulas.

    The graph raises when it runs, unless the function ignores the repeated values.
    """
    inner, outer = passes[:2]
    # At an exact tie the formulas give NaN even to a function that ignores the tied values.
    refusal.where(values.diff() == 0, TRACED)
    if "svd" in refusal.name:
        refusal.where(is_repeated & (values == 0), TRACED)

    def moves(gradient: Tensor) -> Tensor:
        tangent = internals.unpack_dual(gradient).tangent
        return torch.zeros_like(gradient, dtype=torch.bool) if tangent is None else tangent != 0

    def guarded(values: Tensor, is_repeated: Tensor) -> Tensor:
        def checking(gradient: Tensor) -> Tensor:
            is_used = (gradient != 0) | at_level(outer.level, moves, gradient)
            refusal.where(is_repeated & is_used, TRACED)
            return gradient

        return with_backward(values, checking, refusal.name)

    return at_level(inner.level, guarded, values, is_repeated)


def _decompose(name: str, matrix: Tensor, options: Sequence[Any]) -> list[Tensor]:
    """Runs linalg.svd, linalg.eigh or linalg.eig, and mends the second derivative if need be."""
    refusal = Refusal(name)
    is_svd, is_general = "svd" in name, name in ("linalg.eig", "linalg.eigvals")
    wants_vectors = "vals" not in name

    def run(matrix: Tensor) -> list[Tensor]:
        if not is_svd:
            return list((torch.linalg.eig if is_general else torch.linalg.eigh)(matrix, *options))
        return list(torch.linalg.svd(matrix, wants_vectors and options[0], driver=options[-1]))

    def refusing(reason: str) -> list[Tensor]:
        return run(only_once(matrix, refusal.message(reason)))

    results = run(matrix)
    place = 1 if is_svd else 0
    values = results[place].detach()
    if is_svd:
        is_repeated = clusters.repeated_singular_values(values, matrix, resolves_small=False)
    elif is_general:
        is_repeated = clusters.repeated_general_eigenvalues(
            values, results[1].detach(), matrix.detach()
        )
    else:
        is_repeated = clusters.repeated_eigenvalues(values)
    is_traced = not tracing.has_values(is_repeated)
    if not is_traced and not internals.is_any_true(is_repeated):
        return results

    passes = passes_of(matrix)
    if any(level.kind not in _SUPPORTED for level in levels.stack()):
        refusal.where(is_repeated, "functionalize does not support a second derivative")
        return results
    if len(passes) < 2:
        return results
    if sum(one.is_certain for one in passes) > 2:
        refusal.where(is_repeated, THIRD)
        return results

    if is_svd and not wants_vectors:
        is_repeated = clusters.repeated_singular_values(values, matrix, resolves_small=True)
    inner, outer = passes[:2]
    if is_traced and not outer.is_certain:
        return with_undefined_curvature(results, matrix, is_repeated.any(-1))
    if is_traced:
        is_jvp_of_grad = inner.mode is Mode.REVERSE and outer.mode is Mode.FORWARD
        if is_jvp_of_grad and inner.level != outer.level and not (wants_vectors or is_general):
            results[place] = _in_a_graph(results[place], is_repeated, passes, refusal)
        else:
            refusal.where(is_repeated, TRACED)
        return results
    if inner.level == outer.level or (inner.mode is Mode.FORWARD and not outer.is_certain):
        # Choosing the vectors by the tangent would change a first derivative that may be the last.
        reason = "plain autograd cannot differentiate a jvp. Use torch.func for both derivatives"
        return refusing(reason) if internals.is_any_true(is_repeated) else results

    # Only a backward pass shows which results the function ignores.
    shows_use = Mode.REVERSE in (inner.mode, outer.mode)
    # Autocast may have widened the matrix for the decomposition, and must narrow nothing else.
    matrix = matrix.to(torch.promote_types(matrix.dtype, values.real.dtype))
    with internals.disable_autocast():
        if not wants_vectors and not is_general:
            mended = results.copy()
        elif shows_use and can_ignore_repeated(name, matrix, results):
            mended = [
                where_simple(i, matrix, results, is_repeated, passes, refusal)
                if (is_general if i == place else wants_vectors)
                else result
                for i, result in enumerate(results)
            ]
        else:
            mended = refusing(NOT_HERMITIAN if is_general else OF_VECTORS)
        if not is_general:
            mended[place] = to_second_order(matrix, results, passes, refusal)
    return mended


def _for_spectral_norm(matrix: Tensor, order: float, dims: Sequence[int]) -> Tensor:
    """Returns the argument of matrix_norm, with no second derivative if its extreme value is tied.

    amax shares its gradient among equal values, so the norm would seem to treat them alike.
    """
    if not tracing.has_values(matrix) or any(
        level.kind not in _SUPPORTED for level in levels.stack()
    ):
        return matrix
    values = torch.linalg.svd(matrix.detach().movedim(tuple(dims), (-2, -1)), False).S
    extremes = values[..., :2] if order > 0 else values[..., -2:]
    if not internals.is_any_true(extremes.diff().eq(0)):
        return matrix
    return only_once(matrix, Refusal("linalg.matrix_norm").message(NOT_SMOOTH))


def _handle(operator: str, arguments: list[Any]) -> list[Tensor]:
    name = operator.replace("aten::linalg_", "linalg.")
    with internals.DisableTorchFunction():
        if name == "linalg.matrix_norm":
            return [_for_spectral_norm(*arguments[:3])]
        results = _decompose(name, arguments[0], arguments[1:])
    return [results[1 if "svd" in name else 0]] if "vals" in name else results


# BatchRulesRepeatedValues.cpp calls this operator.
_library = torch.library.Library("_repeated_values", "FRAGMENT")
_library.define("decompose(str operator, Any[] arguments) -> Any[]")
_library.impl("decompose", _handle, "CPU")
