"""Keeps patches/, the source folders and the edit tree in step."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from . import series
from .common import Refusal, capture
from .config import Manifest, Pin
from .edit_tree import Synced
from .generated import Generated
from .isolation import Isolation
from .journal import Journal, Update
from .source import import_pin


class Patchset:
    def __init__(self, root: Path, cache: Path, source: Path | None = None) -> None:
        self.root, self.cache, self._source = root, cache, source
        self.folder = root / "patches"
        self.journal = Journal(root, cache)
        self.store, self.tree = self.journal.store, self.journal.tree
        if (update := self.journal.pending()) and update.files:
            command = "rebase --continue" if update.ends_rebase else "export"
            raise Refusal(f"patches/ is half written: run tools/patchset {command}")
        self.pin = Pin.load(root)
        self.manifest = Manifest.load(root)
        self.patches = series.read_series(self.folder)

    @cached_property
    def base(self) -> str:
        return import_pin(self.store, self.pin, self._source, self.cache)

    @cached_property
    def changes(self) -> list[series.Change]:
        return series.apply(self.store, self.base, self.patches)

    @cached_property
    def isolation(self) -> Isolation:
        return Isolation(self.store, self.base, self.changes, self.manifest)

    @cached_property
    def generated(self) -> Generated:
        return Generated(self.root, self.manifest, self.store, self.base)

    def edit(self) -> str:
        """Brings the edit tree up to date, unless that would lose work. Says what it holds."""
        if self.tree.exists() and (self.tree.unfinished() or self.tree.has_new_commits()):
            if self.tree_is_behind():
                raise self._diverged()
            return "it holds work that is not exported yet, and was left as it is"
        synced = self._synced(self.base, self.changes, self.patches)
        if self.tree.exists() and self.tree.synced() == synced:
            self.tree.configure()
            self.tree.record(synced)
        else:
            self.journal.commit(Update("edit", {}, synced))
        return "one commit per patch, on top of the tag `pin`"

    def export(self) -> list[str]:
        """Returns the files of patches/ that changed."""
        self.tree.refuse_while_moving()
        if self.tree.exists() and (state := self.tree.unfinished()):
            raise Refusal(f"the edit tree {self.tree.path} has {state}: commit or undo that first")
        if self.tree.exists() and self.tree.has_new_commits():
            changes = self._changes_of_tree()
        else:
            changes = self._changes_of_patches()
        update = self.plan(self.base, changes)
        self.journal.commit(update)
        return [name.removeprefix("patches/") for name in update.files]

    def plan(self, base: str, changes: list[series.Change]) -> Update:
        """The update that makes patches/ and the edit tree hold these changes."""
        patches = series.format_patches(self.store, base, changes)
        if taken := set(series.unlisted_files(self.folder, self.patches)) & {
            p.file for p in patches
        }:
            raise Refusal(f"patches/{min(taken)} is not in the series, and would be overwritten")
        files = series.series_files(self.folder, self.patches, patches)
        return Update(
            "export",
            self.journal.differences({f"patches/{name}": text for name, text in files.items()}),
            self._synced(base, changes, patches) if self.tree.exists() else None,
            changes[-1].tree if changes else base,
        )

    def check(self) -> list[str]:
        """Returns everything that is wrong with patches/."""
        problems = [
            f"patches/{file} is not listed in patches/series"
            for file in series.unlisted_files(self.folder, self.patches)
        ]
        changes = self.changes
        problems += [problem for change in changes for problem in change.problems()]
        problems += [
            f"patches/manifest.toml: the former name {name} points to {part}, which is no patch"
            for name, parts in self.manifest.former_names.items()
            for part in parts or ["nothing"]
            if part not in self.isolation.changes and not self.manifest.is_absorbed(part)
        ]
        if incomplete := self.generated.problems(changes):
            return problems + incomplete
        as_applied = series.format_patches(self.store, self.base, changes)
        fresh = series.format_patches(self.store, self.base, self.generated.refresh(changes))
        for patch, applied, wanted in zip(self.patches, as_applied, fresh, strict=True):
            if patch != applied:
                why = "applies with an offset, or was written by hand"
            elif patch != wanted:
                why = "has drifted from the source folders"
            else:
                continue
            problems.append(f"patches/{patch.file} {why}: run tools/patchset export")
        return problems

    def _changes_of_patches(self) -> list[series.Change]:
        applied = self.changes
        changes = self.generated.refresh(applied)
        if changes and applied[-1].tree != changes[-1].tree:
            edited = self.generated.edited(self._known_trees(), applied[-1].tree, changes[-1].tree)
            self._refuse_to_lose(edited, "a hand edit in patches/")
        return changes

    def _known_trees(self) -> list[str]:
        """The series as last exported here, and as committed. Its copies of sources may go."""
        trees = [self.store.resolve(self.journal.last_export)]
        with suppress(Refusal):
            listed = capture(["git", "show", "HEAD:./series"], cwd=self.folder)
            committed = [
                series.Patch(file, capture(["git", "show", f"HEAD:./{file}"], cwd=self.folder))
                for file in series.listed_files(listed)
            ]
            trees += [c.tree for c in series.apply(self.store, self.base, committed)[-1:]]
        return [tree for tree in trees if tree]

    def _refuse_to_lose(self, edited: list[str], where: str) -> None:
        if edited:
            raise Refusal(
                f"{where} changes the copy of {', '.join(edited)}, which export would overwrite. "
                "Make the same change in the source folder, then export again."
            )

    def _changes_of_tree(self) -> list[series.Change]:
        if self.tree_is_behind():
            raise self._diverged()
        head = self.tree.fetch()
        changes = self.generated.refresh(series.read_commits(self.store, self.base, head))
        wanted = changes[-1].tree if changes else self.base
        edited = self.generated.edited([self.tree.synced().head], head, wanted)
        self._refuse_to_lose(edited, "the edit tree")
        return changes

    def tree_is_behind(self) -> bool:
        base, _, digest = self.tree.synced()
        return (base, digest) != (self.base, series.series_digest(self.patches))

    def _diverged(self) -> Refusal:
        return Refusal(
            f"the edit tree {self.tree.path} has unexported work, but patches/ or the pin has "
            "changed since it was made. Keep that work on a branch (git branch saved), go back "
            f"(git reset --hard {self.tree.synced().head[:12]}), run tools/patchset edit, and "
            "cherry-pick from the branch."
        )

    def _synced(
        self, base: str, changes: list[series.Change], patches: list[series.Patch]
    ) -> Synced:
        commits = series.commit(self.store, base, changes, named=True)
        return Synced(base, [base, *commits][-1], series.series_digest(patches))
