"""The git work tree in which patches are edited as commits."""

import json
from pathlib import Path

from .common import ROOT, Refusal, capture, write_if_changed
from .store import Store, git


class EditTree:
    """Remembers the commit and the series that it last agreed with, to tell what is unexported."""

    def __init__(self, path: Path, store: Store) -> None:
        self.path, self.store = path, store
        self._record = path / ".git/patchset.json"

    def exists(self) -> bool:
        return self._record.exists()

    def synced(self, key: str) -> str:
        """The "base" and "head" commits, or the "series" digest, of the last edit or export."""
        return str(json.loads(self._record.read_text())[key])

    def head(self) -> str:
        return self._git("rev-parse", "HEAD").strip()

    def unfinished(self) -> str | None:
        for state in ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD"):
            if (self.path / ".git" / state).exists():
                return "an unfinished rebase or merge"
        if self._git("status", "--porcelain"):
            return "uncommitted changes"
        if self._git("branch", "--show-current").strip() != "series":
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
        self._git("checkout", "--quiet", "--force", "-B", "series", head)
        self._git("tag", "--force", "pin", base)
        write_if_changed(self._record, json.dumps({"base": base, "head": head, "series": series}))

    def _create(self) -> None:
        started = self.path / ".git/patchset.started"
        if self.path.exists() and any(self.path.iterdir()) and not started.exists():
            raise Refusal(f"{self.path} is not empty, and is not an edit tree")
        write_if_changed(started, "")
        self._git("init", "--quiet")
        write_if_changed(self.path / ".git/info/exclude", "__pycache__/\n.pytest_cache/\n")
        for key in ("user.name", "user.email"):
            if value := capture(["git", "config", "--default", "", key], cwd=ROOT).strip():
                self._git("config", key, value)

    def _git(self, *args: str) -> str:
        return git(*args, cwd=self.path)
