"""The samples of a mapped call, apart and stacked."""

import random

import torch

from .calls import inexact

# Integers that are no longer valid in another order.
ORDERED = ("pivots", "offsets", "lengths", "batch_sizes", "sections")


def _operand(probe, k, i, differ):
    call = probe.call if i == 0 or probe.neighbour is None else probe.neighbour
    x = call.operands[k]
    if not i or k not in call.free or not differ(x):
        return x
    if inexact(x):
        return x * (1 - 0.07 * (i % 8))
    if call.names[k].endswith(ORDERED) or not call.is_public:
        return x
    return x.flatten().roll(i).view(x.shape)


def samples_of(probe):
    """Lists of samples to try in turn, each less varied than the last, until eager accepts one."""
    for differ in (lambda x: True, inexact, lambda x: False):
        yield [
            [
                _operand(probe, k, i, differ) if k in probe.mapped else x
                for k, x in enumerate(probe.call.operands)
            ]
            for i in range(max(probe.size, 1))
        ]


def in_dims(probe):
    rng = random.Random(probe.seed)
    return tuple(
        rng.choice([0, rng.randint(0, x.dim())]) if k in probe.mapped else None
        for k, x in enumerate(probe.call.operands)
    )


def stacked(samples, dims):
    columns = zip(*samples, strict=True)
    return [xs[0] if d is None else torch.stack(xs, d) for xs, d in zip(columns, dims, strict=True)]
