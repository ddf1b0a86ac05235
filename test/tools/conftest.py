"""A copy of our tools in a project of its own, whose "PyTorch" is a few files on a local mirror."""

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from batchrules_tools.common import ROOT, cache_folder, sha256_of
from batchrules_tools.series.patchset import Patchset

UPSTREAM = {
    "version.txt": "2.6.0a0\n",
    "build_variables.bzl": 'natives = [\n    "aten/native/A.cpp",\n    "aten/native/Z.cpp",\n]\n',
    "aten/native/A.cpp": "".join(f"line {i}\n" for i in range(30)),
    "aten/src/ATen/native/native_functions.yaml": "- func: old(Tensor self) -> Tensor\n",
    "tools/autograd/derivatives.yaml": (
        "- name: old(Tensor self) -> Tensor\n  self: stock(grad)\n\n- name: last() -> ()\n"
    ),
}
MANIFEST = """
[folders]
aten_native = "aten/native"
[source_lists]
"aten/native" = "natives"
[patches.add-new]
files = ["aten_native/New.cpp"]
operators = ["new"]
derivatives = ["old"]
"""
OURS = {
    "aten_native/New.cpp": "int fresh;\n",
    "aten_native/native_functions.yaml": "- func: new(Tensor self) -> Tensor\n  tags: core\n",
    "derivatives/derivatives.yaml": "- name: old(Tensor self) -> Tensor\n  result: ours(self_t)\n",
    "patches/series": "# Order matters.\n",
    "patches/manifest.toml": MANIFEST,
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Project:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "check out"
        self.upstream, self.cache = folder / "pytorch-v2.6.0", folder / "the cache"
        self.env = os.environ | {
            "TORCH_BATCHRULES_CACHE": str(self.cache),
            "TORCH_BATCHRULES_MIRROR": (folder / "mirror").as_uri(),
            "TORCH_BATCHRULES_SNAPSHOTS": (folder / "snapshots").as_uri(),
            **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "test@example.com" for who in ("AUTHOR", "COMMITTER")},
        }
        write_files(self.upstream, UPSTREAM)
        write_files(self.root, OURS)
        shutil.copytree(ROOT / "tools", self.root / "tools")
        self.archive = folder / "mirror/pool/main/pytorch_2.6.0+x.tar.gz"
        self.archive.parent.mkdir(parents=True)
        with tarfile.open(self.archive, "w:gz") as tar:
            tar.add(self.upstream, self.upstream.name)
        pin = (ROOT / "pin.toml").read_text()
        source = (
            f'[source]\npool = "main/{self.archive.name}"\nsha256 = "{sha256_of(self.archive)}"\n'
        )
        pin = pin[: pin.index("[source]")] + source + pin[pin.index("[build]") :]
        (self.root / "pin.toml").write_text(re.sub(r"apt = \[[^]]*]", "apt = []", pin))

    def run(self, name, *args, **env):
        return subprocess.run(
            [self.root / "tools" / name, *args], env=self.env | env, capture_output=True, text=True
        )

    def tool(self, name, *args, fails=False, **env):
        done = self.run(name, *args, **env)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    def git(self, folder, *args):
        return subprocess.check_output(["git", *args], cwd=folder, env=self.env, text=True)

    def edit(self):
        return Path(self.tool("patchset", "edit").splitlines()[-1])

    def commit(self, tree, subject, body="The reason.\n\nUpstream-Status: Pending"):
        self.git(tree, "add", "--all")
        self.git(tree, "commit", "--quiet", "--allow-empty", "-m", subject, "-m", body)

    def replace(self, path, old, new):
        text = (self.root / path).read_text()
        assert old in text
        (self.root / path).write_text(text.replace(old, new))

    def patches(self):
        return {path.name: path.read_bytes() for path in (self.root / "patches").iterdir()}


@pytest.fixture
def project(tmp_path):
    """Its series has a patch that edits upstream, and one that comes from the source folders."""
    project = Project(tmp_path)
    tree = project.edit()
    project.replace(tree / "aten/native/A.cpp", "line 15\n", "mended\n")
    project.commit(tree, "Mend A")
    project.commit(tree, "Add new")
    project.tool("patchset", "export")
    return project


@pytest.fixture
def checkout(project):
    folder = shutil.copytree(project.upstream, project.folder / "my pytorch")
    project.git(folder, "init", "--quiet", "--initial-branch=main")
    project.commit(folder, "Upstream")
    return folder


@pytest.fixture(scope="session")
def patchset():
    """Our real series, on the real pin."""
    return Patchset(ROOT, cache_folder())
