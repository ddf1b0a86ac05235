"""JUnit files, as pytest writes them."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ..common import write_if_changed


class Outcome(NamedTuple):
    #: As `pytest FILE::NAME` takes it.
    name: str
    #: "passed", "skipped" (expected failures too) or "failed"
    result: str
    reason: str = ""


def read(file: Path) -> list[Outcome]:
    outcomes = []
    for case in ElementTree.parse(file).iter("testcase"):
        owner = case.get("classname", "").rpartition(".")[2]
        name = f"{owner}::" * (not owner.startswith("test_") and bool(owner)) + case.get("name", "")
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
