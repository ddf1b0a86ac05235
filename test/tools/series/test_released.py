"""A project that was made with one of our releases opens with today's tools.

The archive holds the first. It stands in for git's history, which a shallow clone lacks, and is
    git archive COMMIT pin.toml patches aten_native derivatives functorch_batchrules | xz -9e
"""

import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from batchrules_tools.common import ROOT, cache_folder
from batchrules_tools.series import cli, mails, migration, source, standalone
from batchrules_tools.series.config import Contents, Pin
from batchrules_tools.series.isolation import Isolation
from batchrules_tools.series.store import Store, git

ARCHIVE = Path(__file__).with_name("released.tar.xz")
#: The names of the patches, and the files of transforms/, at 4bb5b90.
SECOND_RELEASE = ARCHIVE.with_name("second_release.txt").read_text().split()
COMMIT = "2db5c456427071fdfb134944f17531ef8bfd8d03"
USERS_PATCH = f"""\
From {"0" * 40} Mon Sep 17 00:00:00 2001
From: A User <user@example.com>
Date: Thu, 1 Oct 2026 12:00:00 +0000
Subject: [PATCH] Add my own

I need it.

Upstream-Status: Pending
Depends-On: rnn-scan-operators

diff --git a/torch/mine.py b/torch/mine.py
new file mode 100644
--- /dev/null
+++ b/torch/mine.py
@@ -0,0 +1 @@
+OPERATOR = "_rnn_scan"
"""


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        assert archive.pax_headers["comment"] == COMMIT
    (root := tmp_path / "released").mkdir()
    subprocess.run(["tar", "--extract", "--file", ARCHIVE], cwd=root, check=True)
    return root


@pytest.fixture
def tool(released, tmp_path, monkeypatch, capsys):
    """tools/patchset in that project, with a cache of its own that borrows the pinned source."""
    pin, shared = Pin.load(released).source, Store(cache_folder() / "store.git")
    base = source.import_archive(shared, pin, cache_folder())
    store = Store(tmp_path / "cache/store.git")
    (store.path / "objects/info/alternates").write_text(f"{shared.path / 'objects'}\n")
    store.set_ref(f"refs/archives/{pin.sha256}", base)
    monkeypatch.setenv("TORCH_BATCHRULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cli, "ROOT", released)
    # PyTorch's code generators take minutes, and neither they nor these patches can change.
    monkeypatch.setattr(standalone, "_GENERATORS", {})

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["patchset", *args])
        cli.main()
        return capsys.readouterr().out

    yield run
    shutil.rmtree(tmp_path / "cache")


def test_the_released_series_opens_with_a_users_own_patch(released, tool):
    patches = released / "patches"
    (patches / "mine.patch").write_text(USERS_PATCH)
    with (patches / "series").open("a") as listing:
        listing.write("mine.patch\n")
    before = {path: path.read_bytes() for path in patches.iterdir()}

    rows = tool("list").splitlines()[1:]
    assert rows[-1].split() == ["mine", "Pending", "1", "+1", "-0", "rnn-scan-operators"]
    assert tool("check").startswith(f"{len(list(patches.glob('*.patch')))} patches apply exactly")

    tree = Path(tool("edit").strip())
    (tree / "torch/mine.py").write_text('OPERATOR = "_rnn_linear_scan"\n')
    git("commit", "--all", "--amend", "--no-edit", cwd=tree)
    assert tool("export") == "updated patches/mine.patch\n"
    before[patches / "mine.patch"] = USERS_PATCH.replace("_rnn_scan", "_rnn_linear_scan").encode()
    assert {path: path.read_bytes() for path in patches.iterdir()} == before

    assert "batchrules/mine" in tool("stage", "mine")
    added = git("diff", "--name-only", "pin", "batchrules/mine", cwd=tree).split()
    assert {"torch/mine.py", "aten/src/ATen/native/RNNScan.cpp"} <= set(added)
    assert (released / "dist/staged/mine.md").read_text().startswith("# Add my own\n")


def test_a_users_patch_may_depend_on_any_released_name(released, patchset):
    names = [patch.name for patch in mails.read_series(released / "patches")]
    names += [name for name in SECOND_RELEASE if "/" not in name]
    mine = replace(patchset.changes[0], name="mine")
    for name in set(names) - {"build-accept-newer-flatbuffers"}:
        changes = patchset.migrated([*patchset.changes, mine.with_prerequisites([name])])
        isolation = Isolation(patchset.store, patchset.base, changes)
        assert len(isolation.needs("mine")) > 1
        assert migration.was_sendable_in_a_release(isolation, "mine", patchset.manifest.history)


def test_a_users_manifest_may_name_any_released_file(patchset):
    files = [name for name in SECOND_RELEASE if "/" in name]
    files += patchset.manifest.history.former_paths
    stored = replace(patchset.manifest, patches={"mine": Contents(files)})
    migrated = migration.with_current_paths(stored, ROOT).patches["mine"].files
    assert len(migrated) > 30 and all((ROOT / file).is_file() for file in migrated)
