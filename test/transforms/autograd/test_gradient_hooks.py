"""Hooks on tensors and modules."""

import pytest
import torch
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop, normal, plain_grad
from helpers.programs import check, mlp, with_weights

REVERSE = ["vjp", "vmap vjp", "vjp vmap", "vmap vmap vjp", "vjp vmap vmap", "vmap vjp vmap"]


@pytest.mark.parametrize("stack", REVERSE)
def test_a_tensor_hook_sees_one_sample(stack):
    def f(x):
        h = x.sin()
        if h.requires_grad:
            h.register_hook(lambda g: g / g.norm())
            h.register_hook(lambda g: None)
            h.register_hook(lambda g: g * 0).remove()
        return h * h

    check(stack, f, normal(2, 3))


def test_the_argument_of_vmap_does_not_keep_a_hook():
    def f(x):
        x.register_hook(lambda g: 2 * g)
        return x.sum()

    x = torch.randn(2, 3, requires_grad=True)
    for _ in range(2):
        assert torch.autograd.grad(vmap(f)(x).sum(), x)[0].eq(2).all()


def test_a_hook_needs_a_gradient():
    with pytest.raises(RuntimeError, match="doesn't require gradient"):
        vmap(lambda x: x.register_hook(print))(torch.ones(2))


def hooked():
    net = mlp()
    net[1].register_full_backward_hook(lambda m, into, out: (into[0] / out[0].norm(),))
    net[2].register_full_backward_pre_hook(lambda m, out: (out[0].clamp(-0.3, 0.3),))
    return net


@pytest.mark.parametrize("outside", [False, True])
def test_module_hooks_see_one_sample(outside):
    f, makers = with_weights(hooked())
    weights, x = [make() for make in makers], torch.randn(5, 3)

    def loss(weights, x):
        return f(x, *weights).square().sum()

    want = loop(plain_grad(loss), (None, 0))(weights, x)
    if outside:
        got = grad(lambda w: vmap(loss, (None, 0))(w, x).sum())(weights)
        assert_close(got, [g.sum(0) for g in want])
    else:
        assert_close(vmap(grad(loss), (None, 0))(weights, x), want)


def test_module_hooks_leave_forward_mode_alone():
    net = hooked()
    twin = mlp()
    twin.load_state_dict(net.state_dict())
    check("vmap jvp", net, normal(3), oracle=twin)
