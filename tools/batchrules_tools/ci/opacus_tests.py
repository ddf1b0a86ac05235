"""Runs a sample of Opacus's own tests on stock torch and on the overlay, and compares the two."""

import shutil
from pathlib import Path

from ..common import Refusal, capture, run, say
from ..common.venvs import STOCK_TORCH, clean_environment, pip_install
from . import junit
from .junit import Outcome

#: Paths under opacus/tests: the grad samplers, and the files that use torch.func.
SAMPLE = [
    "grad_samples",
    "batch_memory_manager_test.py",
    "grad_sample_hooks_test.py",
    "grad_sample_module_test.py",
    "gradient_accumulation_test.py",
    "mixed_precision_test.py",
    "per_sample_gradients_utils_test.py",
    "privacy_engine_validation_test.py",
    "privacy_engine_test.py",
]
#: The last file repeats its slow tests for each kind of grad sampler. Only torch.func's are run.
KEYWORDS = "not privacy_engine_test or Functorch or CustomLayerTest"


def fetch(venv: Path, folder: Path) -> Path:
    """Unpacks the source package of the Opacus in `venv` under `folder`, and returns its root."""
    python, env = venv / "bin/python", clean_environment()
    script = "from importlib.metadata import version; print(version('opacus'))"
    version = capture([python, "-c", script], env=env).strip()
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-binary=opacus"]
    run([python, "-m", "pip", "download", *options, "-d", folder, f"opacus=={version}"], env=env)
    shutil.unpack_archive(folder / f"opacus-{version}.tar.gz", folder)
    source = folder / f"opacus-{version}"
    # The tests import torchvision, which goes beside them and stays out of the shared environment.
    # Its release 0.(N + 15) belongs to torch 2.N.
    torchvision = f"torchvision==0.{int(STOCK_TORCH.split('.')[1]) + 15}.*"
    pip_install(venv, "--no-deps", "--target", source, torchvision, "pillow")
    # They need none of its C++ operators, which do not load beside a CPU build of torch. Only this
    # module would then fail to import.
    (source / "torchvision/_meta_registrations.py").write_text("")
    return source


def run_sample(python: Path, source: Path, report: Path, *, on_overlay: bool) -> list[Outcome]:
    say(f"Running Opacus's tests on {'the overlay' if on_overlay else 'stock torch'}")
    args = ["-p", "same_examples", "-k", KEYWORDS, *(f"opacus/tests/{path}" for path in SAMPLE)]
    if on_overlay:
        args.append("--overlay")
    outcomes = junit.run_in_workers(python, args, source, report, {})
    # A file that fails to import would be excused as failing on stock too, and go untested.
    if lost := [o.name for o in outcomes if o.reason == "collection failure"]:
        raise Refusal(
            f"pytest could not import {', '.join(lost)}: see {report.with_suffix('.log')}"
        )
    return outcomes


def compare(stock: list[Outcome], overlay: list[Outcome]) -> tuple[list[str], list[str]]:
    """Lists the tests that go wrong only on the overlay, and those that fail on stock."""
    passed_on_stock = {o.name for o in stock if o.result == "passed"}
    if not passed_on_stock:
        raise Refusal("none of Opacus's tests passes on stock torch, so the comparison is empty")
    failed_on_stock = {o.name: o.reason for o in stock if o.result == "failed"}
    failed = {o.name: o.reason for o in overlay if o.result == "failed"}
    not_run = passed_on_stock - {o.name for o in overlay if o.result != "skipped"}
    ours = [f"`{name}`: {why}" for name, why in failed.items() if name not in failed_on_stock]
    ours += [f"`{name}`: passes on stock, and did not run" for name in sorted(not_run)]
    return ours, [f"`{name}`: fails on stock ({why})" for name, why in failed_on_stock.items()]
