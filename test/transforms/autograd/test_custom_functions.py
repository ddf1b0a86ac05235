"""autograd.Function in all its styles, custom operators and TorchScript."""

import numpy as np
import pytest
import torch
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from helpers.oracles import assert_close, loop, normal, plain_grad, plain_jacobian, run_python
from helpers.programs import FIRST, check, first_order, mlp, two_orders


class Several(Function):
    """Two results with derivatives, two without, and arguments of every kind."""

    @staticmethod
    def forward(ctx, x, factor, y, index, options):
        product, above = (x * y).exp(), (x > 0).to(x.dtype)
        ctx.save_for_backward(x, None, y, product)
        ctx.factor, ctx.more = factor, {"index": [index], "name": options["name"]}
        ctx.mark_non_differentiable(above)
        return product, factor * x * index, above, x.argmax()

    @staticmethod
    def backward(ctx, first, second, _above, _argmax):
        x, _, y, product = ctx.saved_tensors
        dx = first * product * y + second * ctx.factor * ctx.more["index"][0]
        dy = first * product * x if ctx.needs_input_grad[2] else None
        return dx if ctx.needs_input_grad[0] else None, None, dy, None, None


def several(x, y, index):
    product, scaled, above, where = Several.apply(x, 0.5, y, index, {"name": "it"})
    return product * above + where, scaled


@two_orders
def test_several_results_and_kinds_of_argument(stack):
    check(stack, several, normal(2, 3), normal(3), lambda: torch.randint(3, (3,)))


class SquareInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.before = x.clone()
        ctx.mark_dirty(x)
        return x.mul_(x)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.before


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class ExpInPlaceWithRules(Function):
    backward = staticmethod(ExpInPlace.backward)

    @staticmethod
    def forward(x):
        return x.exp_()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(*inputs)
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def jvp(ctx, t):
        return t.mul_(ctx.saved_tensors[0])

    @staticmethod
    def vmap(_info, in_dims, x):
        return ExpInPlaceWithRules.apply(x), in_dims[0]


@two_orders
@pytest.mark.parametrize("function", [SquareInPlace, ExpInPlace, ExpInPlaceWithRules])
def test_mark_dirty(stack, function):
    def f(x):
        y = x.sin() * 1
        assert function.apply(y) is y
        return y * x

    check(stack, f, normal(3))


class Untrue(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.inside = x.abs() < 1
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return -3 * g * ctx.inside


class Unchanged(Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: g.flip(0))


class OnlyBackward(Function):
    forward = staticmethod(lambda x, scale=2.0: scale * x.sinh())
    backward = staticmethod(lambda ctx, g: (ctx.scale * g * ctx.saved_tensors[0].cosh(), None))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])


class OwnVmap(OnlyBackward):
    forward = staticmethod(lambda x, scale=2.0: torch.from_numpy(scale * np.sinh(x.numpy())))
    vmap = staticmethod(lambda info, dims, x, scale: (OwnVmap.apply(x, scale), dims[0]))


class OwnJvp(OnlyBackward):
    jvp = staticmethod(lambda ctx, t, _: ctx.scale * t * ctx.saved_tensors[0].cosh())


class Complete(OwnJvp):
    generate_vmap_rule = True


class Broadcasting(Function):
    """It leaves a sum and a conversion to autograd, and takes None for zero."""

    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.expand(2, 3) * 1, x * 2

    @staticmethod
    def backward(ctx, first, second):
        return first if second is None else first + second


@two_orders
@pytest.mark.parametrize(
    "f",
    [
        *(c.apply for c in (Untrue, Unchanged, OnlyBackward, OwnVmap, OwnJvp, Complete)),
        lambda x: Broadcasting.apply(x)[0],
    ],
    ids=lambda f: getattr(f, "__self__", f).__name__,
)
def test_the_users_backward_is_the_derivative(stack, f):
    check(stack, lambda x, w: f(x.sin() * w).sin(), normal(3), normal(3))


def test_a_backward_outside_vmap_acts_on_each_sample():
    class Clip(Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g / g.norm())

    w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3)
    losses = [over(lambda x: Clip.apply(w * x).sin())(x).sum() for over in (vmap, loop)]
    assert_close(*(torch.autograd.grad(loss, w) for loss in losses))


class Once(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@first_order
def test_once_differentiable(stack):
    check(stack, lambda x: Once.apply(x * x) * x, normal(3), oracle=lambda x: (x * x).sin() * x)


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
def test_once_differentiable_refuses_a_second_derivative(outer, inner):
    with pytest.raises(RuntimeError, match="once_differentiable"):
        outer(inner(Once.apply))(torch.randn(3))


def test_custom_fwd_casts_under_autocast():
    x = torch.randn(2, 3, dtype=torch.bfloat16)
    f = lambda x: Once.apply(x).sum()  # noqa: E731
    with torch.autocast("cpu"):
        assert vmap(f)(x).dtype == torch.float32
        torch.testing.assert_close(vmap(grad(f))(x), loop(plain_grad(f))(x))


class AllNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.values = x.numpy().copy()
        ctx.largest = int(x.argmax())
        return torch.from_numpy(np.sin(ctx.values) * (1 + ctx.largest))

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.numpy() * np.cos(ctx.values) * (1 + ctx.largest))


class NumpyForward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0].cos())


class Detaching(NumpyForward):
    backward = staticmethod(lambda ctx, g: g.detach() * ctx.saved_tensors[0].cos())


@pytest.mark.parametrize("stack", [s for s in FIRST if s != "vjp"])
def test_a_body_that_cannot_be_mapped_loops(loops, stack):
    check(stack, AllNumpy.apply, normal(3), oracle=lambda x: x.sin() * (1 + x.argmax()))


def test_numpy_needs_no_loop_without_vmap():
    x = torch.randn(3)
    assert_close(
        grad(lambda x: AllNumpy.apply(x).square().sum())(x), (2 * x).sin() * (1 + x.argmax()) ** 2
    )


def test_a_looping_forward_keeps_the_derivatives_of_its_backward(loops):
    x = torch.randn(2, 3)
    assert_close(vmap(hessian(lambda x: NumpyForward.apply(x).sum()))(x), -x.sin().diag_embed())


def test_a_backward_that_detaches_still_gives_a_tangent(loops):
    x, v = torch.randn(2, 3)
    assert_close(jvp(Detaching.apply, (x,), (v,))[1], v * x.cos())


def with_backward(backward):
    class Doubling(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    Doubling.backward = staticmethod(lambda ctx, g: backward(g))
    return Doubling.apply


@pytest.mark.parametrize(
    "hide",
    [
        torch.detach,
        lambda g: g.data,
        lambda g: torch.tensor(g.tolist()),
        torch.no_grad()(torch.clone),
    ],
)
def test_a_backward_that_hides_only_a_part(loops, hide):
    x, v = torch.randn(2, 3)
    assert_close(jvp(with_backward(lambda g: g + hide(g * 1)), (x,), (v,))[1], 2 * v)


def test_a_backward_that_only_logs_its_gradient_does_not_loop():
    x, v, log = *torch.randn(2, 3), []
    f = with_backward(lambda g: log.append(g.detach().norm()) or 2 * g)
    assert_close(jvp(f, (x,), (v,))[1], 2 * v)


def test_a_loop_is_refused_with_the_fallback_off():
    with pytest.raises(RuntimeError, match="AllNumpy cannot be mapped"):
        vmap(AllNumpy.apply)(torch.randn(2, 3))


class Noisy(Function):
    forward = staticmethod(lambda ctx, x: x + torch.randn(3))


class NoisyLoop(Function):
    forward = staticmethod(lambda ctx, x: x.numpy().sum() + torch.randn(3))


@pytest.mark.parametrize("function", [Noisy, NoisyLoop])
def test_randomness(function, request):
    if function is NoisyLoop:
        request.getfixturevalue("loops")
    x = torch.zeros(2, 3)
    assert torch.equal(*vmap(function.apply, randomness="same")(x))
    assert not torch.equal(*vmap(function.apply, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(function.apply)(x)


def test_the_wrong_number_of_gradients():
    class Short(Function):
        forward = staticmethod(lambda ctx, x, y: x * y)
        backward = staticmethod(lambda ctx, g: g)

    with pytest.raises(RuntimeError, match=r"incorrect number of gradients \(expected 2, got 1\)"):
        grad(lambda x: Short.apply(x, x))(torch.ones(()))


@torch.library.custom_op(
    "batchrules_test::scaled",
    mutates_args=(),
    schema="(Tensor[] xs, Tensor w, *, int power=2) -> Tensor[]",
)
def scaled(xs, w, *, power=2):
    return [x**power * w for x in xs]


def _remember(ctx, inputs, keyword_only_inputs, output):
    ctx.power = keyword_only_inputs["power"]
    ctx.save_for_backward(*inputs[0], inputs[1])


def _scaled_backward(ctx, gs):
    *xs, w = ctx.saved_tensors
    pairs, n = list(zip(gs, xs, strict=True)), ctx.power
    return [g * n * x ** (n - 1) * w for g, x in pairs], sum(g * x**n for g, x in pairs)


def _scaled_vmap(info, dims, xs, w, *, power=2):
    def first(t, dim):
        return t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)

    return scaled(list(map(first, xs, dims[0])), first(w, dims[1]), power=power), [0] * len(xs)


scaled.register_autograd(_scaled_backward, setup_context=_remember)
scaled.register_vmap(_scaled_vmap)


@two_orders
def test_a_custom_operator(stack):
    check(stack, lambda a, b, w: scaled([a, b.sin()], w, power=3), *[normal(3)] * 3)


def test_a_custom_operator_in_plain_forward_mode():
    x, v = torch.randn(2, 3)
    with forward_ad.dual_level(), torch.no_grad():
        tangent = forward_ad.unpack_dual(scaled([forward_ad.make_dual(x, v)], x)[0]).tangent
    assert_close(tangent, 2 * x * x * v)


def test_a_custom_operator_with_no_formula_raises():
    @torch.library.custom_op("batchrules_test::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    for transform in (jacfwd, jacrev):
        with pytest.raises(RuntimeError, match="register_autograd"):
            transform(opaque)(torch.ones(2))


def test_what_was_defined_before_the_import():
    script = """
import torch
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: 2 * g)
twice = Twice.apply
@torch.library.custom_op("early::thrice", mutates_args=())
def thrice(x: torch.Tensor) -> torch.Tensor:
    return 3 * x
thrice.register_autograd(lambda ctx, g: 3 * g)
import torch_batchrules
print(torch.func.jvp(lambda x: twice(thrice(x)), (torch.ones(()),), (torch.ones(()),))[1].item())
"""
    assert run_python("-c", script) == "6.0\n"


def gelu(x, gain: float = 0.5):
    return gain * x * (1 + torch.tanh(0.8 * (x + 0.04 * x * x * x)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("source", [gelu, mlp], ids=["function", "module"])
def test_torchscript_after_it_has_optimised(source):
    plain = source if source is gelu else source()
    scripted = torch.jit._script.script(plain)  # 2.16 drops the public name
    for _ in range(4):
        scripted(torch.randn(3, requires_grad=True)).sum().backward()
    for stack in ["vmap", "vmap vjp", "vjp vmap", "vmap jvp", "jvp vjp"] * 2:
        check(stack, scripted, normal(3), oracle=plain)
    if source is gelu:
        x = torch.randn(3)
        assert_close(jacrev(lambda x: scripted(x, gain=2.0))(x), 4 * plain_jacobian(gelu)(x))


@pytest.mark.parametrize("stack", ["jvp", "vjp", "vjp vjp", "vjp jvp", "vmap jvp", "vjp vmap"])
def test_a_forward_that_asks_what_requires_a_gradient(stack):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.is_needed = x.requires_grad
            ctx.save_for_backward(x)
            return x.sin()

        backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0].cos() * ctx.is_needed)

    check(
        stack, lambda x, w: Sine.apply(w) * x, normal(3), normal(3), oracle=lambda x, w: w.sin() * x
    )


@pytest.mark.parametrize("transform", [grad, jacrev])
def test_a_container_on_ctx_stays_the_users_own(transform):
    class Exchange(Function):
        @staticmethod
        def forward(ctx, x, shared):
            ctx.shared = shared
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            earlier, ctx.shared["g"] = ctx.shared["g"], g
            return g * ctx.shared["scale"] + earlier, None

    def f(x):
        shared = {"g": torch.zeros(3), "scale": 1}
        y = Exchange.apply(Exchange.apply(x, shared), shared)
        shared["scale"] = 3
        return y.sum()

    assert_close(transform(f)(torch.randn(3)), torch.full((3,), 10.0))


class Picked(Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, scale, places: (x * scale)[places])

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, of_x, of_scale, of_places):
        x, scale, places = ctx.saved_tensors
        return (of_x * scale + x * of_scale)[places] * (1 if of_places is None else torch.nan)


class PickedWithRule(Picked):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, dims, x, scale, places):
        return torch.stack([Picked.apply(row, scale, places) for row in x.unbind(dims[0])]), 0


@pytest.mark.parametrize("function", [Picked, PickedWithRule])
def test_a_jvp_gets_zeros_for_a_constant_and_none_for_integers(function):
    xs, ts, scale, places = *torch.randn(2, 4, 3), torch.randn(3), torch.tensor([2, 0])
    got = jvp(vmap(lambda x: function.apply(x, scale, places)), (xs,), (ts,))[1]
    assert_close(got, (ts * scale)[:, places])
