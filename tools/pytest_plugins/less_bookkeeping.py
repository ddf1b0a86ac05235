"""A pytest plugin that saves PyTorch's tests work whose result they never read."""

import functools
import gc
import inspect
import sys
import traceback
from types import SimpleNamespace


def _stack_without_source() -> list[inspect.FrameInfo]:
    return [
        inspect.FrameInfo(frame, frame.f_code.co_filename, line, frame.f_code.co_name, None, None)
        for frame, line in traceback.walk_stack(sys._getframe(1))
    ]


def pytest_collection_finish() -> None:
    # The collected tests live to the end, and number tens of thousands.
    gc.freeze()
    gc.set_threshold(20_000)
    if not (utils := sys.modules.get("torch.testing._internal.common_utils")):
        return
    # Each loop over sample inputs searches the stack for the running test.
    vars(utils)["inspect"] = SimpleNamespace(**vars(inspect) | {"stack": _stack_without_source})
    # Each sample is seeded, and a GPU that has not started queues its seed with a traceback.
    for backend in (utils.torch.cuda, utils.torch.xpu):
        if not backend.is_available():
            backend.manual_seed_all = functools.wraps(backend.manual_seed_all)(lambda seed: None)
