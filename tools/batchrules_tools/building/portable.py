"""Makes a wheel independent of the machine that built it."""

import os
import re
import shutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from ..common import Refusal, capture
from ..common.venvs import clean_environment
from ..series.config import BuildRecipe
from . import licences

# GPU toolkits and the C and C++ runtimes are not bundled: the user's machine provides them.
_TOOLKITS = [f"lib{prefix}*" for prefix in ("cu", "nv", "nccl", "hip", "roc", "amd")]
_RUNTIMES = re.compile(r"ld-linux|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|z)\.so|libpython")


def foreign_libraries(site: Path, package: str) -> dict[str, Path]:
    """Finds the libraries that a package's binaries load from outside `site`, by soname."""
    needed = {}
    for binary in (site / package).rglob("*.so"):
        listing = capture(["ldd", binary], env=clean_environment())
        for soname, path in re.findall(r"^\s*(\S+) => (.+?)(?: \(0x.*)?$", listing, re.M):
            if path == "not found":
                raise Refusal(f"{binary} needs {soname}, which was not found")
            provided = _RUNTIMES.match(soname) or any(fnmatch(soname, p) for p in _TOOLKITS)
            if not provided and not Path(path).resolve().is_relative_to(site.resolve()):
                needed[soname] = Path(path)
    return needed


def repair(wheel: Path, venv: Path, recipe: BuildRecipe) -> Path:
    """Makes a copy of the wheel with its libraries, their licences and a manylinux tag."""
    env = clean_environment() | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    python, out = venv / "bin/python", wheel.parent / "repaired"
    with tempfile.TemporaryDirectory(dir=wheel.parent) as name:
        scratch = Path(name)
        capture([python, "-m", "wheel", "unpack", wheel, "--dest", scratch], env=env)
        [site] = scratch.iterdir()
        [info] = site.glob("*.dist-info")
        libraries = foreign_libraries(site, wheel.name.partition("-")[0]).values()
        for target, text in licences.texts(list(libraries), recipe, venv).items():
            (copy := info / "licenses/bundled" / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(text, copy)
        capture([python, "-m", "wheel", "pack", site, "--dest-dir", scratch], env=env)
        options = ["--only-plat", *(f"--exclude={pattern}" for pattern in _TOOLKITS)]
        command = [python, "-m", "auditwheel", "repair", *options, "--wheel-dir", out]
        capture([*map(str, command), *scratch.glob("*.whl")], env=env | {"TMPDIR": name})
    return next(out.glob("*.whl"))
