"""Transforms on the device against plain autograd on the CPU, and what only a GPU would show."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from helpers.linalg_cases import leibniz, regular
from helpers.oracles import Case, OperatorLog, assert_close, loop, normal, plain_grad, plain_jvp
from helpers.rnn_cases import CELLS, LAYERS, module_case, weights

STACKS = ["vmap", "vmap vjp", "vjp vmap", "vmap jvp", "jvp vjp", "vmap vjp vjp"]


def moved(device, case):
    """The transforms then run on the CPU's tensors, and the function on the device."""

    def tested(*args):
        return tuple(y.cpu() for y in case.tested(*(x.to(device) for x in args)))

    return Case(tested, case.oracle, case.makers)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype,tolerance", [(torch.float64, 1e-9), (torch.half, 5e-2)], ids=str)
def test_recurrent_layers(device, kind, stack, dtype, tolerance):
    if kind == "relu" and dtype == torch.half:
        pytest.skip("rounding puts some unit on the other side of the kink")
    case = module_case(LAYERS[kind](3, 9, num_layers=2, bidirectional=True), dtype=dtype)
    moved(device, case).under(stack).check(tolerance)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", CELLS)
def test_recurrent_cells(device, kind, stack):
    moved(device, module_case(CELLS[kind](3, 5))).under(stack).check()


def positions(*shape):
    return lambda: torch.randint(4, shape)


OPERATORS = {
    "det": Case.of(linalg.det, regular(3, 3)),
    "slogdet": Case.of(lambda a: linalg.slogdet(a)[1], regular(3, 3)),
    "solve": Case.of(linalg.solve, regular(3, 3), normal(3, 2)),
    "block_diag": Case.of(torch.block_diag, normal(2, 3), normal(2, 2)),
    "take": Case.of(torch.take, normal(2, 3), positions(5)),
    "index_add": Case.of(lambda x, i, y: x.index_add(0, i, y), normal(4), positions(3), normal(3)),
    "embedding": Case.of(F.embedding, positions(5), normal(4, 3)),
    "layer_norm": Case.of(lambda x, w: F.layer_norm(x, (5,), w), normal(2, 5), normal(5)),
    "cumprod": Case.of(lambda x: x.cumprod(0), normal(5)),
    "matmul": Case.of(torch.matmul, normal(2, 3, 4), normal(2, 4, 2)),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(device, name, stack):
    moved(device, OPERATORS[name]).under(stack).check(1e-8)


@pytest.mark.parametrize("dims", [(0, 1), (2, 0), (1, 3)])
def test_grid_sample_along_different_dimensions(device, dims):
    """With align_corners, a GPU uses cuDNN's operator."""
    sample = functools.partial(F.grid_sample, align_corners=True)
    x, grid = normal(3, 2, 2, 4, 4)().movedim(0, dims[0]), normal(3, 2, 4, 5, 2)()
    grid = grid.movedim(0, dims[1])
    got = vmap(sample, dims)(x.to(device), grid.to(device))
    assert_close(got.cpu(), loop(sample, dims)(x, grid))


@pytest.mark.parametrize("lengths", [list, torch.tensor])
def test_per_sample_gradients_of_ctc_loss(device, lengths):
    """On a GPU, it first asks whether cuDNN or MIOpen can serve it."""

    def loss(x, labels):
        return F.ctc_loss(x.log_softmax(2), labels + 1, lengths([6, 5]), lengths([2, 1]))

    x, labels = normal(3, 6, 2, 5)(), positions(3, 2, 2)()
    got = vmap(grad(loss))(x.to(device), labels.to(device))
    assert_close(got.cpu(), loop(plain_grad(loss))(x, labels))


def unpool(x, indices):
    return F.max_unpool1d(x, indices, 2)


def test_a_bad_index_can_be_caught(device):
    x, indices = torch.ones(2, 1, 2, device=device), torch.tensor([[[0, 3]], [[0, 4]]])
    with pytest.raises(RuntimeError, match="invalid max index"):
        vmap(unpool)(x, indices.to(device))
    assert x.sum() == 4


def test_no_assertion_is_left_to_a_gpu():
    places = []

    class Assertions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten._assert_async:
                places.append(args[0].device.type)
            return func(*args, **(kwargs or {}))

    with FakeTensorMode(), Assertions():
        x = torch.empty(2, 1, 2, device="cuda")
        vmap(unpool)(x, x.long())
    assert places == ["cpu"]


@contextlib.contextmanager
def never_waiting(device):
    """On the CPU a dispatch mode has det's derivatives take the GPU's route."""
    if device == "cpu":
        with OperatorLog() as log:
            yield
        assert not {"_local_scalar_dense", "_linalg_cofactor", "nonzero"} & set(log.names)
    else:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def awkward_matrices(n, dtype):
    A = torch.randn(9, n, n, dtype=dtype)
    A[1], A[2], A[3, 0], A[4, :, -1] = 0, 1, 0, 0
    A[5], A[6, -1] = A[5].triu(1), 2 * A[6, 0]
    # The determinant is out of range, and the cofactors are not.
    extreme = torch.finfo(dtype).max ** (1 / (n - 0.4)) if n > 1 else 1
    A[7:] = linalg.qr(A[7:]).Q * torch.tensor([extreme, 1 / extreme], dtype=dtype)[:, None, None]
    return A


@pytest.mark.parametrize("n", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_the_derivatives_of_det_read_no_value(device, n, dtype):
    A, v = awkward_matrices(n, dtype), torch.randn(9, n, n, dtype=dtype)
    scale = A.abs().amax((1, 2), keepdim=True).double().clamp(min=1e-200)
    scale[1] = 1
    unit = A.to(torch.promote_types(dtype, torch.float64)) / scale
    want = torch.stack([plain_grad(lambda a: leibniz(a).real)(a) for a in unit]).detach()
    A, v, ones = A.to(device).requires_grad_(), v.to(device), torch.ones(9, dtype=dtype).to(device)
    det = linalg.det(A)
    with never_waiting(device):
        (gradient,) = torch.autograd.grad(det, A, ones)
    with forward_ad.dual_level(), never_waiting("cpu"):
        tangent = forward_ad.unpack_dual(linalg.det(forward_ad.make_dual(A.detach(), v))).tangent
    tolerance, size = 200 * torch.finfo(dtype).eps, scale ** (n - 1)
    assert_close(gradient.cpu() / size, want, tolerance)
    assert_close(tangent.cpu() / size.flatten(), (want.conj() * v.cpu()).sum((1, 2)), tolerance)


def with_dependent_lines(n, dtype):
    """Matrices with one or two zero columns at every place, one with a repeated one, and each .T"""
    places = list(itertools.combinations_with_replacement(range(n), 2))
    A = torch.randn(len(places) + 2, n, n, dtype=dtype)
    for matrix, columns in zip(A, places, strict=False):
        matrix[:, list(columns)] = 0
    A[-1, :, :2] = 2.0 ** torch.arange(n)[:, None]
    return torch.cat([A, A.mT])


def lu_up_to_a_zero_pivot(matrix):
    LU, pivots = matrix.clone(), torch.arange(1, len(matrix) + 1, dtype=torch.int32)
    for k in range(len(LU)):
        row = k + int(LU[k:, k].abs().argmax())
        if LU[row, k] == 0:
            break
        LU[[k, row]], pivots[k] = LU[[row, k]], row + 1
        LU[k + 1 :, k] /= LU[k, k].clone()
        LU[k + 1 :, k + 1 :] -= LU[k + 1 :, k].outer(LU[k, k + 1 :])
    return LU, pivots


class FactoringLikeCublas(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results, A = func(*args, **(kwargs or {})), args[0]
        if func is torch.ops.aten._linalg_det.default:
            is_transposed = A.is_contiguous() and not A.is_complex()
            LU, pivots = loop(lu_up_to_a_zero_pivot)(A.mT if is_transposed else A)
            signs = torch.where(pivots == torch.arange(1, A.shape[-1] + 1), 1, -1)
            return (LU.diagonal(0, 1, 2) * signs).prod(1), LU, pivots
        if func is torch.ops.aten.linalg_lu_factor_ex.default:
            return *loop(lu_up_to_a_zero_pivot)(A), results[2]
        return results


@pytest.mark.parametrize("n", [2, 3, 5])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_the_derivatives_of_det_after_a_zero_pivot(device, n, by_columns, dtype):
    A = with_dependent_lines(n, dtype)
    v, want = torch.randn_like(A), loop(plain_grad(lambda a: leibniz(a).real))(A)
    A = (A.mT.contiguous().mT if by_columns else A).to(device).requires_grad_()
    with FactoringLikeCublas() if device == "cpu" else contextlib.nullcontext():
        (gradient,) = torch.autograd.grad(linalg.det(A).real.sum(), A)
        with forward_ad.dual_level():
            det = linalg.det(forward_ad.make_dual(A.detach(), v.to(device)))
            tangent = forward_ad.unpack_dual(det).tangent
    assert_close(gradient.cpu(), want)
    assert_close(tangent.cpu(), (want.conj() * v).sum((1, 2)))
    assert_close(vmap(grad(lambda a: linalg.det(a).real))(A).cpu(), want)


def test_lu_of_singular_samples(device):
    A = with_dependent_lines(4, torch.float64).to(device)
    for mapped, shape in (vmap(linalg.lu), (-1,)), (vmap(vmap(linalg.lu)), (2, -1)):
        P, L, U = mapped(A.unflatten(0, shape))
        assert_close(P @ L @ U, A.unflatten(0, shape))


@pytest.mark.parametrize("kind", LAYERS)
def test_dual_weights(device, kind):
    layer, x = LAYERS[kind](3, 4).double(), torch.randn(5, 2, 3).double()
    params = tree_map(torch.clone, weights(layer))
    tangents = tree_map(torch.randn_like, params)

    def f(*values):
        given = dict(zip(params, values, strict=True))
        return (functional_call(layer, given, (x.to(values[0].device),))[0],)

    (want,) = plain_jvp(f, tree_leaves(params), tree_leaves(tangents))
    layer.to(device)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(params[k].to(device), tangents[k].to(device)) for k in params]
        assert_close(forward_ad.unpack_dual(f(*duals)[0]).tangent.cpu(), want)


def test_dual_weights_are_not_copied_into_cudnns_buffer(monkeypatch):
    layer = nn.LSTM(3, 4)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda t: pytest.fail("it asks"))
    with FakeTensorMode(), forward_ad.dual_level():
        empty = {k: torch.empty(p.shape, device="cuda") for k, p in layer.named_parameters()}
        duals = {k: forward_ad.make_dual(p, torch.empty_like(p)) for k, p in empty.items()}
        y = functional_call(layer, duals, (torch.empty(5, 2, 3, device="cuda"),))[0]
        assert forward_ad.unpack_dual(y).tangent.shape == (5, 2, 4)
