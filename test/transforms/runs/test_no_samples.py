"""A vmap over no samples gives the shapes and types that it gives for some."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jvp, vmap
from torch.utils._pytree import tree_leaves, tree_map

from helpers.compiling import compiled
from helpers.oracles import assert_close


def labels(x):
    return x.argmax(1)


#: Each takes a sample of shape [3, 4], after a linear layer.
FUNCTIONS = {
    "mse_loss": lambda x: F.mse_loss(x, x.detach() + 1),
    "l1_loss": lambda x: F.l1_loss(x, x.cos()) + F.smooth_l1_loss(x, x.cos()),
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x), label_smoothing=0.1),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().sigmoid()),
    "kl_div": lambda x: F.kl_div(x.log_softmax(1), x.softmax(1), reduction="batchmean"),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x, labels(x)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, x[:, :3] > 0),
    "norms": lambda x: F.group_norm(F.layer_norm(x, (4,))[None], 3),
    "interpolate": lambda x: F.interpolate(x[None], 7, mode="linear"),
    "pad": lambda x: F.pad(x[None, None], (1, 1, 1, 1), mode="reflect"),
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(3)),
    "in place": lambda x: x.sum().mul_(x.mean()).add_(1),
    "shuffle": lambda x: x[torch.randperm(3)],
    "reshape": lambda x: x.reshape(-1).view(2, -1),
    "dropout": lambda x: F.dropout(x, 0.5),
}


def without_samples(tree):
    return tree_map(lambda x: x[:0], tree)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_and_values(name):
    def loss(w, x):
        y = FUNCTIONS[name](x @ w)
        return y.sum(), y

    f = vmap(grad(loss, has_aux=True), (None, 0), randomness="different")
    w, x = torch.randn(4, 4), torch.randn(2, 3, 4)
    is_compiled = name in ("mse_loss", "attention", "interpolate", "in place", "reshape")
    for g in [f, compiled(f)] if is_compiled else [f]:
        assert_close(g(w, x[:0]), without_samples(f(w, x)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, 2, bidirectional=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
        lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.InstanceNorm1d(2, affine=True)),
    ],
)
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_layers(make, chunk_size):
    net, x = make(), torch.randn(3, 3, 4)
    weights = {name: p.detach() for name, p in net.named_parameters()}
    loss = grad(lambda w, x: functional_call(net, w, x)[0].square().mean())
    f = vmap(loss, (None, 0), chunk_size=chunk_size)
    for g in [f, compiled(f)] if chunk_size else [f]:
        assert_close(g(weights, x[:0]), without_samples(f(weights, x)))


@pytest.mark.parametrize("sizes", [(0, 2), (2, 0), (0, 0)])
def test_nested_transforms(sizes):
    def slope(x):
        return jvp(lambda x: F.interpolate(x[None], 5).mean() * x.sum(), (x,), (x,))

    found = vmap(vmap(slope), 1, 1)(torch.ones(*sizes, 3, 4))
    assert [y.shape for y in found] == [sizes] * 2


def test_autograd_outside_gets_zeros_where_a_made_up_sample_has_no_derivative():
    w = torch.ones(3, requires_grad=True)
    y = vmap(lambda x: (x - w).norm().sqrt() / torch.dot(x, w - 1))(torch.ones(0, 3))
    (first,) = torch.autograd.grad(y.sum(), w, create_graph=True)
    assert_close([first, *torch.autograd.grad(first.square().sum(), w)], [torch.zeros(3)] * 2)


def test_running_statistics_stay_as_they_are():
    norm = nn.BatchNorm1d(3)
    before = [x.clone() for x in norm.buffers()]
    assert vmap(norm)(torch.ones(0, 5, 3)).shape == (0, 5, 3)
    assert_close(list(norm.buffers()), before)


def branches(x):
    return x.sin() if (x > 0).all() else x.cos()


def checks_its_input(x):
    assert x.isfinite().all()
    if x.isnan().any() or x.sum().item() > 0:
        raise ValueError
    return torch.distributions.Normal(x, x.exp()).log_prob(x)


def leaves_early(x):
    return x * x[x > 0].max() if x.isfinite().all() else torch.tensor(0)


def iterates(x):
    while not x.abs().max() < 1:
        x = x / 2
    while x.norm().item() > 0.5:
        x = x / 2
    return x


@pytest.mark.parametrize(
    "f", [branches, checks_its_input, leaves_early, iterates, lambda x: x * x.tolist()[0]]
)
def test_python_may_read_values(f):
    assert [y.shape for y in tree_leaves(vmap(f)(torch.ones(0, 3)))] == [(0, 3)]


def test_a_loop_that_no_answer_ends_raises():
    def f(x):
        while x.sum().item() < 5:
            x = x + 1
        return x

    with pytest.raises(RuntimeError, match="the batch has no samples"):
        vmap(f)(torch.ones(0, 3))


def test_a_shared_tensor_is_written_once():
    def f(x):
        steps.add_(1)
        assert x.sum() > 0
        return x

    steps = torch.zeros(())
    with pytest.raises(AssertionError):
        vmap(f)(torch.ones(0, 3))
    assert steps == 1


def test_errors_stand():
    x = torch.ones(0, 3)
    with pytest.raises(RuntimeError, match="must match the size"):
        vmap(lambda x: x + torch.ones(4) if x.sum() > 0 else x - torch.ones(4))(x)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(torch.bernoulli)(x)


def test_a_tangent_gets_its_primals_layout():
    def solve(b):
        return torch.linalg.solve(torch.eye(4) + 0.1, b)

    assert vmap(vmap(torch.func.jacfwd(solve)))(torch.ones(0, 2, 4)).shape == (0, 2, 4, 4)
