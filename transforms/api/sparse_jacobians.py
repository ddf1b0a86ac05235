"""Defines sparse_jacobian and sparse_hessian; see NOTE [ Sparse Jacobians ] in graphs/sparsity."""

# Dynamo in torch 2.6 cannot evaluate the annotations of the inner functions.
from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import internals
from ..core.quick_trees import tree_flatten, tree_leaves, tree_unflatten
from ..core.type_names import Function, PyTree
from ..graphs.sparsity import finding, matrices
from .jacobians import Argnums, named_like


def _check_arguments(name: str, primals: Sequence[object]) -> None:
    if not primals:
        raise RuntimeError(f"{name}: Expected at least one tensor to differentiate in.")
    for x in primals:
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided):
            got = f"a {x.layout} tensor of {x.dtype}" if isinstance(x, Tensor) else type(x)
            raise RuntimeError(
                f"{name}: Expected dense tensors of real floating point numbers to differentiate "
                f"in, got {got}."
            )


def _check_results(name: str, results: Sequence[object]) -> None:
    if not results:
        raise RuntimeError(f"{name}: Expected the function to return at least one tensor.")
    for y in results:
        is_inexact = isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex())
        if not (isinstance(y, Tensor) and is_inexact and y.layout == torch.strided):
            got = f"a {y.layout} tensor of {y.dtype}" if isinstance(y, Tensor) else type(y)
            raise RuntimeError(
                f"{name}: Expected the function to return dense floating point or complex tensors, "
                f"got {got}. Return anything else as an aux, with has_aux=True."
            )


def _jacobian(
    name: str,
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    cache: finding.Cache | None,
    args: tuple[object, ...],
) -> PyTree:
    chosen = internals.slice_argnums(tuple(range(len(args))), argnums)
    is_single = isinstance(argnums, int)
    primals, spec = tree_flatten(args[chosen[0]] if is_single else tuple(args[i] for i in chosen))
    _check_arguments(name, primals)
    # The function puts here its aux without the tensors, and the structure of its result.
    auxes, result_specs = [], []

    def of_chosen(trees: PyTree) -> tuple[PyTree, list[Tensor]]:
        given = list(args)
        for place, i in enumerate(chosen):
            given[i] = trees if is_single else trees[place]
        output = func(*given)
        if has_aux and not (isinstance(output, tuple) and len(output) == 2):
            raise RuntimeError(
                f"{name}: Expected the function to return a tuple (output, aux), as has_aux=True."
            )
        output, aux = output if has_aux else (output, ())
        _check_results(name, tree_leaves(output))
        aux, aux_spec = tree_flatten(aux)
        auxes.append((aux_spec, [(i, x) for i, x in enumerate(aux) if not isinstance(x, Tensor)]))
        return output, [x for x in aux if isinstance(x, Tensor)]

    def flat(*leaves: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        f = torch.func.jacrev(of_chosen, has_aux=True) if name == "sparse_hessian" else of_chosen
        output, aux = f(tree_unflatten(leaves, spec))
        results, result_spec = tree_flatten(output)
        result_specs.append(result_spec)
        return results, aux

    blocks, values, tensors = finding.evaluate(flat, primals, cache)
    found = [matrices.matrix_of(block, values[i]) for i, block in enumerate(blocks)]
    width = len(primals)
    rows = [tree_unflatten(found[i : i + width], spec) for i in range(0, len(found), width)]
    jacobian = tree_unflatten(rows, result_specs[-1])
    if not has_aux:
        return jacobian
    is_eager = not torch.compiler.is_dynamo_compiling()
    aux, (aux_spec, others) = list(tensors), auxes[-1]
    for i, x in others:
        aux.insert(i, x)
        if is_eager and cache is not None and not isinstance(x, int | float | str | None):
            cache.replayer.is_ruled_out = True
    return jacobian, tree_unflatten(aux, aux_spec)


def _transformed(name: str, func: Function, argnums: Argnums, has_aux: bool) -> Function:
    cache = None if torch.compiler.is_dynamo_compiling() else finding.Cache(func, (name, argnums))

    def run(*args: object) -> PyTree:
        return _jacobian(name, func, argnums, has_aux, cache, args)

    return named_like(func, run)


def sparse_jacobian(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Returns a function that computes the Jacobian of `func` as a sparse matrix.

    It finds the entries that can be nonzero, and takes one jvp or vjp for each group of columns or
    rows that do not overlap. That work is kept, and each later call checks that it still applies.
    `func` runs once in each call. The entries are those of plain autograd, so hooks and no_grad
    count. An entry that is zero only at this point is stored too.

    Args:
        func: takes real tensors or trees of them, and returns real or complex ones.
        argnums: the positions of the arguments to differentiate in.
        has_aux: whether `func` returns `(output, aux)`. The new function returns `(jacobian, aux)`.

    Returns:
        A function whose result has the structure of `jacrev`'s. Each leaf is a CSR tensor with a
        row for each element of one result and a column for each element of one argument. Inside
        another transform it is a `SparseMatrix`, whose values can be mapped and differentiated.

    Example:
        >>> sparse_jacobian(lambda x: x[1:] * x[:-1])(torch.tensor([1.0, 2.0, 3.0])).to_dense()
        tensor([[2., 1., 0.],
                [0., 3., 2.]])
    """
    return _transformed("sparse_jacobian", func, argnums, has_aux)


def sparse_hessian(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Returns a function that computes the Hessian of `func` as a sparse matrix.

    It is the `sparse_jacobian` of the gradient, and takes the same arguments. For a function of n
    numbers with one result, the matrix is n by n. With m results it is m such matrices, one above
    the other, and their gradients are dense.
    """
    return _transformed("sparse_hessian", func, argnums, has_aux)
