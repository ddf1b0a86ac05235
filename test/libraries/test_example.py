import runpy

from batchrules_tools.common import ROOT


def test_private_fine_tuning_passes_its_own_checks(capsys):
    runpy.run_path(str(ROOT / "examples/pretrained/private_fine_tuning.py"))
    assert "accuracy" in capsys.readouterr().out
