"""Prints the torch version, the active rules and kernels, and runs a self-test."""

import argparse
import textwrap
from collections import defaultdict

from . import registrations
from .transforms.api import self_test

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


def main() -> None:
    argparse.ArgumentParser(prog="python -m torch_batchrules", description=__doc__).parse_args()
    if not registrations:
        self_test.main()
        return
    # On a patched torch these modules cannot be imported.
    from . import _C, _installation

    _print_rules()
    try:
        _installation.finish()
    except ImportError as error:
        failures = [str(error)]
    else:
        failures = self_test.run()
    self_test.report("active, from the overlay", _C.has_cuda_kernels(), failures)


if __name__ == "__main__":
    main()
