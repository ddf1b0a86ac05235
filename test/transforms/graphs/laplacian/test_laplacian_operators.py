"""laplacian against dense plain autograd, on the differentiable operators of PyTorch's OpInfos.

A run takes a seeded share of them. BATCHRULES_LAPLACIAN_OPINFOS=all takes every one.
"""

import copy
import os
import random

import pytest
import torch

from helpers.laplacians import check, expected
from helpers.opinfo_checks import RANDOM, Call, database

IS_WHOLE = os.environ.get("BATCHRULES_LAPLACIAN_OPINFOS") == "all"
SHARE, SAMPLES = (1, 6) if IS_WHOLE else (0.06, 2)
DTYPES = torch.float64, torch.complex128
#: Plain autograd takes one backward pass for each input, so a sample moves with only so many.
MOST_INPUTS = 12


def cases():
    found = [
        (name, dtype, place)
        for name, op in database().items()
        for dtype in DTYPES
        if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for place in ("new", "view")[: 2 if op.inplace_variant and dtype == torch.float64 else 1]
    ]
    return sorted(random.Random(0).sample(found, int(SHARE * len(found))), key=str)


def calls(op, dtype):
    samples = zip(range(100), op.sample_inputs_func(op, "cpu", dtype, True), strict=False)
    found = [Call(op, sample) for _, sample in samples]
    found = [c for c in found if c.varied and all(t.layout == torch.strided for t in c.tensors)]
    small = [c for c in found if max(t.numel() for t in c.tensors) <= 1024] or found[:1]
    return random.Random(0).sample(small, min(SAMPLES, len(small)))


def of_few_inputs(name, f, primals):
    """Makes each element of each argument a curved function of two inputs, which are at zero."""
    picks = [torch.randint(MOST_INPUTS, (2, *x.shape)) for x in primals]
    slopes = [torch.randn(2, *x.shape, dtype=x.dtype) for x in primals]

    def moved(t):
        changes = [(t[p] * s).sum(0) for p, s in zip(picks, slopes, strict=True)]
        with torch.random.fork_rng(devices=[], enabled=name in RANDOM):
            return f(*(x + c + c * c for x, c in zip(primals, changes, strict=True)))

    return moved


def on_a_view(op):
    """Returns the OpInfo of a function that runs the in-place operator on a part of a tensor."""

    def update(x, *args, **kwargs):
        whole = torch.stack([x.cos(), x], -1)
        op.inplace_variant(whole[..., 1], *args, **kwargs)
        return whole

    changed = copy.copy(op)
    changed.op = update
    return changed


@pytest.mark.parametrize("name, dtype, place", cases(), ids=str)
def test_an_operator_agrees_with_plain_autograd(name, dtype, place):
    checked, refusal, op = 0, "it has no dense sample", database()[name]
    for call in calls(on_a_view(op) if place == "view" else op, dtype):
        t = torch.zeros(MOST_INPUTS)
        try:
            f = of_few_inputs(name, *call.differentiable(call.tensors))
            if not (results := f(t)) or any(y.layout != torch.strided for y in results):
                continue
            want = expected(f, [t])
        except (RuntimeError, NotImplementedError) as error:
            refusal = f"plain autograd has no second derivative: {error}"
            continue
        if not want[1].isfinite():
            refusal = "plain autograd's second derivative is not finite"
            continue
        is_double = all(y.dtype in DTYPES for y in results)
        try:
            check(f, t, want=want, tolerance=1e-6 if is_double else 3e-2)
        except Exception as error:
            error.add_note(repr(call))
            raise
        checked += 1
    if not checked:
        pytest.skip(refusal)
