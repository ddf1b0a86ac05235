"""A tiny project goes the wheel's way: through the front end, and the repair."""

import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from batchrules_tools.building import portable
from batchrules_tools.building.build import Build, backend_requirements
from batchrules_tools.common import ROOT, locked
from batchrules_tools.series.config import Pin

VENV = Path(sys.prefix)
# As upstream's main is: no setup.py, and scikit-build-core.
PYPROJECT = """
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "torch"
version = "1"
"""
CMAKE = """
cmake_minimum_required(VERSION 3.20)
project(Toy C)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_library(toy SHARED aten/toy.c)
target_compile_definitions(toy PRIVATE ANSWER=${USE_ANSWER})
target_link_libraries(toy PRIVATE -l:libgomp.so.1)
install(TARGETS toy DESTINATION torch)
"""
SOURCE = """
int omp_get_num_threads(void);
int answer(void) { return ANSWER * omp_get_num_threads(); }
"""


@pytest.fixture
def build(tmp_path):
    with locked(tmp_path / "lock") as lock:
        build = Build(tmp_path, VENV, lock, jobs=1, version="1")
        (build.tree / "aten").mkdir(parents=True)
        files = {"pyproject.toml": PYPROJECT, "CMakeLists.txt": CMAKE, "aten/toy.c": SOURCE}
        for name, text in files.items():
            (build.tree / name).write_text(text)
        build.prepare({"USE_ANSWER": "42"})
        yield build


def answer_of(wheel, folder):
    shutil.unpack_archive(wheel, folder, "zip")
    script = f"import ctypes; print(ctypes.CDLL({str(folder / 'torch/libtoy.so')!r}).answer())"
    return int(subprocess.check_output([sys.executable, "-c", script]))


def test_a_tree_without_setup_py_is_built(build, tmp_path):
    assert backend_requirements(PYPROJECT) == ["scikit-build-core"]
    build.configure()
    build.compile(build.objects_of(["aten/toy.c"]))
    assert answer_of(build.wheel(), tmp_path / "first") == 42
    build.require_compiled(["aten/toy.c"])
    build.prepare({"USE_ANSWER": "7"})
    assert answer_of(build.wheel(), tmp_path / "second") == 7


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="not Debian")
def test_the_wheel_carries_its_libraries_their_licences_and_a_glibc_tag(build, tmp_path):
    recipe = replace(Pin.load(ROOT).build, apt=["libc6-dev"], pip_without_dependencies=["pytest"])
    wheel = portable.repair(build.wheel(), VENV, recipe)
    assert re.search(r"manylinux_2_\d+_", wheel.name) and "-linux_" not in wheel.name
    assert answer_of(wheel, tmp_path / "site") == 42
    assert portable.foreign_libraries(tmp_path / "site", "torch") == {}
    with zipfile.ZipFile(wheel) as archive:
        texts = {name.partition("/licenses/bundled/")[2] for name in archive.namelist()}
    want = {"libgomp1/copyright", "libc6-dev/copyright", "common-licenses/GPL", "pytest/LICENSE"}
    assert want <= texts
