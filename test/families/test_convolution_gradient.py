"""Each sample's gradient of a shared filter."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop, normal, operators_of, plain_grad
from helpers.table import every_order, table

SHAPES = {
    "few channels": ((2, 1, 9), (4, 1, 3), {"stride": 2, "padding": 2, "dilation": 2}, True),
    "few places": ((1, 6, 3, 4), (8, 6, 2, 3), {"stride": (1, 2), "padding": (0, 1)}, True),
    "pointwise": ((2, 9, 2, 3, 4), (2, 9, 1, 1, 1), {"stride": (1, 2, 1)}, True),
    "many places": ((1, 4, 6, 6), (4, 4, 3, 3), {"padding": 1}, False),
    "groups": ((1, 4, 3), (8, 2, 3), {"groups": 2}, False),
}

test_table = table(
    every_order(
        "a filter's gradient",
        lambda x, w, b: F.conv2d(x, w, b, padding=1, stride=2),
        *(normal(2, 1, 3, 4), normal(3, 1, 2, 3), normal(3)),
    ),
)


@pytest.mark.parametrize("name", SHAPES)
def test_the_route_follows_the_shape(name):
    size, filters, options, unfolds = SHAPES[name]
    convolve = getattr(F, f"conv{len(size) - 2}d")
    x, w, b = normal(3, *size)(), normal(*filters)(), normal(filters[0])()

    def of(grad):
        loss = grad(lambda t: convolve(t["x"], t["w"], t["b"], **options).sin().sum())
        return lambda x: loss({"x": x, "w": w, "b": b})

    assert_close(vmap(of(grad), -1)(x.movedim(0, -1)), loop(of(plain_grad))(x))
    assert any("unfold" in op for op in operators_of(vmap(of(grad)), x)) == unfolds


def test_autocast_leaves_the_gradient_of_a_float32_convolution_alone():
    def loss(w, x):
        with torch.autocast("cpu", enabled=False):
            return F.conv1d(x, w).square().sum()

    w, x = torch.randn(4, 1, 3), torch.randn(3, 1, 1, 8)
    with torch.autocast("cpu"):
        got = vmap(grad(loss), (None, 0))(w, x)
    assert_close(got, loop(plain_grad(loss), (None, 0))(w, x), 1e-5)
