"""Graphs that were recorded outside any transform, and torch.autograd.forward_ad."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import vmap

from helpers.oracles import assert_close, loop, plain_jvp, plain_vjp, widen
from helpers.rnn_cases import CELLS, LAYERS, module_case

# float32 sends an LSTM to oneDNN, where torch has it.
CASES = {
    **{
        f"{kind}{label}": lambda make=make, options=options, extra=extra: module_case(
            make(2, 3, **options), dtype=torch.float32, **extra
        )
        for kind, make in LAYERS.items()
        for label, options, extra in [
            ("", {"num_layers": 2, "bidirectional": True, "batch_first": True}, {}),
            (" without bias", {"bias": False}, {"rows": (), "state": False}),
            (" packed", {"bidirectional": True}, {"rows": (3,), "lengths": [1, 3, 2]}),
        ]
    },
    **{
        f"{kind} cell": lambda make=make: module_case(make(2, 3), dtype=torch.float32)
        for kind, make in CELLS.items()
    },
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


@pytest.mark.parametrize("how", ["vmap", "is_grads_batched"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "outputs", [slice(None), slice(1), slice(-1, None)], ids=["all", "first", "last"]
)
def test_many_backward_passes_at_once(case, how, create_graph, outputs):
    args = [x.requires_grad_() for x in case.arguments()]
    ys = case.tested(*args)[outputs]
    cotangents = [torch.randn(3, *y.shape) for y in ys]

    def backward(*gs, **options):
        return torch.autograd.grad(ys, args, gs, create_graph=create_graph, **options)

    got = (
        vmap(backward)(*cotangents)
        if how == "vmap"
        else backward(*cotangents, is_grads_batched=True)
    )

    def reference(*gs):
        return plain_vjp(lambda *xs: case.oracle(*xs)[outputs], widen(args), gs)

    assert_close(got, loop(reference)(*widen(cotangents)), 1e-4)


def test_vectorised_jacobian_and_hessian_of_autograd_functional():
    layer, x = LAYERS["lstm"](2, 3), torch.randn(3, 2, 2)
    for derivative, f in [
        (torch.autograd.functional.jacobian, lambda x: layer(x)[0]),
        (torch.autograd.functional.hessian, lambda x: layer(x)[0].sum()),
    ]:
        layer.float()
        got = derivative(f, x, vectorize=True)
        layer.double()
        assert_close(got, derivative(f, x.double()), 1e-5)


@pytest.mark.parametrize("stack", ["vmap", "vjp", "jvp", "vjp vjp"])
def test_is_grads_batched_through_a_transform(case, stack):
    case = case.under(stack)
    args = [x.requires_grad_() for x in case.arguments()]
    ys = case.tested(*args)
    cotangents = [torch.randn(3, *y.shape) for y in ys]

    def backward(*gs, **options):
        found = torch.autograd.grad(ys, args, gs, retain_graph=True, allow_unused=True, **options)
        return [g for g in found if g is not None]

    assert_close(backward(*cotangents, is_grads_batched=True), loop(backward)(*cotangents), 1e-4)


@pytest.mark.parametrize("dual", [0, -1], ids=["input", "parameter"])
def test_forward_ad(case, dual):
    args = case.arguments()
    tangents = [torch.zeros_like(x) for x in args]
    tangents[dual].normal_()
    with forward_ad.dual_level():
        duals = list(args)
        duals[dual] = forward_ad.make_dual(args[dual], tangents[dual])
        got = [forward_ad.unpack_dual(y) for y in case.tested(*duals)]
    assert_close(tuple(y.primal for y in got), case.oracle(*widen(args)), 1e-5)
    slopes = tuple(torch.zeros_like(y) if t is None else t for y, t in got)
    assert_close(slopes, plain_jvp(case.oracle, widen(args), widen(tangents)), 1e-4)
