"""Times the workloads. Each result is first checked against a per-sample loop of plain autograd."""

import argparse
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import report
from .cases import CASES, MODELS, TEXTS
from .measure import Contest

EVERYWHERE = ["loop", "stock", "jax"]
# Too slow to be worth waiting for in the sweeps.
RIVALS = ["workaround", "opacus", "batched"]
VARIANTS = ["compiled", "stock-huge", "stock-compiled"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run.sh",
        description=__doc__,
        epilog="For private training, loops, Laplacians and sparse Jacobians: run.sh jobs --help",
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="PREFIX", help="only these cases: W1, W7, sweep-batch, ...")
    add("--rounds", type=int, default=7, help="interleaved timings of each contestant")
    add("--threads", type=int, default=min(2, len(os.sched_getaffinity(0))), help="cores to use")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add(
        "--beside",
        nargs="+",
        choices=[*EVERYWHERE[1:], *RIVALS, *VARIANTS],
        help="only these contestants",
    )
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--plot", type=Path, metavar="FILE", help="also draw the speed-ups, as .png or .svg")
    add("--wheel-python", metavar="PYTHON", help="what --wheel PATH sets up")
    args = parser.parse_args()
    if unknown := [p for p in args.cases if not any(case.startswith(p) for case in CASES)]:
        parser.error(f"no case starts with {unknown[0]}; the cases are {', '.join(CASES)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 1 <= args.threads <= len(os.sched_getaffinity(0)):
        parser.error(f"--threads must be from 1 to {len(os.sched_getaffinity(0))}")
    if args.plot and args.plot.suffix not in (".png", ".svg"):
        parser.error("--plot must end in .png or .svg")
    for file in (args.json, args.plot):
        if file and not file.parent.is_dir():
            parser.error(f"the folder of {file} does not exist")
    return args


def contestants(case: str, ours: list[str], beside: list[str] | None) -> list[str]:
    if beside:
        return [*ours, "loop", *beside]
    if case.startswith("scale"):
        return [*ours, "loop", "batched"]
    if case.startswith("sweep"):
        return [*ours, *EVERYWHERE]
    # Elsewhere stock may loop over the samples, which would take hours to compile.
    variants = (
        VARIANTS if case in MODELS else [] if case.startswith(("eager", "text")) else ["compiled"]
    )
    return [*ours, *EVERYWHERE, *RIVALS, *variants]


def main() -> None:
    if sys.argv[1:2] == ["jobs"]:
        # It imports torch, which the other workloads need only in their workers.
        from .jobs import __main__ as jobs

        jobs.main(sys.argv[2:])
        return
    args = parse_arguments()
    pythons = {"wheel": args.wheel_python} if args.wheel_python else {}
    chosen = [case for case in CASES if case.startswith(tuple(args.cases) or "")]
    if args.device != "cpu":
        chosen = [case for case in chosen if case not in TEXTS]
    plan = {args.threads: chosen}
    if args.device == "cpu" and (sweeps := [case for case in chosen if case.startswith("sweep")]):
        plan.setdefault(1, sweeps)
    with_jax = not args.beside or "jax" in args.beside
    results: report.Results = {}
    rates: dict[int, Any] = {}
    done, total = 0, sum(map(len, plan.values()))
    for threads, cases in plan.items():
        with ExitStack() as stack:
            contest = Contest(stack, pythons, args.device, threads, with_jax)
            rates[threads] = {"flops": contest.gemm_rates, "bytes": contest.bandwidth}
            for case in cases:
                done += 1
                print(
                    f"[{done}/{total}] {case}: {CASES[case].summary}", file=sys.stderr, flush=True
                )
                reports = contest.run(
                    case, contestants(case, ["overlay", *pythons], args.beside), args.rounds
                )
                results.setdefault(threads, {})[case] = reports
                if args.json:
                    record = {"device": args.device, "per_second": rates, "results": results}
                    args.json.write_text(json.dumps(record, indent=1) + "\n")
    print(report.tables(results))
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    main()
