"""Makes the wheel independent of the build machine, tries it, and publishes it."""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from ..common import ROOT, Refusal, capture, partial_file, run, write_if_changed
from ..common.venvs import clean_environment, pip_install

# The C and C++ runtimes, and GPU toolkits, which belong to the machine that runs the wheel.
_PROVIDED = re.compile(
    r"(ld-linux|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+)\.so|libpython|lib(cu|nv|nccl|hip|roc|amd))"
)


def foreign_libraries(folder: Path) -> dict[str, Path]:
    """What the binaries under `folder` load from outside it, directly or not, by soname."""
    needed = {}
    for binary in [*folder.glob("*.so"), *folder.glob("lib/*.so")]:
        listing = capture(["ldd", binary], env=clean_environment())
        for soname, path in re.findall(r"^\s*(\S+) => (.+?)(?: \(0x.*)?$", listing, re.M):
            if path == "not found":
                raise Refusal(f"{binary} needs {soname}, which was not found")
            if not _PROVIDED.match(soname) and not Path(path).resolve().is_relative_to(
                folder.resolve()
            ):
                needed[soname] = Path(path)
    return needed


def bundle_libraries(package: Path) -> list[Path]:
    """Copies them into torch/lib, where setup.py packages them. Returns the copies."""
    return [
        Path(shutil.copyfile(path, package / "lib" / soname))
        for soname, path in foreign_libraries(package).items()
    ]


def smoke_test(wheel: Path, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch, prefix="smoke-") as folder:
        venv = Path(folder)
        run([sys.executable, "-m", "venv", venv], env=clean_environment())
        pip_install(venv, "--no-compile", wheel, "numpy")
        if outside := foreign_libraries(next(venv.glob("lib/*/site-packages/torch"))):
            raise Refusal(f"the wheel depends on this machine's {', '.join(outside)}")
        self_test = ROOT / "overlay/torch_batchrules/_self_test.py"
        run([venv / "bin/python", "-I", self_test], env=clean_environment())


def publish(wheel: Path, out: Path, record: dict[str, object]) -> Path:
    """The wheel appears under its name whole, or not at all."""
    out.mkdir(parents=True, exist_ok=True)
    partial = partial_file(out / wheel.name)
    try:
        shutil.copyfile(wheel, partial)
        write_if_changed(out / f"{wheel.stem}.json", json.dumps(record, indent=2) + "\n")
        return partial.replace(out / wheel.name)
    finally:
        partial.unlink(missing_ok=True)
