"""Drives PyTorch's own build in the cache folder."""

import json
import os
import re
import shlex
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path

from ..common import ROOT, Refusal, current_text, read_text, say, write_if_changed
from ..common.venvs import clean_environment
from ..series.config import Pin
from .machine import fast_allocator, host_compiler, nvcc
from .progress import run_logged

# What upstream's build hands from the environment to CMake.
_OPTION_PREFIXES = ("USE_", "BUILD_", "CMAKE_", "TORCH_CUDA_", "CUDA_", "CUDNN_", "BLAS", "ATEN_")
_FLAGS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "DEBUG", "REL_WITH_DEB_INFO")
_GNU = ("g++", "g++-13", "g++-12", "g++-11", "g++-10")
# The generated sources in which our schemas and formulas end up.
_GENERATED_FROM = {
    "native_functions.yaml": ("RegisterCPU", "RegisterCompositeExplicitAutograd", "RegisterMeta"),
    "derivatives.yaml": ("Functions", "VariableType"),
}


def _is_on(value: str) -> bool:
    return value.upper() in ("1", "ON", "TRUE", "YES")


def backend_requirements(pyproject: str | None) -> list[str]:
    """Lists the packages that PyTorch's build backend, such as setuptools, needs."""
    return list(tomllib.loads(pyproject or "").get("build-system", {}).get("requires", []))


def compilers(pin: Pin, own_submodules: bool) -> dict[str, str]:
    """Chooses CC and CXX. A build with CUDA hands CXX to nvcc, so nvcc must accept it."""
    cc, cxx = pin.build.cc, pin.build.cxx
    if own_submodules and _is_on(os.environ.get("USE_CUDA", "1")) and (found := nvcc()):
        chosen = os.environ.get("CXX")
        cxx = host_compiler(found, shlex.split(chosen)[-1:] if chosen else [*_GNU, cxx])
        cc = cxx.replace("g++", "gcc") if cxx in _GNU else cc
    return {"CC": os.environ.get("CC") or cc, "CXX": os.environ.get("CXX") or cxx}


def build_options(pin: Pin, venv: Path, own_submodules: bool) -> dict[str, str]:
    """Returns the build's variables.

    The user's environment overrides our defaults. A tree without submodules overrides both, since
    it cannot build the features that need them.
    """
    defaults = {
        "BLAS": "MKL",
        "BUILD_TEST": "0",
        "USE_STATIC_MKL": "1",
        "USE_PRECOMPILED_HEADERS": "1",
        # Ninja already resumes, and ccache cannot cache what uses a precompiled header.
        "USE_CCACHE": "0",
        "CMAKE_INCLUDE_PATH": str(venv / "include"),
        "CMAKE_LIBRARY_PATH": str(venv / "lib"),
    }
    chosen = compilers(pin, own_submodules)
    if not os.environ.get("CXX") and chosen["CXX"] == pin.build.cxx:
        defaults["LDFLAGS"] = f"-fuse-ld={pin.build.linker} -Wl,--strip-all"
    users = {k: v for k, v in os.environ.items() if k.startswith(_OPTION_PREFIXES) or k in _FLAGS}
    forced = {}
    if not own_submodules:
        if wanted := [k for k in pin.build.off if _is_on(users.get(k, "0"))]:
            raise Refusal(
                f"{', '.join(wanted)} needs PyTorch's submodules: pass a recursive checkout of "
                f"v{pin.version} with --source"
            )
        forced = dict.fromkeys(pin.build.off, "0") | dict.fromkeys(pin.build.on, "1")
        # This build ignores CUDA's variables, so a change in them must not cause a rebuild.
        users = {
            k: v for k, v in users.items() if not k.startswith(("CUDA_", "CUDNN_", "TORCH_CUDA_"))
        }
        forced["CMAKE_PREFIX_PATH"] = str(next(venv.glob("lib/*/site-packages/pybind11")))
    return defaults | users | chosen | forced


class Build:
    """Builds in one folder. The caller holds its lock, and has put the sources in `tree`."""

    def __init__(self, folder: Path, venv: Path, lock: int, jobs: int, version: str) -> None:
        self.folder, self.venv, self.lock, self.jobs = folder, venv, lock, jobs
        self.tree = folder / "pytorch"
        self.env = clean_environment() | {
            **fast_allocator(),
            "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "MAX_JOBS": str(jobs),
            "PYTORCH_BUILD_VERSION": version,
            "PYTORCH_BUILD_NUMBER": "1",
            # Or the build would take the commit of some repository above the cache for torch's.
            "GIT_CEILING_DIRECTORIES": str(folder),
        }
        self.definitions: dict[str, str] = {}
        (folder / "build.log").unlink(missing_ok=True)

    def prepare(self, options: dict[str, str]) -> None:
        # CMake gets a copy, so that several checkouts can share the folder without a rebuild.
        include = self.folder / "adapt_build.cmake"
        write_if_changed(include, read_text(ROOT / "tools/cmake/adapt_build.cmake"))
        self.definitions = options | {"CMAKE_PROJECT_Torch_INCLUDE": str(include)}
        self.env |= self.definitions

    def configure(self) -> None:
        """Runs CMake directly, because `python -m build` cannot stop short of a wheel."""
        self._forget_other_configuration("cmake")
        if not (self.tree / "build/build.ninja").exists():
            say("Configuring")
            site = next(self.venv.glob("lib/*/site-packages"))
            definitions = {"CMAKE_BUILD_TYPE": "Release", **self.definitions} | {
                "Python_EXECUTABLE": self.venv / "bin/python",
                "CMAKE_PREFIX_PATH": f"{site};{self.definitions.get('CMAKE_PREFIX_PATH', '')}",
                "CMAKE_INSTALL_PREFIX": self.tree / "torch",
            }
            settings = [f"-D{name}={value}" for name, value in definitions.items()]
            self._run(self.venv / "bin/cmake", "-GNinja", "-Bbuild", *settings)
        self.compile(["build.ninja"])

    def compile(self, targets: list[str]) -> None:
        self._run(self.venv / "bin/ninja", "-C", "build", f"-j{self.jobs}", *targets)

    def objects_of(self, paths: list[str]) -> list[str]:
        """The object files of these sources, and of the code that is generated from them."""
        stems = tuple(s for p in paths for s in _GENERATED_FROM.get(Path(p).name, ()))
        return [
            output
            for file, output in self._compilations()
            if file in paths
            or (
                (file.startswith("build/aten/src/ATen/") or "/autograd/generated/" in file)
                and Path(file).stem.split("_")[0] in stems
            )
        ]

    def require_compiled(self, paths: list[str]) -> None:
        """Refuses a build that leaves out one of `paths`: it would link, and fail at import."""
        if left_out := sorted(set(paths) - {file for file, _ in self._compilations()}):
            raise Refusal(
                f"PyTorch's build leaves out {', '.join(left_out)}: "
                "see source_lists in patches/manifest.toml"
            )

    def wheel(self) -> Path:
        """Configures, compiles and packages. Returns the backend's own wheel."""
        self._forget_other_configuration("backend")
        out = self.folder / "wheel"
        # setuptools never removes a file from its staging folders.
        for stale in (out, *self.tree.glob("build/lib.*"), *self.tree.glob("build/bdist.*")):
            shutil.rmtree(stale, ignore_errors=True)
        # These are for scikit-build-core. Under setuptools, PyTorch reads the environment.
        settings = ["-Cbuild-dir=build"]
        settings += [f"-Ccmake.define.{name}={value}" for name, value in self.definitions.items()]
        front_end = ["-P", "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
        self._run(self.venv / "bin/python", *front_end, *settings, "--outdir", out)
        return next(out.glob("*.whl"))

    def _forget_other_configuration(self, configurer: str) -> None:
        """Makes CMake run again if the options or the list of sources have changed.

        The object files stay, and Ninja reuses those whose commands come out the same.
        """
        # Upstream globs for sources, and does not notice when one comes or goes.
        sources = sorted(str(p) for p in (self.tree / "aten").rglob("*.c[pu]*"))
        stamp = self.folder / "options.json"
        wanted = json.dumps([configurer, self.definitions, sources], indent=1, sort_keys=True)
        if current_text(stamp) != wanted:
            for name in ("build.ninja", "CMakeCache.txt"):
                (self.tree / "build" / name).unlink(missing_ok=True)
            write_if_changed(stamp, wanted)

    def _compilations(self) -> Iterator[tuple[str, str]]:
        """Yields each source, relative to the tree, with an object file that is made from it."""
        for entry in json.loads((self.tree / "build/compile_commands.json").read_text()):
            file = os.path.relpath(entry["file"], self.tree)
            # CMake 4 gives an absolute path, but Ninja knows the target by its relative one.
            output = os.path.relpath(self.tree / "build" / entry["output"], self.tree / "build")
            # A kernel is compiled once per instruction set, as build/PATH.AVX2.cpp and so on.
            yield re.sub(r"^build/(.*\.cpp)\.\w+\.cpp$", r"\1", file), output

    def _run(self, *command: str | Path) -> None:
        run_logged(command, self.tree, self.env, self.folder / "build.log", self.lock)
