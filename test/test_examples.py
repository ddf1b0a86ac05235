import re
import runpy
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

from batchrules_tools.common import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_passes_its_own_check(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out


TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
#: A tutorial puts this line before a Python block that is no excerpt, and continues its example.
RUNS = "<!-- This block runs after the example. -->\n"


def is_excerpt(block, source):
    """Returns whether the block is a run of whole lines of the source, at any indentation."""
    return any(f"\n{textwrap.indent(block, ' ' * n)}" in source for n in (0, 4, 8))


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_each_python_block_of_a_tutorial_is_an_excerpt_of_its_examples_or_runs(page):
    text = page.read_text()
    examples = [ROOT / path for path in re.findall(r"\(\.\./\.\./(examples/\w+\.py)\)", text)]
    blocks = re.findall(f"({re.escape(RUNS)})?```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for mark, block in blocks:
        if mark and "opacus" in block and not torch.distributed.is_available():
            continue  # Opacus cannot be imported on the wheel.
        if mark:
            exec(block, runpy.run_path(str(examples[0])))
        else:
            assert any(is_excerpt(block, path.read_text()) for path in examples), block


REFERENCE = ["clipped-grad", "loops", "laplacian", "sparse-jacobians"]


@pytest.mark.parametrize("page", ["README", *(f"docs/reference/{name}" for name in REFERENCE)])
def test_the_first_program_of_a_page_runs_and_gives_finite_numbers(page):
    program = re.search(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)[1]
    if page.endswith("loops") and torch.__version__ < "2.13":
        # The page says that older releases, and so the wheel, run a compiled loop only this way.
        program = program.replace("fullgraph=True", "fullgraph=False")
    exec(program, names := {})
    found = [x for x in tree_leaves([*names.values()]) if isinstance(x, torch.Tensor)]
    assert found
    assert all(x.to_dense().isfinite().all() for x in found)
