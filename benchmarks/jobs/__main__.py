"""Times whole jobs beside their rivals. Each result is first checked against plain autograd."""

import argparse
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from .timing import OURS, Case, Measurement, Options, WrongResult, measure

_COLUMNS = "case", "contestant", "best (ms)", "over ours", "peak (MB)", "first call (s)"


def all_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name not in ("__main__", "timing"):
            cases |= importlib.import_module(f"{__package__}.{module.name}").CASES
    return cases


def parse_arguments(argv: Sequence[str], cases: dict[str, Case]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run.sh jobs",
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:4} {c.summary}" for name, c in cases.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="PREFIX", help="only these cases: P1, L, ...")
    add("--compile", action="store_true", help="put our function under torch.compile")
    add("--scale", type=int, default=1, help="multiplies the samples, steps or unknowns")
    add("--rounds", type=int, default=5, help="turns of each contestant")
    add("--threads", type=int, default=min(2, len(os.sched_getaffinity(0))), help="cores to use")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    args = parser.parse_args(argv)
    if unknown := [p for p in args.cases if not any(name.startswith(p) for name in cases)]:
        parser.error(f"no case starts with {unknown[0]}; the cases are {', '.join(cases)}")
    for option in "scale", "rounds", "threads":
        if getattr(args, option) < 1:
            parser.error(f"--{option} must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"the folder of {args.json} does not exist")
    return args


def table(results: dict[str, dict[str, Measurement]]) -> str:
    """Returns the measurements in Markdown. "over ours" is above 1 where we are faster."""
    rows = [_COLUMNS, ("---",) * len(_COLUMNS)]
    for case, contestants in results.items():
        for name, found in contestants.items():
            best = min(found.ms)
            rows.append(
                (
                    case,
                    name,
                    f"{best:.4g}",
                    f"{best / min(contestants[OURS].ms):.2f}",
                    f"{found.peak_bytes / 1e6:.0f}",
                    f"{found.first_call_seconds:.1f}",
                )
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(argv: Sequence[str]) -> None:
    # JAX's default pool of threads can deadlock on two cores.
    os.environ.update(PJRT_NPROC="8", NPROC="8")
    cases = all_cases()
    args = parse_arguments(argv, cases)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    torch.set_num_threads(args.threads)
    chosen = [name for name in cases if name.startswith(tuple(args.cases) or "")]
    results: dict[str, dict[str, Measurement]] = {}
    wrong = []
    for done, name in enumerate(chosen, 1):
        print(f"[{done}/{len(chosen)}] {name}: {cases[name].summary}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        torch.compiler.reset()
        job = cases[name].prepare(Options(args.compile, args.scale))
        try:
            results[name] = measure(job, args.rounds)
        except WrongResult as error:
            wrong.append(f"error: on {name}, {error}")
        if args.json:
            args.json.write_text(json.dumps(results, default=asdict, indent=1) + "\n")
    print(table(results))
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main(sys.argv[1:])
