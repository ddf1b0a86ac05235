"""Steps in the life of the small series that test/tools/conftest.py makes."""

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
