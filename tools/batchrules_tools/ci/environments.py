"""Our two builds, each installed in a virtual environment."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common import ROOT, current_text, say, sha256_of
from ..common.venvs import active_venv, ensure_venv, pip_install, requirements, stock_venv


@contextmanager
def overlay(torch_version: str) -> Iterator[Path]:
    """Stock torch with this checkout's overlay, rebuilt as far as its sources have changed."""
    with stock_venv(torch_version) as venv:
        say(f"Building the overlay for torch {torch_version}")
        build = venv / f"build-{hashlib.sha256(bytes(ROOT)).hexdigest()[:8]}"
        pip_install(venv, "--no-build-isolation", f"--config-settings=build-dir={build}", ROOT)
        yield venv


@contextmanager
def patched(wheel: Path) -> Iterator[Path]:
    """A built wheel in a new environment, beside the overlay, which there must do nothing."""
    with active_venv("wheel") as venv:
        stamp, digest = venv / "wheel.sha256", sha256_of(wheel)
        if current_text(stamp) != digest:
            shutil.rmtree(venv, ignore_errors=True)
            ensure_venv(venv, [str(wheel.resolve()), *requirements("test", "overlay")])
            stamp.write_text(digest)
        pip_install(venv, "--no-build-isolation", ROOT)
        yield venv
