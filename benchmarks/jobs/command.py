"""Times whole jobs beside their rivals, and prints the tables of docs/performance.md.

Each result is first checked against plain autograd.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from .. import options
from ..contestants import OURS
from ..measure import REFERENCE, Contest, Pace, Report, Trial
from . import report
from .tables import JOBS, TABLES

#: By job, the contestants beside the eager overlay.
_BESIDE = {
    name: [
        contestant
        for contestant in ("compiled", *(c for rival in table.rivals for c in rival.contestants))
        if contestant not in job.without
    ]
    for table in TABLES
    for name, job in table.jobs.items()
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run.sh jobs",
        description=__doc__,
        epilog="jobs:\n" + "\n".join(f"  {name}  {job.title}" for name, job in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--scale", type=float, default=1, help="multiplies the samples, steps or unknowns")
    add("--limit", type=float, default=300, metavar="SECONDS", help="for one contestant's call")
    rivals = sorted({contestant for beside in _BESIDE.values() for contestant in beside})
    args = options.parse(parser, argv, JOBS, rivals, rounds=5)
    for option in "scale", "limit":
        if not 0 < getattr(args, option) < math.inf:
            parser.error(f"--{option} must be above 0")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda, but torch {torch.__version__} sees no GPU")
    return args


def is_our_fault(contestant: str, found: Report) -> bool:
    """Tells whether a report should fail the run."""
    # Compiled loops raise before torch 2.13, and a GPU's machine may lack transformers.
    if (contestant, found.get("absent")) == ("compiled", "raises"):
        return False
    is_failure = "error" in found and found["absent"] != "not installed"
    return is_failure and contestant in (*OURS, REFERENCE)


def main(argv: Sequence[str]) -> None:
    args = parse_arguments(argv)
    pace = Pace(args.rounds, turn_seconds=0.1, limit_seconds=args.limit, times_reference=False)
    setting = report.describe_setting(args.device, args.threads, args.rounds, args.scale)
    results: report.Results = {}
    faults = []
    start = time.perf_counter()
    with ExitStack() as stack:
        contest = Contest(stack, args.pythons, args.device, args.threads, pace)
        for done, name in enumerate(args.cases, 1):
            job, seconds = JOBS[name], time.perf_counter() - start
            progress = f"[{done}/{len(args.cases)} at {seconds:.0f} s] {name}: {job.title}"
            print(progress, file=sys.stderr, flush=True)
            beside = [c for c in _BESIDE[name] if not args.beside or c in args.beside]
            request = "prepare_job", name, args.scale
            trial = Trial(request, job.tolerance, job.by_sample, job.wide_pool)
            results[name] = contest.run(trial, [REFERENCE, "overlay", *args.pythons, *beside])
            for contestant, found in results[name].items():
                if "error" in found:
                    print(f"  {contestant}: {found['error']}", file=sys.stderr, flush=True)
                if is_our_fault(contestant, found):
                    faults.append(f"error: {contestant} on {name}: {found['error']}")
            if args.json:
                record = {"setting": setting, "results": results}
                args.json.write_text(json.dumps(record, indent=1) + "\n")
        print(report.tables(setting, results), flush=True)
    if args.plot:
        report.plot(results, args.plot)
    if faults:
        sys.exit("\n".join(faults))
