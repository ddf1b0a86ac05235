"""The overlay's build backend: scikit-build-core, made to work beside the user's own torch."""

import importlib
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


@contextmanager
def _scikit_build() -> Iterator[ModuleType]:
    """Without build isolation pip installs no build tools: missing ones go to a scratch folder."""
    modules = {"scikit_build_core": "scikit-build-core", "yaml": "pyyaml"}
    missing = [name for module, name in modules.items() if not importlib.util.find_spec(module)]
    missing += [
        program
        for program in ("cmake", "ninja")
        if not shutil.which(program) and not importlib.util.find_spec(program)
    ]
    with tempfile.TemporaryDirectory() as folder:
        if missing:
            print(f"Fetching {', '.join(missing)} for this build only", flush=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
            subprocess.run([*pip, *missing], check=True)
            sys.path.append(folder)
            for name, entry in (("PYTHONPATH", folder), ("PATH", f"{folder}/bin")):
                os.environ[name] = os.pathsep.join(filter(None, [os.environ.get(name), entry]))
        yield importlib.import_module("scikit_build_core.build")


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    if not importlib.util.find_spec("torch"):
        sys.exit(
            "torch-batchrules is compiled against the torch that will run it, and this build "
            "cannot see one. Install torch first, then repeat the command with "
            "--no-build-isolation:\n    pip install --no-build-isolation ."
        )
    with _scikit_build() as backend:
        return str(backend.build_wheel(wheel_directory, config_settings))


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    with _scikit_build() as backend:
        return str(backend.prepare_metadata_for_build_wheel(metadata_directory, config_settings))


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _scikit_build() as backend:
        return str(backend.build_sdist(sdist_directory, config_settings))
