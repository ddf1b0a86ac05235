"""Runs ruff on all our Python, mypy on all but the tests, and clang-format on our C++."""

import argparse

from . import environments, machine
from .common import ROOT, capture, main, run


def command() -> None:
    parser = argparse.ArgumentParser(prog="tools/lint.sh", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's safe fixes")
    fix = parser.parse_args().fix
    listing = [
        "git",
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
        "*.cpp",
        "*.h",
    ]
    cpp = [file for file in capture(listing, cwd=ROOT).split("\0")[:-1] if (ROOT / file).exists()]
    with environments.stock(environments.STOCK_TORCH) as venv:
        machine.pip_install(venv, *environments.requirements("lint"))
        for tool, *args in (
            ["ruff", "format", *([] if fix else ["--check"])],
            ["ruff", "check", *(["--fix"] if fix else [])],
            ["clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *cpp],
            ["mypy"],
        ):
            run([venv / "bin" / tool, *args], cwd=ROOT, env=machine.clean_environment())


if __name__ == "__main__":
    main(command)
