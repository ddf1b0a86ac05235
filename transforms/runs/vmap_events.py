"""Receives the events of NOTE [ Running a vmap again ], once it has been imported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels
from . import out_arguments
from .vmap_runs import Run, run_at


def _diverged(run: Run, keys: Tensor, operator: str) -> None:
    run.give_up(keys, operator)


def _needs_mapped(run: Run, kind: int, shape: int, one: int) -> None:
    """Each request costs a run, so a function that keeps asking gets more than it asks for."""
    needs = run.needed()
    needs.requests.update((kind, shape))
    if kind not in needs.born_mapped:
        wider = kind if needs.requests[kind] > 8 else shape
        needs.born_mapped.append(wider if wider == kind or needs.requests[shape] > 2 else one)
        run.give_up()


def _write(run: Run, target: Tensor, is_old: bool, reshapes: bool) -> None:
    if run.watcher:
        run.watcher(target)
    if is_old:
        with levels.outside(1):
            run.before_write(internals.unwrap_batched(target, run.level)[0], can_undo=not reshapes)


def _operator(name: str, overload: str) -> Any:
    space, _, packet = name.partition("::")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def _draw(run: Run, source: Any, name: str, overload: str, *args: Any) -> Any:
    run.draws.note_start(source)
    if run.needs and run.needs.records_draws:
        return run.draws.draw(source, _operator(name, overload), args)
    return None


_HANDLERS: dict[str, Callable[..., Any]] = {
    "diverged": _diverged,
    "needs_mapped": _needs_mapped,
    "write": _write,
    "draw": _draw,
}


def _event(name: str, level: int, details: list[Any]) -> list[Any]:
    with internals.DisableTorchFunction():
        if name == "out":
            return out_arguments.call(_operator(*details[1:3]), details[3:])
        return ((run := run_at(level)) and _HANDLERS[name](run, *details)) or []


_library = torch.library.Library("_vmap", "FRAGMENT")
_library.define("event(str name, int level, Any[] details) -> Any[]")
_library.impl("event", _event, "CPU")
