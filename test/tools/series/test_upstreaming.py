"""list, stage, rebase and drift, on real git repositories."""

import shutil
import sys

import pytest

A, NATIVE = "aten/native/A.cpp", "aten/src/ATen/native/native_functions.yaml"
DERIVATIVES = "tools/autograd/derivatives.yaml"
STATUS = "Upstream-Status: Pending"


def add_patch(project, name, old, new, body=f"Why.\n\n{STATUS}"):
    tree = project.edit()
    project.replace(tree / A, old, new)
    project.commit(tree, name, body)
    project.tool("patchset", "export")


def move_on(project, checkout, old="line 2\n", new="line two\n"):
    project.replace(checkout / A, old, new)
    (checkout / "version.txt").write_text("2.7.0a0\n")
    project.commit(checkout, "Later")


def subjects(project, folder, commits):
    return project.git(folder, "log", "--reverse", "--format=%s", commits).splitlines()


def stored(project):
    return project.patches(), (project.root / "pin.toml").read_bytes()


def test_list(project):
    add_patch(project, "More", "mended\n", "better\n", f"Why.\n\n{STATUS}\nDepends-On: mend-a")
    rows = [line.split() for line in project.tool("patchset", "list").splitlines()]
    assert rows[1] == ["mend-a", "Pending", "1", "+1", "-1", "-"]
    assert rows[3] == ["more", "Pending", "1", "+1", "-1", "mend-a"]


def test_stage_takes_only_prerequisites_and_leaves_the_checkout_alone(project, checkout):
    body = f"It is off.\n\nReproducer:\n\n    assert torch.new\n\n{STATUS}\nDepends-On: mend-a"
    add_patch(project, "More", "mended\n", "better\n", body)
    move_on(project, checkout)
    (checkout / "version.txt").write_text("unsaved work\n")
    for _ in range(2):
        assert "batchrules/more" in project.tool("patchset", "stage", "more", "--onto", checkout)
    assert subjects(project, checkout, "main..batchrules/more") == ["Mend A", "More"]
    assert "Upstream-Status" not in project.git(checkout, "log", "main..batchrules/more")
    staged = project.git(checkout, "show", f"batchrules/more:{A}")
    assert "better\n" in staged and "line two\n" in staged
    assert project.git(checkout, "status", "--short", "--branch") == "## main\n M version.txt\n"
    text = (project.root / "dist/staged/more.md").read_text()
    assert "## Problem\n\nIt is off.\n" in text and "\nassert torch.new\n```" in text
    assert "## Prerequisites\n\n- Mend A" in text


def test_stage_on_the_pin_names_new_schemas(project):
    project.tool("patchset", "stage", "add-new")
    assert subjects(project, project.edit(), "pin..batchrules/add-new") == ["Add new"]
    text = (project.root / "dist/staged/add-new.md").read_text()
    assert "- New: `new(Tensor self) -> Tensor`" in text


def test_stage_overwrites_nothing(project, checkout):
    project.git(checkout, "branch", "batchrules/mend-a")
    stage = ("patchset", "stage", "mend-a", "--onto", checkout)
    assert "already has another branch" in project.tool(*stage, fails=True)
    assert subjects(project, checkout, "batchrules/mend-a") == ["Upstream"]
    (mine := project.folder / "mine.md").write_text("my words")
    assert "another text" in project.tool(*stage, "--out", mine, fails=True)
    assert mine.read_text() == "my words"


def test_what_cannot_be_staged(project, checkout):
    def refusal(*args):
        return project.tool("patchset", "stage", *args, fails=True)

    add_patch(project, "Local", "line 25\n", "ours\n", "Why.\n\nUpstream-Status: Inappropriate")
    add_patch(project, "User", "line 28\n", "uses\n", f"Why.\n\n{STATUS}\nDepends-On: local")
    assert "not for upstream" in refusal("local") and "not for upstream" in refusal("user")
    assert "no patch named" in refusal("nothing")
    assert "not the top of a git checkout" in refusal("mend-a", "--onto", project.upstream)
    move_on(project, checkout, "line 15\n", "theirs\n")
    assert f"conflicts with {checkout} in {A}" in refusal("mend-a", "--onto", checkout)
    assert project.git(checkout, "branch") == "* main\n"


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
    for line, script in ((1, "assert torch.ones(1)"), (4, "import os; os.abort()")):
        body = f"Why.\n\nReproducer:\n\n    {script}\n\n{STATUS}"
        add_patch(project, f"Line {line}", f"line {line}\n", "other\n", body)
    rows = project.tool("patchset", "drift", "--python", sys.executable).splitlines()[1:]
    verdicts = [" ".join(row.split()[1:3]) for row in rows]
    assert verdicts == ["still needed", "will conflict", "fixed upstream", "still needed"]


def test_an_edit_tree_finds_the_merge_driver_after_the_tools_have_moved(project, conflicted):
    tree, _ = conflicted
    for command, fails in ((["edit"], False), (["rebase", "--continue"], True)):
        project.git(tree, "config", "merge.lists.driver", "gone")
        project.tool("patchset", *command, fails=fails)
        assert "series/merge.py" in project.git(tree, "config", "merge.lists.driver")
