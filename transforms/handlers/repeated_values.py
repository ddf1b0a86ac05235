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

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..autograd import attach
from ..core import batch_dims, internals, levels, tracing, wrappers
from ..core.batch_dims import Tensors
from ..core.levels import GRAD, JVP, VMAP
from . import simple_values, value_clusters
from .value_clusters import Clusters

_SUPPORTED = GRAD, JVP, VMAP


class _Mode(enum.Enum):
    FORWARD = enum.auto()
    REVERSE = enum.auto()


class _Pass(NamedTuple):
    """One derivative that may be taken of the decomposition."""

    mode: _Mode
    #: The number of its transform's level, or 0 for plain autograd.
    level: int

    @property
    def is_certain(self) -> bool:
        """A plain tensor often requires a gradient that nobody will ask for."""
        return self.level > 0 or self.mode is _Mode.FORWARD


def _passes(matrix: Tensor) -> list[_Pass]:
    """Lists the derivatives that may be taken of what is made from `matrix`, innermost first."""
    found = []
    # A copy shows which levels record now. One that is under no_grad does not.
    for layer in wrappers.layers(matrix.clone()):
        if internals.is_batchedtensor(layer) or internals.is_dead_tensor_wrapper(layer):
            continue
        level = max(internals.maybe_get_level(layer), 0)
        with levels.down_to(level):
            if layer.requires_grad:
                found.append(_Pass(_Mode.REVERSE, level))
            # A compiled graph enters forward mode without telling forward_ad of it.
            if forward_ad.unpack_dual(layer, level=0).tangent is not None:
                found.append(_Pass(_Mode.FORWARD, level))
    return found


def _at_level(number: int, f: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Calls `f` outside the levels above `number`, whose batch dims become leading dimensions.

    The tensors must all be mapped by the same vmaps.
    """
    level, tensors = levels.innermost(), tuple(map(wrappers.without_dead, tensors))
    if level is None or level.number <= number:
        return f(*tensors)
    if level.kind == VMAP:
        with levels.outside(1):
            inner, mapped = batch_dims.take_apart(tensors, level)
            result = _at_level(number, f, *inner)
        return internals.add_batch_dim(result, 0, level.number) if any(mapped) else result
    inner = [internals.unwrap_for_grad(t, level.number) for t in tensors]
    with levels.lowered():
        result = _at_level(number, f, *inner)
    wrapped: Tensor = internals.wrap_for_grad(result, level.number)
    return wrapped


def _has_values(tensor: Tensor) -> bool:
    return tracing.has_values(wrappers.plain(tensor))


class _Refusal(NamedTuple):
    """Raises the errors of one call."""

    #: The operator's name, such as "linalg.svdvals".
    name: str

    def message(self, reason: str) -> str:
        kind = "eigenvalues" if "eig" in self.name else "singular values"
        return f"{self.name}: the matrix has repeated {kind}, where {reason}"

    def where(self, condition: Tensor, reason: str) -> None:
        """Raises if `condition` holds anywhere in any sample. In a graph it does so at run time."""
        holds, message = internals.is_any_true(condition), self.message(reason)
        if _has_values(holds):
            if holds:
                raise RuntimeError(message)
        elif holds.is_cpu:
            internals.assert_async(~holds, message)
        else:
            # An assertion that fails on an accelerator cannot be caught, and this error can.
            internals.check_linalg_errors(holds.int(), message)

    def if_not_smooth(self, clusters: Clusters, gradient: Tensor, is_split: Tensor) -> None:
        self.where(clusters.are_told_apart_by(gradient.detach()) & is_split, _NOT_SMOOTH)


_NOT_SMOOTH = (
    "a function that treats them differently has no second derivative. Values count as repeated "
    "if rounding could explain their gap, so float64 may help"
)
_OF_VECTORS = (
    "their vectors have no second derivative. If only the values are needed, use svdvals or "
    "eigvalsh. If only other vectors are needed, index them and use torch.func.hessian"
)
_NOT_HERMITIAN = "they have no second derivative. For a Hermitian matrix, use eigvalsh"
_TRACED = "a compiled or traced function has no second derivative. Call it uncompiled"
_THIRD = "derivatives beyond the second are not implemented"


def _watched(
    x: Tensor, watch: Callable[..., None], constants: Sequence[Tensor], name: str
) -> Tensor:
    """Returns `x`. At every level its gradient or tangent is shown to `watch`, with `constants`."""

    def passing(saved: Sequence[Tensor], given: Tensors, *_: object) -> Tensors:
        if given[0] is not None:
            watch(given[0].detach(), *saved)
        return given

    saved, constants = (
        range(2, 2 + len(constants)),
        [wrappers.without_dead(t) for t in constants],
    )
    return attach.attach(attach.Derivative(name, saved, passing, passing), [x], [x], constants)[0]


def _refusing_in(source: Tensor, x: Tensor, message: str) -> Tensor:
    """Returns `x`, made to depend on `source` through a zero whose derivative raises that error."""
    (zero,) = attach.refusing_derivatives([torch.zeros_like(x)], [source], message)
    return x if zero is None else x + zero


def _only_once(matrix: Tensor, message: str) -> Tensor:
    """Returns `matrix`, in which a second derivative raises that error."""

    def marking(saved: Sequence[Tensor], given: Tensors, *_: object) -> Tensors:
        return given if given[0] is None else [_refusing_in(saved[0], given[0], message)]

    # The copy keeps this working if the caller later writes into the matrix.
    copy = matrix.clone()
    return attach.attach(attach.Derivative(message, [0], marking, marking), [copy], [copy])[0]


def _with_undefined_curvature(
    results: Sequence[Tensor], matrix: Tensor, repeats: Tensor
) -> list[Tensor]:
    """Returns the results, whose second derivative is NaN for a matrix that `repeats` marks.

    This stands in for `_only_once` in a graph, which keeps no backward that is written in Python.
    It adds |x|^1.5 at x = 0, whose value and slope are zero and whose curvature is infinite.
    """
    change = torch.where(repeats, (matrix - matrix.detach()).sum((-2, -1)).real, 1)
    zero = torch.where(repeats, change.abs().pow(1.5), 0).unsqueeze(-1)
    return [y + (zero if y.dim() == zero.dim() else zero.unsqueeze(-1)) for y in results]


def _with_backward(x: Tensor, backward: Callable[[Tensor], Tensor], name: str) -> Tensor:
    """Returns `x`, whose gradient at the innermost level alone passes through `backward`."""
    if not x.requires_grad:
        return x
    level = levels.depth()
    result = internals.wrap_for_grad(internals.unwrap_for_grad(x, level), level)
    derivative = attach.Derivative(
        name, (), lambda _, given, __: [None if given[0] is None else backward(given[0])]
    )
    return attach.attach_here(derivative, [x], [result], ())[0]


def _if_ignored(
    x: Tensor, is_repeated: Tensor, passes: Sequence[_Pass], refusal: _Refusal, reason: str
) -> Tensor:
    """Returns `x`, whose second derivative raises unless the function ignores the marked elements.

    It ignores them if its gradient there is zero, and stays zero when the matrix moves. This runs
    at the level of the inner derivative, and one of the two must be in reverse mode.
    """
    inner, outer = passes[:2]

    def must_be_zero(given: Tensor, is_repeated: Tensor) -> None:
        refusal.where(is_repeated & (given != 0), reason)

    def watched(x: Tensor) -> Tensor:
        return _watched(x, must_be_zero, [is_repeated], refusal.name)

    if inner.mode is _Mode.FORWARD:
        dual: Tensor = forward_ad.make_dual(*map(watched, forward_ad.unpack_dual(x)))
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
            return _refusing_in(x, gradient, refusal.message(reason))
        if outer.mode is _Mode.FORWARD:
            return watched(gradient)
        return _watched(gradient, note_second_pass, [], refusal.name)

    if outer.mode is _Mode.REVERSE:
        x = x + _at_level(outer.level, checking_zeros, x, is_repeated)
    return _with_backward(x, check_inner_gradient, refusal.name)


def _along_a_tangent(
    change: Tensor, clusters: Clusters, inner: _Pass, outer: _Pass, refusal: _Refusal
) -> Tensor:
    """The change of the values, if one of the two derivatives is in forward mode."""

    def tangent_of(x: Tensor) -> Tensor:
        tangent: Any = forward_ad.unpack_dual(x).tangent
        constant: Tensor = tangent.detach()
        return constant

    forward = inner if inner.mode is _Mode.FORWARD else outer
    tangent = _at_level(forward.level, tangent_of, change)
    is_split = clusters.are_split_by(tangent)
    result = clusters.diagonalizing(tangent).change_of_values(change)

    if inner.mode is _Mode.REVERSE:

        def checking(gradient: Tensor) -> Tensor:
            refusal.if_not_smooth(clusters, gradient, is_split)
            return gradient

        return _with_backward(result, checking, refusal.name)
    if outer.mode is _Mode.FORWARD:
        # Here the function's gradient is never seen, so the values must be truly alike.
        reason = "they are too far apart for forward over forward mode. Use torch.func.hessian"
        refusal.where(clusters.may_be_told_apart() & is_split, reason)
        return result

    # The gradient that reaches the values' tangent is the function's gradient in the values.
    def check(gradient: Tensor, is_split: Tensor, *parts: Tensor) -> None:
        refusal.if_not_smooth(Clusters.from_tensors(parts), gradient, is_split)

    primal, slopes = forward_ad.unpack_dual(result)
    constants = [is_split, *clusters.tensors()]
    watched = _watched(slopes, check, constants, refusal.name)
    dual: Tensor = forward_ad.make_dual(primal, watched)
    return dual


def _slope(y: Tensor, step: Tensor) -> Tensor:
    """The derivative of each element of `y` in the number `step`.

    One backward pass gives the weighted sum of those derivatives, and a second, in the weights,
    takes that sum apart.
    """
    if not y.requires_grad:
        return torch.zeros_like(y)
    with torch.enable_grad():
        weights = torch.zeros_like(y).requires_grad_()
        (total,) = torch.autograd.grad(y, step, weights, create_graph=True, allow_unused=True)
        if total is None or not total.requires_grad:
            return torch.zeros_like(y)
        return torch.autograd.grad(total, weights, retain_graph=True, materialize_grads=True)[0]


def _by_curvatures(change: Tensor, clusters: Clusters, outer: _Pass, refusal: _Refusal) -> Tensor:
    """The change of the values, if both derivatives are in reverse mode.

    The values get the term `step * probe`, where `step` is zero. The derivative in `step` of the
    function's gradient then shows the curvatures, which the inner backward pass hands to the terms
    within the clusters in place of that gradient.
    """
    with levels.down_to(outer.level):
        step = torch.zeros((), dtype=clusters.values.dtype, device=change.device).requires_grad_()
    # The backward pass reaches the values first, and leaves here what it finds for the matrix.
    unlike: list[Tensor] = []

    def to_curvatures(gradient: Tensor) -> Tensor:
        told_apart = clusters.are_told_apart_by(gradient.detach())
        try:
            response = _at_level(outer.level, lambda y: _slope(y, step), gradient).detach()
        except RuntimeError:
            # The function has no second derivative, but its first must not fail for that.
            if outer.is_certain:
                raise
            response, told_apart = torch.zeros_like(gradient), torch.ones_like(told_apart)
        unlike.append(told_apart)
        return clusters.curvatures(response)

    def check(direction: Tensor, told_apart: Tensor, *parts: Tensor) -> None:
        refusal.where(
            told_apart & Clusters.from_tensors(parts).are_split_by(direction), _NOT_SMOOTH
        )

    def watching(gradient: Tensor) -> Tensor:
        constants = [unlike.pop(), *clusters.tensors()]
        return _watched(gradient, check, constants, refusal.name)

    change = _with_backward(change, watching, refusal.name)
    within = _with_backward(clusters.change_within_clusters(change), to_curvatures, refusal.name)
    return clusters.change_of_values(change) + within + step * clusters.probe()


def _change_of(matrix: Tensor, passes: Sequence[_Pass], message: str) -> Tensor:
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
        return _at_level(passes[0].level, lambda g: _with_backward(g, refuse, message), gradient)

    def in_plain_autograd(gradient: Tensor) -> Tensor:
        return _refusing_in(source, gradient, message)

    if not passes[-1].is_certain:
        with levels.outside():
            wrappers.plain(change).register_hook(refuse if len(passes) > 2 else in_plain_autograd)
    return _with_backward(change, at_inner_level, message)


def _singular_triples(
    matrix: Tensor, results: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the matrix, transposed if it is wide, and then its factors U, S and V."""
    count = (values := results[1]).shape[-1]
    left, right = results[0][..., :count], results[2].mH[..., :count]
    if matrix.shape[-2] < matrix.shape[-1]:
        return matrix.mH, right, values, left
    return matrix, left, values, right


def _to_second_order(
    matrix: Tensor, results: Sequence[Tensor], passes: Sequence[_Pass], refusal: _Refusal
) -> Tensor:
    """The values among the `results` of svd or eigh, with their first and second derivative."""
    inner, outer = passes[:2]

    def at_inner_level(matrix: Tensor, *results: Tensor) -> Tensor:
        change = _change_of(matrix, passes, refusal.message(_THIRD))
        if len(results) == 2:
            values, vectors = results
            clusters = Clusters.of(vectors, values, vectors, singular=False)
        else:
            change, left, values, right = _singular_triples(change, results)
            clusters = Clusters.of(left, values, right, singular=True)
        if inner.mode is outer.mode is _Mode.REVERSE:
            return values + _by_curvatures(change, clusters, outer, refusal)
        return values + _along_a_tangent(change, clusters, inner, outer, refusal)

    return _at_level(inner.level, at_inner_level, matrix, *(t.detach() for t in results))


def _can_ignore_repeated(name: str, matrix: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether simple_values.py can differentiate these results, with quotients that are finite."""
    results = [t.detach() for t in results]
    if "svd" in name:
        if matrix.is_complex():
            return False
        values = results[1]
        fails = simple_values.inverse_gaps(values * values).isinf().any(-1)
        if matrix.shape[-2] != matrix.shape[-1]:
            fails = fails | values.reciprocal().isinf()
        return not internals.is_any_true(fails)
    values, vectors = results
    fails = ~simple_values.inverse_gaps(values).isfinite().all(-1) & ("vals" not in name)
    if values.is_complex():
        fails = fails | (
            value_clusters.conditions(vectors) ** 3 > 1 / torch.finfo(values.dtype).eps
        )
    return not internals.is_any_true(fails)


def _where_simple(
    place: int,
    matrix: Tensor,
    results: Sequence[Tensor],
    is_repeated: Tensor,
    passes: Sequence[_Pass],
    refusal: _Refusal,
) -> Tensor:
    """Returns `results[place]`, with a second derivative for the values that do not repeat."""

    def of_singular_vectors(change: Tensor, is_repeated: Tensor, *results: Tensor) -> Tensor:
        tall, left, values, right = _singular_triples(change, results)
        both = simple_values.change_of_singular_vectors(tall, left, values, right, is_repeated)
        moves = both[(place == 0) == (change.shape[-2] < change.shape[-1])]
        moves = _if_ignored(moves, is_repeated.unsqueeze(-2), passes, refusal, _OF_VECTORS)
        # The further vectors of full_matrices=True have no derivative.
        count = results[0].shape[-1] if place == 0 else results[2].shape[-2]
        moves = torch.nn.functional.pad(moves, (0, count - values.shape[-1]))
        return moves if place == 0 else moves.mT

    def of_eigenpairs(change: Tensor, is_repeated: Tensor, values: Tensor, basis: Tensor) -> Tensor:
        if values.is_complex():
            change, reason = basis.inverse() @ change.to(basis.dtype) @ basis, _NOT_HERMITIAN
        else:
            change, reason = basis.mH @ ((change + change.mH) / 2) @ basis, _OF_VECTORS
        if place == 0:
            moves = simple_values.change_of_eigenvalues(change, values, is_repeated)
            return _if_ignored(moves, is_repeated, passes, refusal, reason)
        moves = simple_values.change_of_eigenvectors(change, values, basis, is_repeated)
        return _if_ignored(moves, is_repeated.unsqueeze(-2), passes, refusal, reason)

    def at_inner_level(matrix: Tensor, is_repeated: Tensor, *results: Tensor) -> Tensor:
        change = _change_of(matrix, passes, refusal.message(_THIRD))
        change_of_result = of_singular_vectors if len(results) == 3 else of_eigenpairs
        return results[place] + change_of_result(change, is_repeated, *results)

    constants = [t.detach() for t in results]
    return _at_level(passes[0].level, at_inner_level, matrix, is_repeated, *constants)


def _in_a_graph(
    values: Tensor, is_repeated: Tensor, passes: Sequence[_Pass], refusal: _Refusal
) -> Tensor:
    """Returns the values of a traced jvp over grad, with their usual formulas.

    The graph raises when it runs, unless the function ignores the repeated values.
    """
    inner, outer = passes[:2]
    # At an exact tie the formulas give NaN even to a function that ignores the tied values.
    refusal.where(values.diff() == 0, _TRACED)
    if "svd" in refusal.name:
        refusal.where(is_repeated & (values == 0), _TRACED)

    def moves(gradient: Tensor) -> Tensor:
        tangent = forward_ad.unpack_dual(gradient, level=0).tangent
        return torch.zeros_like(gradient, dtype=torch.bool) if tangent is None else tangent != 0

    def guarded(values: Tensor, is_repeated: Tensor) -> Tensor:
        def checking(gradient: Tensor) -> Tensor:
            is_used = (gradient != 0) | _at_level(outer.level, moves, gradient)
            refusal.where(is_repeated & is_used, _TRACED)
            return gradient

        return _with_backward(values, checking, refusal.name)

    return _at_level(inner.level, guarded, values, is_repeated)


def _decompose(name: str, matrix: Tensor, options: Sequence[Any]) -> list[Tensor]:
    """Runs linalg.svd, linalg.eigh or linalg.eig, and mends the second derivative if need be."""
    refusal = _Refusal(name)
    is_svd, is_general = "svd" in name, name in ("linalg.eig", "linalg.eigvals")
    wants_vectors = "vals" not in name

    def run(matrix: Tensor) -> list[Tensor]:
        if not is_svd:
            return list((torch.linalg.eig if is_general else torch.linalg.eigh)(matrix, *options))
        return list(torch.linalg.svd(matrix, wants_vectors and options[0], driver=options[-1]))

    def refusing(reason: str) -> list[Tensor]:
        return run(_only_once(matrix, refusal.message(reason)))

    results = run(matrix)
    place = 1 if is_svd else 0
    values = results[place].detach()
    if is_svd:
        is_repeated = value_clusters.repeated_singular_values(values, matrix, resolves_small=False)
    elif is_general:
        is_repeated = value_clusters.repeated_general_eigenvalues(
            values, results[1].detach(), matrix.detach()
        )
    else:
        is_repeated = value_clusters.repeated_eigenvalues(values)
    is_traced = not _has_values(is_repeated)
    if not is_traced and not internals.is_any_true(is_repeated):
        return results

    passes = _passes(matrix)
    if any(level.kind not in _SUPPORTED for level in levels.stack()):
        refusal.where(is_repeated, "functionalize does not support a second derivative")
        return results
    if len(passes) < 2:
        return results
    if sum(one.is_certain for one in passes) > 2:
        refusal.where(is_repeated, _THIRD)
        return results

    if is_svd and not wants_vectors:
        is_repeated = value_clusters.repeated_singular_values(values, matrix, resolves_small=True)
    inner, outer = passes[:2]
    if is_traced and not outer.is_certain:
        return _with_undefined_curvature(results, matrix, is_repeated.any(-1))
    if is_traced:
        is_jvp_of_grad = inner.mode is _Mode.REVERSE and outer.mode is _Mode.FORWARD
        if is_jvp_of_grad and inner.level != outer.level and not (wants_vectors or is_general):
            results[place] = _in_a_graph(results[place], is_repeated, passes, refusal)
        else:
            refusal.where(is_repeated, _TRACED)
        return results
    if inner.level == outer.level or (inner.mode is _Mode.FORWARD and not outer.is_certain):
        # Choosing the vectors by the tangent would change a first derivative that may be the last.
        reason = "plain autograd cannot differentiate a jvp. Use torch.func for both derivatives"
        return refusing(reason) if internals.is_any_true(is_repeated) else results

    # Only a backward pass shows which results the function ignores.
    shows_use = _Mode.REVERSE in (inner.mode, outer.mode)
    # Autocast may have widened the matrix for the decomposition, and must narrow nothing else.
    matrix = matrix.to(torch.promote_types(matrix.dtype, values.real.dtype))
    with internals.disable_autocast():
        if not wants_vectors and not is_general:
            mended = results.copy()
        elif shows_use and _can_ignore_repeated(name, matrix, results):
            mended = [
                _where_simple(i, matrix, results, is_repeated, passes, refusal)
                if (is_general if i == place else wants_vectors)
                else result
                for i, result in enumerate(results)
            ]
        else:
            mended = refusing(_NOT_HERMITIAN if is_general else _OF_VECTORS)
        if not is_general:
            mended[place] = _to_second_order(matrix, results, passes, refusal)
    return mended


def _for_spectral_norm(matrix: Tensor, order: float, dims: Sequence[int]) -> Tensor:
    """Returns the argument of matrix_norm, with no second derivative if its extreme value is tied.

    amax shares its gradient among equal values, so the norm would seem to treat them alike.
    """
    if not _has_values(matrix) or any(level.kind not in _SUPPORTED for level in levels.stack()):
        return matrix
    values = torch.linalg.svd(matrix.detach().movedim(tuple(dims), (-2, -1)), False).S
    extremes = values[..., :2] if order > 0 else values[..., -2:]
    if not internals.is_any_true(extremes.diff().eq(0)):
        return matrix
    return _only_once(matrix, _Refusal("linalg.matrix_norm").message(_NOT_SMOOTH))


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
