"""Moves the series to another PyTorch. The project's files change only when every patch has.

A JSON file in the edit tree holds the state of the move:
- "onto", "version" and "digest" describe the new PyTorch.
- "from" and "todo" are a checkpoint while git replays patches: a commit, and the picks that are to
  follow it. A run that finds a checkpoint was interrupted, and starts again there.
- "abandoned" names the branch that keeps the user's work, once an abort has begun.
"""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

from ..common import Refusal, read_text, write_if_changed
from . import mails, source
from .generated import Generated
from .journal import Journal, Update
from .merge import contains
from .patchset import Patchset

_HELP = """\
{name} conflicts with the new PyTorch in:
{files}
Mend these files in {tree}, `git add` them there, and run
    tools/patchset rebase --continue
Taking upstream's side everywhere drops the patch. To stay on the old PyTorch, run
    tools/patchset rebase --abort
patches/ and pin.toml are unchanged so far."""

_KEPT = "The edit tree's branch {branch} keeps your work."


def abort_pending(journal: Journal, update: Update) -> Update:
    """Takes back a rebase that was interrupted while it wrote the project's files."""
    assert update.tree
    branch = f"abandoned-{update.tree.head[:8]}"
    journal.tree.git("branch", "--force", branch, update.tree.head)
    report = f"patches/ and pin.toml are as before the rebase. {_KEPT.format(branch=branch)}"
    return journal.reverse(update, report)


class Rebase:
    """Starts, continues or aborts a move. Each of the three returns a report for the user."""

    def __init__(self, patchset: Patchset) -> None:
        self.patchset, self.store, self.tree = patchset, patchset.store, patchset.tree

    def start(self, checkout: Path) -> str:
        patchset = self.patchset
        if self.tree.move_record.exists() and self._is_moving_to(checkout):
            return self.proceed()
        self.tree.refuse_while_moving()
        if self.tree.has_unexported_work():
            raise Refusal(f"the edit tree {self.tree.path} has unexported work: export it first")
        patchset.require_exported()
        files = source.snapshot(self.store, checkout, patchset.cache)
        if not (version := re.match(r"\d+(\.\d+)+", self.store.read(files, "version.txt") or "")):
            raise Refusal(f"{checkout} is not a PyTorch tree: no version.txt names its version")
        digest = source.content_digest(self.store, files, patchset.pin.content_paths)
        onto = source.remember(self.store, files, digest)
        patchset.edit()
        commits = self.tree.git("rev-list", "--reverse", "pin..HEAD").split()
        picks = [
            f"pick {commit}\n"
            for commit, change in zip(commits, patchset.changes, strict=True)
            if not self._is_absorbed(change.name, onto)
        ]
        state = {"onto": onto, "version": version[0], "digest": digest}
        self._record(state | {"from": onto, "todo": "".join(picks)})
        self._replay()
        return self._finish()

    def proceed(self) -> str:
        state = self._state()
        if "abandoned" in state:
            raise Refusal("an abort was interrupted: run tools/patchset rebase --abort again")
        self.tree.configure()
        if self._was_interrupted():
            self._rewind()
            self._replay()
        elif self.tree.is_rebasing():
            self._commit_resolution()
            todo = (self.tree.rebase_folder / "git-rebase-todo").read_text()
            self._record(state | {"from": self.tree.head(), "todo": todo})
            self._rebase("--continue")
        return self._finish()

    def abort(self) -> str:
        state = self._state()
        if "abandoned" not in state:
            if self._was_interrupted():
                self._rewind()
            self._record(state := state | {"abandoned": self.tree.keep("abandoned")})
        else:
            self.tree.set_aside([self.tree.git("rev-parse", f"{state['abandoned']}^").strip()])
        synced = self.tree.synced()
        outcome = "Nothing has changed."
        if synced.series != self.patchset.digest:
            outcome = "patches/ has changed since the rebase began, and is left as it is."
        report = f"{outcome} {_KEPT.format(branch=state['abandoned'])}"
        self.patchset.journal.commit(Update("abort", {}, synced, report=report))
        return report

    def _state(self) -> dict[str, str]:
        if not self.tree.move_record.exists():
            raise Refusal(
                f"no rebase is under way, and the series is on PyTorch {self.patchset.pin.version}:"
                " start one with --onto CHECKOUT"
            )
        return dict(json.loads(self.tree.move_record.read_text()))

    def _record(self, state: dict[str, str]) -> None:
        write_if_changed(self.tree.move_record, json.dumps(state))

    def _drop_checkpoint(self) -> None:
        self._record({k: v for k, v in self._state().items() if k not in ("from", "todo")})

    def _is_moving_to(self, checkout: Path) -> bool:
        """Says whether the move under way is to `checkout`, with no conflict left to mend."""
        if self.tree.is_rebasing() and "todo" not in self._state():
            return False
        files = source.snapshot(self.store, checkout, self.patchset.cache)
        return files == self.store.resolve(f"{self._state()['onto']}^{{tree}}")

    def _stopped_at(self) -> str:
        """Returns the commit at whose conflict git has stopped, or an empty string."""
        file = self.tree.rebase_folder / "stopped-sha"
        return file.read_text().strip() if file.exists() else ""

    def _was_interrupted(self) -> bool:
        """Says whether git was killed after the checkpoint, and not at its end or a conflict."""
        todo, stopped = self._state().get("todo"), self._stopped_at()
        return todo is not None and not (stopped and stopped in todo)

    def _rewind(self) -> None:
        checkpoint = self._state()["from"]
        self.tree.set_aside([checkpoint])
        self.tree.discard("--detach", checkpoint)
        self.tree.git("branch", "--force", "series", self.tree.synced().head)

    def _replay(self) -> None:
        state, todo = self._state(), self.tree.path / ".git/patchset.todo"
        todo.write_text(f"{state['todo']}noop\n")
        self._rebase(
            *("-i", "--empty=drop", "--onto", state["from"], "pin", "series"),
            GIT_SEQUENCE_EDITOR=f"cp {shlex.quote(str(todo))}",
        )

    def _commit_resolution(self) -> None:
        git = self.tree.git
        self._stop_at_conflicts()
        if marked := git("diff", "--cached", "--name-only", "-G^(<{7}|>{7}) ").splitlines():
            raise Refusal(f"conflict markers are left in {', '.join(marked)}")
        if unstaged := git("diff", "--name-only").splitlines():
            raise Refusal(f"`git add` your changes to {', '.join(unstaged)}, or undo them")
        if (stopped := self._stopped_at()) and git("diff", "--cached", "--name-only"):
            git("commit", "--quiet", "--no-verify", "--cleanup=verbatim", "-C", stopped)

    def _is_absorbed(self, name: str, onto: str) -> bool:
        before, after = self.patchset.isolation.step(name)
        return all(
            contains(*(self.store.read(tree, path) for tree in (before, after, onto)))
            for path in self.store.changed_paths(before, after)
        )

    def _rebase(self, *args: str, **env: str) -> None:
        try:
            self.tree.git("-c", "merge.renames=true", "rebase", *args, GIT_EDITOR="true", **env)
        except Refusal:
            if not self._was_interrupted():
                self._stop_at_conflicts()
            raise
        self._drop_checkpoint()

    def _stop_at_conflicts(self) -> None:
        if files := self.tree.git("diff", "--name-only", "--diff-filter=U").splitlines():
            self._drop_checkpoint()
            stopped = self._stopped_at() or "REBASE_HEAD"
            name = self.tree.git("log", "-1", "--format=%B", stopped).split()[-1]
            listed = "\n".join(f"    {file}" for file in files)
            raise Refusal(_HELP.format(name=name, files=listed, tree=self.tree.path))

    def _finish(self) -> str:
        patchset, state = self.patchset, self._state()
        onto = state["onto"]
        self.tree.refuse_if_unfinished()
        if patchset.tree_is_behind():
            raise Refusal("patches/ changed during the rebase: undo that, or use --abort")
        head = self.tree.fetch()
        if self.store.git("rev-list", "--max-parents=0", head).strip() != onto:
            raise Refusal("the edit tree is not on the new PyTorch: use --abort, and start again")
        kept = mails.read_commits(self.store, onto, head)
        dropped = [p.name for p in patchset.patches if p.name not in {c.name for c in kept}]
        manifest = patchset.manifest.with_absorbed(dropped)
        # A former name may stand for a dropped patch, so those take part in the migration.
        absorbed = [patchset.isolation.changes[name] for name in dropped]
        kept = [
            change.with_prerequisites([n for n in change.prerequisites if n not in dropped])
            for change in patchset.migrated(absorbed + kept)[len(absorbed) :]
        ]
        generated = Generated(patchset.root, manifest, self.store, onto)
        changes = generated.refresh(kept)
        if edited := generated.edited([self.tree.synced().head], head, changes):
            raise Refusal(
                f"the rebase changes the copy of {', '.join(edited)}. Make the same change in the "
                "source folder, then run tools/patchset rebase --continue"
            )
        update = patchset.plan(onto, changes)
        moved: dict[str, str | None] = {
            "patches/manifest.toml": self._marked_absorbed(dropped),
            "pin.toml": self._moved_pin(state["version"], state["digest"]),
        }
        report = "".join(f"dropped {name}: upstream has it\n" for name in dropped) + (
            f"{len(changes)} patches and pin.toml have moved. Next: tools/patchset check. "
            "Until [source] in pin.toml names an archive, other machines need --source."
        )
        files = update.files | patchset.journal.differences(moved)
        patchset.journal.commit(replace(update, command="rebase", files=files, report=report))
        return report

    def _marked_absorbed(self, names: list[str]) -> str:
        text = read_text(self.patchset.folder / "manifest.toml")
        for name in names:
            header = rf"""^[ \t]*\[ *patches\.["']?{re.escape(name)}["']? *\].*\n"""
            text = re.sub(header, r"\g<0>absorbed = true\n", text, flags=re.M)
        return text

    def _moved_pin(self, version: str, digest: str) -> str:
        """No archive of the new PyTorch is known, so [source] becomes a comment to fill in."""
        path, pin = self.patchset.root / "pin.toml", self.patchset.pin
        text = read_text(path).replace(pin.content_sha256, digest)
        text = re.sub(r"^([ \t]*version *= *)\S+", rf'\1"{version}"', text, count=1, flags=re.M)
        table = r"^[ \t]*\[ *source *\].*\n(?:(?![ \t]*\[).*\n)*"
        return re.sub(table, lambda m: re.sub(r"(?m)^(?=[^#\n])", "# ", m[0]), text, flags=re.M)
