"""clone, to and the *_like factories, in a memory format."""

import pytest
import torch
from torch.func import vmap

from helpers.oracles import assert_close, loop
from helpers.table import opinfos, table

test_table = table(opinfos("clone double float full_like ones_like to zeros_like"))


@pytest.mark.parametrize("dim", [0, 2, 4])
@pytest.mark.parametrize("make", [torch.clone, torch.zeros_like, torch.Tensor.double])
def test_a_memory_format_describes_each_sample(make, dim):
    x = torch.randn(2, 3, 4, 5, 6)
    got = vmap(lambda s: make(s, memory_format=torch.channels_last), dim)(x)
    assert_close(got, loop(make, dim)(x))
    assert got[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.skipif("batchrules" not in torch.__version__, reason="beyond an overlay's reach")
def test_contiguous_in_channels_last():
    x = torch.randn(2, 3, 4, 5, 6)
    got = vmap(lambda s: s.contiguous(memory_format=torch.channels_last))(x)
    assert got.equal(x) and got[1].is_contiguous(memory_format=torch.channels_last)
