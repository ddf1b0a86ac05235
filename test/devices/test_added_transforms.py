"""clipped_grad, laplacian, sparse Jacobians and loops on the device, against plain autograd.

The device is not torch's default here, as in most programs. So a tensor that our code makes without
naming a device lands on the CPU, and fails the test.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.utils._pytree import tree_map

from helpers import clipping, loops, sparsity
from helpers.compiling import compiled, without_inductor
from helpers.laplacians import dense_laplacian
from helpers.oracles import assert_close, loop, plain_grad
from torch_batchrules import (
    clipped_grad,
    laplacian,
    laplacian_grad_and_value,
    sparse_hessian,
    sparse_jacobian,
)
from torch_batchrules.transforms.core.modes import without_function_modes
from torch_batchrules.transforms.graphs.loops import lowering


@pytest.fixture(autouse=True)
def in_double_with_no_default_device():
    torch.set_default_dtype(torch.float64)
    # A default device is a torch function mode.
    with without_function_modes():
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["eager", "compiled"])
def maybe_compiled(request, device, monkeypatch):
    """Inductor generates code for a GPU here. Its code for the CPU has tests of its own."""
    if request.param == "eager":
        return lambda f: f
    monkeypatch.setattr(lowering, "enabled", device == "cuda")
    return lambda f: compiled(f, "inductor" if device == "cuda" else without_inductor)


def moved(tree, device):
    return tree_map(lambda x: x.to(device), tree)


LAYERS = ["linear", "experts", "bags", "embedding", "tied", "attention", "conv2d", "transposed"]
LAYERS += ["gru", "lstm", "lstm cell", "loop", "checkpoint", "complex", "long", "weight decay"]


def check_clipping(name, device, transform=lambda f: f, **options):
    with torch.device(device):
        loss, weights, batch = clipping.CASES[name]()
    # cuDNN's recurrent layers have no second derivative, which the oracle's graph asks for.
    with torch.backends.cudnn.flags(enabled=False):
        bound = float(clipping.clipped_by_loop(loss, 1, weights, batch)[1].median())
        want = clipping.clipped_by_loop(loss, bound, weights, batch)[0]
    assert_close(transform(clipped_grad(loss, bound, **options))(weights, batch), want)


@pytest.mark.parametrize("name", LAYERS)
def test_clipping(device, name):
    check_clipping(name, device)


def test_clipping_in_chunks(device, maybe_compiled):
    check_clipping("tied", device, maybe_compiled, chunk_size=3)


def test_clipping_leaves_out_masked_and_infinite_samples(device):
    loss, weights, batch = clipping.CASES["on the right"]()
    want = clipping.clipped_by_loop(loss, 1, weights, batch[2:])[0]
    batch[1] = torch.inf
    weights, batch, mask = moved((weights, batch, torch.arange(5) > 0), device)
    step = clipped_grad(loss, 1, return_details=True)
    total, details = step(weights, batch, sample_mask=mask)
    assert_close(total.cpu(), want)
    assert details.not_finite == 1
    assert not step(weights, batch[:0])[0].any()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
def test_the_bound_holds_in_half_precision_with_dropout(device, dtype):
    model = nn.Sequential(nn.Linear(24, 20), nn.Dropout(), nn.Linear(20, 30)).to(device, dtype)
    loss, weights, batch = clipping.of_module(model, 3, 24)
    step = clipped_grad(loss, 0.5, randomness="different")
    for sample in batch.to(device, dtype):
        total = step(weights, sample[None])
        assert float(clipping.norm_of(total)) == pytest.approx(0.5, rel=1e-4)


def test_per_sample_gradients_of_a_python_loop(device):
    loss, weights, batch = clipping.CASES["loop"]()
    want = loop(plain_grad(loss), (None, 0))(weights, batch)
    assert_close(vmap(grad(loss), (None, 0))(*moved((weights, batch), device)).cpu(), want)


WAVE_FUNCTIONS = {
    "Slater": lambda x, w: torch.linalg.slogdet((x @ w).tanh()).logabsdet,
    "pairs": lambda x, w: ((x[:, None] - x) @ w).square().sum(-1).add(1).log().sum(),
    "pooling": lambda x, w: F.layer_norm((x - x.mean(0)) @ w, (4,)).softmax(0).sin().sum(),
    "indices": lambda x, w: (x[w[:, 0].argsort()] * x[1:]).exp().sum(),
}


@pytest.mark.parametrize("name", WAVE_FUNCTIONS)
def test_laplacians(device, name):
    f, x, w = WAVE_FUNCTIONS[name], torch.randn(2, 4, 3), torch.randn(3, 4) / 2

    def energy(w, x, of=laplacian):
        return of(lambda x: f(x, w))(x) * w.sum()

    want = loop(plain_grad(lambda w, x: energy(w, x, dense_laplacian)), (None, 0))(w, x)
    assert_close(vmap(grad(energy), (None, 0))(*moved((w, x), device)).cpu(), want, 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x * x * 1e5).sum(),
        lambda x: ((x * 1e5 * x).sin() / 3).square().sum(),
        lambda x: ((x / 7e4 * 9e4) @ x.outer(x * 1e3) * 3).tanh().sum(),
    ],
)
def test_laplacians_in_float16_beside_numbers_beyond_its_range(device, f):
    x = torch.tensor([[1e-3, 2e-3], [3e-3, -1e-3]]).half()
    mapped = vmap(laplacian_grad_and_value(lambda x: f(x) * 1e-3))
    want = loop(plain_grad(lambda x: f(x) * 1e-3))(x.double())
    assert_close(mapped(x.to(device))[1].cpu(), want, 5e-2)


def test_a_laplacian_of_many_walkers(device, maybe_compiled):
    f, x, w = WAVE_FUNCTIONS["Slater"], torch.randn(5, 4, 3), torch.randn(3, 4) / 2
    want = loop(dense_laplacian(lambda x: f(x, w)))(x)
    found = maybe_compiled(vmap(laplacian(f), (0, None)))(*moved((x, w), device))
    assert_close(found.cpu(), want, 1e-6)


def skip_without_sparse_tensors(device):
    if device not in ("cpu", "cuda"):
        pytest.skip("the device has no sparse tensors")


def test_sparse_jacobians(device, maybe_compiled):
    skip_without_sparse_tensors(device)
    jacobian = maybe_compiled(sparse_jacobian(sparsity.chain))
    # Eager takes a fast path after ten calls.
    for x in torch.randn(12, 9):
        matrix = jacobian(x.to(device))
        assert matrix.device.type == device and len(matrix.values()) == 3 * 9 - 2
        sparsity.check(matrix.cpu(), sparsity.dense_jacobian(sparsity.chain, x))


def test_sparse_derivatives_of_each_sample(device):
    def energy(x):
        return sparsity.chain(x).square().sum()

    x = torch.randn(3, 9)
    found = vmap(lambda x: sparse_jacobian(sparsity.chain)(x).to_dense())(x.to(device))
    assert_close(found.cpu(), loop(lambda x: sparsity.dense_jacobian(sparsity.chain, x))(x))
    found = vmap(lambda x: sparse_hessian(energy)(x).to_dense())(x.to(device))
    assert_close(found.cpu(), loop(lambda x: sparsity.dense_hessian(energy, x))(x))


def test_loops(device, maybe_compiled, request):
    if "compiled" in request.node.name and torch.__version__ < "2.13":
        pytest.skip("older releases refuse a compiled loop")

    def loss(f, w, xs):
        def shrink(h):
            return (f.cond(h[0] > 0, torch.sin, torch.tanh, (h,)) / 2,)

        h = f.scan(lambda h, x: ((h @ w + x).tanh(), None), xs[0], xs)[0]
        return f.while_loop(lambda h: h.abs().sum() > 0.5, shrink, (h,))[0].sum()

    w, xs = torch.randn(3, 3), torch.randn(4, 5, 3)
    want = loop(plain_grad(lambda w, xs: loss(loops.PYTHON, w, xs)), (None, 0))(w, xs)
    per_sample = vmap(grad(lambda w, xs: loss(loops.TORCH, w, xs)), (None, 0))
    assert_close(maybe_compiled(per_sample)(*moved((w, xs), device)).cpu(), want)
