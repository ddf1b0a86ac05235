"""Inductor makes a scatter in place only where that keeps its result."""

import pytest
import torch
from torch.func import hessian, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.compiling import compiled
from helpers.oracles import assert_close
from torch_batchrules.transforms.graphs.inductor.reinplacing import _has_distinct_elements


def test_inductor_does_not_scatter_into_shared_elements():
    """One graph holds all the cases, since each compilation takes seconds."""
    index, order = torch.tensor([0, 1, 1, 3]), torch.tensor([2, 0, 3, 1])

    def gathering(x):
        return x.view(4, 3)[index].sin().sum()

    def shifted(grid):
        # Stock 2.6 gets this wrong with no transform, and outside the pass that we mend.
        if torch.__version__ >= "2.7":
            grid[1:] = grid[:-1].clone()
        return grid * 2

    def everything(x, rows, grid):
        spread = rows[0].cos().expand(4, 3)
        waves = rows.sin()
        return (
            hessian(gathering)(x).diagonal().sum(),
            jacrev(jacrev(gathering))(x).diagonal().sum(),
            vmap(lambda row: (x[:4] * 2).index_put((index[1:],), row, True))(rows).sum(1),
            torch.diagonal_scatter(spread, x[:3]) * 2,
            waves.index_put((order,), waves, accumulate=True) * 2,
            shifted(grid),
        )

    x, rows = torch.randn(12), torch.randn(4, 3)
    grid = torch.randn(9, 40)
    found = compiled(everything, "inductor")(x, rows, grid.clone())
    assert_close(found, everything(x, rows, grid))
    assert_close(found[0], (-x.view(4, 3).sin() * torch.tensor([[1], [2], [0], [1]])).sum())


@pytest.mark.parametrize(
    ("view", "is_distinct"),
    [
        (lambda x: x[..., ::2], True),
        (lambda x: x[:, 1:] + 1, True),
        (lambda x: x.transpose(0, 2)[1:], True),
        (lambda x: x[:1].expand_as(x), False),
        (lambda x: x.unfold(2, 3, 1), False),
    ],
)
def test_only_a_tensor_that_overlaps_itself_is_copied_for_a_scatter(view, is_distinct):
    found = []
    trace = make_fx(lambda x: found.append(_has_distinct_elements(view(x))), None, "symbolic")
    trace(torch.randn(3, 4, 5))
    assert found == [is_distinct]
