"""The loggers through which a user can ask what a transform did, and why.

They are children of `torch.func`, and log at INFO. torch sets its own loggers to WARNING, so they
are silent until `logging.getLogger("torch.func").setLevel(logging.INFO)`.
"""

import logging
import os
import traceback
from collections.abc import Iterable

import torch

_TORCH = os.path.dirname(torch.__file__)  # noqa: PTH120
# The overlay's package, or torch itself in a patched build.
_OURS = __file__.rsplit(os.sep, 3)[0]


def about(topic: str) -> logging.Logger:
    """Returns the logger `torch.func.TOPIC`."""
    return logging.getLogger(f"torch.func.{topic}")


def is_users_file(path: str) -> bool:
    """Returns whether a source file is the user's or a library's, and neither torch's nor ours."""
    return not path.startswith((_TORCH + os.sep, _OURS + os.sep, "<frozen "))


def users_line(stack: Iterable[traceback.FrameSummary] | None = None) -> str:
    """Returns "file:line" of the innermost frame in the user's code, by default of this thread."""
    frames = traceback.extract_stack() if stack is None else stack
    places = [
        f"{frame.filename}:{frame.lineno}" for frame in frames if is_users_file(frame.filename)
    ]
    return places[-1] if places else "an unknown line"
