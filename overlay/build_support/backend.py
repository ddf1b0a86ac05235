"""The overlay's build backend: scikit-build-core, made to work beside the user's own torch."""

import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

Settings = dict[str, str | list[str]] | None


def _missing_tools() -> list[str]:
    missing = [] if importlib.util.find_spec("yaml") else ["pyyaml"]
    installed = next(iter(importlib.metadata.distributions(name="scikit-build-core")), None)
    if not installed or installed.version.startswith("0."):
        missing.append("scikit-build-core>=1")
    for program in ("cmake", "ninja"):
        if not shutil.which(program) and not importlib.util.find_spec(program):
            missing.append(program)
    return missing


def _fetch(tools: list[str], folder: str) -> None:
    """Installs the tools with pip, or with uv, whose environments have no pip."""
    # uv names itself in this variable when it starts a build.
    uv = os.environ.get("UV") or shutil.which("uv")
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif uv:
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        sys.exit(
            f"This build needs {', '.join(tools)}, and found neither pip nor uv to fetch them."
        )
    print(f"Fetching {', '.join(tools)} for this build only", flush=True)
    subprocess.run([*installer, "--quiet", "--target", folder, *tools], check=True)


@contextmanager
def _scikit_build() -> Iterator[ModuleType]:
    """Yields scikit-build-core's backend.

    Without build isolation nothing installs build tools, so missing ones go to a scratch folder.
    """
    with tempfile.TemporaryDirectory() as folder:
        if missing := _missing_tools():
            _fetch(missing, folder)
            sys.path.insert(0, folder)
            for name, entry in (("PYTHONPATH", folder), ("PATH", f"{folder}/bin")):
                os.environ[name] = os.pathsep.join(filter(None, [os.environ.get(name), entry]))
        yield importlib.import_module("scikit_build_core.build")


def _require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        sys.exit(
            "torch-batchrules is compiled against the torch that will run it, and this build "
            "cannot see one. Install torch first, then repeat the command with "
            "--no-build-isolation:\n    pip install --no-build-isolation ."
        )


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _require_torch()
    with _scikit_build() as backend:
        return str(backend.build_wheel(wheel_directory, config_settings))


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    _require_torch()
    with _scikit_build() as backend:
        return str(backend.prepare_metadata_for_build_wheel(metadata_directory, config_settings))


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _scikit_build() as backend:
        return str(backend.build_sdist(sdist_directory, config_settings))
