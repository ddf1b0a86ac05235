"""Before torch 2.13, a loop under a compiled transform is refused."""

import pytest
import torch
from torch.func import grad

from helpers.compiling import compiled
from helpers.loops import scan
from helpers.oracles import assert_close


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="this release compiles the loop")
def test_it_is_refused_or_runs_eagerly():
    f = grad(lambda xs: scan(lambda h, x: (h + x.sin(), x * 1), torch.zeros(()), xs)[0])
    xs = torch.randn(3)
    with pytest.raises(Exception, match=r"scan needs torch 2\.13"):
        compiled(f)(xs)
    assert_close(compiled(f, fullgraph=False)(xs), xs.cos())
