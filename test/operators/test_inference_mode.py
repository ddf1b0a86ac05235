"""The transforms under torch.inference_mode."""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vjp, vmap

from helpers.oracles import assert_close, normal


def pulled_back_later(f):
    return lambda x: vjp(f, x)[1](torch.ones(()).double())[0]


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, pulled_back_later])
def test_inference_mode(transform):
    x = normal(4, 3)()
    with torch.inference_mode():
        got = vmap(transform(lambda v: v.sin().sum()))(x.clone())
        second = hessian(lambda v: v.sin().sum())(x[0].clone())
    assert_close((got, second), (x.cos(), -x[0].sin().diag()))
