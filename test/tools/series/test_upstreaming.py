"""check, rebase and drift, on real git repositories."""

import shutil
import sys

import pytest

from helpers.toy_series import DERIVATIVES, NATIVE, STATUS, A, add_patch, move_on


def stored(project):
    return project.patches(), (project.root / "pin.toml").read_bytes()


@pytest.mark.parametrize(
    "old,new,trailer,complaint",
    [
        ("mended\n", "better\n", "", "Depends-On does not name"),
        ("line 1\n", "old(new(x))\n", "", "uses new from add-new"),
        ("line 1\n", "x\n", "\nDepends-On: later", "no earlier patch"),
    ],
)
def test_check_finds_a_missing_prerequisite(project, old, new, trailer, complaint):
    add_patch(project, "More", old, new, f"Why.\n\n{STATUS}{trailer}")
    assert complaint in project.tool("patchset", "check", fails=True)


def test_neighbouring_lines_are_no_prerequisite(project, checkout):
    add_patch(project, "Next", "line 16\n", "next\n")
    project.tool("patchset", "check")
    project.tool("patchset", "stage", "next", "--onto", checkout)
    assert "line 15\nnext\n" in project.git(checkout, "show", f"batchrules/next:{A}")


def test_rebase_moves_the_series_and_the_pin(project, checkout):
    project.replace(checkout / NATIVE, "Tensor\n", "Tensor\n\n- func: theirs() -> ()\n")
    move_on(project, checkout, "line 13\n", "line thirteen\n")
    assert "2 patches" in project.tool("patchset", "rebase", "--onto", checkout)
    assert 'version = "2.7.0"' in (project.root / "pin.toml").read_text()
    project.tool("patchset", "check")
    shutil.rmtree(project.cache)
    assert "--source" in project.tool("patchset", "check", fails=True)
    project.tool("patchset", "check", "--source", checkout)
    project.git(
        checkout, "am", *(project.root / f"patches/{n}.patch" for n in ("mend-a", "add-new"))
    )
    assert "line thirteen\nline 14\nmended\n" in (checkout / A).read_text()
    assert (checkout / NATIVE).read_text().count("- func:") == 3


@pytest.mark.parametrize("name", ["mend-a", "add-new"])
def test_rebase_drops_what_upstream_has_absorbed(project, checkout, name):
    add_patch(project, "More", "line 28\n", "more\n", f"Why.\n\n{STATUS}\nDepends-On: {name}")
    project.git(checkout, "am", project.root / f"patches/{name}.patch")
    move_on(project, checkout)
    assert f"dropped {name}" in project.tool("patchset", "rebase", "--onto", checkout)
    assert f"{name}.patch" not in project.patches()
    assert b"Depends-On" not in project.patches()["more.patch"]
    assert (project.root / "aten_native/New.cpp").exists()
    assert "2 patches" in project.tool("patchset", "check")


@pytest.fixture
def conflicted(project, checkout):
    """The edit tree, stopped at a conflict, and the project's files from before."""
    before = stored(project)
    move_on(project, checkout, "line 15\n", "theirs\n")
    said = project.tool("patchset", "rebase", "--onto", checkout, fails=True)
    assert all(word in said for word in ("mend-a conflicts", A, "--continue", "--abort"))
    assert stored(project) == before
    return project.edit(), before


def test_rebase_continues_after_a_conflict(project, checkout, conflicted):
    tree, _ = conflicted
    for command in (["export"], ["rebase", "--onto", checkout]):
        assert "under way" in project.tool("patchset", *command, fails=True)
    assert "conflicts" in project.tool("patchset", "rebase", "--continue", fails=True)
    project.git(tree, "add", A)
    assert "markers" in project.tool("patchset", "rebase", "--continue", fails=True)
    (tree / A).write_text((checkout / A).read_text().replace("theirs", "both"))
    project.git(tree, "add", A)
    project.tool("patchset", "rebase", "--continue")
    assert b"-theirs\n+both\n" in project.patches()["mend-a.patch"]
    assert "2 patches" in project.tool("patchset", "check")


def test_rebase_aborts_with_nothing_lost(project, conflicted):
    tree, before = conflicted
    (tree / A).write_text("half done\n")
    branch = project.tool("patchset", "rebase", "--abort").split("branch ")[1].split()[0]
    assert stored(project) == before
    assert project.git(tree, "show", f"{branch}:{A}") == "half done\n"
    assert "up to date" in project.tool("patchset", "export")
    assert "no rebase" in project.tool("patchset", "rebase", "--continue", fails=True)


@pytest.mark.parametrize(
    "old,new",
    [
        ("- name: old(Tensor self) -> Tensor\n  self: stock(grad)\n\n", ""),
        ("  self: stock(grad)\n", "  result: theirs(self_t)\n  self: stock(grad)\n"),
    ],
    ids=["entry removed", "same key added"],
)
def test_a_formula_with_no_place_is_a_conflict(project, checkout, old, new):
    project.replace(checkout / DERIVATIVES, old, new)
    move_on(project, checkout)
    for command in (["stage", "add-new"], ["rebase"]):
        assert DERIVATIVES in project.tool("patchset", *command, "--onto", checkout, fails=True)
    project.git(project.edit(), "add", DERIVATIVES)
    assert "markers" in project.tool("patchset", "rebase", "--continue", fails=True)


def test_rebase_refuses_over_unexported_work(project, checkout):
    (project.edit() / A).write_text("work\n")
    assert "unexported" in project.tool("patchset", "rebase", "--onto", checkout, fails=True)
    assert (project.edit() / A).read_text() == "work\n"


def test_drift_gives_each_verdict(project):
    if "batchrules" in pytest.importorskip("torch").__version__:
        said = project.tool("patchset", "drift", "--python", sys.executable, fails=True)
        assert "needs a stock release" in said
        return
    project.replace("derivatives/derivatives.yaml", "result:", "self:")
    project.tool("patchset", "export")
    scripts = {1: "assert torch.ones(1)", 4: "import os; os.abort()", 7: "import torch_batchrules"}
    for line, script in scripts.items():
        body = f"Why.\n\nReproducer:\n\n    {script}\n\n{STATUS}"
        add_patch(project, f"Line {line}", f"line {line}\n", "other\n", body)
    rows = project.tool("patchset", "drift", "--python", sys.executable).splitlines()[1:]
    verdicts = [" ".join(row.split()[1:3]) for row in rows]
    assert verdicts == ["still needed", "will conflict", "fixed upstream", *["still needed"] * 2]


def test_an_edit_tree_finds_the_merge_driver_after_the_tools_have_moved(project, conflicted):
    tree, _ = conflicted
    for command, fails in ((["edit"], False), (["rebase", "--continue"], True)):
        project.git(tree, "config", "merge.lists.driver", "gone")
        project.tool("patchset", *command, fails=fails)
        assert "series/merge.py" in project.git(tree, "config", "merge.lists.driver")
