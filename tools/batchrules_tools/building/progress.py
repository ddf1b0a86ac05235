"""Runs a long build step with its output in a log, and shows how far it is."""

import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ..common import Command, Refusal

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")


def status_line(done: int, total: int, seconds: float) -> str:
    line = f"{done}/{total} steps, {seconds / 60:.0f} min so far"
    # The first steps generate code, and say little about the rest.
    if min(20, total // 2) < done < total:
        line += f", about {seconds * (total - done) / done / 60:.0f} min left"
    return line


def run_logged(command: Command, cwd: Path, env: Mapping[str, str], log: Path, lock: int) -> None:
    """The children inherit `lock`, so that a new run waits for them if this one is killed."""
    interactive = sys.stdout.isatty()
    start = shown = time.monotonic()
    errors: list[str] = []
    tail: deque[str] = deque(maxlen=15)
    with (
        log.open("a", buffering=1) as file,
        subprocess.Popen(
            command,
            cwd=cwd,
            env={**env, "NINJA_STATUS": "[%f/%t] "},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=[lock],
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            tail.append(line[:300].rstrip())
            if re.search(r"\berror\b:|^FAILED:|^CMake Error", line):
                errors.append(tail[-1])
            now = time.monotonic()
            if (step := _NINJA_STATUS.match(line)) and now - shown > (1 if interactive else 60):
                shown = now
                status = status_line(int(step[1]), int(step[2]), now - start)
                print(f"    {status:60}", end="\r" if interactive else "\n", flush=True)
    if process.returncode:
        raise Refusal("\n".join(["the build failed:", *(errors[:15] or tail), f"The log is {log}"]))
