"""The git work tree in which patches are edited as commits."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from ..common import ROOT, Refusal, capture, say, write_if_changed
from . import merge
from .store import Store, git

UNDER_WAY = "a rebase is under way: run tools/patchset rebase --continue, or --abort"


class Synced(NamedTuple):
    """The commits and the digest of the series, as of the last edit or export."""

    base: str
    head: str
    series: str


class EditTree:
    """Remembers the commit and the series that it last agreed with, to tell what is unexported."""

    def __init__(self, path: Path, store: Store) -> None:
        self.path, self.store = path, store
        self._record = path / ".git/patchset.json"
        #: Exists while one of our git commands runs.
        self._busy = path / ".git/patchset.busy"
        #: Git's own state of a rebase.
        self.rebase_folder = path / ".git/rebase-merge"
        #: Exists while the series is being moved to another PyTorch.
        self.move_record = path / ".git/patchset-rebase.json"

    def exists(self) -> bool:
        return self._record.exists()

    def synced(self) -> Synced:
        return Synced(**json.loads(self._record.read_text()))

    def head(self) -> str:
        return self.git("rev-parse", "HEAD").strip()

    def is_rebasing(self) -> bool:
        return self.rebase_folder.exists()

    def refuse_while_moving(self) -> None:
        if self.move_record.exists():
            raise Refusal(UNDER_WAY)

    def unfinished(self) -> str | None:
        for state in ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD"):
            if (self.path / ".git" / state).exists():
                return "an unfinished rebase or merge"
        if self.git("status", "--porcelain"):
            return "uncommitted changes"
        if not self._is_on_series():
            return "a branch other than `series` checked out"
        return None

    def refuse_if_unfinished(self) -> None:
        if self.exists() and (state := self.unfinished()):
            raise Refusal(f"the edit tree {self.path} has {state}: commit or undo that first")

    def has_unexported_work(self) -> bool:
        return self.exists() and (bool(self.unfinished()) or self.head() != self.synced().head)

    def fetch(self) -> str:
        """Copies the tree's commits into the store, and returns the last."""
        self.store.git("fetch", "--quiet", "--no-write-fetch-head", self.path, "HEAD")
        return self.head()

    def has_reached(self, synced: Synced) -> bool:
        """Says whether `reset` finished its checkout, in which git moves HEAD last."""
        if not self._is_on_series():
            return False
        return self.synced() == synced or self.head() == synced.head

    def reset(self, synced: Synced) -> None:
        if not self.exists():
            self._create()
        self.configure()
        self.discard("-B", "series", synced.head)
        self.record(synced)

    def record(self, synced: Synced) -> None:
        self.git("tag", "--force", "pin", synced.base)
        write_if_changed(self._record, json.dumps(synced._asdict()))

    def configure(self) -> None:
        """Tells git where the store and our merge driver are now."""
        objects = f"{self.store.path / 'objects'}\n"
        write_if_changed(self.path / ".git/objects/info/alternates", objects)
        patterns = [pattern.replace("*/", "**/").replace("/*", "/**") for pattern in merge.LISTS]
        attributes = "* -text\n" + "".join(f"{pattern} merge=lists\n" for pattern in patterns)
        write_if_changed(self.path / ".git/info/attributes", attributes)
        driver = shlex.join([sys.executable, "-P", merge.__file__])
        self.git("config", "merge.lists.driver", f"{driver} %O %A %B %P")

    def discard(self, *checkout: str) -> None:
        """Checks out over any changes, and ends any rebase."""
        trash = self.path / ".git/patchset.trash"
        shutil.rmtree(trash, ignore_errors=True)
        if self.is_rebasing():
            shutil.rmtree(self.rebase_folder.rename(trash))
        self.git("checkout", "--quiet", "--force", *checkout)

    def keep(self, prefix: str) -> str:
        """Returns a new branch with the files as they are, on top of the commits made so far."""
        self.git("add", "--all")
        parents = ["-p", "HEAD"]
        if self.git("rev-list", "-1", "series", "--not", "HEAD", self.synced().head):
            parents += ["-p", "series"]
        files = self.git("write-tree").strip()
        work = self.git("commit-tree", files, *parents, "-m", "Unfinished").strip()
        branch = f"{prefix}-{work[:8]}"
        self.git("branch", "--force", branch, work)
        return branch

    def set_aside(self, known: list[str]) -> None:
        """Saves the tree on a branch, unless it is clean and on one of the `known` commits."""
        tips = self.git("rev-parse", "HEAD", "series").split()
        if self.git("status", "--porcelain") or not {*known, self.synced().head} >= set(tips):
            branch = self.keep("interrupted")
            say(f"The branch {branch} of {self.path} keeps all that was there")

    def _is_on_series(self) -> bool:
        return self.git("branch", "--show-current").strip() == "series"

    def _create(self) -> None:
        started = self.path / ".git/patchset.started"
        others = [
            path
            for path in (*self.path.glob("*"), *self.path.glob(".git/*"))
            if path != started.parent and not path.name.startswith(f".{started.name}")
        ]
        if not started.exists() and (others or started.parent.is_file()):
            raise Refusal(f"{self.path} is not empty, and is not an edit tree")
        write_if_changed(started, "")
        self.git("init", "--quiet")
        write_if_changed(self.path / ".git/info/exclude", "__pycache__/\n.pytest_cache/\n")
        for key in ("user.name", "user.email"):
            if value := capture(["git", "config", "--default", "", key], cwd=ROOT).strip():
                self.git("config", key, value)

    def git(self, *args: str, **env: str) -> str:
        # Git's locks are stale only if our own command was killed. Others may be the user's.
        if self._busy.exists():
            folder = self._busy.parent
            for left in (*folder.glob("*.lock"), *folder.glob("refs/**/*.lock")):
                left.unlink()
        self._busy.touch()
        try:
            said = git(*args, stdin="", cwd=self.path, **env)
        except Refusal:
            self._busy.unlink()
            raise
        self._busy.unlink()
        return said
