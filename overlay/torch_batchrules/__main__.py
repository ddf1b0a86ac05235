"""Prints the torch version, the active rules and kernels, and runs a self-test."""

import argparse
import sys
import textwrap
from collections import defaultdict

import torch

from . import _hooks, _self_test, registrations
from ._identity import is_patched
from ._loader import has_cuda_kernels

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


def _cuda_path() -> str:
    if has_cuda_kernels():
        return "fused kernels"
    if torch.version.cuda:
        return f"tensor operations; for fused kernels, build with nvcc {torch.version.cuda} on PATH"
    return "none in this torch"


def main() -> None:
    argparse.ArgumentParser(prog="python -m torch_batchrules", description=__doc__).parse_args()
    _print_rules()
    built_in = is_patched() and not registrations
    print(f"\ntorch:           {torch.__version__}")
    print(f"instruction set: {torch.backends.cpu.get_cpu_capability()}")
    print(f"CUDA:            {_cuda_path()}")
    print(f"rules:           {'all built into torch' if built_in else 'active, from the overlay'}")
    unhooked = [f"this torch has no {target} to hook" for target in _hooks.all_missing()]
    if failures := unhooked + _self_test.run():
        sys.exit("self-test:       FAILED\n" + "\n".join(failures))
    print("self-test:       passed")


if __name__ == "__main__":
    main()
