"""Runs PyTorch's own tests on a patched wheel, and finds out whose fault each failure is."""

from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from ..building import machine
from ..common import Refusal, parsing_toml, say, write_if_changed
from . import junit
from .junit import Outcome


class UpstreamTests(NamedTuple):
    #: A pattern for files under PyTorch's test/ -> the keywords of the tests to run in them.
    files: dict[str, str]
    #: A pattern for FILE::CLASS::TEST -> what it needs that a wheel without submodules lacks.
    lacking: dict[str, str]
    #: How the names start of the operators that such a wheel lacks.
    lacking_operators: list[str]

    @staticmethod
    def load(root: Path) -> "UpstreamTests":
        with parsing_toml(root / ".ci/upstream.toml") as data:
            return UpstreamTests(**data)


class Site(NamedTuple):
    """A torch, and the folder of tests that goes with it."""

    python: Path
    tests: Path

    def run(self, file: str, keywords: str, report: Path) -> list[Outcome]:
        """Runs the tests of `file` that match `keywords`, unless `report` already has them."""
        if write_if_changed(report.with_suffix(".keywords"), keywords):
            report.unlink(missing_ok=True)
        if report.exists():
            return junit.read(report)
        args = ["--noconftest", "--dist=worksteal", "-p", "less_bookkeeping"]
        # Tests of PyTorch's logging count the handlers, to which pytest would add its own.
        args += ["-p", "no:logging", file, "-k", keywords]
        env = machine.fast_allocator() | {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "cpu"}
        return junit.run_in_workers(self.python, args, self.tests, report, env)


class Findings(NamedTuple):
    #: By file.
    outcomes: dict[str, list[Outcome]]
    #: A line for each failure that is the patches' fault, and for each that is not.
    ours: list[str]
    others: list[str]


def run(plan: UpstreamTests, patched: Site, stock: Callable[[], Site], out: Path) -> Findings:
    findings = Findings({}, [], [])
    for pattern, keywords in plan.files.items():
        if not (files := sorted(patched.tests.glob(pattern))):
            raise Refusal(f"PyTorch has no test file {pattern}")
        names = [str(path.relative_to(patched.tests)) for path in files]
        for file in names:
            say(f"Running upstream's {file}")
            report = out / (file.removesuffix(".py").replace("/", "-") + ".xml")
            outcomes = findings.outcomes[file] = patched.run(file, keywords, report)
            failed = [outcome for outcome in outcomes if outcome.result == "failed"]
            excuses = _excuses(plan, file, failed, patched, stock, report)
            for name, _, reason in failed:
                if name in excuses:
                    findings.others.append(f"`{file}::{name}`: {excuses[name]}")
                else:
                    findings.ours.append(f"`{file}::{name}`: {reason}")
        if not any(findings.outcomes[file] for file in names):
            raise Refusal(f"no test in PyTorch's {pattern} matches the keywords {keywords!r}")
    return findings


def _excuses(
    plan: UpstreamTests,
    file: str,
    failed: list[Outcome],
    patched: Site,
    stock: Callable[[], Site],
    report: Path,
) -> dict[str, str]:
    excuses = {
        outcome.name: f"this build lacks something ({why})"
        for outcome in failed
        for pattern, why in plan.lacking.items()
        if fnmatch(f"{file}::{outcome.name}", pattern)
    }

    def run_the_rest(site: Callable[[], Site], folder: str) -> list[Outcome]:
        if not (rest := {outcome.name for outcome in failed} - set(excuses)):
            return []
        # Keywords select them, since pytest refuses the id of a test that only a patch adds.
        keywords = " or ".join(sorted(name.rpartition("::")[2] for name in rest))
        outcomes = site().run(file, keywords, report.parent / folder / report.name)
        return [outcome for outcome in outcomes if outcome.name in rest]

    # Some tests see what earlier ones left in Dynamo's state, and stock runs without those.
    for name, result, _ in run_the_rest(lambda: patched, "again"):
        if result == "passed":
            excuses[name] = "passes when it is run again, without the rest of its file"
    for name, result, reason in run_the_rest(stock, "stock"):
        if result == "failed":
            excuses[name] = f"fails on stock too ({reason})"
    return excuses
