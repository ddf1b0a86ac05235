"""Handles functional_call under a transform, and refuses a module that would ignore its weights.

FSDP and hooks that offload weights put the module's own weights back. And a weight that was not
given may be on the meta device, where some kernels return uninitialised memory.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core import internals, modes
from ..core.internals import tree_leaves
from ..core.type_names import Args, Function, Kwargs
from ..runs import private_calls
from . import given_weights, quick_calls
from .given_weights import Weights


def _tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
    """Yields each tensor of the module, after its full name, its table and its key in that."""
    for path, part in module.named_modules():
        for table in internals.parameters_of(part), internals.buffers_of(part), vars(part):
            for name, value in table.items():
                if isinstance(value, Tensor):
                    yield f"{path}.{name}".lstrip("."), table, name, value


def _as_put_in(module: torch.nn.Module, weights: dict[str, Any]) -> Weights:
    """Finds where the given weights stand in the module now.

    A tied weight also stands under other names, and a buffer may have been assigned since.
    """
    given = set(map(id, weights.values()))
    return [
        entry[1:] for entry in _tensors_of(module) if entry[0] in weights or id(entry[3]) in given
    ]


def _survey(module: torch.nn.Module) -> tuple[bool, bool]:
    """Returns whether any part of the module is sharded by FSDP, and whether any is on meta."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = [getattr(fsdp, name, ()) for name in ("FSDPModule", "FullyShardedDataParallel")]
    pending, seen, is_sharded, is_on_meta = [module], {module}, False, False
    for part in pending:
        is_sharded |= fsdp is not None and isinstance(part, tuple(kinds))
        for tensor in *internals.parameters_of(part).values(), *internals.buffers_of(part).values():
            is_on_meta |= tensor is not None and tensor.is_meta
        for child in internals.children_of(part).values():
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return is_sharded, is_on_meta


def _refuse_sharded(module: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Raises for a given weight that FSDP owns, before the forward can harm the other ranks."""
    fsdp = sys.modules["torch.distributed.fsdp"]
    kinds = fsdp.FSDPModule, fsdp.FullyShardedDataParallel
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for path, part in module.named_modules():
        inside = (n for n in weights if n not in buffers and (not path or n.startswith(f"{path}.")))
        if isinstance(part, kinds) and (name := next(inside, None)):
            raise RuntimeError(
                f"functional_call: `{name}` is sharded by FSDP, which computes with its own "
                "weights and would ignore the given one. Under a transform, use a copy of the "
                "model that is not sharded. clipped_grad takes a model from fully_shard as it is."
            )


class _RefusingMeta(modes.Observer):
    """Raises for a call that takes both a meta tensor and one with values."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def __torch_function__(
        self, f: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(x.is_meta for x in tensors) and any(not x.is_meta and x.dim() for x in tensors):
            names = ", ".join(name for name, *_, x in _tensors_of(self.module) if x.is_meta)
            raise RuntimeError(
                f"functional_call: {getattr(f, '__name__', f)} got a tensor on the meta device, "
                f"which has no values. These were not given: {names}. Moving a module to meta "
                "unties its tied weights, so pass each under all of its names."
            )
        return f(*args, **kwargs or {})


def _check_replaced(given: dict[str, Any], weights: dict[str, Any]) -> None:
    """Raises if the module has dropped a given weight, and undoes Module.to in `weights`.

    functional_call has written into `weights` what the module held last.
    """
    for name, tensor in given.items():
        if (held := weights[name]) is tensor:
            continue
        if getattr(held, "_converted_from", None) is tensor:
            # `weights` may be grad's own argument, and grad differentiates what that holds last.
            weights[name] = tensor
        elif isinstance(held, torch.nn.Parameter) and internals.is_functorch_wrapped_tensor(tensor):
            weights.update(given)
            raise RuntimeError(
                f"functional_call: the module has put a Parameter of its own in place of the given "
                f"`{name}`, as hooks that shard or offload weights do. The transform cannot follow "
                "that, so remove those hooks."
            )


def functional_call(
    stock: Function,
    module: torch.nn.Module,
    parameters_and_buffers: dict[str, Any],
    args: object = None,
    kwargs: Kwargs | None = None,
    **options: bool,
) -> Any:
    """Handles _functional_call under a transform."""
    call, given = private_calls.current(), parameters_and_buffers
    if not call or not call.prepare:
        return _call(stock, module, given, args, kwargs, options)
    call.watch(module)
    with call.prepare(module, given) as weights:
        return _call(stock, module, weights, args, kwargs, options, weights is not given)


def _checks_for(
    module: torch.nn.Module, weights: dict[str, Any], are_gathered: bool
) -> contextlib.AbstractContextManager[object]:
    """Refuses a sharded module. Returns a context that refuses a weight that is missing."""
    is_sharded, is_on_meta = _survey(module)
    if is_sharded and not are_gathered:
        _refuse_sharded(module, weights)
    is_lacking = is_on_meta and any(
        x.is_meta and name not in weights for name, *_, x in _tensors_of(module)
    )
    return _RefusingMeta(module) if is_lacking else contextlib.nullcontext()


def _call(
    stock: Function,
    module: torch.nn.Module,
    weights: dict[str, Any],
    args: object,
    kwargs: Kwargs | None,
    options: dict[str, bool],
    are_gathered: bool = False,
) -> Any:
    given, found = dict(weights), list[Weights]()

    def listed_once() -> Weights:
        """Lists the weights on first use, since most calls meet no hook and no Function."""
        if not found:
            found.append(_as_put_in(module, given))
        return found[0]

    places = None if options.get("strict") else quick_calls.places_of(module, weights)
    calls = given_weights.running_calls()
    calls.append(listed_once)
    try:
        if places is not None:
            result = quick_calls.call(places, module, weights, args, kwargs)
        else:
            with _checks_for(module, weights, are_gathered):
                result = stock(module, weights, args, kwargs, **options)
    finally:
        calls.pop()
    _check_replaced(given, weights)
    private_calls.check_given_buffers(module, given, weights)
    return result
