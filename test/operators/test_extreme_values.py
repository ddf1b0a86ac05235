"""Derivatives beside infinities and NaNs, and near the ends of the floating point range."""

import contextlib
import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from oracles import OperatorLog, assert_close, plain_jacobian

INF, NAN = math.inf, math.nan
GROUPS = torch.tensor([0, 0, 1, 1, 1, 2, 2])
WILD = pytest.mark.parametrize("wild", [INF, NAN])


@pytest.fixture(autouse=True, params=["reading values", "not reading values"])
def with_and_without_shortcuts(request):
    """Under a dispatch mode, as on a GPU, a formula cannot skip steps for the values it sees."""
    with OperatorLog() if request.param.startswith("not") else contextlib.nullcontext():
        yield


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def tangent(f, x, t):
    return jvp(f, (x,), (t,))[1]


def backward(f, x, cotangent):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, cotangent)[0]


def tangent_that_has_a_graph(f, x, t):
    return tangent(f, x.clone().requires_grad_(), t)


@WILD
@pytest.mark.parametrize("rest", [(3, 4, 5), (0, 4, 5), (0, 0, 5), (0, 0, 0)])
@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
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


def test_third_derivative_of_a_scattered_product_of_zeros():
    def f(src):
        return torch.ones_like(src[:3]).scatter_reduce(0, GROUPS, src, "prod").sum()

    third = jacfwd(jacrev(jacrev(f)))(f64(0, 0, 0, 0, 0, 1, 0))
    assert third[2, 3, 4] == 1 and third.abs().sum() == 6


def test_a_scattered_product_with_zeros_and_huge_factors():
    def f(src):
        return torch.ones(1).scatter_reduce(0, torch.zeros(4, dtype=torch.long), src, "prod")[0]

    assert_close(grad(f)(torch.tensor([0, 0, 1e30, 1e30])), torch.zeros(4))


@WILD
@pytest.mark.parametrize("reduce,sign", [("amax", 1), ("amin", -1)])
@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
def test_the_losers_of_an_extreme_have_no_part(name, reduce, sign, wild):
    def f(src):
        into = sign * f64(0, 5, 0)
        return getattr(into, name)(0, GROUPS, src, reduce, include_self=False)

    src = sign * f64(1, 2, 5, 5, -INF, -1, 3)
    assert_close(tangent(f, src, f64(wild, 1, 2, 4, wild, wild, 5)), f64(1, 3, 5))
    assert_close(backward(f, src, f64(wild, 2, 1))[[0, 2, 3, 4, 5, 6]], f64(0, 1, 1, 0, 0, 1))


@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
def test_the_extreme_of_a_nan_has_a_nan_gradient(name):
    got = backward(
        lambda src: getattr(f64(0, 0, 0), name)(0, GROUPS, src, "amax"),
        f64(NAN, 1, 1, 2, 3, 4, 5),
        f64(1, 1, 1),
    )
    assert got[:2].isnan().all() and got[2:].isfinite().all()


@WILD
@pytest.mark.parametrize("causal", [False, True])
def test_a_masked_key_has_no_part_in_attention(causal, wild):
    q, k, v, t = torch.randn(4, 1, 2, 4, 3).double()
    mask = {"is_causal": True} if causal else {"attn_mask": torch.arange(4).expand(4, 4) < 3}

    def f(k):
        return F.scaled_dot_product_attention(q, k, v, **mask)[..., :3, :]

    want = tangent(f, k, t)
    t[..., 3, :] = wild
    assert_close(tangent(f, k, t), want)


@WILD
def test_what_a_maximum_distance_ignores_has_no_part(wild):
    def f(x):
        return torch.cdist(x, f64([0, 0]), INF)

    assert_close(tangent(f, f64([1, -3]), f64([wild, 2])), f64([-2]))


@WILD
def test_the_linear_part_of_huber_loss_has_no_curvature(wild):
    slope = grad(lambda x: F.huber_loss(x, torch.zeros_like(x), reduction="sum"))
    assert_close(tangent(slope, f64(0.5, 7), f64(2, wild)), f64(2, 0))


@WILD
def test_an_impossible_event_has_no_part_in_a_sum_of_probabilities(wild):
    x, t = f64(-INF, 0, -INF, 0), f64(wild, 2, wild, 4)
    assert_close(tangent(lambda x: x.logcumsumexp(0), x, t)[1:], f64(2, 2, 3))
    assert_close(tangent(lambda x: x[:2].logaddexp(x[2:].flip(0)), x, t), f64(4, 2))


@WILD
def test_later_elements_have_no_part_in_logcumsumexp(wild):
    def f(x):
        return x.logcumsumexp(0)[1]

    for derivative in (grad, jacfwd):
        assert_close(derivative(f)(f64(0, 0, wild, 1))[:2], f64(0.5, 0.5))


@WILD
@pytest.mark.parametrize("differentiate", [tangent, tangent_that_has_a_graph])
def test_a_zero_cuts_off_the_tangents_of_other_factors(differentiate, wild):
    got = differentiate(lambda x: x.cumprod(0), f64(2, 0, 3, 0, 5), f64(wild, 1, wild, wild, wild))
    assert_close(got[1:], f64(2, 6, 0, 0))


def exact_cumprod_tangent(x, t):
    product, slope, slopes = Fraction(1), Fraction(0), []
    for a, b in zip(map(Fraction, x.tolist()), map(Fraction, t.tolist()), strict=True):
        product, slope = product * a, slope * a + product * b
        slopes.append(float(slope))
    return f64(*slopes)


# Powers of ten, in float32's range. None stands for a zero.
RANGES = [
    [-30, 20, 20, -10, 0],
    [30, -25, -25, 10, 0],
    [0, None, None, 30, 30, 0],
    [-20, None, 25, 25, -30],
    [-30, 30, 30, -30, -30, 30, 30, -30, 1],
]


@pytest.mark.parametrize("powers", RANGES, ids=str)
@pytest.mark.parametrize("dtype,stretch", [(torch.float32, 1), (torch.float64, 9)])
@pytest.mark.parametrize("differentiate", [tangent, tangent_that_has_a_graph])
def test_cumprod_whose_windows_are_out_of_range(differentiate, dtype, stretch, powers):
    x = torch.tensor([0 if p is None else 10.0 ** (p * stretch) for p in powers], dtype=dtype)
    t = x.masked_fill(x == 0, 1)
    got = differentiate(lambda x: x.cumprod(0), x, t)
    torch.testing.assert_close(got.double(), exact_cumprod_tangent(x, t), rtol=1e-5, atol=0)


@pytest.mark.parametrize("differentiate", [tangent, tangent_that_has_a_graph])
def test_cumprod_of_a_denormal(differentiate):
    x, t = torch.tensor([2, 1e-42, 3]), torch.ones(3)
    assert_close(differentiate(lambda x: x.cumprod(0), x, t), f64(1, 2, 6))


def test_second_derivatives_of_cumprod_do_not_cancel():
    got = jacfwd(jacfwd(lambda x: x.cumprod(0)[-1]))(torch.tensor([3, 1e-7, 7]))
    assert_close(got, f64([0, 7, 1e-7], [7, 0, 3], [1e-7, 3, 0]), 1e-6)


@pytest.mark.parametrize("offset", [1e6, -1e6, -1e9])
@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
def test_logcumsumexp_loses_no_digits_to_an_offset(length, offset):
    x = torch.randn(2, length) + offset
    scores = (x.double() - offset)[:, None].expand(-1, length, -1)
    want = scores.masked_fill(torch.ones(length, length).triu(1) > 0, -INF).softmax(-1)

    def f(x):
        return x.logcumsumexp(-1)

    assert_close(vmap(jacfwd(f))(x), want, 1e-6)
    assert_close(vmap(jacrev(f))(x), want, 1e-6)
