"""Recurrent modules as cases for the oracles."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from helpers.oracles import Case, normal

LAYERS = {
    "tanh": nn.RNN,
    "relu": lambda *args, **options: nn.RNN(*args, nonlinearity="relu", **options),
    "gru": nn.GRU,
    "lstm": nn.LSTM,
    "projected": lambda i, h, **options: nn.LSTM(i, h, proj_size=max(1, h // 2), **options),
}
CELLS = {
    "tanh": nn.RNNCell,
    "relu": lambda *args, **options: nn.RNNCell(*args, nonlinearity="relu", **options),
    "gru": nn.GRUCell,
    "lstm": nn.LSTMCell,
}


def weights(module):
    return {name: p.detach() for name, p in module.named_parameters()}


def state_shapes(module, rows):
    """`rows` is (N,), or () for unbatched input."""
    lead = rows
    if isinstance(module, nn.RNNBase):
        lead = (module.num_layers * (1 + module.bidirectional), *rows)
    h = (*lead, getattr(module, "proj_size", 0) or module.hidden_size)
    return [h, (*lead, module.hidden_size)] if isinstance(module, nn.LSTM | nn.LSTMCell) else [h]


def module_case(module, *, steps=3, rows=(2,), state=True, lengths=None, dtype=torch.float64):
    """The arguments are the input, the states and the parameters."""
    names = list(weights(module))
    states = state_shapes(module, rows) if state else []
    lead = rows
    if isinstance(module, nn.RNNBase):
        lead = (*rows, steps) if module.batch_first else (steps, *rows)

    def f(x, *rest):
        hx, params = rest[: len(states)], dict(zip(names, rest[len(states) :], strict=True))
        hx = hx[0] if len(hx) == 1 else hx or None
        if lengths is None:
            return functional_call(module, params, (x, hx))
        is_sorted = lengths == sorted(lengths, reverse=True)
        x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=is_sorted)
        y, final = functional_call(module, params, (x, hx))
        return pad_packed_sequence(y, module.batch_first, 0.5, total_length=steps)[0], final

    scale = module.hidden_size**-0.5
    return Case.of(
        f,
        normal(*lead, module.input_size, dtype=dtype),
        *(normal(*shape, dtype=dtype) for shape in states),
        *(normal(*p.shape, dtype=dtype, scale=scale) for p in module.parameters()),
    )


def sequence_loss(module):
    return lambda params, x: functional_call(module, params, (x,))[0].sin().sum()
