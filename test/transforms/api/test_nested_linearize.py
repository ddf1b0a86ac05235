"""linearize inside another transform."""

import pytest
import torch
from torch import nn
from torch.func import jacrev, linearize, vmap

from helpers.oracles import assert_close, normal, plain_jacobian
from helpers.programs import Counted, check, two_orders


def residual(x):
    h = x.sin()
    h += x
    return h * h


def tangent_of(f):
    return lambda x, v, w: linearize(lambda x: f(x, w), x)[1](v)


@two_orders
@pytest.mark.parametrize("inner", [lambda f: f, jacrev], ids=["plain", "of a gradient"])
def test_linearize_inside_a_transform(stack, inner):
    def f(x, w):
        return residual(x * w).sum()

    def oracle(x, v, w):
        return plain_jacobian(f if inner(f) is f else plain_jacobian(f))(x, w) @ v

    check(stack, tangent_of(inner(f)), *[normal(3)] * 3, oracle=oracle)


def test_it_runs_the_function_once_there():
    def loss(x):
        y, push = linearize(noisy, x)
        return (vmap(push)(torch.eye(8)).sum(0) * x - 2 * y).abs().sum()

    noisy = Counted(lambda x: nn.functional.dropout(x * x))
    assert_close(torch.func.grad_and_value(loss)(torch.randn(8))[1], torch.zeros(()))
    assert noisy.calls == 1


def test_it_refuses_what_it_cannot_follow_there():
    x = torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="through no_grad"):
        vmap(tangent_of(torch.no_grad()(torch.mul)))(x, x, x)
    with pytest.raises(RuntimeError, match="doesn't match the shape"):
        vmap(tangent_of(torch.mul))(x, x[:, 0], x)


def test_nor_can_it_follow_a_jvp_that_turns_gradients_off():
    class Twice(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(torch.no_grad()(lambda ctx, t: 2 * t))

    x = torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="through no_grad"):
        vmap(tangent_of(lambda x, w: Twice.apply(x) + x))(x, x, x)
