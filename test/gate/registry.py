"""The operators that the gate covers: all that we register anything for."""

import re
from collections import defaultdict
from pathlib import Path

import torch

from .calls import overload

ROOT = Path(__file__).parents[2]
RULE_KEYS = (
    "Batched",
    "FuncTorchBatched",
    "FuncTorchBatchedDecomposition",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchVmapMode",
)
#: The sources that register kernels at other keys than those.
_REGISTERING_SOURCES = ("aten_native/*.cpp", "derivatives/*.cpp", "overlay/**/*.cpp")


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


def _named_in_sources():
    """Our formulas, and the overlay's stand-ins for what the series edits in upstream's files."""
    for file in [*ROOT.glob("derivatives/*.yaml"), *ROOT.glob("overlay/**/*.yaml")]:
        for packet, rest in re.findall(r"^- name: +(\w+)(\.\w+)?\(", file.read_text(), re.M):
            yield from (packet + rest, f"{packet}_{rest}")
    for file in (file for pattern in _REGISTERING_SOURCES for file in ROOT.glob(pattern)):
        for block in re.findall(r"^TORCH_LIBRARY_IMPL.*?^}", file.read_text(), re.M | re.S):
            names = re.findall(r'"([\w.]+)"', block)
            yield from (name for name in names if overload(name) is not None)


def from_the_tables(stock_rules):
    """A patched wheel keeps no record: these are the rules that stock lacks, and what we edit."""
    from torch_batchrules._overrides import OVERRIDES

    found = rules_of_this_torch() - stock_rules
    found |= OVERRIDES.keys()
    return found | {("edited", name) for name in _named_in_sources()}


def by_operator(registrations):
    keys = defaultdict(set)
    for key, name in sorted(registrations, key=lambda pair: pair[1]):
        if overload(name) is not None:
            keys[name].add(key)
    return dict(keys)
