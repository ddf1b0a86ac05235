"""The transformer modules in eval mode, where eager takes its fast paths."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, vmap

from helpers.compiling import compiled
from helpers.oracles import loop, normal, plain_grad, plain_jacobian

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

#: For three samples of two sequences. The first has a sequence that is all padding, and the padding
#: of the last is not at the end.
PADDING = torch.tensor(
    [[[0, 0, 1, 1], [1, 1, 1, 1]], [[0, 0, 0, 1], [0, 1, 1, 1]], [[0, 1, 0, 1], [0, 0, 1, 1]]]
).bool()


def assert_same(got, want):
    torch.testing.assert_close(got, want, equal_nan=True)


def layer(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options).double().eval()


def encoder(**options):
    norm = nn.LayerNorm(4)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer(), 2, norm, **options).double().eval()


def padded(model):
    return lambda x, padding: model(x, src_key_padding_mask=padding)


@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("grad_mode", [False, True])
def test_encoder_with_padding(options, frozen, grad_mode):
    f, x = padded(encoder(**options).requires_grad_(not frozen)), normal(3, 2, 4, 4)()
    with torch.set_grad_enabled(grad_mode):
        for padding in (PADDING, PADDING * -2.0, PADDING[1]):
            dims = 0, 0 if padding.dim() == 3 else None
            padding = padding.double() if padding.is_floating_point() else padding
            assert_same(vmap(f, dims)(x, padding), loop(f, dims)(x, padding))


@torch.no_grad()
def test_what_a_padded_position_holds_reaches_no_other():
    f, x = padded(encoder()), normal(2, 2, 4, 4)().masked_fill(PADDING[:2, ..., None], torch.nan)
    got = vmap(f)(x, PADDING[:2])
    assert got.isfinite().all()
    assert_same(got, loop(f)(x, PADDING[:2]))


@torch.no_grad()
def test_turning_the_fast_path_off_is_followed(monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    f, x = padded(encoder()), normal(3, 2, 4, 4)()
    assert_same(vmap(f)(x, PADDING), loop(f)(x, PADDING))


def test_derivatives_are_those_of_the_ordinary_code():
    f, x = padded(encoder().requires_grad_(False)), normal(3, 2, 4, 4)()

    def loss(x, padding):
        return f(x, padding).sin().sum()

    assert_same(vmap(grad(loss))(x, PADDING), loop(plain_grad(loss))(x, PADDING))
    assert_same(jacfwd(loss)(x[1], PADDING[1]), plain_jacobian(loss)(x[1], PADDING[1]))
    x.requires_grad_()
    assert_same(vmap(f)(x, PADDING), loop(f)(x, PADDING))


def test_a_frozen_encoder_below_a_head_that_is_trained():
    f, x, head = padded(encoder().requires_grad_(False)), normal(3, 2, 4, 4)(), normal(4)()

    def loss(head, x, padding):
        return (f(x, padding) @ head).sin().sum()

    dims, args = (None, 0, 0), (head, x, PADDING)
    assert_same(vmap(grad(loss), dims)(*args), loop(plain_grad(loss), dims)(*args))


@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_encoder_with_padding(frozen):
    f, x = padded(encoder().requires_grad_(not frozen)), normal(3, 2, 4, 4)()
    assert_same(compiled(vmap(f))(x, PADDING), loop(f)(x, PADDING))


@pytest.mark.parametrize("argnums", [0, 1])
def test_a_compiled_gradient_takes_the_fast_path_only_where_eager_does(argnums):
    f, x, head = padded(encoder().requires_grad_(False)), normal(3, 2, 4, 4)(), normal(4)()

    def loss(head, x, padding):
        return (f(x, padding) @ head).sin().sum()

    dims, args = (None, 0, 0), (head, x, PADDING)
    got = compiled(vmap(grad(loss, argnums), dims))(*args)
    assert_same(got, vmap(grad(loss, argnums), dims)(*args))


@torch.no_grad()
def test_a_compiled_layer_and_attention_with_hidden_rows():
    model, x, mask = layer(), normal(3, 2, 4, 4)(), (torch.rand(3, 4, 4) < 0.4).double() * -3

    def f(x, mask, padding):
        return model(x, mask), model.self_attn(x, x, x, padding)[0]

    assert_same(compiled(vmap(f))(x, mask, PADDING), loop(f)(x, mask, PADDING))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="export raises for attention under vmap")
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_encoder_with_padding(strict):
    class Mapped(nn.Sequential):
        def forward(self, x, padding):
            return vmap(padded(self[0]))(x, padding)

    model, x = Mapped(encoder()), normal(3, 2, 4, 4)()
    program = torch.export.export(model, (x, PADDING), strict=strict)
    assert "suit_fused_kernels" not in program.graph_module.code
    assert_same(program.module()(x, PADDING), loop(padded(model[0]))(x, PADDING))


def test_an_ensemble():
    models, x = [encoder() for _ in range(2)], normal(2, 4, 4)()
    weights = {k: w.detach() for k, w in torch.func.stack_module_state(models)[0].items()}

    def f(weights):
        return functional_call(models[0], weights, (x,), {"src_key_padding_mask": PADDING[1]})

    assert_same(vmap(f)(weights), loop(f)(weights))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("kind", ["padding", "mask", "mask for each head", "additive", "both"])
@torch.no_grad()
def test_layer_with_rows_that_are_masked_entirely(kind, norm_first):
    model, x = layer(norm_first=norm_first), normal(3, 2, 4, 4)()
    mask = torch.rand(3, *[4] * (3 if "head" in kind else 2)) < 0.6
    mask = mask.double() * -3 if kind == "additive" else mask

    def f(x, mask, padding):
        has_padding = kind in ("padding", "both")
        return model(x, None if kind == "padding" else mask, padding if has_padding else None)

    assert_same(vmap(f)(x, mask, PADDING), loop(f)(x, mask, PADDING))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("grad_mode", [False, True])
def test_attention_with_rows_that_are_masked_entirely(need_weights, grad_mode):
    model = nn.MultiheadAttention(4, 2, batch_first=True).double().eval()
    x, mask = normal(3, 2, 4, 4)(), torch.rand(3, 4, 4, 4) < 0.4

    def f(x, mask, padding):
        return model(x, x, x, padding, need_weights, mask)[: 1 + need_weights]

    with torch.set_grad_enabled(grad_mode):
        assert_same(vmap(f)(x, mask, PADDING), loop(f)(x, mask, PADDING))


class OwnFeedForward(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return 2 * super()._ff_block(x)


def with_active_dropout():
    model = layer()
    model.dropout1.train()
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: layer(activation=nn.GELU("tanh")),
        lambda: OwnFeedForward(4, 2, 8, batch_first=True).double().eval(),
        with_active_dropout,
    ],
    ids=["approximate GELU", "subclass", "dropout"],
)
@pytest.mark.parametrize("padding", [None, PADDING[1]], ids=["no mask", "padding"])
@torch.no_grad()
def test_parts_of_a_layer_that_the_fast_path_does_not_call(make, padding):
    f, args = padded(make()), (normal(3, 2, 4, 4)(), padding)
    assert_same(vmap(f, (0, None))(*args), loop(f, (0, None))(*args))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("padding", [None, PADDING[1]], ids=["no mask", "padding"])
@torch.no_grad()
def test_two_layers_under_autocast_have_eagers_type(norm_first, padding):
    one, x = padded(layer(norm_first=norm_first).float()), normal(3, 2, 4, 4)().float()

    def f(x):
        return one(one(x, padding), padding)

    with torch.autocast("cpu"):
        torch.testing.assert_close(vmap(f)(x), loop(f)(x), atol=0.1, rtol=0.05)


def test_a_layer_with_other_parts_where_eager_has_no_fast_path():
    model, x = layer(), torch.randn(2, 3, 4).double()
    model.norm1 = model.norm2 = nn.Identity()
    with torch.no_grad():
        assert_same(vmap(model)(x), loop(model)(x))
