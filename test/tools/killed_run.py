"""Runs a tool, and kills it with all its children at the step that KILL_AT numbers.

usage: killed_run.py MODULE ARGS...

A step is a write under KILL_WITHIN, or a git command that runs there. Each adds a line to the file
KILL_LOG. Git's hooks add theirs, with HOOK, so that git is also killed amid its own work.
"""

import os
import runpy
import signal
import sys
from pathlib import Path

HOOK = """#!/bin/sh
[ -n "$KILL_LOG" ] || exit 0
echo "inside git: ${0##*/} $1" >>"$KILL_LOG"
[ "$(wc -l <"$KILL_LOG")" != "$KILL_AT" ] || kill -KILL 0
"""
# Most git commands only read, or add objects to the store.
WRITING = {"add", "branch", "checkout", "commit", "config", "init", "rebase", "tag", "update-ref"}


def arm() -> None:
    log, within = Path(os.environ["KILL_LOG"]), os.environ["KILL_WITHIN"]

    def audit(event: str, args: tuple) -> None:
        if event == "subprocess.Popen":
            command = list(map(str, args[1]))
            if not WRITING & set(command) or "--show-current" in command:
                return
            what = " ".join(command[:4])
        elif event in ("os.rename", "os.remove") or (event == "open" and "w" in (args[1] or "")):
            if not (what := str(args[0])).startswith(within) or what.endswith((".lock", ".busy")):
                return
        else:
            return
        with log.open("a") as file:
            print(event, what, file=file)
        if log.read_text().count("\n") == int(os.environ["KILL_AT"]):
            os.killpg(0, signal.SIGKILL)

    sys.addaudithook(audit)


if __name__ == "__main__":
    assert os.getpgid(0) == os.getpid(), "start this in a session of its own"
    del sys.argv[0]
    arm()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
