"""What only a real GPU shows: its attention kernels, TF32, CUDA graphs, streams and NCCL."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from helpers import clipping, sparsity
from helpers.compiling import compiled
from helpers.oracles import loop, plain_grad, plain_jacobian, widen
from torch_batchrules import clipped_grad, laplacian, sparse_jacobian

BACKENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]


@pytest.fixture(autouse=True)
def on_a_gpu(device):
    if device != "cuda":
        pytest.skip("no GPU")


def assert_near(got, want, tolerance):
    """Compares trees by the norm of their difference, which suits half precision."""
    error = clipping.norm_of(tree_map(torch.sub, widen(got), widen(want)))
    assert error <= tolerance * clipping.norm_of(want)


def using(backend):
    return sdpa_kernel(getattr(SDPBackend, backend)) if backend else contextlib.nullcontext()


def attention_or_skip(backend, *operands, **options):
    def attend(q, k, v, mask=None):
        with using(backend):
            return F.scaled_dot_product_attention(q, k, v, mask, **options)

    try:
        attend(*operands)
    except RuntimeError:
        pytest.skip("the GPU has no such kernel for these operands")
    return attend


#: The heads of the keys, both lengths, the width of a head, the mask's shape, and the options.
ATTENTIONS = {
    "causal": (4, 33, 33, 64, None, {"is_causal": True}),
    "grouped": (2, 17, 40, 128, None, {"enable_gqa": True}),
    "one query": (4, 1, 7, 8, None, {"scale": 0.3}),
    "odd width": (4, 9, 9, 20, None, {}),
    "padding": (4, 13, 13, 32, (1, 1, 1, 13), {}),
    "mask of each head": (4, 5, 24, 40, (1, 4, 5, 24), {}),
}


@pytest.mark.parametrize("mapped", ["all", "queries", "keys"])
@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("backend", [*BACKENDS, None])
def test_per_sample_gradients_of_attention(device, backend, name, mapped):
    heads, queries, keys, width, mask, options = ATTENTIONS[name]
    shapes = (queries, 4), (keys, heads), (keys, heads)
    # A model's projections leave the heads interleaved.
    operands = [torch.randn(3, 1, *s, width, device=device).half().transpose(2, 3) for s in shapes]
    dims = {"all": [0, 0, 0], "queries": [0, None, None], "keys": [None, 0, 0]}[mapped]
    if mask:
        operands.append(
            torch.rand(3, *mask, device=device).index_fill(-1, torch.tensor(0).to(device), 1) > 0.3
        )
        dims.append(dims[1])
    attend = attention_or_skip(backend, *(x[0] for x in operands), **options)
    operands = [x if dim == 0 else x[0] for x, dim in zip(operands, dims, strict=True)]
    exact = functools.partial(F.scaled_dot_product_attention, **options)

    def gradients(derivative, f):
        return lambda *args: derivative(lambda qkv: f(*qkv, *args[3:]).sin().sum())(args[:3])

    want = loop(gradients(plain_grad, exact), tuple(dims))(*widen(operands))
    assert_near(vmap(gradients(grad, attend), tuple(dims))(*operands), want, 1e-2)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_jacobian_of_attention(device, backend, dtype):
    q, k, v = torch.randn(3, 2, 2, 3, 8, device=device, dtype=dtype)
    attend = attention_or_skip(backend, q, k, v)
    want = plain_jacobian(F.scaled_dot_product_attention)(*widen((q, k, v)))
    assert_near(jacrev(attend)(q, k, v), want, 1e-2)
    assert_near(
        torch.autograd.functional.jacobian(lambda q: attend(q, k, v), q, vectorize=True), want, 1e-2
    )


@pytest.mark.parametrize("how", ["inside", "outside", "checkpoint", "shared"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_attentions_backward_has_the_dropout_mask_of_its_forward(device, backend, how):
    """With the identity for values, the result is the weights, and its zeros are the mask."""
    q = torch.randn(3, 2, 2, 64, 64, device=device).half() / 4
    v = torch.eye(64, device=device).half().expand_as(q).contiguous()
    attend = attention_or_skip(backend, q[0], q[0], v[0], dropout_p=0.5)
    if how == "checkpoint":
        attend = functools.partial(checkpoint, attend, use_reentrant=False)

    def both_ways(one_q, one_v):
        one_q, one_v = (q[0], v[0]) if how == "shared" else (one_q, one_v)
        weights, pull_back = vjp(lambda v: attend(one_q, one_q, v), one_v)
        return weights, pull_back(v[0])[0]

    if how == "outside":
        weights = vmap(attend, randomness="different")(q, q, v.requires_grad_())
        (gradient,) = torch.autograd.grad(weights, v, v.detach())
    else:
        weights, gradient = vmap(both_ways, randomness="different")(q, v)
    masks = weights.eq(0).flatten(0, 2)
    assert len(masks.unique(dim=0)) == len(masks) and 0.48 < masks.float().mean() < 0.52
    assert_near(gradient, weights.mT, 1e-2)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


#: Each is wide enough for the tensor cores. It gives a model, and the shape of a sample.
MODELS = {
    "linear": lambda: (nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)), (8, 64)),
    "long": lambda: (nn.Linear(32, 32), (256, 32)),
    "conv": lambda: (
        nn.Sequential(nn.Conv2d(16, 32, 3), nn.GroupNorm(4, 32), nn.Conv2d(32, 128, 3, 4)),
        (1, 16, 16, 16),
    ),
    "lstm": lambda: (nn.LSTM(32, 64), (6, 1, 32)),
    "gru": lambda: (nn.GRU(32, 64, bidirectional=True), (6, 1, 32)),
    "transformer": lambda: (nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu"), (8, 1, 64)),
}


def problem(name, device):
    model, shape = MODELS[name]()
    loss, weights, batch = clipping.of_module(model.to(device), *shape)
    return loss, weights, batch.to(device)


def in_double(loss, bound, weights, batch):
    with torch.backends.cudnn.flags(enabled=False):
        return clipping.clipped_by_loop(loss, bound, *widen((weights, batch)))[0]


@pytest.mark.parametrize("how", ["tf32", "autocast", "tf32 compiled", "autocast compiled"])
@pytest.mark.parametrize("name", MODELS)
def test_the_bound_holds_on_tensor_cores(device, tf32, name, how):
    loss, weights, batch = problem(name, device)
    step = clipped_grad(loss, 0.01)
    step = compiled(step, "inductor", fullgraph=False) if "compiled" in how else step
    with torch.autocast(device, torch.bfloat16, enabled="autocast" in how):
        total = step(weights, batch)
        alone = [step(weights, batch, sample_mask=m) for m in torch.eye(5, device=device).bool()]
    assert_near(total, in_double(loss, 0.01, weights, batch), 5e-2)
    assert [float(clipping.norm_of(t)) for t in alone] == pytest.approx([0.01] * 5, rel=1e-5)


def slater(x, w):
    return torch.linalg.slogdet((x @ w).tanh()).logabsdet


def call_of(name, device):
    """Returns a function of one batch, and such a batch."""
    transform, _, model = name.partition(" of ")
    if transform == "laplacian":
        w = torch.randn(3, 4, device=device)
        f = slater if model == "slater" else lambda x, w: (x @ w * 0.7 / 3).tanh().square().sum()
        return vmap(laplacian(lambda x: f(x, w))), torch.randn(5, 4, 3, device=device)
    if transform == "sparse jacobian":
        jacobian = sparse_jacobian(sparsity.chain)
        return lambda x: jacobian(x).values(), torch.randn(9, device=device)
    loss, weights, batch = problem(model, device)
    step = clipped_grad(loss, 0.01) if transform == "clipping" else vmap(grad(loss), (None, 0))
    return functools.partial(step, weights), batch


CALLS = [f"{how} of {name}" for how in ("gradients", "clipping") for name in MODELS]
CALLS += ["laplacian of mlp", "laplacian of slater", "sparse jacobian"]


@pytest.mark.parametrize("name", CALLS)
def test_a_captured_call_follows_its_input(device, name):
    f, x = call_of(name, device)
    for _ in range(3):
        f(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = f(x)
    x.normal_()
    graph.replay()
    assert_near(got, f(x), 1e-3)


@pytest.mark.parametrize(
    "name", [c for c in CALLS if not c.endswith(("long", "gru", "transformer"))]
)
def test_the_compilers_cuda_graphs(device, name):
    f, x = call_of(name, device)
    fast = compiled(f, "inductor", fullgraph=False, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn_like(x)
        assert_near(fast(x), f(x), 5e-3)


@pytest.mark.parametrize("name", CALLS)
def test_on_another_stream(device, name):
    f, x = call_of(name, device)
    want, late = f(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on the default stream would not wait for this, and would read the zeros.
        torch.cuda._sleep(200_000_000)
        got = f(late.copy_(x))
    torch.cuda.synchronize()
    assert_near(got, want, 1e-3)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_clipping_over_nccl(device, tmp_path, wrapper):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    model, shape = MODELS["linear"]()
    loss, weights, batch = clipping.of_module(model.to(device), *shape)
    want = in_double(loss, 0.01, weights, batch := batch.to(device))
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = (
            fully_shard(model) if wrapper == "FSDP2" else nn.parallel.DistributedDataParallel(model)
        )
        step = clipped_grad(lambda w, x: functional_call(model, w, x).sin().sum(), 0.01)
        got = tree_leaves(step(dict(model.named_parameters()), batch))
        got = [t.full_tensor() for t in got] if wrapper == "FSDP2" else got
    finally:
        distributed.destroy_process_group()
    assert_near(got, tree_leaves(want), 1e-4)


TEXT = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "mixtral", "vit", "resnet"])
def test_models_of_transformers(device, kind, precision, monkeypatch):
    transformers = pytest.importorskip("transformers")
    # By default a convolution rounds to TF32, which can move the maximum of a pooling window.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    if kind in ("vit", "resnet"):
        sizes = {"image_size": 32, "depths": [1, 1], "hidden_sizes": [32, 64], "hidden_act": "silu"}
        config = transformers.AutoConfig.for_model(kind, **TEXT, **sizes)
        calls = {"pixel_values": torch.randn(4, 1, 3, 32, 32, device=device, dtype=dtype)}
    else:
        config = transformers.AutoConfig.for_model(kind, **TEXT)
        mask = (torch.arange(19) < torch.tensor([7, 19, 12, 19])[:, None, None]).long().to(device)
        calls = {"input_ids": torch.randint_like(mask, 3, 99), "attention_mask": mask}
    model = transformers.AutoModel.from_config(config).to(device, dtype).eval()
    weights = clipping.weights_of(model)

    def loss(weights, call):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            return functional_call(model, weights, (), call)[0].float().sin().mean()

    tolerance = 5e-3 if precision == "float32" else 5e-2
    want = loop(plain_grad(loss), (None, 0))(weights, calls)
    assert_near(vmap(grad(loss), (None, 0))(weights, calls), want, tolerance)
    want = clipping.clipped_by_loop(loss, 1e-3, weights, calls)[0]
    assert_near(clipped_grad(loss, 1e-3)(weights, calls), want, tolerance)
    # With dropout there is no oracle, but one sample's clipped gradient has the bound's length.
    model.train(kind != "resnet")
    step = clipped_grad(loss, 1e-3, randomness="different")
    alone = step(weights, calls, sample_mask=torch.arange(4, device=device) == 2)
    assert float(clipping.norm_of(alone)) == pytest.approx(1e-3, rel=1e-5)
