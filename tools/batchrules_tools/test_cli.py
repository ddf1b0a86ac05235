"""Sets up an environment in the cache folder, and runs the tests in it.

By default they test the overlay on stock torch. Other arguments go to pytest.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import environments
from .common import ROOT, Refusal, main
from .config import Pin


@contextmanager
def _with_stock_pin(wheel: Path) -> Iterator[Path]:
    """The wheel's environment, and beside it the stock torch that the tests compare it with."""
    if not wheel.is_file():
        raise Refusal(f"--wheel {wheel} is not a file")
    with environments.stock(Pin.load(ROOT).version) as stock, environments.patched(wheel) as venv:
        os.environ["BATCHRULES_STOCK_PYTHON"] = str(stock / "bin/python")
        yield venv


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
    with _with_stock_pin(args.wheel) if args.wheel else environments.overlay(args.torch) as venv:
        environments.run_python(venv, "-m", "pytest", "-q", *rest)


if __name__ == "__main__":
    main(command)
