"""Keeps the class and the attributes of a tensor subclass, as it enters and leaves a transform.

A transform's wrapper is a plain Tensor, so the subclass's operators and its __torch_function__
would be skipped. A class with a __torch_dispatch__, such as DTensor, is left as it is: it acts
below the wrappers.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter

from . import internals, levels, tracing, wrappers
from .quick_trees import map_leaves
from .type_names import Args, Function, Kwargs, PyTree

#: The classes of tensor that behave as a wrapper does.
ORDINARY = Tensor, Parameter


# Dynamo in torch 2.11 does not look these attributes up, and takes them for different objects.
@tracing.run_while_tracing
def _dispatches_as_a_tensor(kind: Any) -> bool:
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def is_subclass(x: object) -> bool:
    """Whether `x` is a tensor whose class its wrappers must be given."""
    kind: Any = type(x)
    if kind is Tensor or kind is Parameter or not isinstance(x, Tensor):
        return False
    return _dispatches_as_a_tensor(kind)


def occur_in(tree: PyTree) -> bool:
    """Whether any leaf of the tree is a tensor for which `is_subclass` holds."""
    if torch.compiler.is_dynamo_compiling():
        return any(is_subclass(x) for x in internals.pytree.tree_leaves(tree))
    if type(tree) is Tensor:
        return False
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return any(map(is_subclass, leaves))


class Identity(NamedTuple):
    """The class and the Python attributes of a tensor, which a wrapper lacks."""

    kind: type
    attributes: dict[str, Any]

    @staticmethod
    def of(x: Tensor) -> "Identity":
        state: Any = object.__getstate__(x)
        in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
        return Identity(type(x), (in_dict or {}) | in_slots)

    def is_that_of(self, x: Tensor) -> bool:
        """Whether `x` has this class and these very attributes."""
        own = Identity.of(x).attributes
        return type(x) is self.kind and all(
            own.get(k, own) is v for k, v in self.attributes.items()
        )

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Identity":
        """Applies `change` to the tensors among the attributes."""

        def changed(value: Any) -> Any:
            has_tensors = internals.pytree.tree_any(torch.is_tensor, value)
            return internals.pytree.tree_map_only(Tensor, change, value) if has_tensors else value

        return Identity(self.kind, {name: changed(x) for name, x in self.attributes.items()})

    def given_to(self, tensor: Tensor) -> Tensor:
        """Returns a view of the tensor that has this class and these attributes."""
        with torch.enable_grad():
            view: Tensor = Tensor.as_subclass(tensor, self.kind)
        for name, value in self.attributes.items():
            object.__setattr__(view, name, value)
        return view


def like(model: Tensor, tensor: Tensor) -> Tensor:
    """Returns the tensor with the class and the attributes of `model`, if that is a subclass."""
    return Identity.of(model).given_to(tensor) if is_subclass(model) else tensor


def _uncompiled(handler: Function, stock: Function, args: Args, kwargs: Kwargs) -> object:
    # Dynamo takes seconds to import, and cannot be running before that.
    if "torch._dynamo" in sys.modules:
        handler = torch.compiler.disable(handler)
    return handler(stock, *args, **kwargs)


def _if_any(where: Function, handler: Function) -> Callable[[Function], Function]:
    """Makes a decorator. Calls with a subclass in where(*args, **kwargs) go to the handler.

    The handler gets the undecorated function first. It always runs eagerly, since the wrappers
    that Dynamo traces would lose the class again.
    """

    def decorate(stock: Function) -> Function:
        @functools.wraps(stock)
        def run(*args: object, **kwargs: object) -> object:
            if not occur_in(where(*args, **kwargs)):
                return stock(*args, **kwargs)
            return _uncompiled(handler, stock, args, kwargs)

        return run

    return decorate


def _restoring(func: Function, identities: Sequence[Identity | None]) -> Function:
    """Returns `func`, but the leaves of its arguments first get those identities."""

    @functools.wraps(func)
    def run(*args: object, **kwargs: object) -> object:
        leaves, spec = internals.pytree.tree_flatten((args, kwargs))
        for i, identity in enumerate(identities):
            if identity:
                leaves[i] = identity.given_to(leaves[i])
        args, kwargs = internals.pytree.tree_unflatten(leaves, spec)
        return func(*args, **kwargs)

    return run


def _seeing_subclasses(func: Function, args: PyTree, kwargs: Kwargs | None = None) -> Function:
    """Returns `func`, whose wrapped arguments get the identities that `args` and `kwargs` have."""
    leaves = internals.pytree.tree_leaves((args, kwargs or {}))
    return _restoring(func, [Identity.of(x) if is_subclass(x) else None for x in leaves])


def _grad(
    stock: Function, func: Function, argnums: object, has_aux: bool, args: Args, kwargs: Kwargs
) -> object:
    return stock(_seeing_subclasses(func, args, kwargs), argnums, has_aux, args, kwargs)


def _jvp(
    stock: Function, func: Function, primals: PyTree, *rest: object, **options: object
) -> object:
    return stock(_seeing_subclasses(func, primals), primals, *rest, **options)


def _vjp(stock: Function, func: Function, *primals: PyTree, **options: object) -> object:
    return stock(_seeing_subclasses(func, primals), *primals, **options)


def into_functionalize(functionalize: Function) -> Function:
    """Decorates functionalize."""

    @functools.wraps(functionalize)
    def make(func: Function, **options: object) -> Function:
        def handler(_: Function, /, *args: object, **kwargs: object) -> object:
            return functionalize(_seeing_subclasses(func, args, kwargs), **options)(*args, **kwargs)

        return _if_any(lambda *args, **kw: (args, kw), handler)(functionalize(func, **options))

    return make


def _as_a_sample(x: Tensor, dim: int) -> tuple[Identity | None, dict[str, Tensor]]:
    """Returns the identity that a sample has in a loop, and the attributes that must be mapped.

    Only the class knows how its attributes follow an index, so this indexes `x` and looks.
    """

    def sample(i: int) -> Any:
        index: Any = (*[slice(None)] * dim, i) if dim else i
        return x[index]

    whole = Identity.of(x)
    if not x.size(dim):
        return whole, {}
    if not is_subclass(first := sample(0)):
        return None, {}
    own = Identity.of(first)
    shared, mapped = whole.attributes | own.attributes, {}
    changed = [name for name, v in own.attributes.items() if v is not whole.attributes.get(name)]
    others = [Identity.of(sample(i)) for i in range(1, x.size(dim))] if changed else []
    for name in changed:
        values = [identity.attributes[name] for identity in (own, *others)]
        are_alike = all(isinstance(v, Tensor) and v.shape == values[0].shape for v in values)
        is_a_copy = are_alike and values[0].shape == getattr(
            whole.attributes.get(name), "shape", None
        )
        if are_alike and not (is_a_copy and _are_equal(values)):
            mapped[name] = torch.stack(values)
        elif not _are_equal(values):
            raise RuntimeError(
                f"vmap: the attribute `{name}` of a {whole.kind.__name__} differs between the "
                "samples, and is no tensor of one shape. Pass its content as an argument."
            )
    return Identity(own.kind, shared), mapped


def _are_equal(values: list[Any]) -> bool:
    """Whether all are trees of one structure, with equal leaves."""

    def is_equal(a: Any, b: Any) -> bool:
        if a is b or getattr(a, "shape", ()) != getattr(b, "shape", ()):
            return a is b
        return bool((a == b).all() if hasattr(a, "all") else a == b)

    (first, spec), *others = map(internals.pytree.tree_flatten, values)
    return all(
        other_spec == spec and all(map(is_equal, first, leaves)) for leaves, other_spec in others
    )


def _vmap(
    stock: Function,
    func: Function,
    in_dims: PyTree,
    out_dims: PyTree,
    /,
    *rest: object,
    **kwargs: object,
) -> Any:
    """Runs vmap with the attributes that differ between samples as one more mapped argument."""
    options, args = rest[:2], rest[2:]
    leaves, spec = internals.pytree.tree_flatten(args)
    if (dims := internals.broadcast_to_and_flatten(in_dims, spec)) is None:
        return stock(func, in_dims, out_dims, *rest, **kwargs)
    samples = [
        _as_a_sample(x, dim % x.dim())
        if is_subclass(x) and isinstance(dim, int) and -x.dim() <= dim < x.dim()
        else (None, {})
        for x, dim in zip(leaves, dims, strict=True)
    ]

    @functools.wraps(func)
    def with_attributes(
        attributes: list[dict[str, Tensor]], /, *args: object, **kwargs: object
    ) -> object:
        identities = [
            identity and Identity(identity.kind, identity.attributes | mapped)
            for (identity, _), mapped in zip(samples, attributes, strict=True)
        ]
        return _restoring(func, identities)(*args, **kwargs)

    in_dims = (0, *(in_dims if isinstance(in_dims, tuple) else [in_dims] * len(args)))
    attributes = [mapped for _, mapped in samples]
    return stock(with_attributes, in_dims, out_dims, *options, attributes, *args, **kwargs)


def _unmapped(
    stock: Function, name: str, output: Any, level: int, size: int, dim: int | None
) -> object:
    """Unwraps a result of vmap together with its mapped attributes.

    An attribute with the result's rank gets its batch dim at `dim` too, and any other at 0.
    """
    if not is_subclass(output) or dim is None:
        return stock(name, output, level, size, dim)

    def attribute(value: Tensor) -> Any:
        if level not in wrappers.mapping_levels(value):
            return value
        return _unmapped(stock, name, value, level, size, dim if value.dim() == output.dim() else 0)

    result = stock(name, Tensor.as_subclass(output, Tensor), level, size, dim)
    return Identity.of(output).with_tensors(attribute).given_to(result)


def _unpacked(stock: Function, dual: Tensor, strict: bool) -> tuple[Tensor, Tensor]:
    primal, tangent = stock(dual, strict)
    return like(dual, primal), tangent


def _unwrapped(stock: Function, tree: PyTree, *args: object, **kwargs: object) -> Any:
    def restored(model: Any, inner: Any) -> Any:
        if not is_subclass(model) or inner is model:
            return inner
        identity = Identity.of(model).with_tensors(lambda x: _unwrapped(stock, x, *args, **kwargs))
        with levels.outside(1):
            return identity.given_to(inner)

    return internals.pytree.tree_map(restored, tree, stock(tree, *args, **kwargs))


#: These decorate grad_and_value_impl, _jvp_with_argnums, _vjp_with_argnums and vmap_impl.
into_grad = _if_any(lambda func, argnums, has_aux, args, kwargs: (args, kwargs), _grad)
into_jvp = _if_any(lambda func, primals, *rest, **options: primals, _jvp)
into_vjp = _if_any(lambda func, *primals, **options: primals, _vjp)
into_vmap = _if_any(lambda *args, **kwargs: args[5:], _vmap)
#: These decorate _maybe_remove_batch_dim, safe_unpack_dual, and the functions that unwrap the
#: results of grad, jvp and functionalize.
out_of_vmap = _if_any(lambda name, output, level, size, dim: output, _unmapped)
out_of_dual = _if_any(lambda dual, strict: dual, _unpacked)
out_of_grad = _if_any(lambda tree, *args, **kwargs: tree, _unwrapped)
