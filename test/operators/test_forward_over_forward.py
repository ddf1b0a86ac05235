"""Forward mode, and both modes over it, against finite differences, for the whole database."""

import copy

import pytest
import torch

from helpers.opinfo_checks import (
    RANDOM,
    STORAGE,
    Unchecked,
    check_forward_derivatives,
    database,
    samples,
)

# Vectors that are free up to a phase or a rotation, which finite differences do not hold still.
GAUGE = {"linalg.eig", "linalg.svd", "svd"}
NAMES = [
    name
    for name, op in database().items()
    if op.supports_forward_ad
    and torch.float64 in op.supported_dtypes("cpu")
    and name.split(".")[0] not in RANDOM | STORAGE
    and name not in GAUGE
]


def tamed(call, k):
    """Only argument k varies, and it lies well inside (0, 1)."""
    call = copy.copy(call)
    call.varied, call.tensors = [k], list(call.tensors)
    call.tensors[k] = 0.2 + 0.6 * (call.tensors[k] / 4).sigmoid()
    return call


def is_compared(call):
    f, primals = call.differentiable(call.tensors)
    results = f(*primals)
    if not results or any(y.dtype not in (torch.float64, torch.complex128) for y in results):
        return False
    try:
        check_forward_derivatives(f, primals)
    except Unchecked:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_over_forward_mode(name):
    """A sample may lie on a kink or a pole, but every operator is compared somewhere."""
    calls = samples(database()[name], torch.float64, 3, lambda call: call.varied)
    compared = [call for call in calls if is_compared(call)]
    assert compared or any(is_compared(tamed(call, k)) for call in calls for k in call.varied)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.grad])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.grad])
def test_detach_in_place_reaches_every_level(outer, inner):
    assert outer(inner(lambda x: (x * x).detach_() * x))(torch.tensor(2.0)) == 0
