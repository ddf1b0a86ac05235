"""Builds a torch wheel from the pinned PyTorch and patches/. Run it again to resume."""

import argparse
import os
import time
from pathlib import Path

from ..common import ROOT, Refusal, cache_folder, cores, locked, say, sha256_of
from ..common.debian import install_packages
from ..common.venvs import ensure_venv, requirements
from ..series import source
from ..series.cli import add_source_option
from ..series.patchset import Patchset
from ..series.standalone import syntax_errors
from . import machine, portable, wheel
from .build import Build, backend_requirements, build_options, compilers

# The gigabytes needed by a first build, by a resumed build or --compile-only, and by the wheel.
DISK_FIRST, DISK_AGAIN, DISK_WHEEL = 9.0, 2.5, 0.5


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/build_patched.sh", description=__doc__)
    add_source_option(parser)
    add = parser.add_argument
    add("--jobs", type=positive, metavar="N", default=cores(), help="parallel compilers")
    add("--out", type=Path, metavar="DIR", default=ROOT / "dist", help="the wheel's folder (dist/)")
    add("--compile-only", action="store_true", help="compile what the series touches; no wheel")
    return parser.parse_args()


def main() -> None:
    args, start, cache = parse_arguments(), time.monotonic(), cache_folder()
    # --compile-only has other flags, and in one folder each would undo the other's work.
    folder = cache / ("build/check" if args.compile_only else "build/release")
    venv, out = cache / "build/venv", args.out.resolve()
    is_small = args.compile_only or (folder / "options.json").exists()
    machine.require_disk(cache, DISK_AGAIN if is_small else DISK_FIRST)
    existing = machine.require_disk(out, DISK_WHEEL)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Refusal(f"--out {out}: {existing} is not a folder that can be written to")

    patchset = Patchset(ROOT, cache, args.source)
    pin, store = patchset.pin, patchset.store
    # A compiler of the user's choice is tried first: installing packages would not bring it.
    for name in ("CC", "CXX"):
        if chosen := os.environ.get(name):
            machine.require_compiler(chosen)
    base = patchset.base
    say(f"Applying {len(patchset.patches)} patches to PyTorch {pin.version}")
    patchset.require_exported()
    tree = patched = patchset.patched
    if args.compile_only and (errors := syntax_errors(store, base, patched)):
        raise Refusal(f"the series leaves a syntax error at {', '.join(errors)}")
    own_submodules = source.has_submodules(store, pin, base)
    if not own_submodules:
        tree = source.with_debian_submodules(store, pin, patched, cache)

    install_packages(pin.build.apt)
    compiler = machine.require_compiler(compilers(pin, own_submodules)["CXX"])
    backend = backend_requirements(store.read(patched, "pyproject.toml"))
    tools = [*pin.build.pip, *backend, *requirements("wheel")]
    with locked(venv):
        ensure_venv(venv, tools, pin.build.pip_without_dependencies)
    options = build_options(pin, venv, own_submodules)
    if args.compile_only:
        # Optimising would take half the time, and PyTorch leaves it out only for Debug. These flags
        # take the place of -g, and select the code that a release has.
        options |= {"CMAKE_BUILD_TYPE": "Debug", "CMAKE_CXX_FLAGS_DEBUG": "-O0 -DNDEBUG"}
    version = f"{pin.version}+batchrules.release.s{patchset.digest[:8]}"

    with locked(folder) as lock:
        build = Build(folder, venv, lock, args.jobs, version)
        store.check_out(tree, build.tree)
        ours = [path for path in patchset.manifest.upstream_files() if path.endswith(".cpp")]
        build.prepare(options)
        if args.compile_only:
            build.configure()
            build.require_compiled(ours)
            objects = build.objects_of(store.changed_paths(base, patched))
            say(f"Compiling {len(objects)} files in {build.tree}")
            build.compile(objects or ["build.ninja"])
            say("They compile.")
            return
        say(f"Compiling in {build.tree}")
        built = build.wheel()
        build.require_compiled(ours)
        say("Bundling its libraries and their licences")
        built = portable.repair(built, venv, pin.build)
        say("Trying the wheel in a new environment")
        wheel.smoke_test(built, folder)
        record: dict[str, object] = {
            "version": version,
            "pin": pin.version,
            "source_content_sha256": pin.content_sha256,
            "series_sha256": patchset.digest,
            "patches": [patch.name for patch in patchset.patches],
            "compiler": compiler,
            "options": {k: v for k, v in sorted(options.items()) if k.startswith("USE_")},
            "wheel_sha256": sha256_of(built),
        }
        published = wheel.publish(built, out, record)
    say(f"Built {published} in {(time.monotonic() - start) / 60:.1f} min")
