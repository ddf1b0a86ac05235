"""Sets up the overlay and JAX in the cache folder, and runs the benchmarks."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from . import environments, machine
from .common import main


def command() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="PREFIX", help="only these cases: W1, W7, eager, ..."
    )
    parser.add_argument(
        "--wheel", type=Path, metavar="PATH", help="also time a wheel of build_patched.sh"
    )
    parser.add_argument("--rounds", metavar="N", help="interleaved timings of each contestant")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every timing here")
    args = parser.parse_args()
    options = [*args.cases]
    options += ["--rounds", args.rounds] if args.rounds else []
    options += ["--json", str(args.json.resolve())] if args.json else []
    with ExitStack() as stack:
        if args.wheel:
            wheel_venv = stack.enter_context(environments.patched(args.wheel))
            options += ["--wheel-python", str(wheel_venv / "bin/python")]
        venv = stack.enter_context(environments.overlay(environments.STOCK_TORCH))
        machine.pip_install(venv, *environments.requirements("bench"))
        environments.run_module(venv, "benchmarks", *options)


if __name__ == "__main__":
    main(command)
