"""Writes of mapped values into a tensor that a compiled vmap's function has made."""

import random

import pytest
import torch
from torch.func import vmap

from helpers.compiling import compiled
from helpers.oracles import Case, assert_close, normal


def through_views(x, w):
    out = torch.zeros(2, 3)
    column, before = out[:, 1], out + 1
    out[0, 1:] = x[:2] * w[0]
    out[1] += x.sin()
    return out.T * before.T, column * 2


def into_copies(x, w):
    total, matrix = w.clone(), torch.eye(3)
    total.mul_(x).add_(1)
    matrix.diagonal().copy_(total)
    matrix[torch.tensor([2, 0]), 0] = x[1:]
    return matrix @ w


@pytest.mark.parametrize("f", [through_views, into_copies])
@pytest.mark.parametrize("stack", ["", "vjp", "vmap jvp"])
def test_a_write(f, stack):
    case = Case.of(f, normal(3), normal(3)).under(stack).vmap(random.Random(0), [0], size=2)
    args = case.arguments()
    assert_close(compiled(case.tested)(*args), case.oracle(*args))


def test_a_draw_for_each_sample():
    got = compiled(vmap(lambda x: x + torch.empty(3).normal_(), randomness="different"))
    assert len(got(torch.zeros(4)).unique()) == 12


def test_a_tensor_from_outside_is_still_refused():
    def f(xs):
        shared = torch.zeros(3)
        vmap(lambda x: shared.add_(x))(xs)
        return shared

    with pytest.raises(Exception, match="vmap"):
        compiled(f)(torch.randn(2, 3))
