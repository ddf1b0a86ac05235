"""clipped_grad in eager: one forward and one backward pass, which never form a large gradient.

The factors do not leave vmap as results, since samples that take different branches have different
ones. Each run of the vmap puts its own aside, and returns its number. That tells afterwards which
run counts for which sample.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...autograd import deferred_gradients
from ...autograd.deferred_gradients import Term
from ...core import backend_settings, batch_dims, generators, internals, levels
from ...core.type_names import PyTree
from . import explanations, sums
from .gradients import Gradients
from .problem import Clipped, Problem, wide


class _Run(NamedTuple):
    """What one run of the vmap has found, as plain tensors with its samples first."""

    #: The number of each sample in the chunk.
    samples: Tensor
    ordinary: list[Tensor | None]
    terms: list[Term]


def _batch_of(tensor: Tensor, level: levels.Level) -> Tensor:
    inner, layout = batch_dims.peel(tensor, through_grad=True)
    wanted = [-level.number, *range(tensor.dim())]
    with levels.outside():
        return batch_dims.arrange(inner, layout, wanted, {level.number: level.size})


def _one_run(
    problem: Problem, runs: list[_Run], explainer: explanations.Explainer, /, *args: Any
) -> Any:
    """The function of the vmap. It runs grad only for its level, and does the backward itself."""
    level = levels.stack()[-1]
    # In place of its runs, vmap might otherwise call the loss in a plain loop, and not watch it.
    levels.run_at(level.number).effects += 1

    def differentiate(anchor: Tensor, weights: PyTree, number: Tensor, *sample: PyTree) -> Any:
        leaves = [weight.requires_grad_() for weight in internals.tree_leaves(weights)]
        with problem.guard(level.number):
            with explainer.recording_lines():
                loss, aux = problem.loss(weights, *sample)
            explainer.look_at(loss, leaves)
            ordinary, terms = deferred_gradients.in_factors(loss, leaves)
        runs.append(
            _Run(
                _batch_of(number, level),
                [g if g is None else _batch_of(g, level) for g in ordinary],
                [
                    t._replace(left=_batch_of(t.left, level), right=_batch_of(t.right, level))
                    for t in terms
                ],
            )
        )
        return anchor, (loss, aux)

    _, results = torch.func.grad(differentiate, has_aux=True)(torch.zeros((), device="cpu"), *args)
    return *results, torch.full((), len(runs) - 1, device="cpu")


def _gradients_of(run: _Run, weights: Sequence[Tensor], members: Tensor | slice) -> list[Gradients]:
    """Takes the factors out of the run, for the samples that were its members to the end."""
    terms: list[list[Term]] = [[] for _ in weights]
    while run.terms:
        term = run.terms.pop()
        terms[term.weight].append(term._replace(left=term.left[members], right=term.right[members]))
    found = []
    for weight in weights:
        ordinary = run.ordinary.pop(0)
        found.append(
            Gradients(weight, ordinary if ordinary is None else ordinary[members], terms.pop(0))
        )
    return found


def _add_chunk(problem: Problem, size: int, totals: list[Tensor]) -> Clipped:
    """`totals` is filled on first use, so that it takes no memory during the backward pass."""
    runs: list[_Run] = []
    explainer = explanations.Explainer(problem.weights)
    mapped = torch.func.vmap(
        lambda *args: _one_run(problem, runs, explainer, *args),
        (None, 0, *problem.in_dims),
        randomness=problem.randomness,
    )
    losses, aux, run_numbers = mapped(
        problem.weights, torch.arange(size, device="cpu"), *problem.batch
    )
    weights = internals.tree_leaves(problem.weights)
    totals[:] = totals or [
        torch.zeros(w.shape, dtype=wide(w.dtype), device=w.device) for w in weights
    ]
    mask = torch.ones(size, dtype=torch.bool) if problem.mask is None else problem.mask
    mask = mask.to(losses.device)
    norms = mask.new_zeros((len(problem.bounds.values), size), dtype=torch.float64)
    with internals.disable_autocast(), backend_settings.with_exact_products():
        for number in run_numbers.unique().tolist():
            is_member = run_numbers[runs[number].samples] == number
            members = slice(None) if is_member.all() else is_member.nonzero()[:, 0]
            samples = runs[number].samples[members].to(mask.device)
            gradients = _gradients_of(runs[number], weights, members)
            explainer.note(gradients)
            norms[:, samples] = sums.add_clipped(totals, gradients, problem.bounds, mask[samples])
    explainer.log()
    return Clipped(totals, losses, aux, list(norms))


def _is_whole(x: object) -> bool:
    """A container with a shape, such as a TensorDict, is indexed as a tensor is."""
    return hasattr(x, "shape")


def _mapped_leaves(problem: Problem) -> tuple[list[Any], list[int | None], internals.TreeSpec]:
    leaves, spec = internals.tree_flatten(problem.batch, _is_whole)
    dims = internals.broadcast_to_and_flatten(problem.in_dims, spec)
    pairs = list(zip(leaves, dims or [], strict=False))
    is_valid = [
        d is None or (type(d) is int and _is_whole(x) and -len(x.shape) <= d < len(x.shape))
        for x, d in pairs
    ]
    if not all(is_valid) or len({x.shape[d] for x, d in pairs if d is not None}) != 1:
        # This raises vmap's own error.
        torch.func.vmap(lambda *sample: (), problem.in_dims)(*problem.batch)
        raise ValueError(f"clipped_grad: in_dims={problem.in_dims} does not fit the batch")
    return leaves, [d if d is None else d % len(x.shape) for x, d in pairs], spec


def _chunks(problem: Problem) -> Iterator[tuple[Problem, int]]:
    leaves, dims, spec = _mapped_leaves(problem)
    size = next(x.shape[d] for x, d in zip(leaves, dims, strict=True) if d is not None)
    if problem.mask is not None and len(problem.mask) != size:
        raise ValueError(
            f"clipped_grad: sample_mask has {len(problem.mask)} entries for {size} samples"
        )
    step = problem.chunk_size or size
    if size <= step:
        yield problem, size
        return
    for start in range(0, size, step):
        rows = slice(start, start + step)
        parts = [
            x if d is None else x[(*[slice(None)] * d, rows)]
            for x, d in zip(leaves, dims, strict=True)
        ]
        mask = None if problem.mask is None else problem.mask[rows]
        yield (
            problem._replace(batch=internals.tree_unflatten(parts, spec), mask=mask),
            min(step, size - start),
        )


@torch.no_grad()
def clip(problem: Problem) -> Clipped:
    totals: list[Tensor] = []
    chunks = []
    is_same = problem.randomness == "same"
    states = generators.default_states(internals.tree_leaves(problem.weights)) if is_same else {}
    for chunk, size in _chunks(problem):
        generators.set_states(states)
        chunks.append(_add_chunk(chunk, size, totals)[1:])
    if len(chunks) == 1:
        return Clipped(totals, *chunks[0])
    return Clipped(totals, *internals.tree_map(lambda *parts: torch.cat(parts), *chunks))
