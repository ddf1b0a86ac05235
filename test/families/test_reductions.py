"""Reductions and scans."""

import math
from fractions import Fraction

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

from helpers.derivatives import assert_derivative, nested, tangent, with_and_without_shortcuts
from helpers.inputs import INF, WILD, ZEROS, f64, fixed, lengths, positive, updated
from helpers.oracles import assert_close, normal
from helpers.table import every_order, gradients, in_place, large_and_shared, opinfos, table

aten = torch.ops.aten


def running_product(x):
    return torch.stack([math.prod(x[: i + 1].unbind()) for i in range(len(x))])


def two_lengths():
    first = torch.randint(1, 9000, ())
    return torch.stack([first, 9000 - first])


test_table = table(
    opinfos(
        "_segment_reduce.lengths _segment_reduce.offsets corrcoef count_nonzero cov cummax "
        "cummin cumprod cumsum nanquantile quantile renorm"
    ),
    gradients(
        "segment_reduce",
        lambda x, n: torch.segment_reduce(x, "sum", lengths=n),
        *(normal(6, 2), lengths(6, 3)),
    ),
    gradients("cov", lambda x, w: torch.cov(x, aweights=w.detach()), normal(2, 5), positive(5)),
    gradients("quantile", lambda x, q: x.quantile(q.detach() / 1.2), normal(6), positive(2)),
    gradients(
        "norm with dtype", lambda x: aten.norm(x, 3, [0], True, dtype=torch.float64), normal(3, 2)
    ),
    every_order("cumprod at zeros", lambda x: x.cumprod(0), ZEROS, oracle=running_product),
    every_order(
        "cumprod_ at zeros", lambda x: x.clone().cumprod_(0), ZEROS, oracle=running_product
    ),
    every_order(
        "prod at zeros", torch.prod, fixed(0, 2, 0, 3), oracle=lambda x: running_product(x)[-1]
    ),
    every_order(
        "logcumsumexp over a wide range",
        lambda x: x.logcumsumexp(0),
        fixed(-900, -899, 0, 1, 800, -5),
        oracle=lambda x: torch.stack([x[: i + 1].logsumexp(0) for i in range(len(x))]),
    ),
    large_and_shared(
        "segment_reduce",
        lambda x, n: torch.segment_reduce(x, "max", lengths=n),
        normal(9000, 8),
        two_lengths,
    ),
    in_place("cumsum_", lambda x, i: x.cumsum_(0)),
    in_place("renorm_", lambda x, i: x.renorm_(2, 1, 1)),
)


def test_in_place_updates_can_be_differentiated_afterwards():
    x = normal(3, 4)()
    assert_close(
        grad(lambda x: vmap(updated("cumprod_", 0))(x).sum())(x),
        grad(lambda x: x.cumprod(1).sum())(x),
    )


def test_logcumsumexp_after_impossible_events():
    x = fixed(-math.inf, -math.inf, 0, 0)()
    assert_close(
        jacfwd(lambda v: v.logcumsumexp(0))(x)[2:], fixed([0, 0, 1, 0], [0, 0, 0.5, 0.5])()
    )


@pytest.mark.parametrize("order", [2, 3])
def test_logcumsumexp_where_a_gradient_is_zero(order):
    x = normal(3)()
    at_minimum = x.logcumsumexp(0)

    def loss(scan):
        return lambda x: (scan(x) - at_minimum).square().sum()

    *_, want = nested(loss(lambda x: x.exp().cumsum(0).log()), order)
    assert_derivative(loss(lambda x: x.logcumsumexp(0)), order, x, want(x))


@WILD
@with_and_without_shortcuts
def test_an_impossible_event_has_no_part_in_a_sum_of_probabilities(wild):
    x, t = f64(-INF, 0, -INF, 0), f64(wild, 2, wild, 4)
    assert_close(tangent(lambda x: x.logcumsumexp(0), x, t)[1:], f64(2, 2, 3))
    assert_close(tangent(lambda x: x[:2].logaddexp(x[2:].flip(0)), x, t), f64(4, 2))


@WILD
@with_and_without_shortcuts
def test_later_elements_have_no_part_in_logcumsumexp(wild):
    def f(x):
        return x.logcumsumexp(0)[1]

    for derivative in (jacrev, jacfwd):
        assert_close(derivative(f)(f64(0, 0, wild, 1))[:2], f64(0.5, 0.5))


def tangent_that_has_a_graph(f, x, t):
    return tangent(f, x.clone().requires_grad_(), t)


@WILD
@pytest.mark.parametrize("differentiate", [tangent, tangent_that_has_a_graph])
@with_and_without_shortcuts
def test_a_zero_cuts_off_the_tangents_of_other_factors(differentiate, wild):
    got = differentiate(lambda x: x.cumprod(0), f64(2, 0, 3, 0, 5), f64(wild, 1, wild, wild, wild))
    assert_close(got[1:], f64(2, 6, 0, 0))


# Powers of ten, in float32's range. None stands for a zero.
RANGES = [
    [-30, 20, 20, -10, 0],
    [30, -25, -25, 10, 0],
    [0, None, None, 30, 30, 0],
    [-20, None, 25, 25, -30],
    [-30, 30, 30, -30, -30, 30, 30, -30, 1],
]


def exact_cumprod_tangent(x, t):
    product, slope, slopes = Fraction(1), Fraction(0), []
    for a, b in zip(map(Fraction, x.tolist()), map(Fraction, t.tolist()), strict=True):
        product, slope = product * a, slope * a + product * b
        slopes.append(float(slope))
    return f64(*slopes)


@pytest.mark.parametrize("powers", RANGES, ids=str)
@pytest.mark.parametrize("dtype,stretch", [(torch.float32, 1), (torch.float64, 9)])
@pytest.mark.parametrize("differentiate", [tangent, tangent_that_has_a_graph])
@with_and_without_shortcuts
def test_cumprod_whose_windows_are_out_of_range(differentiate, dtype, stretch, powers):
    x = torch.tensor([0 if p is None else 10.0 ** (p * stretch) for p in powers], dtype=dtype)
    t = x.masked_fill(x == 0, 1)
    got = differentiate(lambda x: x.cumprod(0), x, t)
    torch.testing.assert_close(got.double(), exact_cumprod_tangent(x, t), rtol=1e-5, atol=0)


@pytest.mark.parametrize("differentiate", [tangent, tangent_that_has_a_graph])
@with_and_without_shortcuts
def test_cumprod_of_a_denormal(differentiate):
    x, t = torch.tensor([2, 1e-42, 3]), torch.ones(3)
    assert_close(differentiate(lambda x: x.cumprod(0), x, t), f64(1, 2, 6))


@with_and_without_shortcuts
def test_second_derivatives_of_cumprod_do_not_cancel():
    got = jacfwd(jacfwd(lambda x: x.cumprod(0)[-1]))(torch.tensor([3, 1e-7, 7]))
    assert_close(got, f64([0, 7, 1e-7], [7, 0, 3], [1e-7, 3, 0]), 1e-6)


@pytest.mark.parametrize("offset", [1e6, -1e6, -1e9])
@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
@with_and_without_shortcuts
def test_logcumsumexp_loses_no_digits_to_an_offset(length, offset):
    x = torch.randn(2, length) + offset
    scores = (x.double() - offset)[:, None].expand(-1, length, -1)
    want = scores.masked_fill(torch.ones(length, length).triu(1) > 0, -INF).softmax(-1)

    def f(x):
        return x.logcumsumexp(-1)

    assert_close(vmap(jacfwd(f))(x), want, 1e-6)
    assert_close(vmap(jacrev(f))(x), want, 1e-6)
