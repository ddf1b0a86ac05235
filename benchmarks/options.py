"""The command-line options that both benchmark commands take."""

import argparse
import importlib.util
import os
from collections.abc import Collection, Sequence
from pathlib import Path


def parse(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    cases: Collection[str],
    rivals: Collection[str],
    rounds: int,
) -> argparse.Namespace:
    """Adds the options to `parser`. In the result, `cases` holds whole names, in their order."""
    cores = len(os.sched_getaffinity(0))
    add = parser.add_argument
    add("cases", nargs="*", metavar="PREFIX", help="only the cases whose names start so")
    add("--rounds", type=int, default=rounds, help="interleaved timings of each contestant")
    add("--threads", type=int, default=min(2, cores), help="cores to use")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--beside", nargs="+", choices=rivals, help="only these contestants")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--plot", type=Path, metavar="FILE", help="also draw the speed-ups, as .png or .svg")
    add("--wheel-python", metavar="PYTHON", help="what --wheel PATH sets up")
    args = parser.parse_args(argv)
    if unknown := [p for p in args.cases if not any(case.startswith(p) for case in cases)]:
        parser.error(f"no case starts with {unknown[0]}; the cases are {', '.join(cases)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 1 <= args.threads <= cores:
        parser.error(f"--threads must be from 1 to {cores}")
    if args.plot and args.plot.suffix not in (".png", ".svg"):
        parser.error("--plot must end in .png or .svg")
    for file in (args.json, args.plot):
        if file and not file.parent.is_dir():
            parser.error(f"the folder of {file} does not exist")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    args.cases = [case for case in cases if case.startswith(tuple(args.cases) or "")]
    args.pythons = {"wheel": args.wheel_python} if args.wheel_python else {}
    return args
