"""Batch rules for tracing with symbolic sizes, where the usual ones would fix those sizes.

Several of torch's rules in C++ read concrete sizes, so with dynamic=True each new batch size would
compile again. Only the Python dispatcher, which tracing turns on, sees the rules here, so eager
code does not pay for them. A kernel from torch.library would also replace the rule in eager.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, wrappers
from ..core.internals import OpOverload, tree_leaves, tree_map_only
from . import compiler_internals

aten = torch.ops.aten
#: Gets the operator and then its arguments, and may decline the call with NotImplemented.
Rule = Callable[..., object]

_BATCHED = internals.DispatchKey.FuncTorchBatched
_VMAP_MODE = internals.DispatchKey.FuncTorchVmapMode
_FRONT_MODE = internals.DispatchKey.FuncTorchDynamicLayerFrontMode


def _is_mapped(x: object) -> bool:
    return isinstance(x, Tensor) and internals.maybe_get_level(x) == internals.current_level()


def _is_symbolic(x: object) -> bool:
    return isinstance(x, Tensor) and any(type(n) is not int for n in wrappers.plain(x).shape)


def _add_python_kernel(op: OpOverload, key: torch.DispatchKey, kernel: Rule) -> None:
    """Leaves alone a kernel that another library has registered, for which py_impl would raise."""
    if key not in op.py_kernels:
        op.py_impl(key)(kernel)


def _rule_for(*ops: OpOverload) -> Callable[[Rule], Rule]:
    """Registers a rule for those calls of the operators that have a symbolic size."""

    def run(rule: Rule, op: OpOverload, *args: object, **kwargs: object) -> object:
        leaves = tree_leaves(args)
        is_ours = any(map(_is_mapped, leaves)) and any(map(_is_symbolic, leaves))
        if is_ours and (result := rule(op, *args, **kwargs)) is not NotImplemented:
            return result
        return internals.call_at_key(op)(_BATCHED, *args, **kwargs)

    def register(rule: Rule) -> Rule:
        for op in ops:
            _add_python_kernel(op, _BATCHED, functools.partial(run, rule, op))
        return rule

    return register


def _on_stacks(f: Callable[..., object], *tensors: Tensor) -> object:
    """Calls `f` on the unwrapped tensors with the batch dim first, and wraps its results."""
    level, _, batch_size, _ = levels.stack()[-1]

    def stacked(x: Tensor) -> Tensor:
        inner, dim = internals.unwrap_batched(x, level)
        return x.expand(batch_size, *x.shape) if dim is None else inner.movedim(dim, 0)

    with compiler_internals.excluding(_BATCHED):
        results = f(*tree_map_only(Tensor, stacked, tensors))
    return tree_map_only(Tensor, lambda y: internals.add_batch_dim(y, 0, level), results)


def _on_rows(f: Callable[..., object], *tensors: Tensor) -> object:
    """Calls `f` with the batch dim merged into the first dimension of each tensor."""

    def run(*stacks: Tensor) -> object:
        results = f(*(x.flatten(0, 1) for x in stacks))
        return tree_map_only(Tensor, lambda y: y.unflatten(0, stacks[0].shape[:2]), results)

    return _on_stacks(run, *tensors)


def _behind_samples(dim: int) -> int:
    return dim if dim < 0 else dim + 1


@_rule_for(aten.cat.default)
def _cat(op: OpOverload, tensors: list[Tensor], dim: int = 0) -> object:
    if len({t.dim() for t in tensors}) > 1 or not -tensors[0].dim() <= dim < tensors[0].dim():
        return NotImplemented
    return _on_stacks(lambda *stacks: op(stacks, _behind_samples(dim)), *tensors)


@_rule_for(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def _along_dim(
    op: OpOverload, x: Tensor, dim: int, index: Tensor, *rest: Any, **kwargs: object
) -> object:
    if not index.dim() or not -x.dim() <= dim < x.dim():
        return NotImplemented
    dim = _behind_samples(dim)
    return _on_stacks(lambda x, *others: op(x, dim, *others, **kwargs), x, index, *rest)


@_rule_for(aten.index_select.default)
def _index_select(op: OpOverload, x: Tensor, dim: int, index: Tensor) -> object:
    if index.dim() != 1 or not -x.dim() <= dim < x.dim():
        return NotImplemented
    return aten.index.Tensor(x, [None] * (dim % x.dim()) + [index])


@_rule_for(aten.slice_backward.default)
def _slice_backward(
    op: OpOverload, grad: Tensor, sizes: list[int], dim: int, *bounds: int
) -> object:
    return _on_stacks(lambda g: op(g, [g.shape[0], *sizes], _behind_samples(dim), *bounds), grad)


@_rule_for(aten.diagonal_backward.default)
def _diagonal_backward(
    op: OpOverload, grad: Tensor, sizes: list[int], offset: int, *dims: int
) -> object:
    behind = map(_behind_samples, dims)
    return _on_stacks(lambda g: op(g, [g.shape[0], *sizes], offset, *behind), grad)


@_rule_for(aten.gelu_backward.default)
def _gelu_backward(op: OpOverload, grad: Tensor, x: Tensor, **kwargs: object) -> object:
    return _on_stacks(functools.partial(op, **kwargs), grad, x)


@_rule_for(aten.embedding_dense_backward.default)
def _embedding_backward(
    op: OpOverload, grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> object:
    def run(grad: Tensor, ids: Tensor) -> object:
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
def _pool(op: OpOverload, *args: object) -> object:
    def run(*rows: Tensor) -> object:
        given = iter(rows)
        return op(*(next(given) if isinstance(x, Tensor) else x for x in args))

    return _on_rows(run, *(x for x in args if isinstance(x, Tensor)))


@_rule_for(aten.convolution.default)
def _convolution(
    op: OpOverload, x: Tensor, weight: Tensor, bias: Tensor | None, *options: object
) -> object:
    if _is_mapped(weight) or _is_mapped(bias):
        return NotImplemented
    return _on_rows(lambda rows: op(rows, weight, bias, *options), x)


@_rule_for(aten.convolution_backward.default)
def _convolution_backward(
    op: OpOverload, grad: Tensor, x: Tensor, weight: Tensor, *options: Any
) -> object:
    """Leaves a weight's gradient to the C++ rule, which keeps its sizes symbolic where it can."""
    _, *geometry, (of_input, of_weight, of_bias) = options
    if of_weight or _is_mapped(weight):
        return NotImplemented

    def run(grad: Tensor, x: Tensor) -> object:
        return op(grad, x, weight, None, *geometry, [True, False, False])[0]

    bias = grad.sum([0, *range(2, grad.dim())]) if of_bias else None
    return _on_rows(run, grad, x) if of_input else None, None, bias


@_rule_for(
    aten.index_add.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
def _decomposed(op: OpOverload, *args: object, **kwargs: object) -> object:
    return compiler_internals.decomposition_of(op)(*args, **kwargs)


@_rule_for(aten.native_group_norm_backward.default)
def _group_norm_backward(op: OpOverload, *args: Any) -> object:
    """Fixes the number of channels, which the decomposition needs as an int."""
    return _decomposed(op, *args[:6], int(args[6]), *args[7:])


def _randomness() -> str:
    return levels.stack()[-1].randomness


def _draw(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Draws with parameters that are tensors, such as bernoulli's probabilities."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    is_shared = _randomness() == "same" and not any(map(_is_mapped, tensors))
    is_ours = is_shared or (_randomness() == "different" and len({x.dim() for x in tensors}) == 1)
    if not is_ours or not any(map(_is_symbolic, tensors)):
        return internals.call_at_key(op)(_VMAP_MODE, *args, **kwargs)

    def run(*stacks: Tensor) -> object:
        given = iter(stacks)
        return op(*(next(given) if isinstance(x, Tensor) else x for x in args), **kwargs)

    with compiler_internals.excluding(_VMAP_MODE):
        if is_shared:
            return run(*tensors)
        is_matrix = op == aten.multinomial.default and tensors[0].dim() == 2
        return (_on_rows if is_matrix else _on_stacks)(run, *tensors)


def _draw_in_place(op: OpOverload, x: Tensor, *args: object, **kwargs: object) -> object:
    if _randomness() != "same" or not _is_mapped(x) or not _is_symbolic(x):
        return internals.call_at_key(op)(_VMAP_MODE, x, *args, **kwargs)
    stack, _ = internals.unwrap_batched(x, internals.current_level())
    with compiler_internals.excluding(_VMAP_MODE):
        return x.copy_(op(stack.new_empty(x.shape), *args, **kwargs))


for _op in (
    aten.bernoulli.default,
    aten.bernoulli.p,
    aten.multinomial.default,
    aten.normal.Tensor_float,
    aten.normal.Tensor_Tensor,
    aten.normal.float_Tensor,
    aten.poisson.default,
):
    _add_python_kernel(_op, _VMAP_MODE, functools.partial(_draw, _op))
for _op in (
    aten.bernoulli_.float,
    aten.exponential_.default,
    aten.normal_.default,
    aten.uniform_.default,
):
    _add_python_kernel(_op, _VMAP_MODE, functools.partial(_draw_in_place, _op))

#: Where SELU saturates: its alpha times its scale.
_SELU_FLOOR = 1.7580993408473766


def _dropout(op: OpOverload, x: Tensor, p: float, train: bool) -> object:
    """Stands in for functorch's front-mode kernels of all dropouts, which read concrete sizes."""
    if not _is_symbolic(x) or not 0 <= p <= 1:
        return internals.call_at_key(op)(_FRONT_MODE, x, p, train)
    if not train or p == 0:
        return x
    name, is_in_place = op.overloadpacket.__name__, internals.schema(op).is_mutable
    multiply, add = (Tensor.mul_, Tensor.add_) if is_in_place else (Tensor.mul, Tensor.add)
    if p == 1:
        return multiply(x, 0)
    shape = list(x.shape)
    if "feature" in name:
        if len(shape) < 2:
            raise RuntimeError("Feature dropout requires at least 2 dimensions in the input")
        shape[2:] = [1] * (len(shape) - 2)
    # The template is not mapped, so that vmap's `randomness` alone decides if samples share a mask.
    template = torch.empty((), dtype=x.dtype, device=x.device).expand(shape)
    is_kept = torch.bernoulli(template, 1 - p)
    if "alpha" not in name:
        return multiply(x, is_kept / (1 - p))
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    return add(multiply(x, is_kept * scale), (is_kept - (1 - p)) * (_SELU_FLOOR * scale))


for _name in "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout":
    for _op in getattr(aten, _name).default, getattr(aten, f"{_name}_").default:
        _add_python_kernel(_op, _FRONT_MODE, functools.partial(_dropout, _op))


def _zeros_for_tangent(tangent: Tensor, primal: Tensor, *, self_num_batch_dims: int = 0) -> Tensor:
    """Stands in for forward mode's own kernel, which cannot read a symbolic storage offset."""
    batch = tangent.shape[:self_num_batch_dims]
    each = primal.untyped_storage().nbytes() // primal.element_size()
    strides = [each * math.prod(batch[d + 1 :]) for d in range(len(batch))]
    return primal.new_zeros(each * math.prod(batch)).as_strided(
        (*batch, *primal.shape), (*strides, *primal.stride()), primal.storage_offset()
    )


_add_python_kernel(
    aten._new_zeros_with_same_feature_meta.default, internals.DispatchKey.Meta, _zeros_for_tangent
)
