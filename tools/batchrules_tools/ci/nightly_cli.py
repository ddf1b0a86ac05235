"""Builds a wheel from the series, and runs every check on it.

Run it again to resume: a stage that has passed on the same files is skipped, unless it is named.
"""

import argparse
import hashlib
import shutil
from pathlib import Path

from ..common import ROOT, locked, sha256_of
from ..series.cli import add_source_option
from .commands import project_files
from .nightly import STAGES, Nightly
from .stages import parse_with_stages, run_stages


def fingerprint(wheel: Path | None) -> str:
    parts = [f"{file} {sha256_of(file)}" for file in [*project_files(), wheel] if file]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(prog=".ci/nightly", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", default=ROOT / "dist/nightly", help="(dist/nightly)")
    add("--wheel", type=Path, metavar="PATH", help="check this wheel instead of building one")
    add("--fresh", action="store_true", help="forget earlier results")
    add_source_option(parser)
    args = parse_with_stages(parser, STAGES)
    if args.wheel and not args.wheel.is_file():
        parser.error(f"--wheel {args.wheel} is not a file")
    out, wheel = args.out.resolve(), args.wheel and args.wheel.resolve()
    with locked(out / "stages"):
        if args.fresh:
            (out / "stages.json").unlink(missing_ok=True)
            for reports in out.glob("junit/upstream-*/"):
                shutil.rmtree(reports)
        nightly = Nightly(out, wheel, args.source)
        stages = {name: getattr(nightly, name) for name in STAGES}
        run_stages(stages, args.stages, out, fingerprint(wheel))
