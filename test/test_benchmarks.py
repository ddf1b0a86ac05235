"""The benchmarks' checks, failures and tables. No test here depends on a measured time."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from benchmarks.jobs import command, report
from benchmarks.measure import Failure, Worker, relative_error


def test_a_contestant_that_crashes_fails_the_run_and_loses_no_other_result(tmp_path):
    record = tmp_path / "jobs.json"
    options = ["--scale=0.02", "--rounds=1", "--threads=1", "--beside=opacus", f"--json={record}"]
    options.append(f"--wheel-python={shutil.which('false')}")
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "jobs", "L3", "S3", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "error: wheel on S3" in done.stderr, done.stderr
    assert "| Job | Eager | Wheel, eager |" in done.stdout and done.stdout.count("| crashes |") == 2
    results = json.loads(record.read_text())["results"]
    assert list(results) == ["L3", "S3"]
    for reports in results.values():
        assert len(reports["overlay"]["ms"]) == 1 and reports["overlay"]["relative_error"] < 1e-4


def test_a_worker_that_does_not_answer_is_killed():
    with ExitStack() as stack:
        worker = Worker(stack, [shutil.which("sleep"), "600"], {}, limit_seconds=0.01)
        with pytest.raises(Failure, match="no answer"):
            worker.ask("seconds", 0)
        assert worker.process.poll() is not None


@pytest.mark.parametrize("found", [[[1e6, 0], [1, 0.1]], [[1e6, 0], [1, np.nan]], [[1e6, 0]]])
def test_one_wrong_or_missing_sample_makes_a_result_wrong(found):
    want = np.array([[1e6, 0], [1, 0]])
    assert relative_error(want, want, 1e-3) == 0
    with pytest.raises(Failure) as failure:
        relative_error(np.array(found), want, 1e-3)
    assert failure.value.report["absent"] == "wrong"


@pytest.mark.parametrize(
    "contestant,absent,fails",
    [
        ("overlay", "raises", True),
        ("compiled", "wrong", True),
        ("loop", "times out", True),
        ("compiled", "raises", False),
        ("loop", "not installed", False),
        ("opacus", "raises", False),
    ],
)
def test_which_failures_fail_the_run(contestant, absent, fails):
    assert command.is_our_fault(contestant, {"absent": absent, "error": "why"}) == fails


def test_a_table_shows_the_fastest_rival_and_explains_each_gap():
    missing = {"absent": "not installed", "error": "no JAX"}
    results = {
        "L1": {
            "overlay": {"ms": [6.0, 5.0]},
            "compiled": {"ms": [2.5], "compile_seconds": 16.2},
            "jax": missing,
            "folx": {"ms": [70.0], "compile_seconds": 1.0},
            "sparse-folx": {"ms": [3.0], "compile_seconds": 2.0},
        },
        "L2": {
            "overlay": {"ms": [86.4]},
            "compiled": {"absent": "raises", "error": "old"},
            "jax": missing,
            "folx": {"ms": [0.061], "compile_seconds": 4.0},
        },
    }
    assert report.tables("Setting.", results).splitlines()[-7:] == [
        "| Job | Eager | Compiled | folx or asdex | Seconds to compile: ours / folx or asdex |",
        "| --- | --- | --- | --- | --- |",
        "| Laplacian of a Slater determinant, 16 particles | 5.0 | 2.5 | 3.0 | 16 / 2.0 |",
        "| Laplacian of a FermiNet-like network, 16 particles | 86 | raises | 0.061 | - / 4.0 |",
        "",
        "- JAX, in every job: not installed (`no JAX`)",
        '- ours compiled, in "Laplacian of a FermiNet-like network, 16 particles": raises (`old`)',
    ]


@pytest.mark.parametrize("bad", ["Z", "--scale=0", "--scale=nan", "--limit=-1", "--plot=a.gif"])
def test_bad_arguments_are_refused_before_anything_runs(bad, capsys):
    with pytest.raises(SystemExit):
        command.parse_arguments([bad])
    assert "error: " in capsys.readouterr().err
