"""Builds a wheel from the series, and runs every check on it.

Run it again to resume: a stage that has passed on the same files is skipped, unless it is named.
"""

import argparse
import hashlib
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..building.cli import add_wheel_options
from ..common import ROOT, Refusal, locked, say, sha256_of, write_if_changed
from . import junit
from .commands import project_files
from .nightly import STAGES, Nightly


def fingerprint(profile: str, wheel: Path | None) -> str:
    parts = [f"{file} {sha256_of(file)}" for file in [*project_files(), wheel] if file]
    return hashlib.sha256("\n".join([profile, *parts]).encode()).hexdigest()


def run_stages(stages: dict[str, Callable[[], str]], named: list[str], out: Path, key: str) -> None:
    """A failed stage does not stop the others, and fails the run at the end."""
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
        junit.write(out / f"junit/{name}.xml", "nightly", [junit.Outcome(name, result, text)])
        write_if_changed(out / "summary.md", summary(list(stages), records))
        # Last, since a resumed run skips a stage that is recorded here.
        write_if_changed(file, json.dumps(records, indent=1))
    print(summary(list(stages), records))
    if failed := [name for name in named or stages if records[name]["result"] == "failed"]:
        raise Refusal(f"these stages failed: {', '.join(failed)}. See {out / 'summary.md'}")


def summary(names: list[str], records: dict[str, Any]) -> str:
    table, details = "# Nightly run\n\n| Stage | Result | Minutes | |\n|---|---|---|---|\n", ""
    for name in names:
        record = records.get(name, {"result": "not run", "minutes": 0, "text": ""})
        headline, _, rest = record["text"].partition("\n")
        table += f"| {name} | {record['result']} | {record['minutes']:.0f} | {headline} |\n"
        details += f"\n## {name}\n\n{rest.strip()}\n" if rest else ""
    return table + details


def main() -> None:
    parser = argparse.ArgumentParser(prog=".ci/nightly", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"only these, of {', '.join(STAGES)}")
    add("--out", type=Path, metavar="DIR", default=ROOT / "dist/nightly", help="(dist/nightly)")
    add("--wheel", type=Path, metavar="PATH", help="check this wheel instead of building one")
    add("--fresh", action="store_true", help="forget earlier results")
    add_wheel_options(parser)
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {', '.join(STAGES)}")
    if args.wheel and not args.wheel.is_file():
        parser.error(f"--wheel {args.wheel} is not a file")
    out, wheel = args.out.resolve(), args.wheel and args.wheel.resolve()
    with locked(out / "stages"):
        if args.fresh:
            (out / "stages.json").unlink(missing_ok=True)
            for reports in out.glob("junit/upstream-*/"):
                shutil.rmtree(reports)
        nightly = Nightly(out, args.profile, wheel, args.source)
        stages = {name: getattr(nightly, name) for name in STAGES}
        run_stages(stages, args.stages, out, fingerprint(args.profile, wheel))
