"""torch.utils.checkpoint, and hooks for saved tensors."""

import copy
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers.oracles import assert_close, normal, operators_of, plain_grad
from helpers.programs import check, mlp, two_orders, with_weights
from torch_batchrules.transforms.autograd import checkpointing


def directly(f, *args, use_reentrant=None, **kwargs):
    return f(*args, **kwargs)


class Blocks(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks, self.through, self.reentrant = nn.ModuleList(blocks), checkpoint, False

    def forward(self, x):
        for block in self.blocks:
            x = self.through(block, x, use_reentrant=self.reentrant)
        return x

    def plain(self):
        twin = copy.deepcopy(self)
        twin.through = directly
        return twin


@two_orders
@pytest.mark.parametrize("reentrant", [False, True])
def test_weights_that_only_the_module_knows(stack, reentrant):
    net = Blocks(mlp(nn.ReLU()), nn.Linear(2, 2))
    net.reentrant = reentrant
    f, makers = with_weights(net)
    check(stack, f, normal(3), *makers, oracle=with_weights(net.plain())[0])


@pytest.mark.skipif(
    inspect.signature(checkpoint).parameters["function"].default is not None,
    reason="checkpoint is no decorator in this torch",
)
@two_orders
def test_as_a_decorator(stack):
    def plain(x, w, debug=2):
        return (x * w * debug).sin()

    options = {"use_reentrant": False, "respect_saved_tensors_hooks": True}
    outside = checkpoint(**options)(plain)

    def f(x, w):
        return (
            outside(x, w, debug=3)
            * checkpoint(**options)(plain)(x, w)
            * checkpoint(plain, x, w, **options)
        )

    check(stack, f, normal(3), normal(3), oracle=lambda x, w: plain(x, w, 3) * plain(x, w) ** 2)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *unseen):
        ctx.save_for_backward(x)
        ctx.count = len(unseen)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2, *[None] * ctx.count


def writes(x, w):
    y = x * w
    view = y[0]
    y[1] = x[0].sin()
    y.mul_(2)
    return view * y, y.argmax()


def without_gradient(x, w):
    with torch.no_grad():
        sign = x.sign()
    return {"y": (x * sign * w.detach()).exp() * w, "same": x}


def hooked(x, w):
    y = x * w
    if y.requires_grad:
        y.register_hook(lambda g: 1 * g)
    return y.sin()


BODIES = {
    "writes": writes,
    "no_grad": without_gradient,
    "hook": hooked,
    "function": lambda x, w: Cube.apply(Cube.apply(x * w).tanh(), object()).sin(),
    "vmap": lambda x, w: vmap(torch.sin)(x * w).exp(),
    "nested": lambda x, w: checkpoint(torch.mul, x.exp(), w, use_reentrant=False).sin(),
}


@pytest.mark.parametrize("stack", ["vjp", "vmap vjp", "vjp vmap", "jvp vjp", "vjp vjp"])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_what_a_body_may_do(stack, body):
    def floats(result):
        return [y * 1.0 for y in tree_leaves(result) if y.is_floating_point()]

    def f(x, w):
        return floats(checkpoint(body, x, w=w, use_reentrant=False))

    oracle = (lambda x, w: (x * w).sin().exp()) if body is BODIES["vmap"] else body
    check(stack, f, normal(2, 3), normal(2, 3), oracle=lambda x, w: floats(oracle(x, w)))


@pytest.mark.parametrize(
    "transform",
    [
        grad,
        jacrev,
        lambda f: jacrev(grad(f)),
        lambda f: vmap(grad(f), randomness="different"),
        lambda f: vmap(jacrev(f), randomness="same"),
        lambda f: grad(lambda x: vmap(f, randomness="different")(x).sum()),
        lambda f: jacrev(vmap(f, randomness="different")),
    ],
)
def test_dropout_has_the_same_mask_again(transform):
    def block(x):
        return F.dropout(F.dropout(x.sin(), 0.3).exp() + torch.rand(6), 0.3)

    def run(through):
        torch.manual_seed(0)
        x = torch.randn(4, 6)
        found = transform(lambda x: through(block, x, use_reentrant=False).square().sum())(x)
        return found, torch.rand(())

    assert_close(run(checkpoint), run(directly))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.rrelu(x * torch.linspace(1, -2, 5), training=True),
        lambda x: torch.native_dropout(x.T, 0.5, True)[0].T,
        lambda x: F.dropout(x.T, 0.5).T,
        lambda x: F.dropout1d(x.T, 0.5).T,
        lambda x: x * torch.rand_like(x.T).T,
    ],
)
def test_a_jacobian_has_the_draws_of_its_result(draw):
    def twice(x):
        y = checkpoint(lambda x: draw(x * 3), x, use_reentrant=False)
        return y, y

    jacobian, result = jacrev(twice, has_aux=True)(torch.ones(4, 5))
    assert_close(jacobian.view(20, 20), result.flatten().diag())


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_per_sample_jacobians_of_attention_with_dropout(randomness):
    def attend(v, q):
        return F.scaled_dot_product_attention(q, q, v * 1, dropout_p=0.5)

    def twice(v, q):
        y = checkpoint(attend, v, q, use_reentrant=False)
        return y, y

    q, v = torch.randn(2, 3, 1, 4, 2)
    jacobian, result = vmap(jacrev(twice, has_aux=True), randomness=randomness)(v, q)
    # The result is linear in the values.
    assert_close((jacobian.view(3, 8, 8) @ v.view(3, 8, 1)).view_as(result), result)


def test_running_statistics_are_updated_once():
    net = Blocks(mlp(nn.BatchNorm1d(4)))
    twin, x = net.plain(), torch.randn(5, 3)
    assert_close(
        grad(lambda x: net(x).square().sum())(x), plain_grad(lambda x: twin(x).square().sum())(x)
    )
    assert_close(net.state_dict(), twin.state_dict())


def test_autocast_and_checkpoint_sequential():
    net, x = mlp().float(), torch.randn(5, 3, dtype=torch.float32)

    def gradient(f):
        return grad(lambda x: torch.autocast("cpu")(f)(x).float().square().sum())(x)

    assert_close(
        gradient(lambda x: checkpoint_sequential(net, 2, x, use_reentrant=False)), gradient(net), 0
    )


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for t in tree_leaves(result):
            if isinstance(t, torch.Tensor) and t.numel() > 100:
                storage = t.untyped_storage()
                reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
                self.storages[reference] = storage.nbytes()
        self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.storages.values()))
        return result


def test_it_saves_memory():
    def block():
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Dropout(), nn.GELU(), nn.Linear(64, 4))

    def peak(net):
        params = {name: p.detach() for name, p in net.named_parameters()}
        loss = lambda params, x: functional_call(net, params, x).square().sum()  # noqa: E731
        with PeakBytes() as watch:
            vmap(grad(loss), (None, 0), randomness="different")(params, torch.randn(3, 200, 4))
        return watch.peak

    net = Blocks(*(block() for _ in range(12)))
    assert peak(net) < peak(net.plain()) / 4


@pytest.mark.parametrize("stack", ["vjp", "vmap vjp", "vjp vjp"])
def test_hooks_for_saved_tensors_change_nothing(stack):
    def f(x):
        with torch.autograd.graph.save_on_cpu():
            return x.sin().exp()

    with torch.autograd.graph.save_on_cpu():
        check(stack, f, normal(3))


def with_an_array(x):
    rates = np.ones(3)
    for _ in range(3):
        x = (x * torch.tensor(rates)).sin()
        rates *= 0.5
    return x


def with_borrowed_memory(x):
    offsets = np.ones((1, 3))
    for _ in range(3):
        x = (x + torch.from_numpy(offsets)).sin()
        offsets *= 0.5
    return x


def with_lent_memory(x):
    offsets = torch.ones(1, 3)
    offsets.numpy()[0, 0] = 5
    return (x + offsets).sin()


def with_data(x):
    y = x * 2
    y.data.clamp_(-0.5, 0.5)
    return y.sin()


def with_a_callable(x):
    def distance(a, b):
        return ((a - b) * x).square().sum(-1)

    points = x.cos(), torch.ones(3), torch.arange(3.0)
    return F.triplet_margin_with_distance_loss(*points, distance_function=distance, margin=50)


def with_a_function_of_state(x):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = factors.pop()
            return x * ctx.factor

        backward = staticmethod(lambda ctx, g: g * ctx.factor)

    factors = [2, 3]
    return Scale.apply(Scale.apply(x).sin()).sin()


def with_another_default_dtype(x):
    torch.set_default_dtype(torch.float16)
    third = torch.ones(3) / 3
    torch.set_default_dtype(torch.float64)
    return (x * third).sin()


def with_a_dispatch_mode(x):
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            return 2 * result if op == torch.ops.aten.cos.default else result

    with Doubling():
        y = x.cos()
    return y.exp()


def with_a_hook_on_a_node(x):
    (y := x.exp()).grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    return y.sin()


@pytest.mark.parametrize("transform", [grad, jacrev])
@pytest.mark.parametrize(
    "body",
    [
        *(with_an_array, with_borrowed_memory, with_lent_memory, with_data, with_a_callable),
        *(with_a_function_of_state, with_another_default_dtype, with_a_dispatch_mode),
        with_a_hook_on_a_node,
    ],
)
def test_what_is_no_tensor_argument(monkeypatch, transform, body):
    def loss(through):
        return lambda x: through(body, x, use_reentrant=False).square().sum()

    x = torch.randn(3)
    taped = transform(loss(checkpoint))(x)
    assert_close(taped, plain_grad(loss(directly))(x))
    monkeypatch.setattr(checkpointing, "enabled", False)
    assert_close(taped, transform(loss(checkpoint))(x))


def test_the_replay_uses_the_same_attention_kernel():
    def attend(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    loss = grad(lambda q: checkpoint(attend, q, use_reentrant=False).sum())
    assert not any("flash" in name for name in operators_of(loss, torch.randn(1, 2, 4, 8)))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_neither_the_tape_nor_its_replay_keeps_what_is_dead():
    def solve(x):
        with torch.no_grad():
            fixed = x
            for _ in range(50):
                fixed = fixed.cos()
        return (x * fixed).sum()

    x = torch.randn(1000)
    with PeakBytes() as watch:
        grad(lambda x: checkpoint(solve, x, use_reentrant=False))(x)
    assert watch.peak < 8 * x.nbytes


def test_a_function_inside_does_not_keep_the_activations():
    def peak(through):
        def loss(x):
            for _ in range(10):
                x = through(block, x, use_reentrant=False)
            return x.sum()

        with PeakBytes() as watch, torch.no_grad():
            grad(loss)(torch.rand(200))
        return watch.peak

    def block(x):
        return Cube.apply(x.expand(50, -1).sin().sin()).mean(0)

    assert peak(checkpoint) < peak(directly) / 2


def feeding(x):
    h = x.sin()
    return h, h * h


def test_a_hook_on_an_output_that_feeds_another():
    def loss(through, x):
        h, y = through(feeding, x, use_reentrant=False)
        h.register_hook(torch.neg)
        return (h + y).sum()

    x = torch.randn(3)
    assert_close(grad(loss, 1)(checkpoint, x), -(1 + 2 * x.sin()) * x.cos())


def test_an_output_that_is_a_view_stays_one():
    def loss(x):
        checkpoint(torch.flatten, (h := x * 2)[None], use_reentrant=False).mul_(3)
        return h.sum()

    assert_close(grad(loss)(torch.randn(3)), torch.full((3,), 6.0))


@pytest.mark.parametrize(
    "ask", [lambda y, h: h.register_hook(print), lambda y, h: torch.autograd.grad(y, h)]
)
def test_the_gradient_of_an_intermediate_is_refused(ask):
    def loss(x):
        kept = []
        y = checkpoint(lambda x: kept.append(x.sin()) or kept[0].sum(), x, use_reentrant=False)
        ask(y, kept[0])
        return y

    with pytest.raises(RuntimeError, match="new copy of a tensor"):
        grad(loss)(torch.randn(3))


def test_samples_that_run_apart_keep_their_own_draws():
    def block(x):
        y = x * torch.rand(())
        return 2 * y if y > 0 else -y

    x = torch.tensor([1.0, -1, 1], requires_grad=True)
    y = vmap(lambda x: checkpoint(block, x, use_reentrant=False), randomness="different")(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)


@pytest.mark.parametrize(
    "draw",
    [
        lambda q: F.dropout(q.clone(), inplace=True),
        lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5),
    ],
)
def test_each_samples_own_draw_from_shared_operands(draw):
    q, x = torch.rand(1, 1, 4, 4), torch.randn(3, 1, 1, 4, 4, requires_grad=True)
    block = lambda x: checkpoint(lambda x: x * draw(q), x, use_reentrant=False)  # noqa: E731
    y = vmap(block, randomness="different")(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)


def test_shared_running_statistics_under_vmap():
    net = Blocks(mlp(nn.BatchNorm1d(4)))
    twin, x = net.plain(), torch.randn(2, 5, 3)
    got = vmap(grad(lambda x: net(x).square().sum()))(x)
    assert_close(got, torch.stack([plain_grad(lambda x: twin(x).square().sum())(s) for s in x]))
    assert_close(net.state_dict(), twin.state_dict())
