"""Converts between the files of patches/, which are git's mails, and commits in the store."""

import hashlib
import re
import tempfile
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from ..common import Refusal, read_text
from .store import Repository, Store

STATUSES = ("Pending", "Submitted", "Backport", "Denied", "Inappropriate")
# What stock does without a patch, worst first: a wrong result or a crash, an error or a loop over
# the samples, or only a slow run.
FAULTS = ("wrong", "missing", "slow")
_ISSUE_LINK = re.compile(r"(Fixes|Part of) #\d+")
# In a commit, this trailer holds the name of its patch file.
_NAME_TRAILER = re.compile(r"^Patch-Name: *(\S+) *\n", re.M)
_TRAILER = re.compile(r"^[A-Z]\w*(-\w+)+:.*\n?", re.M)
_DEPENDS_ON = re.compile(r"^Depends-On:(.*)\n?", re.M)
_REPRODUCER = re.compile(r"^Reproducer:\n((?:[ \t]+.*\n|\n)*)", re.M)


@dataclass(frozen=True)
class Patch:
    name: str
    text: str

    @property
    def file(self) -> str:
        return f"{self.name}.patch"


@dataclass(frozen=True)
class Change:
    """A patch as a commit: the tree after it, and what its mail says."""

    name: str
    tree: str
    message: str
    author: str
    email: str
    date: str

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def reason(self) -> str:
        return _TRAILER.sub("", _REPRODUCER.sub("", self.message.partition("\n")[2])).strip()

    @property
    def reproducer(self) -> str:
        block = _REPRODUCER.search(self.message)
        return textwrap.dedent(block[1]).strip() + "\n" if block else ""

    @property
    def status(self) -> str:
        return " and ".join(re.findall(r"^Upstream-Status: *(\S*)", self.message, re.M))

    @property
    def status_in_full(self) -> str:
        """The status with its reason, as in "Inappropriate [build only]"."""
        return " and ".join(self._trailers("Upstream-Status"))

    @property
    def fault(self) -> str:
        return " and ".join(self._trailers("Stock-Fault")) or "missing"

    @property
    def issue_links(self) -> list[str]:
        return self._trailers("Upstream-Issue")

    def _trailers(self, key: str) -> list[str]:
        return [value.strip() for value in re.findall(rf"^{key}:(.*)", self.message, re.M)]

    @property
    def is_for_upstream(self) -> bool:
        return self.status != "Inappropriate"

    @property
    def prerequisites(self) -> list[str]:
        names = " ".join(_DEPENDS_ON.findall(self.message)).replace(",", " ").split()
        return [name.removesuffix(".patch") for name in names]

    def with_prerequisites(self, names: list[str]) -> "Change":
        if names == self.prerequisites:
            return self
        trailer = f"Depends-On: {', '.join(names)}\n" if names else ""
        return replace(self, message=_DEPENDS_ON.sub("", self.message) + trailer)

    def problems(self) -> list[str]:
        found = []
        if self.status not in STATUSES:
            found.append(f"needs one 'Upstream-Status:' line, with one of {', '.join(STATUSES)}")
        if self.fault not in FAULTS:
            found.append(f"may have one 'Stock-Fault:' line, with one of {', '.join(FAULTS)}")
        if not all(map(_ISSUE_LINK.fullmatch, self.issue_links)):
            found.append("has an 'Upstream-Issue:' line that is not 'Fixes #N' or 'Part of #N'")
        if not self.reason:
            found.append("gives no reason: below the subject, say why the patch exists")
        return [f"patches/{self.name}.patch {problem}" for problem in found]


def _listed(line: str) -> str:
    return line.partition("#")[0].strip()


def listed_files(listing: str) -> list[str]:
    return [name for name in map(_listed, listing.splitlines()) if name]


def _read_patch(path: Path, name: str) -> Patch:
    text = read_text(path)
    # git would silently drop the rest of a line after a NUL.
    if "\0" in text:
        raise Refusal(f"{path} holds a NUL character, so it is not a text file")
    return Patch(name, text.removesuffix("\n") + "\n")


def read_series(folder: Path) -> list[Patch]:
    files = listed_files(read_text(folder / "series"))
    for file in files:
        if files.count(file) > 1:
            raise Refusal(f"{folder / 'series'} lists {file} twice")
        if not file.endswith(".patch") or not (folder / file).is_file():
            raise Refusal(f"{folder / 'series'} lists {file}, but there is no such .patch file")
    return [_read_patch(folder / file, file.removesuffix(".patch")) for file in files]


def unlisted_files(folder: Path, patches: list[Patch]) -> list[str]:
    return sorted({path.name for path in folder.glob("*.patch")} - {p.file for p in patches})


def series_files(folder: Path, old: list[Patch], new: list[Patch]) -> dict[str, str | None]:
    """Returns the files to write so that `folder` holds the new series. None removes a file."""
    files: dict[str, str | None] = {p.file: p.text for p in new}
    if [p.name for p in old] != [p.name for p in new]:
        # A comment stays with the patch that it stands beside or above.
        blocks: dict[str, str] = {}
        pending = ""
        for line in read_text(folder / "series").splitlines():
            pending += line + "\n"
            if file := _listed(line):
                blocks[file], pending = pending, ""
        lines = [blocks.get(p.file, p.file + "\n") for p in new]
        # Comments at the end stay above the patches that are appended.
        end = max((i + 1 for i, p in enumerate(new) if p.file in blocks), default=0)
        files["series"] = "".join([*lines[:end], pending, *lines[end:]])
    return files | dict.fromkeys(sorted({p.file for p in old} - files.keys()))


def series_digest(patches: list[Patch]) -> str:
    return hashlib.sha256("".join(f"{p.name}\0{p.text}\0" for p in patches).encode()).hexdigest()


def last_tree(base: str, changes: list[Change]) -> str:
    return changes[-1].tree if changes else base


def apply(store: Store, base: str, patches: list[Patch]) -> list[Change]:
    """Applies the patches as `git am` would, without a checkout. Context must match exactly."""
    changes = []
    with store.index(base) as index, tempfile.TemporaryDirectory() as folder:
        body, diff = Path(folder) / "body", Path(folder) / "diff"
        for patch in patches:
            info = store.git("mailinfo", "-k", body, diff, stdin=patch.text.lstrip("\n"))
            fields = dict(re.findall(r"^(\w+): (.*)$", info, re.M))
            if missing := {"Author", "Email", "Subject", "Date"} - fields.keys():
                raise Refusal(
                    f"patches/{patch.file} is not a mail as `git format-patch` writes them: "
                    f"it has no {', '.join(sorted(missing))}"
                )
            try:
                index.git("apply", "--cached", "--whitespace=nowarn", diff)
            except Refusal as error:
                raise Refusal(f"patches/{patch.file} does not apply:\n{error}") from None
            subject = re.sub(r"^\[PATCH[^\]]*\] *", "", fields["Subject"])
            message = f"{subject}\n\n{read_text(body).strip()}".strip() + "\n"
            author = fields["Author"], fields["Email"], fields["Date"]
            changes.append(Change(patch.name, index.tree(), message, *author))
    return changes


def commit(
    store: Repository, base: str, changes: list[Change], *, named: bool = False
) -> list[str]:
    commits = [base]
    for change in changes:
        trailer = f"Patch-Name: {change.name}\n" if named else ""
        separator = "\n" if named and "\n\n" not in change.message else ""
        fields = {"NAME": change.author, "EMAIL": change.email, "DATE": change.date}
        who = {f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in fields.items()}
        message = change.message + separator + trailer
        commits.append(store.commit(change.tree, commits[-1], message, **who))
    return commits[1:]


def read_commits(store: Store, base: str, head: str) -> list[Change]:
    if store.git("merge-base", base, head).strip() != base or store.git(
        "rev-list", "--merges", f"{base}..{head}"
    ):
        raise Refusal("the edit tree's commits must form one line on top of the pinned source")
    changes: list[Change] = []
    log = store.git(
        "log", "--reverse", "-z", "--format=%T%n%an%n%ae%n%aD%n%f%n%B", f"{base}..{head}"
    )
    for record in log.split("\0")[:-1]:
        tree, author, email, date, slug, message = record.split("\n", 5)
        names = _NAME_TRAILER.findall(message + "\n")
        name = names[0] if names else slug.lower()
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise Refusal(f"{name!r} cannot name a patch: use letters, digits and hyphens")
        if any(change.name == name for change in changes):
            raise Refusal(f"two commits in the edit tree have the Patch-Name {name}")
        message = _NAME_TRAILER.sub("", message + "\n").strip() + "\n"
        changes.append(Change(name, tree, message, author, email, date))
    return changes


def format_patches(store: Store, base: str, changes: list[Change]) -> list[Patch]:
    """Writes the changes as mails, without blob hashes, which would churn in unedited patches."""
    patches = []
    for change, commit_id in zip(changes, commit(store, base, changes), strict=True):
        mail = store.git(
            "format-patch", "-1", "--stdout", "--zero-commit", "--no-signature", "--no-stat",
            "--no-renames", "--diff-algorithm=histogram", commit_id,
        )  # fmt: skip
        if "\ndiff --git " not in mail:
            raise Refusal(f"the patch {change.name} changes nothing")
        mail = re.sub(r"^index [0-9a-f]+\.\.[0-9a-f]+( \d+)?\n(?=--- )", "", mail, flags=re.M)
        patches.append(Patch(change.name, mail))
    return patches
