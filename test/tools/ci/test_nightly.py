import os
import subprocess
import sys
from pathlib import Path

import pytest

from batchrules_tools.ci import junit, opacus_tests, upstream_tests
from batchrules_tools.ci.nightly import Nightly
from batchrules_tools.ci.stages import run_stages
from batchrules_tools.ci.upstream_tests import UpstreamTests
from batchrules_tools.common import Refusal


def test_a_failed_stage_fails_the_run_and_only_it_is_repeated(tmp_path):
    calls, broken = [], {"second"}

    def stage(name):
        def run():
            calls.append(name)
            if name in broken:
                raise Refusal("it broke\nlike this")
            return "fine"

        return run

    stages = {name: stage(name) for name in ("first", "second", "third")}
    with pytest.raises(Refusal, match="failed: second"):
        run_stages(stages, [], tmp_path, "key")
    summary = (tmp_path / "summary.md").read_text()
    assert "| second | failed | 0.0 | it broke |" in summary and "like this" in summary
    assert junit.read(tmp_path / "junit/second.xml")[0].result == "failed"
    broken.clear()
    run_stages(stages, [], tmp_path, "key")
    run_stages(stages, ["first"], tmp_path, "key")
    assert calls == ["first", "second", "third", "second", "first"]
    run_stages(stages, ["third"], tmp_path, "other files")
    assert "| first | not run |" in (tmp_path / "summary.md").read_text()


def test_upstream_failures_are_all_listed_and_blamed_rightly(tmp_path):
    def site(name, patched):
        (tmp_path / name).mkdir()
        (tmp_path / name / "test_a.py").write_text(
            "import unittest\n"
            "class Test(unittest.TestCase):\n"
            "    def test_fine(self): pass\n"
            "    def test_old(self): assert False, 'long broken'\n"
            f"    def test_new(self): assert not {patched}\n"
            f"    def test_backend(self): assert not {patched}\n"
            "    @unittest.expectedFailure\n"
            f"    def test_mended(self): assert {patched}\n"
        )
        return upstream_tests.Site(Path(sys.executable), tmp_path / name)

    plan = UpstreamTests({"test_*.py": ""}, {"*::test_backend": "oneDNN"}, [])
    stock = site("stock", False)
    found = upstream_tests.run(plan, site("patched", True), lambda: stock, tmp_path / "out")
    ours, others = "\n".join(found.ours), "\n".join(found.others)
    assert len(found.ours) == 2 and "test_new" in ours and "test_mended" in ours
    assert len(found.others) == 2 and "long broken" in others and "oneDNN" in others


def test_a_failure_that_an_earlier_test_causes_is_listed_and_not_blamed_on_the_patches(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    (tmp_path / "test_a.py").write_text(
        "state = []\ndef test_first(): state.append(1)\ndef test_second(): assert not state\n"
    )
    site = upstream_tests.Site(Path(sys.executable), tmp_path)
    plan = UpstreamTests({"test_a.py": ""}, {}, [])
    found = upstream_tests.run(plan, site, lambda: site, tmp_path / "out")
    (line,) = found.others
    assert not found.ours and "test_second" in line and "run again" in line


def test_a_report_is_reused_only_for_the_same_tests(tmp_path):
    (tmp_path / "test_a.py").write_text("def test_one(): pass\ndef test_two(): pass\n")
    site, report = upstream_tests.Site(Path(sys.executable), tmp_path), tmp_path / "out/a.xml"
    assert [o.name for o in site.run("test_a.py", "one", report)] == ["test_one"]
    (tmp_path / "test_a.py").write_text("def test_two(): assert False\n")
    assert [o.name for o in site.run("test_a.py", "one", report)] == ["test_one"]
    assert [o[:2] for o in site.run("test_a.py", "two", report)] == [("test_two", "failed")]


def test_upstreams_samples_are_seeded_as_they_are_without_our_plugin(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import inspect, torch\n"
        "from torch.testing._internal import common_utils as utils\n"
        "def draws():\n"
        "    samples = (torch.rand(()).item() for _ in range(2))\n"
        "    return list(utils.TrackedInputIter(samples, 'sample'))\n"
        "class Test(utils.TestCase):\n"
        "    def test_draws(self):\n"
        "        assert utils.inspect is not inspect\n"
        "        assert utils.extract_test_fn().__qualname__ == 'Test.test_draws'\n"
        "        ours, utils.inspect = draws(), inspect\n"
        "        assert ours == draws()\n"
    )
    site = upstream_tests.Site(Path(sys.executable), tmp_path)
    (outcome,) = site.run("test_a.py", "", tmp_path / "out/a.xml")
    assert outcome.result == "passed", outcome.reason


def test_only_the_failures_that_stock_does_not_share_in_opacus_are_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(opacus_tests, "SAMPLE", ["a_test.py"])
    (tmp_path / "opacus/tests").mkdir(parents=True)
    (tmp_path / "opacus/tests/a_test.py").write_text(
        "import sys, pytest\n"
        "on_overlay = 'torch_batchrules' in sys.modules\n"
        "def test_fine(): pass\n"
        "def test_old(): assert False, 'long broken'\n"
        "def test_new(): assert not on_overlay\n"
        "@pytest.mark.skipif(on_overlay, reason='lost')\n"
        "def test_lost(): pass\n"
    )
    stock, overlay = (
        opacus_tests.run_sample(Path(sys.executable), tmp_path, tmp_path / "a.xml", on_overlay=on)
        for on in (False, True)
    )
    (new, lost), (old,) = opacus_tests.compare(stock, overlay)
    assert "test_new" in new and "test_lost" in lost and "long broken" in old
    with pytest.raises(Refusal, match="comparison is empty"):
        opacus_tests.compare([], overlay)
    (tmp_path / "opacus/tests/a_test.py").write_text("import a_missing_package\n")
    with pytest.raises(Refusal, match="could not import"):
        opacus_tests.run_sample(
            Path(sys.executable), tmp_path, tmp_path / "a.xml", on_overlay=False
        )


@pytest.mark.parametrize("stage,option", [("fuzz", "--fuzz-seeds"), ("device", "--pretend-device")])
def test_a_stage_on_the_overlay_lists_its_failed_tests(stage, option, tmp_path, monkeypatch):
    def run_pytest(command, **_):
        assert "--wheel" not in command and any(word.startswith(option) for word in command)
        report = Path(command[-1].removeprefix("--junitxml="))
        junit.write(report, "test_a", [junit.Outcome("test_one", "failed", "how to repeat it")])
        return subprocess.CompletedProcess(command, 1)

    monkeypatch.setattr(subprocess, "run", run_pytest)
    with pytest.raises(Refusal, match="`test_one`: how to repeat it"):
        getattr(Nightly(tmp_path, None, None), stage)()
