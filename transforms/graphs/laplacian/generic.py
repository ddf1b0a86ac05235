"""The rule for any node, which needs nothing but the node's backward.

That backward is r = f'(x)^T u, which is linear in the cotangent u. For a direction v,
<r, v> = <u, f'(x) v>. So a backward pass from r, seeded with v, gives the tangent f'(x) v at u.
At x the same pass gives h, the derivative of <r, v> in x, which is linear in u too. A third pass,
from h and seeded with v, gives f''(x)[v, v] at u.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals, levels, wrappers
from . import jets, tables
from .jets import Factor, Jacobian, Jet
from .steps import Edge, Step, as_factor, edge_of, pull_back
from .tables import Shape, Table

#: The dimensions along which an operator mixes elements. None is for any mixing at all.
Dims = Sequence[int] | None


class Backward(NamedTuple):
    """One run of a node's backward, which autograd has recorded."""

    #: The jet of each tensor that it may depend on.
    sources: dict[Edge, Jet]
    #: For each used result, a leaf and its edge.
    cotangents: list[Tensor]
    ends: list[Edge]
    #: For each source.
    gradients: list[Tensor | None]

    def transposed(self, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns the results' tangents, for those of the sources."""
        return _pull_back(self.gradients, seeds, self.ends)


def _pull_back(
    roots: Sequence[Tensor | None], seeds: Sequence[Tensor | None], edges: Sequence[Edge]
) -> list[Tensor | None]:
    """Acts as `pull_back`, but skips roots that are constant and seeds that are zero."""
    pairs = zip(roots, seeds, strict=True)
    live = [
        (y, seed) for y, seed in pairs if y is not None and y.requires_grad and seed is not None
    ]
    if not live:
        return [None] * len(edges)
    return pull_back([y for y, _ in live], [seed for _, seed in live], edges)


def record(step: Step) -> Backward:
    if step.node.name().startswith("SparseCooTensor"):
        raise RuntimeError(f"laplacian does not support {step.node.name()}, whose result is sparse")
    sources = {edge: jet for edge, jet in zip(step.edges, step.inputs, strict=True) if jet}
    # A formula may treat a zero cotangent specially, and is linear in any other.
    results = (step.results[i] for i in step.used)
    ones = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in results]
    cotangents = internals.create_differentiable(ones)
    gradients = pull_back([(step.node, i) for i in step.used], cotangents, list(sources))
    if any(r is not None and wrappers.plain(r).layout != torch.strided for r in gradients):
        raise RuntimeError(f"laplacian does not support the sparse gradient of {step.node.name()}")
    return Backward(sources, cotangents, list(map(edge_of, cotangents)), gradients)


def _sizes_for(sizes: Shape, ndim: int, dims: Dims) -> Shape:
    """Fits the sizes to a tensor that may lack the dimensions that mix."""
    if len(sizes) != ndim:
        sizes = tuple(size for dim, size in enumerate(sizes) if dim not in (dims or ()))
    return sizes + (1,) * (ndim - len(sizes))


def table_for(table: Table, ndim: int, dims: Dims = None) -> Table:
    return tables.viewed(table, _sizes_for(table.sizes, ndim, dims))


def _shared_table(given: Sequence[Jet], dims: Dims) -> Table:
    """Returns a table for all arguments, which does not change along the dimensions that mix."""
    if dims is None:
        unions = (tables.union((x.first.table,), tuple(range(len(x.shape)))) for x in given)
        return tables.union(tuple(tables.viewed(table, ()) for table in unions))
    # The backward sums the gradient of an argument that is broadcast, which mixes elements too.
    sizes = enumerate(zip(*(jet.shape for jet in given), strict=True))
    spread = (dim for dim, along in sizes if len(set(along)) > 1)
    return tables.union(tuple(jet.first.table for jet in given), tuple(sorted({*dims, *spread})))


def _padded(given: Sequence[Jet], least_ndim: int) -> list[Jet]:
    ndim = max(least_ndim, *(len(jet.shape) for jet in given))
    return [jets.broadcast(x, (1,) * (ndim - len(x.shape)) + x.shape) for x in given]


def directions(
    given: Sequence[Jet], dims: Dims = None, least_ndim: int = 0
) -> tuple[Table, list[Tensor]]:
    """Returns a table for all the jets, and their Jacobians in it, as [slots, *shape] each."""
    padded = _padded(given, least_ndim)
    table = _shared_table(padded, dims)
    return table, [
        jets.in_slots(x.first, table_for(table, len(x.shape), dims))
        .expand(table.slots, *x.shape)
        .reshape(table.slots, *jet.shape)
        for x, jet in zip(padded, given, strict=True)
    ]


def _for_each_slot(
    gradients: Sequence[Tensor | None], rows: Sequence[Tensor], edges: Sequence[Edge]
) -> list[Tensor | None]:
    """Pulls each slot of the Jacobians back from the gradients, in one batched backward pass."""
    is_defined: list[bool] = []

    def for_one(*seeds: Tensor) -> list[Tensor]:
        found = _pull_back(gradients, seeds, edges)
        is_defined[:] = [x is not None for x in found]
        return [x for x in found if x is not None]

    found = iter(levels.over_directions(torch.func.vmap(for_one), *rows))
    return [next(found) if defined else None for defined in is_defined]


def _finite(jet: Jet, given: Sequence[Jet], dims: Dims) -> Jet:
    """Does what `Step.finite` does, for a result all of whose arguments have been made constant."""
    if dims is None:
        is_still = functools.reduce(operator.and_, (jets.is_still(x).all() for x in given))
    else:
        parts = (jets.is_still(x).expand(x.shape) for x in _padded(given, len(jet.shape)))
        is_still = functools.reduce(operator.and_, (x.all(list(dims), True) for x in parts))
        is_still = is_still.reshape(_sizes_for(tuple(is_still.shape), len(jet.shape), dims))
    return jets.mapped(jet, functools.partial(jets.finite_where, is_still))


def restored(found: Sequence[Tensor | None], scale: Factor) -> list[Any]:
    """Turns derivatives from autograd into parts of jets, and undoes `jets.shrunk`."""
    return [x if x is None else jets.times(as_factor(x), scale) for x in found]


def from_record(step: Step, backward: Backward, dims: Dims) -> list[Jet | None]:
    given, ends = list(backward.sources.values()), backward.ends
    seeds = [x.laplacian if x.laplacian is None else x.laplacian.expand(x.shape) for x in given]
    recorded = [*backward.cotangents, *backward.gradients]
    seeds, scale = jets.shrunk(seeds, recorded)
    laplacians = restored(backward.transposed(seeds), scale)
    jacobians: list[Jacobian | None] = [None] * len(ends)

    if step.wants_jacobian or not step.is_linear:
        ndims = [len(step.results[i].shape) for i in step.used]
        table, rows = directions(given, dims, 0 if dims is None else max(ndims))
        rows, scale = jets.shrunk(rows, recorded)
        edges = ends if step.is_linear else [*ends, *backward.sources]
        pulled = _for_each_slot(backward.gradients, rows, edges)
        jacobians = [
            None if values is None else Jacobian.of(table_for(table, ndim, dims), values)
            for values, ndim in zip(restored(pulled[: len(ends)], scale), ndims, strict=True)
        ]
        if not step.is_linear:
            curvatures = restored(_pull_back(pulled[len(ends) :], rows, ends), scale * scale)
            laplacians = list(map(jets.plus, laplacians, curvatures))

    results: list[Jet | None] = [None] * len(step.results)
    for i, jacobian, laplacian in zip(step.used, jacobians, laplacians, strict=True):
        if jacobian or laplacian is not None:
            jet = Jet(step.results[i].shape, jacobian, laplacian)
            may_meet_pole = step.follows_selection and not step.is_linear
            results[i] = _finite(jet, given, dims) if may_meet_pole else jet
    return results


def by_backward(step: Step, dims: Dims = None) -> list[Jet | None]:
    """Returns the jets of the results of a built-in operator.

    By default each element of a result counts as depending on all elements of the arguments. With
    `dims`, the other dimensions stay sparse. The arguments then broadcast, and a result has their
    dimensions or lacks all of `dims`.
    """
    return from_record(step, record(step), dims)
