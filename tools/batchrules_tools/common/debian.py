"""Installs Debian packages, or says how to."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from . import Refusal, run, say


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout.startswith("installed")


def install_packages(packages: list[str]) -> None:
    """Installs `packages`, and Python's headers and venv module, which Debian ships apart."""
    headers = Path(sysconfig.get_path("include"), "Python.h")
    if not (headers.exists() and Path(sysconfig.get_path("stdlib"), "ensurepip").exists()):
        packages = [*packages, "python3-dev", "python3-venv"]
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
