"""The workflows run what .ci/ holds. Their syntax is actionlint's to check."""

import yaml

from batchrules_tools.ci.nightly import STAGES
from batchrules_tools.common import ROOT


def workflow(name):
    return yaml.load((ROOT / f".github/workflows/{name}.yml").read_text(), yaml.BaseLoader)


def test_every_nightly_stage_has_a_job():
    stages = []
    for job in workflow("nightly")["jobs"].values():
        stages += (
            job["strategy"]["matrix"]["stage"] if "strategy" in job else [job["with"]["stage"]]
        )
        assert ("on-wheel" in job["with"]) == (job.get("needs") == "wheel")
    assert sorted(stages) == sorted(STAGES)


def test_pushes_and_pull_requests_are_checked():
    ci = workflow("ci")
    assert ci["on"].keys() == {"push", "pull_request"}
    assert ci["jobs"]["run"]["steps"][-1] == {"run": ".ci/run"}
