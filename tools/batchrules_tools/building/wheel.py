"""Tries the wheel, and publishes it."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from ..common import ROOT, Refusal, partial_file, run, write_if_changed
from ..common.venvs import clean_environment, pip_install
from .portable import foreign_libraries


def smoke_test(wheel: Path, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch, prefix="smoke-") as folder:
        venv = Path(folder)
        run([sys.executable, "-m", "venv", venv], env=clean_environment())
        pip_install(venv, "--no-compile", wheel, "numpy")
        if outside := foreign_libraries(next(venv.glob("lib/*/site-packages")), "torch"):
            raise Refusal(f"the wheel depends on this machine's {', '.join(outside)}")
        self_test = ROOT / "transforms/api/self_test.py"
        run([venv / "bin/python", "-I", self_test], env=clean_environment())


def publish(wheel: Path, out: Path, record: dict[str, object]) -> Path:
    """Copies the wheel and its JSON record to `out`. An interruption leaves no partial wheel."""
    out.mkdir(parents=True, exist_ok=True)
    partial = partial_file(out / wheel.name)
    try:
        shutil.copyfile(wheel, partial)
        write_if_changed(out / f"{wheel.stem}.json", json.dumps(record, indent=2) + "\n")
        return partial.replace(out / wheel.name)
    finally:
        partial.unlink(missing_ok=True)
