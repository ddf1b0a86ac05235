"""The oracle of clipped_grad, and losses that use their weights in each way that it knows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from .oracles import plain_grad, widen


def norm_of(tree):
    return torch.stack([x.abs().double().norm() for x in tree_leaves(tree)]).norm()


def clipped_by_loop(loss, bound, weights, *batch):
    """Returns the sum, and each sample's norm, from plain autograd on one sample at a time."""
    total, norms = widen(tree_map(torch.zeros_like, weights)), []
    for i in range(len(tree_leaves(batch)[0])):
        gradient = widen(plain_grad(loss)(weights, *tree_map(lambda x, i=i: x[i], batch)))
        norms.append(norm := float(norm_of(gradient)))
        if norm < torch.inf:
            scale = bound / norm if norm > bound else 1
            total = tree_map(lambda t, g, scale=scale: t + scale * g, total, gradient)
    return total, torch.tensor(norms, dtype=torch.float64)


def weights_of(module):
    return {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}


def of_module(module, *shape, make=torch.randn):
    def loss(weights, x):
        return tree_leaves(functional_call(module, weights, (x,)))[0].sin().sum()

    return loss, weights_of(module), make(5, *shape)


def of_matrix(f, weight=(24, 20), sample=(3, 24), make=torch.randn):
    return (lambda w, x: f(w, x).sin().sum()), torch.randn(weight) / 4, make(5, *sample)


def tokens(*shape):
    """Few different ones, so that they repeat within a sample."""
    return torch.randint(4, shape) * 5


def signed_tokens(*shape):
    return tokens(*shape) - 8


class Doubling(torch.autograd.Function):
    """Its backward writes into a cotangent that another node has been given too."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


def beside_a_writing_backward(w, x):
    early = Doubling.apply(x[:, :20] * w[0, 0])
    return early + x @ w


def hooked_weight(w, x):
    w = w.T
    w.register_hook(lambda gradient: gradient.tanh())
    return sum(F.linear(row, w).cos() for row in (x, x * 2, x * 3, x * 4))


def hooked_result(w, x):
    results = [(x * k) @ w for k in range(1, 5)]
    results[1].register_hook(lambda gradient: gradient.tanh())
    return sum(y.cos() for y in results)


def in_a_loop(step):
    def run(w, xs):
        h = xs.new_ones(20)
        for t in range(len(xs)):
            h = step(w, h + xs[t]).tanh()
        return h

    return of_matrix(run, (20, 20), (6, 20))


class Stepping(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, xs):
        state = None
        for x in xs:
            state = self.cell(x, state)
        return state


def tied():
    model = nn.Sequential(nn.Embedding(30, 16), nn.Tanh(), nn.Linear(16, 30))
    model[2].weight = model[0].weight
    return of_module(model, 4, make=tokens)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x[:2], x[2:], x[2:] * 2)


def weighted_bags(w, ids):
    offsets, scales = torch.tensor([0, 2, 2, 5]), ids.to(w.dtype).cos()
    options = {"mode": "sum", "per_sample_weights": scales, "include_last_offset": True}
    return F.embedding_bag(ids, w, offsets, **options)


def branching(w, x):
    if x.sum() > 0:
        return x @ w
    return (x @ w).tanh() @ w.T if x[0, 0] > 0 else x[:1] @ w


def of_complex_matrix(f):
    weight, batch = (
        torch.randn(24, 24, dtype=torch.cdouble),
        torch.randn(5, 2, 24, dtype=torch.cdouble),
    )
    return (lambda w, x: f(w, x).abs().sin().sum()), weight / 5, batch


#: Each makes a loss, its weights and a batch. All matrices in these stay in factors.
FACTORED = {
    "linear": lambda: of_module(
        nn.Sequential(nn.Linear(24, 20), nn.Tanh(), nn.Linear(20, 30)), 3, 24
    ),
    "vector": lambda: of_module(nn.Linear(24, 20), 24),
    "four dims": lambda: of_module(nn.Linear(24, 20), 2, 1, 2, 24),
    "on the right": lambda: of_matrix(lambda w, x: x @ w),
    "on the left": lambda: of_matrix(lambda w, x: w.T @ x.T),
    "mv": lambda: of_matrix(lambda w, x: w.T.mv(x[0])),
    "addmv": lambda: of_matrix(lambda w, x: torch.addmv(x[0], w, x[1, :20])),
    "einsum": lambda: of_matrix(lambda w, x: torch.einsum("ti,ihd->thd", x, w), (24, 4, 5)),
    "experts": lambda: of_matrix(lambda w, x: x[:, None] @ w, (3, 24, 20)),
    "one expert": lambda: of_matrix(lambda w, x: x @ w[-1] + x @ w.unbind()[0], (3, 24, 20)),
    "columns": lambda: of_matrix(
        lambda w, x: sum(k * x @ v for k, v in enumerate(w.chunk(2, 1), 1))
    ),
    "baddbmm": lambda: of_matrix(lambda w, x: x[0, 0].baddbmm(x[:, None], w), (3, 24, 20)),
    "bags": lambda: of_module(nn.EmbeddingBag(30, 8, padding_idx=5), 3, 2, make=tokens),
    "weighted bags": lambda: of_matrix(weighted_bags, sample=(5,), make=tokens),
    "both ways": lambda: of_matrix(lambda w, x: (x @ w).tanh() @ w.T),
    "flat": lambda: of_matrix(
        lambda w, x: (x @ w[:480].view(24, 20)) @ w[480:].view(20, 20), (880,)
    ),
    "shared input": lambda: of_matrix(lambda w, x: torch.ones(2, 24) @ w + x[0, 0]),
    "branches": lambda: of_matrix(branching),
    "checkpoint": lambda: of_matrix(
        lambda w, x: checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False)
    ),
    "hooked result": lambda: of_matrix(hooked_result, sample=(1, 24)),
    "writing backward": lambda: of_matrix(beside_a_writing_backward),
    "complex": lambda: of_complex_matrix(lambda w, x: (x @ w) @ w.T + w.mv(x[0])),
    "embedding": lambda: of_module(nn.Embedding(30, 8, padding_idx=5), 2, 4, make=tokens),
    "indexing": lambda: of_matrix(
        lambda w, i: w[i] * w.index_select(0, i.abs()), sample=(4,), make=signed_tokens
    ),
    "positions": lambda: of_matrix(lambda w, x: w[:, 2:5] * x + w[:, -1], (1, 20, 24)),
    "tied": tied,
    "attention": lambda: of_module(Attention(16, 2), 5, 16),
    "conv1d": lambda: of_module(nn.Conv1d(8, 16, 3, 2, 1), 1, 8, 5),
    "conv2d": lambda: of_module(nn.Conv2d(16, 32, (2, 3), 2, (0, 2), (1, 2), 2), 2, 16, 3, 3),
    "conv3d": lambda: of_module(nn.Conv3d(4, 16, 2, padding_mode="circular"), 4, 3, 2, 3),
    "conv same": lambda: of_module(nn.Conv1d(8, 16, 3, padding="same"), 8, 4),
    "transposed": lambda: of_module(
        nn.ConvTranspose2d(32, 8, 3, 2, 1, 2, 2, dilation=3), 1, 32, 2, 2
    ),
    "gru": lambda: of_module(nn.GRU(16, 12, 2, bidirectional=True), 3, 2, 16),
    "lstm": lambda: of_module(nn.LSTM(16, 14, bias=False, proj_size=10), 3, 16),
    "rnn": lambda: of_module(nn.RNN(16, 12), 1, 16),
    "gru cell": lambda: of_module(Stepping(nn.GRUCell(16, 12)), 5, 16),
    "lstm cell": lambda: of_module(Stepping(nn.LSTMCell(16, 12)), 5, 16),
    "loop": lambda: in_a_loop(lambda w, h: h @ w),
    "loop of linear": lambda: in_a_loop(lambda w, h: F.linear(h, w, h)),
    "loop of mv": lambda: in_a_loop(lambda w, h: w @ h),
    "loop of einsum": lambda: in_a_loop(lambda w, h: torch.einsum("ij,j->i", w, h)),
}
#: In these, a matrix is written out for each sample.
WRITTEN_OUT = {
    "long": lambda: of_matrix(lambda w, x: x @ w, sample=(40, 24)),
    "long loop": lambda: of_module(Stepping(nn.GRUCell(4, 4)), 30, 4),
    "weight decay": lambda: of_matrix(lambda w, x: x @ w + w.square().sum()),
    "shared columns": lambda: of_matrix(lambda w, x: x @ w[:, 8:] + (x * x) @ w[:, :12]),
    "largest in a bag": lambda: of_module(nn.EmbeddingBag(30, 8, mode="max"), 3, 2, make=tokens),
    "overlap": lambda: of_matrix(lambda w, x: x[:, 4:] @ w[4:] + x[:, :20] @ w[:20]),
    "transposed table": lambda: of_matrix(
        lambda w, i: F.embedding(i, w.T) @ w, sample=(4,), make=tokens
    ),
    "scaled": lambda: of_matrix(lambda w, x: torch.addmm(x[0, 0], x, w, alpha=3)),
    "normed": lambda: of_module(nn.utils.parametrizations.weight_norm(nn.Linear(24, 20)), 24),
    "by frequency": lambda: of_module(nn.Embedding(30, 8, scale_grad_by_freq=True), 4, make=tokens),
    "hooked weight": lambda: of_matrix(hooked_weight, sample=(1, 24)),
}
CASES = FACTORED | WRITTEN_OUT
