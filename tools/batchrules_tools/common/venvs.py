"""Virtual environments in the cache folder."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import ROOT, cache_folder, current_text, locked, read_text, run, say, write_if_changed
from .debian import install_packages

STOCK_TORCH = "2.13.0"


def clean_environment() -> dict[str, str]:
    """Returns os.environ without the variables that let a venv see outside packages."""
    leaks = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "LD_LIBRARY_PATH")
    return {name: value for name, value in os.environ.items() if name not in leaks}


def pip_install(venv: Path, *args: str | Path) -> None:
    pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    run([venv / "bin/python", *pip, *args], env=clean_environment())


def ensure_venv(venv: Path, requirements: list[str], alone: Sequence[str] = ()) -> Path:
    """Sets a venv up unless it is up to date, and returns its python. The caller locks it.

    The packages in `alone` are installed without their dependencies.
    """
    stamp = venv / "requirements.txt"
    if current_text(stamp) != (wanted := "\n".join([f"# {sys.version}", *requirements, *alone])):
        say(f"Setting up {venv}")
        run([sys.executable, "-m", "venv", venv], env=clean_environment())
        pip_install(venv, *requirements)
        if alone:
            pip_install(venv, "--no-deps", *alone)
        write_if_changed(stamp, wanted)
    return venv / "bin/python"


def requirements(*names: str) -> list[str]:
    return " ".join(read_text(ROOT / f"tools/requirements/{name}.txt") for name in names).split()


@contextmanager
def active_venv(name: str) -> Iterator[Path]:
    """Locks the folder of a test environment, and puts its programs on the PATH."""
    install_packages(["g++"])
    with locked(venv := cache_folder() / "test" / name):
        os.environ["PATH"] = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        yield venv


@contextmanager
def stock_venv(torch_version: str) -> Iterator[Path]:
    with active_venv(f"torch-{torch_version}") as venv:
        ensure_venv(venv, [f"torch=={torch_version}", *requirements("test", "overlay", "wheel")])
        yield venv
