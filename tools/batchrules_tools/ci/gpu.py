"""Builds the overlay, tests it on a GPU and times it there. It installs and fetches nothing.

It needs torch, nvcc, CMake, pytest and NumPy; with JAX it times that too. See docs/gpu.md.
"""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from ..common import ROOT, Command, Refusal, capture, cores, locked, run
from . import junit
from .stages import parse_with_stages, run_stages

STAGES = ("build", "tests", "rules", "sanitizer", "benchmarks", "jobs")
TESTS = ("test/devices", "test/rnn/test_cudnn.py", "test/rnn/test_fused_cells.py")
#: Written for the CPU, and run with the GPU as torch's default device.
RULE_TESTS = (
    "test/families",
    "test/linalg",
    "test/transforms/autograd/test_checkpointing.py",
    *(f"test/rnn/test_{name}.py" for name in ("dropout", "outside_graphs", "transforms")),
)
KERNEL_TESTS = ("test/devices/test_rnn_steps.py", "-k", "test_against_the_fused_kernels")
WORKLOADS = ("W1", "W2", "W3", "W4", "W8")
#: Jobs for clipped_grad, scan, laplacian and sparse_jacobian, few enough for ten minutes.
JOBS = ("P1", "P3", "C1", "C4", "L2", "S1")
_DESCRIBE = """
import sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. --device cpu runs the stages without one.")
name = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "the CPU"
print(f"torch {torch.__version__} on {name}", end="")
"""


def _require(program: str) -> str:
    # A virtual environment that is not active has its programs beside its Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (found := shutil.which(program, path=path)):
        raise Refusal(f"{program} is not on the PATH")
    return found


def _workers() -> list[str]:
    has_xdist = importlib.util.find_spec("xdist")
    return ["-n", str(min(cores(), 14)), "--dist=worksteal"] if has_xdist else []


class Check:
    def __init__(self, device: str, out: Path, folder: Path) -> None:
        self.device, self.out, self.folder = device, out, folder
        self.package = folder / "site/torch_batchrules"

    def environment(self) -> dict[str, str]:
        if not (self.package / "built_for.json").exists():
            raise Refusal("there is no overlay: run the stage `build`")
        return os.environ | {"PYTHONPATH": f"{self.package.parent}{os.pathsep}{ROOT}"}

    def build(self) -> str:
        cmake, objects = _require("cmake"), self.folder / "objects"
        shutil.rmtree(self.package, ignore_errors=True)
        run([cmake, "-S", ROOT, "-B", objects, f"-DPython_EXECUTABLE={sys.executable}"])
        run([cmake, "--build", objects, "--parallel", str(cores())])
        shutil.copytree(ROOT / "overlay/torch_batchrules", self.package)
        run([cmake, "--install", objects, "--prefix", self.package.parent])
        said = capture([sys.executable, "-m", "torch_batchrules"], env=self.environment())
        state = said[said.rindex("\ntorch:") :]
        if self.device == "cuda" and "tensor operations" in state:
            raise Refusal(f"the CUDA kernels were not built\n```{state}```")
        return f"the self-test passes\n```{state}```"

    def pytest(self, stage: str, launcher: Command, *options: str, **variables: str) -> str:
        command = [*launcher, sys.executable, "-m", "pytest", "-q", f"--device={self.device}"]
        report = self.out / f"junit/{stage}-tests.xml"
        return junit.summarize_run([*command, *options], report, self.environment() | variables)

    def tests(self) -> str:
        return self.pytest("tests", [], *TESTS, *_workers())

    def rules(self) -> str:
        on_the_gpu = ["--all-on-gpu"] if self.device == "cuda" else []
        return self.pytest("rules", [], *RULE_TESTS, *on_the_gpu, *_workers())

    def sanitizer(self) -> str:
        if self.device == "cpu":
            return self.pytest("sanitizer", [], *KERNEL_TESTS) + ", without compute-sanitizer"
        log = self.out / "sanitizer.log"
        launcher: Command = [_require("compute-sanitizer"), "--error-exitcode=9", "--log-file", log]
        # With caching, a write beyond a tensor would land unseen in one of the allocator's blocks.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        try:
            return self.pytest("sanitizer", launcher, *KERNEL_TESTS, **uncached) + ", and no error"
        except Refusal as error:
            found = log.read_text()[:3000] if log.exists() else ""
            raise Refusal(f"{error}\n```\n{found}\n```") from None

    def time(self, stage: str, arguments: Command, beside: list[str]) -> str:
        beside = [*beside, *(["jax"] if importlib.util.find_spec("jax") else [])]
        command = [sys.executable, "-m", "benchmarks", *arguments, "--device", self.device]
        command += ["--threads", str(min(cores(), 8)), "--json", self.out / f"{stage}.json"]
        tables = capture([*command, "--beside", *beside], cwd=ROOT, env=self.environment())
        return f"ours match plain autograd; timed beside {', '.join(beside)}\n{tables}"

    def benchmarks(self) -> str:
        return self.time("benchmarks", WORKLOADS, ["stock", "batched"])

    def jobs(self) -> str:
        return self.time("jobs", ["jobs", *JOBS], ["compiled", "batched"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/check_gpu.sh", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the script itself")
    add("--out", type=Path, metavar="DIR", default=ROOT / "dist/gpu", help="the report (dist/gpu)")
    add("--build", type=Path, metavar="DIR", default=ROOT / "build/gpu", help="(build/gpu)")
    args = parse_with_stages(parser, STAGES)
    if missing := [m for m in ("torch", "pytest", "numpy") if not importlib.util.find_spec(m)]:
        raise Refusal(f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to one that has")
    title = capture([sys.executable, "-c", _DESCRIBE, args.device])
    check = Check(args.device, args.out.resolve(), args.build.resolve())
    with locked(check.folder):
        stages = {name: getattr(check, name) for name in STAGES}
        run_stages(stages, args.stages or list(STAGES), check.out, key=title, title=title)
