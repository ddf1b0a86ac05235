"""Errors, files, locks and subprocesses."""

import fcntl
import glob
import hashlib
import os
import shlex
import signal
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
Command = Sequence[str | Path]
_held_locks: set[int] = set()


class Refusal(Exception):
    """An error that the user can mend. The commands print it without a traceback."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def cache_folder() -> Path:
    if folder := os.environ.get("TORCH_BATCHRULES_CACHE"):
        return Path(folder).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch-batchrules"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def read_text(path: Path) -> str:
    """Reads a file that people edit, and drops any byte-order mark and CRLF line ends."""
    try:
        return path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except FileNotFoundError:
        raise Refusal(f"{path} does not exist") from None
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


@contextmanager
def parsing_toml(path: Path) -> Iterator[dict[str, Any]]:
    try:
        yield tomllib.loads(read_text(path))
    except KeyError as error:
        raise Refusal(f"{path}: {error} is missing") from None
    except (tomllib.TOMLDecodeError, TypeError, AttributeError) as error:
        raise Refusal(f"{path}: {error}") from None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def current_text(path: Path) -> str | None:
    """Returns a file's exact text, or None if it does not exist."""
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else None


def partial_file(path: Path) -> Path:
    """Returns a temporary name to write `path` under, and removes those of killed runs."""
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        if not Path("/proc", left.suffixes[-2][1:]).exists():
            left.unlink(missing_ok=True)
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


def write_if_changed(path: Path, text: str | None) -> bool:
    """Replaces the file in one step, so that an interruption leaves the old one or the new.

    A `text` of None removes the file. Returns whether anything has changed.
    """
    partial = partial_file(path)
    if text == current_text(path):
        return False
    if text is None:
        path.unlink()
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(text.encode(errors="surrogateescape"))
        partial.replace(path)
    return True


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Locks `path` against other runs. A child that inherits the descriptor holds the lock too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(path.name + ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another run to finish with {path}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        _held_locks.add(lock.fileno())
        try:
            yield lock.fileno()
        finally:
            _held_locks.remove(lock.fileno())


def capture(
    command: Command,
    *,
    stdin: str = "",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Returns a command's output, byte for byte. If it fails, refuses with what it said.

    The command shares our locks, so that the next run waits for it if only we are killed.
    """
    done = subprocess.run(
        command,
        input=stdin.encode(errors="surrogateescape"),
        capture_output=True,
        cwd=cwd,
        env=env,
        pass_fds=tuple(_held_locks),
    )
    # Callers take a Refusal for an answer, such as "no such file", so a kill must not raise one.
    if done.returncode == -signal.SIGKILL:
        raise ChildProcessError(f"{shlex.join(map(str, command))} was killed")
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise Refusal(said or f"{shlex.join(map(str, command))} exited with {done.returncode}")
    return done.stdout.decode(errors="surrogateescape")


def run(command: Command, *, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> None:
    """Runs a command with its output on the terminal."""
    if status := subprocess.run(command, cwd=cwd, env=env).returncode:
        raise Refusal(f"{shlex.join(map(str, command))} exited with {status}")
