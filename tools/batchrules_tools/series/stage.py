"""Turns a patch into branches and descriptions, ready to be upstream PRs. Nothing is pushed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..common import Refusal, capture, say, write_if_changed
from . import mails
from .description import describe
from .isolation import Isolation, replay
from .mails import Change
from .merge import Conflict
from .store import Repository

# Upstream's limits: the lines that a PR adds and removes, and the open PRs of a stack.
MOST_LINES, MOST_IN_A_STACK = 2000, 9


class PullRequest(NamedTuple):
    branch: str
    commit: str
    file: Path
    description: str


def require_sendable(isolation: Isolation, name: str) -> None:
    if name not in isolation.changes:
        raise Refusal(f"the series has no patch named {name}: see tools/patchset list")
    if fork_only := isolation.fork_only(name):
        last = isolation.changes[fork_only[-1]]
        subject = f"{name} is" if last.name == name else f"{name} depends on {last.name}, which is"
        raise Refusal(f"{subject} not for upstream: {last.status_in_full}")


def _stager(checkout: Path) -> dict[str, str]:
    """Returns the checkout's user.name and user.email, as fields of a Change."""
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
    ask = ["git", "-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT"]
    try:
        name, _, rest = capture(ask, cwd=checkout, env=env).partition(" <")
    except Refusal:
        say("git has no user.name and user.email for you. Set them and stage again before sending")
        return {}
    return {"author": name, "email": rest.partition(">")[0]}


class Staging:
    """Commits a patch and its prerequisites on top of `start`, and leaves files and HEAD alone."""

    def __init__(self, isolation: Isolation, name: str, checkout: Path, start: str) -> None:
        self.isolation, self.name, self.checkout = isolation, name, checkout
        self.target = Repository.of_checkout(checkout)
        if not (head := self.target.resolve(start)):
            raise Refusal(f"{checkout} has no commit yet")
        self.start = head
        #: The patches that the checkout lacks, each with its commit.
        self.commits: dict[str, str] = {}
        before, stager = isolation.base, _stager(checkout)
        for change in isolation.stack(name):
            tree = self._replay(before, change, head)
            if tree != self.target.resolve(f"{head}^{{tree}}"):
                message = f"{change.subject}\n\n{change.reason}\n"
                staged = replace(change, tree=tree, message=message, **stager)
                [head] = mails.commit(self.target, head, [staged])
                self.commits[change.name] = head
            before = change.tree

    def pull_requests(self, file: Path) -> list[PullRequest]:
        """Plans one PR, or a stack with one per patch if that would exceed upstream's limit."""
        name = self.name
        if name not in self.commits:
            raise Refusal(f"{self.checkout} already has everything that {name} changes")
        branch, head = f"batchrules/{name}", self.commits[name]
        if self._size(self.start, head) <= MOST_LINES:
            return [PullRequest(branch, head, file, describe(self.isolation, name))]
        stack, below = [], list[Change]()
        for number, (patch, commit) in enumerate(self.commits.items(), 1):
            if (size := self._size(f"{commit}^", commit)) > MOST_LINES:
                say(f"{patch} alone changes {size} lines. Upstream takes {MOST_LINES}: split it")
            step, text = f"{number:02}-{patch}", describe(self.isolation, patch, below)
            beside = file.with_name(f"{file.stem}.{step}.md")
            stack.append(PullRequest(f"batchrules-stack/{name}/{step}", commit, beside, text))
            below.append(self.isolation.changes[patch])
        return [*stack[:-1], stack[-1]._replace(branch=branch, file=file)]

    def save(self, requests: list[PullRequest]) -> None:
        """Writes all branches and descriptions, or none if one would overwrite other content."""
        for request in requests:
            if request.file.exists() and request.file.read_bytes() != request.description.encode():
                raise Refusal(f"{request.file} holds another text: move it away, or pass --out")
        for branch, commit, *_ in requests:
            if self.target.resolve(f"refs/heads/{branch}") not in (None, commit):
                raise Refusal(
                    f"{self.checkout} already has another branch {branch}: "
                    "rename or delete it, and stage again"
                )
        for branch, commit, file, description in requests:
            if not self.target.resolve(f"refs/heads/{branch}"):
                self.target.git("branch", branch, commit)
            write_if_changed(file, description)

    def _size(self, old: str, new: str) -> int:
        return self.target.difference(old, new).lines

    def _replay(self, before: str, change: Change, head: str) -> str:
        try:
            return replay(self.isolation.store, before, change.tree, self.target, head)
        except Conflict as files:
            raise Refusal(
                f"{change.name} conflicts with {self.checkout} in {files}. Move the series there "
                "first, with tools/patchset rebase --onto"
            ) from None
