"""Reads pin.toml and patches/manifest.toml."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..common import Refusal, parsing_toml


def _require_strings(key: str, value: object) -> None:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{key} must be a list of strings")


@dataclass(frozen=True)
class Archive:
    pool: str
    sha256: str
    into: str = ""
    member: str = "*"
    #: Its name in Debian's snapshot archive. The download is still verified by `sha256`.
    sha1: str = ""


@dataclass(frozen=True)
class BuildRecipe:
    cc: str
    cxx: str
    linker: str
    apt: list[str]
    pip: list[str]
    pip_without_dependencies: list[str]
    empty_folders: list[str]
    off: list[str]
    on: list[str]


@dataclass(frozen=True)
class Pin:
    version: str
    content_paths: list[str]
    content_sha256: str
    #: None for a PyTorch that can only be had with --source.
    source: Archive | None
    submodules: list[Archive]
    build: BuildRecipe
    torchvision: Archive | None = None

    @staticmethod
    def load(root: Path) -> "Pin":
        with parsing_toml(root / "pin.toml") as data:
            return Pin(
                data["version"],
                data["content"]["paths"],
                data["content"]["sha256"],
                Archive(**data["source"]) if "source" in data else None,
                [Archive(**entry) for entry in data.get("submodules", [])],
                BuildRecipe(**data["build"]),
                Archive(**data["torchvision"]) if "torchvision" in data else None,
            )


@dataclass(frozen=True)
class Contents:
    """What one patch takes from the source folders."""

    files: list[str] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)
    derivatives: list[str] = field(default_factory=list)
    #: Names of kernels. The paragraphs of BatchRulesFrontMode.* that use them join this patch.
    front_mode: list[str] = field(default_factory=list)
    #: The pin already has the patch. Its sources stay, since the overlay needs them on older torch.
    absorbed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.absorbed, bool):
            raise TypeError("absorbed must be true or false")
        for kind in ("files", "operators", "derivatives", "front_mode"):
            _require_strings(kind, getattr(self, kind))


@dataclass(frozen=True)
class History:
    #: The name that a patch once had -> the patches that it became.
    former_names: dict[str, list[str]]
    #: The path that a source file once had -> the files that it became.
    former_paths: dict[str, list[str]]
    #: The patches that were Pending in a release, and are now fork only.
    formerly_pending: list[str]


@dataclass(frozen=True)
class Manifest:
    #: Our folder -> upstream's. A file goes by the innermost one that holds it.
    folders: dict[str, str]
    #: An upstream folder -> the list in build_variables.bzl that names its sources.
    source_lists: dict[str, str]
    patches: dict[str, Contents]
    #: What has changed since our releases. Only `migration` reads this.
    history: History

    @staticmethod
    def load(root: Path) -> "Manifest":
        with parsing_toml(root / "patches/manifest.toml") as data:
            patches = {name: Contents(**entry) for name, entry in data.get("patches", {}).items()}
            history = History(
                data.get("former_names", {}),
                data.get("former_paths", {}),
                data.get("formerly_pending", []),
            )
            for table in (history.former_names, history.former_paths):
                for old, new in table.items():
                    _require_strings(f"what {old} became", new)
            _require_strings("formerly_pending", history.formerly_pending)
            return Manifest(data["folders"], data.get("source_lists", {}), patches, history)

    def with_absorbed(self, names: list[str]) -> "Manifest":
        marked = {n: replace(self.patches.get(n, Contents()), absorbed=True) for n in names}
        return replace(self, patches=self.patches | marked)

    def upstream_path(self, file: str) -> str:
        for folder in map(str, Path(file).parents):
            if folder in self.folders:
                return self.folders[folder] + file.removeprefix(folder)
        raise Refusal(f"patches/manifest.toml: {file} is in none of its [folders]")

    def upstream_files(self) -> list[str]:
        return [self.upstream_path(f) for entry in self.patches.values() for f in entry.files]
