"""What the gate does not compare, and where we differ from stock on purpose."""

import re
from typing import NamedTuple

from .calls import Call

#: No CPU kernel, so no sample. test/rnn runs the rules of the recurrent ones on stand-ins.
NEED_A_GPU = {
    "_cudnn_rnn_backward",
    "_thnn_fused_gru_cell",
    "_thnn_fused_gru_cell_backward",
    "_thnn_fused_lstm_cell",
    "_thnn_fused_lstm_cell_backward",
    "_thnn_fused_lstm_cell_backward_impl",
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "cudnn_batch_norm",
    "miopen_batch_norm",
}

#: The results that are a workspace for the backward, of no fixed content.
WORKSPACES = {
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "embedding_bag": (1, 2, 3),
}


def specified(call: Call, results):
    packet = call.name.partition(".")[0]
    if packet == "empty_like":
        return tuple(y.zero_() for y in results)
    return tuple(y for k, y in enumerate(results) if k not in WORKSPACES.get(packet, ()))


class Difference(NamedTuple):
    operators: str
    #: A regular expression, searched for in the fault as the gate prints it.
    fault: str
    reason: str


DELIBERATE = []


def is_deliberate(fault):
    return any(
        fault.probe.call.name in operators.split() and re.search(pattern, str(fault), re.S)
        for operators, pattern, _ in DELIBERATE
    )
