"""Our own operators raise on bad arguments. The calls run in a child, which a crash ends."""

import subprocess
import sys

from helpers import bad_arguments


def test_every_operator_has_valid_calls_to_spoil():
    assert sorted(bad_arguments.VALID) == sorted(bad_arguments.operators())


def test_spoiled_calls_raise_or_work():
    done = subprocess.run([sys.executable, bad_arguments.__file__], capture_output=True, text=True)
    calls = done.stdout.splitlines()
    assert not done.returncode, f"status {done.returncode} after {calls[-1:]}:\n{done.stderr}"
    assert {call.split()[0] for call in calls} == set(bad_arguments.operators())
