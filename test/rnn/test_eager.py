"""Outside of transforms nothing changes."""

import copy
import pickle

import eager_results
import torch
from rnn_cases import sequence_loss, weights
from torch import nn
from torch.func import grad, vmap

from oracles import assert_close, operators_of, run_python


def test_stock_checkpoints_give_stocks_bits(tmp_path):
    run_python(eager_results.__file__, str(tmp_path / "stock.pt"))
    saved = torch.load(tmp_path / "stock.pt")
    for module, (checkpoint, want) in zip(eager_results.modules(), saved, strict=True):
        module.load_state_dict(checkpoint, strict=True)
        assert_close(eager_results.results(module), want, 0)


def test_eager_never_runs_our_operators():
    for module in eager_results.modules():
        names = operators_of(eager_results.results, module)
        assert names and not {"_rnn_scan", "_rnn_linear_scan"} & set(names)


def test_a_module_is_unharmed_by_a_transform():
    layer, x = nn.LSTM(2, 3, proj_size=2), torch.randn(4, 5, 2)
    before = layer(x)
    vmap(grad(sequence_loss(layer)), (None, 0))(weights(layer), x)
    for survivor in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer):
        assert_close(survivor(x), before, 0)
