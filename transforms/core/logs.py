"""The loggers through which a user can ask what a transform did, and why.

They are children of `torch.func`, and log at INFO. torch sets its own loggers to WARNING, so they
are silent until `logging.getLogger("torch.func").setLevel(logging.INFO)`.
"""

import contextlib
import logging
import os
import re
import sys
from types import FrameType
from typing import NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__)  # noqa: PTH120
# The overlay's package, or torch itself in a patched build.
_OURS = __file__.rsplit(os.sep, 3)[0]
_LIBRARIES = _TORCH + os.sep, _OURS + os.sep, contextlib.__file__, "<frozen "


class Line(NamedTuple):
    """A line of source code. It prints as "file:number"."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def about(topic: str) -> logging.Logger:
    """Returns the logger `torch.func.TOPIC`."""
    return logging.getLogger(f"torch.func.{topic}")


def users_frame() -> FrameType:
    """Returns the innermost frame of the call stack that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def users_line() -> Line:
    frame = users_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


def users_line_in(stack_trace: str) -> str:
    """Returns "file:line" of the user's innermost frame in a stack that `traceback` has printed."""
    places = re.findall(r'File "(.*?)", line (\d+)', stack_trace)
    lines = [f"{file}:{number}" for file, number in places if not file.startswith(_LIBRARIES)]
    return lines[-1] if lines else "an unknown line"
