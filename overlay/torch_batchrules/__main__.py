"""Prints the torch version, the active rules and kernels, and runs a self-test."""

import argparse
import sys
import textwrap
from collections import defaultdict

import torch

from . import _self_test, registrations

_OUTCOMES = {
    "added": "added",
    "replaced": "replacing torch's own",
    "stock": "left to torch, which has its own",
    "absent": "unused, as torch lacks the operator",
}
_KINDS = {"Autograd": "derivatives", "FuncTorch": "rules"}


def _print_rules() -> None:
    groups: dict[tuple[str, str], set[str]] = defaultdict(set)
    for outcome, key, operator in registrations:
        kind = next((name for start, name in _KINDS.items() if key.startswith(start)), "kernels")
        groups[kind, outcome].add(operator)
    for (kind, outcome), operators in sorted(groups.items()):
        print(f"\n{len(operators)} {kind} {_OUTCOMES[outcome]}:")
        print(textwrap.indent(textwrap.fill(" ".join(sorted(operators)), 96), "    "))


def _cuda_path(has_kernels: bool) -> str:
    if not torch.version.cuda:
        return "none in this torch"
    if has_kernels:
        return "fused kernels"
    return f"tensor operations; for fused kernels, build with nvcc {torch.version.cuda} on PATH"


def main() -> None:
    argparse.ArgumentParser(prog="python -m torch_batchrules", description=__doc__).parse_args()
    _print_rules()
    rules, has_cuda_kernels, failures = "all built into torch", True, []
    if registrations:
        # On a patched torch these modules cannot be imported.
        from . import _C, _installation

        rules, has_cuda_kernels = "active, from the overlay", _C.has_cuda_kernels()
        try:
            _installation.finish()
        except ImportError as error:
            failures.append(str(error))
    print(f"\ntorch:           {torch.__version__}")
    print(f"instruction set: {torch.backends.cpu.get_cpu_capability()}")
    print(f"CUDA:            {_cuda_path(has_cuda_kernels)}")
    print(f"rules:           {rules}")
    if failures := failures or _self_test.run():
        sys.exit("self-test:       FAILED\n" + "\n".join(failures))
    print("self-test:       passed")


if __name__ == "__main__":
    main()
