import re
import runpy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from batchrules_tools.common import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_passes_its_own_check(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out


REFERENCE = ["clipped-grad", "loops", "laplacian", "sparse-jacobians"]


@pytest.mark.parametrize("page", ["README", *(f"docs/reference/{name}" for name in REFERENCE)])
def test_the_first_program_of_a_page_runs_and_gives_finite_numbers(page):
    program = re.search(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)[1]
    exec(program, names := {})
    found = [x for x in tree_leaves([*names.values()]) if isinstance(x, torch.Tensor)]
    assert found
    assert all(x.to_dense().isfinite().all() for x in found)
