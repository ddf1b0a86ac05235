"""Other people's models, unmodified, under each transform."""

import functools

import diffusers
import peft
import pytest
import torch
import torch_geometric.nn
import transformers
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map
from torchdiffeq import odeint

from helpers.clipping import clipped_by_loop, weights_of
from helpers.oracles import assert_close, loop, plain_grad
from helpers.programs import fallback_on
from torch_batchrules import clipped_grad

SMALL = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
TEXT = {
    "albert": {"embedding_size": 8},
    "bart": {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1},
    "bert": {},
    "bloom": {},
    "deberta-v2": {},
    "distilbert": {"hidden_dim": 16},
    "gemma2": {"head_dim": 8},
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "mixtral": {"num_local_experts": 3},
    "mpnet": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "qwen3": {"head_dim": 8},
    "roberta": {},
    "t5": {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1},
}


def text(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **TEXT[kind])
    mask = (torch.arange(5) < torch.tensor([3, 5, 2, 5])[:, None, None]).long()
    calls = {"input_ids": torch.randint(3, 20, mask.shape), "attention_mask": mask}
    if config.is_encoder_decoder:
        calls["decoder_input_ids"] = torch.randint(3, 20, (4, 1, 3))
    return transformers.AutoModel.from_config(config), calls


def adapter():
    model, calls = text("bert")
    config = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    return peft.get_peft_model(model, config), calls


def denoiser():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(
        block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    return model, {"sample": torch.randn(4, 1, 3, 4, 4), "timestep": torch.randint(99, (4,))}


def graph(kind):
    model = getattr(torch_geometric.nn, kind)(3, 4, 2, act="tanh")
    return model, {"x": torch.randn(4, 5, 3), "edge_index": torch.randint(5, (4, 2, 7))}


class Solution(torch.nn.Linear):
    def forward(self, start):
        field = super().forward
        return odeint(
            lambda t, y: field(y).sin(), start, torch.tensor([0, 0.5]), method=self.method
        )


def flow(method):
    model = Solution(2, 2)
    model.method = method
    return model.double(), {"start": torch.randn(4, 2).double()}


MODELS = {
    **{kind: functools.partial(text, kind) for kind in TEXT},
    **{kind: functools.partial(graph, kind) for kind in ("GAT", "GCN", "GIN")},
    **{method: functools.partial(flow, method) for method in ("midpoint", "dopri5")},
    "lora": adapter,
    "unet": denoiser,
}


@pytest.mark.parametrize("transform", ["per sample", "ensemble", "jvp", "hvp"])
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_model(build, transform, request):
    model, calls = build()
    weights = {name: p.detach() for name, p in model.eval().named_parameters() if p.requires_grad}
    call, along = (
        tree_map(lambda t: t[0], calls),
        tree_map(lambda w: torch.randn_like(w) / 50, weights),
    )

    def loss(state, call):
        return tree_leaves(functional_call(model, state, (), call))[0].sin().mean()

    def slope(state):
        return sum((g * along[name]).sum() for name, g in plain_grad(loss)(state, call).items())

    with fallback_on(quiet="dopri5" in request.node.name or "GAT" in request.node.name):
        if transform == "per sample":
            got, want = (
                over(d(loss), (None, 0))(weights, calls)
                for over, d in [(vmap, grad), (loop, plain_grad)]
            )
        elif transform == "ensemble":
            state = stack_module_state([build()[0].eval() for _ in range(2)])
            got, want = (over(loss, (0, None))(state, call) for over in (vmap, loop))
        elif transform == "jvp":
            got, want = jvp(lambda w: loss(w, call), (weights,), (along,))[1], slope(weights)
        else:
            got = jvp(grad(lambda w: loss(w, call)), (weights,), (along,))[1]
            with sdpa_kernel(SDPBackend.MATH):
                want = plain_grad(slope)(weights)
    assert_close(got, want, 2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_clipping(name):
    model, calls = MODELS[name]()
    weights = weights_of(model.eval())

    def loss(state, call):
        return tree_leaves(functional_call(model, state, (), call))[0].sin().mean()

    bound = float(clipped_by_loop(loss, 1, weights, calls)[1].median())
    with fallback_on(quiet=name in ("dopri5", "GAT")):
        got = clipped_grad(loss, bound)(weights, calls)
    assert_close(got, clipped_by_loop(loss, bound, weights, calls)[0], 2e-4)
