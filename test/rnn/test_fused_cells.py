"""The rules of CUDA's cell operators. On the CPU they run on reference kernels registered here."""

import itertools
import random

import pytest
import torch

from helpers.oracles import Case, assert_close, loop, normal, plain_vjp

aten = torch.ops.aten


def with_bias(gates, bias):
    return gates if bias is None else gates + bias


def gru(input_gates, hidden_gates, h, input_bias=None, hidden_bias=None):
    (ir, iz, i_n) = with_bias(input_gates, input_bias).chunk(3, 1)
    (hr, hz, hn) = with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (i_n + r * hn).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, hn], 1)


def gru_backward(grad, workspace, has_bias):
    r, z, n, h, hn = workspace.chunk(5, 1)
    dn, dz = grad * (1 - z) * (1 - n * n), grad * (h - n) * z * (1 - z)
    dr = dn * hn * r * (1 - r)
    gates = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return *gates, grad * z, *(g.sum(0) if has_bias else None for g in gates)


def lstm(input_gates, hidden_gates, c, input_bias=None, hidden_bias=None):
    i, f, g, o = (with_bias(input_gates, input_bias) + with_bias(hidden_gates, hidden_bias)).chunk(
        4, 1
    )
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


def lstm_backward(grad_h, grad_c, c, new_c, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    grad_h, grad_c = (torch.zeros_like(c) if t is None else t for t in (grad_h, grad_c))
    dc = grad_c + grad_h * o * (1 - new_c.tanh() ** 2)
    gates = torch.cat(
        [
            dc * g * i * (1 - i),
            dc * c * f * (1 - f),
            dc * i * (1 - g * g),
            grad_h * new_c.tanh() * o * (1 - o),
        ],
        1,
    )
    return gates, dc * f, gates.sum(0) if has_bias else None


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_thnn_fused_gru_cell", gru, "CPU")
        library.impl("_thnn_fused_gru_cell_backward", gru_backward, "CPU")
        library.impl("_thnn_fused_lstm_cell", lstm, "CPU")
        library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_backward, "CPU")
        yield request.param


@pytest.fixture(params=list(itertools.product(["gru", "lstm"], ["bias", "no bias"])), ids=" ".join)
def case(request, device):
    kind, bias = request.param
    op, reference, gates = {
        "gru": (aten._thnn_fused_gru_cell, gru, 9),
        "lstm": (aten._thnn_fused_lstm_cell, lstm, 12),
    }[kind]
    shapes = [(2, gates), (2, gates), (2, 3)] + [(gates,)] * 2 * (bias == "bias")
    return Case.of(
        lambda *args: tuple(y.cpu() for y in op(*(x.to(device) for x in args))[:-1]),
        *(normal(*shape) for shape in shapes),
        oracle=lambda *args: reference(*args)[:-1],
    )


def test_every_subset_of_arguments(case):
    positions = range(len(case.makers))
    for size in positions:
        for mapped in itertools.combinations(positions, size + 1):
            case.vmap(random.Random(sum(mapped)), mapped, size=2).check()


@pytest.mark.parametrize("stack", ["vmap vjp", "vmap vmap vjp", "vjp vmap", "vmap vjp vjp"])
def test_the_differentiable_backward(case, stack):
    for seed in range(4):
        case.under(stack, seed).check()


@pytest.mark.parametrize(
    "outputs", [slice(None), slice(1), slice(-1, None)], ids=["all", "first", "last"]
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_fused_backward_gives_each_sample_its_bias_gradient(case, outputs, create_graph):
    args = [x.requires_grad_() for x in case.arguments()]
    ys = case.tested(*args)[outputs]
    cotangents = [torch.randn(3, *y.shape).double() for y in ys]
    want = loop(lambda *gs: plain_vjp(lambda *xs: case.oracle(*xs)[outputs], args, gs))(*cotangents)

    def backward(*gs, **options):
        return torch.autograd.grad(
            ys, args, gs, retain_graph=True, create_graph=create_graph, **options
        )

    assert_close(torch.func.vmap(backward)(*cotangents), want)
    assert_close(backward(*cotangents, is_grads_batched=True), want)
