"""sparse_jacobian and sparse_hessian as a user calls them, in eager."""

import functools
import inspect
import itertools
import logging
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, functionalize, grad, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian
from helpers.programs import Counted
from helpers.sparsity import PROGRAMS, chain, check, dense_hessian, dense_jacobian, entries_of
from torch_batchrules import SparseMatrix, laplacian, sparse_hessian, sparse_jacobian
from torch_batchrules.transforms.graphs.sparsity import colouring, patterns, plans, replays

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.fixture
def log(caplog):
    """torch's loggers do not pass their records on to the root's handlers."""
    logger = logging.getLogger("torch.func.sparsity")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_pattern_is_exact(name):
    f, x = PROGRAMS[name], torch.randn(24)
    matrix, want = sparse_jacobian(f)(x), dense_jacobian(f, x)
    assert matrix.layout == torch.sparse_csr
    check(matrix, want)
    assert torch.equal(entries_of(matrix), want != 0)


# Older releases have no second derivative of grid_sample.
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"samples"}))
def test_the_hessian_of_least_squares(name):
    def loss(x):
        return PROGRAMS[name](x).abs().square().sum()

    x = torch.randn(24)
    check(sparse_hessian(loss)(x), dense_hessian(loss, x))


@pytest.mark.parametrize(
    "f, colours",
    [
        (chain, "3 colours in forward mode"),
        (lambda x: x.view(2, -1).sin().sum(1), "1 colour in reverse mode"),
        (PROGRAMS["arrow"], "2 colours in forward mode and 1 colour in reverse mode"),
        (lambda x: torch.cat([x * x[0], x.view(4, -1).sum(1)]), "in forward mode and"),
    ],
)
def test_it_takes_the_cheapest_mode(log, f, colours):
    x = torch.randn(60)
    check(sparse_jacobian(f)(x), dense_jacobian(f, x))
    assert colours in log.text


@pytest.mark.parametrize("transform", [sparse_jacobian, sparse_hessian])
def test_the_log_names_the_line_that_made_it_dense(log, transform):
    def f(x):
        y = chain(x)
        y = y - y.mean()
        return y.sin() if transform is sparse_jacobian else y.sin().sum()

    transform(f)(torch.randn(20))
    assert f"became dense at {__file__}:{inspect.getsourcelines(f)[1] + 2}:" in log.text


@pytest.mark.parametrize("argnums", [0, -1, (2, 0)])
def test_trees_argnums_and_aux(argnums):
    def f(a, n, b):
        result = {"y": a["x"].sin() * a["s"] * n, "z": [b * b.flip(0), a["x"][:0]]}
        return result, {"n": n, "b": b + 1, "name": "kept"}

    args = {"x": torch.randn(3), "s": torch.randn(())}, 2, torch.randn(2, 2).float()
    got, aux = sparse_jacobian(f, argnums, has_aux=True)(*args)
    want = jacrev(f, argnums, has_aux=True)(*args)[0]
    assert got.keys() == want.keys()
    for matrix, dense in zip(tree_leaves(got), tree_leaves(want), strict=True):
        check(matrix, dense.reshape(matrix.shape), 1e-6)
    assert (aux["n"], aux["name"]) == (2, "kept") and torch.equal(aux["b"], args[2] + 1)


def test_a_hessian_in_two_arguments_with_an_aux():
    def f(a, b):
        return (a * b).sin().sum(), a + b

    a, b = torch.randn(2, 4)
    got, aux = sparse_hessian(f, (0, 1), has_aux=True)(a, b)
    want = torch.autograd.functional.hessian(lambda a, b: f(a, b)[0], (a, b))
    for matrix, dense in zip(tree_leaves(got), tree_leaves(want), strict=True):
        check(matrix, dense)
        assert len(matrix.values()) == 4
    assert_close(aux, a + b)


def test_the_weights_of_a_module():
    net, tokens = (
        nn.Sequential(nn.Embedding(9, 2), nn.Tanh(), nn.Linear(2, 3)),
        torch.tensor([4, 1]),
    )
    weights = {name: w.detach() for name, w in net.named_parameters()}
    got = sparse_jacobian(functional_call, 1)(net, weights, tokens)
    for name, dense in jacrev(functional_call, 1)(net, weights, tokens).items():
        check(got[name], dense.reshape(6, -1))
        assert len(got[name].values()) == dense.count_nonzero()


@pytest.mark.parametrize("shapes", [((0,), (3,)), ((3,), (0,)), ((), ())])
def test_no_elements_or_one(shapes):
    x, y = (torch.randn(shape) for shape in shapes)
    matrix = sparse_jacobian(lambda x: y * x.sum())(x)
    check(matrix, y.reshape(-1, 1).expand(y.numel(), x.numel()))


def test_a_constant_has_no_entries():
    assert len(sparse_jacobian(lambda x: torch.ones(2))(torch.randn(3)).values()) == 0


@pytest.mark.parametrize(
    "f, x, complaint",
    [
        (torch.sin, torch.ones(2, dtype=torch.complex64), "real floating point"),
        (torch.sin, torch.arange(2), "real floating point"),
        (torch.sin, [], "at least one tensor"),
        (torch.argmax, torch.ones(2), "has_aux=True"),
        (lambda x: x + torch.ones(3), torch.ones(2), "must match the size"),
    ],
)
def test_bad_input_is_named(f, x, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        sparse_jacobian(f)(x)


def test_tracers_that_hide_values_are_refused():
    def values(x):
        return sparse_jacobian(chain)(x).values()

    with pytest.raises(RuntimeError, match=r"Use torch\.compile"):
        make_fx(values)(torch.randn(4))
    with pytest.raises(RuntimeError, match="functionalize"):
        functionalize(values)(torch.randn(4))


# What changes between calls.


def test_the_work_is_kept(monkeypatch):
    def f(x, scale):
        return scale * chain(x)

    sparse_jacobian(f)(torch.randn(9), 1.0)
    monkeypatch.delattr(patterns, "find")
    monkeypatch.delattr(colouring, "choose")
    x = torch.randn(9)
    check(sparse_jacobian(f)(x, 2.5), 2.5 * dense_jacobian(chain, x))


@pytest.mark.parametrize("name", ["chain", "filled"])
def test_each_call_runs_the_function_once_and_to_its_end(name):
    begun = Counted(PROGRAMS[name])
    ended = Counted(torch.sin)
    jacobian = sparse_jacobian(Counted(lambda x: ended(begun(x))))
    for calls in range(1, 13):
        x = torch.randn(24)
        check(jacobian(x), dense_jacobian(lambda x: PROGRAMS[name](x).sin(), x))
        assert begun.calls == ended.calls == calls


def test_a_constant_that_the_function_caches(monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_WAIT", 1)
    weights = functools.cache(lambda: torch.linspace(1, 2, 6))
    jacobian = sparse_jacobian(Counted(lambda x: weights() * x.sin()))
    for x in torch.randn(5, 6):
        check(jacobian(x), (torch.linspace(1, 2, 6) * x.cos()).diag())


def test_calls_that_overlap_on_two_threads_leave_the_compiler_on():
    """The first call to begin is also the first to end."""
    first_began, second_began = threading.Event(), threading.Event()

    def first(x):
        first_began.set()
        assert second_began.wait(60)
        return x.sin()

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(sparse_jacobian(first), torch.ones(2))
        assert first_began.wait(60)
        sparse_jacobian(lambda x: second_began.set() or x * call.result(60).values())(torch.ones(2))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_threads_share_a_function(monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_WAIT", 0)
    xs = torch.randn(12, 6)
    with ThreadPoolExecutor(3) as pool:
        for x, matrix in zip(xs, pool.map(sparse_jacobian(Counted(chain)), xs), strict=True):
            check(matrix, dense_jacobian(chain, x))


AT_ZERO = {
    "product": lambda x: x * x.roll(1),
    "relu": lambda x: (x - x.roll(1)).relu(),
    "where": lambda x: torch.where(x > 0, x.roll(1), x),
    "largest": lambda x: x.view(2, 3).max(1).values,
    "sorted": lambda x: x.view(2, 3).sort().values,
    "own index": lambda x: x[(x > 0).long()],
    "own place": lambda x: torch.zeros(2).index_add(0, (x > 0).long(), x),
    "pool": lambda x: F.max_pool1d(x[None], 2),
}


@pytest.mark.parametrize("name", AT_ZERO)
def test_a_zero_at_the_first_point_is_no_part_of_the_pattern(name):
    f = AT_ZERO[name]
    jacobian = sparse_jacobian(f)
    first = entries_of(jacobian(torch.zeros(6)))
    for x in torch.randn(4, 6):
        check(jacobian(x), dense_jacobian(f, x))
        assert torch.equal(entries_of(jacobian(x)), first)


class Doubled(torch.autograd.Function):
    """Its derivative is not that of its forward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g + g.flip(0)


CHANGES = {
    "index in place": lambda s: s["index"].copy_(torch.tensor([5, 5, 0])),
    "index through NumPy": lambda s: s["index"].numpy().fill(2),
    "new index": lambda s: s.update(index=torch.tensor([1, 2, 4])),
    "longer index": lambda s: s.update(index=torch.tensor([1, 2, 4, 0])),
    "weight": lambda s: s["weight"].normal_(),
    "mask": lambda s: s["mask"].logical_not_(),
    "shift": lambda s: s.update(shift=2),
    "number": lambda s: s.update(number=3.0),
    "layer": lambda s: s.update(layer=lambda x: x.cumsum(0)),
    "autocast": lambda s: s.update(layer=torch.autocast("cpu")(lambda x: x * 1)),
    "custom Function": lambda s: s.update(layer=Doubled.apply),
    "detach": lambda s: s.update(layer=lambda x: x.detach() * 1),
}


@pytest.mark.parametrize("is_quick", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_what_it_captures_may_change(name, is_quick, monkeypatch):
    monkeypatch.setattr(replays, "enabled", is_quick)
    monkeypatch.setattr(replays, "_FIRST_WAIT", 0)
    state = {"index": torch.tensor([0, 3, 3]), "weight": torch.zeros(6, 6), "shift": 1}
    state |= {"mask": torch.arange(6) < 3, "number": 0.0, "layer": lambda x: x * 1}

    def f(x):
        y = state["layer"](x).sin().roll(state["shift"]) + state["number"] * x
        y = torch.where(state["mask"], y, x.flip(0))
        return torch.cat([y[state["index"]], state["weight"][:1] @ x])

    # A new callable object starts with no work of an earlier test.
    jacobian = sparse_jacobian(Counted(f))
    for call in range(6):
        if call == 3:
            CHANGES[name](state)
        x = torch.randn(6)
        check(jacobian(x), dense_jacobian(f, x))


def test_an_index_from_captured_numbers_may_change(monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_WAIT", 0)
    places = torch.rand(4)
    jacobian = sparse_jacobian(f := Counted(lambda x: x[places.mul(6).long()].sin()))
    for call in range(6):
        if call == 3:
            places.uniform_()
        x = torch.randn(6)
        check(jacobian(x), dense_jacobian(f, x))
        assert len(jacobian(x).values()) == 4


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_fast_path_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_WAIT", 0)
    jacobian, x = sparse_jacobian(Counted(PROGRAMS[name])), torch.randn(24)
    for _ in range(2):
        jacobian(torch.randn(24))
    with monkeypatch.context() as patch:
        if name in ("stencil", "gather", "arrow"):
            patch.delattr(plans, "entries")
        quick = jacobian(x)
    monkeypatch.setattr(replays, "enabled", False)
    general = jacobian(x)
    assert_close(quick.values(), general.values(), 1e-14)
    assert torch.equal(entries_of(quick), entries_of(general))


def test_branches_and_new_shapes():
    def f(x):
        if x[0] > 0:
            return chain(x)
        return x.view(2, -1).sum(1) if x[1] > 0 else x[x > 0].exp()

    jacobian = sparse_jacobian(f)
    for size, _ in itertools.product((6, 8, 6), range(6)):
        x = torch.randn(size)
        check(jacobian(x), dense_jacobian(f, x))


def test_random_numbers_are_those_of_one_call():
    def f(x):
        return F.dropout(chain(x)) + x[torch.randperm(8)]

    x = torch.randn(8)
    torch.manual_seed(1)
    matrix, after = sparse_jacobian(f)(x), torch.rand(())
    torch.manual_seed(1)
    check(matrix, plain_jacobian(f)(x))
    assert torch.rand(()) == after


def test_indices_from_another_generator():
    draws, drawn = random.Random(0), []

    def f(x):
        drawn[:] = draws.sample(range(99), 9)
        return x[drawn]

    for _ in range(2):
        check(sparse_jacobian(f)(torch.randn(99)), torch.eye(99)[drawn])


def test_running_statistics_are_updated_once():
    ours, plain, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(4, 3)
    check(sparse_jacobian(ours)(x), plain_jacobian(plain)(x).view(12, 12))
    assert_close(ours.state_dict(), plain.state_dict())


# What an analysis of the function's own operators would get wrong.


class ThroughNumpy(Doubled):
    generate_vmap_rule = False

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.detach().numpy().cumsum())


class ThroughList(ThroughNumpy):
    @staticmethod
    def backward(ctx, g):
        return torch.tensor(g.tolist()[::-1])


class ThroughNumber(ThroughNumpy):
    @staticmethod
    def backward(ctx, g):
        return g + g[0].item()


class Detaching(Doubled):
    @staticmethod
    def backward(ctx, g):
        return g + g.detach()


@pytest.mark.parametrize("function", [Doubled, ThroughNumpy, ThroughList, ThroughNumber, Detaching])
def test_a_custom_backward(function):
    def f(x):
        return x.sin() + function.apply(x)

    x = torch.randn(5)
    warnings.filterwarnings("ignore", "There is a performance drop")
    torch._C._functorch._set_vmap_fallback_enabled(True)
    try:
        check(sparse_jacobian(f)(x), plain_jacobian(f)(x))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(False)


@pytest.mark.parametrize("outer", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_grad_stops_a_derivative_in_either_mode(outer):
    weight = torch.randn(8, requires_grad=True)

    def f(x):
        with torch.no_grad():
            scale = x.exp()
        return chain(x) * scale * weight

    x = torch.randn(8)
    with outer():
        matrix = sparse_jacobian(f)(x)
        dense = matrix.to_dense()
    assert_close(dense, dense_jacobian(f, x))
    assert matrix.requires_grad == (outer is torch.enable_grad)


def with_a_hook_if_needed(x):
    y = x.sin()
    if y.requires_grad:
        y.register_hook(lambda g: 3 * g)
    return y


def with_clipping(x):
    y = chain(x)
    y.register_hook(lambda g: g.clamp(-0.5, 0.5))
    return y


class Once(Doubled):
    generate_vmap_rule = False
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g.flip(0)))


def test_a_backward_that_is_once_differentiable(monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_WAIT", 1)
    jacobian = sparse_jacobian(Counted(Once.apply))
    for x in torch.randn(3, 4):
        check(jacobian(x), torch.eye(4).flip(0))


def force(x):
    x = x if x.requires_grad else x.detach().requires_grad_()
    return torch.autograd.grad(chain(x).square().sum(), x, create_graph=True)[0]


def padded(x):
    return F.embedding(torch.tensor([0, 2, 2]), x.view(3, 2), 0, scale_grad_by_freq=True)


@pytest.mark.parametrize(
    "f", [with_a_hook_if_needed, with_clipping, force, padded, lambda x: x.clamp(min=x.round())]
)
def test_it_is_plain_autograds_derivative(f):
    x = torch.tensor([1.0, 0.3, -2.0, 0.7, 0.1, 1.4])
    check(sparse_jacobian(f)(x), plain_jacobian(f)(x).view(6, 6))


def test_a_hook_on_a_gradient():
    def f(x):
        y = x.sin()
        y.register_hook(lambda g: g.roll(1))
        return y * 2

    x = torch.randn(5)
    check(sparse_jacobian(f)(x), plain_jacobian(f)(x))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_captured_sparse_matrix(layout):
    dense = [torch.eye(6).roll(shift, 0) * torch.randn(6) for shift in (1, 2)]
    x = torch.randn(6)
    jacobian = sparse_jacobian(lambda x, a: a @ x.sin() + x)
    for a in dense:
        matrix = jacobian(x, a.to_sparse(layout=layout))
        check(matrix, a * x.cos() + torch.eye(6))
        assert len(matrix.values()) == 12


# Inside other transforms.


def scaled(x, w):
    return chain(x * w).tanh()


USES = {
    "dense": (lambda m: m.to_dense(), lambda d: d),
    "times a vector": (lambda m: m @ torch.arange(6.0), lambda d: d @ torch.arange(6.0)),
    "from the left": (lambda m: torch.ones(2, 6) @ m, lambda d: torch.ones(2, 6) @ d),
    "values": (lambda m: m.values(), lambda d: d[torch.ones(6, 6).triu(-1).tril(1).bool()]),
}


@pytest.mark.parametrize("name", USES)
def test_under_vmap_grad_and_jvp(name):
    use, dense_use = USES[name]

    def ours(w, x):
        return use(sparse_jacobian(scaled)(x, w)).sin().sum()

    def plain(w, x):
        return dense_use(plain_jacobian(scaled)(x, w)).sin().sum()

    w, xs = torch.randn(6), torch.randn(3, 6)
    assert_close(vmap(grad(ours), (None, 0))(w, xs), loop(plain_grad(plain), (None, 0))(w, xs))
    assert_close(plain_grad(ours)(w, xs[0]), plain_grad(plain)(w, xs[0]))
    slope = jvp(lambda w: ours(w, xs[0]), (w,), (xs[1],))[1]
    assert_close(slope, plain_grad(plain)(w, xs[0]) @ xs[1])


def test_vmap_returns_a_batch_with_one_pattern():
    def f(x, index):
        return x[index].sin()

    xs, indices = torch.randn(3, 9), torch.randint(9, (3, 4))
    batch = vmap(sparse_jacobian(f))(xs, indices)
    assert isinstance(batch, SparseMatrix) and batch.shape == (3, 4, 9)
    assert batch.values().shape[1] <= 12
    assert_close(batch.to_sparse_csr().to_dense(), loop(plain_jacobian(f))(xs, indices))


def test_a_matrix_takes_new_dims_only_in_front():
    with pytest.raises(RuntimeError, match="only in front"):
        vmap(sparse_jacobian(torch.sin), out_dims=1)(torch.randn(3, 3))
    with pytest.raises(RuntimeError, match="must match"):
        pick = sparse_jacobian(lambda x, index: x[index])
        vmap(pick, chunk_size=1)(torch.randn(2, 3), torch.tensor([[0], [1]]))


def test_samples_that_branch():
    def f(x):
        return chain(x) if x[0] > 0 else x.flip(0).exp()

    xs = torch.randn(5, 6)
    assert_close(vmap(lambda x: sparse_jacobian(f)(x).to_dense())(xs), loop(plain_jacobian(f))(xs))


def test_they_nest():
    def values(x):
        return sparse_jacobian(chain)(x).values()

    def energy(x):
        return chain(x).square().sum()

    def plain_values(x):
        return plain_jacobian(chain)(x)[torch.ones(7, 7).triu(-1).tril(1).bool()]

    x = torch.randn(7)
    check(sparse_jacobian(values)(x), dense_jacobian(plain_values, x))
    want = dense_hessian(lambda x: plain_values(x).sin().sum(), x)
    check(sparse_hessian(lambda x: values(x).sin().sum())(x), want)
    with pytest.raises(RuntimeError, match="lose second derivatives"):
        dense_hessian(lambda x: values(x).sin().sum(), x)
    traces = plain_jacobian(lambda x: plain_jacobian(plain_grad(energy))(x).trace())
    check(sparse_jacobian(laplacian(energy))(x), traces(x)[None])
    want = plain_jacobian(plain_jacobian(plain_values))(x).diagonal(0, 1, 2).sum(-1)
    assert_close(laplacian(values)(x), want)


# The result.


def test_scipy_solves_with_it_and_cannot_change_the_plan():
    sparse = pytest.importorskip("scipy.sparse")
    x, b = torch.randn(2, 8)
    jacobian = sparse_jacobian(chain)
    for _ in range(2):
        matrix = jacobian(x)
        parts = matrix.values(), matrix.col_indices(), matrix.crow_indices()
        solution = sparse.linalg.spsolve(sparse.csr_array(parts, matrix.shape), b)
        assert_close(dense_jacobian(chain, x) @ torch.from_numpy(solution), b)
        matrix.col_indices().numpy().fill(0)


def test_nothing_is_dense():
    """A dense matrix of this size would take 13 GB."""
    size = 40_000
    x = torch.randn(size)
    matrix = sparse_jacobian(PROGRAMS["arrow"])(x)
    assert len(matrix.values()) == 3 * size - 1
    v = torch.randn(size)
    assert_close(matrix @ v, jvp(PROGRAMS["arrow"], (x,), (v,))[1], 1e-7)


def test_the_example_in_the_docs():
    pytest.importorskip("scipy")
    page = (Path(__file__).parents[3] / "docs/reference/sparse-jacobians.md").read_text()
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert names["values"].shape == (4, 9000) and names["for_scipy"].nnz == 9000
