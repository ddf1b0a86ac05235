"""Copies the source folders' files and YAML entries into the patches that the manifest names."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ..common import Refusal, read_text
from .config import Manifest
from .mails import Change, last_tree
from .store import Store

BUILD_VARIABLES = "build_variables.bzl"
_FRONT_MODE = "BatchRulesFrontMode"
_SOURCE_SUFFIXES = (".cpp", ".cu", ".h", ".py")


@dataclass(frozen=True)
class Table:
    """A YAML list of upstream's that we add to. It is edited as text, to keep its layout."""

    kind: str
    key: str
    ours: str
    upstream: str

    def entries(self, text: str) -> dict[str, re.Match[str]]:
        pattern = rf"^- {self.key}: +([\w.]+)\(.*\n(?: +.*\n)*"
        return {match[1]: match for match in re.finditer(pattern, text, re.M)}

    def read(self, store: Store, tree: str) -> dict[str, str]:
        """The text of each entry in upstream's file."""
        entries = self.entries(store.read(tree, self.upstream) or "")
        return {name: match[0] for name, match in entries.items()}

    def put(self, text: str, name: str, entry: str | None) -> str:
        """Replaces an entry where it stands, adds it at the end, or with None removes it."""
        if old := self.entries(text).get(name):
            start = old.start() - (entry is None and text[: old.start()].endswith("\n\n"))
            return text[:start] + (entry or "") + text[old.end() :]
        return f"{text}\n{entry}" if entry else text


TABLES = (
    Table(
        "operators",
        "func",
        "aten_native/native_functions.yaml",
        "aten/src/ATen/native/native_functions.yaml",
    ),
    Table("derivatives", "name", "derivatives/derivatives.yaml", "tools/autograd/derivatives.yaml"),
)


def _fields(entry: str) -> dict[str, str]:
    """Splits a YAML entry into its lines, by key. A comment line serves as its own key."""
    field = r"^[- ] (#.*|\S[^:\n]*:).*\n(?:   .*\n)*"
    return {match[1]: match[0] for match in re.finditer(field, entry, re.M)}


def _extend(stock: str, ours: str) -> str:
    """Merges our entry for a stock operator into upstream's, key by key."""
    return "".join((_fields(stock) | _fields(ours)).values())


def _list_sources(text: str, variables: dict[str, str], present: list[str]) -> str:
    """Rewrites our lines of build_variables.bzl. All are removed first, for a stable order."""
    for path in variables:
        text = text.replace(f'    "{path}",\n', "")
    for path in sorted(variables.keys() & present):
        text = _list_source(text, variables[path], path)
    return text


def _list_source(text: str, variable: str, path: str) -> str:
    line = f'    "{path}",\n'
    block = re.search(rf"^{variable} = .*\[\n((?:.*\n)*?)\]", text, re.M)
    if not block:
        raise Refusal(f"patches/manifest.toml: {BUILD_VARIABLES} has no list named {variable}")
    siblings = re.compile(rf'^    "{re.escape(str(PurePosixPath(path).parent))}/[^/\n]+\n', re.M)
    earlier = [m for m in siblings.finditer(text, *block.span(1)) if m[0] < line]
    at = max(earlier, key=lambda m: m[0]).end() if earlier else block.start(1)
    return text[:at] + line + text[at:]


def _without(text: str, kernels: list[str]) -> str:
    """Drops the paragraphs that name any of the kernels."""
    paragraphs = text.split("\n\n")
    return "\n\n".join(p for p in paragraphs if not set(kernels) & set(re.findall(r"\w+", p)))


class Generated:
    def __init__(self, root: Path, manifest: Manifest, store: Store, base: str) -> None:
        self.root, self.manifest, self.store, self.base = root, manifest, store, base
        self.entries = {
            table: {
                name: match[0]
                for name, match in table.entries(read_text(root / table.ours) + "\n").items()
            }
            for table in TABLES
        }
        self.stock = {t: t.read(store, base) for t in TABLES}

    def problems(self, changes: list[Change]) -> list[str]:
        """Checks that each source file and YAML entry is in exactly one patch of the series."""
        on_disk = {
            str(path.relative_to(self.root))
            for folder in self.manifest.folders
            for path in (self.root / folder).rglob("*")
            if path.suffix in _SOURCE_SUFFIXES and path.parent.name != "__pycache__"
        }
        names = {change.name for change in changes}
        found = [
            f"{name} is {'absorbed, but' if contents.absorbed else 'not'} in the series"
            for name, contents in self.manifest.patches.items()
            if contents.absorbed == (name in names)
        ]
        found += [
            f"{file} would replace PyTorch's own {path}: give it another name"
            for file, _ in self._listed("files")
            if self.store.resolve(f"{self.base}:{(path := self.manifest.upstream_path(file))}")
        ]
        for kind, written in [("files", on_disk), *((t.kind, {*self.entries[t]}) for t in TABLES)]:
            listed = Counter(i for c in self.manifest.patches.values() for i in getattr(c, kind))
            found += [
                f"no patch has {item} among its {kind}" for item in sorted(written - listed.keys())
            ]
            found += [f"{item} ({kind}) does not exist" for item in sorted(listed.keys() - written)]
            found += [f"{item} ({kind}) is listed twice" for item, n in listed.items() if n > 1]
        return [f"patches/manifest.toml: {problem}" for problem in found]

    def refresh(self, changes: list[Change]) -> list[Change]:
        """Puts each source into the tree of its patch and all later ones, and of no earlier one."""
        if problems := self.problems(changes):
            raise Refusal("\n".join(problems))
        return [
            replace(change, tree=self._refresh(change.tree, {c.name for c in changes[: i + 1]}))
            for i, change in enumerate(changes)
        ]

    def stale(self, changes: list[Change]) -> list[str]:
        """Lists the sources that have changed since the series was exported."""
        if not changes:
            return []
        have, wanted = self._copies(changes[-1].tree), self._copies(self.refresh(changes)[-1].tree)
        return [name for name in wanted if have[name] != wanted[name]]

    def edited(self, known: list[str], tree: str, wanted: list[Change]) -> list[str]:
        """Lists the sources whose copy in `tree` was edited by hand.

        Such a copy differs from those in all `known` trees and in `wanted`. With no known tree, an
        edit cannot be told from an outdated copy, so none is listed.
        """
        others = [self._copies(other) for other in (*known, last_tree(self.base, wanted))]
        return [
            name
            for name, text in self._copies(tree).items()
            if known and text is not None and all(text != other[name] for other in others)
        ]

    def _listed(self, kind: str) -> Iterator[tuple[str, str]]:
        for patch, contents in self.manifest.patches.items():
            if not contents.absorbed:
                yield from ((item, patch) for item in getattr(contents, kind))

    def _copies(self, tree: str) -> dict[str, str | None]:
        copies = {
            file: self.store.read(tree, self.manifest.upstream_path(file))
            for file, _ in self._listed("files")
        }
        for table in TABLES:
            entries = table.read(self.store, tree)
            for name, _ in self._listed(table.kind):
                copies[f"{name} in {table.ours}"] = entries.get(name)
        return copies

    def _source(self, file: str, applied: set[str]) -> str:
        text = read_text(self.root / file)
        if PurePosixPath(file).stem != _FRONT_MODE:
            return text
        return _without(text, [k for k, by in self._listed("front_mode") if by not in applied])

    def _refresh(self, tree: str, applied: set[str]) -> str:
        files: dict[str, str | None] = {}
        variables = {}
        for file, patch in self._listed("files"):
            path = self.manifest.upstream_path(file)
            files[path] = self._source(file, applied) if patch in applied else None
            variable = self.manifest.source_lists.get(str(PurePosixPath(path).parent))
            if variable and path.endswith(".cpp"):
                variables[path] = variable
        if lists := self.store.read(tree, BUILD_VARIABLES):
            present = [path for path, text in files.items() if text is not None]
            files[BUILD_VARIABLES] = _list_sources(lists, variables, present)
        for table in TABLES:
            text = self.store.read(tree, table.upstream) or ""
            for name, patch in self._listed(table.kind):
                stock, ours = self.stock[table].get(name), self.entries[table][name]
                entry = (_extend(stock, ours) if stock else ours) if patch in applied else stock
                files[table.upstream] = text = table.put(text, name, entry)
        with self.store.index(tree) as index:
            index.update(files)
            return index.tree()
