"""tools/check_gpu.sh, as far as it goes without a build."""

import os
import subprocess
import sys

import pytest

from batchrules_tools.ci.gpu import Check
from batchrules_tools.common import ROOT, Refusal


def check_gpu(tmp_path, *args):
    env = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "tools/check_gpu.sh", "--out", tmp_path, "--build", tmp_path / "b", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    done = check_gpu(tmp_path)
    assert done.returncode == 1 and "sees no GPU" in done.stderr


def test_a_stage_alone_reports_what_it_lacks(tmp_path):
    assert check_gpu(tmp_path, "--device", "cpu", "tests").returncode == 1
    report = (tmp_path / "summary.md").read_text()
    assert "on the CPU" in report and "| build | not run" in report
    assert "| tests | failed" in report and "run the stage `build`" in report


@pytest.mark.parametrize("status", [0, 9])
def test_the_sanitizers_verdict_counts_though_the_tests_pass(tmp_path, monkeypatch, status):
    check = Check("cuda", tmp_path, tmp_path)
    for folder in (check.package, tmp_path / "junit"):
        folder.mkdir(parents=True)
    (check.package / "built_for.json").touch()
    report = tmp_path / "junit/sanitizer-tests.xml"
    (stand_in := tmp_path / "compute-sanitizer").write_text(
        '#!/bin/sh\necho "Invalid write" > "$3"\n'
        f"echo '<testsuite><testcase name=\"a\"/></testsuite>' > {report}\n"
        f"exit {status}\n"
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    if status:
        with pytest.raises(Refusal, match="Invalid write"):
            check.sanitizer()
    else:
        assert "1 passed" in check.sanitizer()
