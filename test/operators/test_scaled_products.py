"""addmm and its relatives, in the cases where beta * self + alpha * product is not the answer."""

import pytest
import torch
from torch.func import vmap

from oracles import assert_close, failure, loop

SHAPES = {
    "addmv": [(2,), (2, 3), (3,)],
    "addmm": [(2, 4), (2, 3), (3, 4)],
    "addbmm": [(2, 4), (5, 2, 3), (5, 3, 4)],
    "baddbmm": [(5, 2, 4), (5, 2, 3), (5, 3, 4)],
}
pytestmark = pytest.mark.parametrize("name", SHAPES)


def arguments(name, dtype=torch.float64):
    return [torch.randint(-4, 5, (3, *shape)).to(dtype) for shape in SHAPES[name]]


def test_a_beta_of_zero_ignores_nans_and_gives_a_gradient_of_zero(name):
    start, a, b = arguments(name)
    start = (start * torch.nan).requires_grad_()
    got = vmap(getattr(torch, name))(start, a, b, beta=0)
    assert_close(got, vmap(getattr(torch, name))(torch.zeros_like(start), a, b))
    assert_close(torch.autograd.grad(got.sum(), start)[0], torch.zeros_like(start))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_keep_their_type(name, dtype):
    def f(*args):
        return getattr(torch, name)(*args, beta=2.6, alpha=-1.2)

    args = arguments(name, dtype)
    torch.testing.assert_close(vmap(f)(*args), loop(f)(*args))


def test_autocast_gives_eagers_type(name):
    f, args = getattr(torch, name), arguments(name, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(vmap(f)(*args), loop(f)(*args))


def test_self_neither_widens_nor_promotes_the_product(name):
    f, (start, a, b) = getattr(torch, name), arguments(name)
    for bad in (torch.stack([start, start], 1), start.float()):
        assert failure(vmap(f), bad, a, b) == failure(loop(f), bad, a, b)
