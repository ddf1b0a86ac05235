"""The values that a run reads, which a later run of the same samples must read again.

A sample's later run starts from the top of the function. If it took another path this time, say
because NumPy tossed a coin, only the samples of one path would get a second toss, and the result
would be biased. So each run writes down its answers, and a later run compares its own with them.
"""

import cmath
from typing import NamedTuple

from ..core.logs import Line

#: The elements of a value that was read.
Answer = list[bool | int | float | complex]

#: A batch of another size may round differently, so nearly equal numbers count as one answer.
_TOLERANCE = 1e-4


class Question(NamedTuple):
    """Names an event alike in all runs, even if a run skips others, such as a one-time check."""

    #: The way of cond, the step of while_loop or the call of a Function in which it happens.
    scope: int
    #: The user's line, or the name of an event that has none.
    place: Line | str
    #: How often it has happened before in that scope.
    repeats: int


def _are_close(a: complex, b: complex) -> bool:
    if isinstance(a, int):
        return a == b
    return cmath.isclose(a, b, rel_tol=_TOLERANCE) or (cmath.isnan(a) and cmath.isnan(b))


def are_alike(first: Answer, second: Answer) -> bool:
    return first == second or (len(first) == len(second) and all(map(_are_close, first, second)))
