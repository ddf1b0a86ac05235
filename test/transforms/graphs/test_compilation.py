"""torch.compile and torch.export of the transforms."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.compilers import nop
from torch._inductor.decomposition import select_decomp_table
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from helpers.oracles import assert_close, loop, plain_grad
from helpers.programs import fallback_on, mlp
from torch_batchrules.transforms.graphs.compilation import below_transforms
from torch_batchrules.transforms.graphs.reinplacing import _has_distinct_elements


def without_inductor(module, inputs):
    """The default backend up to the generation of code, which takes most of its time."""
    return below_transforms(
        module, lambda: torch._dynamo.lookup_backend("aot_eager")(module, inputs)
    )


def compiled(f, backend=without_inductor, fullgraph=True, **options):
    torch._dynamo.reset()
    return torch.compile(f, backend=backend, fullgraph=fullgraph, **options)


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
    return below_transforms(module, lambda: backend(module, inputs))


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


def test_a_dual_input_keeps_its_tangent():
    f, (x, t) = compiled(lambda x: x.sin(), fullgraph=False), torch.randn(2, 3)
    f(x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent, t * x.cos())


SLOPE = [3.0]


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return SLOPE[0] * g

    @staticmethod
    def jvp(ctx, t):
        return SLOPE[0] * t


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(grad(f)),
        lambda f: lambda x: jvp(f, (x,), (torch.ones_like(x),))[1],
        lambda f: lambda x: jacfwd(f)(x).sum(0),
        lambda f: lambda x: jacrev(f)(x).sum(0),
    ],
)
def test_a_function_keeps_its_own_derivatives(transform):
    f, x = compiled(transform(lambda x: Rounded.apply(x))), torch.randn(3)
    for SLOPE[0] in 2.0, 3.0:
        assert_close(f(x), torch.full((3,), SLOPE[0]))


def by_vjp(f):
    return lambda x: vjp(f, x)[1](torch.ones(()))[0]


@pytest.mark.parametrize(
    ("transform", "strict"),
    [*itertools.product([grad, jacrev, hessian], [False, True]), (jacfwd, True), (by_vjp, True)],
)
def test_export(transform, strict):
    class Slopes(nn.Linear):
        def forward(self, x):
            slope = transform(lambda x: F.linear(x, self.weight).sin().sum())
            with torch.no_grad():
                shift = self.bias.sum()
            return vmap(slope)(x.cos()) + shift, slope(x[0]) * self.bias[0]

    net, (x, y) = Slopes(3, 2), torch.randn(2, 4, 3)
    program = torch.export.export(net, (x,), strict=strict)
    for module in program.module(), program.run_decompositions().module():
        assert {type(result) for result in module(y)} == {torch.Tensor}
        assert_close(module(y), net(y))


def test_strict_export_of_per_sample_gradients_with_any_batch_size():
    class PerSample(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            weights = {name: p.detach() for name, p in self.net.named_parameters()}
            loss = lambda p, x: functional_call(self.net, p, x).sin().sum()  # noqa: E731
            return vmap(grad(loss), (None, 0))(weights, x)

    net, x, sizes = PerSample(), torch.randn(7, 3), [{0: torch.export.Dim.AUTO}]
    if torch.__version__ < "2.7":
        with pytest.raises(RuntimeError, match="ignores the weights"):
            torch.export.export(net, (x[:4],), dynamic_shapes=sizes, strict=True)
        return
    program = torch.export.export(net, (x[:4],), dynamic_shapes=sizes, strict=True)
    assert_close(program.module()(x), net(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_gradient_trains_as_the_module_does(strict):
    class Force(nn.Linear):
        def forward(self, x):
            def potential(x):
                with torch.no_grad():
                    scale = F.linear(x, self.weight).mul_(self.bias)
                return (scale * F.linear(x, self.weight, self.bias).sin()).sum()

            return grad(potential)(x)

    net, x = Force(3, 2), torch.randn(4, 3)
    modules = torch.export.export(net, (x,), strict=strict).module(), net
    assert_close(*(torch.autograd.grad(m(x).square().sum(), (m.weight, m.bias)) for m in modules))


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


def test_inductor_does_not_scatter_into_shared_elements():
    """One graph holds all the cases, since each compilation takes seconds."""
    index, order = torch.tensor([0, 1, 1, 3]), torch.tensor([2, 0, 3, 1])

    def gathering(x):
        return x.view(4, 3)[index].sin().sum()

    def shifted(grid):
        # Stock 2.6 gets this wrong with no transform, and outside the pass that we mend.
        if torch.__version__ >= "2.7":
            grid[1:] = grid[:-1].clone()
        return grid * 2

    def everything(x, rows, grid):
        spread = rows[0].cos().expand(4, 3)
        waves = rows.sin()
        return (
            hessian(gathering)(x).diagonal().sum(),
            jacrev(jacrev(gathering))(x).diagonal().sum(),
            vmap(lambda row: (x[:4] * 2).index_put((index[1:],), row, True))(rows).sum(1),
            torch.diagonal_scatter(spread, x[:3]) * 2,
            waves.index_put((order,), waves, accumulate=True) * 2,
            shifted(grid),
        )

    x, rows = torch.randn(12), torch.randn(4, 3)
    grid = torch.randn(9, 40)
    found = compiled(everything, "inductor")(x, rows, grid.clone())
    assert_close(found, everything(x, rows, grid))
    assert_close(found[0], (-x.view(4, 3).sin() * torch.tensor([[1], [2], [0], [1]])).sum())


@pytest.mark.parametrize(
    ("view", "is_distinct"),
    [
        (lambda x: x[..., ::2], True),
        (lambda x: x[:, 1:] + 1, True),
        (lambda x: x.transpose(0, 2)[1:], True),
        (lambda x: x[:1].expand_as(x), False),
        (lambda x: x.unfold(2, 3, 1), False),
    ],
)
def test_only_a_tensor_that_overlaps_itself_is_copied_for_a_scatter(view, is_distinct):
    found = []
    trace = make_fx(lambda x: found.append(_has_distinct_elements(view(x))), None, "symbolic")
    trace(torch.randn(3, 4, 5))
    assert found == [is_distinct]
