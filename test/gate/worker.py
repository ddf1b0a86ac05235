"""Answers requests in a process of its own. usage: python -m gate.worker ours|stock DESCRIPTOR

The work is done in a fork, so that after a crash a new one is ready at once.
"""

import contextlib
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import torch

from . import eager, memory, registry, values
from .calls import overload
from .probes import Grade, Outcome
from .wire import receive, send

# A call that never returns is a crash too.
PATIENCE = 60


def answer(probe):
    if probe.check == "eager":
        grade = eager.observe
    elif "memory" in probe.check:
        grade = memory.grade
    else:
        grade = values.grade_precision if "precision" in probe.check else values.grade
    torch.manual_seed(probe.seed)
    signal.alarm(PATIENCE)
    with torch.autocast("cpu", torch.bfloat16, enabled=probe.autocast, cache_enabled=False):
        return grade(probe)


def _replies(kind, *arguments):
    if kind == "probes":
        yield from map(answer, *arguments)
    elif kind == "harvest":
        from .harvest import harvest

        yield harvest(*arguments)
    elif kind == "has":
        yield overload(*arguments) is not None
    elif kind == "rules":
        yield registry.rules_of_this_torch()
    else:
        yield torch.__config__.show()


def _serve(connection):
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for reply in _replies(*receive(connection)):
                send(connection, reply)
            signal.alarm(0)
            send(connection, None)


def _warm_up(build):
    """Imports, once, what each fork would import for itself."""
    x = torch.ones(2)
    torch.func.jvp(torch.func.grad(lambda x: (x * 2).sum()), (x,), (x,))
    if build == "ours":
        from opinfo_checks import database

        database()


def main(build, descriptor):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if build == "ours":
        import torch_batchrules  # noqa: F401
    connection = Connection(int(descriptor))
    _warm_up(build)
    while True:
        if not (child := os.fork()):
            try:
                _serve(connection)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status >= 0:
            sys.exit(status)
        crash = Outcome(Grade.CRASHES, f"crashes with {signal.Signals(-status).name}")
        send(connection, crash)


if __name__ == "__main__":
    main(*sys.argv[1:])
