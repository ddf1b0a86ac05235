"""Gets the pinned PyTorch into the store, from Debian's archives or from the user's own copy."""

import hashlib
import tempfile
from pathlib import Path

from ..common import Refusal, capture, locked, say
from .config import Archive, Pin
from .downloads import download
from .store import Store, git


def _tree_of_archive(store: Store, archive: Path, member: str, scratch: Path) -> str:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        try:
            capture(["tar", "--extract", "--no-same-owner", "--file", archive, "-C", folder])
        except Refusal as error:
            raise Refusal(f"{archive} is not an archive that tar can read: {error}") from None
        matches = [path for path in Path(folder).glob(member) if path.is_dir()]
        top = matches[0] if len(matches) == 1 else Path(folder)
        return store.snapshot(top, _files(top))


def _files(folder: Path) -> list[str]:
    if (folder / ".git").exists():
        listing = git(
            "-c", "safe.directory=*", "ls-files", "-z", "--recurse-submodules",
            GIT_DIR=str(folder / ".git"), GIT_WORK_TREE=str(folder), cwd=folder,
        )  # fmt: skip
        paths = [folder / name for name in listing.split("\0")[:-1]]
    else:
        skipped = {".git", "__pycache__"}
        paths = [p for p in folder.rglob("*") if skipped.isdisjoint(p.relative_to(folder).parts)]
    return [str(p.relative_to(folder)) for p in paths if p.is_symlink() or p.is_file()]


def import_archive(store: Store, archive: Archive, cache: Path) -> str:
    """Returns a commit of the archive's files."""
    ref = f"refs/archives/{archive.sha256}"
    with locked(cache / "downloads" / archive.sha256):
        if not (commit := store.resolve(ref)):
            tree = _tree_of_archive(store, download(archive, cache), archive.member, cache)
            commit = store.commit(tree, None, Path(archive.pool).name + "\n")
            store.set_ref(ref, commit)
    return commit


def content_digest(store: Store, tree: str, paths: list[str]) -> str:
    """Hashes the files under `paths`, without modes and .git* files, which archives may drop."""
    digest = hashlib.sha256()
    for record in store.git("ls-tree", "-r", "-z", tree, "--", *paths).split("\0")[:-1]:
        if not Path(record.partition("\t")[2]).name.startswith(".git"):
            digest.update(record.split(" ", 2)[2].encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()


def snapshot(store: Store, source: Path, cache: Path) -> str:
    """Returns the tree of a user's checkout or archive, which is only read."""
    if not source.exists():
        raise Refusal(f"{source} does not exist")
    say(f"Reading {source}")
    if not source.is_dir():
        return _tree_of_archive(store, source, "*", cache)
    if not (source / "version.txt").exists():
        raise Refusal(f"{source} is not a PyTorch tree: it has no version.txt")
    return store.snapshot(source, _files(source))


def remember(store: Store, tree: str, digest: str) -> str:
    """Returns a commit of the tree, which from now on serves a pin that names no archive."""
    commit = store.commit(tree, None, "PyTorch\n")
    store.set_ref(f"refs/pins/{digest}", commit)
    return commit


def import_pin(store: Store, pin: Pin, source: Path | None, cache: Path) -> str:
    """Returns a commit of the pinned PyTorch. A user's own copy must prove to be it."""
    if source:
        tree = snapshot(store, source.resolve(), cache)
        if (found := content_digest(store, tree, pin.content_paths)) != pin.content_sha256:
            version = (store.read(tree, "version.txt") or "missing").strip()
            raise Refusal(
                f"--source {source} is not an unmodified PyTorch {pin.version}: its content has "
                f"SHA-256 {found}, but pin.toml says {pin.content_sha256} "
                f"(its version.txt: {version})"
            )
        return remember(store, tree, found)
    if pin.source:
        return import_archive(store, pin.source, cache)
    if commit := store.resolve(f"refs/pins/{pin.content_sha256}"):
        return commit
    raise Refusal(
        f"pin.toml has no [source]: pass your copy of PyTorch {pin.version} with --source"
    )


def has_submodules(store: Store, pin: Pin, tree: str) -> bool:
    return all(store.resolve(f"{tree}:{archive.into}") for archive in pin.submodules)


def with_debian_submodules(store: Store, pin: Pin, tree: str, cache: Path) -> str:
    with store.index(tree) as index:
        for archive in pin.submodules:
            if not store.resolve(f"{tree}:{archive.into}"):
                commit = import_archive(store, archive, cache)
                index.git("read-tree", "-i", f"--prefix={archive.into}/", commit)
        index.update({f"{folder}/.keep": "" for folder in pin.build.empty_folders})
        return index.tree()
