import pytest
import torch
from torch import nn
from torch.func import functionalize, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian, widen
from helpers.rnn_cases import CELLS, LAYERS, module_case, sequence_loss, weights

MODULES = {**LAYERS, **{f"{kind} cell": make for kind, make in CELLS.items()}}


def dtypes(tree):
    return [t.dtype for t in tree_leaves(tree)]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_are_rounded_only_once(kind, dtype):
    layer, x = LAYERS[kind](8, 32, num_layers=2).to(dtype), torch.randn(3, 100, 8).to(dtype)
    got = vmap(lambda x: layer(x)[0])(x)
    assert got.dtype == dtype
    want = loop(lambda x: layer.double()(x)[0])(x.double())
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    "dtype,tol", [(torch.bfloat16, 3e-2), (torch.float16, 4e-3), (torch.float32, 1e-5)]
)
@pytest.mark.parametrize("stack", ["vmap vjp", "vmap jvp"])
def test_derivatives_in_narrow_types(kind, dtype, tol, stack):
    case = module_case(MODULES[kind](2, 3), dtype=dtype).under(stack)
    assert set(dtypes(case.tested(*case.arguments()))) == {dtype}
    case.check(tol)


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("input_is_low", [False, True])
@pytest.mark.parametrize("onednn", [False, True])
def test_autocast_gives_eagers_dtypes(kind, low, input_is_low, onednn):
    module = MODULES[kind](2, 4)
    x = torch.randn(3, 5, 2).to(low if input_is_low else torch.float32)
    with torch.autocast("cpu", low), torch.backends.mkldnn.flags(enabled=onednn):
        got = vmap(module)(x)
        try:
            want = module(x[0])
        except RuntimeError:
            pytest.skip(f"oneDNN has no {low} LSTM for this processor")
    assert dtypes(got) == dtypes(want)
    assert_close(tree_map(lambda t: t[0], got), want, 3e-2)


@pytest.mark.parametrize("kind", LAYERS)
def test_gradients_under_autocast(kind):
    layer, x = LAYERS[kind](2, 4), torch.randn(3, 5, 2)
    with torch.autocast("cpu", torch.bfloat16):
        got = vmap(grad(sequence_loss(layer)), (None, 0))(weights(layer), x)
    assert set(dtypes(got)) == {torch.float32}
    want = loop(plain_grad(sequence_loss(layer)), (None, 0))(*widen((weights(layer), x)))
    assert_close(got, want, 3e-2)


@pytest.mark.parametrize("kind", MODULES)
def test_meta_tensors(kind):
    case = module_case(MODULES[kind](2, 3)).under("vmap jvp vjp")
    args = case.arguments()
    got = case.tested(*(x.to("meta") for x in args))
    assert [(t.shape, t.is_meta) for t in got] == [(t.shape, True) for t in case.oracle(*args)]


@pytest.mark.parametrize("kind", ["gru", "projected", "lstm cell"])
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx(kind, mode):
    case = module_case(MODULES[kind](2, 3)).under("vmap vjp")
    graph = make_fx(case.tested, tracing_mode=mode)(*case.arguments())
    args = case.arguments()
    assert_close(tuple(graph(*args)), case.oracle(*args))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("lengths", [None, [3, 2]])
def test_functionalize(kind, lengths):
    case = module_case(LAYERS[kind](2, 3), lengths=lengths)
    for variant in (case, case.under("vmap")):
        args = variant.arguments()
        assert_close(functionalize(variant.tested)(*args), variant.oracle(*args))


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_jacobians_of_a_cell(kind, dynamic):
    torch.compiler.reset()
    cell = CELLS[kind](3, 4).double()

    def step(x):
        return cell(x)[0] if kind == "lstm" else cell(x)

    compiled = torch.compile(
        vmap(jacrev(step)), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    for samples in (5, 6):
        x = torch.randn(samples, 3).double()
        assert_close(compiled(x), loop(plain_jacobian(step))(x))


@pytest.mark.parametrize(
    "backend,dynamic", [("aot_eager", False), ("aot_eager", True), ("inductor", False)]
)
def test_compiled_per_sample_gradients_of_a_layer(backend, dynamic):
    torch.compiler.reset()
    layer = nn.GRU(3, 4).double()

    def loss(params, x):
        y, _ = torch.gru(
            x, x.new_zeros(1, 2, 4), list(params.values()), True, 1, 0.0, False, False, False
        )
        return y.sin().sum()

    compiled = torch.compile(
        vmap(grad(loss), (None, 0)), backend=backend, fullgraph=True, dynamic=dynamic
    )
    for steps in [7, 9] if dynamic else [7]:
        args = weights(layer), torch.randn(5, steps, 2, 3).double()
        assert_close(compiled(*args), loop(plain_grad(loss), (None, 0))(*args))


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_compiling_around_a_module(allow_rnn):
    torch.compiler.reset()
    layer, x = nn.LSTM(3, 4).double(), torch.randn(5, 7, 3).double()

    def f(x):
        return layer(x)[0].sin().sum()

    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        assert_close(torch.compile(vmap(grad(f)), backend="aot_eager")(x), loop(plain_grad(f))(x))
