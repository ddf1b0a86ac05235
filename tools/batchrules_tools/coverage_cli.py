"""Sets up the overlay in the cache folder, and regenerates docs/coverage.md."""

import argparse

from . import environments
from .common import main


def command() -> None:
    argparse.ArgumentParser(prog="tools/coverage.sh", description=__doc__).parse_args()
    with environments.overlay(environments.STOCK_TORCH) as venv:
        environments.run_python(venv, "test/coverage_table.py")


if __name__ == "__main__":
    main(command)
