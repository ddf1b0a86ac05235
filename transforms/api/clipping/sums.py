"""Clips the gradients of one run of samples, and adds them to the totals.

A norm from factors is used only where it is known to be accurate. Any other sample is written out,
so that the very numbers that are added are also the ones that were measured.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core import logs
from .bounds import Bound, Bounds
from .gradients import Gradients, Measure, squared_norms, sum_of
from .problem import scale_for

#: How many times a Measure's magnitude and its worst case may exceed the squared norm. In float32,
#: the norm is then usually within 1e-6 of the true one, and within 1e-4 at worst.
_LOSS, _WORST_LOSS = 16, 1024
#: Underflow may take this share of the squared norm, or of the squared bound.
_UNDERFLOW = 1e-7
#: A smaller scale might underflow in float32, by itself or when it meets a factor.
_SMALLEST_SCALE = 1e-15


def _is_accurate(measure: Measure, bound: Bound) -> Tensor:
    """Returns false for NaN too."""
    squares = measure.squares
    return (
        (measure.magnitude <= _LOSS * squares)
        & (measure.worst <= _WORST_LOSS * squares)
        & (measure.underflow <= _UNDERFLOW * (squares + bound * bound))
        & (squares * _SMALLEST_SCALE**2 <= bound * bound)
        & squares.isfinite()
    )


def _norm(tensor: Tensor) -> float:
    """Dividing by the largest element first keeps the squares in range."""
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest
    exact = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return largest * math.sqrt(squared_norms((exact / largest)[None]))


def _add_written_out(
    totals: Sequence[Tensor], weights: Sequence[Gradients], bounds: Bounds, sample: int
) -> list[float]:
    """Clips and adds one sample. Returns the norm of each of its groups."""
    gradients = [weight.of_sample(sample) for weight in weights]
    norms = [0.0] * len(bounds.values)
    for gradient, group in zip(gradients, bounds.groups, strict=True):
        norms[group] = math.hypot(norms[group], _norm(gradient))
    if all(map(math.isfinite, norms)):
        for total, gradient, group in zip(totals, gradients, bounds.groups, strict=True):
            norm, bound = norms[group], float(bounds.values[group])
            # Each half of the scale is in float32's range, even if the whole is not.
            half = math.sqrt(bound / norm) if norm > bound else 1.0
            total.add_(gradient.mul_(half), alpha=half)
    return norms


def add_clipped(
    totals: Sequence[Tensor], weights: Sequence[Gradients], bounds: Bounds, counts: Tensor
) -> Tensor:
    """Adds the samples for which `counts` is true. Returns the norms, as [groups, samples]."""
    nothing = Measure(*[counts.new_zeros(len(counts), dtype=torch.float64)] * 4)
    by_group = [[nothing] for _ in bounds.values]
    for weight, group in zip(weights, bounds.groups, strict=True):
        by_group[group] += weight.measures()
    measures = [sum_of(group) for group in by_group]
    pairs = list(zip(measures, bounds.values, strict=True))
    is_accurate = torch.stack([_is_accurate(measure, bound) for measure, bound in pairs]).all(0)
    norms = torch.stack([measure.squares for measure in measures]).sqrt()
    is_usual = is_accurate & counts
    usual = slice(None) if is_usual.all() else is_usual.nonzero()[:, 0]
    scales = [scale_for(measure.squares[usual], bound) for measure, bound in pairs]
    for total, weight, group in zip(totals, weights, bounds.groups, strict=True):
        weight.add_sum(total, scales[group], usual)
    doubtful = [] if isinstance(usual, slice) else (counts & ~is_accurate).nonzero()[:, 0].tolist()
    for sample in doubtful:
        norms[:, sample] = norms.new_tensor(_add_written_out(totals, weights, bounds, sample))
    if doubtful:
        logs.about("factors").info(
            "clipped_grad wrote out %d of %d samples, whose factors cancel, or are not finite or "
            "out of range",
            len(doubtful),
            len(counts),
        )
    return norms
