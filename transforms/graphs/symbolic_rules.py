"""Batch rules for tracing with symbolic sizes, where the usual ones would fix those sizes.

Only the Python dispatcher sees them, so eager code does not pay for them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ..core import internals, wrappers
from ..core.internals import tree_leaves, tree_map_only

aten: Any = torch.ops.aten
Function = Callable[..., Any]

_BATCHED = internals.DispatchKey.FuncTorchBatched


def _is_mapped(x: Any) -> bool:
    return isinstance(x, Tensor) and bool(internals.maybe_get_level(x) == internals.current_level())


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, Tensor) and any(type(n) is not int for n in wrappers.plain(x).shape)


def _rule_for(*ops: Any) -> Callable[[Function], Function]:
    """The rule gets the operator first. It may decline a call with NotImplemented."""

    def run(rule: Function, op: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, result = tree_leaves(args), NotImplemented
        if any(map(_is_mapped, leaves)) and any(map(_is_symbolic, leaves)):
            result = rule(op, *args, **kwargs)
        return (
            internals.call_at_key(op)(_BATCHED, *args, **kwargs)
            if result is NotImplemented
            else result
        )

    def register(rule: Function) -> Function:
        for op in ops:
            op.py_impl(_BATCHED)(functools.partial(run, rule, op))
        return rule

    return register


def _on_stacks(f: Function, *tensors: Any) -> Any:
    """`f` gets tensors with the samples as their first dimension, and returns such."""
    level = internals.current_level()
    value, dim = internals.unwrap_batched(next(filter(_is_mapped, tensors)), level)

    def stacked(x: Tensor) -> Any:
        inner, at = internals.unwrap_batched(x, level)
        return x.expand(value.shape[dim], *x.shape) if at is None else inner.movedim(at, 0)

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_BATCHED)):
        results = f(*tree_map_only(Tensor, stacked, tensors))
    return tree_map_only(Tensor, lambda y: internals.add_batch_dim(y, 0, level), results)


def _on_rows(f: Function, *tensors: Any) -> Any:
    """`f` gets the rows of all samples along one dimension."""

    def run(*stacks: Any) -> Any:
        results = f(*(x.flatten(0, 1) for x in stacks))
        return tree_map_only(Tensor, lambda y: y.unflatten(0, stacks[0].shape[:2]), results)

    return _on_stacks(run, *tensors)


def _behind_samples(dim: int) -> int:
    return dim if dim < 0 else dim + 1


@_rule_for(aten.cat.default)
def _cat(op: Any, tensors: list[Tensor], dim: int = 0) -> Any:
    if len({t.dim() for t in tensors}) > 1 or not -tensors[0].dim() <= dim < tensors[0].dim():
        return NotImplemented
    return _on_stacks(lambda *stacks: op(stacks, _behind_samples(dim)), *tensors)


@_rule_for(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def _along_dim(op: Any, x: Tensor, dim: int, index: Tensor, *rest: Any, **kwargs: Any) -> Any:
    if not index.dim() or not -x.dim() <= dim < x.dim():
        return NotImplemented
    dim = _behind_samples(dim)
    return _on_stacks(lambda x, *others: op(x, dim, *others, **kwargs), x, index, *rest)


@_rule_for(aten.index_select.default)
def _index_select(op: Any, x: Tensor, dim: int, index: Tensor) -> Any:
    if index.dim() != 1 or not -x.dim() <= dim < x.dim():
        return NotImplemented
    return aten.index.Tensor(x, [None] * (dim % x.dim()) + [index])


@_rule_for(aten.slice_backward.default)
def _slice_backward(op: Any, grad: Tensor, sizes: list[int], dim: int, *bounds: Any) -> Any:
    return _on_stacks(lambda g: op(g, [g.shape[0], *sizes], _behind_samples(dim), *bounds), grad)


@_rule_for(aten.diagonal_backward.default)
def _diagonal_backward(op: Any, grad: Tensor, sizes: list[int], offset: int, *dims: int) -> Any:
    behind = map(_behind_samples, dims)
    return _on_stacks(lambda g: op(g, [g.shape[0], *sizes], offset, *behind), grad)


@_rule_for(aten.gelu_backward.default)
def _gelu_backward(op: Any, grad: Tensor, x: Tensor, **kwargs: Any) -> Any:
    return _on_stacks(functools.partial(op, **kwargs), grad, x)


@_rule_for(aten.embedding_dense_backward.default)
def _embedding_backward(
    op: Any, grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    def run(grad: Tensor, ids: Tensor) -> Any:
        samples = ids.shape[0]
        starts = torch.arange(0, samples * rows, rows, device=ids.device)
        grad = grad if padding < 0 else grad.masked_fill(ids.eq(padding).unsqueeze(-1), 0)
        shifted = ids + starts.view(samples, *[1] * (ids.dim() - 1))
        return op(grad, shifted, samples * rows, -1, by_frequency).view(samples, rows, -1)

    return _on_stacks(run, grad, ids)


@_rule_for(
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool2d_backward.default,
)
def _pool(op: Any, *args: Any) -> Any:
    def run(*rows: Tensor) -> Any:
        given = iter(rows)
        return op(*(next(given) if isinstance(x, Tensor) else x for x in args))

    return _on_rows(run, *(x for x in args if isinstance(x, Tensor)))


@_rule_for(aten.convolution.default)
def _convolution(op: Any, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    if _is_mapped(weight) or _is_mapped(bias):
        return NotImplemented
    return _on_rows(lambda rows: op(rows, weight, bias, *options), x)


@_rule_for(aten.convolution_backward.default)
def _convolution_backward(op: Any, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """The rule before this one has taken the weight's gradient, if it can."""
    _, *geometry, (of_input, of_weight, of_bias) = options
    if of_weight or _is_mapped(weight):
        return NotImplemented

    def run(grad: Tensor, x: Tensor) -> Any:
        return op(grad, x, weight, None, *geometry, [True, False, False])[0]

    bias = grad.sum([0, *range(2, grad.dim())]) if of_bias else None
    return _on_rows(run, grad, x) if of_input else None, None, bias


@_rule_for(
    aten.index_add.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
def _in_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    return decomposition_table[op](*args, **kwargs)


@_rule_for(aten.native_group_norm_backward.default)
def _group_norm_backward(op: Any, *args: Any) -> Any:
    """Its decomposition needs a concrete number of channels."""
    return _in_parts(op, *args[:6], int(args[6]), *args[7:])


@aten._new_zeros_with_same_feature_meta.default.py_impl(internals.DispatchKey.Meta)  # type: ignore[untyped-decorator]
def _zeros_for_tangent(tangent: Tensor, primal: Tensor, *, self_num_batch_dims: int = 0) -> Tensor:
    """Forward mode's own kernel cannot read a symbolic offset."""
    batch = tangent.shape[:self_num_batch_dims]
    each = primal.untyped_storage().nbytes() // primal.element_size()
    strides = [each * math.prod(batch[d + 1 :]) for d in range(len(batch))]
    return primal.new_zeros(each * math.prod(batch)).as_strided(
        (*batch, *primal.shape), (*strides, *primal.stride()), primal.storage_offset()
    )
