"""A graph of per-sample gradients that is traced with symbolic sizes holds for other sizes."""

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch.func import grad, hessian, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian


def ids(x):
    return (x[:, 0] > 0).long()


def image(x):
    return x.T[None, :, :, None].expand(-1, -1, -1, 2)


LAYERS = {
    "cat": lambda x, w: torch.cat([x, w, x * 2], -2),
    "slices": lambda x, w: x[1:].chunk(2, 1)[0] @ w[:2],
    "diagonal": lambda x, w: (x @ w @ x.T).diagonal(1),
    "gelu": lambda x, w: F.gelu(x @ w, approximate="tanh"),
    "max": lambda x, w: (x @ w).max(0).values,
    "index_select": lambda x, w: w.index_select(-1, ids(x)) * x.T,
    "embedding": lambda x, w: F.embedding(ids(x), w, padding_idx=0) * x,
    "cross_entropy": lambda x, w: F.cross_entropy(x @ w, ids(x)),
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "group_norm": lambda x, w: F.group_norm(x.T[None], 2, w[0], w[1]),
    "convolution": lambda x, w: F.conv1d(x.T[None], w[..., None], w[0], padding=1),
    "pooling": lambda x, w: F.avg_pool2d(F.max_pool2d(image(x @ w), (1, 2)), (2, 1), 1),
}


def check(transformed, oracle):
    w = torch.randn(4, 4)
    traced = make_fx(transformed, tracing_mode="symbolic")(torch.randn(5, 7, 4), w)
    samples, length, _ = next(iter(traced.graph.nodes)).meta["val"].shape
    assert not samples.node.expr.is_number and not length.node.expr.is_number
    x = torch.randn(6, 9, 4)
    assert_close(traced(x, w), oracle(x, w))


@pytest.mark.parametrize("name", LAYERS)
def test_gradients(name):
    if name == "index_select" and torch.__version__ < "2.13":
        pytest.skip("this release's backward takes no symbolic sizes under a transform")

    def loss(t):
        return LAYERS[name](t["x"], t["w"]).sin().sum()

    def of(map, grad):
        return lambda x, w: map(lambda x: grad(loss)({"x": x, "w": w}))(x)

    check(of(vmap, grad), of(loop, plain_grad))


@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "dropout", [F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout]
)
def test_dropout_draws_what_eager_vmap_draws(dropout, inplace, randomness):
    def loss(x):
        return dropout(x[None] * 2, 0.3, True, inplace).sin().sum()

    f = vmap(grad(loss), randomness=randomness)
    traced, x = make_fx(f, tracing_mode="symbolic")(torch.randn(5, 7, 4)), torch.randn(6, 9, 3)
    found = []
    for g in traced, f:
        torch.manual_seed(0)
        found.append(g(x))
    assert_close(*found)


def test_hessians():
    def of(map, hessian):
        return lambda x, w: map(lambda x: hessian(lambda v: (x @ v).tanh().sum())(w[1]))(x)

    check(of(vmap, hessian), of(loop, lambda f: plain_jacobian(plain_jacobian(f))))
