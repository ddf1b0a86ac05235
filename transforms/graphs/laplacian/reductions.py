"""The forward Laplacian's rules for operators that mix elements along some of the dimensions."""

import functools
import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from . import generic, jets
from .jets import Jet
from .steps import Found, Rule, Step, each, linear, nonlinear, selecting


def _all_dims(step: Step) -> tuple[int, ...]:
    return tuple(range(len(step.input.shape)))


def _sum(step: Step, dims: Sequence[int], is_mean: bool = False) -> Jet:
    jet = step.typed_input
    found = jets.reshaped(jets.summed(jet, dims), step.shape)
    return jets.scaled(found, 1 / math.prod(jet.shape[d] for d in dims)) if is_mean else found


def _kept(step: Step, name: str, dims: Sequence[int]) -> Tensor:
    """Returns a saved result of a reduction, with size 1 in the reduced dimensions."""
    sizes = [1 if dim in dims else size for dim, size in enumerate(step.input.shape)]
    return step.tensor(name).reshape(sizes)


def _log_sum_exp(jet: Jet, probabilities: Tensor, dims: Sequence[int]) -> Jet:
    """The exponentials are scaled so that their sum is 1, where the logarithm has 1 and -1."""
    return jets.chained(jets.summed(jets.chained_by_ratio(jet, probabilities, 1), dims), 1, -1)


def _logsumexp(step: Step) -> Found:
    if step.results[0].dtype.is_complex:
        return _along_dims(step)
    dims = step.dims()
    probabilities = (step.tensor("self") - _kept(step, "result", dims)).exp()
    return jets.reshaped(_log_sum_exp(step.input, probabilities, dims), step.shape)


def _log_softmax(step: Step, probabilities: Tensor) -> Jet | None:
    jet = step.typed_input
    normalizer = _log_sum_exp(jet, probabilities, step.dims())
    return jets.total([jet, jets.scaled(normalizer, -1)._replace(shape=jet.shape)])


def _softmax(step: Step) -> Jet | None:
    y = step.tensor("result")
    logarithm = _log_softmax(step, y)
    return logarithm and jets.chained_by_ratio(logarithm, y, 1)


def _norm(step: Step, order: complex | None) -> Found:
    """Where a norm is zero, its derivatives count as zero, as those of abs do."""
    shape, dtype, _ = step.argument(0)
    if order not in (2, None) or dtype != step.results[0].dtype or not shape:
        (found,), is_zero = _along_dims(step), step.tensor("result") == 0
        return found and jets.mapped(found, lambda x: torch.where(is_zero, 0, x))
    dims = step.dims()
    norm = _kept(step, "result", dims)
    is_zero = norm == 0
    inverse = torch.where(is_zero, 0, torch.where(is_zero, 1, norm).reciprocal())
    # This is the norm of x / norm, which is 1, so that no square leaves the range of the dtype.
    relative = jets.chained(jets.scaled(step.input, inverse), step.tensor("self") * inverse, 1)
    found = jets.chained_by_ratio(jets.summed(relative, dims), norm, -1)
    return jets.reshaped(found, step.shape)


def _along_dims(step: Step) -> list[Jet | None]:
    return generic.by_backward(step, step.dims())


def _distances(step: Step, order: float) -> Found:
    x, y = step.tracked("x1").unsqueeze(-2), step.tracked("x2").unsqueeze(-3)
    return step.like(torch.linalg.vector_norm(x - y, order, dim=-1))


def _normalized(x: Tensor, dims: list[int], inverse_deviation: Tensor) -> Tensor:
    """The node keeps no epsilon. It is what the saved deviation has above the variance."""
    centered = x - x.mean(dims, keepdim=True)
    variance = centered.square().mean(dims, keepdim=True)
    epsilon = (inverse_deviation.reshape(variance.shape).pow(-2) - variance).detach()
    return centered * (variance + epsilon).rsqrt()


def _layer_norm(step: Step) -> Found:
    x, weight, bias = map(step.tracked, ("input", "weight", "bias"))
    dims = range(-len(step.option("normalized_shape")), 0)
    y = _normalized(x, list(dims), step.tracked("result2"))
    y = y if weight is None else y * weight
    return step.like(y if bias is None else y + bias)


def _attention(step: Step) -> Found:
    if step.used != [0] or step.option("dropout_p"):
        return generic.by_backward(step)
    query, key, value, mask = map(step.tracked, ("query", "key", "value", "attn_mask"))
    scale = step.option("scale")
    if (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    scores = scores if mask is None else scores + mask
    if step.option("is_causal"):
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores + torch.where(is_future, -math.inf, 0).to(scores.dtype)
    return step.like(torch.ops.aten._safe_softmax(scores, -1).to(value.dtype) @ value)


def _along_last(step: Step, count: int) -> Found:
    """For an operator that mixes only the last dimensions of its first argument."""
    if any(step.inputs[1:]):
        return generic.by_backward(step)
    return generic.by_backward(step, _all_dims(step)[-count:])


def _batch_norm(step: Step) -> Found:
    if step.option("training") or any(step.inputs[1:]):
        return generic.by_backward(step)
    return generic.by_backward(step, dims=())


def _pooling(names: str) -> dict[str, Rule]:
    """Gives rules to linear operators, whose names end in their number of spatial dimensions."""
    rules: dict[str, Rule] = {}
    for name in names.split():
        count = int(re.findall(r"(\d)D", name)[0])
        rules |= each(name, linear(functools.partial(_along_last, count=count)))
    return rules


def _cross(step: Step) -> Found:
    return generic.by_backward(step, [step.integer("dim") % len(step.shape)])


#: Operators that are linear in all their tensors together. They get the generic rule, but need no
#: Jacobian where only linear operators follow them.
_LINEAR = """
    SelectScatter SliceScatter DiagonalScatter AsStridedScatter DiagonalBackward Embedding
    MaskedScatter
"""
_POOLING = """
    AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AdaptiveMaxPool3D
    MaxPool2DWithIndices MaxPool3DWithIndices UpsampleLinear1D UpsampleBilinear2D UpsampleBicubic2D
    UpsampleTrilinear3D UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D
"""

RULES: dict[str, Rule] = {
    **each(_LINEAR, selecting(linear(generic.by_backward))),
    **_pooling(_POOLING),
    **each("Sum", linear(lambda step: _sum(step, _all_dims(step)))),
    **each("Sum:1", linear(lambda step: _sum(step, step.dims()))),
    **each("Mean", linear(lambda step: _sum(step, _all_dims(step), is_mean=True))),
    **each("Mean:1", linear(lambda step: _sum(step, step.dims(), is_mean=True))),
    **each("Cumsum Amax Amin Nansum Cummax Cummin FftR2C FftC2R FftC2C", linear(_along_dims)),
    **each("ViewAsComplex", linear(lambda step: _along_last(step, 1))),
    **each("Cumprod Logcumsumexp Prod:1 Var Std VarMean StdMean Glu", nonlinear(_along_dims)),
    **each("LinalgCross", nonlinear(_cross)),
    **each("Logsumexp", nonlinear(_logsumexp)),
    **each("LogSoftmax", nonlinear(lambda s: _log_softmax(s, s.tensor("result").exp()))),
    **each("Softmax SafeSoftmax", nonlinear(_softmax)),
    **each("LinalgVectorNorm", nonlinear(lambda step: _norm(step, step.option("ord")))),
    **each("Norm:1", nonlinear(lambda step: _norm(step, step.option("p")))),
    **each("Cdist", nonlinear(lambda step: _distances(step, step.option("p")))),
    **each("EuclideanDist", nonlinear(lambda step: _distances(step, 2))),
    **each("NativeLayerNorm", nonlinear(_layer_norm)),
    **each("NativeGroupNorm", nonlinear(lambda step: _along_last(step, len(step.shape) - 1))),
    **each("NativeBatchNorm", nonlinear(_batch_norm)),
    **each("ScaledDotProductFlashAttentionForCpu", nonlinear(_attention)),
}
