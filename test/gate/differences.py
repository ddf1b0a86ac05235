"""What the gate does not compare, and where we differ from stock on purpose."""

import re
from fnmatch import fnmatch
from typing import NamedTuple

from helpers.stock_torch import IS_WHEEL

from .calls import Call

#: No CPU kernel, so no sample. test/rnn and test/devices run most of them on stand-ins.
NEED_A_GPU = {
    "_cudnn_rnn_backward",
    *(
        f"_scaled_dot_product_{kernel}_attention{part}"
        for kernel in ("cudnn", "efficient", "flash")
        for part in ("", "_backward")
    ),
    "_thnn_fused_gru_cell",
    "_thnn_fused_gru_cell_backward",
    "_thnn_fused_lstm_cell",
    "_thnn_fused_lstm_cell_backward",
    "_thnn_fused_lstm_cell_backward_impl",
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "cudnn_batch_norm",
    "cudnn_batch_norm_backward",
    "miopen_batch_norm",
    "miopen_batch_norm_backward",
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
    #: Names or shell patterns, with spaces between them.
    operators: str
    #: A regular expression, searched for in the fault as the gate prints it.
    fault: str
    reason: str


DELIBERATE = [
    Difference(
        "_embedding_bag embedding_bag* *_norm_backward gelu_backward logaddexp logcumsumexp "
        "scatter_reduce* special_i1 _linalg_det det linalg_det",
        r"gradients with create_graph differ from stock's in the last bits"
        r"|^eager; \w+ (\+|from) .*gradients with create_graph have"
        r"|^eager; autocast;.* \S*det\(.*gradients with create_graph have",
        "Stock's graph has wrong derivatives, or none. Ours is another, and rounds otherwise.",
    ),
    Difference(
        "_pack_padded_sequence _pack_padded_sequence_backward _pad_packed_sequence",
        "cannot be mapped over",
        "Lengths decide shapes. Stock's fallback accepts mapped ones only if all samples agree.",
    ),
    Difference(
        "argwhere bincount",
        r"over 0 samples.*gives",
        "With no sample there is nothing to take a data-dependent length from. Stock raises.",
    ),
    Difference(
        "block_diag",
        r"^eager; empty.*gradients.* have",
        "Stock's backward forgets that an empty vector takes up a row.",
    ),
    Difference(
        "cholesky",
        r"^(forward ad|jvp|jvp\(vjp\));.*result 0 has",
        "The tangent is taken to be Hermitian, as stock does for linalg.cholesky. Stock raises.",
    ),
    Difference(
        "linalg_lstsq",
        r"(nan|inf) in b;.*(, not nan|INTERNAL ASSERT)",
        "For a right-hand side that is not finite LAPACK gives up, or spoils the other columns.",
    ),
    Difference(
        "special_*_polynomial_*",
        r"nan in x",
        "Stock's kernels return an uninitialised variable for NaN.",
    ),
    Difference(
        "fill_diagonal_",
        "refuses with RuntimeError: setStorage",
        "With wrap, stock's kernel runs off the end of a tall matrix that is not contiguous.",
    ),
    Difference(
        "multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward",
        r"^vmap; empty.*, not -(5.31401e\+303|1.69474e\+38)",
        "Stock reduces an empty batch to uninitialised memory.",
    ),
    Difference(
        "logcumsumexp",
        r"^vjp precision; self from",
        "The reference is stock's backward, which loses the gradient beside a large offset.",
    ),
    Difference(
        "sinc sinc_",
        r"^eager; self from 1e-30.*last bits",
        "Near zero stock's gradient cancels, and ours is a series.",
    ),
    Difference(
        "pow_.Tensor",
        r"^eager; narrower self.*of result 1",
        "A wider exponent's gradient is rounded at another step.",
    ),
    Difference(
        "cholesky_inverse",
        r"^jvp precision; self \+",
        "Stock's formula is wrong in general, and less sensitive for this nearly singular factor.",
    ),
    Difference(
        "_ctc_loss* ctc_loss*",
        r"^(forward ad|jvp|jvp\(vjp\)|double backward);.*result 0 has.*stock raises",
        "Forward mode is the transpose of stock's backward, which assumes a log_softmax before it.",
    ),
    Difference(
        "_linalg_det det linalg_det",
        r"^eager; (A|self) \+ -1e\+10.*float32.*last bits",
        "The offset rounds the matrix to a singular one, where stock's formula is not ours.",
    ),
    Difference(
        "*det linalg_matrix_rank",
        r"^(jvp precision|vjp precision|vmap); (A|self) \+ 1e\+06.*float32",
        "The offset leaves a condition number near 1 / epsilon, where neither error means much.",
    ),
    Difference(
        "_linalg_small_lu *slogdet linalg_solve* _rnn_scan lstm_cell cumprod cumprod_ "
        "conv_tbc_backward *pdist* _scaled_dot_product_flash_attention_for_cpu",
        r"(nan|inf) in .* nan at",
        "A result that is itself not finite spreads NaN further through its own sample.",
    ),
    Difference(
        "_linalg_small_lu",
        r"; 0.0 in A;.*A=float64\[1, 1\].* nan at",
        "The derivative of LU factors divides by the pivots, as that of stock's lu_factor does.",
    ),
    Difference(
        "_rnn_scan",
        r"; autocast;.*but got a Strided c10::BFloat16",
        "The layers switch autocast off for it. A formula cannot, between two transforms.",
    ),
    Difference(
        "soft_margin_loss*",
        r"^jvp.*torch.float16.* nan at",
        "Stock's backward kernel overflows in half precision, and stock has no such derivative.",
    ),
    Difference(
        "linalg_lstsq",
        r"^\S+; (rows of )?-?inf in b; mapped b",
        "Eager lets an infinite column spoil the others, and samples that share A must not.",
    ),
    Difference(
        "embedding_bag*",
        r"in offsets.*but eager IndexError",
        "The kernel trusts its offsets, so the rule checks them and does not ask it.",
    ),
    Difference(
        "_grouped_mm",
        r"; non-contiguous;.*accepts what eager refuses with RuntimeError: Invalid strides",
        "The rule copies its operands into the layout that the kernel wants.",
    ),
    Difference(
        "view*.dtype",
        r"; non-contiguous;.*accepts what eager refuses.*stride\(-1\) must be 1",
        "The gate stacks the samples anew, and so in a layout that can be viewed.",
    ),
    Difference(
        "addmm_ lstm_cell segment_reduce",
        r"(sparse (mat2|w_ih)|; empty;).*accepts what eager refuses",
        "Eager lacks a kernel for a call that has a meaning.",
    ),
    Difference(
        "lstm*",
        r"; autocast;.*accepts what eager refuses with RuntimeError: could not create a primitive",
        "On some processors oneDNN has no LSTM in a half type.",
    ),
    Difference(
        "index_reduce*",
        r"; empty;.*self=float64\[\],.*raises",
        "Eager takes a 0-D source for no index at all, by accident.",
    ),
    Difference(
        "gru* lstm* rnn_*",
        r"; (sparse \w+|torch.int64|narrower \w+|reshaped input)[;:].*raises",
        "Eager's composites take some sparse, integer or mixed operands, which the scans do not.",
    ),
    Difference(
        "gru* lstm* rnn_* _rnn_*",
        r"^shared memory",
        "A scan has weights for each sample if any is mapped, and else rows; see docs/limits.md.",
    ),
    Difference(
        "_cdist_gradient cov index_reduce*",
        r"^shared memory",
        "Each sample has its own differences, deviations or partial products of that size.",
    ),
    Difference(
        "_pdist_backward",
        r"differentiated \S*(self|pdist)\S*: .*stock raises",
        "Where torch differentiates it, the distances are taken to be those of self.",
    ),
    Difference(
        "rrelu*",
        r"^memory in place",
        "The slopes are drawn as a tensor, so that vmap's randomness applies. Stock raises.",
    ),
    Difference(
        "index_put_",
        r"^memory in place.*indices=\[bool.*stock RuntimeError",
        "A mapped mask has another number of places in each sample, so it selects. Stock raises.",
    ),
    Difference(
        "segment_reduce",
        r"^(eager|vjp\(vmap\)); rows of (inf|nan) in data.*reduce='(max|min)'.* -[\d.]+ at",
        "Stock's kernel shares a gradient among ties only if it is positive.",
    ),
]

#: Stock's own code, which a wheel's compiler translates otherwise than its stock pin's did.
OF_THE_COMPILER = [
    Difference(
        "*batch_norm* _weight_norm_interface",
        r"^eager; \w+ \+ \S+;.*float32.*(values|gradients) have",
        "The offset cancels, and what is left depends on which products are fused with a sum.",
    ),
    Difference(
        "kl_div",
        r"; sparse \w+;.*add\(sparse, dense\) is not supported",
        "C++ leaves open which term is computed first, and sparse + dense works in one order only.",
    ),
]

#: These are not run: stock's kernels write out of bounds, which would hit some later call.
UNSAFE = [
    Difference("embedding_bag*", r"; empty.*offsets=int64\[0\]", "It assumes one bag or more."),
    Difference("grid_sampler_*", r"(nan|inf) in grid", "Its backward makes indices of them."),
    Difference("add_.* sub*_.*", r"; sparse other; mapped", "It assumes equal shapes."),
]


def _is_listed(table, name, subject):
    return any(
        any(fnmatch(name, glob) for glob in operators.split())
        and re.search(pattern, str(subject), re.S)
        for operators, pattern, _ in table
    )


def is_deliberate(fault):
    table = DELIBERATE + OF_THE_COMPILER if IS_WHEEL else DELIBERATE
    return _is_listed(table, fault.probe.call.name, fault)


def is_unsafe(probe):
    return _is_listed(UNSAFE, probe.call.name, probe)
