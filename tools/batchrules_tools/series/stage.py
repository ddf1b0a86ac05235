"""Turns a patch into a branch and a description, ready to be an upstream PR. Nothing is pushed."""

import re
from dataclasses import replace
from pathlib import Path

from ..common import Refusal
from . import mails, reproducers
from .generated import TABLES
from .isolation import Isolation, replay
from .merge import Conflict
from .store import Repository

_TESTS = re.compile(r"^test/(.*/)?test_\w+\.py$")


def select(isolation: Isolation, name: str, *, only: bool) -> list[str]:
    """The patches that go upstream under this name, in the order of the series."""
    if not (meant := [name] if only else isolation.manifest.meaning(name)):
        raise Refusal(f"the pin already has everything that {name} became")
    if unknown := [part for part in meant if part not in isolation.changes]:
        raise Refusal(f"the series has no patch named {unknown[0]}: see tools/patchset list")
    parts = [n for n, change in isolation.changes.items() if n in meant and change.is_for_upstream]
    if not parts:
        raise Refusal(f"{name} is Inappropriate, so it is not for upstream")
    return parts


def make_branch(
    isolation: Isolation, name: str, parts: list[str], checkout: Path, start: str
) -> str:
    """Adds the branch to a checkout, on top of `start`. Its files and HEAD stay as they are."""
    target = Repository.of_checkout(checkout)
    if not (head := target.resolve(start)):
        raise Refusal(f"{checkout} has no commit yet")
    before, committed = isolation.base, set()
    for change in isolation.stack(*parts):
        try:
            tree = replay(isolation.store, before, change.tree, target, head)
        except Conflict as files:
            raise Refusal(
                f"{change.name} conflicts with {checkout} in {files}. Move the series there "
                "first, with tools/patchset rebase --onto"
            ) from None
        if tree != target.resolve(f"{head}^{{tree}}"):
            message = f"{change.subject}\n\n{change.reason}\n"
            [head] = mails.commit(target, head, [replace(change, tree=tree, message=message)])
            committed.add(change.name)
        before = change.tree
    if committed.isdisjoint(parts):
        raise Refusal(f"{checkout} already has everything that {name} changes")
    branch = f"batchrules/{name}"
    if (existing := target.resolve(f"refs/heads/{branch}")) not in (None, head):
        raise Refusal(
            f"{checkout} already has another branch {branch}: rename or delete it, and stage again"
        )
    if not existing:
        target.git("branch", branch, head)
    return branch


def _test_plan(isolation: Isolation, name: str) -> list[str]:
    store, step = isolation.store, isolation.step(name)
    commands = []
    for path in store.changed_paths(*step):
        added = store.git("diff-tree", "-r", "-U0", *step, "--", path)
        if _TESTS.match(path):
            tests = re.findall(r"^\+ *def (test_\w+)", added, re.M)
            commands += [f"python {path} -k {test}" for test in tests] or [f"python {path}"]
        for operator in re.findall(r'^\+ *OpInfo\(\n\+ *"([\w.]+)"', added, re.M):
            commands += [
                f"python test/{s}.py -k {operator}" for s in ("test_ops", "functorch/test_ops")
            ]
    return commands


def _schema_changes(isolation: Isolation, name: str) -> list[str]:
    old, new = (
        {op: entry.splitlines()[0].partition(": ")[2] for op, entry in entries.items()}
        for entries in (TABLES[0].read(isolation.store, tree) for tree in isolation.step(name))
    )
    return [
        *(f"- New: `{schema}`" for op, schema in new.items() if op not in old),
        *(f"- Changed: `{old[op]}` to `{s}`" for op, s in new.items() if old.get(op, s) != s),
        *(f"- Removed: `{schema}`" for op, schema in old.items() if op not in new),
    ]


def describe(isolation: Isolation, name: str) -> str:
    *prerequisites, change = isolation.stack(name)
    meaning, others = isolation.manifest.meaning, isolation.changes.values()
    users = [c.subject for c in others if any(name in meaning(n, c.name) for n in c.prerequisites)]
    indirect = "It has no behaviour of its own." + "".join(f"\n- Needed by: {s}" for s in users)
    script, plan = reproducers.script(change), "\n".join(_test_plan(isolation, name))
    sections = {
        "Problem": change.reason,
        "Reproducer": f"This fails without the change:\n\n```python\n{script}```"
        if script
        else indirect,
        "Test plan": f"```sh\n{plan}\n```" if plan else "The tests of the changes that use it.",
        "Schema changes": "\n".join(_schema_changes(isolation, name)) or "None.",
        "Prerequisites": "\n".join(f"- {c.subject}" for c in prerequisites) or "None.",
    }
    return f"# {change.subject}\n" + "".join(f"\n## {t}\n\n{s}\n" for t, s in sections.items())
