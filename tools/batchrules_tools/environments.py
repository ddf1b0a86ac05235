"""The virtual environments in which the tests and the benchmarks run."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import machine
from .common import ROOT, Refusal, cache_folder, locked, read_text, say
from .source import sha256_of

STOCK_TORCH = "2.13.0"
NEWEST_TORCH = "2.16.0"


def requirements(*names: str) -> list[str]:
    return [
        line
        for name in names
        for line in read_text(ROOT / f"tools/requirements/{name}.txt").split()
    ]


@contextmanager
def _venv(name: str) -> Iterator[Path]:
    machine.install_packages(["g++", *machine.python_packages()])
    venv = cache_folder() / "test" / name
    with locked(venv):
        os.environ["PATH"] = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        yield venv


@contextmanager
def stock(torch_version: str) -> Iterator[Path]:
    with _venv(f"torch-{torch_version}") as venv:
        machine.ensure_venv(venv, [f"torch=={torch_version}", *requirements("test", "overlay")])
        yield venv


@contextmanager
def overlay(torch_version: str) -> Iterator[Path]:
    """Stock torch with this checkout's overlay, rebuilt as far as its sources have changed."""
    with stock(torch_version) as venv:
        say(f"Building the overlay for torch {torch_version}")
        build = venv / f"build-{hashlib.sha256(bytes(ROOT)).hexdigest()[:8]}"
        machine.pip_install(
            venv, "--no-build-isolation", f"--config-settings=build-dir={build}", ROOT
        )
        yield venv


@contextmanager
def patched(wheel: Path) -> Iterator[Path]:
    """A built wheel in a new environment, beside the overlay, which there must do nothing."""
    if not wheel.is_file():
        raise Refusal(f"--wheel {wheel} is not a file")
    with _venv("wheel") as venv:
        stamp, digest = venv / "wheel.sha256", sha256_of(wheel)
        if not stamp.exists() or stamp.read_text() != digest:
            shutil.rmtree(venv, ignore_errors=True)
            machine.ensure_venv(venv, [str(wheel.resolve()), *requirements("test", "overlay")])
            stamp.write_text(digest)
        machine.pip_install(venv, "--no-build-isolation", ROOT)
        yield venv


def run_python(venv: Path, *args: str, cwd: Path = ROOT) -> None:
    """Runs with the checkout on the module path, and ends this process with the exit status."""
    command = [str(venv / "bin/python"), *args]
    env = machine.clean_environment() | {"PYTHONPATH": str(ROOT)}
    sys.exit(subprocess.run(command, cwd=cwd, env=env).returncode)
