"""Saves eager results of everything that the series touches.

usage, in test/: python -m helpers.eager_results FILE on|off

Run as a script it does not import the overlay, and so gives what stock torch gives. The second
argument switches oneDNN, which a wheel may lack and its stock pin has.
"""

import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from helpers.linalg_cases import cases


def modules():
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.2}
    for dtype in (torch.float32, torch.float64):
        yield from (kind(5, 19, dtype=dtype, **options) for kind in (nn.RNN, nn.GRU, nn.LSTM))
        yield nn.LSTM(5, 19, proj_size=7, dtype=dtype, **options)
        yield nn.RNN(5, 19, nonlinearity="relu", bias=False, dtype=dtype)
        yield from (kind(5, 19, dtype=dtype) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell))


def results(module):
    torch.manual_seed(1)
    x = torch.randn(6, 3, 5, dtype=next(module.parameters()).dtype, requires_grad=True)
    if isinstance(module, nn.RNNCellBase):
        outputs = tree_leaves(module(x[0]))
    else:
        packed, final = module(pack_padded_sequence(x, [2, 6, 4], enforce_sorted=False))
        outputs = tree_leaves((module(x), pad_packed_sequence(packed)[0], final))
    grads = torch.autograd.grad(sum(y.sin().sum() for y in outputs), [x, *module.parameters()])
    return [t.detach() for t in (*outputs, *grads)]


def linalg_results():
    """Values and first derivatives, wherever stock has them right."""
    torch.manual_seed(2)
    found = {}
    for dtype in (torch.float32, torch.float64, torch.complex128):
        for name, case in cases(dtype).items():
            for column_major in (False, True):
                args = case.arguments()
                args[0] = args[0].mT.contiguous().mT if column_major else args[0]
                outputs = case.tested(*(x.requires_grad_() for x in args))
                cotangents = [torch.randn_like(y) for y in outputs]
                live = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
                ys, gs = zip(*live, strict=True)
                grads = [
                    torch.autograd.grad(ys, args, gs, retain_graph=True, create_graph=create_graph)
                    for create_graph in (False, True)
                ]
                found[f"{name} {dtype} {column_major}"] = [
                    t.detach() for t in tree_leaves((outputs, grads))
                ]
    return found


if __name__ == "__main__":
    torch.backends.mkldnn.enabled = sys.argv[2] == "on"
    recurrent = [(module.state_dict(), results(module)) for module in modules()]
    torch.save({"recurrent": recurrent, "linalg": linalg_results()}, sys.argv[1])
