"""Upstream's check that operator schemas stay compatible."""

import re
import subprocess
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from ..common import ROOT, Refusal, capture, read_text
from ..common.venvs import clean_environment

CHECKER = "test/forward_backward_compatibility/check_forward_backward_compatibility.py"
DUMPER = "test/forward_backward_compatibility/dump_all_function_schemas.py"
RELEASED = ROOT / ".ci/released_schemas.txt"


def dump(python: Path, dumper: Path) -> list[str]:
    with tempfile.NamedTemporaryFile("r") as file:
        capture([python, dumper, "--filename", file.name], env=clean_environment())
        return file.read().splitlines()


def without(dumped: list[str], starts: list[str]) -> list[str]:
    """Leaves out the schemas that begin with one of these shell patterns."""
    return [s for s in dumped if not any(fnmatchcase(s, f"{start}*") for start in starts)]


def released() -> list[str]:
    lines = (line.strip() for line in read_text(RELEASED).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def broken(python: Path, checker: Path, existing: list[str]) -> str:
    """Returns the checker's report on the `existing` schemas that `python`'s torch breaks."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text("".join(f"{schema}\n" for schema in existing))
        command = [str(python), str(checker), "--existing-schemas", file.name]
        done = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    if not done.returncode:
        return ""
    return done.stderr.rpartition("Broken ops:")[2].strip() or "it failed"


def broken_releases(python: Path, checker: Path, existing: list[str], setup: str = "") -> str:
    """Acts as `broken` without the allow-list, whose entries would exempt our operators."""
    text, found = re.subn(
        r"^if __name__ == .__main__.:$",
        lambda main: f"{setup}\nALLOW_LIST_COMPILED.clear()\n{main[0]}",
        checker.read_text(),
        flags=re.M,
    )
    if not found:
        raise Refusal(f"{checker} has no main block, so its allow-list cannot be left out")
    with tempfile.TemporaryDirectory() as folder:
        (strict := Path(folder) / checker.name).write_text(text)
        return broken(python, strict, existing)
