"""Builds a wheel from the series, and runs every check on it.

Run it again to resume: a stage that has passed on the same files is skipped, unless it is named.
"""

import argparse
import hashlib
import shutil
from pathlib import Path

from ..building.cli import add_wheel_options
from ..common import ROOT, locked, sha256_of
from .commands import project_files
from .nightly import STAGES, Nightly
from .stages import run_stages


def fingerprint(profile: str, wheel: Path | None) -> str:
    parts = [f"{file} {sha256_of(file)}" for file in [*project_files(), wheel] if file]
    return hashlib.sha256("\n".join([profile, *parts]).encode()).hexdigest()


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
