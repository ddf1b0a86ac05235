"""Opens the patches and manifest rows that users stored with an earlier release of the series.

The manifest's tables of former names and paths say what has changed since. The other modules see
only today's names.
"""

from dataclasses import replace
from pathlib import Path

from .config import History, Manifest
from .isolation import Isolation
from .mails import Change


def moved_files(manifest: Manifest, root: Path) -> dict[str, list[str]]:
    """Returns the former paths, but for any that the user has given to a file of their own."""
    former = manifest.history.former_paths
    return {old: new for old, new in former.items() if not (root / old).exists()}


def with_current_paths(manifest: Manifest, root: Path) -> Manifest:
    """Replaces each source file that has moved by the files that it became.

    A file that another row of the manifest already lists stays with that row.
    """
    listed = {file for contents in manifest.patches.values() for file in contents.files}
    moved = moved_files(manifest, root)
    patches = {}
    for name, contents in manifest.patches.items():
        files = []
        for file in contents.files:
            if file in moved:
                files += [new for new in moved[file] if new not in listed]
                listed.update(files)
            else:
                files.append(file)
        patches[name] = replace(contents, files=files)
    return replace(manifest, patches=patches)


def with_current_names(changes: list[Change], history: History) -> list[Change]:
    """Replaces each former name in a Depends-On line by the earlier patches that it became."""
    parts = {part for names in history.former_names.values() for part in names}
    migrated: list[Change] = []
    for change in changes:
        # A patch for upstream takes no fork-only part, unless the name has no others.
        sendable = [c for c in migrated if c.is_for_upstream or not change.is_for_upstream]
        names = []
        for name in change.prerequisites:
            became = history.former_names.get(name, [])
            # One part may keep the name of the whole. A patch that came out of a split already
            # uses today's names, so in its Depends-On that name means the one part.
            means_one_part = name in became and change.name in parts
            # A user may have given a retired name to a patch of their own.
            means_users_patch = name not in became and any(c.name == name for c in migrated)
            if means_one_part or means_users_patch:
                became = []
            names += (
                [c.name for c in sendable if c.name in became]
                or [c.name for c in migrated if c.name in became]
                or [name]
            )
        migrated.append(change.with_prerequisites(list(dict.fromkeys(names))))
    return migrated


def was_sendable_in_a_release(isolation: Isolation, name: str, history: History) -> bool:
    """Says whether this is a user's patch whose fork-only prerequisites were Pending in a release.

    Users keep their patches after all of ours.
    """
    names, formerly_pending = list(isolation.changes), set(history.formerly_pending)
    is_after_ours = formerly_pending.isdisjoint(names[names.index(name) :])
    # Only the fork-only patches that a patch for upstream names directly must have been Pending.
    # What a fork-only patch needs in turn may be newer than any release.
    needed = [isolation.changes[n] for n in isolation.needs(name)]
    named = {n for change in needed if change.is_for_upstream for n in change.prerequisites}
    return is_after_ours and named.intersection(isolation.fork_only(name)) <= formerly_pending
