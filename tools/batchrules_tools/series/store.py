"""Git repositories in which trees are made and compared without a checkout."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..common import Refusal, capture, locked, write_if_changed

# The user's git settings and the caller's repository must not change a byte of what we make.
_ISOLATED = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "torch-batchrules",
    "GIT_AUTHOR_EMAIL": "",
    "GIT_AUTHOR_DATE": "@0 +0000",
    "GIT_COMMITTER_NAME": "torch-batchrules",
    "GIT_COMMITTER_EMAIL": "",
    "GIT_COMMITTER_DATE": "@0 +0000",
    "LC_ALL": "C",
}


def git(*args: str | Path, stdin: str = "", cwd: Path | None = None, **env: str) -> str:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    return capture(["git", *args], stdin=stdin, cwd=cwd, env=inherited | _ISOLATED | env)


class Difference(NamedTuple):
    files: int
    added: int
    removed: int

    @property
    def lines(self) -> int:
        return self.added + self.removed


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: Stores a text, and returns its hash. Cached, since each patch stores the same files.
        self.blob = cache(lambda text: self.git("hash-object", "-w", "--stdin", stdin=text).strip())

    @staticmethod
    def of_checkout(folder: Path) -> "Repository":
        if not (folder / ".git").exists():
            raise Refusal(f"{folder} is not the top of a git checkout")
        return Repository(Path(git("rev-parse", "--absolute-git-dir", cwd=folder).strip()))

    def git(self, *args: str | Path, stdin: str = "", cwd: Path | None = None, **env: str) -> str:
        return git(*args, stdin=stdin, cwd=cwd or self.path, GIT_DIR=str(self.path), **env)

    def resolve(self, name: str) -> str | None:
        try:
            return self.git("rev-parse", "--verify", "--quiet", name).strip()
        except Refusal:
            return None

    def read(self, tree: str, path: str) -> str | None:
        try:
            return self.git("cat-file", "blob", f"{tree}:{path}")
        except Refusal:
            return None

    def commit(self, tree: str, parent: str | None, message: str, **env: str) -> str:
        parents = ["-p", parent] if parent else []
        return self.git("commit-tree", tree, *parents, stdin=message, cwd=None, **env).strip()

    def changed_paths(self, old: str, new: str) -> list[str]:
        return self.git("diff-tree", "-r", "-z", "--name-only", old, new).split("\0")[:-1]

    def difference(self, old: str, new: str) -> Difference:
        stats = self.git("diff-tree", "-r", "--numstat", old, new).splitlines()
        added, removed = (sum(int(s.split()[i].strip("-") or 0) for s in stats) for i in (0, 1))
        return Difference(len(stats), added, removed)

    def modes(self, tree: str, paths: list[str]) -> dict[str, str]:
        records = self.git("ls-tree", "-z", tree, "--", *paths).split("\0")[:-1]
        return {record.partition("\t")[2]: record.split()[0] for record in records}

    def extract(self, tree: str, paths: list[str], folder: Path) -> None:
        with self.index() as index:
            index.git("checkout", "--quiet", tree, "--", *paths, work=folder)

    @contextmanager
    def index(self, tree: str | None = None) -> Iterator["Index"]:
        with tempfile.TemporaryDirectory() as folder:
            index = Index(self, Path(folder) / "index")
            if tree:
                index.git("read-tree", tree)
            yield index

    def snapshot(self, folder: Path, files: list[str]) -> str:
        """Stores these files of `folder` as a tree, and returns its hash."""
        with self.index() as index:
            index.git("update-index", "--add", "-z", "--stdin", stdin="\0".join(files), work=folder)
            return index.tree()

    def check_out(self, tree: str, folder: Path) -> None:
        """Makes `folder` hold `tree`, writing only the files that differ. The caller locks it."""
        folder.mkdir(parents=True, exist_ok=True)
        index = Index(self, folder.with_name(folder.name + ".index"))
        index.path.with_name(index.path.name + ".lock").unlink(missing_ok=True)
        if not index.path.exists():
            index.git("read-tree", tree)
        index.git("update-index", "-q", "--ignore-missing", "--refresh", work=folder)
        index.git("read-tree", "-u", "--reset", tree, work=folder)


class Store(Repository):
    """The bare repository in the cache that holds the pin and the tree after each patch."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with locked(path):
            if not (path / "info/attributes").exists():
                for left in path.glob("*.lock"):
                    left.unlink()
                git("init", "--quiet", "--bare", path)
                # Edit trees borrow these objects, so none may be collected.
                self.git("config", "gc.auto", "0")
                write_if_changed(path / "info/attributes", "* -text -ident -filter\n")

    def set_ref(self, ref: str, value: str) -> None:
        with locked(self.path):
            # Refs change only here, so git's lock can only be that of a killed run.
            (self.path / f"{ref}.lock").unlink(missing_ok=True)
            self.git("update-ref", ref, value)


class Index:
    def __init__(self, store: Repository, path: Path) -> None:
        self.store, self.path = store, path

    def git(self, *args: str | Path, stdin: str = "", work: Path | None = None) -> str:
        env = {"GIT_INDEX_FILE": str(self.path)} | ({"GIT_WORK_TREE": str(work)} if work else {})
        return self.store.git(*args, stdin=stdin, cwd=work, **env)

    def update(self, files: Mapping[str, str | None], modes: Mapping[str, str] = {}) -> None:
        """Writes these files, and removes those that are None."""
        records = []
        for path, text in files.items():
            if text is None:
                records.append(f"0 {'0' * 40}\t{path}\0")
            else:
                records.append(f"{modes.get(path, '100644')} {self.store.blob(text)}\t{path}\0")
        self.git("update-index", "-z", "--index-info", stdin="".join(records))

    def tree(self) -> str:
        return self.git("write-tree").strip()
