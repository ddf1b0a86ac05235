"""Reads and writes JUnit files, and runs pytest to get one."""

import subprocess
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ..common import ROOT, Command, Refusal, cores, write_if_changed
from ..common.venvs import clean_environment


class Outcome(NamedTuple):
    #: As `pytest FILE::NAME` takes it.
    name: str
    #: "passed", "skipped" (expected failures too) or "failed"
    result: str
    reason: str = ""


def read(file: Path) -> list[Outcome]:
    try:
        cases = ElementTree.parse(file).iter("testcase")
    except ElementTree.ParseError as error:
        raise Refusal(f"the tests did not finish writing {file}: {error}") from None
    outcomes = []
    for case in cases:
        owner = case.get("classname", "").rpartition(".")[2]
        if not (name := case.get("name", "")):  # pytest names a test once it has a result.
            raise Refusal(f"pytest stopped in the middle of a test: see {file}")
        if owner and not owner.startswith("test_"):  # The owner is a class, not the module.
            name = f"{owner}::{name}"
        faults = [*case.iter("failure"), *case.iter("error")]
        if faults:
            said = (faults[0].get("message") or faults[0].text or "failed").strip()
            outcomes.append(Outcome(name, "failed", said.splitlines()[0][:200]))
        else:
            outcomes.append(Outcome(name, "passed" if case.find("skipped") is None else "skipped"))
    return outcomes


def counts(outcomes: list[Outcome]) -> str:
    results = [outcome.result for outcome in outcomes]
    return ", ".join(f"{results.count(r)} {r}" for r in ("passed", "skipped", "failed"))


def summarize_run(pytest: Command, report: Path, env: dict[str, str] | None = None) -> str:
    """Runs a pytest command on our tests. Returns its counts, or refuses with its failures."""
    report.unlink(missing_ok=True)
    status = subprocess.run([*pytest, f"--junitxml={report}"], cwd=ROOT, env=env).returncode
    if not report.exists():
        raise Refusal(f"the tests did not finish, but exited with {status}")
    outcomes = read(report)
    failed = "".join(f"\n- `{o.name}`: {o.reason}" for o in outcomes if o.result == "failed")
    if status:
        raise Refusal(f"{counts(outcomes)}; exit status {status}\n{failed}")
    if not any(outcome.result == "passed" for outcome in outcomes):
        raise Refusal(f"no test passed: {counts(outcomes)}")
    return counts(outcomes)


def run_in_workers(
    python: Path, args: list[str], folder: Path, report: Path, env: dict[str, str]
) -> list[Outcome]:
    """Runs another project's tests in xdist's workers, so that a crash costs only one test.

    `report` appears only if pytest finishes. The output goes to a log beside it. The caller judges
    an empty result, which is right when stock is asked for a test that only a patch adds.
    """
    partial, log = report.with_suffix(".partial"), report.with_suffix(".log")
    report.parent.mkdir(parents=True, exist_ok=True)
    partial.unlink(missing_ok=True)
    options = ["-q", "--tb=short", "--disable-warnings", "--timeout=900", "-n", str(cores())]
    restarts = 4 * cores()
    options.append(f"--max-worker-restart={restarts}")
    env = env | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tools/pytest_plugins")}
    with log.open("w") as output:
        status = subprocess.run(
            [python, "-m", "pytest", *options, f"--junitxml={partial}", *args],
            cwd=folder,
            env=clean_environment() | env,
            stdout=output,
            stderr=subprocess.STDOUT,
        ).returncode
    # pytest exits with 1 if a test fails, and with 5 if none is selected.
    if status not in (0, 1, 5) or not partial.exists():
        raise Refusal(f"pytest did not finish in {folder}: see {log}")
    outcomes = read(partial)
    # After its last restart, xdist drops the remaining tests and exits as for any failure.
    if sum("crashed while running" in outcome.reason for outcome in outcomes) > restarts:
        raise Refusal(f"pytest gave up after {restarts + 1} crashes in {folder}: see {log}")
    partial.replace(report)
    return outcomes


def write(file: Path, suite: str, outcomes: list[Outcome]) -> None:
    failures = sum(outcome.result == "failed" for outcome in outcomes)
    root = ElementTree.Element(
        "testsuite", name=suite, tests=str(len(outcomes)), failures=str(failures)
    )
    for name, result, reason in outcomes:
        case = ElementTree.SubElement(root, "testcase", classname=suite, name=name)
        if result != "passed":
            ElementTree.SubElement(
                case, "failure" if result == "failed" else result, message=reason
            )
    write_if_changed(file, ElementTree.tostring(root, encoding="unicode") + "\n")
