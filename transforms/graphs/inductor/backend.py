"""A torch.compile back end that rewrites a graph with transforms, and hands it to another one.

torch.compile's default back end is put behind it; see NOTE [ Why the compilers are hooked ]. It
cannot be Inductor's `pre_grad_custom_pass`, since it also wraps the compiled function.
"""

import functools
from collections.abc import Callable

import torch
from torch import fx

from ...core import internals, wrappers
from .. import compiler_internals
from ..dynamo import control_flow
from ..nodes import function_name, takes_derivative, tensors_of

Compiled = Callable[..., object]
#: It takes Dynamo's graph and the example inputs.
Backend = Callable[..., Compiled]

#: A compiled function asks for huge pages if it may make a CPU tensor with this many elements.
_LARGE_NUMEL = 1 << 18


def _rewrite(module: fx.GraphModule) -> bool:
    """Retraces Dynamo's graph into ATen calls and runs the passes. Returns False if it cannot."""
    # torch imports this module, and these import sympy, which is slow.
    from .. import retracing
    from ..factored.rewrite import keep_factors
    from ..sparsity.entrywise import gather_early

    if not (traced := retracing.trace_aten_calls(module)):
        return False
    has_changed = keep_factors(traced.module, traced.may_be_differentiated)
    if traced.had_checkpoints and traced.may_be_differentiated and not has_changed:
        return False
    placeholders = (m.graph.find_nodes(op="placeholder") for m in (module, traced.module))
    inputs = {
        ours: compiler_internals.real_input(dynamos)
        for dynamos, ours in zip(*placeholders, strict=True)
        if compiler_internals.is_guardable(dynamos)
    }
    gather_early(traced.module, inputs, lift=True)
    retracing.replace_graph(module, traced.module)
    return True


def _has_transforms(module: fx.GraphModule) -> bool:
    nodes = module.graph.nodes
    return takes_derivative(nodes) or "_vmap_increment_nesting" in map(function_name, nodes)


def _may_have_large_tensors(module: fx.GraphModule) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    tensors = (wrappers.plain(x) for node in module.graph.nodes for x in tensors_of(node))
    return any(x.is_cpu and not statically_known_true(x.numel() < _LARGE_NUMEL) for x in tensors)


def _with_huge_pages(compiled: Compiled) -> Compiled:
    """Turns on the allocator's huge-page advice during each call, as an eager transform does."""
    advise = internals.direct_call(torch.ops._vmap.advise_huge_pages.default)

    @functools.wraps(compiled)
    def run(*args: object) -> object:
        advise(True)
        try:
            return compiled(*args)
        finally:
            advise(False)

    return run


def _without_autocast(compiled: Compiled) -> Compiled:
    # With the attributes of `compiled`, torch 2.6 would take this for its own wrapper and drop it.
    @functools.wraps(compiled, updated=())
    def run(*args: object) -> object:
        with internals.disable_autocast():
            return compiled(*args)

    return run


def below_transforms(backend: Backend) -> Backend:
    """Returns a back end that gives `backend` the ATen calls below the transforms, optimised."""

    def compile_graph(module: fx.GraphModule, *args: object, **kwargs: object) -> Compiled:
        # A ZeroTensor has no memory, and yet Inductor would reuse its buffer. Inductor copies this
        # table when it first compiles, so the entry is made for a graph without transforms too.
        zero_tensor = torch.ops.aten._efficientzerotensor.default
        compiler_internals.inductor_decompositions().setdefault(zero_tensor, torch.zeros)
        if not _has_transforms(module):
            return backend(module, *args, **kwargs)
        is_rewritten = _rewrite(module)
        is_large = _may_have_large_tensors(module)
        if is_rewritten and compiler_internals.is_any_autocast_enabled():
            # The graph now holds autocast's casts, and must get no others, here or when it runs.
            with internals.disable_autocast():
                compiled = _without_autocast(backend(module, *args, **kwargs))
        else:
            compiled = backend(module, *args, **kwargs)
        return _with_huge_pages(compiled) if is_large else compiled

    def compile_with_loops(module: fx.GraphModule, *args: object, **kwargs: object) -> Compiled:
        with control_flow.for_inductor(module):
            return compile_graph(module, *args, **kwargs)

    return compile_with_loops
