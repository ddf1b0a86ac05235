"""Seeded random programs of views, writes, indices and reductions, against dense plain autograd.

BATCHRULES_SPARSE_PROGRAMS sets how many are run.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from helpers.sparsity import check, dense_hessian, dense_jacobian, entries_of
from torch_batchrules import sparse_hessian, sparse_jacobian

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
SIDE = 4


def written(y, where, values, combine):
    y = y.clone()
    combine(where(y), values)
    return y


def draw_step(rng):
    """Returns a function of two square matrices, which gives a third."""
    dim, at, shift = rng.randrange(2), rng.randrange(SIDE), rng.randint(-2, 2)
    index, grid = torch.randint(SIDE, (SIDE,)), torch.randint(SIDE, (SIDE, SIDE))
    mask, weight, order = (
        torch.rand(SIDE, SIDE) < 0.3,
        torch.randn(SIDE, SIDE),
        torch.randperm(SIDE),
    )
    combine = rng.choice([torch.Tensor.copy_, torch.Tensor.add_, torch.Tensor.sub_])
    steps = [
        lambda a, b: a.sin() * b,
        lambda a, b: a.detach() * b + 1,
        lambda a, b: torch.where(a > b, a, b.T).relu(),
        lambda a, b: a.masked_fill(mask, 2.0) + b.tril(shift),
        lambda a, b: a.roll(shift, dim) - b.flip(dim),
        lambda a, b: a.T.reshape(2, -1).flip(0).view(SIDE, SIDE),
        lambda a, b: torch.cat([a, b], dim).narrow(dim, at, SIDE),
        lambda a, b: F.pad(a[None], (1, 1), "reflect")[0, :, 2:] * F.pad(b, (0, 0, 1, -1)),
        lambda a, b: a.select(dim, at) * b,
        lambda a, b: a.diagonal().diag_embed() + b.triu(2),
        lambda a, b: a.flatten().unfold(0, SIDE, 3)[:SIDE].tanh(),
        lambda a, b: a.index_select(dim, index) + b[index, grid[0]],
        lambda a, b: a.gather(dim, grid),
        lambda a, b: a.gather(dim, b.argsort(dim)),
        lambda a, b: a[order, b.argmax(1)].expand(SIDE, SIDE),
        lambda a, b: a.scatter_add(dim, grid[:2, :3], b[:2, :3]),
        lambda a, b: a.index_add(dim, b.argmin(0), b),
        lambda a, b: a.index_copy(dim, order[:2], b.narrow(dim, 1, 2)),
        lambda a, b: a.index_put((mask,), b[mask].flip(0)),
        lambda a, b: a.masked_scatter(mask, b),
        lambda a, b: written(a, torch.diagonal, b[at], combine),
        lambda a, b: written(a, lambda y: y[1::2, ::3], b[:2, 2:], combine),
        lambda a, b: written(torch.zeros(SIDE, SIDE), lambda y: y.T[at], b[0] * a[1], combine),
        lambda a, b: a.mean(dim, keepdim=True) + b,
        lambda a, b: a.amax(dim) * b.softmax(dim),
        lambda a, b: a.cumsum(dim),
        lambda a, b: a @ weight if dim else weight @ b,
        lambda a, b: (a.view(4, 2, 2) @ b.reshape(4, 2, 2)).view(SIDE, SIDE),
        lambda a, b: F.conv1d(a[:, None], weight[None, :1, :3], padding=2, dilation=2)[:, 0],
        lambda a, b: F.interpolate(F.avg_pool2d(a[None, None], 2), scale_factor=2)[0, 0],
        lambda a, b: torch.view_as_real(torch.complex(a, b).exp().conj().resolve_conj())[..., dim],
    ]
    return rng.choice(steps)


def draw_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    steps = [(draw_step(rng), rng.randrange(n + 2)) for n in range(rng.randint(1, 5))]

    def f(x):
        values = list(x.view(2, SIDE, SIDE))
        for step, other in steps:
            values.append(step(values[-1].contiguous(), values[other]))
        return values[-1]

    return f


@pytest.mark.parametrize("seed", range(int(os.environ.get("BATCHRULES_SPARSE_PROGRAMS", "25"))))
def test_a_random_program(seed):
    f = draw_program(seed)
    first, second = torch.randn(2, 2 * SIDE * SIDE)
    jacobian = sparse_jacobian(f)
    mask = entries_of(jacobian(first))
    check(jacobian(second), want := dense_jacobian(f, second))
    assert not (want.ne(0) & ~mask).any()

    def loss(x):
        return f(x).sin().sum()

    check(sparse_hessian(loss)(first), dense_hessian(loss, first), 1e-8)
