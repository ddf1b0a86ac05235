"""Norms and sums from factors, on gradients whose terms cancel or whose factors are extreme."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.oracles import assert_close, loop, operators_of, plain_grad
from torch_batchrules.transforms.graphs.factored import recomputation
from torch_batchrules.transforms.graphs.factored.rewrite import keep_factors

SAMPLES, WIDTH = 4, 48


def factored(f, *args, always=True):
    module = make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)
    assert keep_factors(module) or not always
    return module


def products(a, b):
    """Stands for the per-sample gradients of a layer with inputs `b` and output gradients `a`."""
    return (a.mT @ b).flatten(1)


class Pair(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return scores[0] - scores[1]


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(x[:1]) - super().forward(x[1:])


class Edges(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.T[None]).diff()


class Steps(nn.RNN):
    def forward(self, x):
        return super().forward(x[None])[0].diff(dim=1)


class Lookups(nn.Embedding):
    def forward(self, x):
        rows = super().forward(x[:, 1].gt(9).long())
        return rows[0] * x[0].roll(1) - rows[1] * x[1].roll(1)


LAYERS = {
    "pair": lambda: Pair(WIDTH, WIDTH, bias=False),
    "twice": lambda: Twice(WIDTH, WIDTH, bias=False),
    "convolution": lambda: Edges(WIDTH, WIDTH, 1, bias=False),
    "recurrent": lambda: Steps(WIDTH, WIDTH, bias=False),
    "embedding": lambda: Lookups(99, WIDTH),
}
SQUARES = [
    lambda g: g.norm(dim=1).double() ** 2,
    lambda g: torch.linalg.vector_norm(g, dim=1).double() ** 2,
    lambda g: g.square().sum(1),
    lambda g: (g * g).sum(1),
    lambda g: g.abs().pow(2).mean(1).double() * g.shape[1],
    lambda g: torch.einsum("bi,bi->b", g, g),
    lambda g: vmap(torch.dot)(g, g),
]


@pytest.mark.parametrize("seed", range(25))
def test_clipping_with_a_large_common_offset(seed):
    """Against a float64 loop the norms are as good as eager's, and each sample keeps the bound."""
    r, net = random.Random(seed), [*LAYERS.values()][seed % 5]()
    dtype, autocast, offsets = [
        (torch.float32, False, [1e2, 1e4, 1e5, 1e7]),
        (torch.float64, False, [1e6, 1e9, 1e12]),
        (torch.bfloat16, False, [1e3, 1e6]),
        (torch.float16, False, [1e3, 3e4]),
        (torch.float32, True, [1e3, 1e6]),
    ][seed // 5]
    squares, x = r.choice(SQUARES), torch.randn(SAMPLES, 2, WIDTH)
    x[1:, :, 0] = r.choice(offsets)
    net, x, direction = net.to(dtype).requires_grad_(False), x.to(dtype), torch.randn(WIDTH).sign()
    name, weight = next(net.named_parameters())
    # The offset then reaches the gradient, but not the output.
    weight[:, 0] = 0
    for other in [*net.parameters()][1:]:
        other.zero_()

    def loss(weight, x, net=net, autocast=autocast):
        with torch.autocast("cpu", enabled=autocast):
            y = functional_call(net, {name: weight}, x).flatten()
        return (y * direction.to(y.dtype)).sum() / 4

    def step(weight, x, chosen):
        g = vmap(grad(loss), (None, 0))(weight, x).flatten(1)
        with torch.autocast("cpu", enabled=autocast):
            norms = squares(g).double().sqrt()
            return norms, (chosen / norms.clamp(min=1)).to(dtype) @ g

    wide = copy.deepcopy(net).double()
    true = loop(plain_grad(lambda w, x: loss(w, x, wide, False)), (None, 0))
    true = true(weight.double(), x.double()).flatten(1).norm(dim=1)
    always = not isinstance(net, Steps) or dtype.itemsize > 2
    module = factored(step, weight, x, torch.ones(SAMPLES), always=always)
    ours, eager = (f(weight, x, torch.ones(SAMPLES))[0] for f in (module, step))
    rounding = 8 * torch.finfo(torch.bfloat16 if autocast else dtype).eps
    assert ((ours - true).abs() <= 2 * (eager - true).abs().nan_to_num(0) + rounding * true).all()
    for chosen in torch.eye(SAMPLES):
        assert module(weight, x, chosen)[1].double().norm() <= 1 + rounding


def cancelling(dtype=torch.float32, offset=1e5):
    a, b = torch.randn(2, SAMPLES, 2, WIDTH).to(dtype)
    a[:, 1], b[:, :, 0] = -a[:, 0], offset
    return a, b


@pytest.mark.parametrize(
    "reduce",
    [
        lambda g: (g @ g.T).diagonal(),
        lambda g: g.square().mean(0),
        lambda g: (g.view(-1, WIDTH, WIDTH).square() * torch.arange(1, WIDTH + 1)).sum((1, 2)),
        lambda g: (g * (g / torch.arange(1.0, SAMPLES + 1).to(g.dtype)[:, None])).sum(1),
        lambda g: g.view(-1, WIDTH, WIDTH).norm(dim=1),
        lambda g: g.norm(),
    ],
)
def test_other_sums_of_squares(reduce):
    def f(a, b):
        return reduce(products(a, b))

    a, b = cancelling()
    assert_close(factored(f, a, b)(a, b), f(a.double(), b.double()), 1e-5)


@pytest.mark.parametrize(
    "combine",
    [
        lambda g: g - g.mean(0).expand_as(g),
        lambda g: g.view(2, 2, -1).mul(torch.tensor([[1], [-1]])).sum(1),
        lambda g: torch.add(g, g * 0.999, alpha=-1),
    ],
)
def test_gradients_that_cancel_each_other(combine):
    def f(a, b):
        return combine(products(a, b)).norm(dim=1)

    a, b = torch.randn(2, 1, 1, WIDTH).float() + 1e-3 * torch.randn(2, SAMPLES, 1, WIDTH).float()
    assert_close(factored(f, a, b)(a, b) / f(a.double(), b.double()), f(a, b) ** 0, 1e-4)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        (torch.float32, 1e25, 1e-25),
        (torch.float32, 1e-24, 1e17),
        (torch.float32, 1e-22, 1e8),
        (torch.bfloat16, 1e-30, 1e30),
        (torch.float16, 1e-3, 1e3),
        (torch.float64, 1e-200, 1e200),
        (torch.float64, 1e150, 1e-170),
    ],
)
def test_a_factor_whose_square_is_out_of_range(dtype, left, right, steps):
    def f(a, b):
        return products(a, b).norm(dim=1)

    a, b = torch.randn(2, SAMPLES, steps, WIDTH)
    a, b = (a * left).to(dtype), (b * right).to(dtype)
    ratios = factored(f, a, b)(a, b) / f(a.double(), b.double())
    assert_close(ratios, torch.ones(SAMPLES), 8 * torch.finfo(dtype).eps)


def clipped_sum(a, b):
    g = products(a, b)
    return (1 / g.norm(dim=1).clamp(min=1)) @ g


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e18), (torch.float64, 1e100)])
def test_the_bound_holds_for_a_gradient_that_is_all_rounding_error(dtype, offset, monkeypatch):
    monkeypatch.setattr(recomputation, "_ELEMENTS_AT_ONCE", 3 * WIDTH * WIDTH)
    a, b = torch.randn(2, SAMPLES, 3, WIDTH).to(dtype)
    a[:, 2], b[:, :, 0], a[:-1] = -a[:, 0] - a[:, 1], offset, 0
    assert_close(factored(clipped_sum, a, b)(a, b).norm(), torch.ones(()), 1e-5)


def test_only_the_samples_that_need_it_are_written_out(monkeypatch):
    written = []
    monkeypatch.setattr(recomputation, "_ELEMENTS_AT_ONCE", 1)
    monkeypatch.setattr(
        recomputation,
        "narrowed",
        lambda *x, f=recomputation.narrowed: written.append(x[2]) or f(*x),
    )
    a, b = torch.randn(2, SAMPLES, 2, WIDTH).float()
    a[0] = 0
    module = factored(lambda a, b: products(a, b).norm(dim=1), a, b)
    factored(clipped_sum, a, b)(a, b)
    assert module(a, b)[0] == 0 and not written
    a[0] = a[1]
    a[2], b[2] = (x[0] for x in cancelling())
    assert_close(module(a, b), products(a.double(), b.double()).norm(dim=1), 1e-6)
    assert written == [2]


def test_a_cast_that_rounds_is_not_skipped():
    def f(a, b):
        g = products(a, b)
        return (g - g.half().float()).norm(dim=1)

    a, b = torch.randn(2, SAMPLES, 1, WIDTH).float()
    module = make_fx(f, tracing_mode="fake")(a, b)
    keep_factors(module)
    assert_close(module(a, b), f(a, b))


def test_a_result_that_is_computed_again_can_be_differentiated():
    a, b = (x.requires_grad_() for x in cancelling(torch.float64, 1e3))
    module = factored(clipped_sum, a, b)
    assert "recompute_if" in operators_of(module, a, b)
    found, want = (torch.autograd.grad(f(a, b).sin().sum(), (a, b)) for f in (module, clipped_sum))
    assert_close(found, want, 1e-6)
