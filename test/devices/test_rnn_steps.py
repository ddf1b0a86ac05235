"""The scans step by step, as they run everywhere but on the CPU in float and double."""

from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only

from helpers.oracles import assert_close, widen

aten = torch.ops.aten
RELU, TANH, LSTM, GRU = range(4)
CELLS = {"relu": RELU, "tanh": TANH, "gru": GRU, "lstm": LSTM, "projected": LSTM}
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.half: 2e-2, torch.bfloat16: 1.5e-1}
VIEWS = {"select", "narrow", "slice", "as_strided", "transpose", "mT", "expand", "flatten"}

each_cell = pytest.mark.parametrize("cell", CELLS)
each_type = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
each_call = pytest.mark.parametrize("call", ["scan", "tangent", "adjoint", "hvp"])


def arguments(call, cell, dtype, steps=4, reverse=False, lead=(2, 3), hidden=37):
    """An operator, and its arguments on the CPU."""
    mode, h = CELLS[cell], 5 if cell == "projected" else hidden
    rows, width = ({LSTM: 4, GRU: n}.get(mode, 1) * hidden for n in (3, 4))

    def draw(*shape, only=True, scale=1.0):
        return (scale * torch.randn(shape)).to(dtype) if only else None

    def sequence(size, only=True):
        return draw(*lead, steps, size, only=only)

    def weight(*shape, only=True):
        return draw(lead[0], *shape, only=only, scale=0.5 * shape[-1] ** -0.5)

    w_hh, w_hr = weight(rows, h), weight(h, hidden, only=cell == "projected")
    point = sequence(width), sequence(hidden, mode in (LSTM, GRU))
    if call == "scan":
        states = draw(*lead, h), draw(*lead, hidden, only=mode == LSTM)
        weights = weight(rows, 6), w_hh, weight(rows), weight(rows), w_hr
        return aten._rnn_scan.default, [sequence(6), *states, *weights, mode, reverse]
    if call == "hvp":
        g = sequence(hidden), sequence(hidden, mode == LSTM)
        v = sequence(width), sequence(hidden, mode in (LSTM, GRU))
        return aten._rnn_cell_hvp.default, [*point, *g, *v, mode]
    u = sequence(h), sequence(hidden, mode == LSTM), sequence(width)
    u += (sequence(hidden, cell == "projected"),)
    return aten._rnn_linear_scan.default, [*u, *point, w_hh, w_hr, mode, reverse, call == "adjoint"]


def each_tensor(f, tree):
    return tree_map_only(torch.Tensor, f, tree)


def stepwise(op, args):
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


def check(op, args, device, tolerance, change=lambda t: t):
    got = stepwise(op, each_tensor(lambda t: change(t.to(device)), args))
    want = op(*each_tensor(lambda t: widen(change(t)), args))
    assert_close(each_tensor(torch.Tensor.cpu, got), want, tolerance)


@each_cell
@each_type
@each_call
def test_against_the_fused_kernels(device, cell, dtype, call):
    for reverse, steps in [(False, 4), (True, 3), (False, 1)]:
        check(*arguments(call, cell, dtype, steps, reverse), device, TOLERANCES[dtype])


@each_cell
@each_call
@pytest.mark.parametrize(
    "change",
    [
        lambda t: torch.stack([t, t + 1], -1)[..., 0].mT.contiguous().mT,
        lambda t: t[:1].expand_as(t),
        lambda t: t[..., :1].expand_as(t) / 4,
    ],
    ids=["scattered", "one group for all", "one column for all"],
)
def test_any_strides(device, cell, call, change):
    check(*arguments(call, cell, torch.float64), device, 1e-9, change)


@each_cell
@each_call
def test_an_absent_operand_is_zero(device, cell, call):
    op, args = arguments(call, cell, torch.float64)
    optional = {"scan": [5, 6], "hvp": [2, 3, 4, 5]}.get(call, [0, 1, 2, 3])
    for absent in [optional, *([i] for i in optional)]:
        check(op, [None if i in absent else x for i, x in enumerate(args)], device, 1e-10)


@pytest.mark.parametrize("cell", list(CELLS)[1:])
@each_call
def test_a_type_with_no_kernel(device, cell, call):
    """It takes the tensor operations, as does a device with none."""
    op, args = arguments(call, cell, torch.float64, reverse=True)
    got = stepwise(op, each_tensor(lambda t: t.to(device, torch.complex128), args))
    assert_close([t.real.cpu() for t in got], list(op(*args)), 1e-10)


def launches(op, args):
    """What the operator itself calls, but for views: each is one kernel on a GPU."""
    with profile(activities=[ProfilerActivity.CPU]) as run:
        stepwise(op, args)
    events = run.events()
    outermost = [e for e in events if e.cpu_parent is None or e.cpu_parent.name == op.name()]
    names = [e.name.removeprefix("aten::") for e in outermost]
    assert not {e.name for e in events} & {"aten::item", "aten::_local_scalar_dense"}
    return Counter(name for name in names if name not in VIEWS)


@each_cell
@each_type
@each_call
def test_launches_in_a_time_step(device, cell, dtype, call):
    def count(steps):
        op, args = arguments(call, cell, dtype, steps)
        return launches(op, each_tensor(lambda t: t.to(device), args))

    step = {"rnn_cell_pass": 1, "baddbmm_": 2 if cell == "projected" else 1}
    assert count(6) - count(5) == ({} if call == "hvp" else step)
    assert count(5)["rnn_cell_pass"] == (1 if call == "hvp" else 5)


@each_cell
@each_call
def test_in_a_cuda_graph(device, cell, call):
    if device != "cuda":
        pytest.skip("no GPU")
    op, args = arguments(call, cell, torch.float32)
    args = each_tensor(torch.Tensor.cuda, args)
    op(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = op(*args)
    args[0].neg_()
    graph.replay()
    assert_close(got, op(*args), 1e-5)
