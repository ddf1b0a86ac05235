"""Our entries in the allow-list of upstream's check that operator schemas stay compatible."""

import re
from datetime import date, timedelta

from .mails import Patch

_NOTICE = timedelta(days=31)
_ENTRY = re.compile(r'^\+ *\("([^"]+)", datetime\.date\((\d+), *(\d+), *(\d+)\)', re.M)


def expiring(patches: list[Patch], today: date) -> list[str]:
    """Returns a warning for each of our entries that has expired, or will within a month."""
    return [
        f"patches/{patch.file}: the allow-list entry for {operator} "
        f"{'expired' if day < today else 'expires'} on {day}. Extend it, or remove it if the "
        "schema has settled."
        for patch in patches
        for operator, *numbers in _ENTRY.findall(patch.text)
        if (day := date(*map(int, numbers))) - today <= _NOTICE
    ]
