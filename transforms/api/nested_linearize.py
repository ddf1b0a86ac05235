"""Runs torch.func.linearize where torch's traced graph would be wrong.

That graph loses the levels of outer transforms, the class of a tensor, and the tangents in
inference mode and through a cond or a loop.

The function runs once, under a jvp whose tangents a vjp records. Transposing that record twice
gives the linear map, which the outer levels can differentiate and map like any other code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import errors, internals, modes, subclasses, wrappers
from ..core.internals import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from ..core.type_names import Function
from ..handlers import dropped_tangents


class _RefusingUnrecordedTangents(modes.Observer):
    """Raises where forward mode carries a tangent through no_grad, since the vjp would miss it."""

    def __init__(self) -> None:
        super().__init__()
        #: The vjp is directly outside the jvp that is running.
        self.vjp_level = internals.current_level() - 1

    def follows_tangent(self, x: object) -> bool:
        """Returns whether `x` has a tangent, or is one, as in a Function's jvp."""
        if not isinstance(x, Tensor) or not wrappers.is_inexact(x):
            return False
        is_tangent = any(
            internals.maybe_get_level(t) == self.vjp_level and t.requires_grad
            for t in wrappers.layers(x)
        )
        return is_tangent or (modes.in_forward_mode() and wrappers.has_tangent(x))

    def __torch_function__(
        self, f: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        result = f(*args, **kwargs)
        if f in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            is_unrecorded = not kwargs.get("create_graph")
        else:
            is_unrecorded = not torch.is_grad_enabled() and f != Tensor.detach
            is_unrecorded &= any(map(wrappers.is_inexact, tree_leaves(result)))
        if is_unrecorded and any(map(self.follows_tangent, tree_leaves((args, kwargs)))):
            raise errors.refusal(
                "Here linearize cannot follow a tangent through no_grad, or through a backward "
                "pass without create_graph. Detach the tensors first, or use jvp."
            )
        return result


def _check_tangents(tangents: list[Tensor], likes: Sequence[tuple[object, ...]]) -> None:
    """Raises linearize's own error if a tangent lacks the shape, device or dtype of its primal."""
    for i, (t, like) in enumerate(zip(tangents, likes, strict=True)):
        for name, wanted in zip(("shape", "device", "dtype"), like, strict=True):
            if getattr(t, name) != wanted:
                raise RuntimeError(
                    f"tangent:{i} with {name} {getattr(t, name)} in flattened pytree doesn't match "
                    f"the {name} {wanted} of the corresponding primal."
                )


def _by_transposing(func: Function, primals: tuple[object, ...]) -> tuple[object, Function]:
    def watched(*args: object) -> object:
        with _RefusingUnrecordedTangents():
            return func(*args)

    def push(*tangents: object) -> tuple[list[Tensor], object]:
        output, pushed = torch.func.jvp(watched, primals, tangents)[:2]
        return [t for t in tree_leaves(pushed) if wrappers.is_inexact(t)], output

    zeros, pull, output = torch.func.vjp(push, *tree_map(torch.zeros_like, primals), has_aux=True)  # type: ignore[misc]
    push_again = torch.func.vjp(pull, [torch.zeros_like(t) for t in zeros])[1]
    leaves, spec = tree_flatten(primals)
    likes = [(x.shape, x.device, x.dtype) for x in leaves]

    def jvp_fn(*tangents: object) -> object:
        given, given_spec = tree_flatten(tangents)
        if given_spec != spec:
            raise RuntimeError(
                f"Expected the tangents {given_spec} to have the same argspec as the primals {spec}"
            )
        _check_tangents(given, likes)
        found = iter(push_again(tree_unflatten(given, spec))[0])
        return tree_map(
            lambda y: next(found) if wrappers.is_inexact(y) else torch.zeros_like(y), output
        )

    return output, jvp_fn


def without_tracing(linearize: Function) -> Function:
    """Decorates linearize, to take the way of this module where its tracer cannot serve."""

    @functools.wraps(linearize)
    def run(func: Function, *primals: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return linearize(func, *primals)
        if internals.are_transforms_active() or subclasses.occur_in(primals):
            return _by_transposing(func, primals)
        if not torch.is_inference_mode_enabled():
            with dropped_tangents.collecting_failures() as failures:
                try:
                    found = linearize(func, *primals)
                    if not failures:
                        return found
                except Exception:
                    if not failures:
                        raise
        # The linear map must not change if the caller updates the primals.
        return _by_transposing(func, tree_map_only(Tensor, torch.clone, primals))

    return run
