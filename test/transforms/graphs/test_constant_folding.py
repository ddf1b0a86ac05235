"""linearize, whose graph is folded to the nodes that depend on the tangents."""

import pytest
import torch
from torch import nn
from torch.func import linearize
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.oracles import OperatorLog, assert_close, operators_of
from helpers.programs import mlp
from torch_batchrules.transforms.graphs.constant_folding import fold_constants


def residual(x):
    h = x.sin()
    h += x
    return h * h


def assigning(x):
    y, scale = torch.zeros(2, 3), torch.ones(3)
    before = x * scale
    scale.mul_(3)
    y[0] = x[0] * x[1]
    y[1, 1:] += before[0, :2]
    return y.sin() * scale


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: residual,
        lambda: assigning,
        lambda: lambda x, c=torch.randn(3): torch.add(x, c, alpha=2).sin(),  # noqa: B008
        lambda: mlp(nn.ReLU(inplace=True), nn.BatchNorm1d(4)),
        lambda: lambda x, gru=nn.GRU(3, 4): gru(x)[0],  # noqa: B008
        lambda: lambda x, lstm=nn.LSTM(3, 4): lstm(x)[1][1],  # noqa: B008
    ],
)
def test_linearize_is_right_in_every_call(make):
    f, x = make(), torch.randn(2, 3)
    linear = linearize(f, x)[1]
    for v in torch.randn(3, 2, 3):
        assert_close(linear(v), (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6, 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_linearize_computes_values_once():
    linear = linearize(lambda x: residual(x).exp().relu_().tanh(), torch.randn(3))[1]
    assert not {"sin", "cos", "exp", "relu_", "tanh"} & set(operators_of(linear, torch.randn(3)))


@pytest.mark.parametrize("op", [torch.ops.aten.add.Scalar, torch.ops.aten.mul.Scalar])
@pytest.mark.parametrize("number", [True, 2, 0.5, 1j])
@pytest.mark.parametrize("dtype", [torch.int32, torch.half, torch.double, torch.cfloat])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_absent_tangents_beside_numbers_under_a_dispatch_mode(op, number, dtype, shape):
    absent = torch._efficientzerotensor(shape, dtype=dtype, device=torch.get_default_device())
    with OperatorLog():
        got = op(absent, number)
    torch.testing.assert_close(got.clone(), op(torch.zeros(shape, dtype=dtype), number))


def test_a_write_into_one_of_several_constant_results_does_not_last():
    constant = torch.randn(3)

    def f(tangent):
        return constant.sort()[0].add_(tangent) * 2

    folded = fold_constants(make_fx(f)(torch.randn(3)))
    for tangent in torch.randn(2, 3):
        assert_close(folded(tangent), f(tangent))


@pytest.mark.parametrize("rows", [slice(2, 4), slice(0, 4, 2)])
def test_linearize_keeps_the_point_and_the_weights_that_it_was_given(rows):
    x, weight, v = torch.randn(4, 3)[rows], torch.randn(3), torch.randn(2, 3)
    want = (x.sin() + x * x.cos()) * weight * v
    linear = linearize(lambda x: x * x.sin() * weight, x)[1]
    x.add_(1), weight.add_(1)
    assert_close(linear(v), want)


@pytest.mark.parametrize("is_made_there", [False, True])
def test_linearize_in_inference_mode(is_made_there):
    x, v = torch.randn(2, 3)
    with torch.inference_mode():
        y, linear = linearize(lambda x: x * x, x.clone() if is_made_there else x)
        assert_close((y, linear(v)), (x * x, 2 * x * v))
    assert_close(linear(v), 2 * x * v)
