"""backward() inside vmap adds the samples' gradients to the .grad of tensors from outside.

Each sample's must be added exactly once, however many runs it is in. So a pass adds only while its
run has no riders, and a later run leaves out the passes that have already added for its samples.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..core import errors, internals, levels
from .answers import Question
from .run import Run, running


class _Passes:
    def __init__(self) -> None:
        #: The passes that have added the gradients of this run's members.
        self.added: set[Question] = set()


def _has_added(run: Run | None, question: Question) -> bool:
    while run and question not in run.part(_Passes).added:
        run = run.group and run.group.parent
    return run is not None


@contextlib.contextmanager
def adding_once(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Runs around a backward pass that accumulates into those leaves."""
    spared: dict[int, Tensor] = {}
    for run in running():
        if run.way:
            raise errors.refusal(
                "vmap: a function of cond or while_loop calls backward(), which would add "
                "gradients for all samples. Use torch.autograd.grad, or branch with `if`."
            )
        run.effects += 1
        question = run.question("backward")
        is_repeated = _has_added(run, question)
        if not is_repeated and run.members is None and not run.is_void:
            run.part(_Passes).added.add(question)
            continue
        older = [x for x in leaves if internals.call_run_operator("is_older", run.level, x)]
        spared |= {id(x): x for x in older}
        run.must_repeat |= bool(older) and not is_repeated
    with levels.outside(), internals.DisableTorchFunction():
        gradients = [(x, x.grad) for x in spared.values()]
        for x in spared.values():
            x.grad = None
    try:
        yield
    finally:
        with levels.outside(), internals.DisableTorchFunction():
            for x, gradient in gradients:
                x.grad = gradient
