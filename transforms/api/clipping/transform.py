"""The public function clipped_grad, which checks its arguments and chooses how to compute."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...core import compiled_forms, internals, levels, logs, subclasses, tracing
from ...core.type_names import Function, PyTree
from ...graphs import compiler_internals
from ...graphs.dynamo import private_traces
from ...runs import private_calls
from . import bounds, eager, processes, traced
from .problem import Clipped, Problem, changed, chunks_of


class ClippingDetails(NamedTuple):
    """What clipped_grad has found for each sample. None of it is clipped, so none is private."""

    #: Each sample's loss, and zero for padding.
    losses: Tensor
    #: Each gradient's norm before clipping, and zero for padding. It is a tree like `max_norm`.
    norms: PyTree
    #: How many samples added nothing because their gradients were not finite, on all ranks.
    not_finite: Tensor
    #: With has_aux, the second result of the loss for each sample. Otherwise None.
    aux: PyTree


class _Options(NamedTuple):
    max_norm: PyTree
    in_dims: PyTree
    randomness: str
    chunk_size: int | None
    has_aux: bool
    return_details: bool
    process_group: processes.ProcessGroup | None


def _checked(loss: Function, has_aux: bool, kwargs: dict[str, Any]) -> Function:
    def with_aux(weights: PyTree, *sample: PyTree) -> tuple[Tensor, PyTree]:
        result = loss(weights, *sample, **kwargs)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(
                "clipped_grad: with has_aux=True, the loss must return a pair (loss, aux)"
            )
        value, aux = result if has_aux else (result, ())
        if not isinstance(value, Tensor) or value.dim() or value.is_complex():
            found = (
                f"{value.dtype} of shape {tuple(value.shape)}"
                if isinstance(value, Tensor)
                else type(value)
            )
            raise RuntimeError(
                f"clipped_grad: the loss of one sample must be a real scalar tensor, but is {found}"
            )
        return value, aux

    return with_aux


def _dims_of_batch(in_dims: PyTree, count: int) -> tuple[PyTree, ...]:
    if not isinstance(in_dims, (tuple, list)):
        return (in_dims,) * count
    # As for vmap, there may be a None for the weights first.
    dims = tuple(in_dims[1:] if len(in_dims) == count + 1 and in_dims[0] is None else in_dims)
    if len(dims) != count:
        raise ValueError(
            f"clipped_grad: in_dims is {in_dims}, but {count} arguments follow the weights"
        )
    return dims


def _check_call(weights: PyTree, batch: tuple[PyTree, ...], mask: Tensor | None) -> None:
    leaves = internals.tree_leaves(weights)
    if not leaves or not batch:
        raise ValueError("clipped_grad: call the function with the weights, and then the batch")
    for i, weight in enumerate(leaves):
        if not isinstance(weight, Tensor) or not (
            weight.is_floating_point() or weight.is_complex()
        ):
            kind = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
            name = bounds.names_of(weights)[i] or "weights"
            raise TypeError(
                f"clipped_grad: `{name}` must be a floating point tensor, but is {kind}"
            )
    if mask is not None and (
        not isinstance(mask, Tensor) or mask.dim() != 1 or mask.dtype != torch.bool
    ):
        raise ValueError("clipped_grad: sample_mask must be a tensor with one bool for each sample")


def _laid_out_like(weight: Tensor, total: Tensor) -> Tensor:
    """A fused optimizer takes for granted that a gradient has its weight's strides."""
    if processes.is_sharded(weight):
        return processes.sharded_like(weight, total)
    if weight.layout != torch.strided or weight.is_contiguous():
        return total
    order = sorted(range(weight.dim()), key=lambda dim: -weight.stride()[dim])
    return total.permute(order).contiguous().movedim(list(range(weight.dim())), order)


def _result(
    options: _Options, problem: Problem, clipped: Clipped, ranks: processes.Ranks, weights: PyTree
) -> Any:
    """`weights` are the caller's, which may be sharded."""
    ranks.add_up(clipped.totals)
    leaves, spec = internals.tree_flatten(weights)
    shards = [_laid_out_like(w, clipped.totals[i]) for i, w in enumerate(leaves)]
    total = internals.tree_unflatten(shards, spec)
    if not options.return_details:
        return (total, clipped.aux) if options.has_aux else total
    losses, norms = clipped.losses, clipped.norms
    if problem.mask is not None:
        losses, *norms = [torch.where(problem.mask.to(x.device), x, 0) for x in (losses, *norms)]
    not_finite = (~torch.stack(norms).isfinite().all(0)).sum()
    ranks.add_up([not_finite])
    is_double = any(w.dtype in (torch.float64, torch.complex128) for w in leaves)
    norms = [norm.to(torch.float64 if is_double else torch.float32) for norm in norms]
    aux = clipped.aux if options.has_aux else None
    return total, ClippingDetails(
        losses, internals.tree_unflatten(norms, problem.bounds.spec), not_finite, aux
    )


def _detached(clipped: Clipped) -> Clipped:
    return Clipped(*[internals.tree_map_only(Tensor, torch.detach, part) for part in clipped])


def _clip_while_compiling(problem: Problem) -> Clipped:
    def marked(*args: PyTree) -> Any:
        private_traces.begin()
        result = problem.loss(*args)
        private_traces.end()
        return result

    if internals.are_transforms_active():
        return traced.clip(changed(problem, loss=marked))
    with torch.no_grad():
        return _detached(traced.clip(changed(problem, loss=marked)))


def _run_while_compiling(options: _Options, problem: Problem) -> Any:
    clipped, ranks = _clip_while_compiling(problem), processes.Ranks(options.process_group)
    return _result(options, problem, clipped, ranks, problem.weights)


def _is_captured(problem: Problem) -> bool:
    """Whether a CUDA graph records the call. `eager.clip` reads values, which a graph cannot."""
    is_on_a_gpu = any(weight.is_cuda for weight in internals.tree_leaves(problem.weights))
    return is_on_a_gpu and torch.cuda.is_current_stream_capturing()


def _clip_eagerly(problem: Problem, ranks: processes.Ranks) -> Clipped:
    weights, loss = problem.weights, problem.loss
    bounds.check_values(problem.bounds)

    def guard(level: int) -> contextlib.AbstractContextManager[object]:
        return private_calls.guarding(private_calls.PrivateCall(level, ranks.as_one_process))

    def guarded(*args: PyTree) -> Any:
        with guard(levels.depth() - 1):
            return loss(*args)

    problem = changed(problem, weights=internals.tree_map(ranks.whole, weights), guard=guard)
    if levels.depth() or internals.has_dual_level():
        clipped = traced.clip(changed(problem, loss=guarded))
    elif tracing.is_traced() or _is_captured(problem) or subclasses.occur_in(problem.weights):
        with torch.no_grad():
            clipped = traced.clip(changed(problem, loss=guarded))
    else:
        clipped = eager.clip(problem)
    return clipped


def _run_eagerly(options: _Options, problem: Problem) -> Any:
    ranks = processes.Ranks(options.process_group)
    clipped = _clip_eagerly(problem, ranks)
    ranks.make_up_for_a_skipped_model(problem.weights)
    return _result(options, problem, clipped, ranks, problem.weights)


def _unsliced(x: Tensor) -> Tensor:
    """Copies a slice, since Dynamo compiles again for some changes of its offset and strides."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested:
        return x
    return x.clone() if x.untyped_storage().nbytes() > x.nbytes else x


def _log_eager(cause: str) -> None:
    logs.about("factors").info("A compiled clipped_grad runs in eager, because of %s", cause)


def _run_compiled_chunks(options: _Options, problem: Problem, step: Function) -> Any:
    """`step(batch, mask)` clips one chunk, or returns None if Dynamo cannot compile the loss."""
    is_sharded = any(map(processes.is_sharded, internals.tree_leaves(problem.weights)))
    # Compiled and eager code draw different numbers, so only eager chunks can share theirs.
    shares_draws = problem.randomness == "same" and problem.chunk_size is not None
    if is_sharded or shares_draws or levels.depth() or internals.has_dual_level():
        _log_eager("sharded weights, an outer transform, or chunks that share random numbers")
        return _run_eagerly(options, problem)
    bounds.check_values(problem.bounds)
    ranks = processes.Ranks(options.process_group)

    def clip(chunk: Problem, size: int) -> Clipped:
        # Dynamo would compile again for no sample and for one, on which there is little to gain.
        if size > 1:
            batch, mask = internals.tree_map_only(Tensor, _unsliced, (chunk.batch, chunk.mask))
            if clipped := step(batch, mask):
                return cast(Clipped, clipped)
            _log_eager("a graph break, as at a DDP model or a branch; fullgraph=True names it")
        return _clip_eagerly(chunk, ranks)

    clipped = traced.joined(clip(chunk, size) for chunk, size in chunks_of(problem))
    ranks.make_up_for_a_skipped_model(problem.weights)
    return _result(options, problem, clipped, ranks, problem.weights)


_run_without_dynamo = compiler_internals.without_dynamo(_run_eagerly)


def clipped_grad(
    loss: Function,
    max_norm: PyTree,
    *,
    in_dims: PyTree = 0,
    randomness: str = "error",
    chunk_size: int | None = None,
    has_aux: bool = False,
    return_details: bool = False,
    process_group: processes.ProcessGroup | None = None,
) -> Callable[..., Any]:
    """Returns a function that sums the samples' gradients, each clipped to a norm of `max_norm`.

    Call it as `f(weights, *batch, sample_mask=None, **kwargs)`. The result is a tree like
    `weights`, in float32 or wider. Adding one sample to the batch moves it by at most `max_norm`.
    A sample whose gradient is not finite adds nothing, and nor does one whose `sample_mask` is
    False. If the loss writes sample data into a module's state, as BatchNorm does in training, the
    call raises.

    Like `torch.autograd.grad`, it records no history. A transform around it does differentiate it.

    Args:
        loss: `loss(weights, *sample, **kwargs)` returns the scalar loss of one sample.
        max_norm: The bound. For bounds by layer, give a dict from the names of modules or weights
            to numbers, where "" takes all other weights; or a list with one for each weight. The
            whole result then moves by at most the root of the sum of their squares.
        in_dims: The dimension of the samples in each argument of the batch, as for `vmap`. A None
            for the weights may come first.
        randomness: As for `vmap`. Dropout needs "different".
        chunk_size: How many samples to take at a time, to save memory.
        has_aux: Whether the loss returns `(loss, aux)`. The result is then `(total, aux)`.
        return_details: Whether to return `(total, ClippingDetails)`, which includes `aux`.
        process_group: The ranks over which to sum. It is not needed if the loss gives
            `functional_call` a DDP wrapper, rather than its `.module`, or an FSDP2 model. Every
            rank must make the call, even with an empty batch.
    """
    bounds.check(max_norm)
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise ValueError(
            f"clipped_grad: chunk_size must be None or at least 1, but is {chunk_size}"
        )
    if randomness not in ("error", "different", "same"):
        raise ValueError(
            'clipped_grad: randomness must be "error", "different" or "same", '
            f"but is {randomness!r}"
        )
    options = _Options(
        max_norm, in_dims, randomness, chunk_size, has_aux, return_details, process_group
    )

    def problem_of(
        weights: PyTree, batch: tuple[PyTree, ...], mask: Tensor | None, kwargs: dict[str, Any]
    ) -> Problem:
        _check_call(weights, batch, mask)
        return Problem(
            _checked(loss, has_aux, kwargs),
            weights,
            batch,
            _dims_of_batch(in_dims, len(batch)),
            mask,
            bounds.of_weights(max_norm, weights),
            randomness,
            chunk_size,
            contextlib.nullcontext,
        )

    def clipped(
        weights: PyTree, /, *batch: PyTree, sample_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        # After a graph break in a try block, Dynamo leaves the whole frame to eager. Otherwise it
        # would go on with the traced form, which writes out every gradient.
        try:
            problem = problem_of(weights, batch, sample_mask, kwargs)
            if torch.compiler.is_dynamo_compiling():
                if not any(processes.is_sharded(w) for w in internals.tree_leaves(weights)):
                    return _run_while_compiling(options, problem)
            elif "torch._dynamo" not in sys.modules:
                return _run_eagerly(options, problem)
            return _run_without_dynamo(options, problem)
        finally:
            pass  # The `try` is there for Dynamo alone.

    def clip_chunk(
        weights: PyTree, kwargs: dict[str, Any], batch: tuple[PyTree, ...], mask: Tensor | None
    ) -> Clipped | None:
        # As in `clipped`, the try block makes Dynamo leave the whole frame after a graph break.
        try:
            if not torch.compiler.is_dynamo_compiling():
                return None
            problem = problem_of(weights, batch, mask, kwargs)
            return _clip_while_compiling(changed(problem, chunk_size=None))
        finally:
            pass  # The `try` is there for Dynamo alone.

    def compiled_form(compiler: compiled_forms.Compiler) -> Function:
        step = compiler(clip_chunk)

        @compiler_internals.without_dynamo
        def run(weights: PyTree, batch: Any, mask: Tensor | None, kwargs: dict[str, Any]) -> Any:
            problem = problem_of(weights, batch, mask, kwargs)
            return _run_compiled_chunks(options, problem, functools.partial(step, weights, kwargs))

        def compiled(
            weights: PyTree, /, *batch: PyTree, sample_mask: Tensor | None = None, **kwargs: Any
        ) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return clipped(weights, *batch, sample_mask=sample_mask, **kwargs)
            return run(weights, batch, sample_mask, kwargs)

        return compiled

    compiled_forms.register(clipped, compiled_form)
    return clipped
