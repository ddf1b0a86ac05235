"""The real series: what its messages claim, and upstream's schema check on its allow-list."""

import re
import sys
from datetime import date
from pathlib import Path

import pytest

from batchrules_tools import reproducers, schemas
from batchrules_tools.common import ROOT, cache_folder
from batchrules_tools.config import UpstreamTests
from batchrules_tools.generated import TABLES
from batchrules_tools.merge import Conflict, merge
from batchrules_tools.patchset import Patchset

PYTHON = Path(sys.executable)


@pytest.fixture(scope="module")
def patchset():
    return Patchset(ROOT, cache_folder())


def test_every_reproducer_passes_with_the_patches(patchset):
    failures = reproducers.failures(patchset.changes, PYTHON, "import torch_batchrules")
    assert failures and not any(failures.values())


def test_a_patch_for_upstream_has_a_reproducer_or_serves_one_that_has(patchset):
    served = {n for c in patchset.changes if c.reproducer for n in patchset.isolation.needs(c.name)}
    assert served >= {change.name for change in patchset.changes if change.is_for_upstream}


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
    checker.write_text(patchset.store.read(patchset.changes[-1].tree, schemas.CHECKER))
    assert '("aten::_rnn_weight_grad",' in checker.read_text()
    changed = "aten::_rnn_weight_grad(Tensor grad_output, Tensor input, int steps) -> Tensor"
    removed = "aten::_linalg_small_det_of_old(Tensor A) -> Tensor"
    existing = [*schemas.released(), changed, removed]
    said = schemas.broken_releases(PYTHON, checker, existing, "import torch_batchrules")
    assert re.findall("aten::.*", said) == [changed, removed]


def test_a_formula_whose_entry_upstream_has_removed_is_a_conflict(patchset):
    table, store = TABLES[1], patchset.store
    stock, tried = store.read(patchset.base, table.upstream), []
    entries = table.entries(stock)
    for patch, contents in patchset.manifest.patches.items():
        for name in entries.keys() & contents.derivatives:
            before, after = (store.read(t, table.upstream) for t in patchset.isolation.step(patch))
            with pytest.raises(Conflict):
                merge(table.upstream, before, table.put(before, name, None), after)
            tried.append(name)
    assert "cholesky" in tried


def test_only_the_operators_of_lacking_backends_escape_the_check():
    kept = ["aten::cuda(Tensor a) -> Tensor", "aten::owners(int[] a) -> int"]
    lacking = ["cuda::synchronize() -> ()", "wait(__torch__.torch.classes.c10d.Work _0) -> ()"]
    assert schemas.without(kept + lacking, UpstreamTests.load(ROOT).lacking_operators) == kept


def test_entries_warn_a_month_before_they_expire(patchset):
    assert not schemas.expiring(patchset.patches, date(2027, 11, 29))
    warnings = schemas.expiring(patchset.patches, date(2027, 11, 30))
    operators = [name for entry in patchset.manifest.patches.values() for name in entry.operators]
    assert len(warnings) == len(operators) and "expires on 2027-12-31" in warnings[0]
    assert "expired" in schemas.expiring(patchset.patches, date(2028, 1, 1))[0]
