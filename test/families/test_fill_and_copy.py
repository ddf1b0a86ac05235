"""Fills, copies and conversions."""

import pytest
import torch

from helpers.inputs import updated
from helpers.oracles import normal
from helpers.programs import fallback_on
from helpers.table import in_place, opinfos, table, values

test_table = table(
    opinfos("chalf fill"),
    values("fill_diagonal_", updated("fill_diagonal_", 2), normal(3, 3, 3)),
    values("fill_diagonal_ wrapped", updated("fill_diagonal_", 2, wrap=True), normal(8, 3)),
    in_place("fill_diagonal_", lambda x, i: x.fill_diagonal_(1, wrap=True)),
)


def test_to_dense_of_a_dense_tensor_keeps_its_tangent():
    x, tangent = torch.randn(2, 3)
    assert torch.func.jvp(torch.Tensor.to_dense, (x,), (tangent,))[1].equal(tangent)


def test_to_dense_of_sparse_samples_is_dense():
    dense = torch.randn(2, 3, 3, device="cpu").relu()
    with fallback_on(), pytest.warns(UserWarning, match="performance drop"):
        assert torch.vmap(torch.Tensor.to_dense)(dense.to_sparse()).equal(dense)
