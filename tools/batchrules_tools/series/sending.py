"""Suggests an order in which to send the patches upstream."""

from .isolation import Isolation
from .mails import FAULTS


def order(isolation: Isolation, lines: dict[str, int]) -> list[str]:
    """Puts the worst kind of fault first, and within a kind the fewest lines to review.

    A patch comes straight after its prerequisites. A helper, which has no reproducer, waits for the
    first patch that needs it. Patches that have been sent, or cannot be, are left out.
    """
    pending = [
        name
        for name, change in isolation.changes.items()
        if change.status == "Pending" and not isolation.fork_only(name)
    ]
    needs = {name: [n for n in isolation.needs(name) if n in pending] for name in pending}
    needed = {other for name in pending for other in needs[name] if other != name}
    ordered: list[str] = []

    def urgency(name: str) -> tuple[bool, int, int]:
        change = isolation.changes[name]
        kind = FAULTS.index(change.fault) if change.fault in FAULTS else len(FAULTS)
        size = sum(lines[other] for other in needs[name] if other not in ordered)
        return name in needed and not change.reproducer, kind, size

    while left := [name for name in pending if name not in ordered]:
        ordered += [name for name in needs[min(left, key=urgency)] if name not in ordered]
    return ordered
