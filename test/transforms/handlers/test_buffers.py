"""Modules with a state."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.nn.utils import parametrizations

from helpers.compiling import compiled
from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian
from helpers.programs import fallback_on, is_plain, mlp


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("in_place", "assigned"):
            self.register_buffer(name, torch.ones(4))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.in_place.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
        self.assigned = 0.5 * self.assigned + x.detach().std(0)
        return (x - self.in_place) / self.assigned


class Workspace(nn.Module):
    """The derivative passes through its buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(5, 4))

    def forward(self, x):
        self.rows[1:] = x[1:].sin()
        return self.rows * x


STATEFUL = {
    "batch": lambda: nn.BatchNorm1d(4),
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None),
    "instance": lambda: nn.InstanceNorm1d(5, track_running_stats=True),
    "spectral": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "older spectral": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "averaging": Averaging,
    "workspace": Workspace,
}


def assert_same_state(net, twin):
    assert all(map(is_plain, net.buffers()))
    assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("transform", [jacrev, jacfwd, lambda f: jacfwd(jacrev(f))], ids="rfh")
@pytest.mark.parametrize("layer", STATEFUL.values(), ids=STATEFUL)
def test_buffers_end_as_eager_leaves_them(layer, transform):
    net = mlp(layer())
    twin, x = copy.deepcopy(net), torch.randn(5, 3)
    got = transform(lambda x: net(x).square().sum())(x)
    oracle = plain_jacobian(lambda x: twin(x).square().sum())
    assert_close(got, (oracle if got.dim() == 2 else plain_jacobian(oracle))(x))
    assert_same_state(net, twin)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("inner", [lambda f: f, grad], ids=["vmap", "vmap grad"])
@pytest.mark.parametrize("layer", ["batch", "cumulative", "instance"])
def test_shared_statistics_take_each_sample_in_turn(layer, inner, depth):
    net = mlp(STATEFUL[layer]())
    twin, x = copy.deepcopy(net), torch.randn(*[3, 2][:depth], 5, 3)
    tested, oracle = (lambda x, m=m: m(x).square().sum() for m in (net, twin))
    tested, oracle = (grad(tested), plain_grad(oracle)) if inner is grad else (tested, oracle)
    for _ in range(depth):
        tested, oracle = vmap(tested, chunk_size=2), loop(oracle)
    for _ in range(2):
        assert_close(tested(x), oracle(x))
    assert_same_state(net, twin)


def test_nested_vmaps_take_the_samples_in_a_loops_order():
    net, x = nn.BatchNorm1d(4), torch.randn(3, 2, 5, 4)
    twin = copy.deepcopy(net)
    vmap(vmap(net))(x), loop(loop(twin))(x)
    assert_same_state(net, twin)


@pytest.mark.parametrize(
    "layer",
    [
        *(STATEFUL[name] for name in ("batch", "spectral", "averaging")),
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    ],
)
def test_an_ensemble_keeps_a_state_for_each_member(layer):
    nets, x = [layer() for _ in range(3)], torch.randn(5, 4)
    params, buffers = stack_module_state(nets)

    def member(params, buffers):
        state = params | buffers
        return functional_call(nets[0], state, x * 1), {name: state[name] for name in buffers}

    got, after = vmap(member)(params, buffers)
    assert_close(got, torch.stack([net(x) for net in nets]))
    assert_close(after, stack_module_state(nets)[1])


def test_a_mapped_value_is_not_left_in_a_shared_buffer():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            return x

    net = Remembering()
    with pytest.warns(UserWarning, match="keeps the old one"):
        vmap(net)(torch.ones(3, 2))
    assert is_plain(net.total) and not net.total.any()


def test_a_failed_transform_leaves_no_wrapper():
    net = mlp(Averaging())
    with pytest.raises(ZeroDivisionError):
        jacfwd(jacrev(lambda x: (net(x), 1 / 0)))(torch.randn(5, 3))
    assert all(map(is_plain, net.buffers())) and net[1].calls == 1


def test_a_layer_that_is_used_twice_gets_its_weights_back():
    layer = nn.Linear(3, 3)
    net, x, own = nn.Sequential(layer, nn.Tanh(), layer), torch.randn(3), layer.weight
    given = {name: torch.randn_like(p) for name, p in net.named_parameters()}
    w, b = given.values()
    assert_close(functional_call(net, given, x), w @ (w @ x + b).tanh() + b)
    assert layer.weight is own and given["0.weight"] is w


def twice(norm, x):
    return norm(norm(x).exp() * 3)


def also_on_a_shared_input(norm, x):
    return norm(torch.arange(20.0).view(5, 4)) + norm(x)


def around_a_branch(norm, x):
    y = norm(x)
    return norm(y + 1) if x.sum() > 0 else y


@pytest.mark.parametrize("over", [vmap, lambda f: vmap(vmap(f, chunk_size=2))], ids="12")
@pytest.mark.parametrize("body", [twice, also_on_a_shared_input, around_a_branch])
@pytest.mark.parametrize("layer", ["batch", "cumulative"])
def test_all_calls_of_one_sample_count_before_the_next(layer, body, over):
    norm, x = STATEFUL[layer](), torch.randn(6, *[3] * (over is not vmap), 5, 4)
    twin = copy.deepcopy(norm)
    with fallback_on():
        got = over(lambda x: body(norm, x))(x)
    assert_close(got.flatten(0, -3), loop(lambda x: body(twin, x))(x.flatten(0, -3)))
    assert_same_state(norm, twin)


def maybe_compiled(f, is_compiled):
    return compiled(f, fullgraph=False) if is_compiled else f


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("norm", [nn.functional.batch_norm, nn.functional.instance_norm])
def test_statistics_that_the_function_makes_are_each_samples_own(norm, is_compiled):
    def f(x):
        mean, variance = torch.zeros(4), torch.ones(4)
        norm(x, mean, variance, None, None, True)
        return mean, variance

    x = torch.randn(3, 5, 4, 2)
    assert_close(maybe_compiled(vmap(f), is_compiled)(x), loop(f)(x))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["batch", "instance"])
def test_statistics_that_each_sample_resets_first(name, is_compiled):
    norm = STATEFUL[name]()

    def f(x):
        norm.reset_running_stats()
        return norm(x)

    with pytest.raises(RuntimeError, match="depend on those before it"):
        maybe_compiled(vmap(f), is_compiled)(torch.randn(3, 5, 4))


@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_statistics_that_are_both_updated_and_used(modes):
    def both(norm):
        return lambda x: sum(norm.train(mode)(x) for mode in modes)

    x = torch.randn(3, 5, 4)
    with pytest.raises(RuntimeError, match="depend on those before it"):
        vmap(both(nn.BatchNorm1d(4)))(x)
    assert_close(vmap(both(nn.BatchNorm1d(4)), chunk_size=1)(x), loop(both(nn.BatchNorm1d(4)))(x))


def test_another_threads_compilation_changes_nothing():
    begun, may_end = threading.Event(), threading.Event()

    def backend(graph, inputs):
        begun.set()
        may_end.wait(60)
        return graph

    compiled = torch.compile(lambda x: x * 2, backend=backend)
    (thread := threading.Thread(target=compiled, args=[torch.ones(1)])).start()
    norm, twin, x = STATEFUL["cumulative"](), STATEFUL["cumulative"](), torch.randn(3, 5, 4)
    try:
        assert begun.wait(60)
        vmap(norm)(x)
    finally:
        may_end.set()
        thread.join()
    loop(twin)(x)
    assert_same_state(norm, twin)


def sliced_twice(norm, x):
    def narrow(x):
        statistics = norm.running_mean[:3], norm.running_var[:3]
        return nn.functional.batch_norm(x[:, :3], *statistics, training=True)

    return narrow(x) + narrow(2 * x + 5)


@pytest.mark.parametrize("body", [sliced_twice, twice])
@pytest.mark.parametrize("size", [1, 3])
def test_slices_and_a_single_outer_sample(body, size):
    def run(over):
        norm = STATEFUL["cumulative"]()
        over(lambda xs: over(lambda x: body(norm, x))(xs) + body(norm, xs[0]))(x)
        return norm

    x = torch.randn(size, 2, 5, 4)
    assert_same_state(run(vmap), run(loop))


@pytest.mark.parametrize("is_first", [False, True])
def test_a_read_of_updated_statistics_is_refused(is_first):
    def f(x):
        return norm(x - norm.running_mean) if is_first else norm(x) - norm.running_mean

    norm = nn.BatchNorm1d(4)
    with pytest.raises(RuntimeError, match="depend on those before it"):
        vmap(f)(torch.randn(3, 5, 4))


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("name", ["batch", "instance"])
def test_a_compiled_vmap_leaves_statistics_as_a_loop_does(name, calls):
    model = nn.Sequential(*[STATEFUL[name]()] * calls)
    twin, x = copy.deepcopy(model), torch.randn(3, 5, 4)
    assert_close(compiled(vmap(lambda x: model(x)), fullgraph=False)(x), loop(twin)(x))
    assert_close(model.state_dict(), twin.state_dict())
    with pytest.raises(RuntimeError, match="Map the buffers too"):
        compiled(vmap(lambda x: model(x)))(x)


@pytest.mark.parametrize("derivative", [False, True])
@pytest.mark.parametrize("name", ["batch", "instance"])
def test_a_compiled_vmap_counts_each_sample_also_for_a_shared_input(name, derivative):
    norm, x, scales = STATEFUL[name](), torch.randn(5, 4), torch.ones(3)
    twin = copy.deepcopy(norm)

    def scaled(scale, buffers):
        return (functional_call(norm, buffers, x) * scale).sum()

    f = vmap(grad(scaled) if derivative else scaled, (0, None))
    compiled(f, fullgraph=False)(scales, dict(norm.named_buffers()))
    loop(lambda scale: twin(x) * scale)(scales)
    assert_close(norm.state_dict(), twin.state_dict())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_vmap_of_a_jvp_counts_each_sample_and_jacfwd_counts_once(backend):
    mean, variance, x, scales = torch.zeros(4), torch.ones(4), torch.randn(5, 4), torch.ones(3)

    def scaled(scale):
        return nn.functional.batch_norm(x, mean, variance, training=True).sum() * scale

    def tangents(f):
        return vmap(lambda s: torch.func.jvp(f, (s,), (s,)))

    compiled(tangents(scaled), backend, fullgraph=False)(scales)
    assert_close(mean, (1 - 0.9**3) * x.mean(0))
    compiled(lambda s: (torch.func.jacfwd(scaled)(s), tangents(torch.sin)(s)), backend)(scales)
    assert_close(mean, (1 - 0.9**4) * x.mean(0))


@pytest.mark.parametrize("derivative", [lambda f: f, grad], ids=["value", "grad"])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("maps_input", [True, False])
@pytest.mark.parametrize("other", ["mapped", "made"])
@pytest.mark.parametrize("order", [1, -1], ids=["mean", "variance"])
def test_only_one_statistic_is_shared(order, other, maps_input, name, derivative):
    options = {"training": True} if name == "batch_norm" else {}

    def outcome(over, derivative):
        shared, owns = torch.ones(4), torch.ones(3, 4)

        def f(scale, own):
            own = own if other == "mapped" else torch.ones(4)
            statistics = (shared, own)[::order]
            y = getattr(nn.functional, name)(x * scale if maps_input else x, *statistics, **options)
            return (y * scale).sin().sum()

        return over(derivative(f))(scales, owns), shared, owns

    x, scales = torch.randn(5, 4, 2), torch.randn(3)
    in_eager = plain_grad if derivative is grad else derivative
    assert_close(outcome(vmap, derivative), outcome(loop, in_eager))
