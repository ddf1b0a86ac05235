"""torch.autograd.grad and backward inside a transform.

They act at the innermost level that is no vmap, or on plain tensors if there is none. The graph of
a mapped tensor is that of the whole batch, in which each sample has a part of its own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..core import batch_dims, errors, internals, levels, wrappers
from ..core.batch_dims import Layout, Tensors
from ..core.levels import Level
from ..core.type_names import Function
from ..runs import accumulation
from ..runs.run import running
from . import deferred_gradients, mapped_leaves, nested_passes, summed_gradients

#: An output or an input of a backward pass.
Target = Tensor | GradientEdge


class _Options(NamedTuple):
    """The arguments of the autograd engine that follow the outputs and their cotangents."""

    keep_graph: bool
    create_graph: bool
    inputs: tuple[Target, ...]
    allow_unreachable: bool
    accumulate_grad: bool


Engine = Callable[[Sequence[Target], Tensors, _Options], Tensors]


class NextPass:
    #: Whether the next backward pass must leave its graph, so that it can be tried again.
    keeps_graph = False


def next_pass() -> NextPass:
    return levels.state(0).part(NextPass)


class _SumOverSamples(Tensor):
    """The `.grad` of a tensor that the samples share, until their vmap ends."""

    total: Tensor

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "vmap: backward() has added up all samples' gradients in the .grad of a tensor that "
            "they share, so it can be read only after vmap. Use torch.func.grad for each sample's."
        )


def _reveal(leaf: Tensor) -> None:
    """Makes the summed `.grad` readable again."""
    if type(hidden := leaf.grad) is _SumOverSamples:
        leaf.grad = hidden.total


class _Pass:
    """A backward pass under the innermost vmaps. It runs on the batches in their wrappers."""

    def __init__(self, engine: Engine, outputs: Sequence[Target], mapped: Sequence[Tensor]) -> None:
        self.engine, (self.acting, vmaps) = engine, mapped_leaves.acting_level()
        self.outputs, self.layouts = zip(*map(self.peel, outputs), strict=True)
        names = {name for t in mapped for name in self.peel(t)[1]}
        #: The vmaps whose batch dims the pass takes off. Any other maps only the cotangents, and
        #: runs the pass as it does all code.
        self.vmaps = [level for level in vmaps if -level.number in names]
        self.sizes = {level.number: level.size for level in self.vmaps}
        #: How many of the innermost levels are among those, and can be left for the pass.
        self.idle = len(list(itertools.takewhile(self.vmaps.__contains__, reversed(vmaps))))

    def peel(self, tensor: Any) -> tuple[Any, Layout]:
        return batch_dims.peel(tensor, self.acting) if isinstance(tensor, Tensor) else (tensor, [])

    def lacking(self, layout: Layout) -> tuple[Level, ...]:
        """Returns the vmaps whose samples share a tensor of that layout."""
        return tuple(level for level in self.vmaps if -level.number not in layout)

    def seed(self, gradient: Tensor, layout: Layout) -> Tensor:
        """Returns a cotangent in its output's layout, summed over the samples that share that."""
        inner, own = self.peel(gradient)
        summed = [-level.number for level in self.lacking(layout)]
        others = [name for name in own if name < 0 and -name not in self.sizes]
        inner = batch_dims.arrange(inner, own, summed + others + layout, self.sizes)
        inner = inner.sum(list(range(len(summed)))) if summed else inner
        return batch_dims.wrap(inner, others + layout, others)

    def run(self, gradients: Tensors, options: _Options) -> Tensors:
        pairs = zip(gradients, self.layouts, strict=True)
        seeds = tuple(g if g is None else self.seed(g, layout) for g, layout in pairs)
        with levels.outside(self.idle):
            return self.engine(self.outputs, seeds, options)

    def result(self, gradient: Tensor | None, layout: Layout) -> Tensor | None:
        """Wraps the gradient of a batch as its input, which has that layout, is wrapped."""
        if gradient is None:
            return None
        inner, own = self.peel(gradient)
        return batch_dims.wrap(inner, [name if name < 0 else layout[name] for name in own])

    def gradients(self, seeds: Tensors, options: _Options) -> Tensors:
        """Does what autograd.grad does. Inputs that the same vmaps share are taken together."""
        pairs = [self.peel(x) for x in options.inputs]
        found: dict[int, Tensor | None] = {}
        groups = sorted({self.lacking(layout) for _, layout in pairs}, key=len, reverse=True)
        for shared in groups:
            group = [i for i, (_, layout) in enumerate(pairs) if self.lacking(layout) == shared]
            keeps = options.keep_graph or bool(shared) or shared != groups[-1]
            own = options._replace(keep_graph=keeps, inputs=tuple(pairs[i][0] for i in group))

            def once(given: Tensors, group: list[int] = group, own: _Options = own) -> Tensors:
                batches = self.run(given, own)
                return [self.result(g, pairs[i][1]) for g, i in zip(batches, group, strict=True)]

            results = self.for_each_sample(once, seeds, shared) if shared else once(seeds)
            found.update(zip(group, results, strict=True))
        return tuple(found[i] for i in range(len(pairs)))

    def for_each_sample(
        self, once: Callable[[Tensors], Tensors], seeds: Tensors, shared: Sequence[Level]
    ) -> Tensors:
        """Runs a pass for each sample of those vmaps, with zeros for the others' cotangents."""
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

    def accumulate(self, seeds: Tensors, options: _Options) -> None:
        """Does what backward() does. A shared leaf gets the sum, hidden until its vmap ends."""
        leaves = list(nested_passes.leaves_of(self.outputs))
        for leaf in leaves:
            _reveal(leaf)
        noted = list(mapped_leaves.noted())
        own = {id(batch) for batch, *_ in noted}
        inputs = tuple(self.peel(x)[0] for x in options.inputs)
        with accumulation.adding_once([leaf for leaf in leaves if id(leaf) not in own]):
            self.run(seeds, options._replace(inputs=inputs))
        for batch, layout, t in noted:
            if batch.grad is not None and not self.lacking(layout):
                gradient, batch.grad = batch_dims.wrap(batch.grad, layout), None
                t.grad = gradient if t.grad is None else t.grad + gradient
        for leaf in leaves:
            if (total := leaf.grad) is not None and self.vmaps:
                with levels.outside(self.idle):
                    hidden = total.as_subclass(_SumOverSamples)
                hidden.total = total
                with internals.DisableTorchFunctionSubclass():
                    leaf.grad = hidden
                levels.at_exit(self.vmaps[0].number, functools.partial(_reveal, leaf))


def _as_edge(target: Target) -> Target:
    """Replaces a tensor among backward's `inputs`, on which the engine would call retain_grad.

    The engine's own call raises under a transform.
    """
    if not isinstance(target, Tensor):
        return target
    target.retain_grad()
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(target)


def _is_mapped(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and internals.is_batchedtensor(x)


def _is_only_captured(output: Target, inputs: Sequence[Target]) -> bool:
    """Whether the output's vmap is outside the grad or jvp of each input, and so is a constant."""
    return _is_mapped(output) and all(
        isinstance(x, Tensor)
        and internals.is_gradtrackingtensor(x)
        and not 0 < internals.maybe_get_level(x) <= internals.maybe_get_level(output)
        for x in inputs
    )


def _refuse_outer_inputs(output: Target, inputs: Sequence[Target]) -> None:
    """Raises for an input from outside the output's level, to which autograd would find no path."""
    first = batch_dims.peel(output)[0] if isinstance(output, Tensor) else None
    if first is None or not internals.is_gradtrackingtensor(first):
        return
    own = internals.maybe_get_level(first)
    for x in inputs:
        if isinstance(x, Tensor) and -1 <= internals.maybe_get_level(batch_dims.peel(x)[0]) < own:
            raise RuntimeError(
                "autograd cannot differentiate in a tensor from outside the grad or jvp in "
                "which it runs. Use x = x.clone().requires_grad_() inside the function."
            )


def run_backward(
    stock: Function,
    outputs: Sequence[Target],
    seeds: Tensors,
    keep_graph: bool,
    create_graph: bool,
    inputs: tuple[Target, ...],
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    **kwargs: object,
) -> Tensors | None:
    """Handles _engine_run_backward, through which autograd.grad and backward both go."""
    keep_graph, next_pass().keeps_graph = keep_graph or next_pass().keeps_graph, False
    # The later runs of a vmap share the part of the graph that has gathered their arguments.
    keep_graph = keep_graph or (accumulate_grad and any(run.group for run in running()))
    if wrappers.runs_with_shadows:
        given = outputs, seeds, inputs
        outputs, seeds, inputs = internals.tree_map_only(Tensor, wrappers.shadow_or_self, given)
    options = _Options(keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad)
    nested_passes.refuse_recomputed(inputs)

    def engine(outputs: Sequence[Target], seeds: Tensors, options: _Options) -> Tensors:
        targets = awaited = options.inputs
        if accumulate_grad:
            targets, awaited = tuple(map(_as_edge, options.inputs)), ()
            nested_passes.refuse_lost_gradients(outputs, options.inputs)
        flags = {"allow_unreachable": allow_unreachable, "accumulate_grad": accumulate_grad}

        def backward() -> Tensors:
            found: Tensors = stock(outputs, seeds, *options[:2], targets, **flags, **kwargs)
            return found

        with levels.backward_on_this_thread(), nested_passes.awaiting(awaited):
            return deferred_gradients.with_one_product_each(backward, outputs, targets)

    for seed in filter(_is_mapped, seeds):
        # zeros_like(y, requires_grad=True) marks only the wrapper, which autograd never sees.
        with levels.outside():
            is_marked = seed.requires_grad
        if is_marked:
            seed.requires_grad_()
    if any(map(_is_mapped, outputs)) and allow_unreachable and not accumulate_grad:
        # The engine would refuse such an output, since it does not require a gradient.
        pairs = [p for p in zip(outputs, seeds, strict=True) if not _is_only_captured(p[0], inputs)]
        if not pairs:
            return (None,) * len(inputs)
        outputs, seeds = zip(*pairs, strict=True)
    if outputs:
        _refuse_outer_inputs(outputs[0], inputs)
    mapped = [t for t in (*outputs, *(seeds if accumulate_grad else inputs)) if _is_mapped(t)]
    if not mapped:
        return engine(outputs, seeds, options)
    backward = _Pass(engine, outputs, mapped)
    if accumulate_grad:
        backward.accumulate(seeds, options)
        return None
    return backward.gradients(seeds, options)
