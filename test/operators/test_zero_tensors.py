"""Forward mode's tangent for a constant must act as a tensor of zeros does."""

import itertools
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

from helpers.oracles import assert_close

TYPES = torch.float32, torch.float64, torch.complex64, torch.int64
SHAPES = ((), (3,)), ((3,), ()), ((2, 1), (3,)), ((0, 3), (1, 3))


@pytest.mark.parametrize("op", [torch.add, partial(torch.sub, alpha=2), torch.mul, torch.div])
def test_arithmetic_has_the_values_types_and_shapes_of_dense_zeros(op):
    for first, second, (ours, theirs) in itertools.product(TYPES, TYPES, SHAPES):
        zeros, x = (
            torch._efficientzerotensor(ours, dtype=first),
            torch.full(theirs, 3, dtype=second),
        )
        torch.testing.assert_close(op(zeros, x).clone(), op(zeros.clone(), x))
        if op is not torch.div:
            torch.testing.assert_close(op(x, zeros).clone(), op(x, zeros.clone()))


@pytest.mark.parametrize("op, batch", [(torch.mm, ()), (torch.bmm, (5,))])
def test_a_matrix_product_is_not_computed(op, batch):
    zeros, x = torch._efficientzerotensor((*batch, 2, 3)), torch.full((*batch, 3, 2), torch.inf)
    for result, size in (op(zeros, x), 2), (op(x, zeros), 3):
        assert_close(result.add_(1), torch.ones(*batch, size, size))
    for wrong in x.mT, x.double():
        with pytest.raises(RuntimeError) as dense:
            op(zeros.clone(), wrong)
        with pytest.raises(RuntimeError) as ours:
            op(zeros, wrong)
        assert str(ours.value) == str(dense.value)


@pytest.mark.parametrize("op, shape", [(torch.dot, (3,)), (torch.bmm, (2, 3, 3))])
def test_a_mapped_product_with_a_constant_has_its_tangent(op, shape):
    constant, x, t = torch.randn(shape), torch.full((4, *shape), torch.inf), torch.randn(4, *shape)
    got = torch.vmap(lambda x, t: torch.func.jvp(lambda x: op(constant, x), (x,), (t,))[1])(x, t)
    assert_close(got, torch.stack([op(constant, row) for row in t]), 1e-5)


@pytest.mark.parametrize("write", [lambda y: y.mul_(2), lambda y: y[:2].add_(1).sin_()])
def test_an_in_place_operator_after_a_tangent_of_zero(write):
    f, x, ones = lambda z: write(z * 0.4), torch.randn(3), torch.ones(3)
    got = torch.func.jvp(lambda z: torch.func.jvp(f, (z,), (ones,))[1], (x,), (ones,))[1]
    slope = lambda z: torch.autograd.functional.jvp(f, z, ones, create_graph=True)[1]  # noqa: E731
    torch.testing.assert_close(got, torch.autograd.functional.jvp(slope, x, ones)[1])


@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda x: x[0], lambda x: x.expand(2, 3)])
def test_a_fake_view_is_zero_whatever_was_traced_before(view):
    FakeTensorMode.cache_clear()
    with FakeTensorMode():
        assert not view(torch.zeros(3))._is_zerotensor()
        assert view(torch._efficientzerotensor(3))._is_zerotensor()
