"""Keeps patches/, the source folders and the edit tree in step."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..common import Refusal, capture
from . import mails, migration
from .config import Manifest, Pin
from .edit_tree import Synced
from .generated import Generated
from .isolation import Isolation
from .journal import Journal, Update
from .mails import Change, Patch
from .source import import_pin
from .standalone import new_imports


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
        self.manifest = migration.with_current_paths(Manifest.load(root), root)
        self.patches = mails.read_series(self.folder)
        self.digest = mails.series_digest(self.patches)

    @cached_property
    def base(self) -> str:
        return import_pin(self.store, self.pin, self._source, self.cache)

    @cached_property
    def changes(self) -> list[Change]:
        return mails.apply(self.store, self.base, self.patches)

    @property
    def patched(self) -> str:
        return mails.last_tree(self.base, self.changes)

    @cached_property
    def isolation(self) -> Isolation:
        return Isolation(self.store, self.base, self.migrated(self.changes))

    def migrated(self, changes: list[Change]) -> list[Change]:
        return migration.with_current_names(changes, self.manifest.history)

    @cached_property
    def generated(self) -> Generated:
        return Generated(self.root, self.manifest, self.store, self.base)

    def require_exported(self) -> None:
        if stale := self.generated.stale(self.changes):
            raise Refusal(f"patches/ does not match {', '.join(stale)}: run tools/patchset export")

    def edit(self) -> str:
        """Brings the edit tree up to date, unless that would lose work. Says what it holds."""
        if self.tree.exists():
            self.tree.configure()
        if self.tree.has_unexported_work():
            self._refuse_if_diverged()
            return "it holds work that is not exported yet, and was left as it is"
        synced = self._synced(self.base, self.changes, self.patches)
        if self.tree.exists() and self.tree.synced() == synced:
            self.tree.record(synced)
        else:
            self.journal.commit(Update("edit", {}, synced))
        return "one commit per patch, on top of the tag `pin`"

    def export(self) -> list[str]:
        """Returns the files of patches/ that changed."""
        self.tree.refuse_while_moving()
        self.tree.refuse_if_unfinished()
        in_tree = self.tree.has_unexported_work()
        changes = self._changes_of_tree() if in_tree else self._changes_of_patches()
        update = self.plan(self.base, self.migrated(changes))
        self.journal.commit(update)
        return [name.removeprefix("patches/") for name in update.files]

    def plan(self, base: str, changes: list[Change]) -> Update:
        """Returns the update that makes patches/ and the edit tree hold these changes."""
        patches = mails.format_patches(self.store, base, changes)
        unlisted = mails.unlisted_files(self.folder, self.patches)
        if taken := [patch.file for patch in patches if patch.file in unlisted]:
            raise Refusal(f"patches/{min(taken)} is not in the series, and would be overwritten")
        files = mails.series_files(self.folder, self.patches, patches)
        return Update(
            "export",
            self.journal.differences({f"patches/{name}": text for name, text in files.items()}),
            self._synced(base, changes, patches) if self.tree.exists() else None,
            mails.last_tree(base, changes),
        )

    def check(self) -> list[str]:
        """Returns everything that is wrong with patches/."""
        problems = [
            f"patches/{file} is not listed in patches/series"
            for file in mails.unlisted_files(self.folder, self.patches)
        ]
        changes = self.changes
        problems += [problem for change in changes for problem in change.problems()]
        problems += [text for text, is_excused in self._held_back() if not is_excused]
        if incomplete := self.generated.problems(changes):
            return problems + incomplete
        as_applied = mails.format_patches(self.store, self.base, changes)
        fresh = mails.format_patches(self.store, self.base, self.generated.refresh(changes))
        for patch, applied, wanted in zip(self.patches, as_applied, fresh, strict=True):
            if patch != applied:
                why = "applies with an offset, or was written by hand"
            elif patch != wanted:
                why = "has drifted from the source folders"
            else:
                continue
            problems.append(f"patches/{patch.file} {why}: run tools/patchset export")
        return problems

    def warnings(self) -> list[str]:
        """Lists what works, but was written for an earlier release of the series."""
        found = [text for text, is_excused in self._held_back() if is_excused]
        found += [
            f"patches/{old.file} depends on a former name: tools/patchset export replaces it"
            for old, new in zip(self.patches, self.changes, strict=True)
            if new != self.isolation.changes[old.name]
        ]
        imports = new_imports(self.store, self.base, self.patched)
        found += [
            f"a patch imports {old}, which is now {', '.join(new) or 'gone'}"
            for old, new in migration.moved_files(self.manifest, self.root).items()
            if self.manifest.upstream_path(old) in imports
        ]
        return found + [
            f"patches/manifest.toml: the files of {name} are now {', '.join(now) or 'elsewhere'}"
            for name, stored in Manifest.load(self.root).patches.items()
            if stored.files != (now := self.manifest.patches[name].files)
        ]

    def _held_back(self) -> Iterator[tuple[str, bool]]:
        """Describes each patch for upstream that needs a fork-only one, and says if it may."""
        for name, change in self.isolation.changes.items():
            if change.is_for_upstream and (fork_only := self.isolation.fork_only(name)):
                text = f"patches/{name}.patch depends on {fork_only[-1]}, which is not for upstream"
                history = self.manifest.history
                yield text, migration.was_sendable_in_a_release(self.isolation, name, history)

    def _changes_of_patches(self) -> list[Change]:
        changes = self.generated.refresh(self.changes)
        if changes and changes[-1].tree != self.patched:
            edited = self.generated.edited(self._known_trees(), self.patched, changes)
            self._refuse_to_lose(edited, "a hand edit in patches/")
        return changes

    def _known_trees(self) -> list[str]:
        """Returns the trees of the series as last exported here, and as committed.

        A copy of a source file that is in one of them is no hand edit, so export may replace it.
        """
        trees = [self.store.resolve(self.journal.last_export)]
        with suppress(Refusal):
            listed = capture(["git", "show", "HEAD:./series"], cwd=self.folder)
            committed = [
                Patch(file, capture(["git", "show", f"HEAD:./{file}"], cwd=self.folder))
                for file in mails.listed_files(listed)
            ]
            trees += [c.tree for c in mails.apply(self.store, self.base, committed)[-1:]]
        return [tree for tree in trees if tree]

    def _refuse_to_lose(self, edited: list[str], where: str) -> None:
        if edited:
            raise Refusal(
                f"{where} changes the copy of {', '.join(edited)}, which export would overwrite. "
                "Make the same change in the source folder, then export again."
            )

    def _changes_of_tree(self) -> list[Change]:
        self._refuse_if_diverged()
        head = self.tree.fetch()
        changes = self.generated.refresh(mails.read_commits(self.store, self.base, head))
        edited = self.generated.edited([self.tree.synced().head], head, changes)
        self._refuse_to_lose(edited, "the edit tree")
        return changes

    def tree_is_behind(self) -> bool:
        base, _, digest = self.tree.synced()
        return (base, digest) != (self.base, self.digest)

    def _refuse_if_diverged(self) -> None:
        if self.tree_is_behind():
            raise Refusal(
                f"the edit tree {self.tree.path} has unexported work, but patches/ or the pin has "
                "changed since it was made. Keep that work on a branch (git branch saved), go back "
                f"(git reset --hard {self.tree.synced().head[:12]}), run tools/patchset edit, and "
                "cherry-pick from the branch."
            )

    def _synced(self, base: str, changes: list[Change], patches: list[Patch]) -> Synced:
        commits = mails.commit(self.store, base, changes, named=True)
        return Synced(base, [base, *commits][-1], mails.series_digest(patches))
