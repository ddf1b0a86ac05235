"""cdist and pdist."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import hessian, jacfwd, jacrev

from helpers.derivatives import tangent, with_and_without_shortcuts
from helpers.inputs import INF, WILD, f64
from helpers.oracles import Case, assert_close, normal, plain_jacobian
from helpers.table import every_order, gradients, large_and_shared, opinfos, table


def distances(x, y, p):
    return (x[..., None, :] - y[..., None, :, :]).abs().pow(p).sum(-1).pow(1 / p)


def pair_distances(x):
    return (x[[0, 0, 1]] - x[[1, 2, 2]]).square().sum(1).sqrt()


test_table = table(
    opinfos("cdist pdist"),
    gradients("pdist", lambda x: F.pdist(x, 3), normal(4, 3), empty_too=True),
    gradients("cdist", torch.cdist, normal(3, 2), normal(2, 4, 2)),
    *(
        every_order(
            f"cdist p={p}",
            lambda x, y, p=p: torch.cdist(x, y, p),
            *(normal(2, 3, 4), normal(5, 4)),
            oracle=lambda x, y, p=p: distances(x, y, p),
        )
        for p in (1, 1.5, 2, 3)
    ),
    every_order(
        "cdist by matmul",
        torch.cdist,
        normal(26, 3),
        normal(2, 3),
        oracle=lambda x, y: distances(x, y, 2),
    ),
    every_order(
        "cdist p=inf",
        lambda x, y: torch.cdist(x, y, math.inf),
        *(normal(3, 4), normal(5, 4)),
        oracle=lambda x, y: (x[:, None] - y).abs().amax(-1),
    ),
    every_order("pdist", F.pdist, normal(3, 4), oracle=pair_distances),
    large_and_shared(
        "cdist", lambda a, b: torch.cdist(a, b, 1), normal(2, 100, 120), normal(2, 120)
    ),
    large_and_shared(
        "cdist by products", lambda a, b: torch.cdist(b, a), normal(200, 120), normal(2, 120)
    ),
)


def test_distances_within_one_set_have_a_finite_hessian():
    x = normal(3, 2)()
    want = plain_jacobian(plain_jacobian(lambda x: 2 * pair_distances(x).sum()))(x)
    for second in (hessian, lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))):
        assert_close(second(lambda x: torch.cdist(x, x).sum())(x), want)


@pytest.mark.parametrize(
    "shapes",
    [((0, 4, 5), (3, 5)), ((1, 4, 5), (0, 3, 5)), ((2, 0, 5), (3, 5)), ((4, 0), (2, 3, 0))],
)
def test_second_derivatives_of_distances_that_are_empty_and_broadcast(shapes):
    points = tuple(normal(*shape)().requires_grad_() for shape in shapes)
    assert torch.autograd.gradgradcheck(torch.cdist, points, check_fwd_over_rev=True)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (0, 64), (1, 64), (3, 0)])
@pytest.mark.parametrize("p", [1, 2, 3, INF])
def test_pdist_without_a_difference_has_a_gradient_of_zero(shape, p):
    x = torch.ones(shape, requires_grad=True)
    F.pdist(x, p).sum().backward()
    assert torch.equal(x.grad, torch.zeros(shape))


@WILD
@with_and_without_shortcuts
def test_what_a_maximum_distance_ignores_has_no_part(wild):
    def f(x):
        return torch.cdist(x, f64([0, 0]), INF)

    assert_close(tangent(f, f64([1, -3]), f64([wild, 2])), f64([-2]))


@pytest.mark.parametrize(
    "stack", ["jvp", "vjp vjp", "jvp vjp", "vjp jvp", "vmap jvp vjp", "vjp vjp vmap"]
)
def test_pdist_in_every_mode(stack):
    first, second = torch.triu_indices(4, 4, 1)

    def oracle(x):
        return ((x[first] - x[second]).abs().pow(3).sum(1).pow(1 / 3),)

    for seed in range(4):
        Case(lambda x: (F.pdist(x, 3),), oracle, (normal(4, 3),)).under(stack, seed).check()
