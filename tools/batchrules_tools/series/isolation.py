"""Applies a patch with its prerequisites and without the rest of the series, as in a PR."""

from dataclasses import replace

from ..common import Refusal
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
    def __init__(self, store: Store, base: str, changes: list[Change]) -> None:
        self.store, self.base = store, base
        self.changes = {change.name: change for change in changes}
        self._before = dict(zip(self.changes, [base, *(c.tree for c in changes)], strict=False))
        self._trees: dict[tuple[str, ...], str] = {(): base}

    def needs(self, patch: str) -> list[str]:
        """Lists the patch and its prerequisites, direct or not, in the order of the series."""
        needed, earlier = {patch}, set(self.changes)
        for name, change in reversed(self.changes.items()):
            earlier.remove(name)
            if name in needed:
                if unknown := [other for other in change.prerequisites if other not in earlier]:
                    raise Refusal(
                        f"patches/{name}.patch depends on {unknown[0]}, which is no earlier patch"
                    )
                needed.update(change.prerequisites)
        return [name for name in self.changes if name in needed]

    def fork_only(self, name: str) -> list[str]:
        """Lists what keeps a patch from being sent: itself or prerequisites, if Inappropriate."""
        return [other for other in self.needs(name) if not self.changes[other].is_for_upstream]

    def stack(self, name: str) -> list[Change]:
        """Applies the patches that `needs` lists to the pin, without the others."""
        names = tuple(self.needs(name))
        return [
            replace(self.changes[other], tree=self._tree(names[: i + 1]))
            for i, other in enumerate(names)
        ]

    def step(self, name: str) -> tuple[str, str]:
        """Returns two trees: the pin with the patch's prerequisites, and that with the patch."""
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
