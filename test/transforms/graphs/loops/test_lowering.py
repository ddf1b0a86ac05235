"""Loops through Inductor itself. Each loop takes it seconds, so each test checks several things."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.func import grad, vmap

from helpers.compiling import compiled, without_inductor
from helpers.loops import PYTHON, TORCH, check_compiled
from helpers.oracles import assert_close, loop, plain_grad
from helpers.programs import Counted
from torch_batchrules.transforms.graphs import compiler_internals
from torch_batchrules.transforms.graphs.loops import lowering, small_operators

pytestmark = pytest.mark.skipif(
    torch.get_default_device().type not in ("cpu", "cuda"), reason="Inductor lacks the device"
)


def loss(f, w, xs, leak=0.25):
    def step(h, x):
        h = leak * h + (h @ w + x).tanh()
        return h, h.square().sum()

    return f.scan(step, torch.zeros(3), xs)[1].mean()


def test_other_lengths_compile_nothing(monkeypatch):
    graphs, loops = Counted(without_inductor), Counted(compiler_internals.compile_with_inductor)
    monkeypatch.setattr(compiler_internals, "compile_with_inductor", loops)
    ours = compiled(vmap(grad(lambda w, xs: loss(TORCH, w, xs)), (None, 0)), graphs, dynamic=True)
    theirs, w = loop(plain_grad(lambda w, xs: loss(PYTHON, w, xs)), (None, 0)), torch.randn(3, 3)
    for xs in torch.randn(2, 6, 3), torch.randn(2, 9, 3), torch.randn(2, 4, 3):
        assert_close(ours(w, xs), theirs(w, xs))
    assert (graphs.calls, loops.calls) == (1, 2)


def solves(f, matrices, x):
    """Repeats a solve for as long as the result is large."""

    def body(i, x):
        return i + 1, f.cond(x[0] > 0, torch.sin, torch.tanh, (torch.linalg.solve(matrices[i], x),))

    return f.while_loop(lambda i, x: (i < 3) & (x.abs().sum() > 0.5), body, (0, x))[1]


@pytest.mark.parametrize("in_cpp", [True, False])
def test_a_mapped_while_loop_and_its_errors(in_cpp, monkeypatch):
    monkeypatch.setattr(lowering, "loops_in_cpp", in_cpp)
    ours = compiled(vmap(lambda *args: solves(TORCH, *args)), without_inductor)
    matrices, xs = torch.randn(5, 3, 2, 2), torch.randn(5, 2)
    # The first sample takes no step, so its matrices may be singular.
    xs[0], matrices[0] = 0.1, 0
    got, sources = run_and_get_code(ours, matrices, xs)
    assert_close(got, loop(lambda *args: solves(PYTHON, *args))(matrices, xs))
    if in_cpp and xs.is_cpu:
        assert any("while (1)" in source for source in sources)
    xs[0] = 1
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        ours(matrices, xs)
    assert_close(ours(matrices, 0 * xs), 0 * xs)


def test_a_branch_that_no_sample_takes_is_skipped():
    def f(x, i):
        return TORCH.cond(i < 3, lambda: x[i] * 1, lambda: x.sum(), ())

    ours, xs = compiled(vmap(f)), torch.randn(2, 3)
    for indices in torch.tensor([[5, 6], [1, 7]]):
        assert_close(ours(xs, indices), loop(lambda x, i: x[i] if i < 3 else x.sum())(xs, indices))


def test_a_sampler_draws_anew_at_each_step():
    def chain(x):
        def step(h, _):
            proposal = h + torch.randn(())
            return proposal.where(torch.rand(()) < 0.9, h), None

        return TORCH.scan(step, x, torch.zeros(100))[0]

    ends = compiled(vmap(chain, randomness="different"))(torch.zeros(2000))
    assert 80 < ends.var() < 100


def test_a_loop_that_inductor_cannot_compile_runs_with_a_warning(monkeypatch):
    def fail(*args):
        raise OSError("no compiler")

    monkeypatch.setattr(compiler_internals, "compile_with_inductor", fail)
    with pytest.warns(UserWarning, match="runs in Python instead: no compiler"):
        check_compiled(lambda f, w, v, xs: loss(f, w, xs * v, 0.3), "vmap")


def test_the_quick_tanh_is_accurate():
    sizes = torch.cat([torch.logspace(-30, 2, 100_000), torch.linspace(0, 1, 100_000)]).cpu()
    x = torch.cat([sizes, -sizes, sizes.new_tensor([torch.inf, -torch.inf, torch.nan])]).float()
    got = small_operators.decompositions()[torch.ops.aten.tanh.default](x)
    torch.testing.assert_close(got.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_small_solve_pivots_as_lapack_does(size):
    solve = small_operators.decompositions()[torch.ops.aten._linalg_small_solve.default]
    matrices = torch.randint(-1, 2, (200, size, size), device="cpu").double()
    right = torch.randn(200, size, 3, device="cpu")
    (got, codes), (want, wanted_codes) = (
        solve(matrices, right),
        torch.linalg.solve_ex(matrices, right),
    )
    assert torch.equal(codes, wanted_codes)
    assert_close(got[codes == 0], want[codes == 0])
