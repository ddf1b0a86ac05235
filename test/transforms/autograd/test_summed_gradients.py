"""Hooks and custom backwards on a tensor that the samples share, differentiated outside vmap."""

import itertools

import pytest
import torch
from torch.autograd import Function
from torch.func import grad, jacfwd, jvp, vmap
from torch.utils.checkpoint import checkpoint

from helpers.oracles import assert_close, loop, plain_grad


def into_zeros(g):
    result = torch.zeros(3, device=g.device)
    result[1:] += g[:-1]
    return result


def checked(g):
    assert g.isfinite().all()
    return -g


LINEAR = {
    "same": lambda g: g,
    "reversed": lambda g: -0.5 * g,
    "masked": lambda g: g.masked_fill(torch.tensor([True, False, False], device=g.device), 0),
    "centred": lambda g: g - g.mean(),
    "in place": lambda g: g.clone().mul_(2).flip(0),
    "into zeros": into_zeros,
    "checked": checked,
}


def bounded(g):
    assert g.abs().max() < 100
    return g


#: These read a value of the gradient, so they are called on the probes too.
READING = {
    "logged": lambda g: (g.norm().item(), g / 2)[1],
    "numpy": lambda g: torch.from_numpy(g.detach().numpy() * [1, 2, 3]),
    "skipping zeros": lambda g: -g if g.any() else torch.zeros(3, device=g.device),
    "bounded": bounded,
}
NONLINEAR = {
    "clamp": lambda g: g.clamp(-100, 100),
    "norm": lambda g: g / g.norm(),
    "item": lambda g: g / g.norm().item(),
    "list": lambda g: g / max(map(abs, g.tolist())),
    "branch": lambda g: g / 2 if g.norm() > 100 else g,
    "rare branch": lambda g: g / 2 if g.norm().item() > 100 else g,
    "threshold": lambda g: g * (g.abs() > 0.01),
    "rounded": lambda g: (16 * g).round() / 16,
    "positive": lambda g: g.relu(),
    "largest": lambda g: g.where(g.abs() == g.abs().max(), 0),
    "decay": lambda g: g + 1e-6,
    "dropout": lambda g: g * torch.rand(3, device=g.device).round(),
}


def by_a_hook(change):
    def apply(h):
        (h := h * 1).register_hook(change)
        return h

    return apply


def by_a_function(change):
    class Classic(Function):
        forward = staticmethod(lambda ctx, h: h.clone())
        backward = staticmethod(lambda ctx, g: change(g))

    return Classic.apply


def by_one_with_a_rule(change):
    class Complete(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda h: h.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: change(g))

    return Complete.apply


def in_a_checkpoint(change):
    return lambda h: checkpoint(by_a_function(change), h, use_reentrant=False)


def by_a_node_hook(change):
    def apply(h):
        (h := h.clone()).grad_fn.register_hook(lambda ins, outs: (change(ins[0]),))
        return h

    return apply


def by_a_node_prehook(change):
    def apply(h):
        (h := h.clone()).grad_fn.register_prehook(lambda outs: (change(outs[0]),))
        return h

    return apply


def by_a_deprecated_hook(change):
    (layer := torch.nn.Identity()).register_backward_hook(lambda _, ins, outs: (change(ins[0]),))
    return lambda h: layer(h.clone())


_operators = itertools.count()


def by_an_operator(change):
    name, schema = f"summed_gradients::copy{next(_operators)}", "(Tensor h) -> Tensor"
    copy = torch.library.custom_op(name, lambda h: h.clone(), mutates_args=(), schema=schema)
    copy.register_autograd(lambda ctx, g: change(g))
    copy.register_fake(torch.empty_like)
    return copy


pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
ways = pytest.mark.parametrize(
    "way",
    [
        *(by_a_hook, by_a_function, by_one_with_a_rule, in_a_checkpoint),
        *(by_a_node_hook, by_a_node_prehook, by_a_deprecated_hook, by_an_operator),
    ],
)
outside = pytest.mark.parametrize("derive", [grad, plain_grad])


def total(over, apply):
    xs = torch.arange(120.0).view(40, 3).cos() / 4
    return lambda w: over(lambda x: (apply(w) * x).sin().sum())(xs).sum()


@ways
@outside
@pytest.mark.parametrize("change", LINEAR.values(), ids=LINEAR)
def test_a_linear_one_is_right_and_runs_once(way, derive, change):
    w, calls = torch.randn(3), []
    got = derive(total(vmap, way(lambda g: calls.append(1) or change(g))))(w)
    assert_close(got, plain_grad(total(loop, by_a_hook(change)))(w))
    assert len(calls) == 1


@ways
@outside
@pytest.mark.parametrize("change", NONLINEAR.values(), ids=NONLINEAR)
def test_any_other_is_refused(way, derive, change):
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        derive(total(vmap, way(change)))(torch.randn(3))


@ways
@pytest.mark.parametrize("change", READING.values(), ids=READING)
def test_so_is_one_that_reads_the_gradient(way, change):
    w = torch.randn(3)
    assert_close(plain_grad(total(vmap, way(change)))(w), plain_grad(total(loop, way(change)))(w))


def test_clipping_in_half_precision_is_refused():
    clip = by_a_hook(lambda g: g * (1 / g.norm()).clamp(max=1))
    w, xs = torch.randn(3).half(), 3 * torch.randn(4, 3).half()
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        plain_grad(lambda w: vmap(lambda x: clip(w) * x)(xs).sum())(w)


def test_a_vmap_of_a_jvp_is_over_samples_and_jacfwd_is_not():
    clip, xs, w = by_a_function(NONLINEAR["norm"]), torch.randn(4, 3), torch.randn(3)

    def tangents(w):
        return vmap(lambda x: jvp(lambda x: clip(w) * x, (x,), (x,))[1])(xs).sum()

    with pytest.raises(RuntimeError, match="sum of their gradients"):
        plain_grad(tangents)(w)
    got = plain_grad(lambda w: jacfwd(lambda x: clip(w) * x)(xs[0]).sum())(w)
    assert_close(got, torch.ones(3) / 3**0.5)


def test_a_shared_result_of_a_mapped_function():
    class Both(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x, w: (x.clone(), w.clone()))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, a, b: (a, b / b.norm()))

    def gradient(over):
        return plain_grad(lambda w: over(lambda x: torch.dot(*Both.apply(x, w)))(xs).sum())(w)

    w, xs = torch.randn(3), torch.randn(4, 3)
    assert_close(gradient(vmap), gradient(loop))


def test_autograd_inside_vmap_gives_it_one_sample(loops):
    def f(x):
        return torch.autograd.grad(by_a_hook(lambda g: g.clamp(-0.1, 0.1))(w) @ x, w)[0]

    w, xs = torch.randn(3, requires_grad=True), torch.randn(4, 3)
    assert_close(vmap(f)(xs), xs.clamp(-0.1, 0.1))


@ways
def test_inside_vmap_it_sees_each_sample(way):
    def loss(w, x):
        return (apply(w) * x).sin().sum()

    apply = way(NONLINEAR["norm"])
    w, xs = torch.randn(3, requires_grad=True), torch.randn(4, 3)
    assert_close(vmap(grad(loss), (None, 0))(w, xs), loop(plain_grad(loss), (None, 0))(w, xs))


def test_compiled_it_sees_each_sample():
    apply, w = by_one_with_a_rule(NONLINEAR["norm"]), torch.randn(3)
    got = torch.compile(grad(total(vmap, apply)), backend="aot_eager")(w)
    assert_close(got, plain_grad(total(loop, apply))(w))


def compiled_gradient(f, place, backend="aot_eager"):
    torch.compiler.reset()
    options = {"backend": backend, "fullgraph": True}
    if place == "inside":
        return torch.compile(grad(f), **options)
    return plain_grad(torch.compile(f, **options))


places = pytest.mark.parametrize("place", ["inside", "outside"])
TRACEABLE = ["clamp", "norm", "threshold", "rounded", "positive", "largest", "decay", "dropout"]


@places
@pytest.mark.parametrize("name", ["same", "reversed", "centred", "in place", "into zeros"])
def test_compiled_a_linear_operator_is_right(place, name):
    apply, w = by_an_operator(LINEAR[name]), torch.randn(3)
    got = compiled_gradient(total(vmap, apply), place)(w)
    assert_close(got, plain_grad(total(loop, apply))(w))


@places
@pytest.mark.parametrize("name", TRACEABLE)
def test_compiled_any_other_operator_is_refused(place, name):
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        compiled_gradient(total(vmap, by_an_operator(NONLINEAR[name])), place)(torch.randn(3))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_so_it_is_by_each_back_end(backend):
    linear, clip = by_an_operator(LINEAR["centred"]), by_an_operator(NONLINEAR["norm"])
    got = compiled_gradient(total(vmap, linear), "outside", backend)(w := torch.randn(3))
    assert_close(got, plain_grad(total(loop, linear))(w))
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        compiled_gradient(total(vmap, clip), "outside", backend)(w)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-3, 30])
def test_compiled_in_half_precision(dtype, size):
    def gradient(change):
        apply = by_an_operator(change)
        return compiled_gradient(lambda w: vmap(lambda x: apply(w) * x)(xs).sum(), "outside")(w)

    w, xs = torch.randn(3, dtype=dtype), size * torch.randn(4, 3, dtype=dtype)
    assert_close(gradient(lambda g: g / 3), xs.sum(0) / 3, 1e-2)
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        gradient(lambda g: g.clamp(-1, 1))


def test_compiled_one_sample_is_no_sum():
    clip, xs = by_an_operator(torch.sign), torch.randn(1, 3)
    gradient = compiled_gradient(lambda w: vmap(lambda x: clip(w) @ x)(xs).sum(), "outside")
    assert_close(gradient(torch.randn(3)), xs[0].sign())


@pytest.mark.parametrize(
    ("backend", "place"), [("eager", "outside"), ("aot_eager", "outside"), ("aot_eager", "inside")]
)
@pytest.mark.parametrize("way", [by_one_with_a_rule, by_an_operator])
def test_compiled_a_vmap_of_a_jvp_is_over_samples_and_jacfwd_is_not(way, backend, place):
    def tangents(apply):
        return lambda w: vmap(lambda x: jvp(lambda x: apply(w) * x, (x,), (x,))[1])(xs).sum()

    def both(w):
        return jacfwd(lambda x: clip(w) * x)(xs[0]).sum() + tangents(linear)(w)

    clip, linear = way(NONLINEAR["norm"]), way(LINEAR["reversed"])
    xs, w = torch.randn(4, 3), torch.randn(3)
    assert_close(compiled_gradient(both, place, backend)(w), 3**-0.5 - xs.sum(0) / 2)
    gradient = compiled_gradient(tangents(clip), place, backend)
    if way is by_one_with_a_rule and backend == "aot_eager":
        assert_close(gradient(w), (xs / xs.norm(dim=1, keepdim=True)).sum(0))
    else:
        with pytest.raises(RuntimeError, match="sum of their gradients"):
            gradient(w)


@pytest.mark.parametrize("change", [lambda g: g + g.abs() / 50, lambda g: g.clamp(-1, 1)])
@pytest.mark.parametrize("derive", [plain_grad, lambda f: compiled_gradient(f, "outside")])
def test_a_slight_bend_and_gradients_that_cancel_are_noticed(derive, change):
    apply, xs = by_an_operator(change), torch.tensor([[2.0], [-1.0], [-0.999999]]).expand(3, 3)
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        derive(lambda w: vmap(lambda x: apply(w) @ x)(xs).sum())(torch.randn(3))


def test_compiled_a_backward_writes_once():
    @torch.library.custom_op("summed_gradients::squared", mutates_args=())
    def squared(h: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        return h * h

    def save(ctx, inputs, output):
        ctx.slope, ctx.total = 2 * inputs[0].detach(), inputs[1]

    def backward(ctx, g):
        ctx.total.add_(g)
        return ctx.slope.mul_(g), None

    squared.register_fake(lambda h, total: torch.empty_like(h))
    squared.register_autograd(backward, setup_context=save)
    w, xs, seen = torch.randn(3, requires_grad=True), torch.randn(4, 3), torch.zeros(3)
    f = torch.compile(vmap(lambda x: squared(w, seen) @ x), backend="aot_eager", fullgraph=True)
    f(xs).sum().backward()
    assert_close((w.grad, seen), (2 * w * xs.sum(0), xs.sum(0)))


def test_a_custom_operator_on_mapped_tensors_may_have_any_backward():
    apply, xs = by_an_operator(lambda g: g.clamp(-0.1, 0.1)), torch.randn(4, 3)
    apply.register_vmap(lambda info, dims, h: (apply(h), dims[0]))

    def gradient(over):
        return plain_grad(lambda w: over(lambda x: apply(w * x).sin().sum())(xs).sum())(xs[0])

    assert_close(gradient(vmap), gradient(loop))


@pytest.mark.parametrize("way", [by_a_node_hook, by_an_operator])
def test_one_vmap_of_two_shares_the_tensor(way):
    apply, xs = way(NONLINEAR["norm"]), torch.randn(4, 3)
    with pytest.raises(RuntimeError, match="sum of their gradients"):
        grad(lambda w: vmap(lambda x: vmap(lambda y: apply(w) @ x * y)(x))(xs).sum())(xs[0])
    got = plain_grad(lambda w: jacfwd(lambda x: by_an_operator(torch.sign)(w) * x)(xs[0]).sum())
    assert_close(got(xs[1]), torch.ones(3))


def test_a_node_hook_that_reads_the_gradient_of_the_result():
    def apply(h):
        (h := h * 2).grad_fn.register_hook(lambda ins, outs: (ins[0] * outs[0], *ins[1:]))
        return h

    with pytest.raises(RuntimeError, match="sum of their gradients"):
        plain_grad(total(vmap, apply))(torch.randn(3))


def test_a_hook_on_the_node_of_a_leaf_gets_the_sum_as_in_a_loop():
    def gradient(over):
        w = torch.ones(3, requires_grad=True)

        def f(x):
            node.register_prehook(lambda gs: (gs[0].clamp(-1, 1),))
            return w @ x

        node = torch.autograd.graph.get_gradient_edge(w).node
        over(f)(xs).sum().backward()
        return w.grad

    xs = torch.randn(8, 3)
    assert_close(gradient(vmap), gradient(loop))


@pytest.mark.parametrize("derive", [grad, plain_grad])
def test_a_deprecated_module_hook_is_not_skipped_for_a_mapped_result(derive):
    layer, xs = torch.nn.Tanh(), torch.randn(4, 3)
    layer.register_backward_hook(lambda module, ins, outs: (2 * ins[0],))
    assert_close(vmap(layer)(xs.clone().requires_grad_()), xs.tanh())
    with pytest.raises(RuntimeError, match="register_full_backward_hook"):
        derive(lambda xs: vmap(layer)(xs).sum())(xs)
    with pytest.raises(TypeError):
        vmap(layer)(xs, xs)
    assert not layer._forward_hooks


@pytest.mark.parametrize("way", [by_a_hook, by_a_node_prehook])
def test_an_alarm_on_large_gradients_does_not_go_off_for_a_probe(way):
    def alarm(g):
        if g.abs().max() > 1e3:
            raise RuntimeError("the gradient has exploded")
        return g

    w = torch.randn(3)
    assert_close(plain_grad(total(vmap, way(alarm)))(w), plain_grad(total(loop, way(alarm)))(w))
