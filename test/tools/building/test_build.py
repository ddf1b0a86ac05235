"""The build's refusals and its handling of trees. CI and the smoke test cover the compiling."""

import json
import os
import re
import shutil
import subprocess
import threading

import pytest

from batchrules_tools.building import machine, progress, wheel
from batchrules_tools.building.build import Build, build_options
from batchrules_tools.common import ROOT, Refusal, debian, locked
from batchrules_tools.series import source
from batchrules_tools.series.config import Pin
from batchrules_tools.series.store import Store


def refusal(project, *args, **env):
    said = project.tool("build_patched.sh", *args, fails=True, **env)
    assert not (project.root / "dist").exists()
    assert not (project.cache / "build").exists()
    return said


def test_a_wrong_hash(project):
    shutil.rmtree(project.cache)
    with project.archive.open("ab") as archive:
        archive.write(b"tampered")
    assert re.search("has SHA-256 .* but pin.toml says", refusal(project))
    assert not list(project.cache.rglob("*.tar.gz"))


def test_a_mirror_without_the_source(project):
    shutil.rmtree(project.cache)
    project.archive.unlink()
    assert "cannot download" in refusal(project)


def test_a_patch_that_does_not_apply(project):
    project.replace("patches/mend-a.patch", "-line 15", "-line fifteen")
    assert "mend-a.patch does not apply" in refusal(project)


def test_patches_that_are_older_than_the_sources(project):
    project.replace("aten_native/New.cpp", "fresh", "fresher")
    assert "aten_native/New.cpp: run tools/patchset export" in refusal(project)


def test_a_missing_compiler(project):
    assert "no-such-c++ was not found" in refusal(project, CXX="no-such-c++")


def test_an_output_folder_that_is_a_file(project):
    assert "not a folder" in refusal(project, "--out", project.archive)


def test_a_source_that_the_build_leaves_out(tmp_path):
    build = Build(tmp_path, tmp_path, lock=0, jobs=1, version="1")
    compiled = {"aten/A.cpp": "a.o", "build/aten/cpu/K.cpp.AVX2.cpp": "k.o", "aten/Z.cpp": "z.o"}
    commands = [{"file": str(build.tree / file), "output": o} for file, o in compiled.items()]
    (build.tree / "build").mkdir(parents=True)
    (build.tree / "build/compile_commands.json").write_text(json.dumps(commands))
    ours = ["aten/A.cpp", "aten/cpu/K.cpp"]
    build.require_compiled(ours)
    assert build.objects_of(ours) == ["a.o", "k.o"]
    with pytest.raises(Refusal, match=r"leaves out torch/F\.cpp:"):
        build.require_compiled([*ours, "torch/F.cpp"])


def test_too_little_disk(tmp_path):
    with pytest.raises(Refusal, match="too little disk space"):
        machine.require_disk(tmp_path / "not/there/yet", 1e9)


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="not Debian")
def test_without_root_the_install_command_is_printed(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Refusal, match=r"sudo apt-get install .* no-such-package$"):
        debian.install_packages(["dpkg", "no-such-package"])


@pytest.mark.parametrize("form", ["folder", "checkout", "archive"])
def test_a_users_source_is_verified_and_left_alone(project, form):
    path = project.archive if form == "archive" else project.upstream
    (project.upstream / "aten/.gitignore").write_text("*.o\n")
    if form == "checkout":
        project.git(path, "init", "--quiet")
        project.commit(path, "Upstream")
        (path / "aten/built.o").touch()

    def state():
        return {p: p.stat().st_mtime_ns for p in [path, *project.upstream.rglob("*")]}

    before = state()
    found = re.search(r"content has SHA-256 (\w+)", refusal(project, "--source", path))[1]
    project.replace("pin.toml", Pin.load(project.root).content_sha256, found)
    pin, store = Pin.load(project.root), Store(project.cache / "store.git")
    commit = source.import_pin(store, pin, path, project.cache)
    assert store.read(commit, "version.txt") == "2.6.0a0\n"
    assert found == source.content_digest(
        store, source.import_archive(store, pin.source, project.cache), pin.content_paths
    )
    assert state() == before

    if form != "archive":
        (path / "aten/native/A.cpp").write_text("changed\n")
        assert "is not an unmodified PyTorch 2.6.0" in refusal(project, "--source", path)


def test_a_checkouts_submodules_come_along(project):
    inner = project.folder / "fmt"
    for repository in (inner, project.upstream):
        repository.mkdir(exist_ok=True)
        (repository / "CMakeLists.txt").write_text("project(x)\n")
        project.git(repository, "init", "--quiet")
        project.commit(repository, "Start")
    project.git(
        project.upstream,
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "--quiet",
        "add",
        inner,
        "third_party/fmt",
    )
    store = Store(project.cache / "store.git")
    tree = store.snapshot(project.upstream, source._files(project.upstream))
    assert store.read(tree, "third_party/fmt/CMakeLists.txt") == "project(x)\n"


@pytest.fixture
def picky_nvcc(monkeypatch, tmp_path):
    """It accepts g++ alone."""
    nvcc = tmp_path / "nvcc"
    nvcc.write_text('#!/bin/sh\n[ "$2" = g++ ] || { echo "unsupported compiler" >&2; exit 1; }\n')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDACXX", str(nvcc))
    for name in ("CC", "CXX", "USE_CUDA", "LDFLAGS"):
        monkeypatch.delenv(name, raising=False)


def test_a_cuda_build_takes_a_compiler_that_nvcc_accepts(picky_nvcc, monkeypatch, tmp_path):
    pin = Pin.load(ROOT)
    options = build_options(pin, tmp_path, own_submodules=True)
    assert (options["CC"], options["CXX"]) == ("gcc", "g++") and "LDFLAGS" not in options
    monkeypatch.setenv("USE_CUDA", "0")
    assert build_options(pin, tmp_path, own_submodules=True)["CXX"] == pin.build.cxx
    monkeypatch.setenv("USE_CUDA", "1")
    monkeypatch.setenv("CXX", "c++")
    with pytest.raises(Refusal, match=r"(?s)accepts none of c\+\+.*unsupported compiler"):
        build_options(pin, tmp_path, own_submodules=True)


def test_upstreams_options_pass_only_with_submodules(picky_nvcc, monkeypatch, tmp_path):
    monkeypatch.setenv("USE_CUDA", "1")
    options = build_options(Pin.load(ROOT), tmp_path, own_submodules=True)
    assert options["USE_CUDA"] == "1" and "USE_MKLDNN" not in options
    with pytest.raises(Refusal, match="USE_CUDA needs PyTorch's submodules"):
        build_options(Pin.load(ROOT), tmp_path, own_submodules=False)


def test_checking_out_again_touches_only_what_differs(tmp_path):
    store, folder = Store(tmp_path / "store.git"), tmp_path / "tree"

    def check_out(**files):
        with store.index() as index:
            index.update(files)
            store.check_out(index.tree(), folder)

    check_out(same="1", changed="1", damaged="1", gone="1")
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    (folder / "damaged").write_text("half a fi")
    (folder / "built.o").write_text("object")
    (tmp_path / "tree.index.lock").touch()  # as a killed run leaves it
    check_out(same="1", changed="2", damaged="1")
    contents = {path.name: path.read_text() for path in folder.iterdir()}
    assert contents == {"same": "1", "changed": "2", "damaged": "1", "built.o": "object"}
    assert (folder / "same").stat().st_mtime == 1


def test_a_second_run_waits_for_the_compilers_of_a_killed_one(tmp_path):
    entered = threading.Event()

    def second_run():
        with locked(tmp_path / "build"):
            entered.set()

    with locked(tmp_path / "build") as lock:
        orphan = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock])
    thread = threading.Thread(target=second_run)
    thread.start()
    assert not entered.wait(0.2)
    orphan.communicate()
    thread.join()
    assert entered.is_set()


def test_a_failed_step_shows_the_compilers_error(tmp_path):
    script = "echo '[1/2] fine'; echo 'a.cpp:1: error: no such thing'; seq 100; exit 1"
    with locked(tmp_path / "x") as lock, pytest.raises(Refusal, match="error: no such thing"):
        progress.run_logged(["sh", "-c", script], tmp_path, os.environ, tmp_path / "log", lock)
    assert "[1/2] fine" in (tmp_path / "log").read_text()


def test_time_left():
    assert progress.status_line(100, 400, 600) == "100/400 steps, 10 min so far, about 30 min left"


def test_a_failed_copy_leaves_no_partial_wheel(tmp_path, monkeypatch):
    def disk_full(_, target):
        target.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", disk_full)
    with pytest.raises(OSError, match="No space"):
        wheel.publish(tmp_path / "torch.whl", tmp_path / "dist", {})
    assert not list((tmp_path / "dist").iterdir())


@pytest.mark.parametrize("chosen", ["LD_PRELOAD", "MALLOC_CONF"])
def test_the_users_own_allocator_stays(monkeypatch, chosen):
    monkeypatch.setattr(machine.ctypes.util, "find_library", lambda name: f"lib{name}.so")
    monkeypatch.setattr(machine.os, "environ", {})
    assert machine.fast_allocator()["LD_PRELOAD"] == "libjemalloc.so"
    machine.os.environ[chosen] = "mine"
    assert machine.fast_allocator() == {}
