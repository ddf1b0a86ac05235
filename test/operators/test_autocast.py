"""Rules and front-mode kernels give eager's types under autocast, on CUDA as well as on the CPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch._subclasses import FakeTensorMode
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers.oracles import loop, operators_of, plain_vjp
from helpers.programs import fallback_on
from torch_batchrules import clipped_grad

CALLS = {
    "mm": (torch.mm, (3, 3), (3, 3)),
    "mv": (torch.mv, (3, 3), (3,)),
    "dot": (torch.dot, (3,), (3,)),
    "vdot": (torch.vdot, (3,), (3,)),
    "addmv": (torch.addmv, (3,), (3, 3), (3,)),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), (3, 3), (3, 3), (3, 3)),
    "bilinear": (F.bilinear, (2, 3), (2, 4), (5, 3, 4)),
    "chain_matmul": (torch.chain_matmul, (3, 3), (3, 3), (3, 3)),
    "kl_div": (lambda x, y: F.kl_div(x, y.abs(), reduction="sum"), (4,), (4,)),
    "soft_margin_loss": (lambda x, y: F.soft_margin_loss(x, y.detach()), (4,), (4,)),
    "triplet_margin_loss": (F.triplet_margin_loss, (2, 4), (2, 4), (2, 4)),
    "pdist": (F.pdist, (4, 3)),
    "renorm": (lambda x: x.renorm(2, 0, 1), (3, 3)),
    "vander": (torch.vander, (3,)),
    "cov": (torch.cov, (2, 5)),
    "solve": (
        lambda a, b: linalg.solve(a + 9 * torch.eye(3, device=a.device).to(a), b),
        (3, 3),
        (3,),
    ),
    "linear of a vector": (F.linear, (3,), (4, 3), (4,)),
    "linear, not contiguous": (lambda x, w, b: F.linear(x.mT, w, b), (2, 3, 5), (4, 3), (4,)),
    "attention": (F.scaled_dot_product_attention, *[(2, 3, 4)] * 3),
    "attention in parts": (
        sdpa_kernel(SDPBackend.MATH)(F.scaled_dot_product_attention),
        *[(2, 3, 4)] * 3,
    ),
    "tensordot": (torch.tensordot, (2, 3, 4), (3, 4, 2)),
    "tensorsolve": (lambda a, b: linalg.tensorsolve(a + 9 * torch.eye(3).to(a), b), (3, 3), (3,)),
    "pinverse": (lambda a: (a + 9 * torch.eye(3).to(a)).pinverse(), (3, 3)),
    "cdist by a product": (torch.cdist, (30, 3), (4, 3)),
    "cosine_similarity": (F.cosine_similarity, (2, 3), (2, 3)),
    "conv1d": (lambda x, w: F.conv1d(x, w.float()), (2, 3, 5), (4, 3, 2)),
    "prelu": (F.prelu, (2, 3), (3,)),
    "cross_entropy": (lambda x: F.cross_entropy(x, torch.tensor([0, 2])), (2, 3)),
    "nll_loss": (lambda x: F.nll_loss(x, torch.tensor([0, 2])), (2, 3)),
    "l1_loss": (F.l1_loss, (3,), (3,)),
    "rfft": (lambda x: torch.fft.rfft(x).abs(), (4,)),
    "cdist": (torch.cdist, (2, 3), (4, 3)),
    "stft": (lambda x, w: x.stft(4, window=w, return_complex=True), (16,), (4,)),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def outcome(f, *args):
    try:
        return f(*args)
    except (RuntimeError, NotImplementedError):
        return None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_types_and_values_on_the_cpu(name, dtype):
    f, *shapes = CALLS[name]
    args = [torch.randn(2, 2, *shape).to(dtype) for shape in shapes]
    with torch.autocast("cpu", torch.bfloat16):
        want = outcome(loop(loop(f)), *args)
        got = outcome(vmap(vmap(f)), *args)
    assert (got is None) == (want is None)
    if want is not None:
        tol = 1e-5 if want.dtype == dtype == torch.float32 and name != "bilinear" else 3e-2
        torch.testing.assert_close(got, want, rtol=tol, atol=tol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_derivatives_cast_no_part_of_an_operator_that_has_a_policy(device, name, dtype):
    f, *shapes = CALLS[name]
    args = tuple(torch.randn(shape).to(device, dtype) for shape in shapes)
    cast = torch.autocast(device, torch.bfloat16)(lambda *args: f(*args).real)
    if (want := outcome(cast, *args)) is None:
        pytest.skip("eager refuses these types")
    tol = 1e-5 if want.dtype == torch.float32 and name != "bilinear" else 3e-2
    got, pull_back = vjp(cast, *args)
    torch.testing.assert_close(got, want, rtol=tol, atol=tol)
    torch.testing.assert_close(jvp(cast, args, args)[0], want, rtol=tol, atol=tol)
    if gradients := outcome(plain_vjp, lambda *args: (cast(*args),), args, (want,)):
        tol = tol if dtype == torch.float32 else 3e-2
        torch.testing.assert_close(pull_back(want), gradients, rtol=10 * tol, atol=10 * tol)


EARLIER_CALLS = {
    "jacrev": lambda f, x: jacrev(f)(x),
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "grad of vmap": lambda f, x: grad(lambda x: vmap(f)(x[None]).sum())(x),
    "clipping": lambda f, x: clipped_grad(lambda w, x: f(w * x).sum(), 1)(x, x[None]),
}


@pytest.mark.parametrize("layer", [nn.Linear(3, 3), nn.Conv1d(3, 3, 1)], ids=["linear", "conv"])
@pytest.mark.parametrize("call", EARLIER_CALLS)
def test_a_transform_leaves_no_cast_of_a_captured_weight_in_the_cache(call, layer):
    x = torch.randn(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            EARLIER_CALLS[call](layer, x)
            layer.weight.add_(1)
        got = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        want = layer(x)
    assert got.equal(want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (got, want)))


def test_an_inner_grad_leaves_no_cast_of_the_outer_ones_weight():
    x = torch.ones(2, 3)

    def outer(w):
        with torch.no_grad():
            grad(lambda x: F.linear(x, w).sum())(x)
        return F.linear(x, w).sum()

    with torch.autocast("cpu", torch.bfloat16):
        assert grad(outer)(torch.ones(4, 3)).eq(2).all()


def test_the_weight_of_a_grad_is_cast_once():
    def casts(uses):
        x = torch.ones(2, 3, dtype=torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            names = operators_of(vjp, lambda w: [x.mm(w) for _ in range(uses)], torch.ones(3, 3))
        return names.count("_to_copy")

    assert casts(1) == casts(3) == 1


@pytest.mark.parametrize("policy", ["parts", "fallthrough"])
def test_the_policy_of_another_librarys_operator(policy):
    def product(x):
        return x @ x

    x = torch.ones(2, 3, 3)
    with torch.library._scoped_library("autocast_test", "FRAGMENT") as library:
        library.define(f"{policy}(Tensor x) -> Tensor")
        library.impl(policy, product, "CompositeImplicitAutograd")
        kernel = product if policy == "parts" else torch.library.fallthrough_kernel
        library.impl(policy, kernel, "AutocastCPU")
        op = getattr(torch.ops.autocast_test, policy)
        with torch.autocast("cpu", torch.bfloat16), fallback_on():
            # vmap loops over another library's operator.
            warnings.filterwarnings("ignore", "There is a performance drop")
            assert op(x).dtype == vjp(op, x)[0].dtype == vmap(op)(x).dtype == torch.bfloat16


def test_a_rule_leaves_autocast_as_it_found_it():
    x = torch.randn(2, 3, 3)

    def f(x):
        with pytest.raises(RuntimeError):
            x.addmv(x, x)
        return x[0].addmv(x, x[0]), x.mm(x)

    with torch.autocast("cpu", torch.bfloat16):
        assert [y.dtype for y in vjp(vmap(f), x)[0]] == [torch.float32, torch.bfloat16]
        assert torch.is_autocast_enabled("cpu")


@pytest.fixture
def cuda_autocast():
    """torch.autocast turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "name", ["mm", "addmv", "addmm_", "kl_div", "soft_margin_loss", "triplet_margin_loss", "renorm"]
)
def test_types_on_fake_cuda_tensors(name, dtype, cuda_autocast):
    f, *shapes = CALLS[name]
    with FakeTensorMode():
        one = [torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes]
        many = [torch.empty(2, *shape, dtype=dtype, device="cuda") for shape in shapes]
        assert vmap(f)(*many).dtype == f(*one).dtype


NORMS = {
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, None, True),
    "group_norm": lambda x, w: F.group_norm(x, 2, w),
    "instance_norm": lambda x, w: F.instance_norm(x, weight=w),
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w),
    "rms_norm": lambda x, w: F.rms_norm(x, (4,), w),
}


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("name", NORMS)
def test_types_of_norms_on_fake_cuda_tensors(name, dims, cuda_autocast):
    """Autocast runs some norms in float32 on CUDA, and none on the CPU."""
    with FakeTensorMode():
        x = torch.empty(3, 2, 4, 4, dtype=torch.float16, device="cuda")
        w = torch.empty(3, 4, device="cuda")
        one = [t.new_empty(t.shape[1:]) for t in (x, w)]
        args = [t if d == 0 else sample for t, sample, d in zip((x, w), one, dims, strict=True)]
        assert vmap(NORMS[name], dims)(*args).dtype == NORMS[name](*one).dtype


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("loss", [F.binary_cross_entropy, F.binary_cross_entropy_with_logits])
def test_half_cross_entropy_with_a_float32_weight(loss, autocast):
    x, target, weight = *torch.rand(2, 3, 4).mul(0.8).add(0.1).bfloat16(), torch.rand(3, 4)

    def f(x, target, weight):
        return loss(x, target, weight, reduction="none")

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        want = loop(f)(x, target, weight)
        for got in (vmap(f)(x, target, weight), vjp(lambda x: f(x, target, weight), x)[0]):
            torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def test_equal_compares_a_mapped_half_number_with_a_shared_float32_one_exactly():
    x, other = torch.full((2,), 0.1).bfloat16(), torch.tensor(0.1)
    assert not vmap(lambda x: torch.tensor(x.equal(other)))(x).any()
