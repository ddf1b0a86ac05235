"""A patch with its prerequisites and without the rest of the series, as a PR would have it."""

from dataclasses import replace

from .common import Refusal
from .merge import Conflict, merge
from .series import Change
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

    def needs(self, name: str) -> list[str]:
        """The patch's prerequisites, direct or not, and itself, in the order of the series."""
        names = list(self.changes)
        if name not in names:
            raise Refusal(f"the series has no patch named {name}: see tools/patchset list")
        needed = {name}
        for other in self.changes[name].prerequisites:
            if other not in names[: names.index(name)]:
                raise Refusal(f"patches/{name}.patch depends on {other}, which is no earlier patch")
            if self.changes[name].is_for_upstream and not self.changes[other].is_for_upstream:
                raise Refusal(f"patches/{name}.patch depends on {other}, which is not for upstream")
            needed.update(self.needs(other))
        return [other for other in names if other in needed]

    def stack(self, name: str) -> list[Change]:
        """What `needs` names, applied to the pin alone."""
        names = tuple(self.needs(name))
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
