"""Times the workloads. Each result is first checked against a per-sample loop of plain autograd."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from . import options, report
from .cases import CASES, MODELS, TEXTS, Case
from .measure import Contest, Failure, Pace, Reports, Trial

EVERYWHERE = ["loop", "stock", "jax"]
# Too slow to be worth waiting for in the sweeps.
RIVALS = ["workaround", "opacus", "batched"]
VARIANTS = ["compiled", "stock-huge", "stock-compiled"]


class Rates(NamedTuple):
    """What the machine does in a second: GEMM's FLOPs by dtype, and a copy's bytes."""

    flops: dict[str, float]
    bytes: float

    def floor_seconds(self, case: Case, result_bytes: int) -> float:
        moved = result_bytes + sum(a.nbytes for arrays in case.inputs() for a in arrays.values())
        return max(case.flops / self.flops[case.dtype], moved / self.bytes)


def measure_rates(contest: Contest, with_jax: bool) -> Rates:
    stock = contest.worker("stock")
    bandwidth = stock.ask("bandwidth")
    judges = (stock, contest.worker("jax")) if with_jax and contest.device == "cpu" else (stock,)
    flops = {
        dtype: max(worker.ask("gemm_rate", dtype) for worker in judges)
        for dtype in ("float32", "float64")
    }
    return Rates(flops, bandwidth)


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


def run_case(contest: Contest, rates: Rates, name: str, beside: list[str] | None) -> Reports:
    """Ends the program if a contestant fails. Only stock may raise or be wrong."""
    case = CASES[name]
    trial = Trial(("prepare_case", name), case.tolerance, case.vmapped, case.kind == "laplacian")
    reports = contest.run(trial, contestants(name, ["overlay", *contest.pythons], beside))
    for contestant, found in reports.items():
        is_excused = contestant.startswith("stock") and found.get("absent") in ("raises", "wrong")
        if "error" in found and not is_excused:
            sys.exit(f"{found.get('traceback', '')}error: {contestant} on {name}: {found['error']}")
    floor = rates.floor_seconds(case, reports["overlay"]["result_bytes"])
    return reports | {"floor": {"ms": [1e3 * floor]}}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run.sh",
        description=__doc__,
        epilog="`benchmarks/run.sh jobs` prints the tables of docs/performance.md.",
    )
    args = options.parse(parser, argv, CASES, [*EVERYWHERE[1:], *RIVALS, *VARIANTS], rounds=7)
    chosen = [case for case in args.cases if args.device == "cpu" or case not in TEXTS]
    plan = {args.threads: chosen}
    if args.device == "cpu" and (sweeps := [case for case in chosen if case.startswith("sweep")]):
        plan.setdefault(1, sweeps)
    pace = Pace(args.rounds, patience_seconds=1.5)
    results: report.Results = {}
    per_second = {}
    done, total = 0, sum(map(len, plan.values()))
    for threads, cases in plan.items():
        with ExitStack() as stack:
            contest = Contest(stack, args.pythons, args.device, threads, pace)
            try:
                rates = measure_rates(contest, with_jax=not args.beside or "jax" in args.beside)
            except Failure as failure:
                sys.exit(f"error: {failure}")
            per_second[threads] = rates._asdict()
            for case in cases:
                done += 1
                print(
                    f"[{done}/{total}] {case}: {CASES[case].summary}", file=sys.stderr, flush=True
                )
                results.setdefault(threads, {})[case] = run_case(contest, rates, case, args.beside)
                if args.json:
                    record = {"device": args.device, "per_second": per_second, "results": results}
                    args.json.write_text(json.dumps(record, indent=1) + "\n")
    print(report.tables(results))
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    if sys.argv[1:2] == ["jobs"]:
        # The jobs import torch, which the other workloads need only in their workers.
        from .jobs import command

        command.main(sys.argv[2:])
    else:
        main(sys.argv[1:])
