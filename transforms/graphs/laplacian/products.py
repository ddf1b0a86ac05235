"""The forward Laplacian's rules for matrix products, determinants and decompositions."""

import torch
from torch import Tensor

from ...core import wrappers
from ...handlers.repeated_values import clusters
from ...handlers.repeated_values.refusals import Refusal
from . import generic, jets, tables
from .jets import Jacobian, Jet
from .steps import Found, Rule, Step, as_factor, bilinear, each, nonlinear, pull_back
from .tables import Shape


def _inner_expanded(values: Tensor, dim: int, size: int) -> Tensor:
    sizes = list(values.shape)
    sizes[dim] = size
    return jets.expand(values, sizes)


def _has_whole_rows(x: Tensor, jet: Jet, lead: int) -> bool:
    """Whether a part of the jet, after `lead` dimensions, is not broadcast along the last one."""
    return x.dim() > lead and x.shape[-1] == jet.shape[-1]


def _jacobian_times(jet: Jet, matrix: Tensor, is_left: bool) -> Jacobian:
    """Returns the Jacobian of `x @ matrix` if the jet of x `is_left`, or else of `matrix @ x`."""
    jacobian, ndim = jet.first, len(jet.shape)
    inner = ndim - 1 if is_left else ndim - 2
    if tables.is_disjoint_along(jacobian.table, inner):
        # Each input then meets one row or column of the matrix, and there is nothing to add up.
        place = ndim if is_left else ndim - 2
        wide = jets.reshaped(jet._replace(laplacian=None), _with_one(jet.shape, place))
        wide = jets.scaled(wide, matrix.unsqueeze(-3 if is_left else -1))
        sizes = (*jet.shape, matrix.shape[-1]) if is_left else (*matrix.shape, jet.shape[-1])
        shape = tuple(map(int, sizes))
        summed = jets.summed(jets.broadcast(wide, shape), [ndim - 1])
        found = jets.reshaped(summed, shape[:-2] + shape[-1:]).first
        # With its slots in front, a later product takes them as more rows of one matrix.
        return Jacobian.of(found.table, found.values().contiguous())
    jacobian = jets.aligned(jacobian, [inner])
    if is_left and ndim == 2 and _has_whole_rows(rows := jacobian.multiplied().rows, jet, lead=1):
        return Jacobian.of(jacobian.table, rows @ matrix)
    values = _inner_expanded(jacobian.values(), inner + 1, jet.shape[inner])
    return Jacobian.of(jacobian.table, values @ matrix if is_left else matrix @ values)


def _with_one(shape: Shape, place: int) -> Shape:
    return (*shape[:place], 1, *shape[place:])


def _times(step: Step, jet: Jet, matrix: Tensor, shape: Shape, is_left: bool) -> Jet:
    jacobian = _jacobian_times(jet, matrix, is_left) if step.wants_jacobian else None
    if jet.laplacian is None:
        return Jet(shape, jacobian, None)
    if is_left and len(shape) == 2 and _has_whole_rows(jet.laplacian, jet, lead=0):
        return Jet(shape, jacobian, jet.laplacian @ matrix)
    laplacian = jets.expand(jet.laplacian, jet.shape)
    return Jet(shape, jacobian, laplacian @ matrix if is_left else matrix @ laplacian)


def _cross_term(a: Jet, b: Jet) -> Tensor | None:
    """Returns the sum over the inputs of J_a @ J_b."""
    ndim, size = len(a.shape), a.shape[-1]
    left = tables.union((a.first.table,), (ndim - 1,))
    right = tables.union((b.first.table,), (ndim - 2,))
    # Each slot of one factor meets the slot of the same input in the other, if both get a table
    # that is the same for the whole matrix. Otherwise each pair of slots is tried.
    options = (tables.union((table,), (ndim - 2, ndim - 1)) for table in (left, right))
    shared = min(options, key=lambda table: table.slots)
    is_paired = left.slots * right.slots < shared.slots
    if not is_paired:
        left = right = shared
    x, y = a.first.in_slots(left), b.first.in_slots(right)
    if x is None or y is None:
        return None
    x, y = _inner_expanded(x, -1, size), _inner_expanded(y, -2, size)
    if not is_paired:
        return torch.einsum("k...ic,k...cj->...ij", x, y)
    if (same := tables.matches(left, right)) is None:
        return None
    return torch.where(tables.as_operand(same, x.device), x.unsqueeze(1) @ y, 0).sum((0, 1))


def _matrix_product(left: str, right: str, has_addend: bool = False) -> Rule:
    """Returns the rule for a node that saves its two factors under these names."""

    def formula(step: Step) -> Found:
        a, b = map(step.typed, step.inputs[-2:])
        # A vector counts as one row on the left, and as one column on the right.
        shape = step.shape if len(step.shape) > 1 else (*step.shape, 1, 1)[:2]
        a = a and (a if len(a.shape) > 1 else jets.reshaped(a, (1, *a.shape)))
        b = b and (b if len(b.shape) > 1 else jets.reshaped(b, (*b.shape, 1)))
        names = [name for jet, name in ((a, right), (b, left)) if jet]
        if any(wrappers.plain(step.option(name)).layout != torch.strided for name in names):
            return generic.by_backward(step)
        terms = []
        if a:
            y = step.tensor(right)
            terms.append(_times(step, a, y if y.dim() > 1 else y.unsqueeze(1), shape, True))
        if b:
            x = step.tensor(left)
            terms.append(_times(step, b, x if x.dim() > 1 else x.unsqueeze(0), shape, False))
        found = jets.total(terms)
        if found and a and b:
            found = found.adding(jets.times(_cross_term(a, b), 2))
        found = found and jets.reshaped(found, step.shape)
        if not has_addend:
            return found
        addend, beta = step.operand(0), step.option("beta")
        addend = jets.scaled(addend, beta) if addend and beta else None
        return jets.total([found and jets.scaled(found, step.option("alpha")), addend])

    return bilinear(formula, first=int(has_addend))


def _gradient(step: Step, place: int) -> Tensor:
    """Returns the derivative of one number for each matrix, which must be holomorphic."""
    shape, dtype, device = step.results[place]
    ones = torch.ones(shape, dtype=dtype, device=device)
    (gradient,) = pull_back([(step.node, place)], [ones], step.edges)
    assert gradient is not None
    return as_factor(gradient).conj()


def _first_order(step: Step, gradient: Tensor) -> Jet:
    ndim, jet = len(step.input.shape), step.for_linear_part(step.input)
    found = jets.summed(jets.scaled(jet, gradient), [ndim - 2, ndim - 1])
    return jets.reshaped(found, step.shape)


def _disjoint_dim(jet: Jet) -> int | None:
    """Returns the dim along which to sum a row, or a column, if each input is in only one."""
    ndim = len(jet.shape)
    for along, across in (ndim - 1, ndim - 2), (ndim - 2, ndim - 1):
        if tables.is_disjoint_along(tables.union((jet.first.table,), (along,)), across):
            return along
    return None


def _log_determinant(step: Step) -> list[Jet | None]:
    """The second-order term of log det A is minus the sum over the inputs of tr((A^-1 J)^2)."""
    jet, ndim, is_complex = step.input, len(step.input.shape), step.results[0].dtype.is_complex
    if step.used == [0] and not is_complex:
        return [None] * len(step.results)
    inverse_transposed = _gradient(step, 1)
    if (along := _disjoint_dim(jet)) is not None:
        # As in a Slater determinant, each J has one row. Then A^-1 J has one eigenvalue.
        weighted = jet.first.scaled(inverse_transposed)
        rows = jets.summed_jacobian(weighted, jet.shape, [along])
        traces = rows.base.squares().sum((-2, -1))
    else:
        values = jets.aligned(jet.first, [ndim - 2, ndim - 1]).expanded(jet.shape)
        product = values @ inverse_transposed.mT
        traces = (product * product.mT).sum((0, -2, -1))
    logarithm = _first_order(step, inverse_transposed).adding(-traces)
    found: list[Jet | None] = [None] * len(step.results)
    found[1] = jets.mapped(logarithm, torch.real) if is_complex else logarithm
    if is_complex and 0 in step.used:
        found[0] = _phase(step, logarithm, inverse_transposed)
    return found


def _phase(step: Step, logarithm: Jet, inverse_transposed: Tensor) -> Jet:
    """The sign of a complex determinant is exp(i Im log det A)."""
    if logarithm.jacobian is None:
        ndim = len(step.input.shape)
        weighted = jets.summed(jets.scaled(step.input, inverse_transposed), [ndim - 2, ndim - 1])
        logarithm = logarithm._replace(jacobian=jets.reshaped(weighted, step.shape).jacobian)
    sign = step.tensor("sign")
    return jets.chained(jets.mapped(logarithm, lambda x: 1j * x.imag), sign, sign)


def _each_matrix(step: Step) -> list[Jet | None]:
    ndim = len(step.input.shape)
    return generic.by_backward(step, (ndim - 2, ndim - 1))


def _solution(step: Step) -> Found:
    """The systems of a batch are apart. With a fixed triangular matrix, so are the columns."""
    ndim = len(step.shape)
    if ndim < 2 or any(jet and len(jet.shape) != ndim for jet in step.inputs):
        return generic.by_backward(step)
    is_fixed = step.node.name().startswith("LinalgSolveTriangular") and not step.inputs[0]
    if is_fixed:
        return generic.by_backward(step, [ndim - 2 if step.option("left") else ndim - 1])
    return generic.by_backward(step, (ndim - 2, ndim - 1))


def _determinant(step: Step) -> list[Jet | None]:
    """A determinant is linear in each row, so an input that is in one row adds no curvature."""
    if _disjoint_dim(step.input) is None:
        return _each_matrix(step)
    return [_first_order(step, _gradient(step, 0)), *[None] * (len(step.results) - 1)]


_REPEATED = "laplacian does not support them. Take the trace of torch.func.hessian"


def _eigh(step: Step) -> list[Jet | None]:
    is_repeated = clusters.repeated_eigenvalues(step.tensor("eigenvalues").detach())
    Refusal("linalg.eigh").where(is_repeated, _REPEATED)
    return _each_matrix(step)


def _svd(step: Step) -> list[Jet | None]:
    shape, dtype, _ = step.argument(0)
    like_matrix = torch.empty(shape, dtype=dtype, device="meta")
    is_repeated = clusters.repeated_singular_values(step.tensor("S").detach(), like_matrix, False)
    Refusal("linalg.svd").where(is_repeated, _REPEATED)
    return _each_matrix(step)


_OF_ONE_MATRIX = "LinalgInvEx LinalgCholeskyEx LinalgMatrixExp LinalgQr LinalgLu LinalgEig"

RULES: dict[str, Rule] = {
    **each("Mm Bmm", _matrix_product("self", "mat2")),
    **each("Mv", _matrix_product("self", "vec")),
    **each("Dot", _matrix_product("self", "tensor")),
    **each("Addmm", _matrix_product("mat1", "mat2", has_addend=True)),
    **each("Addmv", _matrix_product("mat", "vec", has_addend=True)),
    **each("Baddbmm", _matrix_product("batch1", "batch2", has_addend=True)),
    **each("LinalgSlogdet LinalgSmallSlogdet", nonlinear(_log_determinant)),
    **each("LinalgDet LinalgSmallDet", nonlinear(_determinant)),
    **each(_OF_ONE_MATRIX, nonlinear(_each_matrix)),
    **each("LinalgSolveEx LinalgSmallSolve LinalgSolveTriangular", nonlinear(_solution)),
    **each("LinalgEigh", nonlinear(_eigh)),
    **each("LinalgSvd", nonlinear(_svd)),
}
