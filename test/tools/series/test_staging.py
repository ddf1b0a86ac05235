"""list and stage, on real git repositories."""

import os
import re

import pytest

from batchrules_tools.series import sending, stage
from helpers.toy_series import STATUS, A, add_patch, move_on, subjects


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


def add_file(project, name, lines, *trailers):
    tree = project.edit()
    (tree / f"{name}.txt").write_text("line\n" * lines)
    project.commit(tree, name, "\n".join(["Why.", "", *trailers]))


def branches(project, checkout):
    return project.git(checkout, "branch", "--format=%(refname:short)").split()


def test_the_suggested_order(project):
    wrong = STATUS, "Stock-Fault: wrong"
    add_file(project, "quick", 1, STATUS, "Stock-Fault: slow")
    add_file(project, "helper", 50, STATUS)
    add_file(project, "helped", 1, *wrong, "Depends-On: helper")
    add_file(project, "large", 90, *wrong)
    add_file(project, "small", 9, *wrong)
    add_file(project, "sent", 1, "Upstream-Status: Submitted", "Stock-Fault: wrong")
    project.tool("patchset", "export")
    rows = project.tool("patchset", "list", "--order").splitlines()[1:]
    want = ["small", "helper", "helped", "large", "mend-a", "add-new", "quick"]
    assert [row.split()[0] for row in rows] == want


def test_our_own_order_starts_with_small_fixes_of_wrong_numbers(patchset):
    isolation, lines = patchset.isolation, {p.name: p.text.count("\n") for p in patchset.patches}
    order = sending.order(isolation, lines)
    assert all(isolation.changes[name].fault == "wrong" and lines[name] < 99 for name in order[:9])
    assert all(set(isolation.needs(name)) <= set(order[: i + 1]) for i, name in enumerate(order))


@pytest.mark.parametrize("trailer", ["Stock-Fault: awful", "Upstream-Issue: 12"])
def test_a_trailer_that_means_nothing(project, trailer):
    add_file(project, "odd", 1, STATUS, trailer)
    project.tool("patchset", "export")
    assert trailer.split()[0] in project.tool("patchset", "check", fails=True)


def test_the_description_follows_upstreams_template(project):
    add_file(project, "first", 1, STATUS, "Upstream-Issue: Part of #7")
    links = "Upstream-Issue: Fixes #12", "Upstream-Issue: Fixes #34"
    add_file(project, "second", 1, STATUS, *links, "Stock-Fault: wrong", "Depends-On: first")
    project.tool("patchset", "export")
    for name in ("second", "mend-a"):
        project.tool("patchset", "stage", name)
    linked, unlinked = (
        (project.root / f"dist/staged/{name}.md").read_text() for name in ("second", "mend-a")
    )
    sections = ["Issue", "Summary", "Checklist", "BC-breaking?", "Agent details (AI-generated)"]
    assert re.findall("^## (.*)", linked, re.M) == sections
    assert "## Issue\n\nPart of #7\nFixes #12\nFixes #34\n" in linked
    assert "A language model wrote" in linked and "relies on the wrong result" in linked
    assert not re.search(r"#\d", unlinked) and "actionable" in unlinked
    assert "## BC-breaking?\n\nNo\n" in unlinked


@pytest.mark.parametrize("has_identity", [True, False])
def test_the_commits_are_the_stagers(project, checkout, has_identity):
    project.env = {k: v for k, v in project.env.items() if not k.startswith("GIT_")}
    project.env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    if has_identity:
        project.git(checkout, "config", "user.name", "Stager Ö")
        project.git(checkout, "config", "user.email", "stager@example.com")
    project.tool("patchset", "stage", "mend-a", "--onto", checkout)
    who = project.git(checkout, "log", "-1", "--format=%an %ae%n%cn %ce", "batchrules/mend-a")
    want = "Stager Ö stager@example.com" if has_identity else "Test test@example.com"
    assert who.splitlines() == [want, want]


@pytest.mark.parametrize("excess", [0, 1])
def test_above_upstreams_limit_each_patch_is_a_pr(project, checkout, excess):
    add_file(project, "base", 1000, STATUS, "Depends-On: mend-a", "Upstream-Issue: Fixes #1")
    add_file(project, "top", stage.MOST_LINES - 1002 + excess, STATUS, "Depends-On: base")
    project.tool("patchset", "export")
    for _ in range(2):
        project.tool("patchset", "stage", "top", "--onto", checkout)
    below = ["01-mend-a", "02-base"] if excess else []
    stack = [*(f"batchrules-stack/top/{step}" for step in below), "batchrules/top"]
    assert branches(project, checkout) == [*stack, "main"]
    for under, branch in zip(["main", *stack], stack, strict=False):
        assert len(subjects(project, checkout, f"{under}..{branch}")) == (1 if excess else 3)
    texts = {path.name: path.read_text() for path in (project.root / "dist/staged").iterdir()}
    assert texts.keys() == {"top.md", *(f"top.{step}.md" for step in below)}
    linking = [name for name, text in texts.items() if "Fixes #1" in text]
    assert linking == ["top.02-base.md" if excess else "top.md"]
    assert ("must land before" in texts["top.md"]) == bool(excess)


def test_a_stack_is_staged_whole_or_not_at_all(project, checkout):
    add_file(project, "top", stage.MOST_LINES, STATUS, "Depends-On: mend-a")
    project.tool("patchset", "export")
    project.git(checkout, "branch", "batchrules/top")
    said = project.tool("patchset", "stage", "top", "--onto", checkout, fails=True)
    assert "another branch" in said and not (project.root / "dist").exists()
    assert branches(project, checkout) == ["batchrules/top", "main"]
