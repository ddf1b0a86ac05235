"""Sets up the overlay, JAX and Opacus in the cache folder, and runs the benchmarks.

Other arguments go to the benchmarks: see docs/performance.md.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from . import environments, machine
from .common import main


def command() -> None:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run.sh", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--wheel", type=Path, metavar="PATH", help="also time a wheel of build_patched.sh"
    )
    parser.add_argument(
        "--torch", metavar="VERSION", default=environments.STOCK_TORCH, help="the overlay's torch"
    )
    args, rest = parser.parse_known_args()
    with ExitStack() as stack:
        if args.wheel:
            wheel_venv = stack.enter_context(environments.patched(args.wheel))
            rest += ["--wheel-python", str(wheel_venv / "bin/python")]
        venv = stack.enter_context(environments.overlay(args.torch))
        machine.pip_install(venv, *environments.requirements("bench"))
        environments.run_python(venv, "-m", "benchmarks", *rest, cwd=Path.cwd())


if __name__ == "__main__":
    main(command)
