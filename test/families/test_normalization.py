"""Layer, batch and weight norm."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, vmap

from helpers.derivatives import standardise
from helpers.inputs import MEAN, VARIANCE, f64
from helpers.oracles import (
    Case,
    assert_close,
    loop,
    normal,
    operators_of,
    plain_grad,
    plain_jacobian,
    plain_vjp,
)
from helpers.table import every_order, gradients, opinfos, table

test_table = table(
    opinfos("_batch_norm_with_update"),
    gradients("weight_norm", lambda v, g: torch._weight_norm(v, g, 0), normal(3, 4), normal(3, 1)),
    every_order(
        "layer_norm",
        lambda x, w, b: F.layer_norm(x, (2, 3), w, b),
        *(normal(4, 2, 3), normal(2, 3), normal(2, 3)),
        oracle=lambda x, w, b: standardise(x, (1, 2)) * w + b,
        third_too=True,
    ),
    every_order(
        "batch_norm",
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        *(normal(4, 2, 3), normal(2)),
        oracle=lambda x, w: standardise(x, (0, 2)) * w[:, None],
        third_too=True,
    ),
    every_order(
        "weight_norm",
        lambda v, g: torch._weight_norm(v, g, 0),
        *(normal(3, 4), normal(3, 1)),
        oracle=lambda v, g: g * v / v.square().sum(1, keepdim=True).sqrt(),
    ),
)


@pytest.mark.parametrize("dim", [0, 1])
def test_running_statistics_are_updated_along_any_axis(dim):
    x, got = (
        normal(3, 5, 4)(),
        [torch.ones(3, 4).double().movedim(0, dim).contiguous() for _ in "mv"],
    )
    want = [t.clone() for t in got]

    def f(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    assert_close(vmap(f, (0, dim, dim))(x, *got), loop(f, (0, dim, dim))(x, *want))
    assert_close(got, want)


@pytest.mark.parametrize("derivative", [grad, jacfwd])
@pytest.mark.parametrize("dim", [0, 1])
def test_captured_running_statistics_are_updated_along_any_axis(dim, derivative):
    x = normal(3, 5, 4)()
    got = [torch.ones(3, 4).double().movedim(0, dim).contiguous() for _ in "mv"]

    def f(x, mean=None, variance=None):
        return F.batch_norm(x, mean, variance, training=True).sin()

    want = plain_grad(lambda x: loop(f)(x).sum())(x)
    assert_close(derivative(lambda x: vmap(f, (0, dim, dim))(x, *got).sum())(x), want)
    assert_close([t.movedim(dim, 0) for t in got], [0.9 + 0.1 * x.mean(1), 0.9 + 0.1 * x.var(1)])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (0, 3, 2), (2, 3, 0)])
def test_second_derivatives_of_batch_norm_of_nothing(shape):
    def f(x):
        return F.batch_norm(x, None, None, training=True).sin().sum()

    x = normal(*shape)()
    assert_close(torch.func.jvp(grad(f), (x,), (x,)), (x, x))


ARGUMENTS = (normal(3, 2, 2), normal(2), normal(2))


def by_channel(standardised):
    return lambda x, w, b: standardised(x) * w[:, None] + b[:, None]


NORMS = {
    "layer_norm": Case.of(
        lambda x, w, b: F.layer_norm(x, (3,), w, b),
        *(normal(2, 3), normal(3), normal(3)),
        oracle=lambda x, w, b: standardise(x, 1) * w + b,
    ),
    "native_layer_norm": Case.of(
        lambda x: torch.native_layer_norm(x, (2, 2), None, None, 1e-5)[0],
        normal(2, 2),
        oracle=lambda x: standardise(x, (0, 1)),
    ),
    "batch_norm": Case.of(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        *ARGUMENTS,
        oracle=by_channel(lambda x: standardise(x, (0, 2))),
    ),
    "batch_norm in evaluation": Case.of(
        lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b),
        *ARGUMENTS,
        oracle=by_channel(lambda x: (x - MEAN[:, None]) / (VARIANCE[:, None] + 1e-5).sqrt()),
    ),
    "_native_batch_norm_legit": Case.of(
        lambda x, w, b: torch._native_batch_norm_legit(x, w, b, True, 0.1, 1e-5)[0],
        *ARGUMENTS,
        oracle=by_channel(lambda x: standardise(x, (0, 2))),
    ),
    "instance_norm": Case.of(
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        *(normal(2, 2, 3), normal(2), normal(2)),
        oracle=by_channel(lambda x: standardise(x, 2)),
    ),
    "group_norm": Case.of(
        lambda x, w, b: F.group_norm(x.contiguous(), 1, w, b),
        *ARGUMENTS,
        oracle=by_channel(lambda x: standardise(x, (1, 2))),
    ),
    "rms_norm": Case.of(
        lambda x, w: F.rms_norm(x, (3,), w, 1e-5),
        *(normal(2, 3), normal(3)),
        oracle=lambda x, w: x * w / (x.square().mean(1, keepdim=True) + 1e-5).sqrt(),
    ),
    **{
        f"weight_norm along {dim}": Case.of(
            lambda v, g, dim=dim: torch._weight_norm_interface(v.contiguous(), g.contiguous(), dim)[
                0
            ],
            *(normal(2, 3), normal(*shape)),
            oracle=lambda v, g, dim=dim: g * v / v.square().sum(1 - dim, keepdim=True).sqrt(),
        )
        for dim, shape in enumerate([(2, 1), (1, 3)])
    },
}


def of_one_vector(f, args):
    """A scalar function of all the arguments, so that every mixed derivative is compared."""

    def energy(p):
        parts = p.split([a.numel() for a in args])
        (y,) = f(*(part.view_as(a) for part, a in zip(parts, args, strict=True)))
        return (y.flatten() * torch.arange(1, y.numel() + 1) / y.numel()).sin().sum()

    return energy


def along(mode, v):
    """The derivative in the direction v, through that mode's whole Jacobian."""
    return lambda f: lambda p: mode(f)(p) @ v


@pytest.mark.parametrize("name", NORMS)
def test_third_derivatives_of_norms_in_all_arguments(name):
    args = NORMS[name].arguments()
    p = torch.cat([a.flatten() for a in args])
    u, v = torch.randn(2, len(p)).double()
    f, oracle = (of_one_vector(g, args) for g in (NORMS[name].tested, NORMS[name].oracle))
    want = plain_jacobian(along(plain_jacobian, u)(along(plain_jacobian, v)(oracle)))(p)
    stacks = [*itertools.product((jacfwd, jacrev), repeat=3), [plain_jacobian] * 3]
    for outer, middle, inner in [*stacks, (plain_jacobian, jacrev, jacrev)]:
        assert_close(outer(along(middle, u)(along(inner, v)(f)))(p), want, 1e-7)


@pytest.mark.parametrize("name", NORMS)
def test_fourth_derivatives_of_norms_by_plain_autograd(name):
    def fourth(f, args, directions):
        def once(g, v):
            return lambda p: plain_vjp(lambda p: (g(p),), [p], [f64(1)[0]])[0] @ v

        g = of_one_vector(f, args)
        for v in directions:
            g = once(g, v)
        return g(torch.cat([a.flatten() for a in args]))

    args = NORMS[name].arguments()
    directions = torch.randn(4, sum(a.numel() for a in args)).double()
    got, want = (fourth(f, args, directions) for f in (NORMS[name].tested, NORMS[name].oracle))
    assert_close(got, want, 1e-7)


@pytest.mark.parametrize("name", NORMS)
def test_backward_through_per_sample_gradients_of_norms(name):
    args = NORMS[name].arguments()
    samples = torch.randn(2, sum(a.numel() for a in args)).double().requires_grad_()
    f, oracle = (of_one_vector(g, args) for g in (NORMS[name].tested, NORMS[name].oracle))
    got, want = (vmap(grad(g))(samples).square().sum() for g in (f, oracle))
    assert_close(*(torch.autograd.grad(y, samples) for y in (got, want)), 1e-8)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("wanted", ["x", "wb", "xwb"])
def test_group_norm_does_its_affine_part_in_its_kernels(rows, wanted):
    x, w, b = normal(2, 3, rows, 6, 5)(), normal(6)(), normal(6)()

    def loss(x, w, b):
        return F.group_norm(x, 3, w, b).sin().sum()

    def of(grad):
        def gradients(x):
            given = {"x": x, "w": w, "b": b}
            return grad(lambda t: loss(**given | t))({name: given[name] for name in wanted})

        return gradients

    assert_close(vmap(vmap(of(grad)))(x), loop(loop(of(plain_grad)))(x))
    assert not any(op.startswith("sub") for op in operators_of(vmap(of(grad)), x[0]))
