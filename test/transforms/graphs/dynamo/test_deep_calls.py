"""Our hooks do not use up the stack that Dynamo needs."""

import sys

import torch
from torch.func import grad, hessian, vmap

from helpers.compiling import compiled
from helpers.oracles import assert_close


def test_four_nested_transforms():
    def loss(w, xs):
        return vmap(hessian(lambda x: (w * x).sin().sum()))(xs).sum()

    w, xs, limit = torch.randn(2), torch.randn(3, 2), sys.getrecursionlimit()
    want = (-2 * w * (w * xs).sin() - w**2 * xs * (w * xs).cos()).sum(0)
    assert_close(compiled(grad(loss))(w, xs), want)
    assert sys.getrecursionlimit() == limit


def test_a_chain_of_calls():
    def nested(x, depth):
        return nested(x + 1, depth - 1) if depth else x

    assert compiled(nested, "eager")(torch.zeros(()), 80) == 80
