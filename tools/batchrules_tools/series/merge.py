"""Three-way merges of files that many patches add lines to. As a program, a git merge driver.

Git merges first. It reports a conflict when two sides change neighbouring lines, which in a list of
sources, operators or tests is the usual case. Such changes are merged here if each is made of whole
items of the list, so that no line can end up in another item than its own.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import NamedTuple

#: Upstream's files that are lists, as patterns in which * also matches a slash.
LISTS = ("*.yaml", "*.bzl", "test/*", "torch/testing/*", "*/FunctionsManual.h", "*/lowering.py")
# Lines that belong to the item above them, or below them, at their own indentation.
_GOES_ON = re.compile(r"\s*([)\]{}]|(else|elif|except|finally)\b)")
_LEADS_IN = re.compile(r"\s*(@|template\b)|.*\\$")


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
    if not 0 <= done.returncode < 128:
        raise ChildProcessError(f"git {command[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.returncode, done.stdout.decode(errors="surrogateescape")


def edits(old: str, new: str) -> list[Edit]:
    diff = _git_on([old, new], "diff", "--no-index", "--text", "--histogram", "-U0")[1]
    lines, found = _lines(new), []
    for hunk in re.finditer(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", diff, re.M):
        at, removed, source, added = map(int, hunk.groups("1"))
        start = at - bool(removed)
        found.append(Edit(start, start + removed, lines[source - 1 :][:added]))
    return found


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _items(lines: list[str]) -> list[str]:
    """Splits at the first line's indentation. Blank lines are left out."""
    items: list[str] = []
    waiting = False
    for line in filter(str.strip, lines):
        if not items or _indent(line) <= _indent(items[0]):
            if not items or not (waiting or _GOES_ON.match(line)):
                items.append("")
            waiting = bool(_LEADS_IN.match(line))
        items[-1] += line
    return items


def _depth(base: list[str], edit: Edit) -> int | None:
    """Returns the indentation of the items that an edit removes and adds, if they are whole."""
    blocks = [base[edit.start : edit.stop], edit.lines]
    blocks = [kept for block in blocks if (kept := list(filter(str.strip, block)))]
    if not blocks:
        return None
    depth = _indent(blocks[0][0])
    # The line that opens the item above, and the line below.
    above = (line for line in reversed(base[: edit.start]) if line.strip())
    before = next((x for x in above if _indent(x) <= depth and not _GOES_ON.match(x)), "")
    after = next(filter(str.strip, base[edit.stop :]), "")
    if (_indent(before) == depth and _LEADS_IN.match(before)) or _indent(after) > depth:
        return None
    following = after if after and _indent(after) == depth else " " * depth + "another item"
    for block in blocks:
        if not (
            _indent(block[0]) == min(map(_indent, block)) == depth
            and block[-1].endswith("\n")
            and not _GOES_ON.match(block[0])
            and _items([*block, following])[-1] == following
        ):
            return None
    return depth


def _placements(base: list[str], edit: Edit, low: int, high: int) -> Iterator[Edit]:
    """Yields the equivalent positions of an insertion or a removal among repeated lines."""
    yield edit
    if edit.lines and edit.stop > edit.start:
        return
    start, stop, lines = edit
    while start > low and base[start - 1] == (lines[-1] if lines else base[stop - 1]):
        start, stop, lines = start - 1, stop - 1, lines[-1:] + lines[:-1]
        yield Edit(start, stop, lines)
    start, stop, lines = edit
    while stop < high and base[stop] == (lines[0] if lines else base[start]):
        start, stop, lines = start + 1, stop + 1, lines[1:] + lines[:1]
        yield Edit(start, stop, lines)


def _item_edits(base: str, changed: str) -> list[Edit]:
    """Returns the edits, each placed so that it holds whole items, if it can be."""
    lines, found = _lines(base), edits(base, changed)
    for i, edit in enumerate(found):
        low = found[i - 1].stop + 1 if i else 0
        high = found[i + 1].start - 1 if i + 1 < len(found) else len(lines)
        whole = (e for e in _placements(lines, edit, low, high) if _depth(lines, e) is not None)
        found[i] = next(whole, edit)
    return found


def _can_follow(base: list[str], first: Edit, second: Edit) -> bool:
    """Says whether two sides' edits can both be made. `first` starts no later than `second`."""
    if any(map(str.strip, base[first.stop : second.start])):
        return True
    outer, inner = _depth(base, first), _depth(base, second)
    if outer is None or inner is None:
        return second.start > first.stop
    if set(_items(first.lines)) & set(_items(second.lines)):
        return False
    if second.start < first.stop:
        # Items added amid removed ones take their place.
        return not first.lines and second.start == second.stop and outer == inner
    # Deeper lines belong to the item above them, which `first` changes.
    return outer >= inner


def merge_lines(base: str, ours: str, theirs: str) -> str:
    """Merges edits that touch, where git would not. Of two insertions, ours comes first."""
    lines, mine, others = _lines(base), _item_edits(base, ours), _item_edits(base, theirs)

    def order(edit: Edit) -> tuple[int, int, int]:
        return edit.start, edit.stop, -(_depth(lines, edit) or 0)

    only_mine = [e for e in mine if e not in others]
    only_theirs = [e for e in others if e not in mine]
    for pair in product(only_mine, only_theirs):
        if not _can_follow(lines, *sorted(pair, key=order)):
            raise Conflict
    merged, done = [], 0
    for edit in sorted(mine + only_theirs, key=order):
        merged += lines[done : edit.start] + edit.lines
        done = max(done, edit.stop)
    return "".join(merged + lines[done:])


def _names(path: str, text: str) -> Counter[str]:
    """Counts what a file may hold only once: a test, a YAML entry, or a key of an entry."""
    if not path.endswith(".yaml"):
        return Counter(re.findall(r"^ *def (test_\w+)", text, re.M))
    names, entry = Counter[str](), ""
    for opening, key in re.findall(r"^(?:- (\w+: +[\w.]+)|  (\w[\w, ]*):)", text, re.M):
        entry = " ".join(opening.split()) or entry
        names[f"{entry} {key}".strip()] += 1
    return names


def merge(
    path: str, base: str | None, ours: str | None, theirs: str | None, *, by_line: bool = False
) -> str | None:
    """Merges a file, or raises Conflict. None is an absent file; `by_line` treats any as a list."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if base is None or ours is None or theirs is None or "\0" in base + ours + theirs:
        raise Conflict
    conflicts, merged = _git_on([ours, base, theirs], "merge-file", "--stdout")
    if conflicts:
        if not (by_line or any(fnmatch(path, pattern) for pattern in LISTS)):
            raise Conflict
        merged = merge_lines(base, ours, theirs)
    # Even a clean merge repeats an item that both sides add in different places.
    if strays := _names(path, merged) - (_names(path, ours) | _names(path, theirs)):
        raise Conflict(f"the merge repeats or misplaces {', '.join(strays)}")
    return merged


def _under_headings(text: str) -> Counter[tuple[str, str]]:
    """Counts each line, paired with the nearest line above it that is indented less."""
    found, headings = Counter[tuple[str, str]](), list[str]()
    for line in filter(str.strip, _lines(text)):
        while headings and _indent(headings[-1]) >= _indent(line):
            headings.pop()
        found[headings[-1] if headings else "", line] += 1
        headings.append(line)
    return found


def contains(base: str | None, changed: str | None, other: str | None) -> bool:
    """Whether `other` has every edit that leads from `base` to `changed`, in the same item."""
    if base is None or changed is None or other is None:
        return other == changed
    lines = _lines(base)
    for edit in edits(base, changed):
        removed, added = ("".join(x).strip() for x in (lines[edit.start : edit.stop], edit.lines))
        if added and other.count(added) < changed.count(added):
            return False
        if removed and other.count(removed) > changed.count(removed):
            return False
    before, after, there = map(_under_headings, (base, changed, other))
    return base != other and all(there[line] >= after[line] for line in after - before)


def drive(base: str, ours: str, theirs: str, path: str) -> int:
    texts = [
        Path(file).read_bytes().decode(errors="surrogateescape") for file in (base, ours, theirs)
    ]
    try:
        merged = merge(path, *texts) or ""
    except Conflict as reason:
        labels = ["-L", "upstream", "-L", "before", "-L", "the patch"]
        if not subprocess.run(["git", "merge-file", *labels, ours, base, theirs]).returncode:
            with Path(ours).open("a") as file:
                file.write(f"<<<<<<< upstream\n{reason}\n=======\n>>>>>>> the patch\n")
        return 1
    Path(ours).write_bytes(merged.encode(errors="surrogateescape"))
    return 0


if __name__ == "__main__":
    sys.exit(drive(*sys.argv[1:]))
