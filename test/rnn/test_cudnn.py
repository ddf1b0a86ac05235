"""cuDNN modules under transforms: the routing with fake tensors, and the real thing on a GPU."""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

from helpers.oracles import OperatorLog, assert_close, loop, plain_grad, plain_jvp, plain_vjp, widen
from helpers.rnn_cases import LAYERS, sequence_loss, state_shapes, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CUDNN_MODES = {"RNN_RELU": 0, "RNN_TANH": 1, "LSTM": 2, "GRU": 3}


@pytest.fixture(
    params=list(itertools.product(LAYERS, [True, False])), ids=lambda p: f"{p[0]} bias={p[1]}"
)
def layer(request):
    kind, bias = request.param
    return LAYERS[kind](3, 4, num_layers=2, bidirectional=True, bias=bias, batch_first=True)


@pytest.mark.parametrize("map_weights", [False, True])
def test_transforms_reach_neither_cudnn_nor_storage(layer, monkeypatch, map_weights):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda t: True)
    lead = (5,) if map_weights else ()
    with FakeTensorMode(), OperatorLog() as log:
        params = {
            k: torch.empty(*lead, *p.shape, device="cuda") for k, p in layer.named_parameters()
        }

        def run(params, x):
            return functional_call(layer, params, (x,))[0]

        y = vmap(run, (0 if map_weights else None, 0))(
            params, torch.empty(5, 2, 6, 3, device="cuda")
        )
        if map_weights:
            layer.flatten_parameters()  # on the wrappers that it still holds
    assert y.is_cuda and y.shape == (5, 2, 6, 2 * (layer.proj_size or 4))
    assert log.names.count("_rnn_scan") == 4
    assert not [name for name in log.names if "cudnn" in name or "thnn" in name]


@pytest.mark.parametrize("packed", [False, True])
def test_rule_of_the_backward_operator(layer, packed):
    """The rule is a decomposition that never reads cuDNN's buffers, so it runs on CPU tensors."""
    layer.double()
    names, params = zip(*weights(layer).items(), strict=True)
    x = torch.randn(3, 4, 3).double()
    sequence = pack_padded_sequence(x, [4, 2, 2], batch_first=True)
    x = sequence.data if packed else x
    states = [torch.randn(shape).double() for shape in state_shapes(layer, (3,))]

    def forward(x, *rest):
        hx = rest[0] if len(states) == 1 else rest[:2]
        x = sequence._replace(data=x) if packed else x
        y, final = functional_call(
            layer, dict(zip(names, rest[len(states) :], strict=True)), (x, hx)
        )
        return (y.data if packed else y, *tree_leaves(final))

    def backward(*grads):
        unused = torch.empty(0)
        h, c, grad_c = states[0], *((states[1], grads[2]) if len(states) == 2 else (None, None))
        dx, dh, dc, dw = torch.ops.aten._cudnn_rnn_backward(
            x, params, len(params) // 4, unused, h, c, unused, grads[0], grads[1], grad_c,
            CUDNN_MODES[layer.mode], 4, layer.proj_size, 2, True, 0.0, True, True,
            sequence.batch_sizes.tolist() if packed else [], None, unused, [True] * 4,
        )  # fmt: skip
        return (dx, *(dh, dc)[: len(states)], *dw)

    grads = [torch.randn(2, *y.shape).double() for y in forward(x, *states, *params)]
    want = loop(lambda *gs: plain_vjp(forward, (x, *states, *params), gs))(*grads)
    assert_close(vmap(backward)(*grads), want)


def on_gpu(tree):
    return tree_map(lambda t: t.cuda(), tree)


def on_cpu(tree):
    return tree_map(lambda t: t.cpu(), tree)


@contextlib.contextmanager
def using_the_flat_buffer():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="RNN module weights are not part of single")
        yield


@needs_gpu
def test_on_a_gpu_transforms_are_right_and_leave_the_flat_buffer(layer):
    layer.double()
    x, params = torch.randn(5, 2, 6, 3).double(), tree_map(torch.clone, weights(layer))
    loss = sequence_loss(layer)
    want_grads = loop(plain_grad(loss), (None, 0))(params, x)
    want_slope = plain_jvp(lambda x: (layer(x)[0],), (x[0],), (x[1],))[0]
    want_y = layer(x[0])[0]

    layer.cuda()
    x, pointers = x.cuda(), [p.data_ptr() for p in layer.parameters()]
    assert_close(on_cpu(vmap(grad(loss), (None, 0))(on_gpu(params), x)), want_grads)
    assert_close(jvp(lambda x: layer(x)[0], (x[0],), (x[1],))[1].cpu(), want_slope)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(layer(forward_ad.make_dual(x[0], x[1]))[0]).tangent
    assert_close(slope.cpu(), want_slope)
    assert pointers == [p.data_ptr() for p in layer.parameters()]
    with using_the_flat_buffer(), OperatorLog() as log:
        assert_close(layer(x[0])[0].cpu(), want_y)
    assert "_cudnn_rnn" in log.names


@needs_gpu
def test_on_a_gpu_vmap_over_cudnns_backward(layer):
    x = torch.randn(2, 6, 3).double()
    y = layer.double()(x)[0]
    gs = torch.randn(3, *y.shape).double()
    want = loop(lambda g: torch.autograd.grad(y, list(layer.parameters()), g, retain_graph=True))(
        gs
    )
    want = widen(want)
    y_gpu = layer.cuda()(x.cuda())[0]
    got = vmap(lambda g: torch.autograd.grad(y_gpu, list(layer.parameters()), g))(gs.cuda())
    assert_close(on_cpu(got), want)


@needs_gpu
@pytest.mark.parametrize("bias", [True, False])
def test_on_a_gpu_each_parameter_is_its_own_span_of_the_flat_buffer(bias, record_property):
    layer = nn.LSTM(3, 4, num_layers=2, proj_size=2, bias=bias).cuda()
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * bias, "weight_hr"]
    assert layer._flat_weights_names == [f"{kind}_l{i}" for i in range(2) for kind in kinds]
    record_property("offsets", {name: p.storage_offset() for name, p in layer.named_parameters()})
    assert len({p.untyped_storage().data_ptr() for p in layer.parameters()}) == 1
    spans = sorted((p.storage_offset(), p.storage_offset() + p.numel()) for p in layer.parameters())
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
