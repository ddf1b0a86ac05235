"""torch.export traces above the transforms, where it loses track of the wrappers of grad.

So the outermost transform is first traced below them all, and export sees the ATen calls.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import internals
from ..core.internals import TorchDispatchMode, tree_flatten, tree_map_only, tree_unflatten

Function = Callable[..., Any]


class _State(threading.local):
    has_differentiated = False


_state = _State()


class _DetachingWithoutGrad(TorchDispatchMode):
    """Records no_grad as calls of detach, so that an exported program trains like its module."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A Function's forward, which must keep its derivative, runs without forward mode as well.
        is_off = not torch.is_grad_enabled() and internals.is_fwd_grad_enabled()
        if is_off and op.namespace != "prim":
            written = int(internals.schema(op).is_mutable)
            args = (*args[:written], *tree_map_only(Tensor, Tensor.detach, args[written:]))
        return op(*args, **kwargs or {})


def _in_aten_calls(f: Function, *args: Any) -> Any:
    """Returns `f(*args)`. If that takes a derivative, export is shown only its ATen calls."""
    from torch.fx.experimental import proxy_tensor

    _state.has_differentiated = False
    leaves, spec = tree_flatten(args)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    results: list[Any] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(places, tensors, strict=True))
        detaching = _DetachingWithoutGrad()  # type: ignore[no-untyped-call]
        with detaching if torch.is_grad_enabled() else contextlib.nullcontext():
            results[:] = tree_flatten(
                f(*tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec))
            )
        return [y for y in results[0] if isinstance(y, Tensor)]

    tensors = [leaves[i] for i in places]
    with contextlib.ExitStack() as outside:
        outside.enter_context(proxy_tensor.disable_proxy_modes_tracing())
        outside.enter_context(
            torch._C._ExcludeDispatchKeyGuard(
                torch._C.DispatchKeySet(internals.DispatchKey.PreDispatch)
            )
        )
        while internals.function_mode_count():
            outside.enter_context(internals.pop_mode_temporarily())
        traced = proxy_tensor.make_fx(flat)(*(t.detach() for t in tensors))
    if not _state.has_differentiated:
        return f(*args)
    traced.graph.eliminate_dead_code()
    found = iter(torch.fx.Interpreter(traced).run(*tensors))
    return tree_unflatten(
        [next(found) if isinstance(y, Tensor) else y for y in results[0]], results[1]
    )


def _is_outermost_in_export() -> bool:
    return (
        internals.is_dispatch_key_included(internals.DispatchKey.PreDispatch)
        and not internals.are_transforms_active()
    )


def exportable(transform: Function) -> Function:
    """Decorates a function that runs a transform, so that export traces below it."""

    @functools.wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        # is_compiling() is only a quick first test, since it also answers for other threads.
        if (
            torch.compiler.is_dynamo_compiling()
            or not torch.compiler.is_compiling()
            or not _is_outermost_in_export()
        ):
            return transform(*args, **kwargs)
        return _in_aten_calls(lambda args, kwargs: transform(*args, **kwargs), args, kwargs)

    return run


def in_reverse_mode(transform: Function) -> Function:
    """Notes that a derivative has been taken. A function that takes none is exported as usual."""

    @functools.wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _state.has_differentiated = True
        return transform(*args, **kwargs)

    return run


def making_exportable(make: Function) -> Function:
    """Decorates a function that returns a transformed one, as jacrev does."""

    @functools.wraps(make)
    def run(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        return made if torch.compiler.is_dynamo_compiling() else exportable(made)

    return run
