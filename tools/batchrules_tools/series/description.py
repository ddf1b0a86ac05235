"""Writes the text of a PR, in the sections of PyTorch's template and as its AI policy asks."""

import re

from . import reproducers
from .generated import TABLES
from .isolation import Isolation
from .mails import Change

_TESTS = re.compile(r"^test/(.*/)?test_\w+\.py$")
_NO_ISSUE = """\
<!-- Link an issue that has the label "actionable", as "Fixes #N" or "Part of #N", or use the
pre-approved template. PyTorch closes a PR that does neither. -->"""
_OWN_WORDS = """\
<!-- Read the change, then say here in your own words why it is right. PyTorch asks for a person's
commentary beside a model's text. -->"""
_DISCLOSURE = """\
<!-- If this is a patch of your own in which no model had a part, say so instead. -->
A language model wrote the change, its commit messages, and all that this description quotes or
says below."""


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


def _details(isolation: Isolation, change: Change, before: list[Change]) -> dict[str, str]:
    name = change.name
    users = [
        c.subject
        for c in isolation.changes.values()
        if name in c.prerequisites and c.is_for_upstream
    ]
    indirect = "It has no behaviour of its own." + "".join(f"\n- Needed by: {s}" for s in users)
    script, plan = reproducers.script(change), "\n".join(_test_plan(isolation, name))
    return {
        "Problem": change.reason,
        "Reproducer": f"This fails without the change:\n\n```python\n{script}```"
        if script
        else indirect,
        "Test plan": f"```sh\n{plan}\n```" if plan else "The tests of the changes that use it.",
        "Schema changes": "\n".join(_schema_changes(isolation, name)) or "None.",
        "Prerequisites": "\n".join(f"- {c.subject}" for c in before) or "None.",
    }


def _breakage(isolation: Isolation, change: Change) -> str:
    if any(not line.startswith("- New") for line in _schema_changes(isolation, change.name)):
        return "Yes: see the schema changes below."
    return "Only for code that relies on the wrong result." if change.fault == "wrong" else "No"


def _sections(level: str, texts: dict[str, str]) -> str:
    return "".join(f"\n{level} {title}\n\n{text.strip()}\n" for title, text in texts.items())


def describe(isolation: Isolation, name: str, below: list[Change] | None = None) -> str:
    """Returns a PR's description. In a stack, `below` has the patches of the PRs under it."""
    *prerequisites, change = isolation.stack(name)
    carried = [change] if below is not None else [*prerequisites, change]
    details = _details(isolation, change, prerequisites if below is None else below)
    if below:
        details["Prerequisites"] += "\n\nEach is a PR of its own, and must land before this one."
    checklist = [
        "- [ ] Lint passes (`spin fixlint`)",
        f"- [{'x' if _test_plan(isolation, name) else ' '}] Tests are added or updated",
        "- [ ] The documentation is updated, where that applies",
        "- [ ] Benchmark results are included, if speed changes",
    ]
    template = {
        "Issue": "\n".join(link for c in carried for link in c.issue_links) or _NO_ISSUE,
        "Summary": f"> {change.subject}.\n\n{_OWN_WORDS}",
        "Checklist": "\n".join(checklist),
        "BC-breaking?": _breakage(isolation, change),
        "Agent details (AI-generated)": _DISCLOSURE,
    }
    return f"# {change.subject}\n" + _sections("##", template) + _sections("###", details)
