"""requires_grad_, autograd.grad and backward inside transforms, and their batched gradients."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop, normal, operators_of, plain_grad
from helpers.programs import check, is_plain, mlp, two_orders


def force(x, w):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad((w * x).sin().sum(), x, create_graph=True)
    return slope * w


def curvature(x, w):
    x = x.clone().requires_grad_()
    y = (x * w).tanh()
    (first,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    return torch.autograd.grad(first.square().sum(), x, create_graph=True)[0]


@two_orders
@pytest.mark.parametrize("f", [force, curvature])
def test_autograd_grad(stack, f):
    check(stack, f, normal(2, 3), normal(3), tol=1e-8)


@pytest.mark.skipif(
    "disallow_implicit_grad_accumulation" not in inspect.signature(torch.autograd.grad).parameters,
    reason="an option of newer releases",
)
def test_options_reach_the_engine():
    def slope(f, x):
        f(x.requires_grad_()).backward(disallow_implicit_grad_accumulation=True)
        return x.grad

    x = torch.randn(3)
    assert_close(vmap(lambda x: slope(torch.sin, x))(x), x.cos())
    with pytest.raises(RuntimeError, match="accumulat"):
        vmap(lambda x: slope(lambda x: x.sin() * x.cos(), x))(x)


def test_an_argument_of_vmap_is_left_as_it_was():
    def f(x):
        x.requires_grad = True
        assert x.requires_grad
        return torch.autograd.grad(x.square().sum(), x)[0]

    x = torch.randn(3, 2)
    assert_close(vmap(f, 1, 1)(x), 2 * x)
    assert not x.requires_grad


def test_a_captured_tensor_under_grad():
    t = torch.randn(3)

    def residual(w, t):
        (slope,) = torch.autograd.grad((w * t.requires_grad_()).sin().sum(), t, create_graph=True)
        return slope.square().sum()

    w = torch.randn(3)
    assert_close(grad(lambda w: residual(w, t))(w), plain_grad(residual)(w, t.detach().clone()))
    assert is_plain(t)


def test_a_captured_tensor_that_is_only_differentiated_is_refused():
    t = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"clone\(\).requires_grad_\(\)"):
        grad(lambda w: torch.autograd.grad((w * t).sum(), t, allow_unused=True)[0].sum())(
            t.detach()
        )


def test_a_captured_mapped_result_has_no_gradient():
    w = torch.randn(3, requires_grad=True)
    assert not vmap(lambda x: grad(lambda _: x)(torch.ones(2)))(w * 2).any()


@pytest.mark.parametrize("twice", [False, True])
def test_gradients_of_shared_weights_loop(loops, twice):
    net = mlp()

    def f(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(net(x).square().sum(), [x, *net.parameters()])

    x = torch.randn(2, 4, 3)
    want = loop(loop(f))(x) if twice else loop(f)(x)
    assert_close(vmap(vmap(f))(x) if twice else vmap(f)(x), want)


@pytest.mark.parametrize("stack", ["vmap", "vmap vmap"])
def test_descent_with_backward(stack):
    net = mlp().requires_grad_(False)

    def attack(x):
        step = torch.zeros(3).requires_grad_()
        for _ in range(2):
            hidden = net[0](x + step)
            hidden.retain_grad()
            net[1:](hidden).square().sum().backward()
            net(step).sum().backward()
            with torch.no_grad():
                step -= 0.1 * step.grad
            step.grad = None
        return step.detach(), hidden.grad

    check(stack, attack, normal(3))


def test_backward_adds_up_the_gradients_of_shared_weights():
    net, x = mlp(), torch.randn(4, 3)

    def f(x):
        for _ in range(2):
            net(x).square().sum().backward()
        return x

    loop(f)(x)
    want = [p.grad for p in net.parameters()]
    net.zero_grad()
    vmap(f)(x)
    assert_close([p.grad for p in net.parameters()], want)
    with pytest.raises(RuntimeError, match=r"Use torch\.func\.grad"):
        vmap(lambda x: f(x) * net[0].weight.grad)(x)
    assert all(type(p.grad) is torch.Tensor for p in net.parameters())


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_inside_grad():
    def penalty(w, x):
        x = x.clone().requires_grad_()
        (w * x).sin().sum().backward(create_graph=True, inputs=[x])
        return x.grad.square().sum()

    w, x = torch.randn(3), torch.randn(4, 3)
    assert_close(vmap(grad(penalty), (None, 0))(w, x), loop(plain_grad(penalty), (None, 0))(w, x))


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("stack", ["vmap", "vmap vjp"])
def test_the_functional_api_inside(stack, vectorize):
    def f(x, vectorize=vectorize):
        return functional.jacobian(lambda x: x.cumsum(0).sin(), x, True, vectorize=vectorize)

    check(stack, f, normal(3), oracle=lambda x: f(x, False))


@pytest.mark.parametrize("api", ["vjp", "jvp", "vhp", "hvp"])
@pytest.mark.parametrize("stack", ["vmap", "vmap vmap", "vjp", "vmap vjp", "vjp vmap"])
def test_the_functional_products_inside(stack, api):
    def f(x, v):
        g = (lambda x: x.cumsum(0).sin().sum()) if "h" in api else (lambda x: x.cumsum(0).sin())
        return getattr(functional, api)(g, x, v, create_graph=True)

    check(stack, f, normal(3), normal(3))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorize_does_not_loop(strategy):
    def f(x, y):
        return F.layer_norm(F.gelu(x * y), x.shape).softmax(0), torch.polar(x.exp(), y).conj().imag

    def jacobian(n, vectorize=True):
        torch.manual_seed(0)
        options = {"vectorize": True, "strategy": strategy} if vectorize else {}
        return functional.jacobian(f, (torch.randn(n), torch.randn(n)), **options)

    assert_close(jacobian(3), jacobian(3, False))
    assert operators_of(jacobian, 3) == operators_of(jacobian, 6)


def test_is_grads_batched_with_an_unused_input_and_a_checkpoint():
    x, unused = torch.randn(2, 3).unbind()
    x.requires_grad_(), unused.requires_grad_()
    y = torch.utils.checkpoint.checkpoint(lambda x: x.exp().sin(), x, use_reentrant=False)
    got = torch.autograd.grad(
        y, (x, unused), torch.eye(3), is_grads_batched=True, allow_unused=True
    )
    assert got[1] is None
    assert_close(got[0], (x.exp() * x.exp().cos()).diag())


@pytest.mark.parametrize("api", ["jacobian", "hessian", "vjp", "jvp", "vhp", "hvp"])
def test_the_functional_api_in_inference_mode(api):
    def run():
        x = torch.arange(3.0)
        return getattr(functional, api)(
            lambda x: x.sin().sum(), x, *[x] * (api in ("jvp", "vhp", "hvp"))
        )

    with torch.inference_mode():
        got = run()
    assert_close(got, run())


def test_clipping_with_foreach():
    def clipped(a, b):
        params = [torch.zeros_like(g) for g in (a, b)]
        params[0].grad, params[1].grad = a.clone(), b.clone()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        return [p.grad for p in params]

    a, b = torch.randn(4, 2, 3), torch.randn(4, 2)
    assert_close(vmap(clipped)(a, b), loop(clipped)(a, b))


class Softplus(torch.autograd.Function):
    """Its backward reads both its input and its output."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp().log1p())
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * (x - y).exp()


@torch.library.custom_op("batchrules_test::softplus", mutates_args=())
def softplus(x: torch.Tensor) -> torch.Tensor:
    return x.exp().log1p()


softplus.register_autograd(
    Softplus.backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
)
softplus.register_vmap(lambda info, dims, x: (softplus(x), dims[0]))


def recomputed(x):
    return torch.utils.checkpoint.checkpoint(F.softplus, x, use_reentrant=False)


@pytest.mark.parametrize("stack", ["jvp", "vmap jvp", "jvp vmap", "jvp jvp", "vjp jvp", "jvp vjp"])
@pytest.mark.parametrize("layer", [Softplus.apply, softplus, recomputed], ids="foc")
def test_forward_mode_over_a_backward_written_in_python(stack, layer):
    def force(layer):
        def f(x, w):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(layer(x * w).sin().sum(), x, create_graph=True)[0]

        return f

    check(stack, force(layer), normal(3), normal(3), oracle=force(F.softplus))


@pytest.mark.parametrize("collection", [iter, set])
def test_backward_takes_any_iterable_of_inputs(collection):
    if collection is iter and torch.__version__ < "2.7":
        pytest.skip("that release asks for their number, in eager too")

    def slope(x):
        x = x.detach().requires_grad_()
        torch.autograd.backward(x.sin().sum(), inputs=collection([x]))
        return x.grad

    x = torch.randn(2, 3)
    assert_close(vmap(slope)(x), loop(slope)(x))
