"""A patch that has been renamed or split still answers to its old name."""

import pytest

A, MANIFEST = "aten/native/A.cpp", "patches/manifest.toml"


def name_formerly(project, line):
    project.replace(MANIFEST, "[source_lists]", f"[former_names]\n{line}\n[source_lists]")


def add_patch(project, subject, old, new, needs):
    tree = project.edit()
    project.replace(tree / A, old, new)
    project.commit(tree, subject, f"Why.\n\nUpstream-Status: Pending\nDepends-On: {needs}")
    project.tool("patchset", "export")


def staged(project, name, *options):
    project.tool("patchset", "stage", name, *options)
    log = project.git(project.edit(), "log", "--reverse", "--format=%s", f"pin..batchrules/{name}")
    return log.splitlines()


@pytest.mark.parametrize("name", ["whole", "add-new"])
def test_stage_takes_every_part_with_its_prerequisites(project, name):
    add_patch(project, "More", "mended\n", "better\n", "mend-a")
    name_formerly(project, f'{name} = ["more", "add-new"]')
    assert staged(project, name) == ["Mend A", "Add new", "More"]
    text = (project.root / f"dist/staged/{name}.md").read_text()
    assert text.startswith("# Add new\n") and "\n# More\n" in text


def test_the_part_that_kept_the_name_can_be_had_alone(project):
    add_patch(project, "More", "mended\n", "better\n", "mend-a")
    name_formerly(project, 'mend-a = ["mend-a", "add-new", "more"]')
    assert staged(project, "more") == ["Mend A", "More"]
    assert staged(project, "mend-a", "--only") == ["Mend A"]


@pytest.mark.parametrize("name", ["whole", "mend-a"])
def test_a_users_patch_depends_on_every_part(project, name):
    name_formerly(project, f'{name} = ["mend-a", "add-new"]')
    add_patch(project, "Mine", "mended\n", "new(x)\n", name)
    project.tool("patchset", "check")
    assert staged(project, "mine") == ["Mend A", "Add new", "Mine"]


@pytest.mark.parametrize(
    "parts,complaint",
    [('["mend-a", "gone"]', "points to gone"), ("[]", "points to nothing"), ('"a"', "be a list")],
)
def test_check_refuses_a_name_that_points_to_no_patch(project, parts, complaint):
    name_formerly(project, f"whole = {parts}")
    assert complaint in project.tool("patchset", "check", fails=True)


def test_former_names_outlive_a_part_that_upstream_absorbs(project, checkout):
    name_formerly(project, 'mend-a = ["mend-a", "add-new"]\nfix = ["mend-a"]')
    add_patch(project, "Mine", "line 28\n", "new(x)\n", "mend-a, fix")
    project.git(checkout, "am", project.root / "patches/mend-a.patch")
    assert "dropped mend-a" in project.tool("patchset", "rebase", "--onto", checkout)
    project.tool("patchset", "check")
    assert staged(project, "mend-a") == ["Add new"]
    assert staged(project, "mine") == ["Add new", "Mine"]
    assert "already has everything" in project.tool("patchset", "stage", "fix", fails=True)
