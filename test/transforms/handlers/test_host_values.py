"""Tensor.numpy under no_grad, as in a loss that matches predictions to targets."""

import numpy as np
import pytest
import torch
from torch.func import hessian, jacfwd, jacrev

from helpers.oracles import assert_close, plain_jacobian


def matched(x):
    with torch.no_grad():
        order = np.argsort(np.asarray(x.sin())) + 0 * x.cpu().numpy().argsort()
    return (x[torch.as_tensor(order)] * torch.arange(3.0)).pow(3).sum()


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_numpy_may_read_under_no_grad(transform):
    x = torch.randn(3)
    assert_close(transform(matched)(x), plain_jacobian(matched)(x))


@pytest.mark.parametrize("grad_mode", [True, False])
def test_also_in_a_hessian(grad_mode):
    x = torch.randn(3)
    want = torch.autograd.functional.hessian(matched, x)
    with torch.set_grad_enabled(grad_mode):
        assert_close(hessian(matched)(x), want)


def test_the_callers_no_grad_does_not_hide_a_lost_tangent():
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"detach\(\)\.numpy\(\)"):
        jacfwd(lambda x: torch.from_numpy(np.sin(x.numpy())))(torch.randn(3))


def test_nor_does_the_no_grad_of_a_backward_pass():
    def slope(x):
        y = (leaf := x.clone().requires_grad_()) * 1
        y.register_hook(lambda g: torch.from_numpy(g.numpy()))
        return torch.autograd.grad(y.sin().sum(), leaf)[0]

    with pytest.raises(RuntimeError, match=r"detach\(\)\.numpy\(\)"):
        jacfwd(slope)(torch.randn(3))


def test_nor_does_a_no_grad_between_two_jvps():
    def inner(x):
        with torch.no_grad():
            return jacfwd(lambda y: torch.from_numpy(np.sin(y.numpy())) * y)(torch.ones(2))[0] * x

    with pytest.raises(RuntimeError, match=r"detach\(\)\.numpy\(\)"):
        jacfwd(inner)(torch.ones(2))


def test_numpy_is_refused_under_functionalize():
    with pytest.raises(RuntimeError, match="no memory"):
        torch.func.vmap(torch.func.functionalize(lambda x: x.clone().numpy()))(torch.ones(2, 3))
