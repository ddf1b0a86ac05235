import runpy

import pytest

from batchrules_tools.common import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_passes_its_own_check(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out
