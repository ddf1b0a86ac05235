"""What users stored with an earlier release opens, although our patches and files have changed."""

import pytest

from helpers.toy_series import STATUS, A, add_patch, subjects

MANIFEST = "patches/manifest.toml"


def add_history(project, text):
    project.replace(MANIFEST, "[folders]", f"{text}\n[folders]")


def add_users_patch(project, needs, old="mended\n", new="new(x)\n"):
    add_patch(project, "Mine", old, new, f"Why.\n\n{STATUS}\nDepends-On: {needs}")


def staged(project, name):
    project.tool("patchset", "stage", name)
    return subjects(project, project.edit(), f"pin..batchrules/{name}")


def warnings(project):
    done = project.run("patchset", "check")
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("name", ["whole", "mend-a"])
def test_a_former_name_stands_for_every_part_until_export_replaces_it(project, name):
    add_users_patch(project, name)
    add_history(project, f'[former_names]\n{name} = ["mend-a", "add-new", "gone"]')
    stored = project.patches()
    assert "mine.patch depends on a former name" in warnings(project)
    assert staged(project, "mine") == ["Mend A", "Add new", "Mine"]
    assert project.patches() == stored

    assert project.tool("patchset", "export") == "updated patches/mine.patch\n"
    stored["mine.patch"] = stored["mine.patch"].replace(
        f"Depends-On: {name}\n".encode(), b"Depends-On: mend-a, add-new\n"
    )
    assert project.patches() == stored and not warnings(project)


def test_a_part_means_only_the_part_that_kept_the_name(project):
    add_users_patch(project, "mend-a", new="better\n")
    add_history(project, '[former_names]\nmend-a = ["mend-a", "add-new", "mine"]')
    assert staged(project, "mine") == ["Mend A", "Mine"]
    assert staged(project, "mend-a") == ["Mend A"]


def test_a_users_patch_may_have_a_retired_name(project):
    add_users_patch(project, "mend-a", new="better\n")
    add_history(project, '[former_names]\nmend-a = ["add-new"]')
    assert project.tool("patchset", "export") == "patches/ is up to date\n"
    assert staged(project, "mine") == ["Mend A", "Mine"]


def test_stage_takes_only_current_names(project):
    add_history(project, '[former_names]\nwhole = ["mend-a", "add-new"]')
    assert "no patch named whole" in project.tool("patchset", "stage", "whole", fails=True)


@pytest.mark.parametrize(
    "parts,complaint", [('["gone"]', "no earlier patch"), ('"a"', "be a list")]
)
def test_check_refuses_a_former_name_that_leads_to_no_patch(project, parts, complaint):
    add_users_patch(project, "whole")
    add_history(project, f"[former_names]\nwhole = {parts}")
    assert complaint in project.tool("patchset", "check", fails=True)


def test_a_rebase_migrates_names_before_it_drops_their_parts(project, checkout):
    add_users_patch(project, "whole, fix", old="line 28\n")
    add_history(project, '[former_names]\nwhole = ["mend-a", "add-new"]\nfix = ["mend-a"]')
    project.git(checkout, "am", project.root / "patches/mend-a.patch")
    assert "dropped mend-a" in project.tool("patchset", "rebase", "--onto", checkout)
    assert not warnings(project)
    assert staged(project, "mine") == ["Add new", "Mine"]


def test_a_row_may_name_a_file_by_its_former_path(project):
    project.replace(MANIFEST, "aten_native/New.cpp", "aten_native/Old.cpp")
    add_history(project, '[former_paths]\n"aten_native/Old.cpp" = ["aten_native/New.cpp"]')
    assert "the files of add-new are now aten_native/New.cpp" in warnings(project)
    assert project.tool("patchset", "export") == "patches/ is up to date\n"


def test_an_import_of_a_module_that_has_moved_is_named(project):
    project.replace(MANIFEST, "[folders]\n", '[folders]\ntransforms = "torch/_functorch"\n')
    add_history(project, '[former_paths]\n"transforms/old.py" = ["transforms/core/new.py"]')
    tree = project.edit()
    (tree / "torch").mkdir()
    (tree / "torch/mine.py").write_text("from torch._functorch import old\n")
    project.commit(tree, "Mine")
    project.tool("patchset", "export")
    assert "imports transforms/old.py, which is now transforms/core/new.py" in warnings(project)


@pytest.mark.parametrize("was_pending", [True, False])
def test_a_patch_whose_prerequisite_is_fork_only_is_not_sent(project, was_pending):
    add_users_patch(project, "mend-a", new="better\n")
    project.replace("patches/mend-a.patch", "Pending", "Inappropriate [too odd]")
    add_history(project, f"formerly_pending = {['mend-a'] if was_pending else []}")
    checked = project.run("patchset", "check")
    assert (checked.returncode == 0) == was_pending
    assert "mine.patch depends on mend-a, which is not for upstream" in checked.stderr
    assert "[too odd]" in project.tool("patchset", "stage", "mine", fails=True)
    rows = project.tool("patchset", "list", "--order").splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["add-new"]
    assert (project.edit() / A).read_text().count("better\n") == 1


def test_a_patch_among_ours_has_no_such_excuse(project):
    project.replace("patches/mend-a.patch", "Pending", "Inappropriate [too odd]")
    project.replace("patches/add-new.patch", "Pending\n", "Pending\nDepends-On: mend-a\n")
    add_history(project, 'formerly_pending = ["mend-a", "add-new"]')
    assert "which is not for upstream" in project.tool("patchset", "check", fails=True)


def test_a_new_patch_goes_below_the_last_comment_of_the_series(project):
    project.replace("patches/series", "add-new.patch\n", "add-new.patch\n# Yours:\n")
    add_users_patch(project, "mend-a")
    assert project.patches()["series"].endswith(b"add-new.patch\n# Yours:\nmine.patch\n")
