"""A write-ahead log, so that a kill cannot leave patches/, pin.toml and the edit tree at odds.

The whole update is saved to a note first. A run that finds such a note finishes the update.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..common import Refusal, current_text, say, write_if_changed
from .edit_tree import EditTree, Synced
from .store import Store


@dataclass(frozen=True)
class Update:
    #: "edit", "export", "rebase" or "abort"
    command: str
    #: A path in the project -> its text before and after. None stands for no file.
    files: dict[str, tuple[str | None, str | None]]
    #: What the edit tree is to hold; None if there is none.
    tree: Synced | None
    #: The tree of the whole series, unless its copies of the sources may hold hand edits.
    exported: str | None = None
    #: The message for the user when the update is done.
    report: str = ""
    #: The edit tree's HEAD and its record, as the update found them.
    found: tuple[str, Synced] | None = None

    @property
    def ends_rebase(self) -> bool:
        return self.command in ("rebase", "abort")


class Journal:
    def __init__(self, root: Path, cache: Path) -> None:
        self.root, self.store = root, Store(cache / "store.git")
        checkout = hashlib.sha256(bytes(root)).hexdigest()[:8]
        self.last_export = f"refs/exports/{checkout}"
        self.tree = EditTree(cache / "edit" / f"{root.name}-{checkout}", self.store)
        self._note = cache / "journal" / f"{root.name}-{checkout}.json"

    def differences(self, files: dict[str, str | None]) -> dict[str, tuple[str | None, str | None]]:
        pairs = {name: (current_text(self.root / name), text) for name, text in files.items()}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def pending(self) -> Update | None:
        if not self._note.exists():
            return None
        fields = json.loads(self._note.read_text())
        tree, found = fields.pop("tree"), fields.pop("found")
        return Update(
            tree=tree and Synced(*tree), found=found and (found[0], Synced(*found[1])), **fields
        )

    def commit(self, update: Update) -> None:
        if self.tree.exists():
            update = replace(update, found=(self.tree.head(), self.tree.synced()))
        self._write_down(update)
        self._carry_out(update, reset_tree=True)

    def resume(self, update: Update) -> None:
        """Finishes an interrupted update, without losing what the user has written since."""
        for name, texts in update.files.items():
            if current_text(self.root / name) not in (*texts, None):
                raise Refusal(
                    f"{name} has changed since tools/patchset was interrupted while writing it. "
                    "Move it away and run the command again, then make your change anew"
                )
        say(f"Finishing the {update.command} that was interrupted")
        if not (update.tree and update.found):
            self._carry_out(update, reset_tree=not self.tree.exists())
        elif not update.ends_rebase and self.tree.has_reached(update.tree):
            self.tree.record(update.tree)
            self._carry_out(update, reset_tree=False)
        else:
            self.tree.set_aside([update.found[0], update.tree.head])
            self._carry_out(update, reset_tree=True)

    def reverse(self, update: Update, report: str) -> Update:
        """Replaces a rebase's pending update by one that undoes it, and returns that."""
        assert update.tree and update.found
        files = {name: (after, before) for name, (before, after) in update.files.items()}
        old = update.found[1]
        found = self.tree.head(), old
        undoing = Update("abort", files, old, f"{old.head}^{{tree}}", report, found)
        self._write_down(undoing)
        return undoing

    def _write_down(self, update: Update) -> None:
        write_if_changed(self._note, json.dumps(asdict(update)))

    def _carry_out(self, update: Update, *, reset_tree: bool) -> None:
        for name, (_, text) in update.files.items():
            write_if_changed(self.root / name, text)
        if update.exported:
            self.store.set_ref(self.last_export, update.exported)
        if update.tree and reset_tree:
            self.tree.reset(update.tree)
        if update.ends_rebase:
            self.tree.move_record.unlink(missing_ok=True)
        self._note.unlink()
