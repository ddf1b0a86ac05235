"""Each tool that writes is killed at seeded steps, and run again. That must do as one whole run.

BATCHRULES_KILL_EVERYWHERE=1 tries every step, which takes some minutes.
"""

import fnmatch
import os
import random
import shutil
import signal
import subprocess
import sys

import killed_run
import pytest

A, B = "aten/native/A.cpp", "aten/native/B.cpp"
CLI = "batchrules_tools", "series.cli:main"


class Trial:
    """A command, and the project's state before it, to which each kill goes back."""

    def __init__(self, project, module, *args):
        self.project, self.command = project, [module, *map(str, args)]
        self.scratch = project.folder.with_name(project.folder.name + "-trial")
        self.log = self.scratch / "steps"
        self.scratch.mkdir()
        if tree := self.tree():
            self._hook(tree)
        self.before = self.files()
        self._copy(project.folder, self.scratch / "before")
        self._go_back()
        self.said = self.run().stdout
        self.steps, self.wanted = self.log.read_text().splitlines(), self.state()

    def tree(self):
        return next(self.project.cache.glob("edit/*"), None)

    def _hook(self, tree):
        for name in ("reference-transaction", "smudge"):
            (hook := tree / ".git/hooks" / name).write_text(killed_run.HOOK)
            hook.chmod(0o755)
        # A filter runs while the index is locked, and the files are half checked out.
        (tree / ".git/filtered").write_text("*.cpp filter=step\n")
        self.project.git(tree, "config", "core.attributesFile", str(tree / ".git/filtered"))
        self.project.git(tree, "config", "filter.step.smudge", ".git/hooks/smudge; cat")

    def _copy(self, source, target):
        def unchanging(folder, names):
            return ["tools"] if "pin.toml" in names else fnmatch.filter(names, "*.sample")

        shutil.copytree(source, target, symlinks=True, ignore=unchanging, dirs_exist_ok=True)

    def run(self, kill_at=0, command=None):
        self.log.write_text("")
        env = self.project.env | {
            "KILL_AT": str(kill_at),
            "KILL_LOG": str(self.log),
            "KILL_WITHIN": f"{self.project.folder}/",
            "PYTHONPATH": str(self.project.root / "tools"),
            "PYTHONPYCACHEPREFIX": str(self.scratch.parent / "pycache"),
            "PYTHONDONTWRITEBYTECODE": "",
            "TMPDIR": str(self.scratch),
        }
        done = subprocess.run(
            [sys.executable, killed_run.__file__, *(command or self.command)],
            cwd=self.project.folder,
            env=env,
            start_new_session=True,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr
        assert (done.returncode == -signal.SIGKILL) == bool(kill_at), done.stderr
        return done

    def _go_back(self):
        root, tools = self.project.root, self.scratch / "tools"
        (root / "tools").rename(tools)
        shutil.rmtree(self.project.folder)
        root.mkdir(parents=True)
        tools.rename(root / "tools")
        self._copy(self.scratch / "before", self.project.folder)

    def kill(self, step):
        self._go_back()
        print("killed at", step, self.steps[step - 1])
        self.run(step)

    def kills(self, count):
        """Steps from each of `count` equal parts of the run."""
        total, draw = len(self.steps), random.Random(0).randint
        count = total if os.environ.get("BATCHRULES_KILL_EVERYWHERE") else min(count, total)
        for part in range(count):
            self.kill(draw(total * part // count + 1, total * (part + 1) // count))
            yield

    def kill_before(self, what):
        self.kill(1 + next(i for i, step in enumerate(self.steps) if what in step))

    def files(self):
        root = self.project.root
        paths = [p for top in root.iterdir() if top.name != "tools" for p in (top, *top.rglob("*"))]
        return {str(p.relative_to(root)): p.read_bytes() for p in paths if p.is_file()}

    def state(self):
        git, tree = self.project.git, self.tree()
        staged = ("for-each-ref", "refs/heads/batchrules")
        checkouts = [git(f.parent, *staged) for f in self.project.folder.glob("*/.git")]
        if not tree:
            return self.files(), checkouts
        log = git(tree, "log", "--format=%T %an %B", "HEAD", "series", "pin")
        return self.files(), checkouts, log, git(tree, "status", "--short", "--branch")

    def check(self, count):
        for _ in self.kills(count):
            self.run()
            assert self.state() == self.wanted


def on_a_branch(trial, path, text):
    git, tree = trial.project.git, trial.tree()
    branches = git(tree, "branch", "--format=%(refname)", "--list", "interrupted-*").split()
    return any(text in git(tree, "show", f"{branch}:{path}") for branch in branches)


def test_the_first_edit(project):
    shutil.rmtree(project.cache)
    Trial(project, *CLI, "edit").check(5)


def test_a_later_edit(project):
    project.replace("patches/mend-a.patch", "+mended", "+better")
    Trial(project, *CLI, "edit").check(4)


@pytest.fixture
def export(project):
    """It adds a patch, changes one, and removes one."""
    tree = project.edit()
    project.git(tree, "rebase", "--quiet", "--onto", "pin", "HEAD~")
    (tree / B).write_text("int work;\n")
    project.commit(tree, "Work")
    project.replace("aten_native/New.cpp", "fresh", "fresher")
    return Trial(project, *CLI, "export")


def test_export(export):
    assert "work.patch" in export.said and "mend-a.patch" in export.said
    export.check(6)


def test_work_between_a_kill_and_the_next_run_survives(project, export):
    export.kill_before(".series.")
    project.replace("patches/work.patch", "The reason.", "A better reason.")
    (export.tree() / A).write_text("later work\n")
    assert "half written" in project.tool("build_patched.sh", fails=True, CXX="no-such-c++")
    assert "patches/work.patch has changed" in export.run().stderr
    assert b"A better reason." in project.patches()["work.patch"]
    (project.root / "patches/work.patch").unlink()
    assert "keeps all that was there" in export.run().stderr
    assert export.state() == export.wanted and on_a_branch(export, A, "later work")


def test_stage(project, checkout):
    Trial(project, *CLI, "stage", "add-new", "--onto", checkout).check(3)


@pytest.fixture
def newer(project, checkout):
    """It has absorbed one of our two patches."""
    project.git(checkout, "am", "--quiet", project.root / "patches/add-new.patch")
    (checkout / "version.txt").write_text("2.7.0a0\n")
    project.commit(checkout, "Later")
    return checkout


def test_rebase(project, newer):
    trial = Trial(project, *CLI, "rebase", "--onto", newer)
    assert "dropped add-new" in trial.said
    trial.check(6)


def resolve(project, checkout):
    project.replace(checkout / A, "line 15\n", "theirs\n")
    project.commit(checkout, "Theirs")
    assert "mend-a conflicts" in project.tool("patchset", "rebase", "--onto", checkout, fails=True)
    tree = project.edit()
    (tree / A).write_text((checkout / A).read_text().replace("theirs", "resolved"))
    project.git(tree, "add", A)


def test_continue(project, newer):
    resolve(project, newer)
    trial = Trial(project, *CLI, "rebase", "--continue")
    assert b"+resolved" in project.patches()["mend-a.patch"]
    for _ in trial.kills(8):
        assert trial.run().stdout == trial.said
        assert trial.state() == trial.wanted


def test_continue_up_to_another_conflict(project, checkout):
    tree = project.edit()
    project.replace(tree / A, "line 25\n", "ours\n")
    project.commit(tree, "Last")
    project.tool("patchset", "export")
    project.replace(checkout / A, "line 25\n", "other\n")
    resolve(project, checkout)
    trial = Trial(project, *CLI, "rebase", "--continue")
    for _ in trial.kills(4):
        assert "last conflicts" in trial.run().stderr
        assert trial.state() == trial.wanted


def assert_aborted(trial):
    said = trial.run(command=[*CLI, "rebase", "--abort"]).stdout
    assert trial.files() == trial.before
    branch = said.split("branch ")[1].split()[0]
    assert "resolved" in trial.project.git(trial.tree(), "show", f"{branch}:{A}")
    assert "up to date" in trial.run(command=[*CLI, "export"]).stdout


@pytest.mark.parametrize("killed,count", [("--continue", 5), ("--abort", 4)])
def test_abort_after_a_kill(project, newer, killed, count):
    resolve(project, newer)
    trial = Trial(project, *CLI, "rebase", killed)
    for _ in trial.kills(count):
        assert_aborted(trial)
    if killed == "--continue":
        trial.kill_before(".pin.toml.")
        assert trial.files() != trial.before
        assert "under way" in trial.run(command=[*CLI, "export"]).stderr
        assert_aborted(trial)


def test_the_nightly_run_and_publishing_a_wheel(project):
    script = """
from batchrules_tools.building import wheel
from batchrules_tools.ci import stages
from batchrules_tools.common import ROOT

stages.time.monotonic = lambda: 0
publish = lambda: wheel.publish(ROOT / "pin.toml", ROOT / "dist", {}).name
stages.run_stages({"wheel": publish, "suite": lambda: "fine"}, [], ROOT / "dist", "key")
"""
    (project.root / "tools/two_stages.py").write_text(script)
    trial = Trial(project, "two_stages")
    wanted = trial.files()
    assert "dist/pin.toml" in wanted and "| suite | passed |" in trial.said
    for _ in trial.kills(8):
        assert trial.run().stdout == trial.said
        assert trial.files() == wanted
