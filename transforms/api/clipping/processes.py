"""Makes clipped_grad give, on each rank of a DDP or FSDP2 model, what one process would.

Ranks may run the loss a different number of times, for their chunks and branches. So the model's
own collectives are kept out of it: the weights are gathered once before, and the sums added after.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import errors, internals, levels, memory
from ...runs import collectives

Module = torch.nn.Module
#: Its class exists only in a build of torch with torch.distributed.
ProcessGroup = Any


def is_sharded(x: object) -> bool:
    """Whether it is a DTensor. That module is slow to import, and none exists without it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _memory_of(weight: Any) -> int:
    return memory.memory_of(weight.to_local() if is_sharded(weight) else weight)


def _owns(model: Module, weights: dict[str, Any]) -> bool:
    """Whether each weight is the model's parameter of that name, or a detached alias of it."""
    parameters = dict(model.named_parameters())
    if not weights.keys() <= parameters.keys():
        return False
    return all(_memory_of(w) == _memory_of(parameters[name]) for name, w in weights.items())


def _is_fsdp(module: Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


@contextlib.contextmanager
def _changed(
    table: dict[Any, Any], new: dict[Any, Any], gone: Sequence[object] = ()
) -> Iterator[None]:
    """Sets some entries and removes others for a while, and then restores them in their order."""
    before = table.copy()
    table.update(new)
    for key in gone:
        del table[key]
    try:
        yield
    finally:
        added = {key: table[key] for key in table.keys() - before.keys() - new.keys()}
        table.clear()
        table.update(before | added)


def _forward_of(ddp: Any) -> Any:
    """Returns DDP's forward without its collectives. It moves inputs to its device, as DDP does."""

    def forward(*args: object, **kwargs: object) -> object:
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = internals.tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
        return ddp.module(*args, **kwargs)

    return forward


class Ranks:
    """The processes among which one call's samples are divided."""

    def __init__(self, group: ProcessGroup | None) -> None:
        #: A sum over all ranks is one over each of these in turn.
        self.groups: list[ProcessGroup] = []
        self.members: list[int] | None = None
        #: By a DTensor's id: that tensor, and the whole of it.
        self.gathered: dict[int, tuple[Tensor, Tensor]] = {}
        self.has_met_a_model = False
        if group is not None:
            self._join([group], torch.distributed.get_process_group_ranks(group))

    def _join(self, groups: list[ProcessGroup], members: list[int]) -> None:
        if self.members is None:
            self.groups, self.members = groups, sorted(members)
        elif self.members != sorted(members):
            raise errors.refusal(
                f"clipped_grad: some weights belong to the ranks {self.members} and others to "
                f"{sorted(members)}, but a sample's norm needs all of them."
            )

    def whole(self, x: Any) -> Any:
        """Gathers a sharded weight. Every rank must ask for the same ones, in the same order."""
        if not is_sharded(x):
            return x
        if id(x) not in self.gathered:
            *outer, last = x.placements
            if len(outer) > 1 or last.is_partial() or not all(p.is_replicate() for p in outer):
                raise errors.refusal(
                    f"clipped_grad: a weight has the placements {x.placements}. Only those of "
                    "fully_shard are known, where each rank has samples of its own."
                )
            with levels.outside(), torch.no_grad(), collectives.uncounted():
                self._join(x.device_mesh.get_all_groups(), x.device_mesh.mesh.flatten().tolist())
                local = x.detach().to(x.device_mesh.device_type)
                self.gathered[id(x)] = x, local.full_tensor().detach()
        return self.gathered[id(x)][1]

    @contextlib.contextmanager
    def as_one_process(self, model: Module, weights: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Turns DDP and FSDP2 off for a functional_call, and yields the whole weights for it."""
        if not _is_distributed():
            yield weights
            return
        self.has_met_a_model = True
        with contextlib.ExitStack() as stack:
            parts = list(model.modules())
            for part in parts:
                if isinstance(part, torch.nn.parallel.DistributedDataParallel):
                    group = part.process_group
                    self._join([group], torch.distributed.get_process_group_ranks(group))
                    stack.enter_context(_changed(vars(part), {"forward": _forward_of(part)}))
                elif _is_fsdp(part):
                    for mesh in internals.meshes_of_fsdp(part):
                        with levels.outside():
                            self._join(mesh.get_all_groups(), mesh.mesh.flatten().tolist())
                    for hooks in internals.forward_hooks_of(part):
                        own = [
                            key
                            for key, hook in hooks.items()
                            if "fsdp" in str(getattr(hook, "__module__", "")).split(".")
                        ]
                        stack.enter_context(_changed(hooks, {}, own))
            yield self._with_frozen(model, weights) if any(map(_is_fsdp, parts)) else weights

    def _with_frozen(self, model: Module, weights: dict[str, Any]) -> dict[str, Any]:
        """Adds the sharded parameters that were not given, under any of their names."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        given = {id(parameters[name]) for name in weights if name in parameters}
        frozen = {name: p for name, p in parameters.items() if is_sharded(p) and id(p) not in given}
        return {name: self.whole(x) for name, x in (frozen | weights).items()}

    def make_up_for_a_skipped_model(self, weights: object) -> None:
        """For a rank whose loss has returned early for all its samples, if it has any.

        The other ranks have met the model, and wait. So it is looked for among all live objects.
        """
        if self.has_met_a_model or not _is_distributed() or not isinstance(weights, dict):
            return
        is_of_ddp = not self.groups and all(str(name).startswith("module.") for name in weights)
        for model in gc.get_objects() if is_of_ddp or self.gathered else ():
            is_wrapper = issubclass(type(model), Module) and (
                isinstance(model, torch.nn.parallel.DistributedDataParallel) or _is_fsdp(model)
            )
            if is_wrapper and _owns(model, weights):
                with self.as_one_process(model, weights):
                    return

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""
        for group in self.groups:
            for tensor in tensors:
                torch.distributed.all_reduce(tensor, group=group)


def sharded_like(weight: Any, total: Tensor) -> Tensor:
    """Returns this rank's shard of a sum that all ranks have."""
    dtensor, mesh = sys.modules["torch.distributed.tensor"], weight.device_mesh
    everywhere = dtensor.DTensor.from_local(total, mesh, [dtensor.Replicate()] * mesh.ndim)
    shard: Tensor = everywhere.redistribute(mesh, weight.placements).to(weight.device)
    return shard
