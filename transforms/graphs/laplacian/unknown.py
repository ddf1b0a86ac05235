"""The rule for a node that no table lists, such as that of a custom Function.

It is the generic rule, after checks that the node's backward is what that rule takes it for: a
linear map of the cotangents, which autograd has recorded.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...autograd import gradient_hooks
from ...core import errors, internals, tracing
from . import elementwise, generic, jets
from .generic import Backward
from .jets import Jet
from .steps import Edge, NeedsWholePasses, Step, edge_of, pull_back, results_of, untracked

#: How far a backward may miss being linear. It may compute in half precision, whatever its dtype.
_TOLERANCE = 1e-2


def _graph_of(gradients: Sequence[Tensor | None], known: Container[Edge]) -> set[Edge]:
    """Returns the edges that lead to the gradients, from the `known` edges or from leaves."""
    pending = [edge_of(r) for r in gradients if r is not None and r.requires_grad]
    seen: set[Edge] = set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            pending += () if edge in known else edge[0].next_functions
    return seen


def _holds(condition: Tensor, message: str) -> bool:
    """Whether it holds in any sample. A graph cannot tell, and raises the message when it runs."""
    holds = internals.is_any_true(condition)
    if tracing.has_values(holds):
        return bool(holds)
    errors.raise_in_graph(holds, message)
    return False


def _inner_product(xs: Sequence[Tensor | None], ys: Sequence[Tensor | None]) -> tuple[Any, Any]:
    """Returns the real inner product of two lists, and the sum of its terms' magnitudes."""
    pairs = ((x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None)
    terms = [(x.detach().conj() * y.detach()).real.float() for x, y in pairs]
    return sum(term.sum() for term in terms), sum(term.abs().sum() for term in terms)


def _uneven(like: Tensor, mean: float) -> Tensor:
    """Returns a tensor like the given one, whose elements lie within 1 of `mean`."""
    places = torch.arange(like.numel(), dtype=torch.float32, device=like.device)
    return (mean + (2.4 * places).cos()).view(like.shape).to(like.dtype)


def _check_linear(step: Step, backward: Backward, factor: float) -> None:
    """Checks that a user's backward is the linear map that autograd has recorded for it.

    It is not if it clips or normalises its cotangent, or detaches it. So the backward runs again,
    on a cotangent that is `factor` times as large, and must agree with the transposed record.
    """
    others = [factor * _uneven(u, 0.5) for u in backward.cotangents]
    again = pull_back([(step.node, i) for i in step.used], others, list(backward.sources))
    pairs = zip(backward.gradients, again, strict=True)
    sums = (jets.plus(r, jets.times(other, 1 / factor)) for r, other in pairs)
    # Both sides are multiplied by these. They follow the gradients, so that little cancels.
    probes = [x if x is None else untracked(x) * _uneven(x, 1.1) for x in sums]
    found, size = _inner_product(probes, again)
    recorded, other_size = _inner_product(backward.transposed(probes), others)
    differs = abs(found - recorded) > _TOLERANCE * (size + other_size)
    reason = f"{step.node.name()} is not linear in the incoming gradient"
    if isinstance(differs, Tensor) and _holds(differs, f"laplacian cannot be compiled: {reason}"):
        raise NeedsWholePasses(reason)


def _check_recorded(step: Step, backward: Backward) -> None:
    """Raises if autograd cannot trace a gradient back to the cotangents, unless that is zero."""
    message = f"laplacian does not support {step.node.name()}, which has no second derivative"
    for r in backward.gradients:
        is_hidden = _graph_of([r], backward.sources).isdisjoint(backward.ends)
        if r is not None and is_hidden and _holds(r != 0, message):
            raise RuntimeError(message)


def _of_function(step: Step) -> list[Jet | None]:
    if gradient_hooks.is_module_hook(step.node):
        raise NeedsWholePasses("a module's backward hook may change a gradient")
    backward = generic.record(step)
    extreme = 2.0**8 if any(u.dtype == torch.float16 for u in backward.cotangents) else 2.0**40
    for factor in -extreme, 1 / extreme:
        _check_linear(step, backward, factor)
    own = [(step.node, i) for i in range(len(step.results))]
    known = {*backward.sources, *backward.ends, *own}
    graph = _graph_of(backward.gradients, known)
    # A backward of elementwise operators on one shape shows that the Function is elementwise.
    shapes = {results_of(node)[i].shape for node, i in graph | known}
    if len(shapes) == 1 and all(node.name() in elementwise.RULES for node, _ in graph - known):
        return generic.from_record(step, backward, dims=())
    # The backward may read any tensor that it has captured, and so reach leaves past its sources.
    leaves = [edge for edge in graph - known if not edge[0].next_functions]
    for edge, jet in zip(leaves, step.jets_at(leaves, True), strict=True):
        if jet:
            backward.sources[edge] = jet
            backward.gradients.append(None)
    return generic.from_record(step, backward, dims=None)


def formula(step: Step) -> list[Jet | None]:
    if isinstance(step.node, BackwardCFunction):
        return _of_function(step)
    backward = generic.record(step)
    _check_recorded(step, backward)
    return generic.from_record(step, backward, dims=None)
