"""x[indices] = values, results that are not mapped, and x.data = y."""

import random

import pytest
import torch
from torch.func import grad, jvp, vmap

from helpers.oracles import Case, assert_close, loop, normal

SIZES = (3, 3, 3, 3)


def random_indexing(rng):
    """A function from index tensors to a subscript, and a maker for each of those."""
    mask = torch.eye(3, dtype=torch.bool)
    parts, makers, used = [], [], 0
    while used < 4 and (not makers or rng.random() < 0.7):
        kind = rng.choice(["slice", "slice", "index", "index", "mask"][: 4 + (used < 3)])
        kind = "index" if used == 3 and not makers else kind
        if kind == "mask" and used == 2 and not makers:
            continue
        used += 1 + (kind == "mask")
        parts.append({"slice": slice(None), "index": None, "mask": mask}[kind])
        if kind == "index":
            makers.append(lambda: torch.randperm(3))

    def subscript(indices):
        given = iter(indices)
        return tuple(next(given) if part is None else part for part in parts)

    return subscript, makers


@pytest.mark.parametrize("seed", range(60))
def test_assignment_through_indices(seed):
    rng = random.Random(seed)
    subscript, makers = random_indexing(rng)
    shape = torch.zeros(SIZES)[subscript([make() for make in makers])].shape

    def assign(x, values, *indices):
        x = x + 0 * values.sum() + 0 * sum(i.sum() for i in indices)
        x[subscript(indices)] = values
        return x, x[subscript(indices)]

    case = Case.of(assign, normal(*SIZES), normal(*shape[rng.randint(0, len(shape)) :]), *makers)
    for stack in ("vmap", "vmap vjp", "vmap vmap"):
        case.under(stack, seed).check()


@pytest.mark.parametrize("out_dim", [-3, -2, -1, 0, 1, 2])
@pytest.mark.parametrize("shape", [(2, 5), (3, 3)])
def test_a_result_that_is_not_mapped(shape, out_dim):
    table = normal(*shape)()
    got = vmap(lambda x: table, out_dims=out_dim)(torch.zeros(3))
    assert_close(got, loop(lambda x: table)(torch.zeros(3)).movedim(0, out_dim))


@pytest.mark.parametrize("out_dim", [-3, 2])
def test_out_dims_is_checked_for_a_result_that_is_not_mapped(out_dim):
    with pytest.raises(IndexError, match="Dimension out of range"):
        vmap(lambda x: torch.ones(2), out_dims=out_dim)(torch.zeros(3))


@pytest.mark.parametrize(
    "transform", [vmap, grad, lambda f: vmap(grad(f)), lambda f: lambda x: jvp(f, (x,), (x,))]
)
def test_data_is_never_a_wrapper(transform):
    weight = torch.nn.Parameter(torch.ones(3))

    def f(x):
        weight.data = weight.detach() * x.sum()
        return x.sum()

    with pytest.raises(RuntimeError, match="mutating directly"):
        transform(f)(torch.ones(2, 3))
    assert weight.equal(torch.ones(3))


def test_data_can_be_a_tensor_from_outside():
    weight, other = torch.nn.Parameter(torch.ones(3)), torch.arange(3.0)

    def f(x):
        weight.data = other
        return x @ weight

    assert grad(f)(torch.ones(3)).equal(other)


def test_data_is_not_a_wrapper_that_has_escaped():
    escaped, weight = [], torch.ones(3)
    grad(lambda x: escaped.append(2 * x) or x.sum())(torch.ones(3))
    with pytest.raises(RuntimeError, match="mutating directly"):
        weight.data = escaped[0]


@pytest.mark.parametrize("stack", ["vmap vmap", "vjp vmap", "jvp vmap"])
@pytest.mark.parametrize("is_an_element", [False, True])
def test_filling_with_a_mapped_number_inside_another_transform(is_an_element, stack):
    if is_an_element and torch.__version__ < "2.14":
        pytest.skip("there vmap refuses the overlap, as on stock")

    def f(x, number):
        y = x * number
        return y.fill_(y[1] if is_an_element else number) * x

    for seed in range(3):
        Case.of(f, normal(3), normal()).under(stack, seed).check()


@pytest.mark.parametrize("stack", ["vmap vmap", "vjp vmap", "jvp vmap"])
def test_a_filled_copy_inside_another_transform(stack):
    for seed in range(3):
        case = Case.of(lambda x, number: torch.fill(x, number) * x, normal(3), normal())
        case.under(stack, seed).check()
