"""Receives the events of NOTE [ Runs of a vmap ] from C++. Importing this module starts that."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ..core import errors, internals, wrappers
from ..core.logs import users_line
from . import draws, failures, no_samples, out_arguments, private_calls, views, writes
from .run import Run, run_at


def _operator(name: str, overload: str) -> internals.OpOverload:
    space, _, packet = name.partition("::")
    overloads = getattr(getattr(torch.ops, space), packet)
    return cast(internals.OpOverload, getattr(overloads, overload or "default"))


def _read(run: Run, value: Tensor | complex) -> None:
    run.reads += 1
    if run.is_checked():
        answer = value.flatten().tolist() if isinstance(value, Tensor) else [value]
        run.answer(run.question(users_line()), answer)


def _diverged(run: Run, rows: Tensor, operator: str) -> list[int]:
    run.reads += 1
    return [run.read(rows.tolist(), operator)]


def _failed(run: Run, name: str, overload: str, *values: object) -> list[bool]:
    return [True] if failures.after_error(run, _operator(name, overload), values) else []


def _failed_check(run: Run, name: str, overload: str, holds: Tensor) -> list[bool]:
    return [True] if failures.after_check(run, holds) else []


def _shadow(run: Run) -> list[bool]:
    run.has_shadows = run.is_eventful = True
    wrappers.runs_with_shadows.add(run)
    return [True]


def _draw(run: Run, key: int, drawn: Tensor, name: str, overload: str, *values: Any) -> Any:
    return draws.replace(run, key, drawn, _operator(name, overload), values)


def _outside_write(run: Run, target: Tensor, has_mapped_operand: bool, *details: bool) -> None:
    writes.note(run, target, *details)


def _collective(run: Run) -> None:
    raise errors.refusal(
        "vmap: the function calls a collective of torch.distributed after its samples have taken "
        "different paths, which those of the other ranks need not have. Call it outside vmap."
    )


#: Each gets the run and the event's details. What it returns is the reply; None is an empty one.
_HANDLERS: dict[str, Callable[..., Any]] = {
    "collective": _collective,
    "diverged": _diverged,
    "draw": _draw,
    "failed": _failed,
    "failed_check": _failed_check,
    "first_draw": draws.at_first_draw,
    "hidden_draw": draws.refuse_if_groups_differ,
    "outside_write": _outside_write,
    "read": _read,
    "shadow": _shadow,
}


def _event(name: str, level: int, details: list[Any]) -> list[Any]:
    with internals.DisableTorchFunction():
        if name == "out":
            return out_arguments.call(_operator(*details[:2]), details[2:])
        if name in ("no_samples", "failed_on_no_samples"):
            return no_samples.results_of(_operator(*details[:2]), details[2:], name != "no_samples")
        if name == "narrow":
            return views.narrow(*details[2:])
        if name == "outside_write":
            private_calls.before_write(level, *details[:2])
        if name in ("read", "diverged"):
            private_calls.note_read()
        if name == "captured_write":
            private_calls.refuse_captured_write()
            return []
        if name == "loop":
            errors.log_loop(*details)
            return []
        return ((run := run_at(level)) and _HANDLERS[name](run, *details)) or []


_library = torch.library.Library("_vmap", "FRAGMENT")
_library.define("event(str name, int level, Any[] details) -> Any[]")
_library.impl("event", _event, "CPU")
