"""Edits, checks, stages and moves the series in patches/. See docs/maintainers/upstream.md."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path

from ..common import ROOT, Refusal, cache_folder, locked, say
from ..common.venvs import STOCK_TORCH, stock_venv
from . import allow_list, sending
from . import drift as drifting
from . import stage as staging
from .edit_tree import UNDER_WAY
from .journal import Journal
from .patchset import Patchset
from .rebase import Rebase, abort_pending
from .standalone import Standalone

Arguments = argparse.Namespace


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def edit(patchset: Patchset, args: Arguments) -> None:
    print(f"The edit tree: {patchset.edit()}.", file=sys.stderr)
    print(patchset.tree.path)


def export(patchset: Patchset, args: Arguments) -> None:
    changed = patchset.export()
    print("\n".join(f"updated patches/{file}" for file in changed) or "patches/ is up to date")


def check(patchset: Patchset, args: Arguments) -> None:
    if problems := patchset.check() or Standalone(patchset.isolation, patchset.cache).problems():
        raise Refusal("\n".join(problems))
    for warning in patchset.warnings() + allow_list.expiring(patchset.patches, date.today()):
        print(f"warning: {warning}", file=sys.stderr)
    print(
        f"{len(patchset.patches)} patches apply exactly and match the source folders, "
        "and each stands on its prerequisites alone"
    )


def show(patchset: Patchset, args: Arguments) -> None:
    changes = patchset.isolation.changes
    trees = [patchset.base, *(change.tree for change in changes.values())]
    sizes = dict(zip(changes, map(patchset.store.difference, trees, trees[1:]), strict=True))
    order = sending.order(patchset.isolation, {name: size.lines for name, size in sizes.items()})
    rows = [("PATCH", "STATUS", "FILES", "LINES", "PREREQUISITES")]
    for name in order if args.order else changes:
        change, (files, added, removed) = changes[name], sizes[name]
        needs = ", ".join(change.prerequisites) or "-"
        rows.append((name, change.status, str(files), f"+{added} -{removed}", needs))
    _print_table(rows)
    if order and not args.order:
        sys.stdout.flush()
        first = "".join(f"\n{i:3}. {name}" for i, name in enumerate(order[:10], 1))
        say(f"Send small fixes of wrong numbers first; `list --order` has all the order.{first}")


def stage(patchset: Patchset, args: Arguments) -> None:
    name, isolation = Path(args.name).name.removesuffix(".patch"), patchset.isolation
    staging.require_sendable(isolation, name)
    patchset.require_exported()
    if not args.onto:
        patchset.edit()
    checkout = args.onto or patchset.tree.path
    staged = staging.Staging(isolation, name, checkout, "HEAD" if args.onto else "pin")
    requests = staged.pull_requests(args.out or ROOT / "dist/staged" / f"{name}.md")
    staged.save(requests)
    *below, top = requests
    print(f"branch:      {top.branch}\nin:          {checkout}\ndescription: {top.file}")
    if below:
        print(
            f"That is over {staging.MOST_LINES} lines, so it is the top of a stack. Below it are:"
        )
        _print_table([(request.branch, str(request.file)) for request in below])
    if len(requests) > staging.MOST_IN_A_STACK:
        print(f"Upstream allows {staging.MOST_IN_A_STACK} open PRs in a stack: let the first land.")
    if not args.onto:
        print(f"It stands on PyTorch {patchset.pin.version}. A PR needs --onto upstream's main.")


def rebase(patchset: Patchset, args: Arguments) -> None:
    move = Rebase(patchset)
    if args.onto:
        print(move.start(args.onto.resolve()))
    else:
        print(move.abort() if args.abort else move.proceed())


def drift(patchset: Patchset, args: Arguments) -> None:
    with ExitStack() as stack:
        python = args.python or stack.enter_context(stock_venv(args.torch)) / "bin/python"
        version, verdicts = drifting.verdicts(patchset.isolation, python)
    _print_table([("PATCH", f"ON {version}", "EVIDENCE"), *verdicts])


def add_source_option(parser: argparse.ArgumentParser) -> None:
    summary = "your own checkout or archive of the pin; only read"
    parser.add_argument("--source", type=Path, metavar="PATH", help=summary)


def parse_arguments() -> Arguments:
    parser = argparse.ArgumentParser(prog="tools/patchset", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, action: Callable[[Patchset, Arguments], None], summary: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        add_source_option(command)
        return command

    add("edit", edit, "print the path of a git work tree with one commit per patch")
    add("export", export, "regenerate patches/ from the source folders and the edit tree")
    add("check", check, "fail on drift, offsets, or a missing patch, reason or prerequisite")
    command = add("list", show, "show each patch with its status, size and prerequisites")
    command.add_argument("--order", action="store_true", help="the Pending ones, as best sent")
    option = add("stage", stage, "make a branch and a description for an upstream PR").add_argument
    option("name", metavar="NAME", help="a patch, as `list` shows it")
    option("--onto", type=Path, metavar="CHECKOUT", help="branch from its HEAD, not from the pin")
    option("--out", type=Path, metavar="FILE", help="the description (dist/staged/NAME.md)")
    command = add("rebase", rebase, "move the series and the pin to another PyTorch")
    option = command.add_mutually_exclusive_group(required=True).add_argument
    option("--onto", type=Path, metavar="CHECKOUT", help="the other PyTorch; only read")
    option("--continue", action="store_true", help="go on after mending a conflict")
    option("--abort", action="store_true", help="stay on the old PyTorch")
    command = add("drift", drift, "say which patches a stock release still needs")
    option = command.add_mutually_exclusive_group().add_argument
    option("--python", type=Path, metavar="PATH", help="a Python that has the release installed")
    option("--torch", metavar="VERSION", default=STOCK_TORCH, help="or one to install")
    return parser.parse_args()


def resume(journal: Journal, args: Arguments) -> bool:
    """Finishes an interrupted run. Returns True if the command in `args` is thereby done."""
    if not (update := journal.pending()):
        return False
    if update.ends_rebase and args.action is not rebase:
        raise Refusal(UNDER_WAY)
    if update.command == "rebase" and args.abort:
        update = abort_pending(journal, update)
    journal.resume(update)
    if not update.ends_rebase:
        return False
    print(update.report)
    return not args.onto and args.abort == (update.command == "abort")


def main() -> None:
    args, cache = parse_arguments(), cache_folder()
    with locked(cache / "patchset"):
        if not resume(Journal(ROOT, cache), args):
            args.action(Patchset(ROOT, cache, args.source), args)
