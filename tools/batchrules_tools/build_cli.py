"""Builds a torch wheel from the pinned PyTorch and patches/. Run it again to resume."""

import argparse
import os
import time
from pathlib import Path

from . import machine, series, source, wheel
from .build import Build, build_options, compilers
from .common import ROOT, Refusal, cache_folder, locked, main, say
from .patchset import Patchset
from .standalone import syntax_errors

# Gigabytes for a first build, and for one that finds its folder in place.
DISK_FIRST, DISK_AGAIN, DISK_WHEEL = 9.0, 2.5, 0.5


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/build_patched.sh", description=__doc__)
    add = parser.add_argument
    add(
        "--profile",
        choices=["quick", "release"],
        default="release",
        help="release (the default) optimises everything; quick only our files and the kernels",
    )
    add(
        "--source",
        type=Path,
        metavar="PATH",
        help="your own checkout or archive of the pin; only read",
    )
    add(
        "--jobs",
        type=positive,
        metavar="N",
        default=len(os.sched_getaffinity(0)),
        help="parallel compilers",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        default=ROOT / "dist",
        help="where the wheel goes (dist/)",
    )
    add(
        "--compile-only",
        action="store_true",
        help="compile what the series adds or touches; no wheel",
    )
    return parser.parse_args()


def command() -> None:
    args, start, cache = parse_arguments(), time.monotonic(), cache_folder()
    folder, venv, out = cache / "build" / args.profile, cache / "build/venv", args.out.resolve()
    machine.require_disk(cache, DISK_AGAIN if (folder / "options.json").exists() else DISK_FIRST)
    machine.require_disk(out, DISK_WHEEL)
    existing = next(path for path in (out, *out.parents) if path.exists())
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
    changes = patchset.changes
    tree = patched = changes[-1].tree if changes else base
    if stale := patchset.generated.stale(changes):
        raise Refusal(f"patches/ does not match {', '.join(stale)}: run tools/patchset export")
    if args.compile_only and (errors := syntax_errors(store, base, patched)):
        raise Refusal(f"the series leaves a syntax error at {', '.join(errors)}")
    own_submodules = source.has_submodules(store, pin, base)
    if not own_submodules:
        tree = source.with_debian_submodules(store, pin, patched, cache)

    machine.install_packages(pin.build.apt + machine.python_packages())
    compiler = machine.require_compiler(compilers(pin)["CXX"])
    with locked(venv):
        machine.ensure_venv(venv, pin.build.pip, pin.build.pip_without_dependencies)
    options = build_options(pin, venv, own_submodules)
    digest = series.series_digest(patchset.patches)
    version = f"{pin.version}+batchrules.{args.profile}.s{digest[:8]}"

    with locked(folder) as lock:
        build = Build(folder, venv, lock, args.jobs, version)
        store.check_out(tree, build.tree)
        ours = [path for path in patchset.manifest.upstream_files() if path.endswith(".cpp")]
        build.configure(args.profile, options, ours)
        build.require_compiled(ours)
        if args.compile_only:
            objects = build.objects_of(store.changed_paths(base, patched))
            say(f"Compiling {len(objects)} files in {build.tree}")
            build.compile(objects or ["build.ninja"])
            say("They compile.")
            return
        say(f"Compiling in {build.tree}")
        build.compile(["install"])
        say("Packaging")
        for library in wheel.bundle_libraries(build.tree / "torch"):
            build.set_library_path(library)
        built = build.package()
        say("Trying the wheel in a new environment")
        wheel.smoke_test(built, folder)
        record: dict[str, object] = {
            "version": version,
            "pin": pin.version,
            "source_content_sha256": pin.content_sha256,
            "series_sha256": digest,
            "patches": [patch.name for patch in patchset.patches],
            "profile": args.profile,
            "compiler": compiler,
            "options": {k: v for k, v in sorted(options.items()) if k.startswith("USE_")},
            "wheel_sha256": source.sha256_of(built),
        }
        published = wheel.publish(built, out, record)
    say(f"Built {published} in {(time.monotonic() - start) / 60:.1f} min")


if __name__ == "__main__":
    main(command)
