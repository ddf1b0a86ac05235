"""linearize, and arguments and results that the transforms' own code must take."""

import pytest
import torch
from torch import nn
from torch.func import grad, jacfwd, jacrev, jvp, linearize, vjp, vmap

from helpers.oracles import OperatorLog, assert_close, normal, operators_of, plain_jacobian
from helpers.programs import Counted, check, mlp, two_orders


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


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
@pytest.mark.parametrize("argnums", [0, (2, 0)])
def test_jacfwd_in_chunks(chunk_size, argnums):
    def f(a, n, b):
        return {"y": a["x"].cumsum(0).sin() * b.sum() * n, "z": b * a["s"]}, {"n": n, "b": b}

    args = {"x": torch.randn(3), "s": torch.randn(())}, 2, torch.randn(2, 2)
    got, aux = jacfwd(f, argnums, has_aux=True, chunk_size=chunk_size)(*args)
    assert_close(got, jacrev(lambda *args: f(*args)[0], argnums)(*args))
    assert aux["n"] == 2 and torch.equal(aux["b"], args[2])


def test_a_jacobian_with_no_elements():
    x, none = torch.randn(3), torch.randn(0)
    for transform in (jacrev, jacfwd):
        assert transform(lambda x: x[:0])(x).shape == (0, 3)
        assert transform(lambda e: x + e.sum())(none).shape == (3, 0)


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_only_what_is_differentiated_must_be_real(transform):
    def f(x, response):
        return (torch.fft.fft(x) * response).abs()

    x, response = torch.randn(4), torch.randn(4, dtype=torch.complex128)
    assert_close(transform(f)(x, response), plain_jacobian(f)(x, response))
    with pytest.raises(RuntimeError, match="Expected all inputs to be real"):
        transform(f, 1)(x, response)


def test_aux_may_hold_anything():
    def f(x):
        return x.sin().sum(), {"steps": 4, "state": None, "names": ["a"]}

    x = torch.randn(3)
    results = [transform(f, has_aux=True)(x) for transform in (grad, jacrev, jacfwd)]
    results += [vjp(f, x, has_aux=True), jvp(f, (x,), (x,), has_aux=True)]
    assert all(result[-1] == f(x)[1] for result in results)


@pytest.mark.parametrize(
    "argnums,complaint", [(0.0, "int or Tuple"), ((0, 0), "unique"), ((), "non-empty"), (2, "only")]
)
def test_jacfwd_names_what_is_wrong_with_argnums(argnums, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        jacfwd(torch.mul, argnums)(torch.ones(2), torch.ones(2))


def test_chunks_of_vmap_with_an_unmapped_result():
    x, scale = torch.randn(5, 3), torch.randn(3)
    got = vmap(lambda x: (x * scale, scale.exp()), out_dims=(1, None), chunk_size=2)(x)
    assert_close(got, ((x * scale).T, scale.exp()))


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_numpy_and_lists_of_what_has_no_derivative(transform):
    constant, x = torch.tensor([2.0]), torch.randn(3)

    def f(x):
        return x * x.detach().numpy().max() * constant.numpy()[0] * x.sign().tolist()[0]

    assert_close(transform(f)(x), plain_jacobian(f)(x))
    with pytest.raises(RuntimeError, match=r"detach\(\)\.numpy\(\)"):
        transform(lambda x: x * (2 * x).numpy().max())(x)


def test_the_tangent_of_group_norm_with_its_channels_last():
    def f(x):
        return torch.nn.functional.group_norm(x.permute(0, 3, 1, 2), 2)

    x, v = torch.randn(2, 2, 3, 3, 4)
    assert_close(jvp(f, (x,), (v,))[1], (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6, 1e-6)


def tangent_of(f):
    return lambda x, v, w: linearize(lambda x: f(x, w), x)[1](v)


@two_orders
@pytest.mark.parametrize("inner", [lambda f: f, jacrev], ids=["plain", "of a gradient"])
def test_linearize_inside_a_transform(stack, inner):
    def f(x, w):
        return residual(x * w).sum()

    def oracle(x, v, w):
        return plain_jacobian(f if inner(f) is f else plain_jacobian(f))(x, w) @ v

    check(stack, tangent_of(inner(f)), *[normal(3)] * 3, oracle=oracle)


def test_it_runs_the_function_once_there():
    def loss(x):
        y, push = linearize(noisy, x)
        return (vmap(push)(torch.eye(8)).sum(0) * x - 2 * y).abs().sum()

    noisy = Counted(lambda x: nn.functional.dropout(x * x))
    assert_close(torch.func.grad_and_value(loss)(torch.randn(8))[1], torch.zeros(()))
    assert noisy.calls == 1


def test_it_refuses_what_it_cannot_follow_there():
    x = torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="through no_grad"):
        vmap(tangent_of(torch.no_grad()(torch.mul)))(x, x, x)
    with pytest.raises(RuntimeError, match="doesn't match the shape"):
        vmap(tangent_of(torch.mul))(x, x[:, 0], x)


def test_nor_can_it_follow_a_jvp_that_turns_gradients_off():
    class Twice(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(torch.no_grad()(lambda ctx, t: 2 * t))

    x = torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="through no_grad"):
        vmap(tangent_of(lambda x, w: Twice.apply(x) + x))(x, x, x)
