"""Upstream's schema check, on the real series and its allow-list."""

import re
import sys
from pathlib import Path

from batchrules_tools.ci import schemas
from batchrules_tools.ci.upstream_tests import UpstreamTests
from batchrules_tools.common import ROOT

PYTHON = Path(sys.executable)


def test_a_changed_schema_needs_an_allow_list_entry(patchset, tmp_path):
    checker, text = tmp_path / "checker.py", patchset.store.read(patchset.base, schemas.CHECKER)
    earlier = ["aten::_rnn_weight_grad(Tensor grad_output, Tensor input, int steps) -> Tensor"]

    def broken(existing, entry=""):
        allowing = text.replace("ALLOW_LIST = [", f"ALLOW_LIST = [{entry}")
        checker.write_text(f"import torch_batchrules\n{allowing}")
        return schemas.broken(PYTHON, checker, existing)

    assert not broken([earlier[0].replace(", int steps", "")])
    assert "_rnn_weight_grad" in broken(earlier)
    assert not broken(earlier, '("aten::_rnn_weight_grad", datetime.date(9999, 1, 1)),')


def test_our_released_schemas_are_checked_despite_their_allow_list_entries(patchset, tmp_path):
    checker = tmp_path / "checker.py"
    checker.write_text(patchset.store.read(patchset.patched, schemas.CHECKER))
    assert '("aten::_rnn_weight_grad",' in checker.read_text()
    changed = "aten::_rnn_weight_grad(Tensor grad_output, Tensor input, int steps) -> Tensor"
    removed = "aten::_linalg_small_det_of_old(Tensor A) -> Tensor"
    existing = [*schemas.released(), changed, removed]
    said = schemas.broken_releases(PYTHON, checker, existing, "import torch_batchrules")
    assert re.findall("aten::.*", said) == [changed, removed]


def test_only_the_operators_of_lacking_backends_escape_the_check():
    kept = ["aten::cuda(Tensor a) -> Tensor", "aten::owners(int[] a) -> int"]
    lacking = ["cuda::synchronize() -> ()", "wait(__torch__.torch.classes.c10d.Work _0) -> ()"]
    assert schemas.without(kept + lacking, UpstreamTests.load(ROOT).lacking_operators) == kept
