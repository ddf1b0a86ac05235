"""Logs, for each weight of an eager clipped_grad, whether it stayed in factors, or why not."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ...core import logs
from ...core.type_names import PyTree
from . import bounds
from .gradients import Gradients

#: These words tell the log how to describe a node. DeferredGradients.cpp makes the decision.
_VIEWS = re.compile(
    "(T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Alias|Clone|Expand|ToCopy|Squeeze|Unsqueeze"
    r"|Select|Slice|Split(WithSizes)?|Unbind)Backward\d"
)
_FACTORED = re.compile(
    r"(Mm|Addmm|Bmm|Baddbmm|Mv|Addmv|Convolution|RnnScan|Embedding(Bag)?)Backward0"
)


def _line_of(node: Node) -> str:
    """Anomaly mode has left the formatted stack of the node's forward call in its metadata."""
    return logs.users_line_in("".join(node.metadata.get("traceback_", [])))  # type: ignore[attr-defined]


def _users_in_graph(loss: Tensor) -> dict[Node, list[Node]]:
    """Returns, for each node, those whose forward calls took its result."""
    pending = [loss.grad_fn] if loss.grad_fn else []
    users: dict[Node, list[Node]] = {node: [] for node in pending}
    for node in pending:
        for earlier, _ in node.next_functions:
            if earlier and earlier not in users:
                pending.append(earlier)
            if earlier:
                users.setdefault(earlier, []).append(node)
    return users


class Explainer:
    """It does nothing unless the logger is enabled."""

    def __init__(self, weights: PyTree) -> None:
        self.logger = logs.about("factors")
        self.is_enabled = self.logger.isEnabledFor(logging.INFO)
        self.names = bounds.names_of(weights) if self.is_enabled else []
        #: By a weight's number: the use that is most likely to blame, and what became of it.
        self.causes: dict[int, tuple[bool, str]] = {}
        self.verdicts: dict[int, str] = {}

    def recording_lines(self) -> contextlib.AbstractContextManager[object]:
        if not self.is_enabled or torch.is_anomaly_enabled():
            return contextlib.nullcontext()
        return torch.autograd.set_detect_anomaly(True, check_nan=False)

    def look_at(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        users = _users_in_graph(loss) if self.is_enabled else {}

        def uses(node: Node) -> Iterator[Node]:
            for user in users.get(node, []):
                yield from uses(user) if _VIEWS.fullmatch(user.name()) else [user]

        for number, weight in enumerate(weights if users else []):
            for node in uses(get_gradient_edge(weight).node):
                operator = re.sub(r"Backward\d*$", "", node.name())
                if lacks_factors := not _FACTORED.fullmatch(node.name()):
                    cause = f"{_line_of(node)} uses it in {operator}, which has no factors"
                else:
                    cause = (
                        f"at {_line_of(node)} its factors would be larger than that, or it is "
                        "copied or hooked on its way there"
                    )
                self.causes[number] = max(
                    self.causes.get(number, (False, "")), (lacks_factors, cause)
                )

    def note(self, weights: Sequence[Gradients]) -> None:
        for number, weight in enumerate(weights if self.is_enabled else []):
            lacks_factors, cause = self.causes.get(number, (False, "the loss uses it directly"))
            if weight.ordinary is not None:
                reason = cause if lacks_factors or not weight.reason else weight.reason
                self.verdicts[number] = f"is written out for each sample: {reason}"
            elif weight.blocks:
                self.verdicts.setdefault(number, "stays in factors")

    def log(self) -> None:
        for number, name in enumerate(self.names):
            verdict = self.verdicts.get(number, "is zero, since the loss does not use it")
            self.logger.info("clipped_grad: the gradient of `%s` %s", name or "weights", verdict)
