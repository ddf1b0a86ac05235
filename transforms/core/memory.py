"""Tells which tensors share memory, and which of them an operator or a program writes to."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from . import internals, wrappers


def memory_of(tensor: Tensor) -> int:
    """Returns a number that is equal for tensors that share a storage, whatever their wrappers."""
    inner = wrappers.plain(tensor)
    return internals.address(inner.untyped_storage() if internals.has_storage(inner) else inner)


def version_of(tensor: Tensor) -> int:
    """Returns how often the tensor has been written to, or -1 for an inference tensor."""
    inner = wrappers.plain(tensor)
    return -1 if inner.is_inference() else internals.version(inner)


def aliased_arguments(
    op: internals.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[tuple[object, bool]]:
    """Returns each argument that a call views or writes to, and whether it writes.

    Lists are flattened. The arguments may be tensors, or the nodes of a graph.
    """
    parameters = internals.schema(op).arguments
    given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
    # These return views, although their schemas do not say so.
    is_view = op.name().startswith(("aten::_unsafe_view", "aten::unsafe_"))
    return [
        (value, bool(p.alias_info and p.alias_info.is_write))
        for p in parameters
        if p.alias_info or is_view
        for value in internals.tree_leaves(given.get(p.name))
    ]
