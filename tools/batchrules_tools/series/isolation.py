"""A patch with its prerequisites and without the rest of the series, as a PR would have it."""

from dataclasses import replace
from itertools import takewhile

from ..common import Refusal
from .config import Manifest
from .mails import Change
from .merge import Conflict, merge
from .store import Repository, Store


def replay(
    store: Store, before: str, after: str, target: Repository, onto: str, *, by_line: bool = False
) -> str:
    """Merges the step between two of the store's trees into a tree of `target`."""
    files, conflicts = {}, []
    for path in store.changed_paths(before, after):
        base, theirs = store.read(before, path), store.read(after, path)
        try:
            files[path] = merge(path, base, target.read(onto, path), theirs, by_line=by_line)
        except Conflict:
            conflicts.append(path)
    if conflicts:
        raise Conflict(", ".join(conflicts))
    with target.index(onto) as index:
        index.update(files, store.modes(after, list(files)))
        return index.tree()


class Isolation:
    def __init__(self, store: Store, base: str, changes: list[Change], manifest: Manifest) -> None:
        self.store, self.base, self.manifest = store, base, manifest
        self.changes = {change.name: change for change in changes}
        self._before = dict(zip(self.changes, [base, *(c.tree for c in changes)], strict=False))
        self._trees: dict[tuple[str, ...], str] = {(): base}

    def prerequisites(self, name: str) -> list[str]:
        """What the patch's Depends-On means. A former name gives those parts that come earlier."""
        earlier, found = list(takewhile(name.__ne__, self.changes)), []
        for_upstream = self.changes[name].is_for_upstream
        for said in self.changes[name].prerequisites:
            meant = self.manifest.meaning(said, name)
            parts = [part for part in meant if part in earlier]
            if meant and not parts:
                raise Refusal(f"patches/{name}.patch depends on {said}, which is no earlier patch")
            usable = [p for p in parts if self.changes[p].is_for_upstream or not for_upstream]
            if parts and not usable:
                raise Refusal(f"patches/{name}.patch depends on {said}, which is not for upstream")
            found += usable
        return found

    def needs(self, *names: str) -> list[str]:
        """The patches with their prerequisites, direct or not, in the order of the series."""
        needed = set(names)
        for name in reversed(self.changes):
            if name in needed:
                needed.update(self.prerequisites(name))
        return [name for name in self.changes if name in needed]

    def stack(self, *patches: str) -> list[Change]:
        """What `needs` names, applied to the pin alone."""
        names = tuple(self.needs(*patches))
        return [
            replace(self.changes[other], tree=self._tree(names[: i + 1]))
            for i, other in enumerate(names)
        ]

    def step(self, name: str) -> tuple[str, str]:
        """The pin with the patch's prerequisites, and that with the patch."""
        names = tuple(self.needs(name))
        return self._tree(names[:-1]), self._tree(names)

    def _tree(self, names: tuple[str, ...]) -> str:
        if names not in self._trees:
            last, onto = names[-1], self._tree(names[:-1])
            step = self._before[last], self.changes[last].tree
            try:
                self._trees[names] = replay(self.store, *step, self.store, onto, by_line=True)
            except Conflict as files:
                raise Refusal(
                    f"patches/{last}.patch changes lines of {files} that come from a patch "
                    "which its Depends-On does not name"
                ) from None
        return self._trees[names]
