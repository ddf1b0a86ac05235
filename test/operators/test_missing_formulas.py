"""Operators that stock has no forward or no second derivative for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap

from helpers.oracles import Case, assert_close, loop, normal, plain_grad, plain_jacobian, plain_vjp

LABELS = torch.tensor([[1, 2, 2], [3, 1, 0]])


def ctc(x, lengths=([6, 5], [3, 2]), labels=LABELS, **options):
    return F.ctc_loss(x.log_softmax(2), labels, *map(torch.tensor, lengths), **options)


def positive(*shape):
    return lambda: normal(*shape)().abs() + 0.5


def segments(reduce):
    return lambda x: torch.segment_reduce(x * x, reduce, lengths=torch.tensor([2, 1, 2]))


WEIGHT = torch.tensor([0.5, 1, 2, 3]).double()
TWO_ORDERS = {
    "ctc": (ctc, normal(6, 2, 4)),
    "ctc, joined targets": (
        lambda x: ctc(x, ([4, 6], [0, 3]), torch.tensor([0, 0, 1]), blank=3, reduction="none"),
        normal(6, 2, 4),
    ),
    "ctc, too short": (lambda x: ctc(x, ([2, 6], [3, 2]), zero_infinity=True), normal(6, 2, 4)),
    "multi_margin": (lambda x: F.multi_margin_loss(x * x, LABELS[1]), normal(3, 4)),
    "multi_margin, squared": (
        lambda x: F.multi_margin_loss(x, LABELS[1], 2, 0.7, WEIGHT, reduction="none"),
        normal(3, 4),
    ),
    "multi_margin, one row": (lambda x: F.multi_margin_loss(x, LABELS[1, 0], 2), normal(4)),
    "multilabel_margin": (lambda x: F.multilabel_margin_loss(x * x, LABELS - 1), normal(2, 3)),
    "conv_tbc": (lambda x, w: F.conv_tbc(x, w, w[0, 0]), normal(4, 2, 3), normal(2, 3, 2)),
    "zeta": (lambda q: torch.special.zeta(2.5, q), positive(3)),
    "igamma": (lambda x: torch.igamma(WEIGHT, x), positive(4)),
    **{f"segment {r}": (segments(r), normal(5, 2)) for r in ("sum", "mean", "max")},
}
FIRST_ORDER = {
    "segment prod": (segments("prod"), normal(5, 2)),
}
if torch.__version__ >= "2.13":
    FIRST_ORDER["grid_sample"] = (
        lambda x, grid: F.grid_sample(x, grid.tanh(), align_corners=False),
        *(normal(1, 2, 4, 4), normal(1, 2, 3, 2)),
    )


def differences(f, xs, vs, h=1e-6):
    ends = [f(*(x + s * v for x, v in zip(xs, vs, strict=True))) for s in (h, -h)]
    return (ends[0] - ends[1]) / (2 * h)


@pytest.mark.parametrize("name", TWO_ORDERS | FIRST_ORDER)
def test_forward_mode(name):
    f, *makers = (TWO_ORDERS | FIRST_ORDER)[name]
    xs, vs = ([make() for make in makers] for _ in range(2))
    want = differences(f, xs, vs)
    got = vmap(lambda *vs: jvp(f, tuple(xs), vs)[1])(*(torch.stack([v, -v]) for v in vs))
    assert_close(got, torch.stack([want, -want]), 1e-6)
    for mode in (torch.no_grad, torch.enable_grad):
        with forward_ad.dual_level(), mode():
            value, tangent = forward_ad.unpack_dual(f(*map(forward_ad.make_dual, xs, vs)))
        assert not value.requires_grad and not tangent.requires_grad
        assert_close(tangent, want, 1e-6)


@pytest.mark.parametrize("stack", ["jvp vjp", "vjp vjp", "jvp jvp", "vjp jvp", "vmap jvp vjp"])
@pytest.mark.parametrize("name", TWO_ORDERS)
def test_second_derivatives(name, stack):
    """Plain autograd, which is the oracle, is itself checked by differences."""
    f, *makers = TWO_ORDERS[name]
    xs, vs = ([make() for make in makers] for _ in range(2))

    def slope(*xs):
        gradients = plain_vjp(lambda *xs: (f(*xs).sin().sum(),), xs, [torch.ones(())])
        return sum((g * v).sum() for g, v in zip(gradients, vs, strict=True))

    gradients = plain_vjp(lambda *xs: (slope(*xs),), xs, [torch.ones(())])
    assert_close(
        sum((g * v).sum() for g, v in zip(gradients, vs, strict=True)),
        differences(slope, xs, vs),
        1e-5,
    )
    Case.of(f, *makers).under(stack).check(1e-8)


def test_under_no_grad_no_level_records():
    def f(x):
        with torch.no_grad():
            return sum(jvp(lambda q: torch.special.zeta(2.5, q), (x,), (x,)))

    assert grad(lambda x: f(x) * 0 + f(x))(torch.tensor(2.0)) == 0


def test_a_straight_through_operator():
    x = torch.tensor([-3.0, 0.26, 0.5])
    got = jacfwd(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7))(x)
    assert_close(got, torch.tensor([0, 1.0, 1]).diag())


@pytest.mark.parametrize("reduce", [torch.linalg.norm, torch.std, torch.var, lambda x: x.norm(3)])
def test_the_gradient_of_a_laplacian(reduce):
    def laplacian(second):
        return lambda w, x: second(lambda x: reduce((w @ x).tanh()))(x).trace()

    w, x = normal(4, 3)(), normal(3)()
    want = plain_grad(laplacian(lambda f: plain_jacobian(plain_jacobian(f))))(w, x)
    assert_close(grad(laplacian(hessian))(w, x), want)


@pytest.mark.parametrize("f", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_the_gradient_of_a_tangent(f):
    x, v = normal(4)().requires_grad_(), normal(4)()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, v), 0)).tangent
    want = plain_grad(lambda x: (plain_jacobian(lambda x: f(x, 0))(x) @ v).square().sum())(x)
    assert_close(torch.autograd.grad(tangent.square().sum(), x)[0], want)


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(4), nn.BatchNorm1d(4), nn.GroupNorm(2, 4)], ids=lambda m: type(m).__name__
)
def test_the_backward_of_a_norm_after_autocast(norm):
    net = nn.Sequential(nn.Linear(3, 4), norm)
    with torch.autocast("cpu"):
        y = net(torch.randn(5, 3))

    def pull(seed):
        return torch.autograd.grad(y, [net[0].weight, *norm.parameters()], seed, retain_graph=True)

    seeds = torch.randn(3, 5, 4, dtype=y.dtype)
    torch.testing.assert_close(vmap(pull)(seeds), loop(pull)(seeds), rtol=0.05, atol=0.2)


@pytest.mark.parametrize("stack", ["vmap", "vmap vmap", "vmap vjp", "vjp vmap", "vmap jvp"])
@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: torch._foreach_sin([a, b]),
        lambda a, b: torch._foreach_addcmul([a, b], [a, b], [b, a], [0.5, 2.0]),
        lambda a, b: torch._foreach_mul([a, b], 2.0),
        lambda a, b: (torch._foreach_add_(sums := [a * b, a + b], [a, b]), sums)[1],
    ],
)
def test_foreach(f, stack):
    for seed in range(3):
        Case.of(f, normal(2, 3), normal(2, 3)).under(stack, seed).check()


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
@pytest.mark.parametrize("stack", ["vmap", "vmap vmap", "vmap vjp", "vjp vmap", "vmap jvp"])
@pytest.mark.parametrize("ranks", [(2, 3), (3, 3), (2, 2), (3, 2)])
def test_grouped_mm(ranks, stack):
    def f(a, b, cut):
        ends = None if ranks == (3, 3) else torch.stack([cut, cut * 0 + 8]).int()
        return F.grouped_mm(a.contiguous(), b.contiguous(), offs=ends).sin()

    def oracle(a, b, cut):
        first = (torch.arange(8) < cut).to(a.dtype)
        parts = torch.stack([first, 1 - first])
        equation = {(2, 3): "mk,gkn,gm->mn", (2, 2): "mk,kn,gk->gmn", (3, 2): "gmk,kn,gn->mn"}
        return (a @ b if ranks == (3, 3) else torch.einsum(equation[ranks], a, b, parts)).sin()

    makers = [normal(*[2] * (rank - 2), 8, 8, dtype=torch.float32, scale=0.5) for rank in ranks]
    case = Case.of(f, *makers, lambda: 4 * torch.randint(3, ()), oracle=oracle)
    for seed in range(4):
        case.under(stack, seed).check(1e-4)
