"""The pullback of a vjp, when it is called outside the graph that has made it."""

import pytest
import torch
from torch.func import vjp, vmap

from helpers.compiling import compiled
from helpers.loops import PYTHON, scan
from helpers.oracles import assert_close, plain_vjp


def f(x, over=scan):
    return over(lambda h, row: ((h * row).sin(), None), x[0], x)[0]


def oracle(x, g):
    return plain_vjp(lambda x: (f(x, PYTHON.scan),), (x,), (g,))[0]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases refuse the loop")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_it_is_returned(fullgraph):
    make = compiled(lambda x: vjp(f, x), fullgraph=fullgraph)
    xs, gs = torch.randn(2, 4, 3), torch.randn(2, 3)
    pullbacks = [make(x)[1] for x in xs]
    for x, pullback in zip(xs, pullbacks, strict=True):
        assert_close(vmap(pullback)(gs)[0], torch.stack([oracle(x, g) for g in gs]))


def test_the_graph_breaks_before_its_call():
    def pulled(x, g):
        y, pullback = vjp(f, x)
        torch._dynamo.graph_break()
        return pullback(g * y)[0]

    x, g = torch.randn(4, 3), torch.randn(3)
    assert_close(compiled(pulled, fullgraph=False)(x, g), oracle(x, g * f(x, PYTHON.scan)))
