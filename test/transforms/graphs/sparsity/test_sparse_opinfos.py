"""Sparse Jacobians and Hessians against dense plain autograd, on PyTorch's differentiable OpInfos.

A run takes a seeded share of them. BATCHRULES_SPARSE_OPINFOS=all takes every one.
"""

import contextlib
import itertools
import os
import random

import pytest
import torch

from helpers.opinfo_checks import RANDOM, Call, database
from helpers.sparsity import check, dense_hessian, dense_jacobian, entries_of
from torch_batchrules import sparse_hessian, sparse_jacobian

IS_WHOLE = os.environ.get("BATCHRULES_SPARSE_OPINFOS") == "all"
SHARE, SAMPLES = (1, 3) if IS_WHOLE else (0.05, 2)
DTYPES = torch.float64, torch.complex128
#: Plain autograd takes a backward pass for each row, so only so many results are looked at.
MOST_RESULTS, MOST_INPUTS = 24, 48


def cases():
    found = [
        (name, dtype)
        for name, op in database().items()
        for dtype in DTYPES
        if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    ]
    return sorted(random.Random(0).sample(found, int(SHARE * len(found))), key=str)


def calls(op, dtype):
    samples = itertools.islice(op.sample_inputs_func(op, "cpu", dtype, True), 100)
    found = [Call(op, sample) for sample in samples]
    found = [c for c in found if c.varied and all(t.layout == torch.strided for t in c.tensors)]
    # Next to a huge number, rounding spoils plain autograd's second derivative too.
    found = [
        c for c in found if not any(t.is_complex() and (t.abs() > 1e6).any() for t in c.tensors)
    ]
    small = [c for c in found if all(0 < t.numel() <= 1024 for t in c.tensors)] or found[:1]
    return random.Random(0).sample(small, min(SAMPLES if dtype == DTYPES[0] else 1, len(small)))


def of_one_vector(name, f, primals):
    """Adds an element of one vector to each element of each argument, and picks some results."""
    sizes = [x.numel() for x in primals]
    picks = (torch.randperm(sum(sizes)) % MOST_INPUTS).split(sizes)
    slopes = [torch.randn((), dtype=x.dtype) for x in primals]

    def flat(t):
        moved = (x + t[p].view(x.shape) * s for x, p, s in zip(primals, picks, slopes, strict=True))
        with torch.random.fork_rng(devices=[], enabled=name in RANDOM):
            return torch.cat([y.reshape(-1) for y in f(*moved)])

    t = torch.zeros(min(sum(sizes), MOST_INPUTS))
    rows = torch.randperm(len(flat(t)))[:MOST_RESULTS]
    return lambda t: flat(t)[rows], t


def check_jacobian(f, t, want, tolerance):
    matrix = sparse_jacobian(f)(t)
    check(matrix, want, tolerance)
    # A pattern holds at other points too, where the operator is defined there.
    with contextlib.suppress(RuntimeError, ValueError):
        want = dense_jacobian(f, 3 * torch.randn_like(t)).nan_to_num(0, 0, 0)
    assert not (want.ne(0) & ~entries_of(matrix)).any()


@pytest.mark.parametrize("name, dtype", cases(), ids=str)
def test_an_operator_agrees_with_plain_autograd(name, dtype):
    checked, refusal = 0, "it has no dense sample with a finite derivative"
    for call in calls(database()[name], dtype):
        try:
            f, t = of_one_vector(name, *call.differentiable(call.tensors))
            if not (want := dense_jacobian(f, t)).isfinite().all():
                continue
        except (RuntimeError, ValueError) as error:
            refusal = f"plain autograd has no derivative: {error}"
            continue
        weights = torch.randn_like(f(t))
        tolerance = 1e-7 if weights.dtype in DTYPES else 3e-2

        def loss(t, f=f, weights=weights):
            y = f(t)
            return (weights * y * (1 + y)).real.sum()

        try:
            check_jacobian(f, t, want, tolerance)
            # As in jacrev of jacrev, this takes a sum, which the CPU lacks for complex halves.
            if name != "chalf" and (second := finite_hessian(loss, t)) is not None:
                scale = second.abs().max().clamp(min=1).item() if second.numel() else 1
                check(sparse_hessian(loss)(t), second, tolerance * scale)
        except Exception as error:
            error.add_note(repr(call))
            raise
        checked += 1
    if not checked:
        pytest.skip(refusal)


def finite_hessian(f, t):
    with contextlib.suppress(RuntimeError):
        second = dense_hessian(f, t)
        return second if second.isfinite().all() else None
