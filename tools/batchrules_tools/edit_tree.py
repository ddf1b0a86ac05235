"""The git work tree in which patches are edited as commits."""

import json
import shlex
import sys
from pathlib import Path

from . import merge
from .common import ROOT, Refusal, capture, write_if_changed
from .store import Store, git


class EditTree:
    """Remembers the commit and the series that it last agreed with, to tell what is unexported."""

    def __init__(self, path: Path, store: Store) -> None:
        self.path, self.store = path, store
        self._record = path / ".git/patchset.json"
        #: Exists while the series is being moved to another PyTorch.
        self.move_record = path / ".git/patchset-rebase.json"

    def exists(self) -> bool:
        return self._record.exists()

    def synced(self, key: str) -> str:
        """The "base" and "head" commits, or the "series" digest, of the last edit or export."""
        return str(json.loads(self._record.read_text())[key])

    def head(self) -> str:
        return self.git("rev-parse", "HEAD").strip()

    def is_rebasing(self) -> bool:
        return (self.path / ".git/rebase-merge").exists()

    def refuse_while_moving(self) -> None:
        if self.move_record.exists():
            raise Refusal("a rebase is under way: run tools/patchset rebase --continue, or --abort")

    def unfinished(self) -> str | None:
        for state in ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD"):
            if (self.path / ".git" / state).exists():
                return "an unfinished rebase or merge"
        if self.git("status", "--porcelain"):
            return "uncommitted changes"
        if self.git("branch", "--show-current").strip() != "series":
            return "a branch other than `series` checked out"
        return None

    def has_new_commits(self) -> bool:
        return self.head() != self.synced("head")

    def fetch(self) -> str:
        """Copies the tree's commits into the store, and returns the last."""
        self.store.git("fetch", "--quiet", "--no-write-fetch-head", self.path, "HEAD")
        return self.head()

    def reset(self, base: str, head: str, series: str) -> None:
        if not self.exists():
            self._create()
        objects = f"{self.store.path / 'objects'}\n"
        write_if_changed(self.path / ".git/objects/info/alternates", objects)
        self._merge_lists_by_line()
        self.git("checkout", "--quiet", "--force", "-B", "series", head)
        self.git("tag", "--force", "pin", base)
        write_if_changed(self._record, json.dumps({"base": base, "head": head, "series": series}))

    def _create(self) -> None:
        started = self.path / ".git/patchset.started"
        if self.path.exists() and any(self.path.iterdir()) and not started.exists():
            raise Refusal(f"{self.path} is not empty, and is not an edit tree")
        write_if_changed(started, "")
        self.git("init", "--quiet")
        write_if_changed(self.path / ".git/info/exclude", "__pycache__/\n.pytest_cache/\n")
        for key in ("user.name", "user.email"):
            if value := capture(["git", "config", "--default", "", key], cwd=ROOT).strip():
                self.git("config", key, value)

    def _merge_lists_by_line(self) -> None:
        patterns = [pattern.replace("*/", "**/").replace("/*", "/**") for pattern in merge.LISTS]
        attributes = "* -text\n" + "".join(f"{pattern} merge=lists\n" for pattern in patterns)
        write_if_changed(self.path / ".git/info/attributes", attributes)
        driver = shlex.join([sys.executable, "-P", merge.__file__])
        self.git("config", "merge.lists.driver", f"{driver} %O %A %B %P")

    def git(self, *args: str, **env: str) -> str:
        return git(*args, stdin="", cwd=self.path, **env)
