"""The real series: its size, what its messages claim, and its allow-list entries."""

import sys
from datetime import date
from pathlib import Path

import pytest

from batchrules_tools.series import allow_list, reproducers
from batchrules_tools.series.generated import TABLES
from batchrules_tools.series.merge import Conflict, merge

PYTHON = Path(sys.executable)


def test_no_patch_is_too_long_to_review(patchset):
    lengths = {patch.name: patch.text.count("\n") for patch in patchset.patches}
    assert {name: lines for name, lines in lengths.items() if lines > 1500} == {}


def test_every_reproducer_passes_with_the_patches(patchset):
    failures = reproducers.failures(patchset.changes, PYTHON, "import torch_batchrules")
    assert failures and not any(failures.values())


def test_a_patch_for_upstream_has_a_reproducer_or_serves_one_that_has(patchset):
    served = {n for c in patchset.changes if c.reproducer for n in patchset.isolation.needs(c.name)}
    assert served >= {change.name for change in patchset.changes if change.is_for_upstream}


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


def test_entries_warn_a_month_before_they_expire(patchset):
    assert not allow_list.expiring(patchset.patches, date(2027, 11, 29))
    warnings = allow_list.expiring(patchset.patches, date(2027, 11, 30))
    operators = [name for entry in patchset.manifest.patches.values() for name in entry.operators]
    assert len(warnings) == len(operators) and "expires on 2027-12-31" in warnings[0]
    assert "expired" in allow_list.expiring(patchset.patches, date(2028, 1, 1))[0]
