"""Finds the licence texts of what a wheel takes from Debian and from the build's environment.

PyTorch's own build adds those of the sources in its tree.
"""

import re
import shutil
from importlib import metadata
from pathlib import Path

from ..common import Refusal, capture, say
from ..series.config import BuildRecipe

_SHARED_TEXT = re.compile(r"/usr/share/common-licenses/[\w.+-]*\w")
_IS_LICENCE = re.compile(r"licen[cs]|copying|notice", re.I)


def _package_of(library: Path) -> str | None:
    """Finds a library's Debian package by file name, since dpkg tells /lib from /usr/lib."""
    try:
        return capture(["dpkg-query", "--search", f"*/{library.resolve().name}"]).split(":")[0]
    except Refusal:
        return None


def _of_debian(libraries: list[Path], installed: list[str]) -> dict[str, Path]:
    """Finds the licences of the libraries, and of the -dev packages, whose headers compile in."""
    packages, found = [name for name in installed if name.endswith("-dev")], {}
    for library in libraries:
        if package := _package_of(library):
            packages.append(package)
        else:
            say(f"{library} is from no Debian package: add its licence before you pass it on")
    for package in packages:
        text = found[f"{package}/copyright"] = Path("/usr/share/doc", package, "copyright")
        if not text.exists():
            raise Refusal(f"the wheel must carry {text}, which is missing: reinstall {package}")
        for shared in map(Path, _SHARED_TEXT.findall(text.read_text(errors="replace"))):
            if shared.exists():
                found[f"common-licenses/{shared.name}"] = shared
    return found


def _of_python(names: list[str], venv: Path) -> dict[str, Path]:
    site = [str(path) for path in venv.glob("lib/*/site-packages")]
    return {
        f"{name}/{file.name}": Path(file.locate())
        for name in names
        for distribution in metadata.distributions(name=name, path=site)
        for file in distribution.files or []
        if _IS_LICENCE.search(str(file))
    }


def texts(libraries: list[Path], recipe: BuildRecipe, venv: Path) -> dict[str, Path]:
    """Returns the licence files, keyed by the path that each gets in the wheel's licence folder."""
    linked = [re.split(r"[^\w.-]", spec)[0] for spec in recipe.pip_without_dependencies]
    found = _of_python([*linked, "pybind11"], venv)
    if shutil.which("dpkg-query"):
        return found | _of_debian(libraries, recipe.apt)
    say("This is not Debian: add the system libraries' licences before you pass the wheel on")
    return found
