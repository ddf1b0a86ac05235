"""Lets torch.export take a module that calls grad, jacrev or hessian.

Non-strict export records calls before they are dispatched, and so above the transforms, where it
loses track of the wrappers of grad. The outermost transform is therefore first traced into ATen
calls with make_fx, and export records a replay of those.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from ...core import diversion, internals, levels
from ...core.internals import DispatchKey, tree_flatten, tree_map_only, tree_unflatten
from .. import compiler_internals

P = ParamSpec("P")
T = TypeVar("T")


class _Trace:
    """What this thread has learnt of the function that `_call_as_aten_calls` is tracing."""

    has_differentiated = False


class _DetachingWithoutGrad(internals.TorchDispatchMode):
    """Records no_grad as calls of detach, so that an exported program trains like its module."""

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        # A Function's forward must keep its derivative. It alone also turns off forward mode.
        is_under_no_grad = not torch.is_grad_enabled() and internals.is_fwd_grad_enabled()
        if is_under_no_grad and op.namespace != "prim":
            written = 1 if internals.schema(op).is_mutable else 0
            args = (*args[:written], *tree_map_only(Tensor, Tensor.detach, args[written:]))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def _hidden_from_export() -> Iterator[None]:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_proxy_modes_tracing())
        stack.enter_context(compiler_internals.excluding(DispatchKey.PreDispatch))
        while internals.function_mode_count():
            stack.enter_context(internals.pop_mode_temporarily())
        yield


def _call_as_aten_calls(
    f: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
) -> T:
    """Calls `f`. If export could not follow its transforms, it is shown only the ATen calls."""
    trace = levels.state(0).part(_Trace)
    trace.has_differentiated = False
    leaves, spec = tree_flatten((args, kwargs))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    results: list[object] = []

    def flat(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        new_leaves = [next(remaining) if isinstance(x, Tensor) else x for x in leaves]
        detaching = _DetachingWithoutGrad()  # type: ignore[no-untyped-call]
        with detaching if torch.is_grad_enabled() else contextlib.nullcontext():
            new_args, new_kwargs = tree_unflatten(new_leaves, spec)
            results.append(f(*new_args, **new_kwargs))
        return [y for y in internals.tree_leaves(results) if isinstance(y, Tensor)]

    with _hidden_from_export():
        traced = compiler_internals.make_fx(flat)(*(t.detach() for t in tensors))
    if not trace.has_differentiated and compiler_internals.export_records_vmap():
        return f(*args, **kwargs)
    traced.graph.eliminate_dead_code()
    replayed = iter(torch.fx.Interpreter(traced).run(*tensors))
    return cast(T, tree_map_only(Tensor, lambda _: next(replayed), results[0]))


def _is_outermost_in_export() -> bool:
    is_exporting = internals.is_dispatch_key_included(DispatchKey.PreDispatch)
    return is_exporting and not internals.are_transforms_active()


def exportable(transform: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that runs a transform, so that export traces below it."""

    @functools.wraps(transform)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        # is_compiling() is only a quick first test, since it also answers for other threads.
        if (
            torch.compiler.is_dynamo_compiling()
            or not torch.compiler.is_compiling()
            or not _is_outermost_in_export()
        ):
            return transform(*args, **kwargs)
        return _call_as_aten_calls(transform, args, kwargs)

    return run


def in_reverse_mode(transform: Callable[P, T]) -> Callable[P, T]:
    """Decorates grad and vjp, to note their use, and to refuse the export of a bare vjp.

    A function without them is exported as usual, on each release whose export can record a vmap.
    """

    @functools.wraps(transform)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.compiler.is_dynamo_compiling():
            if torch.compiler.is_compiling() and _is_outermost_in_export():
                # The pullback is called after vjp has returned, so no one trace can hold both.
                raise RuntimeError(
                    "torch.export(strict=False) cannot trace a direct call of vjp: the program "
                    "would return fake tensors. Use grad or jacrev, or pass strict=True."
                )
            levels.state(0).part(_Trace).has_differentiated = True
        return transform(*args, **kwargs)

    return run


def making_exportable(make: Callable[P, Callable[..., T]]) -> Callable[P, Callable[..., T]]:
    """Decorates jacrev, whose vjp and vmap must be traced together."""

    @functools.wraps(make)
    def run(*args: P.args, **kwargs: P.kwargs) -> Callable[..., T]:
        made = make(*args, **kwargs)
        return made if torch.compiler.is_dynamo_compiling() else exportable(made)

    diversion.keep_signature(run, make)
    return run
