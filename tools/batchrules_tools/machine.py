"""What a build needs from the machine: packages, disk and virtual environments."""

import ctypes.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from .common import Refusal, run, say, write_if_changed


def python_packages() -> list[str]:
    """Debian ships its own Python's headers and venv module apart."""
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    venv = Path(sysconfig.get_path("stdlib"), "ensurepip").exists()
    return [] if headers and venv else ["python3-dev", "python3-venv"]


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout.startswith("installed")


def install_packages(packages: list[str]) -> None:
    if not shutil.which("dpkg-query"):
        say(f"This is not Debian; the equivalents of these must be installed: {' '.join(packages)}")
        return
    if not (missing := [package for package in packages if not _is_installed(package)]):
        return
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *missing]
    if os.geteuid() != 0:
        raise Refusal(
            "some packages are missing. Install them, then run this again:\n"
            f"    sudo apt-get update && sudo {shlex.join(install)}"
        )
    say(f"Installing {' '.join(missing)}")
    # One unreachable repository must not stop an install from the others.
    subprocess.run(["apt-get", "update", "--quiet"])
    patient = ["-o", "DPkg::Lock::Timeout=600"]
    run([*install, *patient], env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


def require_compiler(command: str) -> str:
    """Returns the compiler's own description."""
    try:
        done = subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True)
    except OSError:
        raise Refusal(
            f"the compiler {command} was not found: install it, or set CC and CXX"
        ) from None
    if done.returncode or not done.stdout:
        raise Refusal(f"the compiler {command} does not run: {done.stderr.strip()}")
    return done.stdout.splitlines()[0]


def require_disk(folder: Path, gigabytes: float) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free / 1e9) < gigabytes:
        raise Refusal(
            f"too little disk space: {folder} needs {gigabytes:.1f} GB and has {free:.1f} GB free "
            "(TORCH_BATCHRULES_CACHE moves the cache, --out the wheel)"
        )


def clean_environment() -> dict[str, str]:
    """Without what would let a Python see packages or libraries from elsewhere."""
    leaks = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "LD_LIBRARY_PATH")
    return {name: value for name, value in os.environ.items() if name not in leaks}


def fast_allocator() -> dict[str, str]:
    """Variables that put a program's heap on huge pages; a compiler is then a tenth faster."""
    library = ctypes.util.find_library("jemalloc")
    if not library or {"LD_PRELOAD", "MALLOC_CONF"} & os.environ.keys():
        return {}
    return {"LD_PRELOAD": library, "MALLOC_CONF": "thp:always,metadata_thp:always"}


def pip_install(venv: Path, *args: str | Path) -> None:
    pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    run([venv / "bin/python", *pip, *args], env=clean_environment())


def ensure_venv(venv: Path, requirements: list[str], alone: Sequence[str] = ()) -> Path:
    """Returns its python. `alone` are installed without dependencies. The caller locks it."""
    stamp, wanted = (
        venv / "requirements.txt",
        "\n".join([f"# {sys.version}", *requirements, *alone]),
    )
    if not stamp.exists() or stamp.read_text() != wanted:
        say(f"Setting up {venv}")
        run([sys.executable, "-m", "venv", venv], env=clean_environment())
        pip_install(venv, *requirements)
        if alone:
            pip_install(venv, "--no-deps", *alone)
        write_if_changed(stamp, wanted)
    return venv / "bin/python"
