"""The fused CPU kernels, and the private operators called directly."""

import pytest
import torch
from torch.func import jacfwd, jacrev, vmap

from helpers.oracles import assert_close, rerun_for_instruction_set
from helpers.rnn_cases import LAYERS, module_case

RELU, TANH, LSTM, GRU = range(4)


@pytest.fixture(params=[1, 2], ids=lambda n: f"{n} threads")
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype,tol", [(torch.float32, 2e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize("hidden,rows", [(2, 1), (7, 5), (16, 6), (19, 13), (37, 101)])
def test_sizes(threads, kind, dtype, tol, hidden, rows):
    case = module_case(
        LAYERS[kind](3, hidden, bidirectional=True), steps=4, rows=(rows,), dtype=dtype
    )
    for seed, stack in enumerate(["vmap", "vmap vjp", "vmap jvp", "vjp vjp", "jvp vjp"]):
        case.under(stack, seed).check(tol * max(1, rows / 10))


@pytest.mark.parametrize("mode,function", [(TANH, torch.tanh), (LSTM, torch.sigmoid)])
def test_activations_are_accurate_over_the_whole_range(mode, function):
    x = torch.cat([torch.logspace(-30, 1.9, 4000), torch.tensor([0, 1e30, float("inf")])])
    x = torch.cat([x, -x, torch.tensor([float("nan")])])
    inputs, h0 = x.view(1, -1, 1, 1), torch.zeros(1, len(x), 1)
    if mode == TANH:
        w = torch.ones(1, 1, 1)
        got = torch.ops.aten._rnn_scan(inputs, h0, None, w, 0 * w, None, None, None, mode, False)[0]
    else:
        # With g = 0 and c0 = 1, the new cell state is the forget gate.
        gates = torch.zeros(1, len(x), 1, 4)
        gates[0, :, 0, 1] = x
        ones = torch.ones_like(inputs)
        got = torch.ops.aten._rnn_linear_scan(
            None,
            ones.repeat(1, 1, 2, 1),
            None,
            None,
            gates.repeat(1, 1, 2, 1),
            ones.repeat(1, 1, 2, 1),
            torch.zeros(1, 4, 1),
            None,
            mode,
            False,
            False,
        )
        got = got[1][:, :, 1] - 1
    tolerance = {"rtol": 4e-7, "atol": 1e-38 if mode == TANH else 1.2e-7}
    torch.testing.assert_close(
        got.flatten().double(), function(x.double()), equal_nan=True, **tolerance
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_results_are_the_same_every_time(threads, kind):
    case = module_case(LAYERS[kind](3, 40), steps=20, rows=(30,), dtype=torch.float32).under(
        "vmap vjp"
    )
    args = case.arguments()
    assert_close(case.tested(*args), case.tested(*args), 0)


@pytest.mark.parametrize("capability", ["default", "avx2", "avx512"])
def test_each_instruction_set(capability):
    rerun_for_instruction_set(capability, __file__, "test_sizes or test_activations")


def scan_arguments(mode, projected=False):
    gates, h = {LSTM: 4, GRU: 3}.get(mode, 1) * 5, 2 if projected else 5
    return {
        "input": torch.randn(2, 3, 4, 6),
        "h0": torch.randn(2, 3, h),
        "c0": torch.randn(2, 3, 5) if mode == LSTM else None,
        "w_ih": torch.randn(2, gates, 6),
        "w_hh": torch.randn(2, gates, h),
        "b_ih": torch.randn(2, gates),
        "b_hh": torch.randn(2, gates),
        "w_hr": torch.randn(2, h, 5) if projected else None,
        "mode": mode,
        "reverse": False,
    }


def linear_scan_arguments(mode, projected=False):
    forward = scan_arguments(mode, projected)
    h, c, gates, out = torch.ops.aten._rnn_scan(**forward)
    return {
        "u_h": h,
        "u_c": c if mode == LSTM else None,
        "u_gates": gates,
        "u_out": out if projected else None,
        "gates": gates,
        "carry": {LSTM: c, GRU: h}.get(mode),
        **{name: forward[name] for name in ("w_hh", "w_hr", "mode", "reverse")},
        "transpose": True,
    }


def cell_hvp_arguments(mode, projected=False):
    point = linear_scan_arguments(mode, projected)
    gates, carry = point["gates"], point["carry"]
    return {
        "gates": gates,
        "carry": carry,
        "g_out": torch.randn(2, 3, 4, 5),
        "g_c": torch.randn(2, 3, 4, 5) if mode == LSTM else None,
        "v_gates": torch.randn_like(gates),
        "v_carry": None if carry is None else torch.randn_like(carry),
        "mode": mode,
    }


@pytest.fixture(
    params=[
        ("_rnn_scan", scan_arguments),
        ("_rnn_linear_scan", linear_scan_arguments),
        ("_rnn_cell_hvp", cell_hvp_arguments),
    ],
    ids=lambda p: p[0],
)
def operator(request):
    return getattr(torch.ops.aten, request.param[0]), request.param[1]


CELL_KINDS = [(TANH, False), (GRU, False), (LSTM, False), (LSTM, True)]


@pytest.mark.parametrize("mode,projected", CELL_KINDS)
def test_operators_refuse_every_misfit(operator, mode, projected):
    op, make = operator
    good = make(mode, projected)
    for name, t in good.items():
        if isinstance(t, torch.Tensor):
            misfits = [t[0], t[None], t.double(), t.to_sparse(), t.to("meta")]
            misfits += [t.narrow(dim, 1, t.size(dim) - 1) for dim in range(t.dim())]
            if name == "input":
                del misfits[-2]  # fewer steps are no misfit
            for misfit in misfits:
                with pytest.raises((RuntimeError, NotImplementedError)):
                    op(**good | {name: misfit})
    for wrong in [{"mode": 4}, {"mode": -1}, {"mode": {LSTM: GRU, GRU: TANH}.get(mode, LSTM)}]:
        with pytest.raises(RuntimeError):
            op(**good | wrong)


@pytest.mark.parametrize("mode,projected", CELL_KINDS)
def test_operators_take_any_strides(operator, mode, projected):
    op, make = operator
    good = make(mode, projected)

    def scattered(t):
        return torch.stack([t, t + 1], -1)[..., 0].mT.contiguous().mT if torch.is_tensor(t) else t

    assert_close(op(**{name: scattered(t) for name, t in good.items()}), op(**good), 1e-3)


@pytest.mark.parametrize("mode,projected", CELL_KINDS)
@pytest.mark.parametrize("flag", [False, True])
def test_operators_against_finite_differences(operator, mode, projected, flag):
    op, make = operator
    good = make(mode, projected)
    good |= {name: flag for name in ("reverse", "transpose") if name in good}
    names = [name for name, t in good.items() if torch.is_tensor(t)]
    inputs = [(0.3 * good[name]).double().requires_grad_() for name in names]

    def f(*tensors):
        return tuple(t for t in op(**good | dict(zip(names, tensors, strict=True))) if t.numel())

    assert torch.autograd.gradcheck(f, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, inputs, fast_mode=True, check_fwd_over_rev=True)


def test_weight_gradients_of_integers_are_refused():
    with pytest.raises(RuntimeError, match="floating point or complex"):
        torch.ops.aten._rnn_weight_grad(*torch.ones(2, 1, 3, 4, dtype=torch.int64))


def test_a_mapped_operator_checks_logical_ranks():
    good = scan_arguments(GRU)
    with pytest.raises(RuntimeError, match="4-D sequence, but got 3-D"):
        vmap(lambda x: torch.ops.aten._rnn_scan(**good | {"input": x}))(good["input"])


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_directions_that_share_a_wide_batch(threads, kind, jacobian):
    layer, x = LAYERS[kind](3, 5).double(), torch.randn(4, 13, 3).double()

    def f(gains):
        return layer(x * gains)[0].sum((0, 1))

    gains = torch.randn(3).double()
    assert_close(jacobian(f)(gains), torch.autograd.functional.jacobian(f, gains))
