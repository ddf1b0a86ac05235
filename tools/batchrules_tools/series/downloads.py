"""Fetches Debian's source archives: from a mirror's pool, or else from the snapshot archive."""

import os
import shutil
import urllib.parse
from pathlib import Path

from ..common import Refusal, capture, locked, say, sha256_of
from .config import Archive

_APT_HELPER = "/usr/lib/apt/apt-helper"
# Debian's archive of every file that its pool has had. apt's sources never name it.
_SNAPSHOTS = "https://snapshot.debian.org"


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


def _addresses(archive: Archive) -> list[str]:
    urls = [f"{uri.rstrip('/')}/pool/{urllib.parse.quote(archive.pool)}" for uri in _mirrors()]
    snapshots = os.environ.get("TORCH_BATCHRULES_SNAPSHOTS") or _SNAPSHOTS
    return [*urls, f"{snapshots.rstrip('/')}/file/{archive.sha1}"] if archive.sha1 else urls


def _fetch(url: str, target: Path) -> None:
    """Downloads with apt's own transport, which knows the machine's proxies and credentials."""
    target.unlink(missing_ok=True)
    if url.startswith("file:"):
        shutil.copyfile(urllib.parse.unquote(urllib.parse.urlparse(url).path), target)
    else:
        capture([_APT_HELPER, "-o", "APT::Sandbox::User=root", "download-file", url, target])


def download(archive: Archive, cache: Path) -> Path:
    path = cache / "downloads" / Path(archive.pool).name
    partial, failures = path.with_name(path.name + ".partial"), []
    with locked(path):
        if path.exists() and sha256_of(path) == archive.sha256:
            return path
        say(f"Downloading {path.name}")
        for url in _addresses(archive):
            try:
                _fetch(url, partial)
                if (found := sha256_of(partial)) == archive.sha256:
                    return partial.replace(path)
                failures.append(f"{url} has SHA-256 {found}, but pin.toml says {archive.sha256}")
            except (Refusal, OSError) as error:
                failures.append(f"{url}: {error}")
        partial.unlink(missing_ok=True)
    if not archive.sha1:
        failures.append("With its sha1 in pin.toml, Debian's snapshot archive would be asked too.")
    raise Refusal("\n".join([f"cannot download {path.name}:", *failures]))
