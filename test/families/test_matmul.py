"""Matrix products, addmm and its relatives, and bilinear."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

from helpers.oracles import assert_close, failure, loop, normal
from helpers.programs import fallback_on
from helpers.table import gradients, in_place, large_and_shared, opinfos, table

test_table = table(
    opinfos("addbmm addmm addmv addr baddbmm bilinear"),
    gradients("mm of few rows", torch.mm, normal(2, 3), normal(3, 1)),
    gradients("mm of many rows", torch.mm, normal(17, 3), normal(3, 2)),
    gradients("bmm of a row", torch.bmm, normal(2, 1, 5), normal(2, 5, 4)),
    gradients("bmm of a column", torch.bmm, normal(2, 4, 5), normal(2, 5, 1)),
    large_and_shared("mm", torch.mm, normal(150, 160), normal(160, 2)),
    large_and_shared(
        "mm from the right", lambda w, x: x.T.mm(w), normal(150, 160), normal(150, 17)
    ),
    large_and_shared(
        "addbmm", lambda w, x: x[0, :1].addbmm(w, x), normal(4, 70, 70), normal(4, 70, 2)
    ),
    large_and_shared(
        "bilinear",
        lambda w, a, b: F.bilinear(a, b, w),
        normal(15, 40, 40),
        normal(3, 40),
        normal(3, 40),
    ),
    in_place("addmm_", lambda x, i: x.addmm_(x[:, :2].clone(), x[:2].clone())),
)

SHAPES = {
    "addmv": [(2,), (2, 3), (3,)],
    "addmm": [(2, 4), (2, 3), (3, 4)],
    "addbmm": [(2, 4), (5, 2, 3), (5, 3, 4)],
    "baddbmm": [(5, 2, 4), (5, 2, 3), (5, 3, 4)],
}

SCALED_PRODUCTS = pytest.mark.parametrize("name", SHAPES)


def arguments(name, dtype=torch.float64):
    return [torch.randint(-4, 5, (3, *shape)).to(dtype) for shape in SHAPES[name]]


@SCALED_PRODUCTS
def test_a_beta_of_zero_ignores_nans_and_gives_a_gradient_of_zero(name):
    start, a, b = arguments(name)
    start = (start * torch.nan).requires_grad_()
    got = vmap(getattr(torch, name))(start, a, b, beta=0)
    assert_close(got, vmap(getattr(torch, name))(torch.zeros_like(start), a, b))
    assert_close(torch.autograd.grad(got.sum(), start)[0], torch.zeros_like(start))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@SCALED_PRODUCTS
def test_integers_keep_their_type(name, dtype):
    def f(*args):
        return getattr(torch, name)(*args, beta=2.6, alpha=-1.2)

    args = arguments(name, dtype)
    torch.testing.assert_close(vmap(f)(*args), loop(f)(*args))


@SCALED_PRODUCTS
def test_autocast_gives_eagers_type(name):
    f, args = getattr(torch, name), arguments(name, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(vmap(f)(*args), loop(f)(*args))


@SCALED_PRODUCTS
def test_self_neither_widens_nor_promotes_the_product(name):
    f, (start, a, b) = getattr(torch, name), arguments(name)
    promotes = name == "addmv" and torch.__version__ < "2.13"
    for bad in [torch.stack([start, start], 1)] + [start.float()] * (not promotes):
        assert failure(vmap(f), bad, a, b) == failure(loop(f), bad, a, b)


@pytest.mark.parametrize("wide", [0, 1])
@SCALED_PRODUCTS
def test_in_place_self_has_the_type_of_the_product(name, wide):
    types = [torch.float32, torch.float64]
    f = getattr(torch.Tensor, f"{name}_")
    args = arguments(name, types[wide])[0], *arguments(name, types[1 - wide])[1:]
    # Where addmv takes such a self, it loops.
    with fallback_on(), warnings.catch_warnings(action="ignore"):
        assert failure(vmap(f), *args) == failure(loop(f), *args)


def test_addr_in_place_casts_its_result():
    start, a, b = torch.randn(3, 2, 4), normal(3, 2)(), normal(3, 4)()
    f = torch.Tensor.addr_
    torch.testing.assert_close(vmap(f)(start.clone(), a, b), loop(f)(start.clone(), a, b))
