"""One node of the autograd graph, as a rule of the forward Laplacian sees it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...core import internals
from . import jets
from .jets import Jet
from .tables import Shape

#: torch's stubs describe neither the nodes that it generates nor those of a custom Function.
Node = Any
#: A tensor of the graph: the node of the operator that made it, and its place among the results.
Edge = tuple[Node, int]


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device


class NeedsWholePasses(Exception):
    """Raised for a graph that backward passes can go through, and that jets cannot."""


def _known(size: int | torch.SymInt) -> int:
    """The tables need numbers, so a compiler specialises on each size that the function sees."""
    if isinstance(size, int):
        return size
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if free_unbacked_symbols(size):
        raise NeedsWholePasses("a size depends on data")
    return int(size)


def results_of(node: Node) -> list[Result]:
    found = internals.result_metadata(node)
    return [Result(tuple(map(_known, y.shape)), y.dtype, y.device) for y in found]


def edge_of(tensor: Tensor) -> Edge:
    """Returns where the graph has a tensor that requires a gradient at the innermost level."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    edge: Edge = tensor.view_as(tensor).grad_fn.next_functions[0]  # type: ignore[union-attr]
    return edge


def untracked(tensor: Tensor) -> Tensor:
    """Drops the history at the innermost level. Unlike detach, it keeps that of outer levels."""
    return internals.unwrap_for_grad(tensor, internals.current_level())


def as_factor(tensor: Tensor) -> Tensor:
    """Prepares a tensor of the graph for arithmetic with jets."""
    return jets.widened(untracked(tensor))


def pull_back(
    roots: Sequence[Tensor | Edge], seeds: Sequence[Tensor], edges: Sequence[Edge]
) -> list[Tensor | None]:
    """Runs a differentiable backward pass, and returns the partial derivative at each edge.

    One edge's tensor may have been computed from another's, and the engine would then carry the
    gradient of the first on to the second. A hook on each edge's node cuts that path.
    """
    nodes = {node for node, _ in edges}
    starts = tuple(y if isinstance(y, Tensor) else GradientEdge(*y) for y in roots)
    ends = tuple(GradientEdge(*edge) for edge in edges)

    def run(cut: Callable[[Tensor], Tensor | None]) -> list[Tensor | None]:
        with contextlib.ExitStack() as hooks:
            for node in nodes if len(nodes) > 1 else ():
                hook = node.register_prehook(
                    lambda gs: tuple(g if g is None else cut(g) for g in gs)
                )
                hooks.enter_context(hook)
            return list(internals.run_engine(starts, tuple(seeds), True, True, ends, True, False))

    try:
        return run(lambda _: None)
    except RuntimeError:
        if len(nodes) == 1:
            raise
    # A node between two of the edges, such as attention's, does not accept an undefined gradient.
    return run(torch.zeros_like)


def _integer(saved: int) -> int:
    """Some releases of torch return a negative saved integer as an unsigned one."""
    return (int(saved) + (1 << 63)) % (1 << 64) - (1 << 63)


class Walk(Protocol):
    """What a rule may ask of the walk through the graph."""

    #: The results of the whole function.
    outputs: Sequence[Tensor]
    #: What `writes` has found out about the writes into views on the way to those.
    view_writes: dict[Node, tuple[Tensor, Tensor]]

    def jets_at(
        self, given: Mapping[Edge, Jet | None], targets: Sequence[Edge], wants_jacobian: bool
    ) -> list[Jet | None]: ...


@dataclass
class Step:
    node: Node
    #: For each tensor argument of the operator, where it comes from and its jet.
    edges: Sequence[Edge]
    inputs: list[Jet | None]
    results: Sequence[Result]
    #: The places of the results that need a jet.
    used: Sequence[int]
    #: Whether those jets need a Jacobian.
    wants_jacobian: bool
    #: Whether the operator is linear in the arguments that depend on the inputs.
    is_linear: bool
    #: Whether an earlier operator, such as relu or `where`, may have made elements constant.
    follows_selection: bool
    walk: Walk

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def input(self) -> Jet:
        """The jet of the first argument, for an operator that has no other tensor to depend on."""
        assert self.inputs[0] is not None
        return self.inputs[0]

    def option(self, name: str) -> Any:
        """Returns a saved value as it is. A tensor has its history."""
        return internals.saved_by(self.node, name)

    def tracked(self, name: str) -> Any:
        """Returns a saved tensor, or None, with its history and in the dtype of its jets."""
        x = self.option(name)
        return x if x is None else jets.widened(x)

    def tensor(self, name: str) -> Tensor:
        return as_factor(self.option(name))

    def number(self, name: str) -> Tensor:
        """Returns a saved operand in the dtype of the result's jet."""
        x, (_, dtype, device) = self.tensor(name), self.results[0]
        dtype = jets.dtype_for(dtype)
        if not x.dim() and dtype.itemsize < min(4, x.dtype.itemsize):
            # bfloat16's kernels keep a scalar in float32, on a GPU only if it lies on the CPU.
            dtype, device = torch.float32, x.device
        if not x.dim() and (internals.dispatch_mode_count() or (x.is_cpu and device.type != "cpu")):
            # If it wraps a Python number, a mode is given that number, which few operators take.
            # A copy from the CPU would wait for the device, and a CUDA graph could not capture it.
            x = torch.ones((), dtype=dtype, device=device) * x
        return x if x.dtype == dtype and x.device == device else x.to(device, dtype)

    def integer(self, name: str) -> int:
        return _integer(self.option(name))

    def integers(self, name: str) -> tuple[int, ...]:
        saved = self.option(name)
        return tuple(map(_integer, saved)) if isinstance(saved, Sequence) else (_integer(saved),)

    def dim(self, name: str = "dim") -> int:
        """Returns a saved dimension of the first argument, counted from the front."""
        return self.integer(name) % len(self.input.shape)

    def dims(self, name: str = "dim") -> tuple[int, ...]:
        """Returns the saved dimensions of a reduction, for which none means all."""
        ndim = len(self.input.shape)
        saved = self.integers(name) if ndim and self.option(name) is not None else ()
        return tuple(sorted({dim % ndim for dim in saved} or range(ndim)))

    def typed(self, jet: Jet | None) -> Jet | None:
        """Returns an argument's jet in the dtype of the result."""
        return jet and jets.converted(jet, *self.results[0][1:])

    @property
    def typed_input(self) -> Jet:
        return jets.converted(self.input, *self.results[0][1:])

    def argument(self, place: int) -> Result:
        node, number = self.edges[place]
        return results_of(node)[number]

    def operand(self, place: int) -> Jet | None:
        """Returns the jet of an elementwise operator's argument, promoted and broadcast."""
        jet = self.typed(self.inputs[place])
        return jet and jets.broadcast(jet, self.shape)

    def operands(self) -> list[Jet | None]:
        return list(map(self.operand, range(len(self.inputs))))

    def finite(self, jet: Jet, *derivatives: Tensor) -> Sequence[Tensor]:
        """Drops infinite derivatives at the elements of an argument that have been made constant.

        Such an element is, for example, the square root of a zero from relu. A backward pass meets
        the selection later, and drops the infinity there. Here it would give inf * 0.
        """
        if not self.follows_selection:
            return derivatives
        is_still = jets.is_still(jet)
        return [jets.finite_where(is_still, x) for x in derivatives]

    def for_linear_part(self, jet: Jet) -> Jet:
        """Drops a Jacobian that only the second-order term of this step reads."""
        return jet if self.wants_jacobian else jet.without_jacobian()

    def jets_at(self, targets: Sequence[Edge], wants_jacobian: bool) -> list[Jet | None]:
        """Returns the jets of other tensors of the graph."""
        given = dict(zip(self.edges, self.inputs, strict=True))
        return self.walk.jets_at(given, targets, wants_jacobian)

    def like(self, recomputed: Tensor) -> Jet | None:
        """Returns the jet of the result, which the rule has computed again by simpler operators."""
        return self.jets_at([edge_of(recomputed)], self.wants_jacobian)[0]


#: The jet of an operator's only result, or a list with one for each result.
Found = Jet | None | list[Jet | None]
Formula = Callable[[Step], Found]


class Rule(NamedTuple):
    formula: Formula
    #: Takes which arguments depend on the inputs, and tells whether the operator is linear in them,
    #: at least piece by piece. If so, its Laplacian needs no Jacobian.
    is_linear: Callable[[Sequence[bool]], bool]
    #: Takes the same, and tells whether the operator may make elements constant.
    selects: Callable[[Sequence[bool]], bool] = lambda _: False


def selecting(rule: Rule) -> Rule:
    return rule._replace(selects=lambda _: True)


def linear(formula: Formula) -> Rule:
    return Rule(formula, lambda _: True)


def nonlinear(formula: Formula) -> Rule:
    return Rule(formula, lambda _: False)


def bilinear(formula: Formula, first: int = 0) -> Rule:
    """For a product of the arguments at `first` and after it, to which others may be added."""
    return Rule(formula, lambda varies: not all(varies[first : first + 2]))


def each(names: str, rule: Rule) -> dict[str, Rule]:
    """Gives a rule to nodes. "Mul" stands for MulBackward0, and "Mul:1" for MulBackward1."""
    parts = (name.partition(":") for name in names.split())
    return {f"{operator}Backward{overload or 0}": rule for operator, _, overload in parts}
