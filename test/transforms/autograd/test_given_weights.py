"""A module computes with the weights that functional_call is given, in its backward too."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.utils.checkpoint import checkpoint

from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian, run_python
from helpers.programs import fallback_on


class Recompute(Function):
    """Runs `layer` again in its backward, and returns the gradients of the weights."""

    @staticmethod
    def forward(ctx, layer, x, *weights):
        ctx.layer = layer
        ctx.save_for_backward(x, *weights)
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        x, *weights = ctx.saved_tensors
        inputs = [x if x.requires_grad else x.detach().requires_grad_(), *weights]
        wanted = [t for t in inputs if t.requires_grad]
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        with torch.enable_grad():
            found = iter(torch.autograd.grad(ctx.layer(inputs[0]), wanted, g, **options))
        return None, *(next(found) if t.requires_grad else None for t in inputs)


class RecomputeWithContext(Recompute):
    generate_vmap_rule = True
    forward = staticmethod(lambda layer, x, *weights: layer(x))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.layer = inputs[0]
        ctx.save_for_backward(*inputs[1:])


class Reversible(Function):
    """Leaves the gradients of the layer's weights in their `.grad`."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.layer(x).backward(g)
        return None, x.grad


class Net(nn.Module):
    def __init__(self, through):
        super().__init__()
        self.first, self.through = nn.Linear(3, 3), through
        self.second = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        return self.through(self.second, self.first(x)).sin().sum()


def directly(layer, x):
    return layer(x)


def recomputing(layer, x):
    return Recompute.apply(layer, x, *layer.parameters())


THROUGH = {
    "classic": recomputing,
    "setup_context": lambda layer, x: RecomputeWithContext.apply(layer, x, *layer.parameters()),
    "checkpoint": lambda layer, x: checkpoint(recomputing, layer, x, use_reentrant=False),
}


def loss_of(through):
    """A function of one vector with all the weights, which are not the module's own."""
    net = Net(through)

    def loss(w, x):
        named = dict(net.named_parameters())
        parts = zip(named.items(), w.split([p.numel() for p in named.values()]), strict=True)
        return functional_call(net, {name: v.view(p.shape) for (name, p), v in parts}, x)

    return loss


def summed(f):
    return lambda *args: f(*args).sum()


STACKS = {
    "grad": (grad, plain_grad),
    "jacrev": (jacrev, plain_grad),
    "jacfwd": (jacfwd, plain_grad),
    "vmap grad": (lambda f: vmap(grad(f), (None, 0)), lambda f: loop(plain_grad(f), (None, 0))),
    "grad vmap": (lambda f: grad(summed(vmap(f, (None, 0)))), plain_grad),
    "hessian": (lambda f: jacfwd(jacrev(f)), lambda f: plain_jacobian(plain_grad(f))),
    "jacrev grad": (lambda f: jacrev(grad(f)), lambda f: plain_jacobian(plain_grad(f))),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("through", THROUGH)
def test_a_backward_that_calls_its_module(stack, through):
    (transform, oracle), w, x = STACKS[stack], torch.randn(24), torch.randn(4, 3)
    with fallback_on():
        warnings.filterwarnings("ignore", ".*autograd.grad in a tensor that the samples share")
        got = transform(loss_of(THROUGH[through]))(w, x)
    assert_close(got, oracle(loss_of(directly))(w, x))


def test_an_ensemble_that_is_differentiated_outside():
    w, x = torch.randn(2, 24), torch.randn(4, 3)
    got = grad(summed(vmap(loss_of(recomputing), (0, None))))(w, x)
    assert_close(got, loop(plain_grad(loss_of(directly)), (0, None))(w, x))


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd])
def test_a_backward_that_calls_a_closure(transform):
    def f(w, x):
        return Recompute.apply(lambda z: (z * w).sin(), x, w).sum()

    w, x = torch.randn(2, 3)
    assert_close(transform(f)(w, x), x * (x * w).cos())


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd])
def test_a_backward_that_asks_what_requires_a_gradient(transform):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * x.cos() if x.requires_grad else None

    x = torch.randn(3)
    got = transform(summed(Sine.apply))(x)
    assert_close(got, x.cos())
    assert not got.requires_grad


@pytest.mark.parametrize("stack", ["grad", "jacrev", "jacfwd", "vmap grad", "grad vmap"])
def test_a_gradient_that_is_left_in_grad_is_refused(stack):
    with pytest.raises(RuntimeError, match=r"Pass the \w+ (to the Function )?as an input"):
        STACKS[stack][0](loss_of(Reversible.apply))(torch.randn(24), torch.randn(4, 3))


@pytest.mark.parametrize("transform", [grad, jacrev])
def test_also_that_of_a_captured_tensor(transform):
    def f(w):
        return Reversible.apply(lambda z: z * w, w.sin()).sum()

    with pytest.raises(RuntimeError, match="would not get that gradient"):
        transform(f)(torch.randn(3))


@pytest.mark.parametrize("transform", [grad, jacrev])
def test_but_not_if_only_the_input_is_differentiated(transform):
    w, x = torch.randn(24), torch.randn(4, 3)
    got = transform(lambda x: loss_of(Reversible.apply)(w, x))(x)
    assert_close(got, plain_grad(lambda x: loss_of(directly)(w, x))(x))


def test_a_backward_outside_vmap_still_fills_grad():
    net, x = Net(Reversible.apply), torch.randn(4, 3)
    twin = copy.deepcopy(net)
    twin.through = directly
    vmap(net)(x).sum().backward()
    twin(x).backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (net, twin)))


def test_a_hook_finds_the_given_weights_and_leaves_the_modules_own():
    class Gated(nn.Linear):
        def forward(self, x):
            (y := x.sin()).register_hook(lambda g: g * self.bias)
            return y.sum()

    net, x, bias = Gated(3, 3), torch.randn(3), torch.randn(3)
    own = net.bias
    assert_close(grad(lambda x: functional_call(net, {"bias": bias}, x))(x), x.cos() * bias)
    assert net.bias is own


def test_given_buffers_may_change_before_the_backward():
    net = Net(lambda layer, x: layer(Recompute.apply(torch.sin, x)))
    net.second = nn.BatchNorm1d(3)
    twin, x = copy.deepcopy(net), torch.randn(4, 3)
    buffers = {name: b.clone() for name, b in net.named_buffers()}
    got = grad(lambda x, buffers: functional_call(net, buffers, x))(x, buffers)
    assert_close((got, buffers), (plain_grad(twin)(x), dict(twin.named_buffers())))


def tied():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    net[1].weight = net[0].weight
    return net


def test_a_weight_that_stays_on_meta_is_refused():
    members, ids = [tied(), tied()], torch.tensor([1, 2])
    base, weights = tied().to("meta"), stack_module_state(members)[0]
    base.register_buffer("unused", torch.ones(3, device="meta"))
    ensemble = vmap(lambda w: functional_call(base, w, ids))
    with pytest.raises(RuntimeError, match=r"meta device.*not given: .*1\.weight"):
        ensemble(weights)
    got = ensemble(weights | {"1.weight": weights["0.weight"]})
    assert_close(got, torch.stack([net(ids) for net in members]))


def test_a_hook_that_replaces_a_weight_is_refused():
    net, stored = nn.Linear(3, 1), nn.Parameter(torch.randn(1, 3))
    net.register_forward_pre_hook(lambda module, _: setattr(module, "weight", stored))
    with pytest.raises(RuntimeError, match="in place of the given `weight`"):
        grad(lambda w: functional_call(net, {"weight": w}, torch.ones(3)).sum())(torch.ones(1, 3))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP does not run on the CPU")
def test_fsdp_is_refused_and_trains_on():
    script = """
import copy, os, pytest, torch, torch_batchrules
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
plain, x = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1)), torch.randn(3, 4)
net = copy.deepcopy(plain)
fully_shard(net[1], mesh=init_device_mesh("cpu", (1,)))
weights = {name: p.detach() for name, p in plain.named_parameters()}
with pytest.raises(RuntimeError, match="`1.weight` is sharded by FSDP"):
    torch.func.grad(lambda w: torch.func.functional_call(net, w, x).sum())(weights)
for model in net, plain:
    model(x).sum().backward()
print(torch.allclose(net[1].weight.grad.full_tensor(), plain[1].weight.grad))
"""
    assert run_python("-c", script).split()[-1] == "True"
