"""What only an accelerator shows, on the pretended one.

Torch cannot forget a device, so the ordinary suite runs these tests in a process of their own.
"""

import gc
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vjp, vmap
from torch.utils.checkpoint import checkpoint

from helpers.gpu_attention import by_hand
from helpers.loops import check_compiled
from helpers.oracles import (
    Case,
    assert_close,
    loop,
    normal,
    operators_of,
    plain_grad,
    plain_jacobian,
    run_python,
    widen,
)

IS_PRETENDED = torch.get_default_device().type != "cpu"
on_the_device = pytest.mark.skipif(not IS_PRETENDED, reason="it runs under --pretend-device")


@pytest.mark.skipif(IS_PRETENDED, reason="this is that process")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="the device does not compile against it")
def test_in_a_process_with_the_device():
    files = __file__, Path(__file__).with_name("test_added_transforms.py")
    said = run_python("-m", "pytest", "-q", "-rs", "--pretend-device", *files)
    assert " passed" in said and "it runs under --pretend-device" not in said


@on_the_device
def test_it_behaves_like_a_gpu():
    x, threads = torch.ones(3, requires_grad=True), []
    with pytest.raises(RuntimeError, match="same device"):
        x + x.cpu()
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.sum().backward()
    assert threads and threading.current_thread() not in threads
    on_the_cpu = torch.get_rng_state()
    assert not F.dropout(torch.rand(9)).equal(F.dropout(torch.rand(9)))
    assert torch.get_rng_state().equal(on_the_cpu)
    q = torch.randn(1, 2, 4, 8)
    names = operators_of(F.scaled_dot_product_attention, q, q, q)
    assert "_scaled_dot_product_efficient_attention" in names


@on_the_device
def test_the_jacobian_of_half_attention():
    q, k, v = torch.randn(3, 1, 2, 4, 8).half()
    want = plain_jacobian(by_hand)(*widen((q, k, v)))
    assert_close(jacrev(F.scaled_dot_product_attention)(q, k, v), want, 1e-2)


@on_the_device
def test_the_jacobian_of_a_checkpoint_has_the_dropout_mask_of_its_result():
    def twice(x):
        y = checkpoint(lambda x: F.dropout(x * 3), x, use_reentrant=False)
        return y, y

    jacobian, result = jacrev(twice, has_aux=True)(torch.ones(40))
    assert_close(jacobian, result.diag())


@on_the_device
def test_each_sample_has_its_own_attention_dropout():
    q, identity = torch.randn(1, 1, 8, 8), torch.eye(8)[None, None]

    def attend(v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    def weights_and_gradient(_):
        weights, pull_back = vjp(attend, identity)
        return weights, pull_back(torch.ones_like(weights))[0]

    weights, gradient = vmap(weights_and_gradient, randomness="different")(torch.zeros(4))
    assert len(weights.unique(dim=0)) == 4
    assert_close(gradient[..., 0], weights.sum(-2), 1e-5)


@on_the_device
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_ctc_loss_with_lengths_on_the_cpu(dims, reduction):
    targets = torch.randint(1, 4, (2, 2))
    lengths = [[6, 5], [4, 6], [5, 5]], [[2, 1], [1, 2], [2, 2]]
    args = torch.randn(3, 6, 2, 4).double(), *(torch.tensor(n, device="cpu") for n in lengths)
    args = [x[0] if dim is None else x for x, dim in zip(args, dims, strict=True)]

    def loss(x, *lengths):
        return F.ctc_loss(x.log_softmax(2), targets, *lengths, reduction=reduction).sum()

    assert_close(vmap(loss, dims)(*args), loop(loss, dims)(*args))
    assert_close(vmap(grad(loss), dims)(*args), loop(plain_grad(loss), dims)(*args))


def written_into(x, number):
    x = x.clone()
    x[0] = number
    return x.add_(number)


WITH_A_NUMBER = {
    "mul": torch.mul,
    "first": lambda x, number: number / x - number,
    "alias": torch.true_divide,
    "pow": lambda x, number: x.abs() ** number,
    "where": lambda x, number: torch.where(x > number, x, number),
    "addcmul": lambda x, number: x.addcmul(x, number),
    "lerp": lambda x, number: x.lerp(x.sin(), number),
    "masked_fill": lambda x, number: x.masked_fill(x > 0, number),
    "fill_": lambda x, number: x.clone().fill_(number) * x,
    "in place": written_into,
    "comparison": lambda x, number: x * ((x > 0) & (number > 0)),
}


@on_the_device
@pytest.mark.parametrize("stack", ["vmap", "vmap vmap", "vmap vjp", "vjp vmap", "vmap jvp"])
@pytest.mark.parametrize("f", WITH_A_NUMBER.values(), ids=WITH_A_NUMBER)
def test_a_mapped_number_on_the_cpu(f, stack):
    def with_it_on_the_cpu(x, number):
        return f(x, number.cpu())

    for seed in range(3):
        Case.of(with_it_on_the_cpu, normal(3), normal(), oracle=f).under(stack, seed).check()


@on_the_device
def test_that_number_leaves_the_dtype_alone():
    x = torch.ones(2, 3, dtype=torch.float32)
    assert (
        vmap(torch.mul)(x, torch.ones(2, dtype=torch.float64, device="cpu")).dtype == torch.float32
    )


@on_the_device
@pytest.mark.parametrize("place", ["cpu", None])
def test_a_hook_finds_the_state_of_its_levels(place):
    module = torch.nn.Module()
    module.register_buffer("limit", torch.tensor(3.0))

    def loss(x):
        y = x * 1
        y.register_hook(lambda g: g / g.norm() if g.norm() > module.limit else g)
        return y.square().sum().to(place)

    xs = torch.tensor([[0.1, 0.2], [3.0, 4.0]])
    assert_close(vmap(grad(loss))(xs), torch.tensor([[0.2, 0.4], [0.6, 0.8]]), 1e-6)
    alive = weakref.ref(module)
    module = None
    gc.collect()
    assert alive() is None


@on_the_device
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases refuse the loop")
def test_compiled_loops():
    def program(f, w, v, xs):
        def settle(h):
            body = lambda i, h: (i + 1, f.cond(h[0] > 0, torch.sin, torch.cos, (w @ h + xs[i],)))  # noqa: E731
            return f.while_loop(lambda i, h: (h.sum() > 0) & (i < 3), body, (0, h))[1]

        return settle(f.scan(lambda h, x: ((h @ w + x).tanh(), None), v, xs)[0])

    check_compiled(program, "vmap vjp", backend="aot_eager")
