"""An error in a graph that runs uncompiled leaves autograd as it was."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vjp
from torch.utils.checkpoint import checkpoint

from helpers.compiling import compiled, without_inductor
from helpers.oracles import assert_close, plain_grad


def over_one_sample(f):
    return lambda x, index: torch.vmap(f, (0, None))(x[None], index)


def with_a_pullback(f):
    """No back end gets a graph whose pullback leaves it."""
    return lambda x, index: vjp(lambda x: f(x, index), x)


@pytest.mark.parametrize(
    "transform, backend",
    [
        *((transform, "eager") for transform in (grad, jacfwd, hessian, over_one_sample)),
        (with_a_pullback, without_inductor),
    ],
)
def test_a_bad_index(transform, backend):
    def f(x, index):
        with torch.no_grad():
            scale = x.gather(0, index)
        return (x.sin() * scale).sum()

    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(transform(f), backend)(x, torch.tensor([7]))
    assert torch.is_grad_enabled()
    assert_close(jvp(torch.sin, (x,), (x,))[1], x.cos())
    assert_close(plain_grad(lambda x: checkpoint(torch.sum, x, use_reentrant=False))(x), x)


@pytest.mark.parametrize("block", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_block_of_a_graph_without_a_transform_is_left(block):
    def f(x, index):
        with block():
            return x.gather(0, index) * 2

    x = torch.ones(3, device="cpu")
    # No back end gets a graph in a dual level.
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="out of bounds"):
        compiled(f, without_inductor)(x, torch.tensor([7], device="cpu"))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    # An autocast block that stayed open would keep the first cast of the weight for ever.
    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    for want in 1, 4:
        with torch.autocast("cpu"):
            assert weight @ weight == want
        weight.data.fill_(2)


def test_a_graph_that_fails_while_the_back_end_traces_it():
    def f(x, index):
        return jvp(lambda x: x.gather(0, index), (x,), (x,))

    def with_a_bad_index(module, inputs):
        return module(*(x if x.is_floating_point() else x + 7 for x in inputs))

    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(f, with_a_bad_index)(x, torch.tensor([0]))
    assert_close(jvp(torch.sin, (x,), (x,))[1], x.cos())
