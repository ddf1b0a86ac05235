"""The GPU's attention operators: values on stand-ins, shapes on fake tensors, and the real ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers import gpu_attention
from helpers.gpu_attention import KERNELS, by_hand
from helpers.oracles import (
    Case,
    OperatorLog,
    assert_close,
    loop,
    normal,
    operators_of,
    plain_jacobian,
    widen,
)
from helpers.programs import fallback_on

STACKS = ["vmap", "vmap vmap", "vmap vjp", "vjp vmap", "vmap vmap vjp", "vmap jvp", "jvp vjp"]
STACKS += ["vjp vjp", "jvp jvp", "vjp jvp", "vmap vjp jvp vjp"]


@pytest.fixture
def stand_ins():
    with torch.library._scoped_library("aten", "IMPL") as library:
        gpu_attention.register(library)
        yield


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "kernel,heads,bias,options",
    [
        *((kernel, 4, [], {"causal": True, "scale": 0.3}) for kernel in KERNELS),
        ("flash", 2, [], {}),
        ("efficient", 4, [normal(2, 4, 3, 5)], {}),
        ("efficient", 4, [normal(2, 1, 1, 5)], {}),
        ("efficient", 4, [normal(3, 5)], {}),
        ("cudnn", 2, [normal(1, 4, 3, 5)], {}),
        ("cudnn", 4, [normal(2, 3, 5)], {}),
        ("cudnn", 4, [normal(3, 5)], {}),
    ],
)
def test_against_the_formula(stand_ins, stack, kernel, heads, bias, options):
    case = Case.of(
        partial(KERNELS[kernel], **options),
        *(normal(2, 4, 3, 6), normal(2, heads, 5, 6), normal(2, heads, 5, 6), *bias),
        oracle=partial(by_hand, **options, ends_aligned=kernel == "flash"),
    )
    for seed in range(3):
        case.under(stack, seed).check()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_backward_outside_vmap(stand_ins, kernel):
    q = torch.randn(3, 1, 2, 4, 8).double().requires_grad_()
    ys = vmap(KERNELS[kernel])(q, q, q), loop(by_hand)(q, q, q)
    assert_close(*(torch.autograd.grad(y.sin().sum(), q) for y in ys))


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_backward_has_the_dropout_mask_of_its_forward(stand_ins, kernel):
    """Attention is linear in the values, so the gradient times them gives the result again."""
    q, k, v, g = torch.randn(4, 3, 2, 2, 4, 8).double()

    def both_ways(q, k, v, g):
        y, pull_back = vjp(lambda v: KERNELS[kernel](q, k, v, p=0.5), v)
        return (y * g).sum(), (pull_back(g)[0] * v).sum()

    assert_close(*vmap(both_ways, randomness="different")(q, k, v, g))

    _, pull_back = vjp(lambda v: KERNELS[kernel](q[0], k[0], v, p=0.5), v[0])
    with pytest.raises(RuntimeError, match="once for each sample"):
        vmap(pull_back)(g)
    torch._C._functorch._set_vmap_fallback_enabled(True)
    try:
        with pytest.warns(UserWarning, match="once for each sample"):
            assert_close(vmap(pull_back)(g), loop(pull_back)(g))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(False)


@pytest.mark.parametrize("kernel", KERNELS)
def test_other_derivatives_of_dropout_are_refused(stand_ins, kernel):
    q = torch.randn(1, 2, 4, 8)
    with pytest.raises(NotImplementedError, match=r"SDPBackend\.MATH"):
        jvp(lambda q: KERNELS[kernel](q, q, q, p=0.5), (q,), (q,))


def _by_batched_gradients(f):
    return partial(torch.autograd.functional.jacobian, f, vectorize=True)


@pytest.mark.parametrize("jacobian", [jacrev, _by_batched_gradients])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_backward_gets_out_as_the_forward_left_it(stand_ins, kernel, batch, order, jacobian):
    """One `out` serves all cotangents here. The stand-ins refuse a layout that a GPU misreads."""
    q, k, v = (torch.empty_permuted((batch, 2, 3, 8), order).half().normal_() for _ in range(3))
    want = plain_jacobian(by_hand)(*widen((q, k, v)))
    assert_close(jacobian(lambda q: KERNELS[kernel](q, k, v))(q), want, 1e-2)


def _dropped(kernel):
    """With the identity for values, the result is the weights, and its zeros are the mask."""
    q, v = torch.randn(2, 2, 8, 8).double(), torch.eye(8).double().expand(2, 2, 8, 8)

    def weights_and_gradient(_):
        weights, pull_back = vjp(lambda v: KERNELS[kernel](q, q, v, p=0.5), v)
        return weights, pull_back(torch.ones_like(weights))[0]

    return weights_and_gradient


@pytest.mark.parametrize("inner", ["different", "same"])
@pytest.mark.parametrize("outer", ["different", "same"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_dropout_follows_randomness_with_nothing_mapped(stand_ins, kernel, outer, inner):
    f = vmap(vmap(_dropped(kernel), randomness=inner), randomness=outer)
    weights, gradient = f(torch.zeros(2, 3))
    masks = weights.eq(0).flatten(2)
    assert len(masks.flatten(0, 1).unique(dim=0)) == (
        (2 if outer == "different" else 1) * (3 if inner == "different" else 1)
    )
    assert masks[0].equal(masks[1]) == (outer == "same")
    assert_close(gradient[..., 0], weights.sum(-2))


@pytest.mark.parametrize("kernel", KERNELS)
def test_dropout_in_a_vmap_that_splits(stand_ins, kernel):
    """A later run cannot repeat a fused kernel's draws, so it makes new ones."""
    signs, dropped = torch.tensor([1.0, -1, 1, -1]), _dropped(kernel)

    def parting_before(x):
        return dropped(x) if x > 0 else dropped(-x)

    def parting_after(x):
        results = dropped(x)
        return results if x > 0 else tuple(y.clone() for y in results)

    for f in (parting_before, parting_after):
        with fallback_on():
            weights, gradient = vmap(f, randomness="different")(signs)
        assert len(weights.eq(0).unique(dim=0)) == 4
        assert_close(gradient[..., 0], weights.sum(-2))


@pytest.mark.parametrize("kernel", KERNELS)
def test_dropout_is_refused_where_randomness_cannot_be_followed(stand_ins, kernel):
    q = torch.randn(3, 1, 2, 4, 8)
    for f in (_dropped(kernel), lambda q: KERNELS[kernel](q, q, q, p=0.5)):
        with pytest.raises(RuntimeError, match="randomness error mode"):
            vmap(f)(q)
        with pytest.raises(RuntimeError, match="randomness error mode"):
            vmap(vmap(f, randomness="different"))(q[None])
    with pytest.raises(RuntimeError, match="randomness='same'"):
        vmap(lambda q: KERNELS[kernel](q, q, q, p=0.5), randomness="same")(q)


@pytest.mark.parametrize("kernel", KERNELS)
def test_first_order_runs_each_kernel_once(stand_ins, kernel):
    f = vmap(grad(lambda *args: KERNELS[kernel](*args).sum(), (0, 1, 2)))
    names = operators_of(f, *torch.randn(3, 7, 1, 2, 5, 8))
    assert sum("attention" in name for name in names) == 2 and "bmm" not in names


@pytest.mark.parametrize("kernel", KERNELS)
def test_on_fake_gpu_tensors(kernel):
    """Autograd's engine wants a real GPU for a backward pass, so that runs on meta tensors."""
    f, shape = KERNELS[kernel], (3, 2, 4, 16, 8)
    with FakeTensorMode(), OperatorLog() as log:
        q = torch.empty(shape, device="cuda", dtype=torch.half)
        results = vmap(lambda q: jvp(f, (q, q, q), (q, q, q)))(q)
    assert all(y.is_cuda and y.shape == shape and y.dtype == torch.half for y in results)
    assert sum("attention" in name for name in log.names) == 1
    q = torch.empty(shape, device="meta", dtype=torch.half)
    assert vmap(grad(lambda q: f(q, q, q).sum()))(q).shape == shape


@pytest.mark.parametrize("stack", ["vmap vjp", "vjp vmap", "vmap jvp", "jvp vjp", "vjp vjp"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_the_devices_own_kernels(device, backend, masked, stack):
    mask = normal(2, 1, 1, 72)().half() if masked else None

    def tested(*args):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            on_device = [t if t is None else t.to(device).contiguous() for t in (*args, mask)]
            return F.scaled_dot_product_attention(*on_device).cpu()

    makers = [normal(2, 2, length, 64, dtype=torch.half, scale=0.5) for length in (64, 72, 72)]
    case = Case.of(tested, *makers, oracle=partial(by_hand, bias=mask))
    try:
        tested(*case.arguments())
    except RuntimeError:
        pytest.skip("the device has no such kernel for these operands")
    case.under(stack).check(3e-2)
