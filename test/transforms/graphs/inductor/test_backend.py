"""torch.compile of the transforms, through our back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.compilers import nop
from torch._inductor.decomposition import select_decomp_table
from torch.func import functional_call, grad, hessian, vmap
from torch.utils.checkpoint import checkpoint

from helpers.compiling import compiled, without_inductor
from helpers.oracles import assert_close, loop, plain_grad
from helpers.programs import fallback_on, mlp
from torch_batchrules.transforms.graphs.inductor.backend import below_transforms


def energy(w, x):
    return (x @ w).tanh().square().sum()


def laplacians(w, x):
    return vmap(lambda x: hessian(energy, 1)(w, x).trace())(x)


def clipped(net):
    def total(weights, x):
        grads = vmap(grad(lambda p, x: functional_call(net, p, x)[0].sin().sum()), (None, 0))
        found = grads(weights, x)
        norms = sum(g.flatten(1).square().sum(1) for g in found.values()).sqrt()
        return [torch.tensordot(1 / norms.clamp(min=1), g, 1) for g in found.values()]

    return total


def clipped_in_a_loop(net, x):
    rows = [torch.autograd.grad(net(row)[0].sin().sum(), [*net.parameters()]) for row in x]
    norms = [max(1, nn.utils.parameters_to_vector(row).norm()) for row in rows]
    return [sum(map(torch.div, column, norms)) for column in zip(*rows, strict=True)]


def with_inductors_decompositions(module, inputs):
    backend = aot_autograd(fw_compiler=nop, decompositions=select_decomp_table())
    return below_transforms(backend)(module, inputs)


def test_a_reshape_of_what_a_decomposition_lays_out_otherwise():
    def loss(x):
        return (torch.cat([x.sin().T]).flatten() * torch.arange(6)).sum()

    x = torch.randn(4, 2, 3)
    f = compiled(vmap(grad(loss)), with_inductors_decompositions)
    assert_close(f(x), loop(plain_grad(loss))(x))


def test_a_write_through_a_view_reaches_its_base():
    def loss(x):
        y = x.sin()
        y.view(-1).mul_(torch.arange(6))
        return y.square().sum()

    x = torch.randn(4, 2, 3)
    f = compiled(vmap(grad(loss)), with_inductors_decompositions)
    assert_close(f(x), loop(plain_grad(loss))(x))


def test_an_ensemble_of_recurrent_layers():
    layer, x = nn.LSTM(2, 3), torch.randn(5, 4, 2)
    weights = {name: torch.randn(3, *w.shape) for name, w in layer.named_parameters()}

    def loss(weights):
        return F.mse_loss(functional_call(layer, weights, x)[0], torch.ones(5, 4, 3))

    found = compiled(vmap(grad(loss)), with_inductors_decompositions)(weights)
    assert_close(found, loop(plain_grad(loss))(weights))


def test_the_default_backend_differentiates_laplacians():
    def by_autograd(w, x):
        second = torch.autograd.functional.hessian
        return sum(second(lambda x: energy(w, x), row, True).trace() for row in x)

    w, x = torch.randn(3, 4), torch.randn(2, 3)
    f = compiled(grad(lambda w, x: laplacians(w, x).sum()), "inductor")
    assert_close(f(w, x), plain_grad(lambda w: by_autograd(w, x))(w))


def test_the_default_backend_follows_new_weights():
    net, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(4, 1, 32)
    f = compiled(clipped(net), "inductor")
    for _ in range(2):
        with torch.no_grad():
            got = f(dict(net.named_parameters()), x)
        assert_close(got, clipped_in_a_loop(net, x))
        nn.init.normal_(net[0].weight)


@pytest.mark.parametrize("make", [lambda: nn.GRU(3, 4), lambda: nn.LSTM(3, 4, proj_size=2), mlp])
def test_a_new_batch_size_or_length_does_not_recompile(make):
    net, counter = make(), CompileCounterWithBackend(without_inductor)
    f = compiled(clipped(net), counter, dynamic=True)
    weights = {name: p.detach() for name, p in net.named_parameters()}
    for samples, length in (5, 7), (6, 9):
        x = torch.randn(samples, length, 3)
        assert_close(f(weights, x), clipped_in_a_loop(net, x))
    assert counter.frame_count == 1


def test_a_layer_may_be_used_twice_and_checkpointed():
    class Twice(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x).tanh(), use_reentrant=False)

    net, x = Twice(*[nn.Linear(3, 3)] * 2), torch.randn(4, 1, 3)
    weight = net[0].weight
    weights = {name: p.detach() for name, p in net.named_parameters()}
    assert_close(compiled(clipped(net))(weights, x), clipped_in_a_loop(net, x))
    assert net[0].weight is weight


def test_the_result_can_be_differentiated():
    w, x = torch.randn(3, 24, requires_grad=True), torch.randn(4, 3)

    def norms(w, x):
        return vmap(grad(energy), (None, 0))(w, x).flatten(1).norm(dim=1).sum()

    want = sum(torch.autograd.grad(energy(w, row), w, create_graph=True)[0].norm() for row in x)
    assert_close(*(torch.autograd.grad(y, w) for y in (compiled(norms)(w, x), want)))


def test_a_captured_value_may_change():
    scale, shift, x = [2.0], torch.zeros(3), torch.randn(4, 3)
    f = compiled(vmap(grad(lambda x: (scale[0] * x + shift).sin().sum())))
    for _ in range(2):
        assert_close(f(x), scale[0] * (scale[0] * x + shift).cos())
        scale[0] += 1
        shift += 1


def test_a_function_that_splits_its_batch_runs_without_fullgraph():
    def f(x):
        return x.sin().sum() if x.sum() > 0 else x.square().sum()

    x = torch.tensor([[1.0, 2], [-1, -2], [3, 1]])
    with fallback_on():
        assert_close(compiled(vmap(grad(f)), fullgraph=False)(x), loop(plain_grad(f))(x))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: nn.Embedding(9, 4), torch.zeros(0, 3, dtype=torch.long)),
        (lambda: nn.Embedding(9, 4, padding_idx=1), torch.zeros(0, 3, dtype=torch.long)),
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.Conv2d(4, 2, 2, groups=2)), (0, 1, 2, 4, 4)),
        (lambda: nn.ConvTranspose1d(2, 4, 3), (0, 2, 5)),
        (lambda: nn.Sequential(nn.Conv1d(2, 4, 2), nn.MaxPool1d(2), nn.AvgPool1d(2)), (0, 1, 2, 9)),
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.AdaptiveAvgPool2d(2)), (0, 1, 2, 4, 4)),
    ],
)
def test_an_empty_batch_of_tokens_or_images_is_clipped_to_zero(layer, x):
    net, x = layer(), torch.zeros(x) if isinstance(x, tuple) else x
    weights = dict(net.named_parameters())
    for f in clipped(net), compiled(clipped(net)):
        assert_close(f(weights, x), [0 * w for w in weights.values()])


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_empty_batch_is_clipped_to_zero(dynamic):
    net = nn.Sequential(nn.Linear(32, 32))
    f, weights = compiled(clipped(net), dynamic=dynamic), dict(net.named_parameters())
    with torch.no_grad():
        f(weights, torch.randn(3, 2, 32))
        assert_close(f(weights, torch.randn(0, 2, 32)), [0 * w for w in weights.values()])


@pytest.mark.parametrize("backend", ["inductor", without_inductor])
def test_clipping_of_pairs_that_share_a_large_feature(backend):
    def loss(w, pair):
        return (pair @ w).diff(dim=0).sum()

    def step(w, pairs):
        grads = vmap(grad(loss), (None, 0))(w, pairs).flatten(1)
        norms = grads.norm(dim=1)
        return norms, (1 / norms) @ grads

    w = torch.randn(48, 40).float().requires_grad_(backend != "inductor")
    f = compiled(step, backend, dynamic=True)
    for size in 5, 7:
        pairs = torch.randn(size, 2, 48).float()
        pairs[1:, :, 0] = 1e6
        assert_close(f(w, pairs), step(w.double(), pairs.double()), 1e-5)


def test_clipping_under_autocast_is_not_cast_twice():
    w, x = torch.randn(48, 48).float() / 7, torch.randn(4, 2, 48).float()

    def norms(w, x):
        with torch.autocast("cpu", enabled=False):
            return vmap(grad(energy), (None, 0))(w, x).flatten(1).norm(dim=1)

    with torch.autocast("cpu"):
        assert_close(compiled(norms)(w, x), norms(w.double(), x.double()), 1e-5)


def test_a_users_own_passes_run_beside_ours_on_any_thread():
    seen = {}

    def own_pass(name):
        return lambda graph: seen.setdefault(name, {str(node.target) for node in graph.nodes})

    def norms(w, x):
        return vmap(grad(energy), (None, 0))(w, x).square().sum((1, 2))

    def compile_and_call():
        with torch._inductor.config.patch(pre_grad_custom_pass=own_pass("before")):
            options = {"post_grad_custom_post_pass": own_pass("after")}
            return compiled(norms, "inductor", options=options)(w, x)

    w, x = torch.randn(48, 48) / 7, torch.randn(4, 2, 48)
    with ThreadPoolExecutor() as pool:
        assert_close(pool.submit(compile_and_call).result(), norms(w, x))
    # Stock 2.6 does not call the second pass either.
    assert seen.keys() == ({"before", "after"} if torch.__version__ >= "2.7" else {"before"})
    assert "_vmap.recompute_into.default" in seen["before"]
