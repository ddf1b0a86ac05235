"""Proves that each patch applies, and passes code generation, with only its prerequisites."""

import hashlib
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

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


def _use_of(path: PurePosixPath) -> str | None:
    """A pattern for the lines that include this header, or import this module."""
    if path.suffix == ".h":
        return rf"#include <.*/{re.escape(path.name)}>"
    if path.suffix == ".py" and path.parts[0] == "torch":
        package, module = re.escape(".".join(path.parent.parts)), re.escape(path.stem)
        among_others = rf"from ({package}|\.) import (\([^)]*|.*)\b{module}"
        return rf"(\b{package}\.{module}|from \.{module}|{among_others})\b"
    return None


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
        providers = {n: self._provided(*step) for n, step in steps.items()}
        for name, step in steps.items():
            found += [f"patches/{name}.patch {p}" for p in self._unmet(name, step, providers)]
        return list(dict.fromkeys(found)) + self._generate(steps)

    def _provided(self, before: str, after: str) -> list[str]:
        """Patterns for the uses of the headers, modules and operators that a patch adds."""
        patterns = [
            use
            for path in self.store.changed_paths(before, after)
            if (use := _use_of(PurePosixPath(path))) and self.store.read(before, path) is None
        ]
        old, new = (TABLES[0].read(self.store, t) for t in (before, after))
        return patterns + [rf"\b{re.escape(operator)}\b" for operator in new.keys() - old.keys()]

    def _unmet(
        self, name: str, step: tuple[str, str], providers: dict[str, list[str]]
    ) -> list[str]:
        diff = self.store.git("diff-tree", "-r", "-U0", *step)
        added = "\n".join(re.findall(r"^\+.*", diff, re.M))
        needed = self.isolation.needs(name)
        found = [
            f"uses {use[0]} from {other}, which its Depends-On does not name"
            for other, patterns in providers.items()
            if other not in needed
            for pattern in patterns
            if (use := re.search(pattern, added))
        ]
        return found + [f"leaves a syntax error at {at}" for at in syntax_errors(self.store, *step)]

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
