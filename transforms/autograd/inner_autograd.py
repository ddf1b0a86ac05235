"""requires_grad_, autograd.grad and backward inside a transform.

They act at the innermost level that is no vmap, or on plain tensors if there is none. The graph of
a mapped tensor is that of the whole batch, in which each sample has a part of its own.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import batch_dims, errors, internals, levels, rebinding, tracing, wrappers
from ..core.batch_dims import Layout
from ..core.levels import VMAP, Level
from ..runs import vmap_runs
from . import nested_passes, summed_gradients


class _MappedLeaves(dict[int, tuple[Tensor, Layout, weakref.ref[Tensor]]]):
    """The mapped tensors of one vmap that get a `.grad`.

    Autograd fills that of the batch inside. So each entry has, by that batch's id: the batch, its
    layout, and the mapped tensor to which the gradient is moved.
    """


class NextPass:
    #: Whether the next backward pass must leave its graph, so that it can be tried again.
    keeps_graph = False


def next_pass() -> NextPass:
    return levels.state(0).part(NextPass)


def _note_leaf(batch: Tensor, layout: Layout, mapped: Tensor) -> None:
    outermost = -max(name for name in layout if name < 0)
    leaves = levels.state(outermost).part(_MappedLeaves)
    leaves.setdefault(id(batch), (batch, layout, weakref.ref(mapped)))


class _SumOverSamples(Tensor):
    """The `.grad` of a tensor that the samples share, until their vmap ends."""

    total: Tensor

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "vmap: backward() has added up all samples' gradients in the .grad of a tensor that "
            "they share, so it can be read only after vmap. Use torch.func.grad for each sample's."
        )


def _acting_level() -> tuple[int, list[Level]]:
    """The level at which autograd acts, and the vmaps inside it."""
    stack = levels.stack()
    inside = list(itertools.takewhile(lambda level: level.kind == VMAP, reversed(stack)))
    return len(stack) - len(inside), inside[::-1]


def get_requires_grad(mapped: Tensor) -> bool:
    """Tensor.requires_grad, of a mapped tensor."""
    return not tracing.is_being_compiled() and bool(internals.get_unwrapped(mapped).requires_grad)


def _set(stock: Any, tensor: Tensor, value: bool) -> Tensor:
    internals.set_inplace_requires_grad_allowed(True)
    try:
        stock(tensor, value)
    finally:
        internals.set_inplace_requires_grad_allowed(False)
    return tensor


def requires_grad_(stock: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    """Tensor.requires_grad_."""
    if internals.get_inplace_requires_grad_allowed() or tracing.is_being_compiled():
        return stock(tensor, requires_grad)
    if torch.overrides.has_torch_function_unary(tensor):
        return stock(tensor, requires_grad)
    acting, vmaps = _acting_level()
    if (
        requires_grad
        and wrappers.is_inexact(tensor)
        and not (tensor.requires_grad and tensor.is_leaf)
    ):
        for level in vmaps:
            if level.number not in wrappers.mapping_levels(tensor):
                rebinding.become_mapped(tensor, level)
    inner, layout = batch_dims.peel(tensor, acting)
    is_captured = acting > 0 and internals.maybe_get_level(inner) != acting
    if not requires_grad or (inner.requires_grad and not is_captured):
        _set(stock, inner, requires_grad)
    elif (inner is tensor and not is_captured) or not rebinding.can_rebind(tensor):
        _set(stock, inner, True)
    else:
        # A view, since the tensor itself may be the caller's, or belong to no level.
        with torch.enable_grad():
            leaf = _set(stock, inner.view_as(inner), True)
        if inner is tensor:
            rebinding.rebind_until_exit(tensor, leaf, acting, lambda old, new: None)
        else:
            rebinding.rebind(tensor, batch_dims.wrap(leaf, layout))
            _note_leaf(leaf, layout, tensor)
    return tensor


def retain_grad(stock: Any, tensor: Tensor) -> None:
    """Tensor.retain_grad."""
    nested_passes.refuse_recomputed([tensor])
    inner, layout = batch_dims.peel(tensor, _acting_level()[0])
    with levels.outside():
        stock(inner)
    if inner is not tensor:
        _note_leaf(inner, layout, tensor)


def _reveal(leaf: Tensor) -> None:
    if type(hidden := leaf.grad) is _SumOverSamples:
        leaf.grad = hidden.total


class _Pass:
    """A backward pass from results that the innermost vmaps map."""

    def __init__(self, engine: Any, outputs: Sequence[Tensor], mapped: Sequence[Tensor]) -> None:
        self.engine, (self.acting, vmaps) = engine, _acting_level()
        self.outputs, self.layouts = zip(*map(self.peel, outputs), strict=True)
        names = {name for t in mapped for name in self.peel(t)[1]}
        #: Other vmaps map only the incoming gradients, and run the pass as they do any code.
        self.vmaps = [level for level in vmaps if -level.number in names]
        self.sizes = {level.number: level.size for level in self.vmaps}
        self.idle = len(list(itertools.takewhile(self.vmaps.__contains__, reversed(vmaps))))

    def peel(self, tensor: Any) -> tuple[Any, Layout]:
        return batch_dims.peel(tensor, self.acting) if isinstance(tensor, Tensor) else (tensor, [])

    def lacking(self, layout: Layout) -> tuple[Level, ...]:
        return tuple(level for level in self.vmaps if -level.number not in layout)

    def seed(self, gradient: Tensor, layout: Layout) -> Tensor:
        """In the layout of its output, and summed over the samples that share that."""
        inner, own = self.peel(gradient)
        summed = [-level.number for level in self.lacking(layout)]
        others = [name for name in own if name < 0 and -name not in self.sizes]
        inner = batch_dims.arrange(inner, own, summed + others + layout, self.sizes)
        inner = inner.sum(list(range(len(summed)))) if summed else inner
        return batch_dims.wrap(inner, others + layout, others)

    def run(self, gradients: Sequence[Any], *options: Any) -> Any:
        pairs = zip(gradients, self.layouts, strict=True)
        seeds = tuple(g if g is None else self.seed(g, layout) for g, layout in pairs)
        with levels.outside(self.idle):
            return self.engine(self.outputs, seeds, *options)

    def result(self, gradient: Tensor | None, layout: Layout) -> Tensor | None:
        if gradient is None:
            return None
        inner, own = self.peel(gradient)
        return batch_dims.wrap(inner, [name if name < 0 else layout[name] for name in own])

    def gradients(self, seeds: Any, keep: bool, create: bool, inputs: Any, unused: bool) -> Any:
        pairs = [self.peel(x) for x in inputs]
        found: dict[int, Tensor | None] = {}
        groups = sorted({self.lacking(layout) for _, layout in pairs}, key=len, reverse=True)
        for shared in groups:
            group = [i for i, (_, layout) in enumerate(pairs) if self.lacking(layout) == shared]
            options = keep or bool(shared) or shared != groups[-1], create

            def once(given: Any, group: Any = group, options: Any = options) -> list[Any]:
                batches = self.run(
                    given, *options, tuple(pairs[i][0] for i in group), unused, False
                )
                return [self.result(g, pairs[i][1]) for g, i in zip(batches, group, strict=True)]

            results = self.for_each_sample(once, seeds, shared) if shared else once(seeds)
            found.update(zip(group, results, strict=True))
        return tuple(found[i] for i in range(len(pairs)))

    def for_each_sample(self, once: Any, seeds: Any, shared: Sequence[Level]) -> list[Any]:
        errors.report_loop(
            "autograd.grad in a tensor that the samples share must run once for each sample, "
            "which torch.func.grad need not"
        )
        number: Any = 0
        for level in shared:
            number = number * level.size + batch_dims.numbers(level)
        with summed_gradients.one_sample_at_a_time():
            rows = [
                once([g if g is None else g.where(number.eq(i).to(g.device), 0) for g in seeds])
                for i in range(math.prod(level.size for level in shared))
            ]
        return [
            None if gs[0] is None else torch.stack(gs)[number[None].to(gs[0].device)][0]
            for gs in zip(*rows, strict=True)
        ]

    def accumulate(self, seeds: Any, keep: bool, create: bool, inputs: Any) -> None:
        leaves = list(nested_passes.leaves_of(self.outputs))
        for leaf in leaves:
            _reveal(leaf)
            for run in vmap_runs.running():
                with levels.outside(self.idle):
                    before = None if leaf.grad is None else leaf.grad.clone()
                run.undos.append(functools.partial(setattr, leaf, "grad", before))
        self.run(seeds, keep, create, tuple(self.peel(x)[0] for x in inputs), True, True)
        noted = (state.part(_MappedLeaves).values() for state in levels.states())
        for batch, layout, alive in itertools.chain.from_iterable(noted):
            if batch.grad is not None and not self.lacking(layout) and (t := alive()) is not None:
                gradient, batch.grad = batch_dims.wrap(batch.grad, layout), None
                t.grad = gradient if t.grad is None else t.grad + gradient
        for leaf in leaves:
            if (total := leaf.grad) is not None and self.vmaps:
                with levels.outside(self.idle):
                    hidden = total.as_subclass(_SumOverSamples)
                hidden.total = total
                with internals.DisableTorchFunctionSubclass():
                    leaf.grad = hidden
                levels.at_exit(self.vmaps[0].number, lambda leaf=leaf: _reveal(leaf))  # type: ignore[misc]


def _as_edge(target: Any) -> Any:
    """For a tensor among backward's `inputs` the engine calls retain_grad, which refuses."""
    if not isinstance(target, Tensor):
        return target
    target.retain_grad()
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(target)


def _is_inside(tensor: object, level: int) -> bool:
    """Whether it is the wrapper of a grad or a jvp that began inside that level."""
    return (
        isinstance(tensor, Tensor)
        and internals.is_gradtrackingtensor(tensor)
        and not 0 < internals.maybe_get_level(tensor) <= level
    )


def run_backward(
    stock: Any,
    outputs: Any,
    seeds: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Any,
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    **kwargs: Any,
) -> Any:
    """_engine_run_backward, through which autograd.grad and backward both go."""
    keep_graph, next_pass().keeps_graph = keep_graph or next_pass().keeps_graph, False
    nested_passes.refuse_recomputed(inputs)

    def engine(*args: Any) -> Any:
        targets = tuple(map(_as_edge, args[4])) if args[6] else args[4]
        if args[6]:
            nested_passes.refuse_lost_gradients(args[0], args[4])
        awaited = () if args[6] else targets
        with levels.backward_on_this_thread(), nested_passes.awaiting(awaited):
            return stock(
                *args[:4], targets, allow_unreachable=args[5], accumulate_grad=args[6], **kwargs
            )

    def is_mapped(t: object) -> bool:
        return isinstance(t, Tensor) and internals.is_batchedtensor(t)

    for seed in filter(is_mapped, seeds):
        # zeros_like(y, requires_grad=True) marks only the wrapper, which autograd never sees.
        with levels.outside():
            is_marked = seed.requires_grad
        if is_marked:
            seed.requires_grad_()
    if any(map(is_mapped, outputs)) and allow_unreachable and not accumulate_grad:
        # A transform's function may return a mapped tensor that it has only captured.
        pairs = [
            (y, seed)
            for y, seed in zip(outputs, seeds, strict=True)
            if not (
                is_mapped(y) and all(_is_inside(x, internals.maybe_get_level(y)) for x in inputs)
            )
        ]
        if not pairs:
            return (None,) * len(inputs)
        outputs, seeds = zip(*pairs, strict=True)
    mapped = [t for t in (*outputs, *(seeds if accumulate_grad else inputs)) if is_mapped(t)]
    first = batch_dims.peel(outputs[0])[0] if outputs and isinstance(outputs[0], Tensor) else None
    if (
        first is not None
        and internals.is_gradtrackingtensor(first)
        and internals.maybe_get_level(first) > 0
    ):
        for x in inputs:
            inner = batch_dims.peel(x)[0] if isinstance(x, Tensor) else first
            if -1 <= internals.maybe_get_level(inner) < internals.maybe_get_level(first):
                raise RuntimeError(
                    "autograd cannot differentiate in a tensor from outside the grad or jvp in "
                    "which it runs. Use x = x.clone().requires_grad_() inside the function."
                )
    if not mapped:
        options = keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad
        return engine(outputs, seeds, *options)
    backward = _Pass(engine, outputs, mapped)
    if accumulate_grad:
        return backward.accumulate(seeds, keep_graph, create_graph, inputs)
    return backward.gradients(seeds, keep_graph, create_graph, inputs, allow_unreachable)
