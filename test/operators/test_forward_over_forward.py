"""Forward mode, and both modes over it, against finite differences, for the whole database."""

import pytest
import torch

from opinfo_checks import RANDOM, STORAGE, Unchecked, check_forward_derivatives, database, samples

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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_over_forward_mode(name):
    compared, reasons = 0, []
    for call in samples(database()[name], torch.float64, 3, lambda call: call.varied):
        f, primals = call.differentiable(call.tensors)
        results = f(*primals)
        if results and all(y.dtype in (torch.float64, torch.complex128) for y in results):
            try:
                check_forward_derivatives(f, primals)
                compared += 1
            except Unchecked as reason:
                reasons.append(str(reason))
    assert compared, f"no sample is smooth and in double precision: {reasons}"
