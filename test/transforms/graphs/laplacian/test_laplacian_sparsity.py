"""The Jacobians inside laplacian have only the slots that they need."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_batchrules import laplacian, laplacian_grad_and_value
from torch_batchrules.transforms.graphs.laplacian import recomputed, tables, walk

PARTICLES = 10
NEXT = torch.arange(PARTICLES).roll(-1)
FIRST, SECOND = torch.triu_indices(PARTICLES, PARTICLES, 1)


@pytest.fixture
def slots(monkeypatch):
    """The number of slots of each Jacobian that a rule returns."""
    counts, take = [], walk._Walk._take

    def counting(self, *args):
        made = take(self, *args)
        counts.extend(jet.jacobian.table.slots for jet in made.values() if jet.jacobian)
        return made

    monkeypatch.setattr(walk._Walk, "_take", counting)
    return counts


def layer(x, width=4):
    return F.silu(F.linear(x, torch.randn(width, x.shape[-1]), torch.randn(width)))


def assigned(x):
    y = x.new_zeros(PARTICLES, 2)
    y[:, 0] = x[:, 0] * x[:, 1]
    y[:, 1] += x[:, 2]
    y[0] = 0
    y[y > 1] = 1
    return y[:, :1].relu_().sin() + y.exp()[:, :1]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0] * g


MOST_SLOTS = {
    "elementwise": (1, lambda x: (x.sin() * x.erf()).exp()),
    "layers": (3, lambda x: layer(F.layer_norm(layer(x), (4,))).softmax(-1)),
    "inner vmap": (3, lambda x: vmap(lambda row: row.cumprod(0).norm())(x)),
    "pairs": (
        6,
        lambda x: layer(torch.cat([d := x[:, None] - x, d.norm(dim=-1, keepdim=True)], -1)),
    ),
    "indexed pairs": (6, lambda x: 1 / (x[FIRST] - x[SECOND]).norm(dim=-1)),
    "cdist": (6, lambda x: (-torch.cdist(x, x)).exp()),
    "pdist": (6, lambda x: F.pdist(x).reciprocal()),
    "scores": (6, lambda x: (layer(x) @ layer(x).T).tanh()),
    "stencil": (2, lambda x: (x - x.roll(1, 0)).cos()),
    "determinant": (3, lambda x: layer(x, PARTICLES).slogdet()[1] + layer(x, PARTICLES).T.det()),
    "assignment": (2, assigned),
    "messages": (3, lambda x: x.index_add(0, NEXT, (x - x[NEXT]).sin() * x[NEXT][NEXT]).exp()),
    "inner gradient": (2, vmap(grad(lambda p: (p[0] * p[1]).tanh()))),
    "checkpoint": (3, lambda x: checkpoint(torch.softmax, x, 1, use_reentrant=False).exp()),
    "elementwise Function": (1, lambda x: Square.apply(x).exp()),
    "filter": (
        3,
        lambda x: F.conv1d(F.pad(x.T[:, None], (1, 1), "reflect"), x.new_ones(2, 1, 3)).exp(),
    ),
    "convolution": (3, lambda x: F.conv1d(x[:, None], torch.ones(2, 1, 2)).tanh()),
}


@pytest.mark.parametrize("name", MOST_SLOTS)
def test_the_slots_of_a_layer(name, slots):
    most, f = MOST_SLOTS[name]
    vmap(laplacian(lambda x: f(x).sum()), randomness="same")(torch.randn(2, PARTICLES, 3))
    assert max(slots) == most


def test_a_large_argument_is_never_dense():
    x = torch.rand(200_000, 2)
    found = laplacian(lambda x: x.square().sum(1).log1p().sum())(x)
    assert_close(found, (4 / (1 + x.square().sum(1)).square()).sum())


def test_a_zero_at_one_point_stays_in_the_tables():
    f = laplacian_grad_and_value(lambda x: (x[0] * x[1]).sin())
    f(torch.zeros(2))
    x = torch.randn(2)
    assert_close(f(x)[0], -x.prod().sin() * x.square().sum())


def test_the_remembered_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(tables, "_MOST_INTEGERS", 500)
    for size in range(20, 40):
        x = torch.randn(size)
        assert_close(laplacian(lambda x: x.flip(0).exp())(x), x.flip(0).exp())
        assert tables._memory.integers <= 500


def test_each_rule_names_a_node_of_autograd():
    ours = {"LinalgSmallDetBackward0", "LinalgSmallSlogdetBackward0", "LinalgSmallSolveBackward0"}
    ours.add(recomputed.LOOP)
    names = {name.removeprefix("torch::autograd::") for name in walk._RULES} - ours
    assert not names - set(dir(torch._C._functions))
