"""Three-way merges of files that many patches add lines to. As a program, a git merge driver.

Git reports a conflict when two sides change neighbouring lines. In a list of sources, operators or
tests that is the usual case, and harmless.
"""

import os
import re
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

#: Upstream's files that are lists, as patterns in which * also matches a slash.
LISTS = ("*.yaml", "*.bzl", "test/*", "torch/testing/*", "*/FunctionsManual.h", "*/lowering.py")


class Conflict(Exception):
    pass


class Edit(NamedTuple):
    start: int
    stop: int
    lines: list[str]


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _git_on(texts: list[str], *command: str) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as folder:
        for i, text in enumerate(texts):
            Path(folder, str(i)).write_bytes(text.encode(errors="surrogateescape"))
        done = subprocess.run(
            ["git", *command, *map(str, range(len(texts)))],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"},
            capture_output=True,
        )
    return done.returncode, done.stdout.decode(errors="surrogateescape")


def edits(old: str, new: str) -> list[Edit]:
    diff = _git_on([old, new], "diff", "--no-index", "--text", "--histogram", "-U0")[1]
    lines, found = _lines(new), []
    for hunk in re.finditer(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", diff, re.M):
        at, removed, source, added = map(int, hunk.groups("1"))
        start = at - bool(removed)
        found.append(Edit(start, start + removed, lines[source - 1 :][:added]))
    return found


def merge_lines(base: str, ours: str, theirs: str) -> str:
    """Only edits of the same line conflict. Lines added amid removed ones take their place."""
    mine = edits(base, ours)
    wanted = mine + [edit for edit in edits(base, theirs) if edit not in mine]
    lines, merged, done, replaced = _lines(base), [], 0, False
    for edit in sorted(wanted, key=lambda e: (e.start, e.stop)):
        if edit.start < done and (edit.stop > edit.start or replaced):
            raise Conflict
        merged += lines[done : edit.start] + edit.lines
        if edit.stop > done:
            done, replaced = edit.stop, bool(edit.lines)
    return "".join(merged + lines[done:])


def merge(
    path: str, base: str | None, ours: str | None, theirs: str | None, *, by_line: bool = False
) -> str | None:
    """None stands for a file that is absent. `by_line` treats every file as a list."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if base is None or ours is None or theirs is None:
        raise Conflict
    conflicts, merged = _git_on([ours, base, theirs], "merge-file", "--stdout")
    if not conflicts:
        return merged
    if by_line or any(fnmatch(path, pattern) for pattern in LISTS):
        return merge_lines(base, ours, theirs)
    raise Conflict


def contains(base: str | None, changed: str | None, other: str | None) -> bool:
    """Whether `other` has every edit that leads from `base` to `changed`, wherever they stand."""
    if base is None or changed is None or other is None:
        return other == changed
    lines = _lines(base)
    for edit in edits(base, changed):
        removed, added = ("".join(x).strip() for x in (lines[edit.start : edit.stop], edit.lines))
        if added and other.count(added) < changed.count(added):
            return False
        if removed and other.count(removed) > changed.count(removed):
            return False
    return base != other


def drive(base: str, ours: str, theirs: str, path: str) -> int:
    texts = [
        Path(file).read_bytes().decode(errors="surrogateescape") for file in (base, ours, theirs)
    ]
    try:
        merged = merge(path, *texts) or ""
    except Conflict:
        labels = ["-L", "upstream", "-L", "before", "-L", "the patch"]
        return subprocess.run(["git", "merge-file", *labels, ours, base, theirs]).returncode or 1
    Path(ours).write_bytes(merged.encode(errors="surrogateescape"))
    return 0


if __name__ == "__main__":
    sys.exit(drive(*sys.argv[1:]))
