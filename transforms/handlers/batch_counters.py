"""Tells running_statistics which module a running mean belongs to, and whether it has counted.

F.batch_norm is given neither the module nor its num_batches_tracked. Under vmap the module adds one
for the whole batch, where a loop would add one for each sample.
"""

import torch
from torch import Tensor

from ..core import internals, levels, wrappers
from ..core.memory import version_of


class _Norms(dict[int, torch.nn.Module]):
    """By id, the modules with a running mean that have had a buffer read during one level."""


class _Versions(dict[int, int]):
    """By a module's id, the version that its counter had when it was first read."""


def note_read(module: torch.nn.Module, buffer: Tensor) -> None:
    buffers = internals.buffers_of(module)
    if "running_mean" in buffers:
        levels.state(1).part(_Norms)[id(module)] = module
    if buffer is buffers.get("num_batches_tracked"):
        levels.state(levels.depth()).part(_Versions).setdefault(id(module), version_of(buffer))


def owner_of_statistic(statistic: Tensor) -> torch.nn.Module | None:
    """Returns the module whose running mean the tensor is."""
    memory = wrappers.plain(statistic)
    for module in levels.state(1).part(_Norms).values():
        mean = internals.buffers_of(module).get("running_mean")
        if isinstance(mean, Tensor) and wrappers.plain(mean) is memory:
            return module
    return None


def has_counted(module: torch.nn.Module) -> bool:
    """Whether the module has changed its num_batches_tracked since this was last asked."""
    before = levels.state(levels.depth()).part(_Versions).pop(id(module), None)
    # An inference tensor has no version, so reading the counter must do.
    return before is not None and (
        before < 0 or before != version_of(internals.buffers_of(module)["num_batches_tracked"])
    )
