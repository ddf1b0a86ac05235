"""Follows a gradient through the operators of a user's backward, to tell whether that is linear.

Operators that are known to be linear in it need nothing more. Once another one reads it, all are
repeated on some probes, which stand in for the gradient. The user's code itself runs only once.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import internals, modes, wrappers
from ..core.internals import TorchDispatchMode, tree_leaves, tree_map_only
from ..core.memory import aliased_arguments

#: How many probes a gradient has.
PROBES = range(4)
#: Operators that are linear in one argument, with the positions that it may have.
_LINEAR = {
    **dict.fromkeys(["aten::mul.Tensor", "aten::mm", "aten::bmm", "aten::mv"], (0, 1)),
    **dict.fromkeys(["aten::mul.Scalar", "aten::div.Tensor", "aten::div.Scalar"], (0,)),
    **dict.fromkeys(["aten::clone", "aten::neg", "aten::sum", "aten::sum.dim_IntList"], (0,)),
}
#: Matrix products on a GPU may keep as few digits as this, whatever their dtype.
_LEAST_TOLERANCE = 5e-3


def _memory(x: object) -> int | None:
    has_memory = (
        isinstance(x, Tensor) and internals.has_storage(x) and not internals.is_zerotensor(x)
    )
    return internals.address(x.untyped_storage()) if has_memory else None  # type: ignore[attr-defined]


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    aliased = aliased_arguments(op, args, kwargs)
    return [x for x, is_written in aliased if is_written and isinstance(x, Tensor)]


class Probing(TorchDispatchMode):
    """Keeps, for each storage that depends on the gradients, what it would hold for each probe."""

    def __init__(
        self, gradients: list[Tensor], make_probes: Callable[[], list[list[Tensor]]]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gradients, self.make_probes = gradients, make_probes
        #: The addresses of the storages that depend on the gradients, and of those made since.
        self.followed = set(map(_memory, gradients))
        self.allocated = set(self.followed)
        #: The linear calls so far, with their results. None once the probes have been made.
        self.linear_calls: list[Any] | None = []
        #: By address: the storage, which keeps that address taken, and its probes.
        self.storages: dict[int | None, tuple[Any, list[Any]]] = {}
        #: Whether the code has done something that the probes cannot follow, such as read a value.
        self.has_parted = False
        #: Whether it has filled a `.grad`, or written into memory that it has not allocated.
        self.has_effects = False
        self.tolerance = _LEAST_TOLERANCE

    def follows(self, x: object) -> bool:
        return _memory(x) in self.followed

    def proves_linear(self, results: list[Tensor]) -> bool:
        """Whether the results come from the gradients through known operators alone."""
        is_known = self.linear_calls is not None and not self.has_parted
        return is_known and all(map(self.follows, results))

    def start(self) -> None:
        """Makes the probes, and takes them through the linear calls so far."""
        if (calls := self.linear_calls) is not None:
            self.linear_calls = None
            for gradient, probes in zip(self.gradients, self.make_probes(), strict=True):
                self._add(gradient, probes)
            for op, args, kwargs, result in calls:
                self._add(result, self._on_probes(op, args, kwargs))

    def probe(self, tensor: Tensor, which: int) -> Tensor:
        """Returns what the tensor would hold for one probe."""
        if _memory(tensor) not in self.storages:
            return tensor
        storage = self.storages[_memory(tensor)][1][which]
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        view = tensor.new_empty(0).set_(storage, *place)
        view = view.conj() if tensor.is_conj() else view
        return internals.neg_view(view) if tensor.is_neg() else view

    def _add(self, tensor: Tensor, probes: list[Any]) -> None:
        if _memory(tensor) is None or any(p.stride() != tensor.stride() for p in probes):
            self.has_parted = True
            return
        self._keep(tensor, [p.untyped_storage() for p in probes])
        if wrappers.is_inexact(tensor):
            self.tolerance = max(self.tolerance, 8 * torch.finfo(tensor.dtype).eps)

    def _keep(self, tensor: Tensor, storages: list[Any]) -> None:
        self.followed.add(_memory(tensor))
        self.storages[_memory(tensor)] = tensor.untyped_storage(), storages

    def _on_probes(self, op: Any, args: Any, kwargs: Any) -> list[Any]:
        def on(which: int) -> Any:
            a, k = tree_map_only(Tensor, lambda x: self.probe(x, which), (args, kwargs))
            return op(*a, **k)

        return list(map(on, PROBES))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given, written = set(map(_memory, tree_leaves((args, kwargs)))), _written(op, args, kwargs)
        self.has_effects |= not self.allocated.issuperset(map(_memory, written))
        if written:
            # It may change what an earlier call has read.
            self.start()
        places = [i for i, x in enumerate(args) if self.follows(x)]
        if self.has_parted or op.is_view or self.followed.isdisjoint(given):
            result = op(*args, **kwargs)
        elif (
            self.linear_calls is not None
            and len(places) == 1
            and places[0] in _LINEAR.get(op.name(), ())
        ):
            result = op(*args, **kwargs)
            self.linear_calls.append((op, args, kwargs, result))
            self.followed |= {_memory(result)} - {None}
        else:
            self.start()
            result = self._follow(op, args, kwargs, given)
        made = set(map(_memory, tree_leaves(result)))
        self.allocated |= made if op.name() == "aten::lift_fresh" else made - given
        return result

    def _follow(self, op: Any, args: Any, kwargs: Any, given: set[int | None]) -> Any:
        """Runs the operator on each probe, and then as it was called."""
        for target in _written(op, args, kwargs):
            if _memory(target) is not None and not self.follows(target):
                self._keep(target, [target.untyped_storage().clone() for _ in PROBES])
        try:
            probed = map(tree_leaves, self._on_probes(op, args, kwargs))
        except (RuntimeError, IndexError):
            self.has_parted = True
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        for y, *probes in zip(tree_leaves(result), *probed, strict=True):
            if isinstance(y, Tensor):
                self.has_parted |= any(p.shape != y.shape for p in probes)
                if _memory(y) not in given or _memory(y) is None:
                    self._add(y, probes)
            else:
                self.has_parted |= any(p != y for p in probes)
        return result


class _NoticingReads(modes.Observer):
    """Sees what is no operator: some ways to read a tensor, and calls of backward."""

    def __init__(self, probing: Probing) -> None:
        super().__init__()
        self.probing = probing

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(f, "__name__", "")
        self.probing.has_effects |= name == "backward"
        if name in ("__array__", "__dlpack__", "data_ptr", "numpy", "tolist"):
            self.probing.has_parted |= self.probing.follows(wrappers.plain(args[0]))
        return f(*args, **kwargs or {})


def noticing_reads() -> contextlib.AbstractContextManager[Any]:
    """Completes a running Probing. The engine drops function modes, so each backward asks anew."""
    if internals.dispatch_mode_count():
        for mode in internals.dispatch_modes():
            if isinstance(mode, Probing):
                return _NoticingReads(mode)
    return contextlib.nullcontext()
