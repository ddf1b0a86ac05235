"""The scripts in the patches' messages, which fail on a torch that needs the patch."""

import json
from pathlib import Path

from ..common import capture
from ..common.venvs import clean_environment
from .mails import Change

PREAMBLE = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

torch.manual_seed(0)
torch._C._functorch._set_vmap_fallback_enabled(False)

"""
# Each runs in a fork, so that torch and its lazy parts load once, and a crash spoils one verdict.
_RUNNER = """
import json, os, sys, warnings
import torch, torch._dynamo
exec(sys.argv[1])
warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.testing.assert_close(*torch.func.jvp(torch.neg, (torch.ones(1),), (torch.ones(1),)))
outcomes = {}
for name, script in json.load(sys.stdin).items():
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(2, 1)
        try:
            exec(script, {})
        except BaseException as error:
            said = f"{type(error).__name__}: {error}".splitlines()[0]
            os.write(writer, said[:200].encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        said = pipe.read()
    outcomes[name] = "it crashes" if os.waitpid(child, 0)[1] else said
print(json.dumps(outcomes))
"""


def script(change: Change) -> str:
    return PREAMBLE + change.reproducer if change.reproducer else ""


def failures(changes: list[Change], python: Path, setup: str = "") -> dict[str, str]:
    """Runs the reproducers. Returns the error of each by patch, or "" for one that passes."""
    scripts = json.dumps({change.name: script(change) for change in changes if change.reproducer})
    said = capture([python, "-P", "-c", _RUNNER, setup], stdin=scripts, env=clean_environment())
    return dict(json.loads(said.splitlines()[-1]))
