"""Our two builds, each installed in a virtual environment."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common import ROOT, capture, current_text, say, sha256_of
from ..common.venvs import (
    active_venv,
    clean_environment,
    ensure_venv,
    pip_install,
    requirements,
    stock_venv,
)


def _install_overlay(venv: Path, torch_version: str, *settings: str) -> None:
    say(f"Building the overlay for torch {torch_version}")
    digest = hashlib.sha256(bytes(ROOT) + "".join(settings).encode()).hexdigest()
    settings += (f"build-dir={venv / f'build-{digest[:8]}'}",)
    pip_install(venv, "--no-build-isolation", *(f"--config-settings={s}" for s in settings), ROOT)


@contextmanager
def overlay(torch_version: str) -> Iterator[Path]:
    """Yields a venv with stock torch and this checkout's overlay, which it rebuilds as needed."""
    with stock_venv(torch_version) as venv:
        _install_overlay(venv, torch_version)
        yield venv


@contextmanager
def cuda_overlay(torch_version: str, architectures: str) -> Iterator[Path]:
    """Acts as `overlay` for a CUDA build of torch, with the matching nvcc from the index."""
    with stock_venv(torch_version) as venv:
        release = "import torch; print(torch.version.cuda)"
        cuda = capture([venv / "bin/python", "-c", release], env=clean_environment()).strip()
        pip_install(venv, *(f"{name}=={cuda}.*" for name in requirements("nvcc")))
        nvcc = next(venv.glob("lib/*/site-packages/nvidia/*/bin/nvcc"))
        defines = {"COMPILER": nvcc, "ARCHITECTURES": architectures}
        settings = [f"cmake.define.CMAKE_CUDA_{name}={value}" for name, value in defines.items()]
        _install_overlay(venv, torch_version, *settings)
        yield venv


@contextmanager
def patched(wheel: Path) -> Iterator[Path]:
    """Yields a venv with the patched wheel, and the overlay, which must do nothing beside it."""
    with active_venv("wheel") as venv:
        stamp, digest = venv / "wheel.sha256", sha256_of(wheel)
        if current_text(stamp) != digest:
            shutil.rmtree(venv, ignore_errors=True)
            ensure_venv(venv, [str(wheel.resolve()), *requirements("test", "overlay", "wheel")])
            stamp.write_text(digest)
        pip_install(venv, "--no-build-isolation", ROOT)
        yield venv
