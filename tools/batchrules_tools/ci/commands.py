"""The commands that set up an environment in the cache folder, and run one job in it."""

import os
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path

from ..common import ROOT, Refusal, capture, run
from ..common.venvs import STOCK_TORCH, clean_environment, pip_install, requirements, stock_venv
from ..series.config import Pin
from . import environments


def project_files(*patterns: str) -> list[Path]:
    """Lists the files that git tracks, and the new ones that it does not ignore."""
    listing = capture(["git", "ls-files", "-z", "-co", "--exclude-standard", *patterns], cwd=ROOT)
    return [ROOT / name for name in sorted(listing.split("\0")) if (ROOT / name).is_file()]


def _run_python(venv: Path, *args: str, cwd: Path = ROOT) -> None:
    """Runs with the checkout on the module path, and ends this process with the exit status."""
    env = clean_environment() | {"PYTHONPATH": str(ROOT)}
    sys.exit(subprocess.run([venv / "bin/python", *args], cwd=cwd, env=env).returncode)


def _parse(prog: str, doc: str | None, *, both: bool) -> tuple[Path | None, str, list[str]]:
    """Returns the wheel, the overlay's torch, and the arguments to pass on."""
    parser = ArgumentParser(prog, description=doc, allow_abbrev=False)
    add = (parser if both else parser.add_mutually_exclusive_group()).add_argument
    add("--wheel", type=Path, metavar="PATH", help="a wheel of build_patched.sh")
    add("--torch", metavar="VERSION", default=STOCK_TORCH, help="the overlay's torch")
    args, rest = parser.parse_known_args()
    if args.wheel and not args.wheel.is_file():
        raise Refusal(f"--wheel {args.wheel} is not a file")
    return args.wheel, args.torch, rest


def test() -> None:
    """Runs the tests on the overlay, or on a wheel. Other arguments go to pytest."""
    wheel, torch, rest = _parse("tools/test.sh", test.__doc__, both=False)
    with ExitStack() as stack:
        if wheel:
            stock = stack.enter_context(stock_venv(Pin.load(ROOT).version))
            os.environ["BATCHRULES_STOCK_PYTHON"] = str(stock / "bin/python")
        with environments.patched(wheel) if wheel else environments.overlay(torch) as venv:
            if "--libraries" in rest:
                pip_install(venv, *requirements("libraries"))
            _run_python(venv, "-m", "pytest", "-q", *rest)


def benchmarks() -> None:
    """Times the overlay, its rivals and any wheel. See docs/maintainers/benchmarks.md."""
    wheel, torch, rest = _parse("benchmarks/run.sh", benchmarks.__doc__, both=True)
    with ExitStack() as stack:
        if wheel:
            patched = stack.enter_context(environments.patched(wheel))
            pip_install(patched, *requirements("bench_models"))
            rest += ["--wheel-python", str(patched / "bin/python")]
        with environments.overlay(torch) as venv:
            pip_install(venv, *requirements("bench", "bench_models"))
            _run_python(venv, "-m", "benchmarks", *rest, cwd=Path.cwd())


def coverage() -> None:
    """Regenerates docs/reference/coverage.md, on the overlay."""
    ArgumentParser("tools/coverage.sh", description=coverage.__doc__).parse_args()
    with environments.overlay(STOCK_TORCH) as venv:
        _run_python(venv, "test/coverage_table.py")


def lint() -> None:
    """Runs ruff, clang-format, import-linter and, on all but the tests, mypy."""
    parser = ArgumentParser("tools/lint.sh", description=lint.__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's safe fixes")
    fix, cpp = parser.parse_args().fix, project_files("*.cpp", "*.cu", "*.h")
    with stock_venv(STOCK_TORCH) as venv:
        pip_install(venv, *requirements("lint"))
        for tool, *args in (
            ["ruff", "format", *([] if fix else ["--check"])],
            ["ruff", "check", *(["--fix"] if fix else [])],
            ["clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *map(str, cpp)],
            ["lint-imports", "--no-cache"],
            ["mypy"],
        ):
            run([venv / "bin" / tool, *args], cwd=ROOT, env=clean_environment())
