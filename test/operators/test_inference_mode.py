"""The transforms under torch.inference_mode."""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vjp, vmap

from helpers.oracles import assert_close, normal
from helpers.programs import mlp


def pulled_back_later(f):
    return lambda x: vjp(f, x)[1](torch.ones(()).double())[0]


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, pulled_back_later])
def test_inference_mode(transform):
    x = normal(4, 3)()
    with torch.inference_mode():
        got = vmap(transform(lambda v: v.sin().sum()))(x.clone())
        second = hessian(lambda v: v.sin().sum())(x[0].clone())
    assert_close((got, second), (x.cos(), -x[0].sin().diag()))


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, hessian])
def test_enable_grad_there_records_nothing(transform, grad_mode):
    net, xs = mlp().double(), torch.randn(2, 3).double()
    f = transform(lambda x: net(x).square().sum())
    want, first = torch.stack([f(x) for x in xs]).detach(), xs[0]
    with torch.inference_mode(), torch.set_grad_enabled(grad_mode):
        got = vmap(f)(xs.clone()), f(first.clone())
    assert_close(got, (want, want[0]))
    assert not any(y.requires_grad for y in got)


def test_a_pullback_from_outside_that_mode():
    pullback, seed = vjp(mlp().double(), torch.randn(3).double())[1], torch.randn(2).double()
    want = pullback(seed)
    with torch.inference_mode(), torch.enable_grad():
        assert_close(pullback(seed.clone()), want)
