"""pin.toml and patches/manifest.toml."""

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
    #: Kernels. The paragraphs of the front-mode table that name them come with this patch.
    front_mode: list[str] = field(default_factory=list)
    #: The pin has the patch. Its sources stay for the overlay, on releases that do not.
    absorbed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.absorbed, bool):
            raise TypeError("absorbed must be true or false")
        for kind in ("files", "operators", "derivatives", "front_mode"):
            _require_strings(kind, getattr(self, kind))


@dataclass(frozen=True)
class Manifest:
    #: Our folder -> upstream's. A file goes by the innermost one that holds it.
    folders: dict[str, str]
    #: An upstream folder -> the list in build_variables.bzl that names its sources.
    source_lists: dict[str, str]
    patches: dict[str, Contents]
    #: The name that a patch once had -> the patches that it became.
    former_names: dict[str, list[str]]

    @staticmethod
    def load(root: Path) -> "Manifest":
        with parsing_toml(root / "patches/manifest.toml") as data:
            patches = {name: Contents(**entry) for name, entry in data.get("patches", {}).items()}
            former_names = data.get("former_names", {})
            for name, parts in former_names.items():
                _require_strings(f"the former name {name}", parts)
            return Manifest(data["folders"], data.get("source_lists", {}), patches, former_names)

    def is_absorbed(self, name: str) -> bool:
        return name in self.patches and self.patches[name].absorbed

    def is_part(self, name: str) -> bool:
        """Whether a former name points to this patch."""
        return any(name in parts for parts in self.former_names.values())

    def is_former(self, name: str, said_by: str = "") -> bool:
        """One part may keep the name of the whole. A patch that is itself a part means that one."""
        parts = self.former_names.get(name)
        return parts is not None and not (name in parts and self.is_part(said_by))

    def meaning(self, name: str, said_by: str = "") -> list[str]:
        """The patches that a name stands for, on the command line or in a patch's Depends-On."""
        if not self.is_former(name, said_by):
            return [name]
        return [part for part in self.former_names[name] if not self.is_absorbed(part)]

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
