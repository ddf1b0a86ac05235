"""Outside of transforms nothing changes."""

import copy
import pickle
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import grad, vmap

from helpers import eager_results
from helpers.oracles import assert_close, operators_of
from helpers.rnn_cases import sequence_loss, weights
from helpers.stock_torch import IS_WHEEL, stock_python


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    path = tmp_path_factory.mktemp("stock") / "results.pt"
    onednn = "on" if torch.backends.mkldnn.is_available() else "off"
    command = [stock_python(), "-Wignore", "-m", eager_results.__name__, path, onednn]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    return torch.load(path)


def same(got, want):
    """In every bit; or to half the digits on a wheel, which another compiler built than its pin."""

    def one(x, y):
        if x.dtype != y.dtype or x.shape != y.shape:
            return False
        if torch.equal(x, y) or not IS_WHEEL:
            return torch.equal(x, y)
        return (x - y).abs().max() <= torch.finfo(y.dtype).eps ** 0.5 * y.abs().max().clamp(min=1)

    return all(one(x, y) for x, y in zip(got, want, strict=True))


@pytest.mark.filterwarnings("ignore:torch.(lu_solve|cholesky) is deprecated")
def test_linear_algebra_gives_stocks_bits(stock):
    got = eager_results.linalg_results()
    assert [name for name, want in stock["linalg"].items() if not same(got[name], want)] == []


def test_stock_checkpoints_give_stocks_bits(stock):
    saved = stock["recurrent"]
    for module, (checkpoint, want) in zip(eager_results.modules(), saved, strict=True):
        module.load_state_dict(checkpoint, strict=True)
        assert same(eager_results.results(module), want), module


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
