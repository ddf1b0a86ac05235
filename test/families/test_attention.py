"""scaled_dot_product_attention, and the modules that call it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.derivatives import tangent, with_and_without_shortcuts
from helpers.inputs import WILD
from helpers.oracles import Case, assert_close, loop, normal, operators_of, plain_grad
from helpers.table import large_and_shared, opinfos, table


def attention(**options):
    return lambda k, q, *mask: F.scaled_dot_product_attention(q, k, k.flip(-1), *mask, **options)


test_table = table(
    opinfos("scaled_dot_product_attention"),
    large_and_shared("attention", attention(), normal(2, 2, 700, 8), normal(2, 2, 3, 8)),
    large_and_shared(
        "causal attention", attention(is_causal=True), normal(2, 2, 700, 8), normal(2, 2, 3, 8)
    ),
    large_and_shared(
        "attention with masks",
        attention(),
        normal(2, 2, 200, 32),
        normal(2, 2, 2, 32),
        normal(2, 1, 1, 200),
    ),
    large_and_shared(
        "attention under a shared mask",
        lambda mask, q: F.scaled_dot_product_attention(q, q, q, mask.detach()) * mask[0, 0, 0, 0],
        *(normal(2, 1, 200, 200), normal(2, 1, 200, 2)),
    ),
)


def test_second_derivatives_of_attention_trace_with_symbolic_shapes():
    def f(x):
        return F.scaled_dot_product_attention(x, x, x).square().sum()

    def hessian_times(x, v):
        return grad(lambda x: (grad(f)(x) * v).sum())(x)

    x, v = normal(2, 3, 5, 4)(), normal(2, 3, 5, 4)()
    traced = make_fx(hessian_times, tracing_mode="symbolic")(x, v)
    assert_close(traced(x, v), hessian_times(x, v))


@WILD
@pytest.mark.parametrize("causal", [False, True])
@with_and_without_shortcuts
def test_a_masked_key_has_no_part_in_attention(causal, wild):
    q, k, v, t = torch.randn(4, 1, 2, 4, 3).double()
    mask = {"is_causal": True} if causal else {"attn_mask": torch.arange(4).expand(4, 4) < 3}

    def f(k):
        return F.scaled_dot_product_attention(q, k, v, **mask)[..., :3, :]

    want = tangent(f, k, t)
    t[..., 3, :] = wild
    assert_close(tangent(f, k, t), want)


def test_queries_of_no_samples_or_of_another_type_end_no_process():
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    q, k = torch.randn(3, 2, 2, 3, 4, device="cpu"), torch.randn(2, 2, 5, 4, device="cpu")
    mapped = vmap(lambda q: fused(q, k, k)[0])
    assert mapped(q[:0]).shape == (0, 2, 2, 3, 4)
    with pytest.raises(RuntimeError, match="expected scalar type"):
        mapped(q.bfloat16())


STACKS = ["vmap", "vmap vmap", "vmap vjp", "vjp vmap", "vmap jvp", "jvp vjp", "vjp vjp", "jvp jvp"]


def with_a_blind_row():
    mask = torch.rand(2, 1, 3, 5) < 0.6
    mask[0, 0, 1] = False
    return mask


def by_hand(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None or attn_mask.is_floating_point():
        return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ v
    weights = scores.exp() * attn_mask
    return weights / (weights.sum(-1, keepdim=True) + ~attn_mask.any(-1, keepdim=True)) @ v


@pytest.mark.parametrize("stack", [*STACKS, "vjp jvp", "vmap vjp jvp vjp"])
@pytest.mark.parametrize(
    "heads,masks,options",
    [
        (4, [], {}),
        (4, [], {"is_causal": True, "scale": 0.3}),
        (2, [], {"enable_gqa": True}),
        (4, [normal(3, 5)], {}),
        (4, [normal(1, 4, 1, 5)], {}),
        (4, [with_a_blind_row], {}),
    ],
)
def test_against_the_formula(stack, heads, masks, options):
    case = Case.of(
        lambda *args: F.scaled_dot_product_attention(*args, **options),
        *(normal(2, 4, 3, 6), normal(2, heads, 5, 6), normal(2, heads, 5, 6), *masks),
        oracle=lambda *args: by_hand(*args, **options),
    )
    for seed in range(3):
        case.under(stack, seed).check()


FUSED = "_scaled_dot_product_flash_attention_for_cpu"


def test_first_order_runs_each_fused_kernel_once():
    q, k, v = torch.randn(3, 7, 1, 2, 5, 4)
    f = vmap(grad(lambda *args: F.scaled_dot_product_attention(*args).sum(), (0, 1, 2)))
    names = operators_of(f, q, k, v)
    assert (names.count(FUSED), names.count(FUSED + "_backward"), names.count("bmm")) == (1, 1, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_lower_precision(dtype):
    makers = [normal(1, 2, 3, 4, dtype=dtype)] * 3
    Case.of(F.scaled_dot_product_attention, *makers, oracle=by_hand).under("vmap jvp vjp").check(
        0.15 if dtype == torch.bfloat16 else 1e-4
    )


def test_an_empty_batch():
    q = torch.ones(0, 1, 2, 3, 4)
    assert vmap(grad(lambda x: F.scaled_dot_product_attention(x, x, x).sum()))(q).shape == q.shape


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x, mask, src_key_padding_mask):
        return super().forward(x, x, x, src_key_padding_mask, False, mask)[0]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masks_differ", [True, False])
@pytest.mark.parametrize("kind", ["attention", "encoder"])
def test_modules_with_masks(kind, masks_differ, training):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model = (
        nn.TransformerEncoder(layer, 2)
        if kind == "encoder"
        else SelfAttention(4, 2, batch_first=True)
    )
    model.double().train(training)
    x = normal(3, 2, 5, 4)()
    padding = torch.arange(5) >= torch.randint(1, 6, (3, 2, 1))
    masks = torch.ones(3, 5, 5, dtype=torch.bool).triu(1)
    masks[1, 0, 1] = not masks_differ
    params = {name: p.detach() for name, p in model.named_parameters()}

    def run(params, x, mask, padding):
        return functional_call(model, params, (x, mask), {"src_key_padding_mask": padding})

    def loss(*args):
        return run(*args).sin().sum()

    dims, args = (None, 0, 0, 0), (params, x, masks, padding)
    assert_close(vmap(grad(loss), dims)(*args), loop(plain_grad(loss), dims)(*args))
    with torch.no_grad():
        assert_close(vmap(run, dims)(*args)[~padding], loop(run, dims)(*args)[~padding])


def test_a_row_that_is_masked_entirely_has_a_zero_second_derivative():
    x = torch.tensor([[-math.inf] * 2, [0.0, 1]]).double()
    second = torch.func.jacrev(torch.func.jacfwd(lambda s: torch.ops.aten._safe_softmax(s, -1)))(x)
    assert second[0].eq(0).all() and second.isfinite().all()


@pytest.mark.parametrize("kind", ["causal", "mask", "one row of mask"])
def test_long_attention_has_its_forward_derivatives_in_blocks(kind):
    rows = {"causal": 0, "mask": 520, "one row of mask": 1}[kind]
    x, v = normal(2, 1, 4, 520, 2)()
    mask = normal(rows, 520)() if rows else None

    def fused(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask, is_causal=not rows)

    def written_out(x):
        bias = mask if rows else torch.full((520, 520), -math.inf).triu(1)
        return (x @ x.sin().mT / math.sqrt(2) + bias).softmax(-1) @ x.cos()

    def loss(f):
        return lambda x: f(x).square().sum()

    plain = torch.autograd.functional
    assert_close(torch.func.jvp(fused, (x,), (v,)), plain.jvp(written_out, x, v))
    got = torch.func.jvp(grad(loss(fused)), (x,), (v,))[1]
    assert_close(got, plain.vhp(loss(written_out), x, v)[1])
