"""Runs the stages of a long check, and saves the report as each one ends."""

import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..common import Refusal, say, write_if_changed
from . import junit


def parse_with_stages(parser: ArgumentParser, stages: Sequence[str]) -> Namespace:
    """Parses a command line that may name some of `stages`, which become `args.stages`."""
    listed = ", ".join(stages)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"only these, of {listed}")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in stages]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {listed}")
    return args


def run_stages(
    stages: dict[str, Callable[[], str]],
    named: list[str],
    out: Path,
    key: str,
    title: str = "Nightly run",
) -> None:
    """Runs the `named` stages, or else all that have not yet passed with the same `key`.

    A failed stage does not stop the others, and fails the run at the end.
    """
    file = out / "stages.json"
    records: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {}
    records = {name: record for name, record in records.items() if record["key"] == key}
    for name, stage in stages.items():
        if name not in named and (named or records.get(name, {}).get("result") == "passed"):
            continue
        say(f"Stage: {name}")
        start = time.monotonic()
        try:
            result, text = "passed", stage()
        except (Refusal, OSError) as error:
            result, text = "failed", str(error)
        minutes = (time.monotonic() - start) / 60
        records[name] = {"key": key, "result": result, "text": text.strip(), "minutes": minutes}
        junit.write(out / f"junit/{name}.xml", title, [junit.Outcome(name, result, text)])
        write_if_changed(out / "summary.md", summary(title, list(stages), records))
        # This is written last, since a resumed run skips a stage that is recorded here.
        write_if_changed(file, json.dumps(records, indent=1))
    print(summary(title, list(stages), records))
    if failed := [name for name in named or stages if records[name]["result"] == "failed"]:
        raise Refusal(f"these stages failed: {', '.join(failed)}. See {out / 'summary.md'}")


def summary(title: str, names: list[str], records: dict[str, Any]) -> str:
    table, details = f"# {title}\n\n| Stage | Result | Minutes | |\n|---|---|---|---|\n", ""
    for name in names:
        record = records.get(name, {"result": "not run", "minutes": 0, "text": ""})
        headline, _, rest = record["text"].partition("\n")
        table += f"| {name} | {record['result']} | {record['minutes']:.1f} | {headline} |\n"
        details += f"\n## {name}\n\n{rest.strip()}\n" if rest else ""
    return table + details
