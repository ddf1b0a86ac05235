"""Derivatives at edge values and at higher orders, against formulas in plainer operators."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from oracles import Case, assert_close, normal, plain_jacobian

STACKS = ["jvp", "vjp", "jvp jvp", "vjp jvp", "jvp vjp", "vjp vjp", "vmap jvp vjp", "jvp vmap jvp"]


def fixed(*values):
    return lambda: torch.tensor(values, dtype=torch.float64)


def standardise(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()


def running_product(x):
    return torch.stack([math.prod(x[: i + 1].unbind()) for i in range(len(x))])


INDEX = torch.tensor([0, 2, 0, 0, 2, 3])
ZEROS = fixed(0, 2, 0, 3, 0, 5)


def scattered_product(into, src, include_self):
    def one(i):
        factors = [src[k] for k in range(len(src)) if INDEX[k] == i]
        return math.prod(factors + [into[i]] * (include_self or not factors))

    return torch.stack([one(i) for i in range(len(into))])


def distances(x, y, p):
    return (x[..., None, :] - y[..., None, :, :]).abs().pow(p).sum(-1).pow(1 / p)


def bag_oracle(mode):
    return lambda w: torch.stack([getattr(w[INDEX[s]], mode)(0) for s in (slice(2), slice(2, 6))])


CASES = {
    "layer_norm": Case.of(
        lambda x, w, b: F.layer_norm(x, (2, 3), w, b),
        *(normal(4, 2, 3), normal(2, 3), normal(2, 3)),
        oracle=lambda x, w, b: standardise(x, (1, 2)) * w + b,
    ),
    "batch_norm": Case.of(
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        *(normal(4, 2, 3), normal(2)),
        oracle=lambda x, w: standardise(x, (0, 2)) * w[:, None],
    ),
    "weight_norm": Case.of(
        lambda v, g: torch._weight_norm(v, g, 0),
        *(normal(3, 4), normal(3, 1)),
        oracle=lambda v, g: g * v / v.square().sum(1, keepdim=True).sqrt(),
    ),
    "cumprod at zeros": Case.of(lambda x: x.cumprod(0), ZEROS, oracle=running_product),
    "cumprod_ at zeros": Case.of(lambda x: x.clone().cumprod_(0), ZEROS, oracle=running_product),
    "prod at zeros": Case.of(
        torch.prod, fixed(0, 2, 0, 3), oracle=lambda x: running_product(x)[-1]
    ),
    "logcumsumexp over a wide range": Case.of(
        lambda x: x.logcumsumexp(0),
        fixed(-900, -899, 0, 1, 800, -5),
        oracle=lambda x: torch.stack([x[: i + 1].logsumexp(0) for i in range(len(x))]),
    ),
    **{
        f"{name} prod at zeros, include_self={keep}": Case.of(
            lambda x, s, name=name, keep=keep: getattr(x, name)(
                0, INDEX, s, "prod", include_self=keep
            ),
            *(fixed(2, 7, 0, 4), ZEROS),
            oracle=lambda x, s, keep=keep: scattered_product(x, s, keep),
        )
        for name in ("scatter_reduce", "index_reduce")
        for keep in (True, False)
    },
    **{
        f"cdist p={p}": Case.of(
            lambda x, y, p=p: torch.cdist(x, y, p),
            *(normal(2, 3, 4), normal(5, 4)),
            oracle=lambda x, y, p=p: distances(x, y, p),
        )
        for p in (1, 1.5, 2, 3)
    },
    "cdist by matmul": Case.of(
        torch.cdist, normal(26, 3), normal(2, 3), oracle=lambda x, y: distances(x, y, 2)
    ),
    "cdist p=inf": Case.of(
        lambda x, y: torch.cdist(x, y, math.inf),
        *(normal(3, 4), normal(5, 4)),
        oracle=lambda x, y: (x[:, None] - y).abs().amax(-1),
    ),
    "pdist": Case.of(
        F.pdist,
        normal(3, 4),
        oracle=lambda x: (x[[0, 0, 1]] - x[[1, 2, 2]]).square().sum(1).sqrt(),
    ),
    **{
        f"embedding_bag {mode}": Case.of(
            lambda w, mode=mode: F.embedding_bag(INDEX, w, torch.tensor([0, 2]), mode=mode),
            normal(4, 3),
            oracle=bag_oracle({"max": "amax"}.get(mode, mode)),
        )
        for mode in ("sum", "mean", "max")
    },
    "glu": Case.of(F.glu, normal(3, 4), oracle=lambda x: x[:, :2] * x[:, 2:].sigmoid()),
    "hardsigmoid": Case.of(
        lambda x: F.hardsigmoid(x).square(),
        normal(6, scale=3),
        oracle=lambda x: (x / 6 + 0.5).clamp(0, 1).square(),
    ),
    "huber_loss": Case.of(F.huber_loss, normal(6), normal(6), oracle=F.smooth_l1_loss),
    "soft_margin_loss": Case.of(
        lambda x: F.soft_margin_loss(x, fixed(1, -1, 1)()),
        normal(3),
        oracle=lambda x: F.softplus(-x * fixed(1, -1, 1)()).mean(),
    ),
    "masked_scatter": Case.of(
        lambda x, s: x.masked_scatter(INDEX > 0, s).square(), normal(6), normal(2, 2)
    ),
    "triangular_solve": Case.of(
        lambda a, b: torch.triangular_solve(b, a, transpose=True, unitriangular=True)[0],
        *(normal(3, 3), normal(3, 2)),
        oracle=lambda a, b: torch.linalg.inv(a.triu(1).T + torch.eye(3)) @ b,
    ),
    "eigh": Case.of(lambda a: torch.linalg.eigh(a + a.T)[1].square(), normal(3, 3)),
    "eig": Case.of(lambda a: torch.linalg.eig(a)[1].abs().pow(4).sum(), normal(3, 3)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", CASES)
def test_against_plainer_operators(name, stack):
    for seed in range(2):
        CASES[name].under(stack, seed).check(1e-6 if name == "hardsigmoid" else 1e-8)


@pytest.mark.parametrize("f", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_far_from_its_bend(f):
    x = fixed(-2000, 2000)()
    assert_close(jacfwd(jacfwd(lambda v: f(v[0], v[1])))(x), torch.zeros(2, 2))


def test_logcumsumexp_after_impossible_events():
    x = fixed(-math.inf, -math.inf, 0, 0)()
    assert_close(
        jacfwd(lambda v: v.logcumsumexp(0))(x)[2:], fixed([0, 0, 1, 0], [0, 0, 0.5, 0.5])()
    )


def test_distances_within_one_set_have_a_finite_hessian():
    x = normal(3, 2)()
    want = plain_jacobian(plain_jacobian(lambda x: 2 * CASES["pdist"].oracle(x)[0].sum()))(x)
    for second in (hessian, lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))):
        assert_close(second(lambda x: torch.cdist(x, x).sum())(x), want)


@pytest.mark.parametrize(
    "shapes",
    [((0, 4, 5), (3, 5)), ((1, 4, 5), (0, 3, 5)), ((2, 0, 5), (3, 5)), ((4, 0), (2, 3, 0))],
)
def test_second_derivatives_of_distances_that_are_empty_and_broadcast(shapes):
    points = tuple(normal(*shape)().requires_grad_() for shape in shapes)
    assert torch.autograd.gradgradcheck(torch.cdist, points, check_fwd_over_rev=True)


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


def test_second_derivatives_of_attention_trace_with_symbolic_shapes():
    def f(x):
        return F.scaled_dot_product_attention(x, x, x).square().sum()

    def hessian_times(x, v):
        return grad(lambda x: (grad(f)(x) * v).sum())(x)

    x, v = normal(2, 3, 5, 4)(), normal(2, 3, 5, 4)()
    traced = make_fx(hessian_times, tracing_mode="symbolic")(x, v)
    assert_close(traced(x, v), hessian_times(x, v))


def test_eager_embedding_bag_scales_by_each_indexs_own_frequency():
    weight, ids = torch.ones(5, 1, requires_grad=True), torch.tensor([[0, 0, 0, 3, 4, 4]])
    F.embedding_bag(ids, weight, mode="sum", scale_grad_by_freq=True).sum().backward()
    assert_close(weight.grad.flatten(), fixed(1, 0, 0, 1, 1)())


def pulled_back_later(f):
    return lambda x: vjp(f, x)[1](torch.ones(()).double())[0]


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, pulled_back_later])
def test_inference_mode(transform):
    x = normal(4, 3)()
    with torch.inference_mode():
        got = vmap(transform(lambda v: v.sin().sum()))(x.clone())
        second = hessian(lambda v: v.sin().sum())(x[0].clone())
    assert_close((got, second), (x.cos(), -x[0].sin().diag()))


@pytest.mark.parametrize("stack", ["vjp vjp vjp", "jvp vjp vjp", "vmap vjp vjp vjp"])
@pytest.mark.parametrize("name", ["layer_norm", "batch_norm"])
def test_third_derivatives_of_norms(name, stack):
    CASES[name].under(stack).check(1e-8)


def test_hessian_vector_product_of_mse_loss_with_a_constant_target():
    x, target, v = normal(3, 4)()
    assert_close(
        torch.func.jvp(torch.func.grad(lambda s: F.mse_loss(s, target)), (x,), (v,))[1], v / 2
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("leading", [(2,), (3, 2), (0, 2)])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_vectorised_gradients_of_max_unpool(dims, leading):
    image = normal(*leading, *[4] * dims)()
    x, indices = getattr(F, f"max_pool{dims}d")(image, 2, return_indices=True)
    y = getattr(F, f"max_unpool{dims}d")(x.requires_grad_(), indices, 2)
    scales = torch.tensor([2.0, -3.0], dtype=torch.float64)
    cotangents = torch.stack([scale * image for scale in scales])
    (got,) = torch.autograd.grad(y, x, cotangents, is_grads_batched=True)
    assert_close(got, torch.stack([scale * x for scale in scales]))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (0, 3, 2), (2, 3, 0)])
def test_second_derivatives_of_batch_norm_of_nothing(shape):
    def f(x):
        return F.batch_norm(x, None, None, training=True).sin().sum()

    x = normal(*shape)()
    assert_close(torch.func.jvp(grad(f), (x,), (x,)), (x, x))
