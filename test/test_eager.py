"""Outside of transforms nothing changes."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import eager_results
from oracles import assert_close, operators_of
from rnn_cases import sequence_loss, weights


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """On a patched wheel, BATCHRULES_STOCK_PYTHON names a Python with the unpatched build."""
    path = tmp_path_factory.mktemp("stock") / "results.pt"
    python = os.environ.get("BATCHRULES_STOCK_PYTHON")
    if not python and "batchrules" in torch.__version__:
        pytest.skip("there is no stock build of this torch to compare with")
    subprocess.run([python or sys.executable, "-Wignore", eager_results.__file__, path], check=True)
    return torch.load(path)


@pytest.mark.filterwarnings("ignore:torch.(lu_solve|cholesky) is deprecated")
def test_linear_algebra_gives_stocks_bits(stock):
    got = eager_results.linalg_results()
    assert [
        name for name, want in stock["linalg"].items() if not all(map(torch.equal, got[name], want))
    ] == []


def test_stock_checkpoints_give_stocks_bits(stock):
    saved = stock["recurrent"]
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
