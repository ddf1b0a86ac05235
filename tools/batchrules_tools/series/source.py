"""Gets the pinned PyTorch into the store, from Debian's archives or from the user's own copy."""

import hashlib
import os
import shutil
import tempfile
import urllib.parse
from pathlib import Path

from ..common import Refusal, capture, locked, say, sha256_of
from .config import Archive, Pin
from .store import Store, git

_APT_HELPER = "/usr/lib/apt/apt-helper"


def _mirrors() -> list[str]:
    if mirror := os.environ.get("TORCH_BATCHRULES_MIRROR"):
        return [mirror]
    listed = ""
    if shutil.which("apt-get"):
        listed = capture(
            ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
        )
    mirrors = [uri for uri in dict.fromkeys(listed.split()) if "security" not in uri]
    if not mirrors:
        raise Refusal("apt names no Debian mirror: set TORCH_BATCHRULES_MIRROR, or pass --source")
    # Other vendors' repositories are asked only if nothing looks like Debian's own.
    return [uri for uri in mirrors if uri.rstrip("/").endswith("debian")] or mirrors


def _fetch(pool: str, target: Path) -> None:
    """Downloads with apt's own transport, which knows the machine's proxies and credentials."""
    failures = []
    for mirror in _mirrors():
        url = f"{mirror.rstrip('/')}/pool/{urllib.parse.quote(pool)}"
        target.unlink(missing_ok=True)
        try:
            if url.startswith("file:"):
                shutil.copyfile(urllib.parse.unquote(urllib.parse.urlparse(url).path), target)
            else:
                capture(
                    [_APT_HELPER, "-o", "APT::Sandbox::User=root", "download-file", url, target]
                )
            return
        except (Refusal, OSError) as error:
            failures.append(f"{url}: {error}")
    raise Refusal(f"cannot download {Path(pool).name}:\n" + "\n".join(failures))


def download(archive: Archive, cache: Path) -> Path:
    path = cache / "downloads" / Path(archive.pool).name
    with locked(path):
        if not path.exists() or sha256_of(path) != archive.sha256:
            say(f"Downloading {path.name}")
            partial = path.with_name(path.name + ".partial")
            _fetch(archive.pool, partial)
            if (found := sha256_of(partial)) != archive.sha256:
                partial.unlink()
                raise Refusal(
                    f"{path.name} has SHA-256 {found}, but pin.toml says {archive.sha256}"
                )
            partial.replace(path)
    return path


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
    """Leaves out file modes and git's own dot files, which archives do not all keep."""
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
