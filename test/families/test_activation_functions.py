"""Activation functions."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from helpers.derivatives import assert_derivative
from helpers.oracles import assert_close, normal
from helpers.table import every_order, opinfos, table

test_table = table(
    opinfos("glu rrelu"),
    every_order("glu", F.glu, normal(3, 4), oracle=lambda x: x[:, :2] * x[:, 2:].sigmoid()),
    every_order(
        "hardsigmoid",
        lambda x: F.hardsigmoid(x).square(),
        normal(6, scale=3),
        oracle=lambda x: (x / 6 + 0.5).clamp(0, 1).square(),
        tol=1e-6,
    ),
)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_honours_randomness(inplace):
    x = -torch.ones(3, 50)

    def f(s):
        return F.rrelu(s.clone(), 0.1, 0.2, training=True, inplace=inplace)

    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(f)(x)
    same, different = (vmap(f, randomness=mode)(x) for mode in ("same", "different"))
    assert same[0].equal(same[1]) and not different[0].equal(different[1])
    assert different.min() >= -0.2 and different.max() <= -0.1
    slopes, y = vmap(grad(lambda s: ((y := f(s)).sum(), y), has_aux=True), randomness="different")(
        x
    )
    assert_close(slopes, -y)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(
    "f", [F.mish, lambda x: F.gelu(x, approximate="tanh"), F.gelu, F.softplus, F.logsigmoid, F.silu]
)
def test_activations_far_from_their_bend(f, order):
    assert_derivative(
        lambda x: f(x).sum(), order, torch.tensor([-200.0, 200]), torch.zeros([2] * order)
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_near_its_bend(approximate):
    def slope(x):
        return grad(lambda x: F.gelu(x, approximate=approximate).sum())(x)

    x = normal(4)().requires_grad_()
    assert torch.autograd.gradcheck(slope, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(slope, x)
