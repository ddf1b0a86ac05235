"""clipped_grad in eager: one forward and one backward pass, which never form a large gradient.

The factors do not leave vmap as results, since samples that take different branches have different
ones. Each run of the vmap puts its own aside, and returns its number. That tells afterwards which
run counts for which sample.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...autograd import deferred_gradients
from ...autograd.deferred_gradients import Term
from ...core import backend_settings, batch_dims, errors, generators, internals, levels
from ...core.type_names import PyTree
from . import explanations, sums
from .gradients import Gradients
from .problem import Clipped, Problem, chunks_of, wide, with_one_blank_sample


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
    # This rules out runs.plain_loop, which calls the loss with no vmap, where no leak is noticed.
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
    function = functools.partial(_one_run, problem, runs, explainer)
    # vmap's errors and its log name the function.
    vars(function)["__name__"] = "the loss of clipped_grad"
    mapped = torch.func.vmap(function, (None, 0, *problem.in_dims), randomness=problem.randomness)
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


def _of_no_samples(problem: Problem, totals: list[Tensor]) -> Clipped:
    """The loss still runs, since it gives the shapes of aux, and shows which ranks share the model.

    An empty vmap makes up the values that Python reads, and they may not fit together, as the
    counts of a mixture of experts must. Then the loss gets one sample of zeros, as padding.
    """
    try:
        return _add_chunk(problem, 0, totals)
    except Exception as error:
        if errors.is_refusal(error):
            raise
    clipped = _add_chunk(with_one_blank_sample(problem), 1, totals)
    return Clipped(totals, *internals.tree_map(lambda x: x[:0], clipped[1:]))


@contextlib.contextmanager
def _on_huge_pages() -> Iterator[None]:
    """A transform's own tensors ask for them, but the totals are made after the vmap has ended."""
    advise = internals.direct_call(torch.ops._vmap.advise_huge_pages.default)
    advise(True)
    try:
        yield
    finally:
        advise(False)


@torch.no_grad()
@_on_huge_pages()
def clip(problem: Problem) -> Clipped:
    totals: list[Tensor] = []
    chunks = []
    is_same = problem.randomness == "same"
    states = generators.default_states(internals.tree_leaves(problem.weights)) if is_same else {}
    for chunk, size in chunks_of(problem):
        generators.set_states(states)
        chunks.append(
            (_add_chunk(chunk, size, totals) if size else _of_no_samples(chunk, totals))[1:]
        )
    if len(chunks) == 1:
        return Clipped(totals, *chunks[0])
    return Clipped(totals, *internals.tree_map(lambda *parts: torch.cat(parts), *chunks))
