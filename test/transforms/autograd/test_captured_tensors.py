"""Backwards and hooks that reach the forward's tensors through closures and objects."""

import functools
import types

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

from helpers.oracles import assert_close, normal
from helpers.programs import check, first_order, two_orders


def sine_with(keep):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.pull = keep(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return ctx.pull(g)

    return Sine.apply


class Holder:
    def __init__(self, slope):
        self.state = types.SimpleNamespace(slopes=[slope])

    def pull(self, g):
        return g * self.state.slopes[0]


KEEPERS = {
    "closure": lambda slope: lambda g: g * slope,
    "default": lambda slope: lambda g, slope=slope: g * slope,
    "partial": lambda slope: functools.partial(torch.mul, slope),
    "method": lambda slope: slope.mul,
    "object": lambda slope: Holder(slope).pull,
}


@first_order
@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_an_intermediate_on_ctx(stack, keep):
    check(stack, sine_with(keep), normal(3), oracle=torch.sin)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a):
        y = (a * x).exp()
        ctx.pull = lambda g: (g * y * a, g * y * x)
        return y

    @staticmethod
    def backward(ctx, g):
        return ctx.pull(g)


@two_orders
def test_captured_inputs_and_outputs_keep_their_derivatives(stack):
    check(stack, Exp.apply, normal(3), normal(3), oracle=lambda x, a: (a * x).exp())


def in_a_local_function(x):
    mask = (x > 0).to(x.dtype)

    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g * mask

    return Masked.apply(x).sin()


def in_a_hook(x):
    y, mask = x * 1, (x > 0).to(x.dtype)
    y.register_hook(lambda g: g * mask)
    return y.sin()


@pytest.mark.parametrize("f", [in_a_local_function, in_a_hook])
@pytest.mark.parametrize("inner", [vmap, lambda f: vmap(vmap(f, 0), 1, 1)])
def test_a_mapped_tensor_from_the_enclosing_function(f, inner):
    # All sizes are equal, so that a batch dim that is taken for another's raises no error.
    x, seed = torch.randn(2, 3, 3)
    slope = x.cos() * (x > 0)
    assert_close(vjp(inner(f), x)[1](seed)[0], slope * seed)
    assert_close(vmap(vmap(vjp(inner(f), x)[1]))(seed.expand(3, 3, 3, 3))[0][1, 2], slope * seed)
    assert_close(jacrev(inner(f))(x).view(9, 9), slope.flatten().diag())
    leaf = x.clone().requires_grad_()
    assert_close(torch.autograd.grad(inner(f)(leaf), leaf, seed)[0], slope * seed)


class KeepingAPullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, ctx.pull = vjp(torch.sin, x)
        return y.clone()

    @staticmethod
    def backward(ctx, g):
        return ctx.pull(g)


def test_a_pullback_on_ctx_is_right_or_refused():
    x, f = torch.randn(3, 3), KeepingAPullback.apply
    assert_close(vmap(grad(lambda x: f(x).sum()))(x), x.cos())
    with pytest.raises(RuntimeError, match="runs autograd in a tensor"):
        vjp(vmap(f), x)[1](x)


@two_orders
def test_a_backward_that_calls_vjp(stack):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return vjp(torch.sin, *ctx.saved_tensors)[1](g)

    check(stack, Sine.apply, normal(3), oracle=torch.sin)
