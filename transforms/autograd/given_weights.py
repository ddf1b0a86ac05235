"""functional_call under a transform: the module must really compute with the weights it is given.

Three things can keep it from that. FSDP puts its own weights back. A weight that was not given may
be on the meta device, where some kernels return uninitialised memory. And a hook or a Function's
backward runs after functional_call has returned, when the module has its own weights again.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, modes
from ..core.internals import tree_leaves

Function = Callable[..., Any]


#: Each entry has a module's table of parameters, buffers or attributes; a name; and its tensor.
Weights = Sequence[tuple[dict[str, Any], str, Any]]

_ABSENT = object()


class _Running:
    def __init__(self) -> None:
        #: For each running functional_call, a function that returns the weights it has put in.
        self.calls: list[Callable[[], Weights]] = []


def _calls() -> list[Callable[[], Weights]]:
    """A module keeps its given weights when a handler leaves a level, so no level owns them."""
    return levels.state(0).part(_Running).calls


def are_in_force() -> bool:
    return bool(_calls())


def in_force() -> Weights:
    """Returns the weights that the running functional_calls have put into their modules."""
    if len(_calls()) == 1:
        return _calls()[0]()
    return [entry for weights in _calls() for entry in weights()]


@contextlib.contextmanager
def replaced(weights: Weights) -> Iterator[None]:
    """Puts the weights into their modules for a while."""
    before = [table.get(name, _ABSENT) for table, name, _ in weights]
    try:
        for table, name, tensor in weights:
            table[name] = tensor
        yield
    finally:
        for (table, name, _), tensor in zip(weights, before, strict=True):
            if tensor is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = tensor


@contextlib.contextmanager
def reinstated(weights: Weights) -> Iterator[None]:
    """Puts weights from `in_force` into their modules again, for the time of a backward."""
    _calls().append(lambda: weights)
    try:
        with replaced(weights):
            yield
    finally:
        _calls().pop()


def note_conversion(weight: Tensor, converted: Tensor) -> None:
    """Notes that Module.to has put `converted` in the place of a given weight."""
    vars(converted)["_converted_from"] = vars(weight).get("_converted_from", weight)


def with_those_in_force(hook: Function) -> Function:
    """Returns the hook, which will find the modules with the weights that they have now."""
    if not (weights := in_force()):
        return hook

    def run(*args: Any) -> Any:
        with reinstated(weights):
            return hook(*args)

    return run


def _tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
    """Yields each tensor with its full name, its table and its name in that."""
    for path, part in module.named_modules():
        for table in internals.parameters_of(part), internals.buffers_of(part), vars(part):
            for name, value in table.items():
                if isinstance(value, Tensor):
                    yield f"{path}.{name}".lstrip("."), table, name, value


def _as_put_in(module: torch.nn.Module, weights: dict[str, Any]) -> Weights:
    """A tied weight also stands under other names, and a buffer may have been assigned since."""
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
    """Raises before the forward starts, so that FSDP's state and the other ranks are unharmed."""
    fsdp = sys.modules["torch.distributed.fsdp"]
    kinds = fsdp.FSDPModule, fsdp.FullyShardedDataParallel
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for path, part in module.named_modules():
        inside = (n for n in weights if n not in buffers and (not path or n.startswith(f"{path}.")))
        if isinstance(part, kinds) and (name := next(inside, None)):
            raise RuntimeError(
                f"functional_call: `{name}` is sharded by FSDP, which computes with its own "
                "weights and would ignore the given one. Under a transform, use a copy of the "
                "model that is not sharded."
            )


class _RefusingMeta(modes.Observer):
    """Raises for a call that takes both a meta tensor and one with values."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
    """Looks at `weights`, into which functional_call has written what the module held last."""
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
    stock: Function, module: Any, parameters_and_buffers: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Handles _functional_call under a transform."""
    weights, given = parameters_and_buffers, dict(parameters_and_buffers)
    is_sharded, is_on_meta = _survey(module)
    if is_sharded:
        _refuse_sharded(module, weights)
    is_lacking = is_on_meta and any(
        x.is_meta and name not in weights for name, *_, x in _tensors_of(module)
    )
    found: list[Weights] = []

    def listed_once() -> Weights:
        """Most calls meet no hook and no Function, and so never ask."""
        if not found:
            found.append(_as_put_in(module, given))
        return found[0]

    _calls().append(listed_once)
    try:
        with _RefusingMeta(module) if is_lacking else contextlib.nullcontext():
            result = stock(module, weights, *args, **kwargs)
    finally:
        _calls().pop()
    _check_replaced(given, weights)
    return result
