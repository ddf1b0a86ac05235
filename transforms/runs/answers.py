"""The values that a run reads, which a later run of the same samples must read again.

A sample's later run starts from the top of the function. If it took another path this time, say
because NumPy tossed a coin, only the samples of one path would get a second toss, and the result
would be biased. So each run writes down its answers, and a later run compares its own with them.
"""

import cmath
import contextlib
import os
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

#: The elements of a value that was read.
Answer = list[bool | int | float | complex]
#: A file and a line number.
Line = tuple[str, int]

_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
    contextlib.__file__,
)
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


def users_frame() -> FrameType:
    """Returns the innermost frame of the call stack that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def users_line() -> Line:
    frame = users_frame()
    return frame.f_code.co_filename, frame.f_lineno


def _are_close(a: complex, b: complex) -> bool:
    if isinstance(a, int):
        return a == b
    return cmath.isclose(a, b, rel_tol=_TOLERANCE) or (cmath.isnan(a) and cmath.isnan(b))


def are_alike(first: Answer, second: Answer) -> bool:
    return first == second or (len(first) == len(second) and all(map(_are_close, first, second)))
