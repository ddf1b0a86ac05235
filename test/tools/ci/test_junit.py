"""A run of pytest that is incomplete, or that tests nothing, is no success."""

import sys
from pathlib import Path

import pytest

from batchrules_tools.ci import junit, upstream_tests
from batchrules_tools.common import Refusal


@pytest.mark.parametrize(
    "body,complaint", [("skip()", "no test passed"), ("exit('x', 0)", "in the middle of a test")]
)
def test_an_exit_status_of_zero_is_not_enough(tmp_path, body, complaint):
    (file := tmp_path / "test_a.py").write_text(f"import pytest\ndef test_a(): pytest.{body}\n")
    command = [sys.executable, "-m", "pytest", file]
    with pytest.raises(Refusal, match=complaint):
        junit.summarize_run(command, tmp_path / "a.xml", {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


def test_a_truncated_report_is_refused(tmp_path):
    (report := tmp_path / "a.xml").write_text("<testsuites><te")
    with pytest.raises(Refusal, match="did not finish writing"):
        junit.read(report)


def test_a_run_that_xdist_gives_up_leaves_no_report(tmp_path, monkeypatch):
    monkeypatch.setattr(junit, "cores", lambda: 1)
    crashes = "".join(f"def test_{i}(): os._exit(3)\n" for i in range(6))
    (tmp_path / "test_a.py").write_text(f"import os\n{crashes}")
    args = ["-p", "xdist.plugin", "-p", "pytest_timeout"]
    report, env = tmp_path / "a.xml", {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with pytest.raises(Refusal, match="gave up after 5 crashes"):
        junit.run_in_workers(Path(sys.executable), args, tmp_path, report, env)
    assert not report.exists()


def test_keywords_must_select_some_of_upstreams_tests(tmp_path, monkeypatch):
    monkeypatch.setattr(junit, "run_in_workers", lambda *args: [])
    (tmp_path / "test_a.py").touch()
    plan = upstream_tests.UpstreamTests({"test_*.py": "typo"}, {}, [])
    site = upstream_tests.Site(Path(sys.executable), tmp_path)
    with pytest.raises(Refusal, match="matches the keywords 'typo'"):
        upstream_tests.run(plan, site, lambda: site, tmp_path)
