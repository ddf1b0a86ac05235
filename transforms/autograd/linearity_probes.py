"""Follows a gradient through the operators of a user's backward, to tell whether that is linear.

Operators that are known to be linear in it need nothing more. Once another one reads it, all are
repeated on some probes, which stand in for the gradient. The user's code itself runs only once.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..core import internals, modes, wrappers
from ..core.eager_modes import EagerMode
from ..core.internals import OpOverload, tree_leaves, tree_map_only
from ..core.memory import aliased_arguments, memory_of
from ..core.type_names import Args, Function, Kwargs

#: The indices of a gradient's probes.
PROBES = range(4)
#: Operators that are linear in one argument, with the positions that it may have.
_LINEAR = {
    **dict.fromkeys(["aten::mul.Tensor", "aten::mm", "aten::bmm", "aten::mv"], (0, 1)),
    **dict.fromkeys(["aten::mul.Scalar", "aten::div.Tensor", "aten::div.Scalar"], (0,)),
    **dict.fromkeys(["aten::clone", "aten::neg", "aten::sum", "aten::sum.dim_IntList"], (0,)),
}
#: Matrix products on a GPU may keep as few digits as this, whatever their dtype.
LEAST_TOLERANCE = 5e-3
#: The largest probe is at least this large, and this many times the gradient.
LARGE = 2.0**16


def tolerance_of(dtype: torch.dtype) -> float:
    return 8 * torch.finfo(dtype).eps


def _memory(x: object) -> int | None:
    """Returns the address of a tensor's storage, or None for whatever has none."""
    if isinstance(x, Tensor) and internals.has_storage(x) and not internals.is_zerotensor(x):
        return memory_of(x)
    return None


def _written(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    aliased = aliased_arguments(op, args, kwargs)
    return [x for x, is_written in aliased if is_written and isinstance(x, Tensor)]


class Probing(EagerMode):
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
        self.linear_calls: list[tuple[OpOverload, Args, Kwargs, Tensor]] | None = []
        #: By address: the storage, which keeps that address taken, and its probes.
        self.storages: dict[int | None, tuple[UntypedStorage, list[UntypedStorage]]] = {}
        #: Whether the code has done something that the probes cannot follow, such as read a value.
        self.has_lost_track = False
        #: Whether it has filled a `.grad`, or written into memory that it has not allocated.
        self.has_effects = False
        self.tolerance = LEAST_TOLERANCE

    def follows(self, x: object) -> bool:
        """Whether `x` is a tensor that depends on the gradients."""
        return _memory(x) in self.followed

    def proves_linear(self, results: list[Tensor]) -> bool:
        """Whether the results come from the gradients through known operators alone."""
        is_known = self.linear_calls is not None and not self.has_lost_track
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

    def _add(self, tensor: Tensor, probes: list[Tensor]) -> None:
        """Notes what a new tensor holds for each probe."""
        if _memory(tensor) is None or any(p.stride() != tensor.stride() for p in probes):
            self.has_lost_track = True
            return
        self._keep(tensor, [p.untyped_storage() for p in probes])
        if wrappers.is_inexact(tensor):
            self.tolerance = max(self.tolerance, tolerance_of(tensor.dtype))

    def _keep(self, tensor: Tensor, storages: list[UntypedStorage]) -> None:
        self.followed.add(_memory(tensor))
        self.storages[_memory(tensor)] = tensor.untyped_storage(), storages

    def _on_probes(self, op: OpOverload, args: Args, kwargs: Kwargs) -> list[Any]:
        def on(which: int) -> Any:
            a, k = tree_map_only(Tensor, lambda x: self.probe(x, which), (args, kwargs))
            return op(*a, **k)

        return list(map(on, PROBES))

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        given, written = set(map(_memory, tree_leaves((args, kwargs)))), _written(op, args, kwargs)
        self.has_effects |= not self.allocated.issuperset(map(_memory, written))
        if written:
            # A write may change what an earlier call has read, so those are probed first.
            self.start()
        places = [i for i, x in enumerate(args) if self.follows(x)]
        if self.has_lost_track or op.is_view or self.followed.isdisjoint(given):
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

    def _follow(self, op: OpOverload, args: Args, kwargs: Kwargs, given: set[int | None]) -> Any:
        """Runs the operator on each probe, and then as it was called."""
        for target in _written(op, args, kwargs):
            if _memory(target) is not None and not self.follows(target):
                self._keep(target, [target.untyped_storage().clone() for _ in PROBES])
        try:
            probed = map(tree_leaves, self._on_probes(op, args, kwargs))
        except (RuntimeError, IndexError):
            self.has_lost_track = True
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        for y, *probes in zip(tree_leaves(result), *probed, strict=True):
            if isinstance(y, Tensor):
                self.has_lost_track |= any(p.shape != y.shape for p in probes)
                if _memory(y) not in given or _memory(y) is None:
                    self._add(y, probes)
            else:
                self.has_lost_track |= any(p != y for p in probes)
        return result


class _NoticingReads(modes.Observer):
    """Tells a Probing of what is no operator: calls of backward, and reads such as tolist."""

    def __init__(self, probing: Probing) -> None:
        super().__init__()
        self.probing = probing

    def __torch_function__(
        self, f: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = getattr(f, "__name__", "")
        self.probing.has_effects |= name == "backward"
        if name in ("__array__", "__dlpack__", "data_ptr", "numpy", "tolist"):
            self.probing.has_lost_track |= self.probing.follows(wrappers.plain(args[0]))
        return f(*args, **kwargs or {})


def noticing_reads() -> internals.Context:
    """Returns the function mode that a running Probing needs, or a context that does nothing.

    The autograd engine drops function modes, so each backward must enter it anew.
    """
    if internals.dispatch_mode_count():
        for mode in internals.dispatch_modes():
            if isinstance(mode, Probing):
                return _NoticingReads(mode)
    return contextlib.nullcontext()
