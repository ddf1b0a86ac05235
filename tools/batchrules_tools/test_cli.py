"""Sets up an environment in the cache folder, and runs the tests in it.

By default they test the overlay on stock torch. Other arguments go to pytest.
"""

import argparse
import hashlib
import os
import shutil
import sys
from pathlib import Path

from . import machine
from .common import ROOT, Refusal, cache_folder, locked, main, read_text, run, say
from .source import sha256_of

STOCK_TORCH = "2.13.0"


def requirements(name: str) -> list[str]:
    lines = read_text(ROOT / "tools/requirements" / f"{name}.txt").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def install_overlay(venv: Path, torch_version: str) -> None:
    machine.install_packages(["g++", *machine.python_packages()])
    machine.ensure_venv(
        venv, [f"torch=={torch_version}", *requirements("test"), *requirements("overlay")]
    )
    say(f"Building the overlay for torch {torch_version}")
    checkout = hashlib.sha256(bytes(ROOT)).hexdigest()[:8]
    machine.pip_install(
        venv, "--no-build-isolation", f"--config-settings=build-dir={venv}/build-{checkout}", ROOT
    )


def install_wheel(venv: Path, wheel: Path) -> None:
    if not wheel.is_file():
        raise Refusal(f"--wheel {wheel} is not a file")
    machine.install_packages(["g++", *machine.python_packages()])
    stamp, digest = venv / "wheel.sha256", sha256_of(wheel)
    if not stamp.exists() or stamp.read_text() != digest:
        shutil.rmtree(venv, ignore_errors=True)
        machine.ensure_venv(venv, [str(wheel), *requirements("test"), *requirements("overlay")])
        stamp.write_text(digest)
    # On the patched wheel this compiles nothing, and the import must do nothing.
    machine.pip_install(venv, "--no-build-isolation", ROOT)


def command() -> None:
    parser = argparse.ArgumentParser(prog="tools/test.sh", description=__doc__, allow_abbrev=False)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--wheel", type=Path, metavar="PATH", help="test a wheel of build_patched.sh"
    )
    which.add_argument(
        "--torch", metavar="VERSION", default=STOCK_TORCH, help="the overlay's torch"
    )
    parser.add_argument(
        "--bench", action="store_true", help="run benchmarks/ with the other arguments"
    )
    args, rest = parser.parse_known_args()

    venv = cache_folder() / "test" / ("wheel" if args.wheel else f"torch-{args.torch}")
    with locked(venv):
        os.environ["PATH"] = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        if args.wheel:
            install_wheel(venv, args.wheel.resolve())
        else:
            install_overlay(venv, args.torch)
        if args.bench:
            machine.pip_install(venv, *requirements("bench"))
        module = ["benchmarks"] if args.bench else ["pytest", "-q"]
        try:
            run(
                [venv / "bin/python", "-m", *module, *rest],
                cwd=ROOT,
                env=machine.clean_environment(),
            )
        except Refusal:
            sys.exit(1)


if __name__ == "__main__":
    main(command)
