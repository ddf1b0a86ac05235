"""The private operators reach no foreign tensor subclass, and stay in no decomposed program."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import linalg, nn
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.func import grad, hessian, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from helpers.linalg_cases import leibniz
from helpers.oracles import Case, assert_close, loop, normal, plain_grad, plain_jacobian
from helpers.stock_torch import stock_python
from torch_batchrules.transforms.graphs.export import stock_forms

aten = torch.ops.aten
SCHEMAS = Path(__file__).parents[2] / "aten_native/native_functions.yaml"
PRIVATE = set(re.findall(r"^- func: (\w+)", SCHEMAS.read_text(), re.M))


def weights(gates, state=3):
    """Makes w_ih, w_hh, b_ih and b_hh out of one matrix, so that they are of its class."""

    def make(a):
        w = torch.cat([a * (0.3 - 0.2 * k) for k in range(gates)])
        return [w, w[:, :state].cos(), w[:, 0], w[:, 1]]

    return make


def layer(op, gates):
    def run(a):
        both_ways = weights(gates)(a) + weights(gates)(a.mT)
        steps, h = torch.stack([a, a.sin(), a.cos()]), torch.stack([a, -a])
        state = (h, h.sin()) if op is torch.lstm else h
        return op(steps, state, both_ways, True, 1, 0.0, False, True, False)[0]

    return run


def projected_lstm(a):
    params = [*weights(4, state=2)(a), a[:2]]
    state = a[None, :, :2], a[None]
    return torch.lstm(torch.stack([a, a.sin()]), state, params, True, 1, 0.0, False, False, False)[
        0
    ]


#: Each is a function of one 3 x 3 matrix.
FUNCTIONS = {
    "det": linalg.det,
    "slogdet": lambda a: linalg.slogdet(a)[1],
    "solve": lambda a: linalg.solve(a, a[0].sin()),
    "inv": linalg.inv,
    "lu": lambda a: linalg.lu_factor_ex(a)[0],
    "gru": layer(torch.gru, 3),
    "lstm": layer(torch.lstm, 4),
    "relu": layer(torch.rnn_relu, 1),
    "projected lstm": projected_lstm,
    "gru cell": lambda a: torch.gru_cell(a, a.sin(), *weights(3)(a)),
    "block_diag": lambda a: torch.block_diag(a, a[0], a[:0]),
    "cdist": lambda a: torch.cdist(a, a.sin() + 1),
}


def test_every_private_operator_has_a_stock_form():
    assert set(stock_forms._PRIVATE_OPERATORS) == PRIVATE


class KnowsOnlyStock(torch.Tensor):
    """A wrapper that runs stock's operators, and like most wrappers expects no composite one."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in PRIVATE | {"einsum", "linalg_det", "matmul"}
        # The conjugate bit of an inner tensor would be ignored here.
        op = aten.conj_physical.default if op is aten._conj.default else op
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def unwrapped(tree):
    return tree_map_only(KnowsOnlyStock, lambda t: t.inner, tree)


@pytest.mark.parametrize("stack", ["vmap", "vmap vjp", "vjp vmap", "vmap vjp vjp"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_subclass_under_transforms(name, stack):
    """The matrix is a subclass, and then only the last argument, which may be a cotangent."""
    case = Case.of(FUNCTIONS[name], normal(3, 3)).under(stack)
    args = case.arguments()
    want = case.tested(*args)
    for first in {0, len(args) - 1}:
        got = case.tested(*args[:first], *map(KnowsOnlyStock, args[first:]))
        assert_close(unwrapped(got), want, 1e-8)


def of_rank(rank, n=4, dtype=torch.float64):
    return (torch.randint(-3, 4, (n, rank)) @ torch.randint(-3, 4, (rank, n))).to(dtype)


@pytest.mark.parametrize("rank", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_plain_autograd_through_det_of_a_subclass(dtype, rank):
    a = of_rank(rank, dtype=dtype) * (1 + 2j if dtype.is_complex else 1)
    v = torch.randn_like(a)

    def three_orders(det, a):
        y, found = det(a.requires_grad_()).real, []
        for _ in range(3):
            found += torch.autograd.grad(y, a, create_graph=True)
            y = (found[-1] * v).real.sum()
        return found

    got = three_orders(linalg.det, KnowsOnlyStock(a.clone()))
    assert_close(unwrapped(got), three_orders(leibniz, a), 1e-7)


@pytest.fixture(scope="module")
def distribute():
    if not dist.is_available():
        pytest.skip("this build has no torch.distributed")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda x: distribute_tensor(x, mesh, [Shard(0)])
    dist.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its DTensor lacks these operators")
@pytest.mark.parametrize("name", ["det", "slogdet", "solve", "inv", "lu", "gru cell"])
def test_a_dtensor(distribute, name):
    x, f = normal(4, 3, 3)(), FUNCTIONS[name]

    def loss(a):
        return f(a).sin().sum()

    want = loop(plain_grad(loss))(x)
    assert_close(vmap(f)(distribute(x)).full_tensor(), loop(f)(x))
    assert_close(vmap(grad(loss))(distribute(x)).full_tensor(), want)
    leaf = distribute(x[0]).requires_grad_()
    assert_close(torch.autograd.grad(loss(leaf), leaf)[0].full_tensor(), want[0])


def private_calls(graph):
    names = (getattr(node.target, "__name__", "").partition(".")[0] for node in graph.nodes)
    return PRIVATE.intersection(names)


def test_tracing_keeps_the_fast_operators():
    def f(a):
        return linalg.det(a) + FUNCTIONS["gru cell"](a).sum()

    with FakeTensorMode():
        traced = make_fx(vmap(grad(f)))(torch.empty(4, 3, 3))
    assert private_calls(traced.graph) >= {"_linalg_small_det", "_linalg_cofactor", "_rnn_scan"}
    assert not stock_forms._decompositions().keys() & select_decomp_table().keys()


class Program(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def exported(f, x, **options):
    return torch.export.export(Program(f), (x,), strict=False, **options)


def total(*names):
    return lambda a: sum(FUNCTIONS[name](a).sin().sum() for name in names)


_RUN_ON_STOCK = """
import json, sys, torch
for path in sys.argv[1:]:
    program = torch.export.load(path)
    print(json.dumps(program.module()(torch.load(path + ".input")).tolist()))
"""


def test_stock_torch_runs_the_decomposed_programs(tmp_path):
    """Between them the programs hold every private operator."""
    matrices = total("det", "slogdet", "solve", "inv", "lu", "block_diag", "cdist")
    cell = total("gru cell")
    programs = [
        (vmap(grad(matrices)), loop(plain_grad(matrices)), (4, 3, 3)),
        (jacrev(grad(cell)), plain_jacobian(plain_grad(cell)), (3, 3)),
    ]
    held, paths, wanted = set(), [], []
    for f, oracle, shape in programs:
        program, other = exported(f, normal(*shape)()), normal(*shape)()
        held |= private_calls(program.graph)
        paths.append(tmp_path / f"{len(paths)}.pt2")
        torch.export.save(program.run_decompositions(), paths[-1])
        torch.save(other, f"{paths[-1]}.input")
        wanted.append(oracle(other))
    assert held == PRIVATE
    lines = subprocess.check_output([stock_python(), "-c", _RUN_ON_STOCK, *paths]).splitlines()
    got = [torch.tensor(json.loads(line), dtype=torch.float64) for line in lines[-len(paths) :]]
    assert_close(got, wanted, 1e-7)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its zero tangents need concrete sizes")
def test_an_exported_hessian_of_det_is_right_at_singular_matrices_and_any_batch_size():
    samples = {"x": {0: torch.export.Dim("samples", min=2, max=64)}}
    program = exported(vmap(hessian(linalg.det)), normal(3, 4, 4)(), dynamic_shapes=samples)
    program = program.run_decompositions({})
    assert not private_calls(program.graph)
    x = torch.stack([*(of_rank(rank) for rank in range(5)), torch.eye(4).double()])
    assert_close(program.module()(x), loop(plain_jacobian(plain_grad(leibniz)))(x), 1e-7)


@pytest.mark.skipif("2.7" <= torch.__version__ < "2.13", reason="it cannot save a vmap's nodes")
def test_a_program_that_was_not_decomposed_still_loads(tmp_path):
    x = normal(4, 3, 3)()
    torch.export.save(exported(vmap(FUNCTIONS["solve"]), x), tmp_path / "program.pt2")
    program = torch.export.load(tmp_path / "program.pt2")
    assert_close(program.module()(x), loop(FUNCTIONS["solve"])(x))
