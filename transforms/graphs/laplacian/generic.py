"""The rule for any node, which needs nothing but the node's backward.

That backward is r = f'(x)^T u, which is linear in the cotangent u. So for a direction v, the
derivative of <r, v> in u is f'(x) v, and its derivative in x is some h, which is linear in u too.
The derivative of <h, v> in u is then f''(x)[v, v].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...core import internals, levels, tracing
from . import jets, tables
from .jets import Jacobian, Jet
from .steps import Edge, Step, edge_of, pull_back, untracked
from .tables import Table

#: How far a backward may miss being linear. It may compute in half precision, whatever its dtype.
_TOLERANCE = 1e-2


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


def _other_sources(gradients: Sequence[Tensor | None], known: Sequence[Edge]) -> list[Edge]:
    """Returns the leaves that a backward has read other than through the `known` edges.

    A custom Function's backward may read any tensor that it has captured.
    """
    pending = [edge_of(r) for r in gradients if r is not None and r.requires_grad]
    seen, leaves = set(known), []
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            pending += edge[0].next_functions
            if not edge[0].next_functions:
                leaves.append(edge)
    return leaves


def _cotangents(step: Step) -> list[Tensor]:
    # A formula may treat a zero cotangent specially, and is linear in any other.
    results = (step.results[i] for i in step.used)
    ones = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in results]
    found: list[Tensor] = internals.create_differentiable(ones)
    return found


def _shared_table(given: Sequence[Jet], dims: Sequence[int] | None) -> Table:
    """Returns a table for all arguments, which does not change along the dimensions that mix."""
    if dims is None:
        unions = (tables.union((x.first.table,), tuple(range(len(x.shape)))) for x in given)
        return tables.union(tuple(tables.viewed(table, ()) for table in unions))
    shape = tuple(map(max, zip(*(jet.shape for jet in given), strict=True)))
    spread = (d for d, size in enumerate(shape) if any(jet.shape[d] < size for jet in given))
    return tables.union(tuple(jet.first.table for jet in given), tuple(sorted({*dims, *spread})))


def table_for(table: Table, ndim: int, dims: Sequence[int] | None = None) -> Table:
    """Returns the shared table for a tensor that may lack the dimensions that mix."""
    sizes = table.sizes
    if len(sizes) != ndim:
        sizes = tuple(size for dim, size in enumerate(sizes) if dim not in (dims or ()))
    return tables.viewed(table, sizes + (1,) * (ndim - len(sizes)))


def directions(
    given: Sequence[Jet], dims: Sequence[int] | None = None, least_ndim: int = 0
) -> tuple[Table, list[Tensor]]:
    """Returns a table for all the jets, and their Jacobians in it, as [slots, *shape] each."""
    ndim = max(least_ndim, *(len(jet.shape) for jet in given))
    padded = [jets.broadcast(x, (1,) * (ndim - len(x.shape)) + x.shape) for x in given]
    table = _shared_table(padded, dims)
    return table, [
        jets.in_slots(x.first, table_for(table, ndim, dims))
        .expand(table.slots, *x.shape)
        .reshape(table.slots, *jet.shape)
        for x, jet in zip(padded, given, strict=True)
    ]


class NeedsWholePasses(Exception):
    """Raised for a node that backward passes can go through, and that has no Jacobian."""


def _inner_product(xs: Sequence[Tensor | None], ys: Sequence[Tensor | None]) -> tuple[Any, Any]:
    """Returns the real inner product of two lists, and the sum of its terms' magnitudes."""
    pairs = ((x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None)
    terms = [(x.detach().conj() * y.detach()).real.float() for x, y in pairs]
    return sum(term.sum() for term in terms), sum(term.abs().sum() for term in terms)


def _check_linear(
    step: Step, edges: list[Edge], cotangents: list[Tensor], gradients: list[Tensor | None]
) -> None:
    """Checks that a user's backward is the linear map that autograd has recorded for it.

    It is not if it clips or normalises its cotangent, or detaches it. So the backward runs again,
    on a large cotangent of the other sign, and its result must agree with the transposed record.
    """
    factor = -4.0 if any(u.dtype == torch.float16 for u in cotangents) else -1024.0
    others = [factor * untracked(u) for u in cotangents]
    again = pull_back([(step.node, i) for i in step.used], others, edges)
    probes = [
        jets.plus(r, jets.times(s, 1 / factor)) for r, s in zip(gradients, again, strict=True)
    ]
    probes = [probe if probe is None else untracked(probe) for probe in probes]
    found, size = _inner_product(probes, again)
    transposed = _pull_back(gradients, probes, list(map(edge_of, cotangents)))
    recorded, other_size = _inner_product(transposed, others)
    differs = abs(found - recorded) > _TOLERANCE * (size + other_size)
    if not isinstance(differs, Tensor):
        return
    differs = internals.is_any_true(differs)
    if not tracing.has_values(differs):
        message = (
            f"laplacian: {step.node.name()} is not linear in the incoming gradient, or hides it "
            "from autograd. That is supported only without torch.compile"
        )
        internals.check_linalg_errors(differs.int(), message)
    elif differs:
        raise NeedsWholePasses(f"{step.node.name()} is not linear in the incoming gradient")


def by_backward(step: Step, dims: Sequence[int] | None = None) -> list[Jet | None]:
    """Returns the jets of any operator's results.

    By default each element of a result counts as depending on all elements of the arguments. With
    `dims`, the operator mixes elements only along those, and the other dimensions stay sparse. The
    arguments then broadcast, and a result has their dimensions or lacks all of `dims`.
    """
    sources = {edge: jet for edge, jet in zip(step.edges, step.inputs, strict=True) if jet}
    cotangents = _cotangents(step)
    ends = list(map(edge_of, cotangents))
    gradients = pull_back([(step.node, i) for i in step.used], cotangents, list(sources))
    if isinstance(step.node, BackwardCFunction):
        _check_linear(step, list(sources), cotangents, gradients)
        others = _other_sources(gradients, [*sources, *ends])
        found = zip(others, step.jets_at(others, True), strict=True)
        sources |= {edge: jet for edge, jet in found if jet}
        gradients += [None] * (len(sources) - len(gradients))
    given = list(sources.values())
    seeds = [x.laplacian if x.laplacian is None else x.laplacian.expand(x.shape) for x in given]
    laplacians = _pull_back(gradients, seeds, ends)
    jacobians: list[Jacobian | None] = [None] * len(ends)

    if all(jet.jacobian for jet in given):
        ndims = [] if dims is None else [len(step.results[i].shape) for i in step.used]
        table, rows = directions(given, dims, max(ndims, default=0))
        pulled = _for_each_slot(gradients, rows, ends if step.is_linear else [*ends, *sources])
        if not step.is_linear:
            curvatures = _pull_back(pulled[len(ends) :], rows, ends)
            laplacians = list(map(jets.plus, laplacians, curvatures))
        for place, (i, values) in enumerate(zip(step.used, pulled, strict=False)):
            if values is not None:
                of_result = table_for(table, len(step.results[i].shape), dims)
                jacobians[place] = Jacobian.of(of_result, untracked(values))

    results: list[Jet | None] = [None] * len(step.results)
    for i, jacobian, laplacian in zip(step.used, jacobians, laplacians, strict=True):
        if jacobian or laplacian is not None:
            laplacian = None if laplacian is None else untracked(laplacian)
            results[i] = Jet(step.results[i].shape, jacobian, laplacian)
    return results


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
