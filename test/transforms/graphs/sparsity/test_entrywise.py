"""The pass that computes a sparse Jacobian's entries without its products changes no value."""

import pytest
import torch

from helpers.programs import Counted
from helpers.sparsity import PROGRAMS
from torch_batchrules import sparse_jacobian
from torch_batchrules.transforms.graphs.sparsity import entrywise, replays

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def two_fields(x):
    u, v = x.view(2, 12)
    return torch.stack([u * v + 3 * (u.roll(1) - u), v.sin() - u.flip(0) + v.roll(-1)])


FUNCTIONS = {
    "stencil": PROGRAMS["stencil"],
    "two fields": two_fields,
    "uneven rows": lambda x: torch.cat([x[:2].exp(), x[1:-1] * x[2:] + x.roll(2)[2:].float()]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_with_and_without_it(name, monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_WAIT", 0)
    changes, run_pass = [], entrywise.gather_early
    monkeypatch.setattr(
        entrywise, "gather_early", lambda *a, **k: changes.append(run_pass(*a, **k))
    )
    xs, values = torch.randn(3, 24), []
    for is_on in True, False:
        monkeypatch.setattr(entrywise, "enabled", is_on)
        jacobian = sparse_jacobian(Counted(FUNCTIONS[name]))
        values.append([jacobian(x).values() for x in xs][-1])
    assert torch.equal(*values)
    assert changes == [True, False] or name == "uneven rows"
