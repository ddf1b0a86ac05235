"""`laplacian` and `laplacian_grad_and_value`; see NOTE [ Forward Laplacian ] for how they work."""

from __future__ import annotations

import logging
from functools import wraps

import torch
from torch import Tensor

from ..core import levels, logs
from ..core.quick_trees import tree_flatten, tree_unflatten
from ..core.type_names import Args, Function, Kwargs, PyTree
from ..graphs.export import non_strict

Argnums = int | tuple[int, ...]


def _positions(name: str, argnums: Argnums, count: int) -> list[int]:
    given = argnums if isinstance(argnums, tuple) else (argnums,)
    if not given or not all(isinstance(i, int) for i in given):
        raise RuntimeError(f"{name}: argnums must be an int or a tuple of ints, got {argnums}")
    for i in given:
        if not -count <= i < count:
            raise RuntimeError(f"{name}: Got argnum={i}, but only {count} positional inputs")
    positions = [i % count for i in given]
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"{name}: argnums elements must be unique, got {argnums}")
    return positions


def _check_leaves(name: str, leaves: list[object], what: str, may_be_complex: bool) -> None:
    kind = "floating point or complex" if may_be_complex else "real floating point"
    if not leaves:
        raise RuntimeError(f"{name}: {what} must hold at least one tensor")
    for x in leaves:
        if not isinstance(x, Tensor):
            raise RuntimeError(f"{name}: {what} must hold only {kind} tensors, got {type(x)}")
        if not x.is_floating_point() and not (may_be_complex and x.is_complex()):
            raise RuntimeError(f"{name}: {what} must hold only {kind} tensors, got {x.dtype}")
        if x.layout != torch.strided or x.is_nested:
            raise RuntimeError(f"{name}: {what} must hold only dense tensors")


def _call(func: Function, args: list[object], kwargs: Kwargs) -> PyTree:
    """Calls `func`. For the log, anomaly mode makes each autograd node remember its line."""
    if torch.compiler.is_dynamo_compiling():
        return func(*args, **kwargs)
    levels.state(levels.depth()).reads_graph = True
    if torch.is_anomaly_enabled() or not logs.about("laplacian").isEnabledFor(logging.INFO):
        return func(*args, **kwargs)
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        return func(*args, **kwargs)


def _differentiate(
    outputs: list[Tensor], inputs: list[Tensor], with_gradients: bool
) -> list[Tensor]:
    if torch.compiler.is_dynamo_compiling():
        from ..graphs.laplacian.in_graph import differentiate
    else:
        from ..graphs.laplacian.walk import differentiate
    found: list[Tensor] = differentiate(outputs, inputs, with_gradients)
    return found


def _derivatives(
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    with_gradients: bool,
    args: Args,
    kwargs: Kwargs,
) -> tuple[PyTree, PyTree, PyTree, PyTree]:
    """Returns the Laplacian, the gradient or None, the value, and the aux or None."""
    name = "laplacian_grad_and_value" if with_gradients else "laplacian"
    positions = _positions(name, argnums, len(args))
    chosen = tuple(args[i] for i in positions)
    primals, in_spec = tree_flatten(chosen if isinstance(argnums, tuple) else chosen[0])
    _check_leaves(name, primals, "the differentiated arguments", may_be_complex=False)

    def run(*inputs: Tensor) -> tuple[PyTree, tuple[list[Tensor], list[PyTree]]]:
        tracked, given = tree_unflatten(list(inputs), in_spec), list(args)
        for i, x in zip(
            positions, tracked if isinstance(argnums, tuple) else [tracked], strict=True
        ):
            given[i] = x
        value, aux = _call(func, given, kwargs), []
        if has_aux:
            if not isinstance(value, tuple) or len(value) != 2:
                raise RuntimeError(f"{name}: with has_aux=True, func must return (output, aux)")
            value, aux = value[0], [value[1]]
        outputs = tree_flatten(value)[0]
        _check_leaves(name, outputs, "the result of func", may_be_complex=True)
        return value, (_differentiate(outputs, list(inputs), with_gradients), aux)

    value, _, (found, aux) = torch.func.vjp(run, *primals, has_aux=True)  # type: ignore[misc]
    outputs, out_spec = tree_flatten(value)
    count, gradient = len(outputs), None
    if with_gradients:
        starts = range(count, len(found), len(primals))
        rows = [tree_unflatten(found[i : i + len(primals)], in_spec) for i in starts]
        gradient = tree_unflatten(rows, out_spec)
    return tree_unflatten(found[:count], out_spec), gradient, value, aux[0] if has_aux else None


def _finished(func: Function, transformed: Function) -> Function:
    """Gives the transformed function the name of `func`, and lets torch.export trace below it."""
    if torch.compiler.is_dynamo_compiling():
        return transformed
    return wraps(func, updated=())(non_strict.exportable(transformed))


def laplacian(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Returns a function that computes the Laplacian of `func`, the trace of its Hessian.

    The Hessian is never formed. Parts of `func` whose elements depend on few inputs, such as a
    layer that is applied to each particle, cost only as much as those inputs need.

    The result is that of two backward passes, so `no_grad`, `detach`, hooks and a custom Function's
    backward all count. With a hook, or a backward that is not linear in its gradient, each element
    of the output costs a whole Hessian. Repeated eigenvalues or singular values raise an error.
    torch.compile specialises on all sizes that `func` sees, so map a batch with `vmap`.

    Args:
        func: A function that returns a real or complex tensor, or a tree of them.
        argnums: The position of the argument to differentiate, or a tuple of positions. Each is a
            real tensor or a tree of them. The sum runs over all their elements.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        A function of the same arguments. It returns the Laplacian of each element of the output,
        with the output's structure and shapes, or `(laplacian, aux)` if `has_aux` is true.

    Example:
        >>> x = torch.randn(5)
        >>> assert torch.allclose(laplacian(lambda x: x.sin().sum())(x), -x.sin().sum())
    """

    def transformed(*args: object, **kwargs: object) -> PyTree:
        found, _, _, aux = _derivatives(func, argnums, has_aux, False, args, kwargs)
        return (found, aux) if has_aux else found

    return _finished(func, transformed)


def laplacian_grad_and_value(
    func: Function, argnums: Argnums = 0, has_aux: bool = False
) -> Function:
    """Acts as :func:`laplacian`, and also returns the gradient and the value, from the same pass.

    Returns:
        A function that returns `(laplacian, gradient, output)`, or `(laplacian, gradient, (output,
        aux))` if `has_aux` is true. The gradient is laid out as :func:`torch.func.jacrev` lays out
        a Jacobian. That of a complex output is the derivative of its real part, plus i times that
        of its imaginary part. It is dense, so map independent rows with `vmap`.

    Example:
        >>> x = torch.randn(5)
        >>> trace, gradient, _ = laplacian_grad_and_value(lambda x: -x.square().sum() / 2)(x)
        >>> kinetic_energy = -0.5 * (trace + gradient.square().sum())
    """

    def transformed(*args: object, **kwargs: object) -> PyTree:
        found, gradient, value, aux = _derivatives(func, argnums, has_aux, True, args, kwargs)
        return found, gradient, (value, aux) if has_aux else value

    return _finished(func, transformed)
