"""A compiled function inside forward_ad.dual_level."""

import torch
from torch.autograd import forward_ad

from helpers.compiling import compiled
from helpers.oracles import assert_close


def test_a_dual_input_keeps_its_tangent():
    f, (x, t) = compiled(lambda x: x.sin(), fullgraph=False), torch.randn(2, 3)
    f(x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent, t * x.cos())
