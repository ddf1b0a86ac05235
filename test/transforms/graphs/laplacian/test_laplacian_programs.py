"""laplacian on seeded random programs, which mix the rules and so meet many tables of slots.

BATCHRULES_LAPLACIAN_PROGRAMS sets how many there are.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

from helpers.laplacians import check, dense_laplacian, expected
from torch_batchrules import laplacian
from torch_batchrules.transforms.graphs.laplacian import walk

COUNT = int(os.environ.get("BATCHRULES_LAPLACIAN_PROGRAMS", "120"))
NUMBERS = torch.randn(1000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def constant(*shape):
    return NUMBERS[sum(shape) :][: math.prod(shape)].view(shape)


def fitted(other, x):
    """Returns elements of `other` in the shape of `x`."""
    return other.flatten().repeat(x.numel() // other.numel() + 1)[: x.numel()].view(x.shape)


def squared(x):
    return x @ x.mT + 2 * torch.eye(x.shape[-2])


def slater(x):
    return (x @ constant(x.shape[-1], x.shape[-2])).tanh() + 3 * torch.eye(x.shape[-2])


def written(x, y, d):
    x = x.clone()
    x.select(d, 0).mul_(fitted(y, x.select(d, 0)))
    return x


def assigned(x, y, d):
    x = x.clone()
    last = x.narrow(d, -1, 1)
    x[:, 0] = fitted(y, x[0, 0])
    x[0].tanh_()
    return x + last


def indices(x, d, *shape):
    return (constant(*shape) * 9).long() % x.shape[d]


#: Each takes the last tensor, an earlier one and a dimension. All tensors have three dimensions.
STEPS = {
    "tanh": lambda x, y, d: x.tanh(),
    "gelu": lambda x, y, d: F.gelu(x),
    "relu": lambda x, y, d: (x + 0.1234).relu(),
    "root": lambda x, y, d: (x * x + 1).sqrt().log(),
    "add": lambda x, y, d: x.sub(fitted(y, x), alpha=2),
    "mul": lambda x, y, d: x * fitted(y, x),
    "div": lambda x, y, d: x / (2 + fitted(y, x.narrow(d, 0, 1)).cos()),
    "atan2": lambda x, y, d: x.atan2(2 + fitted(y, x.narrow(d, 0, 1)).cos()),
    "where": lambda x, y, d: torch.where(constant(*x.shape) > 0, x, fitted(y, x)),
    "pairs": lambda x, y, d: x[0, :, None] - x[0, None],
    "outer": lambda x, y, d: x[:, :, :1] * y[:1, :1],
    "expand": lambda x, y, d: x[:1].expand(2, -1, -1) + constant(2, 1, 1),
    "layer": lambda x, y, d: F.linear(x, constant(3, x.shape[-1]), fitted(y, constant(3))),
    "mix": lambda x, y, d: constant(2, x.shape[1]) @ x,
    "gram": lambda x, y, d: x @ x.sin().mT,
    "matmul": lambda x, y, d: x.mT @ fitted(y, x),
    "dot": lambda x, y, d: x + x[0, 0] @ fitted(y, x[0, 0]) + x[0] @ x[0, 0] @ x[0],
    "sum": lambda x, y, d: x.sum(d, keepdim=True),
    "center": lambda x, y, d: x - x.mean((d, d - 1), keepdim=True),
    "norm": lambda x, y, d: (x + 0.1234).norm(dim=d).unsqueeze(0),
    "softmax": lambda x, y, d: x.softmax(d),
    "logsumexp": lambda x, y, d: x.logsumexp(d).unsqueeze(1),
    "cumprod": lambda x, y, d: x.cumprod(d),
    "max": lambda x, y, d: (x + constant(*x.shape)).max(d).values.unsqueeze(2),
    "layer_norm": lambda x, y, d: F.layer_norm(x, x.shape[-1:], fitted(y, x[0, 0]), eps=0.1),
    "attention": lambda x, y, d: F.scaled_dot_product_attention(
        x[None], x.cos()[None], fitted(y, x)[None], is_causal=d == 0
    )[0],
    "convolution": lambda x, y, d: F.conv1d(x, constant(2, x.shape[1], 2), padding=1),
    "slater": lambda x, y, d: x * slater(x).slogdet().logabsdet[:, None, None],
    "columns": lambda x, y, d: x * slater(x).mT.det()[:, None, None] / 9,
    "logdet": lambda x, y, d: x + squared(x).logdet()[:, None, None],
    "inverse": lambda x, y, d: squared(x).inverse(),
    "complex": lambda x, y, d: torch.view_as_real((1j * x).exp() * fitted(y, x)).flatten(2),
    "phase": lambda x, y, d: x * (slater(x) + 1j).slogdet().sign.imag[:, None, None],
    "transpose": lambda x, y, d: x.transpose(d, d - 1),
    "reshape": lambda x, y, d: x.reshape(x.shape[2], x.shape[0], -1),
    "roll": lambda x, y, d: x * x.roll(1, d) + x.flip(d),
    "triu": lambda x, y, d: x.triu() + 0.5,
    "pad": lambda x, y, d: F.pad(x, (1, 0, 0, 1), value=0.5),
    "cat": lambda x, y, d: torch.cat([x, constant(*x.shape).narrow(d, 0, 1), fitted(y, x)], d),
    "stack": lambda x, y, d: torch.stack([*x.unbind(d)[::2], fitted(y, x.select(d, 0))], d),
    "index": lambda x, y, d: x[indices(x, 0, 3), :, indices(x, 2, 2, 1)],
    "gather": lambda x, y, d: x.gather(d, indices(x, d, *x.shape)),
    "index_add": lambda x, y, d: x.index_add(d, indices(x, d, x.shape[d]), fitted(y, x)),
    "write": written,
    "assign": assigned,
    "put": lambda x, y, d: x.index_put((indices(x, 0, 2), indices(x, 1, 2)), y[0, 0, 0], d > 0),
    "scatter": lambda x, y, d: x.scatter_add(d, indices(x, d, *x.shape), fitted(y, x)),
    "reflect": lambda x, y, d: F.pad(torch.cat([x, x.sin()], 2), (1, 1), "reflect"),
    "stencil": lambda x, y, d: F.conv1d(x.reshape(1, 1, -1), constant(2, 1, 2), None, d + 1, 2, 2),
    "masked root": lambda x, y, d: (x + 0.1234).relu().add(x.triu().square()).pow(1.5),
    "gradient": lambda x, y, d: grad(lambda x: (x[0] * x[:, -1:].tanh()).sum().sin())(x),
}


def program(seed):
    """Returns a function, its argument, and the names of its steps."""
    rng = random.Random(seed)
    names = rng.choices(list(STEPS), k=rng.randint(2, 7))
    choices = [(rng.randrange(i + 1), rng.randrange(3)) for i in range(len(names))]

    def f(x):
        made = [x]
        for name, (earlier, dim) in zip(names, choices, strict=True):
            made.append(STEPS[name](made[-1], made[earlier], dim)[:4, :5, :5])
        return made[-1] if seed % 2 else made[-1].sin()

    shape = rng.choice([(1, 5, 2), (2, 3, 2), (3, 2, 3), (1, 4, 1), (4, 1, 3)])
    return f, torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 2, names


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_program_agrees_with_plain_autograd(seed):
    f, x, names = program(seed)
    print(names)
    check(f, x, want=expected(f, [x]), tolerance=1e-6)


@pytest.mark.parametrize("seed", range(COUNT // 8))
def test_a_random_program_mapped_and_differentiated_again(seed):
    g, x, names = program(seed)
    print(names)

    def f(x):
        return g(x).cos().sum()

    xs = torch.stack([x, x + 0.01]).requires_grad_()
    want = torch.stack([dense_laplacian(f)(x) for x in xs])
    assert_close(vmap(laplacian(f))(xs.detach()), want, rtol=1e-6, atol=1e-6)
    (slopes,) = torch.autograd.grad(want.sum() + 0 * xs.sum(), xs)
    assert_close(grad(lambda xs: vmap(laplacian(f))(xs).sum())(xs), slopes, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("switch", ["rules_enabled", "enabled"])
@pytest.mark.parametrize("seed", range(COUNT // 20))
def test_the_general_ways_agree_with_the_rules(seed, switch, monkeypatch):
    g, x, _ = program(seed)
    f = laplacian(lambda x: g(x).flatten()[:3])
    want = f(x)
    monkeypatch.setattr(walk, switch, False)
    assert_close(f(x), want, rtol=1e-6, atol=1e-6)
