import shutil

import pytest


def check_fails(project):
    return project.tool("patchset", "check", fails=True)


def test_plain_git_am_gives_the_sources(project):
    assert "2 patches" in project.tool("patchset", "check")
    tree, patches = project.upstream, project.root / "patches"
    assert (patches / "series").read_text() == "# Order matters.\nmend-a.patch\nadd-new.patch\n"
    project.git(tree, "init", "--quiet")
    project.commit(tree, "Upstream")
    project.git(tree, "am", patches / "mend-a.patch", patches / "add-new.patch")
    assert (tree / "aten/native/New.cpp").read_text() == "int fresh;\n"
    assert "mended\n" in (tree / "aten/native/A.cpp").read_text()
    assert (tree / "build_variables.bzl").read_text().split()[3:6] == [
        f'"aten/native/{name}.cpp",' for name in ("A", "New", "Z")
    ]
    native = (tree / "aten/src/ATen/native/native_functions.yaml").read_text()
    assert native.endswith("\n\n- func: new(Tensor self) -> Tensor\n  tags: core\n")
    assert (
        "  self: stock(grad)\n  result: ours(self_t)\n\n- name: last"
        in (tree / "tools/autograd/derivatives.yaml").read_text()
    )


def test_export_is_deterministic(project):
    before = project.patches()
    shutil.rmtree(project.cache)
    assert "up to date" in project.tool("patchset", "export", TZ="Asia/Tokyo")
    project.git(project.edit(), "commit", "--quiet", "--amend", "--no-edit")
    project.tool("patchset", "export")
    assert project.patches() == before


def test_a_source_edit_is_drift_until_exported_and_changes_one_patch(project):
    project.replace("aten_native/New.cpp", "fresh", "fresher")
    assert "add-new.patch has drifted" in check_fails(project)
    assert project.tool("patchset", "export") == "updated patches/add-new.patch\n"
    project.tool("patchset", "check")
    assert (project.edit() / "aten/native/New.cpp").read_text() == "int fresher;\n"


def test_moving_sources_to_another_patch(project):
    project.replace("patches/manifest.toml", 'files = ["aten_native/New.cpp"]\n', "")
    project.replace(
        "patches/manifest.toml",
        "[patches.add-new]",
        '[patches.mend-a]\nfiles = ["aten_native/New.cpp"]\n[patches.add-new]',
    )
    project.tool("patchset", "export")
    assert [b"New.cpp" in project.patches()[f"{n}.patch"] for n in ("mend-a", "add-new")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "path,old,new,complaint",
    [
        ("patches/mend-a.patch", "@@ -13,7 +13,7", "@@ -11,7 +11,7", "offset"),
        ("patches/mend-a.patch", " line 12\n", " line twelve\n", "mend-a.patch does not apply"),
        ("patches/mend-a.patch", "The reason.\n\n", "", "gives no reason"),
        ("patches/mend-a.patch", "Upstream-Status: Pending\n", "", "Upstream-Status"),
        ("patches/mend-a.patch", "Pending", "Perhaps", "Upstream-Status"),
        ("patches/mend-a.patch", "Subject:", "Topic:", "has no Subject"),
        ("patches/series", "mend-a.patch\n", "", "mend-a.patch is not listed"),
        ("patches/series", "mend-a.patch\n", "mend-a.patch\n" * 2, "twice"),
        ("patches/series", "mend-a", "mend-b", "no such .patch file"),
        ("patches/manifest.toml", '"aten_native/New.cpp"', "", "no patch has aten_native/New.cpp"),
        (
            "patches/manifest.toml",
            '["new"]',
            '["new", "newer"]',
            "newer (operators) does not exist",
        ),
        (
            "patches/manifest.toml",
            "aten_native/New",
            "aten_native/A",
            "would replace PyTorch's own",
        ),
        ("patches/manifest.toml", "files =", "flies =", "flies"),
        ("patches/manifest.toml", '["new"]', '"new"', "operators must be a list"),
        ("pin.toml", "[source]", "[source", "pin.toml"),
        ("pin.toml", 'version = "2.6.0"', "", "'version' is missing"),
    ],
)
def test_check_names_what_is_wrong(project, path, old, new, complaint):
    project.replace(path, old, new)
    assert complaint in check_fails(project)


def test_files_saved_on_windows(project):
    for path in [project.root / "pin.toml", *(project.root / "patches").iterdir()]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert "2 patches" in project.tool("patchset", "check")
    (project.root / "patches/series").write_text("mend-a.patch\n", "utf-16")
    assert "not UTF-8" in check_fails(project)


def test_a_patch_without_its_last_newline_is_read_and_one_with_a_nul_is_refused(project):
    patch = project.root / "patches/mend-a.patch"
    whole = patch.read_text()
    patch.write_text(whole.removesuffix("\n"))
    assert "2 patches" in project.tool("patchset", "check")
    patch.write_text(whole.replace("\n+", "\n+\0"))
    assert "mend-a.patch holds a NUL" in check_fails(project)


def test_uncommitted_work_survives(project):
    tree, before = project.edit(), project.patches()
    (tree / "aten/native/A.cpp").write_text("work\n")
    project.edit()
    assert "uncommitted changes" in project.tool("patchset", "export", fails=True)
    project.tool("patchset", "check")
    assert (tree / "aten/native/A.cpp").read_text() == "work\n"
    assert project.patches() == before


def test_unexported_commits_survive_a_change_to_the_patches(project):
    tree = project.edit()
    (tree / "version.txt").write_text("work\n")
    project.commit(tree, "Work")
    project.replace("patches/mend-a.patch", "The reason.", "A better reason.")
    before = project.patches()
    for command in ("edit", "export"):
        assert "unexported work" in project.tool("patchset", command, fails=True)
    assert (tree / "version.txt").read_text() == "work\n"
    assert project.patches() == before


def test_an_edit_to_a_generated_copy_is_not_overwritten(project):
    tree = project.edit()
    (tree / "aten/native/New.cpp").write_text("int work;\n")
    project.git(tree, "commit", "--quiet", "--all", "--amend", "--no-edit")
    assert "aten_native/New.cpp" in project.tool("patchset", "export", fails=True)
    (project.root / "aten_native/New.cpp").write_text("int work;\n")
    assert "add-new.patch" in project.tool("patchset", "export")


def test_a_hand_edit_to_generated_lines_of_a_patch_is_not_overwritten(project):
    project.git(project.root, "init", "--quiet")
    project.commit(project.root, "Everything")
    project.replace("patches/add-new.patch", "+int fresh;", "+int work;")
    assert "aten_native/New.cpp" in project.tool("patchset", "export", fails=True)
    assert b"int work;" in project.patches()["add-new.patch"]


def test_an_unlisted_patch_is_not_overwritten(project):
    tree = project.edit()
    (tree / "version.txt").write_text("work\n")
    project.commit(tree, "Mine")
    (project.root / "patches/mine.patch").write_text("precious")
    assert "would be overwritten" in project.tool("patchset", "export", fails=True)
    assert project.patches()["mine.patch"] == b"precious"


def test_a_users_own_patch_with_new_and_binary_files(project):
    tree = project.edit()
    (tree / "aten/native/Mine.cpp").write_text("int mine;\n")
    (tree / "blob").write_bytes(bytes(range(256)))
    project.commit(
        tree,
        "Ünïcode, and a subject so long that the header of its mail must be folded somewhere",
        "Why.\n\nUpstream-Status: Inappropriate [local]\nPatch-Name: mine",
    )
    project.tool("patchset", "export")
    assert "3 patches" in project.tool("patchset", "check")
    shutil.rmtree(project.cache)
    tree = project.edit()
    assert (tree / "blob").read_bytes() == bytes(range(256))
    assert (tree / "aten/native/Mine.cpp").exists()


@pytest.fixture
def with_modules(project):
    """Its last patch has two Python modules, for two of PyTorch's packages."""
    folders = 'transforms = "torch/_functorch"\n"transforms/inductor" = "torch/_inductor"\n'
    project.replace("patches/manifest.toml", "[source_lists]", folders + "[source_lists]")
    assert "2 patches" in project.tool("patchset", "check")
    for name in ("fresh.py", "inductor/fuse.py", "__pycache__/fresh.cpython-311.pyc"):
        (project.root / "transforms" / name).parent.mkdir(exist_ok=True)
        (project.root / "transforms" / name).write_text("x = 1\n")
    assert "no patch has transforms/inductor/fuse.py" in check_fails(project)
    files = 'files = ["transforms/fresh.py", "transforms/inductor/fuse.py", '
    project.replace("patches/manifest.toml", "files = [", files)
    project.tool("patchset", "export")
    return project


def test_python_modules_are_carried_and_checked(with_modules):
    project, tree = with_modules, with_modules.edit()
    copies = {str(path.relative_to(tree)) for path in tree.glob("torch/*/*")}
    assert copies == {"torch/_functorch/fresh.py", "torch/_inductor/fuse.py"}
    project.tool("patchset", "check")
    project.replace("transforms/fresh.py", "x = 1", "return 1")
    assert "add-new.patch has drifted" in check_fails(project)
    project.tool("patchset", "export")
    complaint = "syntax error at torch/_functorch/fresh.py:1"
    assert complaint in check_fails(project)
    assert complaint in project.tool("build_patched.sh", "--compile-only", fails=True)


@pytest.mark.parametrize(
    "line",
    [
        "from torch._functorch.fresh import x",
        "from torch._functorch import (\n    apis,\n    fresh,\n)",
        "from .fresh import x",
        "def later():\n    from .._functorch import apis, fresh",
        "import torch._functorch.fresh",
        "import torch\ntorch._functorch.fresh.x",
    ],
)
def test_importing_a_module_needs_its_patch(with_modules, line):
    tree = with_modules.edit()
    (tree / "torch/_functorch/user.py").write_text(line + "\n")
    with_modules.commit(tree, "Use it")
    with_modules.tool("patchset", "export")
    assert "from add-new, which its Depends-On does not name" in check_fails(with_modules)


def test_a_test_that_imports_a_module_needs_its_patch(with_modules):
    tree = with_modules.edit()
    (tree / "test_user.py").write_text("from torch._functorch.fresh import x\n")
    with_modules.commit(tree, "Test it")
    with_modules.tool("patchset", "export")
    assert "from add-new, which its Depends-On does not name" in check_fails(with_modules)


def test_a_syntax_error_is_named_although_a_later_patch_mends_it(project):
    (tree := project.edit()).joinpath("torch").mkdir(exist_ok=True)
    for subject, line in [("Break", "def f(:"), ("Repair", "x = 1")]:
        (tree / "torch/mine.py").write_text(line + "\n")
        project.commit(tree, subject)
    project.tool("patchset", "export")
    project.replace("patches/repair.patch", "Pending\n", "Pending\nDepends-On: break\n")
    assert "break.patch leaves a syntax error at torch/mine.py:1" in check_fails(project)


def test_an_import_from_beyond_the_top_package_needs_no_patch(project):
    (tree := project.edit()).joinpath("torch").mkdir(exist_ok=True)
    (tree / "torch/mine.py").write_text("from ..tools import x\n")
    project.commit(tree, "Mine")
    project.tool("patchset", "export")
    project.tool("patchset", "check")
