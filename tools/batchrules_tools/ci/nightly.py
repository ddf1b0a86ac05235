"""The stages of the nightly run. Each returns its part of the summary, or refuses."""

import json
import re
import tempfile
from contextlib import ExitStack
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..common import ROOT, Refusal, cache_folder, capture, run, sha256_of, write_if_changed
from ..common.venvs import STOCK_TORCH, clean_environment, stock_venv
from ..series import allow_list, drift
from ..series.patchset import Patchset
from . import environments, junit, opacus_tests, schemas, upstream_tests
from .upstream_tests import UpstreamTests

NEWEST_TORCH = "2.16.0"
CUDA_TORCH = "2.14.1"
#: The seeds for test/fuzz, as FIRST:END.
FUZZ_SEEDS = "0:3000"
STAGES = (
    "wheel",
    "suite",
    "gate",
    "libraries",
    "opacus",
    "fuzz",
    "device",
    "upstream",
    "schemas",
    "drift",
    "cuda",
    "benchmarks",
    "jobs",
)


def _bullets(lines: list[str]) -> str:
    return "".join(f"\n- {line}" for line in lines)


class Nightly:
    def __init__(self, out: Path, wheel: Path | None, source: Path | None) -> None:
        self.out, self.given_wheel, self.source = out, wheel, source

    @cached_property
    def patchset(self) -> Patchset:
        return Patchset(ROOT, cache_folder(), self.source)

    def wheel_file(self) -> Path:
        if self.given_wheel:
            return self.given_wheel
        for wheel in self.out.glob(f"torch-*.s{self.patchset.digest[:8]}-*.whl"):
            return wheel
        raise Refusal("there is no wheel of this series: run the stage `wheel`, or pass --wheel")

    def tests_of(self, name: str) -> Path:
        """Checks out PyTorch's test/ alone, since its torch/ would hide the installed torch."""
        tree = self.patchset.base if name == "stock" else self.patchset.patched
        folder = cache_folder() / "upstream-tests" / name / "test"
        self.patchset.store.check_out(f"{tree}:test", folder)
        return folder

    def wheel(self) -> str:
        if not self.given_wheel:
            source = ["--source", str(self.source)] if self.source else []
            run([ROOT / "tools/build_patched.sh", "--out", self.out, *source])
        return f"`{self.wheel_file().name}`, SHA-256 {sha256_of(self.wheel_file())[:16]}"

    def run_tests(self, stage: str, *options: str, on_wheel: bool = True) -> str:
        wheel = ["--wheel", str(self.wheel_file())] if on_wheel else []
        command = [str(ROOT / "tools/test.sh"), *wheel, *options]
        return junit.summarize_run(command, self.out / f"junit/{stage}-tests.xml")

    def suite(self) -> str:
        return self.run_tests("suite", "--ignore=test/gate")

    def gate(self) -> str:
        return self.run_tests("gate", "test/gate", "--whole-gate")

    def libraries(self) -> str:
        """Tests the overlay, since the libraries' releases need a newer torch than the pin."""
        return self.run_tests("libraries", "--libraries", on_wheel=False)

    def opacus(self) -> str:
        with environments.overlay(STOCK_TORCH) as venv, tempfile.TemporaryDirectory() as folder:
            python, source = venv / "bin/python", opacus_tests.fetch(venv, Path(folder))
            stock, overlay = (
                opacus_tests.run_sample(
                    python, source, self.out / f"junit/opacus-{name}.xml", on_overlay=on_overlay
                )
                for name, on_overlay in [("stock", False), ("overlay", True)]
            )
        ours, others = opacus_tests.compare(stock, overlay)
        summary = f"{source.name}: {junit.counts(overlay)}; on stock {junit.counts(stock)}\n"
        summary += _bullets([f"**Ours:** {line}" for line in ours] + others)
        if ours:
            raise Refusal(summary)
        return summary

    def fuzz(self) -> str:
        """Each failure's message starts with the command that repeats it."""
        options = ["test/fuzz", f"--fuzz-seeds={FUZZ_SEEDS}", "-n", "auto"]
        return self.run_tests("fuzz", *options, on_wheel=False)

    def device(self) -> str:
        options = ["--pretend-device", "test/families", "test/transforms"]
        return self.run_tests("device", *options, on_wheel=False)

    def upstream(self) -> str:
        wheel = self.wheel_file()
        with environments.patched(wheel) as venv, ExitStack() as stack:

            @cache
            def stock() -> upstream_tests.Site:
                venv = stack.enter_context(stock_venv(self.patchset.pin.version))
                return upstream_tests.Site(venv / "bin/python", self.tests_of("stock"))

            patched = upstream_tests.Site(venv / "bin/python", self.tests_of("patched"))
            reports = self.out / "junit" / f"upstream-{sha256_of(wheel)[:8]}"
            found = upstream_tests.run(UpstreamTests.load(ROOT), patched, stock, reports)
        summary = junit.counts([o for outcomes in found.outcomes.values() for o in outcomes])
        summary += f" in {len(found.outcomes)} files; {len(found.ours)} because of the patches\n"
        summary += _bullets([f"**Ours:** {line}" for line in found.ours] + found.others)
        if found.ours:
            raise Refusal(summary)
        return summary

    def schemas(self) -> str:
        tests = self.tests_of("patched").parent
        with stock_venv(self.patchset.pin.version) as venv:
            dumped = schemas.dump(venv / "bin/python", tests / schemas.DUMPER)
        stock = schemas.without(dumped, UpstreamTests.load(ROOT).lacking_operators)
        ours, checker = schemas.released(), tests / schemas.CHECKER
        with environments.patched(self.wheel_file()) as venv:
            found = [
                schemas.broken(venv / "bin/python", checker, stock),
                schemas.broken_releases(venv / "bin/python", checker, ours),
            ]
            if broken := "\n".join(filter(None, found)):
                raise Refusal(f"these schemas have changed incompatibly:\n\n```\n{broken}\n```")
        warnings = allow_list.expiring(self.patchset.patches, date.today())
        return (
            f"{len(stock)} stock schemas and {len(ours)} of our last release are compatible; "
            f"{len(dumped) - len(stock)} belong to backends that the wheel lacks\n"
            + _bullets([f"**Warning:** {warning}" for warning in warnings])
        )

    def drift(self) -> str:
        with stock_venv(NEWEST_TORCH) as venv:
            version, verdicts = drift.verdicts(self.patchset.isolation, venv / "bin/python")
        moved = [v for v in verdicts if v.verdict != "still needed"]
        summary = f"on torch {version}, {len(verdicts) - len(moved)} patches are still needed\n"
        return summary + _bullets([f"{v.patch}: {v.verdict} ({v.evidence})" for v in moved])

    def cuda(self) -> str:
        with environments.cuda_overlay(CUDA_TORCH, "80;90") as venv:
            said = capture([venv / "bin/python", "-m", "torch_batchrules"], env=clean_environment())
        if not re.search(r"^CUDA: +fused kernels$", said, re.M):
            raise Refusal(f"the overlay for torch {CUDA_TORCH} was built without its CUDA kernels")
        return f"compiled for sm_80 and sm_90, linked and imported on torch {CUDA_TORCH}; not run"

    def time(self, stage: str, *arguments: str) -> Any:
        """Runs benchmarks/run.sh with the wheel among the contestants, and returns its results."""
        record, plot = self.out / f"{stage}.json", self.out / f"{stage}.png"
        options = ["--wheel", str(self.wheel_file()), "--json", str(record), "--plot", str(plot)]
        tables = capture([ROOT / "benchmarks/run.sh", *arguments, *options])
        write_if_changed(self.out / f"{stage}.md", tables)
        return json.loads(record.read_text())["results"]

    def benchmarks(self) -> str:
        cases = sum(map(len, self.time("benchmarks").values()))
        return f"{cases} cases match plain autograd; the timings are in benchmarks.md"

    def jobs(self) -> str:
        jobs = len(self.time("jobs", "jobs"))
        return f"{jobs} jobs match plain autograd; the timings are in jobs.md"
