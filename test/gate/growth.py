"""Makes a sample larger, finding by trial which of its sizes must grow together."""

import functools
import itertools

import torch

from .calls import dense

#: In bytes, for the operands and for the results.
LIMIT = 32 << 20
#: One operand dwarfs the others if it is this many times their size.
RATIO = 24


def size_of(tensors):
    return sum(x.numel() * x.element_size() for x in tensors)


def _grown(call, axes):
    """The call and its results' size, or None. Values repeat, so that indices stay valid."""
    operands = call.operands
    for k, d in axes:
        operands[k] = torch.cat([operands[k]] * 3, d)
    if size_of(operands) > LIMIT:
        return None
    try:
        results = size_of(map(dense, call(*operands)))
    except Exception:
        return None
    return (call.with_operands(operands), results) if results <= LIMIT else None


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


def dominated_by(call, moves, large, others, least):
    """Operand `large` gets `least` elements, and dwarfs `others` and the results; or None."""

    def share(grown, results):
        sizes = [size_of([x]) for x in grown.operands]
        # Another shared operand may be as large, but not much larger.
        rival = max(size * (k != large) for k, size in enumerate(sizes)) / (2 * RATIO)
        return sizes[large] / (64 + results + rival + sum(sizes[k] for k in others))

    best = _grown(call, ())
    moves = [move for move in moves if any(k == large for k, _ in move)]
    while best and (share(*best) < RATIO or best[0].operands[large].numel() < least):
        steps = [step for move in moves if (step := _grown(best[0], move))]
        step = max(steps, key=lambda step: share(*step), default=None)
        if not step or share(*step) <= min(RATIO, 1.1 * share(*best)):
            return None
        best = step
    return best and best[0]


def enlarged(call, moves, operand, least):
    """Grown along each axis in turn, until `operand`, or any, has `least` elements; or None."""

    def is_large(call):
        return any(x.numel() >= least for k, x in enumerate(call.operands) if operand in (None, k))

    for move in [move for move in moves if operand in (None, *(k for k, _ in move))] * 12:
        if not is_large(call) and (step := _grown(call, move)):
            call = step[0]
    return call if is_large(call) else None
