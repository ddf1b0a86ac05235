"""sparse_jacobian and sparse_hessian under torch.compile."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from helpers.compiling import compiled
from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian
from helpers.sparsity import PROGRAMS, chain, check, dense_hessian, dense_jacobian, entries_of
from torch_batchrules import sparse_hessian, sparse_jacobian

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("name", ["filled", "assembly", "arrow", "wide"])
def test_it_gives_eagers_csr_tensor(name):
    f, x = PROGRAMS[name], torch.randn(24)
    matrix = compiled(sparse_jacobian(f))(x)
    assert type(matrix) is torch.Tensor and matrix.layout == torch.sparse_csr
    check(matrix, dense_jacobian(f, x))
    assert torch.equal(entries_of(matrix), entries_of(sparse_jacobian(f)(x)))


def test_with_inductor():
    x = torch.randn(24)
    matrix = compiled(sparse_jacobian(PROGRAMS["stencil"]), "inductor")(x)
    check(matrix, dense_jacobian(PROGRAMS["stencil"], x))


def test_a_hessian_with_an_aux_that_is_used_in_the_graph():
    def energy(x):
        return chain(x).square().sum(), {"steps": 3, "mean": x.mean()}

    def step(x):
        matrix, aux = sparse_hessian(energy, has_aux=True)(x)
        return {"matrix": matrix, "product": matrix @ x, "aux": aux}

    x = torch.randn(8)
    got, want = compiled(step)(x), dense_hessian(lambda x: energy(x)[0], x)
    check(got["matrix"], want)
    assert_close(got["product"], want @ x)
    assert got["aux"] == {"steps": 3, "mean": x.mean()}


class Gather(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("index", torch.tensor([0, 2, 2]))
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return (x[self.index] * self.weight).sin()


def test_indices_and_weights_may_change():
    net, graphs = Gather(), []

    def counting(module, inputs):
        graphs.append(module)
        return module

    jacobian = compiled(
        lambda x, more: sparse_jacobian(lambda x: net(x) * x[more + 1])(x), counting
    )

    def check_with(more):
        x = torch.randn(6)
        matrix = jacobian(x, torch.tensor(more))
        check(matrix, dense_jacobian(lambda x: net(x) * x[torch.tensor(more) + 1], x))
        assert len(matrix.values()) <= 6

    check_with([0, 1, 2])
    net.weight.data.normal_()
    check_with([0, 1, 2])
    assert len(graphs) == 1
    check_with([4, 4, 0])
    net.index.numpy()[:] = [5, 1, 3]
    check_with([4, 4, 0])
    assert len(graphs) == 3


def test_indices_that_are_computed_or_written_in_the_graph():
    def step(x, places, index):
        index += 1
        near = places.mul(6).long()
        return sparse_jacobian(lambda x: torch.stack([x[near], x[index]]).sin())(x)

    jacobian, index = compiled(step), torch.tensor([0, 1])
    for _ in range(2):
        x, places = torch.randn(6), torch.rand(2)
        matrix = jacobian(x, places, index)
        check(matrix, torch.eye(6)[torch.cat([places.mul(6).long(), index])] * x.cos())


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_and_numbers_may_change(dynamic):
    def f(x, shift, scale):
        return scale * x * x.roll(shift, 1)

    jacobian = compiled(sparse_jacobian(f), dynamic=dynamic)
    for shape, shift, scale in ((4, 6), 2, 0.5), ((6, 4), 2, 1.5), ((6, 4), 3, 2.5):
        x = torch.randn(shape)
        check(jacobian(x, shift, scale), dense_jacobian(lambda x: f(x, shift, scale), x))  # noqa: B023


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its guard on an array fails under vjp")
def test_an_index_from_a_python_number_or_an_array():
    array = np.array([2, 0, 1, 3])

    def step(x, shift):
        index = (torch.arange(4) + shift) % 4
        return sparse_jacobian(lambda x: x[index][array].sin())(x)

    jacobian, x = compiled(step), torch.randn(4)
    for shift in 1, 2, 3:
        check(jacobian(x, shift), torch.eye(4).roll(-shift, 0)[array] * x.cos())


def test_under_vmap_and_grad():
    index = torch.tensor([3, 0, 3])

    def loss(jacobian):
        return lambda w, x: jacobian(lambda x: chain(x * w)[index])(x).sin().sum()

    ours = loss(lambda f: lambda x: sparse_jacobian(f)(x).values())
    w, xs = torch.randn(5), torch.randn(3, 5)
    want = loop(plain_grad(loss(plain_jacobian)), (None, 0))(w, xs)
    assert_close(compiled(vmap(grad(ours), (None, 0)))(w, xs), want)
    batch = compiled(vmap(sparse_jacobian(chain)))(xs)
    assert_close(batch.to_dense(), loop(plain_jacobian(chain))(xs))


def test_nested_and_in_the_weights_of_a_module():
    net, x = Gather(), torch.randn(4)

    def outer(jacobian):
        inner = jacobian(lambda x, w: functional_call(net, {"weight": w}, x))
        return jacobian(lambda w: inner(x, w).to_dense())

    w = torch.randn(3)
    check(compiled(outer(sparse_jacobian))(w), outer(plain_jacobian)(w).reshape(-1, 3))


def test_no_grad_inside():
    def f(x):
        with torch.no_grad():
            scale = x.exp()
        return x * scale

    x = torch.randn(4)
    check(compiled(sparse_jacobian(f))(x), x.exp().diag())


def test_a_branch_breaks_the_graph():
    def f(x):
        return chain(x) if x[0] > 0 else x.flip(0).exp()

    jacobian = compiled(lambda x: sparse_jacobian(f)(x * 2), fullgraph=False)
    for x in torch.randn(5).abs() * torch.tensor([[1], [-1]]):
        check(jacobian(x), dense_jacobian(f, x * 2))
