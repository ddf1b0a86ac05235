"""Sets up an environment in the cache folder, and runs the tests in it.

By default they test the overlay on stock torch. Other arguments go to pytest.
"""

import argparse
from pathlib import Path

from . import environments
from .common import main


def command() -> None:
    parser = argparse.ArgumentParser(prog="tools/test.sh", description=__doc__, allow_abbrev=False)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--wheel", type=Path, metavar="PATH", help="test a wheel of build_patched.sh"
    )
    which.add_argument(
        "--torch", metavar="VERSION", default=environments.STOCK_TORCH, help="the overlay's torch"
    )
    args, rest = parser.parse_known_args()
    with (
        environments.patched(args.wheel) if args.wheel else environments.overlay(args.torch) as venv
    ):
        environments.run_python(venv, "-m", "pytest", "-q", *rest)


if __name__ == "__main__":
    main(command)
