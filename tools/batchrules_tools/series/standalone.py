"""Proves that each patch applies, and passes code generation, with only its prerequisites."""

import ast
import hashlib
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..common import Refusal, capture, cores, locked, say, write_if_changed
from ..common.venvs import clean_environment, ensure_venv
from .generated import TABLES
from .isolation import Isolation
from .store import Store

_NATIVE = TABLES[0].upstream
_TAGS = "aten/src/ATen/native/tags.yaml"
_ATEN_INPUTS = ("torchgen", "aten/src/ATen/templates", _NATIVE, _TAGS)
# What each of upstream's generators reads, and how Python runs it.
_GENERATORS = {
    _ATEN_INPUTS: ("torchgen.gen", "-s", "aten/src/ATen", "-d", "out", "--generate", "headers"),
    (*_ATEN_INPUTS, "tools/autograd"): (
        *("tools.autograd.gen_autograd", _NATIVE, _TAGS, "out", "tools/autograd"),
    ),
}


def syntax_errors(store: Store, before: str, after: str) -> list[str]:
    """Byte-compiles the Python files that differ between two trees. Returns each PATH:LINE."""
    found = []
    for path in store.changed_paths(before, after):
        try:
            if path.endswith(".py"):
                text = store.read(after, path) or ""
                compile(text.encode(errors="surrogateescape"), path, "exec")
        except SyntaxError as error:
            found.append(f"{path}:{error.lineno}")
    return found


def _dotted(node: ast.expr) -> str:
    """Returns the name `a.b.c` of an attribute. It starts with a dot if `a` is no variable."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


@cache
def _imported(path: str, text: str) -> set[str]:
    """Returns the files, existing or not, that a module could import or use as `torch.NAME`."""
    try:
        tree = ast.parse(text.encode(errors="surrogateescape"))
    except SyntaxError:  # syntax_errors() reports it.
        return set()
    package, names = ".".join(PurePosixPath(path).parent.parts), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # An import from beyond the top package loads nothing.
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and (dotted := _dotted(node)).startswith("torch."):
            names.append(dotted)
    # Importing a module, or being one, also loads each package above it.
    modules = [PurePosixPath(name.replace(".", "/")) for name in [package, *names] if name]
    loaded = {part for module in modules for part in (module, *module.parents)}
    return {f"{module}{suffix}" for module in loaded for suffix in (".py", "/__init__.py")}


def new_imports(store: Store, before: str, after: str) -> set[str]:
    """Returns the files that Python code could load in the second tree and not in the first."""
    found = set()
    for path in store.changed_paths(before, after):
        if path.endswith(".py"):
            old, new = store.read(before, path), store.read(after, path)
            found |= _imported(path, new or "") - (_imported(path, old) if old else set())
    return found


class _Added(NamedTuple):
    """What a patch adds that others can use."""

    files: set[str]
    #: Regular expressions for the lines that include one of its headers, or call its operators.
    patterns: list[str]


class Standalone:
    def __init__(self, isolation: Isolation, cache: Path) -> None:
        self.isolation, self.store, self.cache = isolation, isolation.store, cache

    def problems(self) -> list[str]:
        found, steps = [], {}
        for name in self.isolation.changes:
            try:
                steps[name] = self.isolation.step(name)
            except Refusal as error:
                found.append(str(error))
        added = {name: self._added(*step) for name, step in steps.items()}
        for name, step in steps.items():
            found += [f"patches/{name}.patch {p}" for p in self._unmet(name, step, added)]
        return list(dict.fromkeys(found)) + self._generate(steps)

    def _added(self, before: str, after: str) -> _Added:
        new_files = self.store.git(
            "diff-tree", "-r", "--name-only", "--diff-filter=A", before, after
        )
        paths = new_files.splitlines()
        headers = [PurePosixPath(path).name for path in paths if path.endswith(".h")]
        old, new = (TABLES[0].read(self.store, tree) for tree in (before, after))
        patterns = [rf"#include <.*/{re.escape(header)}>" for header in headers]
        patterns += [rf"\b{re.escape(operator)}\b" for operator in new.keys() - old.keys()]
        return _Added(set(paths), patterns)

    def _unmet(self, name: str, step: tuple[str, str], added: dict[str, _Added]) -> list[str]:
        """Finds what a patch uses of other patches than its prerequisites."""
        if errors := syntax_errors(self.store, *step):
            return [f"leaves a syntax error at {at}" for at in errors]
        diff = self.store.git("diff-tree", "-r", "-U0", *step)
        lines = "\n".join(re.findall(r"^\+.*", diff, re.M))
        imports, needed = new_imports(self.store, *step), self.isolation.needs(name)
        found = []
        for other, (files, patterns) in added.items():
            if other not in needed:
                uses = [use[0] for pattern in patterns if (use := re.search(pattern, lines))]
                found += [
                    f"uses {use} from {other}, which its Depends-On does not name"
                    for use in uses + sorted(imports & files)
                ]
        return found

    def _generate(self, steps: dict[str, tuple[str, str]]) -> list[str]:
        """Runs a generator only where a patch changes its inputs, and remembers what passed."""
        jobs = []
        for name, trees in steps.items():
            for inputs, command in _GENERATORS.items():
                old, new = (self.store.git("ls-tree", tree, "--", *inputs) for tree in trees)
                passed = self.cache / "codegen" / hashlib.sha256(new.encode()).hexdigest()
                has_generator = new.count("\n") == len(inputs)
                if old != new and has_generator and not passed.exists():
                    jobs.append((name, trees[1], inputs, command, passed))
        if not jobs:
            return []
        with locked(venv := self.cache / "codegen/venv"):
            python = ensure_venv(venv, ["pyyaml", "typing_extensions"])
        say(f"Running PyTorch's code generators {len(jobs)} times")

        def run(job: tuple[str, str, tuple[str, ...], tuple[str, ...], Path]) -> str:
            name, tree, inputs, command, passed = job
            with tempfile.TemporaryDirectory() as folder:
                self.store.extract(tree, list(inputs), Path(folder))
                try:
                    env = clean_environment()
                    capture([python, "-m", *command], cwd=Path(folder), env=env)
                except Refusal as error:
                    said = "\n".join(str(error).splitlines()[-6:])
                    return f"patches/{name}.patch fails code generation on its own:\n{said}"
            write_if_changed(passed, "")
            return ""

        with ThreadPoolExecutor(cores()) as pool:
            return list(filter(None, pool.map(run, jobs)))
