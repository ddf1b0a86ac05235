"""Calls with one large operand, for operators whose sizes cannot be found by trial.

A private kernel may not check its shapes, so none are tried on it. Other shapes follow values,
or would make a call slow.
"""

import torch

from .calls import bind
from .programs import aten, positive, rand


def _attention():
    q, k = rand(1, 2, 1, 8), rand(1, 2, 8192, 8)
    return [(q, k, k.cos())]


def _bags():
    few = rand(16384, 8), torch.tensor([1, 0, 2, 4]), torch.tensor([0, 2])
    long = rand(5, 16), torch.arange(1 << 17) % 5, torch.tensor([0, 1 << 16])
    return [(*args, False, mode) for args in (few, long) for mode in range(3)]


def _bilinear():
    by_weight = rand(2, 64), rand(2, 64), rand(32, 64, 64), None
    return [by_weight, (rand(512, 2), rand(512, 256), rand(2, 2, 256), None)]


def _solve():
    return [(rand(364, 364), rand(364, 1))]


def _cofactor():
    """Repeated values would make it singular, where each direction multiplies the cost by n."""
    a = torch.eye(64) + rand(64, 64) / 64
    return [(a, rand(k, 64, 64)) for k in range(3)]


def _ldl_solve():
    a = rand(364, 364)
    return [(*torch.linalg.ldl_factor(a @ a.T + torch.eye(364)), rand(364, 1))]


def _cell(gates):
    """With large weights, and with a large input."""
    for rows, hidden in ((1, 32), (256, 1)):
        x, h = rand(rows, 4096 if rows == 1 else 512), rand(rows, hidden)
        weights = rand(gates * hidden, x.shape[1]), rand(gates * hidden, hidden)
        yield x, [h, h.cos()] if gates == 4 else h, *weights


def _layer(gates):
    for x, state, *weights in _cell(gates):
        state = [h[None] for h in state] if gates == 4 else state[None]
        yield x[None], state, weights, False, 1, 0.0, False, False, False


def _ctc():
    return [(rand(16, 1, 8192).log_softmax(2), torch.tensor([[1, 2]]), [16], [2])]


def _cdist_backward():
    a, b = rand(64, 2048), rand(8, 2048)
    return [(rand(64, 8), a, b, 3.0, torch.cdist(a, b, 3.0))]


def _pdist_backward():
    x = rand(520, 2)
    return [(positive(520 * 519 // 2), x, 2.0, aten._pdist_forward(x))]


_ARGUMENTS = {
    "_cdist_backward": _cdist_backward,
    "_cdist_forward": lambda: [(rand(1, 512), rand(256, 512), p, None) for p in (1.0, 2.0)],
    "_ctc_loss": _ctc,
    "_embedding_bag": _bags,
    "_embedding_bag_forward_only": _bags,
    "_euclidean_dist": lambda: [(rand(1, 512), rand(256, 512))],
    "_linalg_cofactor": _cofactor,
    "_linalg_solve_ex": _solve,
    "_pdist_backward": _pdist_backward,
    "_pdist_forward": lambda: [(rand(512, 4),)],
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "bilinear": _bilinear,
    "ctc_loss.IntList": _ctc,
    "gru.input": lambda: _layer(3),
    "gru_cell": lambda: _cell(3),
    "linalg_ldl_solve": _ldl_solve,
    "lstm.input": lambda: _layer(4),
    "lstm_cell": lambda: _cell(4),
    "rnn_relu.input": lambda: _layer(1),
    "rnn_relu_cell": lambda: _cell(1),
    "rnn_tanh.input": lambda: _layer(1),
    "rnn_tanh_cell": lambda: _cell(1),
}


def large_calls(name):
    torch.manual_seed(0)
    if name == "segment_reduce":
        lengths = torch.tensor([4096, 12288])
        return [bind(name, rand(16384, 8), how, lengths=lengths) for how in ("max", "sum")]
    return [bind(name, *args) for args in _ARGUMENTS.get(name, list)()]
