"""A base class for the dispatch modes that run on the user's threads, outside a compiler's lock.

Each of torch's modes saves a few global flags, sets them, and puts them back at its end. If two
threads overlap, the flags stay set, and torch.compile then silently compiles nothing on some
releases. So one mode holds the flags here, from the first thread's entry to the last one's exit.
"""

import threading
from typing import Any

from . import internals

_lock = threading.Lock()
_holder: Any = internals.TorchDispatchMode()


class EagerMode(internals.TorchDispatchMode):
    #: How many are running, on all threads.
    running = 0

    def __enter__(self) -> Any:
        with _lock:
            if not EagerMode.running:
                _holder.__enter__()
                internals.pop_dispatch_mode()
            EagerMode.running += 1
        internals.push_dispatch_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        internals.pop_dispatch_mode()
        with _lock:
            EagerMode.running -= 1
            if not EagerMode.running:
                internals.push_dispatch_mode(_holder)
                _holder.__exit__(*error)
