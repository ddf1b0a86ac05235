"""The real series: its size, what its messages claim, and its allow-list entries."""

import os
import re
import shutil
import sys
from datetime import date
from pathlib import Path

import pytest
import torch

from batchrules_tools.common import ROOT
from batchrules_tools.series import allow_list, mails, reproducers
from batchrules_tools.series.config import Pin
from batchrules_tools.series.generated import TABLES
from batchrules_tools.series.merge import Conflict, merge
from helpers.oracles import run_python

PYTHON = Path(sys.executable)


def test_no_patch_is_too_long_to_review(patchset):
    lengths = {patch.name: patch.text.count("\n") for patch in patchset.patches}
    assert {name: lines for name, lines in lengths.items() if lines > 1500} == {}


def test_the_fork_only_patches_come_last_and_say_why(patchset):
    listing = (patchset.folder / "series").read_text().partition("# Your own patches")[0]
    *for_upstream, fork_only = map(mails.listed_files, listing.strip().split("\n\n"))
    statuses = {f"{change.name}.patch": change.status_in_full for change in patchset.changes}
    assert len(for_upstream) == 2
    assert not any("Inappropriate" in statuses[file] for part in for_upstream for file in part)
    assert all(re.fullmatch(r"Inappropriate \[.+\]", statuses[file]) for file in fork_only)


def test_every_reproducer_passes_with_the_patches(patchset):
    failures = reproducers.failures(patchset.changes, PYTHON, "import torch_batchrules")
    if torch.__version__.startswith("2.6") and "batchrules" not in torch.__version__:
        # Only the patch can reach this formula.
        del failures["lstsq-vector-tangent"]
    if "batchrules" not in torch.__version__:
        # The overlay leaves torch.load alone. test_loading_files.py runs these patches' code.
        failures = {name: error for name, error in failures.items() if not name.startswith("load-")}
    assert failures and {name: error for name, error in failures.items() if error} == {}


@pytest.mark.skipif(not torch.__version__.startswith(Pin.load(ROOT).version), reason="not the pin")
def test_torch_can_import_the_series_python_while_it_is_itself_half_imported(patchset, tmp_path):
    for folder in Path(torch.__file__).parents[1].glob("torch.libs"):
        (tmp_path / folder.name).symlink_to(folder)
    shutil.copytree(Path(torch.__file__).parent, tmp_path / "torch", copy_function=os.symlink)
    tree = patchset.changes[-1].tree
    for path in patchset.store.changed_paths(patchset.base, tree):
        if path.startswith("torch/") and path.endswith(".py"):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).unlink(missing_ok=True)
            (tmp_path / path).write_text(patchset.store.read(tree, path))
    script = """
import torch
from torch._functorch.api import public
from torch._functorch.autograd import deferred_gradients
deferred_gradients.enabled = False  # It calls the series' C++, which this torch lacks.
slopes = torch.compile(torch.vmap(torch.func.grad(torch.sin)), backend="eager", fullgraph=True)
print(torch.__file__, slopes(torch.zeros(2)).tolist())
"""
    said = run_python("-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert said == f"{tmp_path}/torch/__init__.py [1.0, 1.0]\n"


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
