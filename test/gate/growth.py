"""Makes a sample larger, finding by trial which of its sizes must grow together."""

import functools
import itertools

import torch

from .calls import dense

LIMIT = 1 << 20


def size_of(tensors):
    return sum(x.numel() * x.element_size() for x in tensors)


def _grown(call, axes):
    """None if eager refuses it. Values repeat, so that indices and domains stay valid."""
    operands = call.operands
    for k, d in axes:
        operands[k] = torch.cat([operands[k]] * 3, d)
    try:
        return call.with_operands(operands), size_of(map(dense, call(*operands)))
    except Exception:
        return None


@functools.lru_cache(8)
def moves_of(call):
    """The smallest sets of axes, as (operand, dimension), that can grow together."""
    sizes = {(k, d): n for k, x in enumerate(call.operands) for d, n in enumerate(x.shape) if n > 1}
    moves = []
    for size in sorted(set(sizes.values())):
        axes = [axis for axis in sizes if sizes[axis] == size]
        sets = (s for n in range(1, len(axes) + 1) for s in itertools.combinations(axes, n))
        for chosen in itertools.islice(sets, 64):
            if not any(set(move) <= set(chosen) for move in moves) and _grown(call, chosen):
                moves.append(chosen)
    return moves


def dominated_by(call, moves, large, others, ratio):
    """A call whose operand `large` is `ratio` times `others` and the results, or None."""

    def share(grown, results):
        operands = grown.operands
        return size_of([operands[large]]) / (64 + results + size_of(operands[k] for k in others))

    best = _grown(call, ())
    if best and share(*best) >= ratio:
        return call
    moves = [move for move in moves if any(k == large for k, _ in move)]
    while best and share(*best) < ratio:
        steps = [step for move in moves if (step := _grown(best[0], move))]
        step = max(steps, key=lambda step: share(*step), default=None)
        if not step or share(*step) <= 1.1 * share(*best) or size_of(step[0].operands) > LIMIT:
            return None
        best = step
    return best and best[0]


def enlarged(call, moves, operand=None):
    """Grown along every axis in turn, or every axis of one operand. None if it stays small."""

    def size():
        return size_of(call.operands if operand is None else [call.operands[operand]])

    if size() >= LIMIT // 64:
        return call
    moves = [move for move in moves if operand in (None, *(k for k, _ in move))]
    for move in moves * 8:
        if (step := _grown(call, move)) and step[1] <= LIMIT:
            call = step[0]
        if size() >= LIMIT // 64:
            return call
    return None
