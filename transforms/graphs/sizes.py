"""Compares tensor sizes that may be symbolic, without adding a guard to the compiled graph."""

import math
from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

#: An int, or a SymInt that stands for one. torch's own annotations also call both `int`.
Size: TypeAlias = int


def same(a: Size, b: Size) -> bool:
    """Returns whether two sizes are equal for all the input shapes that the graph accepts."""
    return statically_known_true(a == b)


def at_most(a: Size, b: Size) -> bool:
    return statically_known_true(a <= b)


def divides(a: Size, b: Size) -> bool:
    return same(b % a, 0)


def hint(size: Size) -> int:
    """Returns the value that a size has in the call that is being compiled."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def numel_hint(shape: Iterable[Size]) -> int:
    return math.prod(map(hint, shape))
