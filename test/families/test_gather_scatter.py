"""Reading and writing by an index or a mask."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev

from helpers.derivatives import tangent, with_and_without_shortcuts
from helpers.inputs import INDEX, INF, NAN, WILD, ZEROS, f64, fixed, integers
from helpers.oracles import assert_close, normal, plain_jacobian
from helpers.table import (
    every_order,
    gradients,
    in_groups,
    in_place,
    large_and_shared,
    opinfos,
    table,
)


def scattered_product(into, src, include_self):
    def one(i):
        factors = [src[k] for k in range(len(src)) if INDEX[k] == i]
        return math.prod(factors + [into[i]] * (include_self or not factors))

    return torch.stack([one(i) for i in range(len(into))])


test_table = table(
    opinfos(
        "index_add index_copy index_fill index_reduce.amax index_reduce.amin "
        "index_reduce.mean index_reduce.prod masked_fill masked_scatter put scatter "
        "scatter_add scatter_reduce.amax scatter_reduce.mean scatter_reduce.prod "
        "scatter_reduce.sum slice_scatter take"
    ),
    gradients("take", torch.take, normal(2, 3), lambda: integers(12, 2, 2)() - 6, empty_too=True),
    gradients(
        "index_add",
        lambda x, i, s: x.index_add(1, i, s, alpha=2),
        normal(2, 4),
        integers(4, 3),
        normal(2, 3),
        empty_too=True,
    ),
    gradients(
        "index_fill", lambda x, i, v: x.index_fill(-1, i, v), normal(2, 4), integers(4, 3), normal()
    ),
    gradients(
        "index_reduce",
        lambda x, i, s: x.index_reduce(0, i, s, "prod"),
        *(normal(3, 2), integers(3, 4), normal(4, 2)),
    ),
    gradients(
        "masked_scatter",
        lambda x, m, s: x.masked_scatter(m > 0, s),
        normal(2, 3),
        normal(3),
        normal(7),
    ),
    gradients("slice_scatter", lambda x, s: x.slice_scatter(s, 0, -3, 99, 2), normal(5), normal(2)),
    *(
        every_order(
            f"{name} prod at zeros, include_self={keep}",
            lambda x, s, name=name, keep=keep: getattr(x, name)(
                0, INDEX, s, "prod", include_self=keep
            ),
            *(fixed(2, 7, 0, 4), ZEROS),
            oracle=lambda x, s, keep=keep: scattered_product(x, s, keep),
        )
        for name in ("scatter_reduce", "index_reduce")
        for keep in (True, False)
    ),
    every_order(
        "masked_scatter",
        lambda x, s: x.masked_scatter(INDEX > 0, s).square(),
        normal(6),
        normal(2, 2),
    ),
    large_and_shared("take", torch.take, normal(150, 160), integers(24000, 5)),
    large_and_shared(
        "masked_scatter", lambda s, x: x.masked_scatter(x > 0, s), normal(24000), normal(5)
    ),
    in_place("index_copy_", lambda x, i: x.index_copy_(0, i[:1], x[:1] + 1)),
    in_place("index_fill_", lambda x, i: x.index_fill_(1, i - 2, 3)),
    in_place("index_fill_ with a tensor", lambda x, i: x.index_fill_(1, i, x[0, 0] + 1)),
    in_place("index_reduce_", lambda x, i: x.index_reduce_(0, i, x[:3] + 1, "prod")),
    in_place("scatter_", lambda x, i: x.scatter_(0, i[None], 2.0)),
    in_place("put_", lambda x, i: x.T.put_(i - 1, x[0, :3] + 1, accumulate=True)),
    # From 2.14 torch has a rule of its own, which copies.
    *[in_place("masked_fill_", lambda x, i: x.masked_fill_(x[0] > 0, i[0].double()))]
    * (torch.__version__ < "2.14"),
    in_groups("masked_scatter_", lambda x: x.clone().masked_scatter_(x > 0, x + 1)),
)


def test_an_excluded_self_takes_no_share_of_a_maximum():
    def f(src):
        return torch.zeros(1).scatter_reduce(0, INDEX[[0, 0]], src, "amax", include_self=False)[0]

    assert_close(grad(f)(torch.tensor([0.0, -1])), torch.tensor([1.0, 0]))


def test_eager_forward_mode_of_a_scattered_product():
    with forward_ad.dual_level():
        src = forward_ad.make_dual(ZEROS(), torch.ones(6).double())
        y = torch.ones(4).double().scatter_reduce(0, INDEX, src, "prod")
        assert_close(forward_ad.unpack_dual(y).tangent, fixed(0, 0, 2, 1)())


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax"])
def test_scatter_reduce_compiles_with_dynamic_shapes(reduce):
    def f(src, index):
        return src.new_full((4,), 2).scatter_reduce(0, index, src, reduce).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (6, 7, 11):
        src, index = normal(n)().requires_grad_(), torch.arange(n) % 3
        got, want = (torch.autograd.grad(g(src, index), src) for g in (compiled, f))
        assert_close(got, want)


GROUPS = torch.tensor([0, 0, 1, 1, 1, 2, 2])


@WILD
@pytest.mark.parametrize("rest", [(3, 4, 5), (0, 4, 5), (0, 0, 5), (0, 0, 0)])
@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
@with_and_without_shortcuts
def test_a_group_of_a_scattered_product_is_alone(name, rest, wild):
    def f(src):
        return getattr(torch.ones_like(src[:3]), name)(0, GROUPS, src, "prod")[1]

    def alone(x):
        return x[0] * x[1] * x[2]

    src = f64(wild, 0, *rest, 0, wild)
    for derivative in (grad, jacfwd, jacrev, plain_jacobian):
        assert_close(derivative(f)(src)[2:5], plain_jacobian(alone)(src[2:5]))
    for derivative in (hessian, lambda f: jacrev(jacrev(f)), lambda f: jacfwd(jacfwd(f))):
        assert_close(derivative(f)(src)[2:5, 2:5], plain_jacobian(plain_jacobian(alone))(src[2:5]))


@with_and_without_shortcuts
def test_third_derivative_of_a_scattered_product_of_zeros():
    def f(src):
        return torch.ones_like(src[:3]).scatter_reduce(0, GROUPS, src, "prod").sum()

    third = jacfwd(jacrev(jacrev(f)))(f64(0, 0, 0, 0, 0, 1, 0))
    assert third[2, 3, 4] == 1 and third.abs().sum() == 6


@with_and_without_shortcuts
def test_a_scattered_product_with_zeros_and_huge_factors():
    def f(src):
        return torch.ones(1).scatter_reduce(0, torch.zeros(4, dtype=torch.long), src, "prod")[0]

    assert_close(grad(f)(torch.tensor([0, 0, 1e30, 1e30])), torch.zeros(4))


def backward(f, x, cotangent):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, cotangent)[0]


@WILD
@pytest.mark.parametrize("reduce,sign", [("amax", 1), ("amin", -1)])
@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
@with_and_without_shortcuts
def test_the_losers_of_an_extreme_have_no_part(name, reduce, sign, wild):
    def f(src):
        into = sign * f64(0, 5, 0)
        return getattr(into, name)(0, GROUPS, src, reduce, include_self=False)

    src = sign * f64(1, 2, 5, 5, -INF, -1, 3)
    assert_close(tangent(f, src, f64(wild, 1, 2, 4, wild, wild, 5)), f64(1, 3, 5))
    assert_close(backward(f, src, f64(wild, 2, 1))[[0, 2, 3, 4, 5, 6]], f64(0, 1, 1, 0, 0, 1))


@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
@with_and_without_shortcuts
def test_the_extreme_of_a_nan_has_a_nan_gradient(name):
    got = backward(
        lambda src: getattr(f64(0, 0, 0), name)(0, GROUPS, src, "amax"),
        f64(NAN, 1, 1, 2, 3, 4, 5),
        f64(1, 1, 1),
    )
    assert got[:2].isnan().all() and got[2:].isfinite().all()
