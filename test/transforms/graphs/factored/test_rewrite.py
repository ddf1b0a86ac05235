"""The pass that keeps per-sample gradients as factors, against the graph that it was given."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from helpers.oracles import assert_close
from torch_batchrules.transforms.graphs.factored.rewrite import keep_factors

SAMPLES, WIDTH = 5, 48


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(40, WIDTH, padding_idx=1), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        return self.linear(self.linear(self.table(ids)).tanh()) @ self.table.weight.T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x)[0]


def perceptron():
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, WIDTH))


def convolutions():
    return nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), nn.Tanh(), nn.Conv2d(WIDTH, 32, 1))


def ids():
    return torch.randint(4, (SAMPLES, 3))


MODELS = {
    "vectors": (perceptron, lambda: torch.randn(SAMPLES, WIDTH)),
    "sequences": (perceptron, lambda: torch.randn(SAMPLES, 3, WIDTH)),
    "embedding": (lambda: nn.Embedding(99, WIDTH, padding_idx=2), ids),
    "tied": (Tied, ids),
    "recurrent": (Recurrent, lambda: torch.randn(SAMPLES, 3, WIDTH)),
    "convolutions": (convolutions, lambda: torch.randn(SAMPLES, 1, WIDTH, 3, 4)),
}


def others(g):
    return tuple(range(1, g.dim()))


def along(scales, g):
    return scales.view(-1, *[1] * (g.dim() - 1))


def joined(grads):
    return torch.cat([g.flatten(1) for g in grads], 1)


NORMS = [
    lambda gs: joined(gs).norm(dim=1),
    lambda gs: (joined(gs) * joined(gs)).sum(-1).sqrt(),
    lambda gs: torch.stack([g.reshape(len(g), -1).norm(2, dim=-1) for g in gs], 1).norm(2, dim=1),
    lambda gs: sum(g.pow(2).sum(others(g)) for g in gs).sqrt(),
    lambda gs: sum(g.abs().square().flatten(1).mean(1) for g in gs) ** 0.5,
    lambda gs: sum(torch.linalg.vector_norm(g, dim=others(g)) ** 2 for g in gs).sqrt(),
    lambda gs: sum(torch.einsum("bi,bi->b", g.flatten(1), g.flatten(1)) for g in gs).sqrt(),
    lambda gs: sum(vmap(torch.norm)(g) for g in gs),
    lambda gs: sum(vmap(lambda g: g.flatten().dot(g.flatten()))(g) for g in gs).sqrt(),
    lambda gs: sum(torch.linalg.vecdot(g.flatten(1), g.flatten(1)) for g in gs).sqrt(),
]
SUMS = [
    lambda s, g: torch.tensordot(s, g, 1),
    lambda s, g: torch.einsum("b,b...->...", s, g),
    lambda s, g: (g * along(s, g)).sum(0),
    lambda s, g: (g / along(1 / s, g)).mean(0),
    lambda s, g: (s @ g.flatten(1)).view(g.shape[1:]),
    lambda s, g: g.movedim(0, -1) @ s,
    lambda s, g: vmap(torch.mul)(-g, s).sum(0) / 3,
]


def per_sample(net):
    def loss(p, x):
        return functional_call(net, p, x).sin().sum()

    return lambda p, x: [*vmap(grad(loss), (None, 0))(p, x).values()]


def clipped(net, norm, total):
    def f(p, x):
        grads = per_sample(net)(p, x)
        norms = norm(grads)
        return norms, [total((1 / (norms + 1e-3)).clamp(max=1), g) for g in grads]

    return f


def weights_of(net):
    return {name: p.detach() for name, p in net.named_parameters()}


def rewritten(f, *args):
    """Also the most elements that it writes into one tensor."""
    module = make_fx(f, tracing_mode="fake")(*args)
    keep_factors(module)
    again = make_fx(module, tracing_mode="fake")(*args)
    values = tree_leaves([node.meta.get("val") for node in again.graph.nodes])
    sizes = (x.untyped_storage().nbytes() // x.itemsize for x in values if torch.is_tensor(x))
    return module, max(sizes)


def check_is_factored(f, weights, x):
    module, largest = rewritten(f, weights, x)
    assert_close(module(weights, x), f(weights, x))
    assert largest < SAMPLES * max(w.numel() for w in weights.values())


@pytest.mark.parametrize("spelling", range(len(NORMS)))
def test_each_spelling_is_factored(spelling):
    net = nn.Linear(WIDTH, WIDTH)
    f = clipped(net, NORMS[spelling], SUMS[spelling % len(SUMS)])
    check_is_factored(f, weights_of(net), torch.randn(SAMPLES, 2, WIDTH))


@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_layer_is_factored(model):
    choose, (make, draw) = random.Random(model).choice, MODELS[model]
    net = make()
    check_is_factored(clipped(net, choose(NORMS), choose(SUMS)), weights_of(net), draw())


def zeroed_in_place(g):
    g[~g.isfinite().all(1)] = 0
    return g


def centred_in_place(g):
    g -= g.mean(0)
    return g.div_(len(g) ** 0.5)


def reweighted(g):
    weights = torch.arange(1.0, len(g) + 1).softmax(0)
    return (g - weights @ g) * weights.sqrt()[:, None]


def small_norm(g):
    return g.norm(dim=1, keepdim=True) < g.norm(dim=1).nanmedian()


#: Each takes and returns a matrix with a row for each sample.
EDITS = {
    "centre": lambda g: g - g.mean(0),
    "centre in place": centred_in_place,
    "centre with weights": reweighted,
    "normalise": lambda g: F.normalize(g, dim=1),
    "detach": lambda g: g.detach()[1:],
    "where": lambda g: torch.where(g.norm(dim=1, keepdim=True).isfinite(), g, 0),
    "where, zeros first": lambda g: torch.where(~small_norm(g), torch.zeros_like(g), g),
    "where, two sides": lambda g: torch.where(small_norm(g), g, g / 2),
    "where, centred": lambda g: torch.where(small_norm(g), g - g.mean(0), 0),
    "where, on elements": lambda g: torch.where(g.isfinite(), g, 1),
    "masked_fill": lambda g: g.masked_fill((g.isnan() | g.isinf()).any(1, keepdim=True), 0),
    "masked_fill, on elements": lambda g: g.masked_fill(g.isnan(), 0),
    "count": lambda g: g * (1 + g.isinf().sum(1) + 2 * g.isnan().sum(1))[:, None],
    "index": zeroed_in_place,
    "nan_to_num": lambda g: g.nan_to_num(0, 2, -3),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_gradients_is_factored_with_any_values(name):
    """The rows come from two chunks, and the columns from two weights."""

    def f(a, b):
        chunks = [x.mT @ y for x, y in zip(a.split(SAMPLES), b.split(SAMPLES), strict=True)]
        g = EDITS[name](joined([torch.cat(chunks), a.sum(1)]))
        return g.norm(dim=1), g @ g.T, torch.arange(1.0, len(g) + 1) @ g

    a, b = torch.randn(2, SAMPLES + 1, 2, WIDTH)
    module, largest = rewritten(f, a, b)
    assert largest < SAMPLES * WIDTH * WIDTH
    for odd in 0, torch.inf, torch.nan:
        b[1, 0, 0] = odd
        torch.testing.assert_close(module(a, b), f(a, b), equal_nan=True)


def test_influence_scores_are_factored():
    net = nn.Linear(WIDTH, WIDTH)

    def scores(p, x):
        train, test = (joined(per_sample(net)(p, rows)) for rows in (x, x[:2] + 1))
        cosines = F.cosine_similarity(train[:, None], test, dim=-1)
        return cosines, F.normalize(train) @ F.normalize(test).T

    check_is_factored(scores, weights_of(net), torch.randn(SAMPLES, WIDTH))


def test_an_overflow_of_the_gradients_own_type_is_found():
    def f(a, b):
        return (a.mT @ b).isfinite().flatten(1).all(1)

    a, b = torch.ones(2, SAMPLES, 1, WIDTH, dtype=torch.float16)
    a[1], b[1] = 300, 300
    module, largest = rewritten(f, a, b)
    assert largest < SAMPLES * WIDTH * WIDTH
    assert module(a, b).tolist() == [True, False, True, True, True]


def test_a_result_may_be_changed_in_place_and_is_no_other_result():
    def f(a, b):
        g = (a.mT @ b).flatten(1)
        return g.norm(dim=1).clamp_(max=45), g.norm(dim=1), g.sum(0).tanh_(), g.sum(0)

    a, b = torch.randn(2, SAMPLES, 1, WIDTH)
    module, largest = rewritten(f, a, b)
    assert largest < SAMPLES * WIDTH * WIDTH
    assert_close(module(a, b), f(a, b))


def test_each_count_of_odd_elements_is_its_own():
    def f(a, b):
        g = (a.mT @ b).flatten(1)
        return g.isnan().sum(1), g.isposinf().sum(1), g.std(1)

    a, b = torch.randn(2, SAMPLES, 1, WIDTH).float()
    b[0, 0, 0], b[1, 0, 0], b[2] = torch.nan, torch.inf, b[2] * 1e24
    torch.testing.assert_close(rewritten(f, a, b)[0](a, b), f(a, b), equal_nan=True)


def test_a_write_that_another_view_sees_stays_in_place():
    def f(a, b):
        g = a.mT @ b
        g.flatten(1).mul_(2)
        return g.norm(dim=(1, 2))

    a, b = torch.randn(2, SAMPLES, 1, WIDTH)
    assert_close(rewritten(f, a, b)[0](a, b), f(a, b))


def test_a_tangent_kernel_is_factored():
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))

    def kernel(p, x):
        rows = vmap(jacrev(lambda p, x: functional_call(net, p, x)), (None, 0))(p, x)
        return sum(torch.einsum("Naf,Mbf->NMab", *[j.flatten(2)] * 2) for j in rows.values())

    check_is_factored(kernel, weights_of(net), torch.randn(SAMPLES, WIDTH))


STEPS = [
    lambda g, r: g.transpose(1, -1),
    lambda g, r: g.reshape(len(g), -1),
    lambda g, r: g.reshape(len(g), r.choice([2, 3, 8]), -1),
    lambda g, r: g * r.uniform(-2, 2),
    lambda g, r: g * torch.arange(g.shape[-1]).cos(),
    lambda g, r: g / along(torch.arange(1.0, len(g) + 1), g),
    lambda g, r: g - g.mean(0),
    lambda g, r: g + g.flip(0),
    lambda g, r: g.sub(g, alpha=3),
    lambda g, r: g + 1,
    lambda g, r: g.clamp(-0.1, 0.1),
    lambda g, r: g.clone().mul_(2),
    lambda g, r: torch.cat([g, -g], r.randrange(g.dim())),
    lambda g, r: torch.stack([g, g * 2], 1),
    lambda g, r: g[1:] if len(g) > 2 else g,
    lambda g, r: g[..., -2:],
    lambda g, r: g.nan_to_num(),
    lambda g, r: g.where(torch.arange(g.shape[-1]) % 3 > 0, 0),
    lambda g, r: g.where(along(torch.arange(len(g)) % 2 == 0, g), r.choice([0.0, 1.0])),
    lambda g, r: g[:1].expand(3, *g.shape[1:]),
]
ENDS = [
    lambda g: g.sum(0),
    lambda g: g.var(0),
    lambda g: g.norm(),
    lambda g: g.flatten(1).norm(1, dim=1),
    lambda g: g.square().mean(0),
    lambda g: g.pow(3).sum(others(g)),
    lambda g: g.flatten(1) @ g.flatten(1).T,
    lambda g: (g.flatten(1).norm(dim=1), g),
    lambda g: g.square().sum(others(g), keepdim=True),
    lambda g: g.flatten(1) @ g.mean(0).flatten(),
]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_keeps_its_values(seed):
    net, x = nn.Linear(24, 32, bias=False), torch.randn(SAMPLES, 1 + seed % 3, 24)

    def f(p, x):
        r, (g,) = random.Random(seed), per_sample(net)(p, x)
        for step in r.choices(STEPS, k=r.randrange(4)):
            g = step(g, r)
        return [end(g) for end in r.sample(ENDS, 2)]

    assert_close(rewritten(f, weights_of(net), x)[0](weights_of(net), x), f(weights_of(net), x))


def test_a_factor_that_is_overwritten_is_not_read_later():
    def f(a, b):
        a = a.clone()
        product = a[:, :, None] @ b[:, None]
        a.zero_()
        return product.flatten(1).norm(dim=1)

    a, b = torch.randn(2, SAMPLES, WIDTH)
    module, largest = rewritten(f, a, b)
    assert largest < SAMPLES * WIDTH * WIDTH
    assert_close(module(a, b), a.norm(dim=1) * b.norm(dim=1))


def test_a_long_sequence_is_written_out_since_that_is_cheaper():
    net, x = nn.Linear(4, 4, bias=False), torch.randn(SAMPLES, 200, 4)
    assert rewritten(clipped(net, NORMS[0], SUMS[0]), weights_of(net), x)[1] <= x.numel()


@pytest.mark.parametrize("norm", [NORMS[0], NORMS[3], NORMS[6]])
def test_cancellation_makes_no_nan(norm):
    def f(w, x, signs):
        return norm([vmap(grad(lambda w, x: (F.linear(x, w) * signs).sum()), (None, 0))(w, x)])

    w, x = torch.randn(WIDTH, WIDTH).float(), torch.randn(64, 1, WIDTH).float()
    x = x * torch.tensor([[1], [0.3], [0.7]]).float()
    signs = torch.tensor([[1], [-1], [-1]]) * torch.randn(WIDTH).float()
    module, largest = rewritten(f, w, x, signs)
    assert largest < 64 * w.numel()
    assert module(w, x, signs).max() < 0.1
