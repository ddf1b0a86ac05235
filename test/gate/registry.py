"""The operators that the gate covers: all that we register anything for."""

import re
from collections import defaultdict
from pathlib import Path

import torch

from .calls import overload

FORMULAS = Path(__file__).parents[2] / "derivatives/derivatives.yaml"
RULE_KEYS = (
    "Batched",
    "FuncTorchBatched",
    "FuncTorchBatchedDecomposition",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchVmapMode",
)
# The series edits these kernels where they stand, which no dispatch table shows.
EDITED_KERNELS = ("_embedding_bag_dense_backward", "linalg_ldl_solve", "linalg_lu_solve")


def rules_of_this_torch():
    listing = torch._C._dispatch_get_registrations_for_dispatch_key
    return {
        (key, name.removeprefix("aten::"))
        for key in RULE_KEYS
        for name in listing(key)
        if name.startswith("aten::")
    }


def from_the_overlay():
    from torch_batchrules import registrations

    return {(r.dispatch_key, r.operator) for r in registrations if r.outcome != "absent"}


def from_the_tables(stock_rules):
    """For a patched wheel, which keeps no record: the rules that stock lacks, and what we replace."""
    from torch_batchrules._overrides import OVERRIDES

    found = rules_of_this_torch() - stock_rules
    found |= {(key, name) for key, names in OVERRIDES.items() for name in names}
    for packet, rest in re.findall(r"^- name: +(\w+)(\.\w+)?\(", FORMULAS.read_text(), re.M):
        found |= {("Autograd", packet + rest), ("Autograd", f"{packet}_{rest}")}
    return found | {("CPU", name + rest) for name in EDITED_KERNELS for rest in ("", ".out")}


def by_operator(registrations):
    keys = defaultdict(set)
    for key, name in sorted(registrations, key=lambda pair: pair[1]):
        if overload(name) is not None:
            keys[name].add(key)
    return dict(keys)
