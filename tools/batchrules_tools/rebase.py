"""Moves the series to another PyTorch. The project's files change only when every patch has."""

import json
import re
import shlex
from pathlib import Path

from . import series, source
from .common import Refusal, read_text, write_if_changed
from .generated import Generated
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


class Rebase:
    def __init__(self, patchset: Patchset) -> None:
        self.patchset, self.store, self.tree = patchset, patchset.store, patchset.tree

    def start(self, checkout: Path) -> list[str]:
        """Returns the patches that upstream has absorbed."""
        patchset = self.patchset
        self.tree.refuse_while_moving()
        if self.tree.exists() and (self.tree.unfinished() or self.tree.has_new_commits()):
            raise Refusal(f"the edit tree {self.tree.path} has unexported work: export it first")
        if stale := patchset.generated.stale(patchset.changes):
            raise Refusal(f"patches/ does not match {', '.join(stale)}: run tools/patchset export")
        files = source.snapshot(self.store, checkout, patchset.cache)
        if not (version := re.match(r"\d+(\.\d+)+", self.store.read(files, "version.txt") or "")):
            raise Refusal(f"{checkout} is not a PyTorch tree: no version.txt names its version")
        digest = source.content_digest(self.store, files, patchset.pin.content_paths)
        onto = source.remember(self.store, files, digest)
        patchset.edit()
        commits = self.tree.git("rev-list", "--reverse", "pin..HEAD").split()
        todo = self.tree.path / ".git/patchset.todo"
        picks = [
            f"pick {commit}\n"
            for commit, change in zip(commits, patchset.changes, strict=True)
            if not self._is_absorbed(change.name, onto)
        ]
        todo.write_text("".join(picks) or "noop\n")
        state = {"onto": onto, "version": version[0], "digest": digest}
        write_if_changed(self.tree.move_record, json.dumps(state))
        editor = f"cp {shlex.quote(str(todo))}"
        self._rebase("-i", "--empty=drop", "--onto", onto, "pin", GIT_SEQUENCE_EDITOR=editor)
        return self._finish()

    def proceed(self) -> list[str]:
        self._state()
        if self.tree.is_rebasing():
            self._stop_at_conflicts()
            marked = self.tree.git("diff", "--cached", "--name-only", "-G^(<{7}|>{7}) ")
            if marked:
                raise Refusal(f"conflict markers are left in {', '.join(marked.splitlines())}")
            self._rebase("--continue")
        return self._finish()

    def abort(self) -> str:
        """Returns a branch of the edit tree that keeps what had been resolved."""
        self._state()
        git = self.tree.git
        git("add", "--all")
        work = git(
            "commit-tree", git("write-tree").strip(), "-p", "HEAD", "-m", "Unfinished"
        ).strip()
        branch = f"abandoned-{work[:8]}"
        git("branch", "--force", branch, work)
        if self.tree.is_rebasing():
            git("rebase", "--abort")
        git("checkout", "--quiet", "--force", "-B", "series", self.tree.synced("head"))
        self.tree.move_record.unlink()
        return branch

    def _state(self) -> dict[str, str]:
        if not self.tree.move_record.exists():
            raise Refusal("no rebase is under way: start one with --onto CHECKOUT")
        return dict(json.loads(self.tree.move_record.read_text()))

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
            self._stop_at_conflicts()
            raise

    def _stop_at_conflicts(self) -> None:
        if files := self.tree.git("diff", "--name-only", "--diff-filter=U").splitlines():
            name = self.tree.git("log", "-1", "--format=%B", "REBASE_HEAD").split()[-1]
            listed = "\n".join(f"    {file}" for file in files)
            raise Refusal(_HELP.format(name=name, files=listed, tree=self.tree.path))

    def _finish(self) -> list[str]:
        patchset, state = self.patchset, self._state()
        onto = state["onto"]
        if problem := self.tree.unfinished():
            raise Refusal(
                f"the edit tree {self.tree.path} has {problem}: commit or undo that first"
            )
        if patchset.tree_is_behind():
            raise Refusal("patches/ changed during the rebase: undo that, or use --abort")
        head = self.tree.fetch()
        if self.store.git("rev-list", "--max-parents=0", head).strip() != onto:
            raise Refusal("the edit tree is not on the new PyTorch: use --abort, and start again")
        kept = series.read_commits(self.store, onto, head)
        dropped = [p.name for p in patchset.patches if p.name not in {c.name for c in kept}]
        kept = [change.without_prerequisites(dropped) for change in kept]
        manifest = patchset.manifest.with_absorbed(dropped)
        generated = Generated(patchset.root, manifest, self.store, onto)
        changes = generated.refresh(kept)
        wanted = changes[-1].tree if changes else onto
        if edited := generated.edited([self.tree.synced("head")], head, wanted):
            raise Refusal(
                f"the rebase changes the copy of {', '.join(edited)}. Make the same change in the "
                "source folder, then run tools/patchset rebase --continue"
            )
        patchset.save(onto, changes)
        self._mark_absorbed(dropped)
        self._move_pin(state["version"], state["digest"])
        self.tree.move_record.unlink()
        return dropped

    def _mark_absorbed(self, names: list[str]) -> None:
        path = self.patchset.folder / "manifest.toml"
        text = read_text(path)
        for name in names:
            header = rf"""^[ \t]*\[ *patches\.["']?{re.escape(name)}["']? *\].*\n"""
            text = re.sub(header, r"\g<0>absorbed = true\n", text, flags=re.M)
        write_if_changed(path, text)

    def _move_pin(self, version: str, digest: str) -> None:
        """No archive of the new PyTorch is known, so [source] becomes a comment to fill in."""
        path, pin = self.patchset.root / "pin.toml", self.patchset.pin
        text = read_text(path).replace(pin.content_sha256, digest)
        text = re.sub(r"^([ \t]*version *= *)\S+", rf'\1"{version}"', text, count=1, flags=re.M)
        table = r"^[ \t]*\[ *source *\].*\n(?:(?![ \t]*\[).*\n)*"
        text = re.sub(table, lambda m: re.sub(r"(?m)^(?=[^#\n])", "# ", m[0]), text, flags=re.M)
        write_if_changed(path, text)
