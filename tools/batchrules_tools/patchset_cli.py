"""Edits, exports and checks patches/."""

import argparse
import sys

from .common import ROOT, Refusal, cache_folder, locked, main
from .patchset import Patchset


def edit(patchset: Patchset) -> None:
    print(f"The edit tree: {patchset.edit()}.", file=sys.stderr)
    print(patchset.tree.path)


def export(patchset: Patchset) -> None:
    changed = patchset.export()
    print("\n".join(f"updated patches/{file}" for file in changed) or "patches/ is up to date")


def check(patchset: Patchset) -> None:
    if problems := patchset.check():
        raise Refusal("\n".join(problems))
    print(f"{len(patchset.patches)} patches apply exactly and match the source folders")


def command() -> None:
    parser = argparse.ArgumentParser(prog="tools/patchset", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for action, summary in (
        (edit, "print the path of a git work tree with one commit per patch"),
        (export, "regenerate patches/ from the source folders and the edit tree"),
        (check, "fail on drift, offsets, unlisted patches, or a missing reason or status"),
    ):
        commands.add_parser(action.__name__, help=summary).set_defaults(action=action)
    args = parser.parse_args()
    cache = cache_folder()
    with locked(cache / "patchset"):
        args.action(Patchset(ROOT, cache))


if __name__ == "__main__":
    main(command)
