import pytest
import torch
from torch.func import grad, vmap

from helpers.oracles import assert_close, plain_grad
from helpers.rnn_cases import LAYERS, module_case, sequence_loss, weights


@pytest.fixture(params=["gru", "projected"])
def layer(request):
    return LAYERS[request.param](3, 16, num_layers=3, dropout=0.5).double()


@pytest.fixture
def twins():
    return torch.randn(1, 5, 2, 3).double().repeat(4, 1, 1, 1)


def test_error_is_the_default(layer, twins):
    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(lambda x: layer(x)[0])(twins)


def test_same_gives_every_sample_eagers_mask(layer, twins):
    torch.manual_seed(1)
    got = vmap(grad(sequence_loss(layer)), (None, 0), randomness="same")(weights(layer), twins)
    torch.manual_seed(1)
    want = plain_grad(sequence_loss(layer))(weights(layer), twins[0])
    assert_close(got, {name: g.expand(4, *g.shape) for name, g in want.items()})


@pytest.mark.parametrize("input_is_mapped", [True, False])
def test_different_gives_each_sample_its_own_mask(layer, twins, input_is_mapped):
    y = vmap(lambda x: layer(x if input_is_mapped else twins[0])[0], randomness="different")(twins)
    assert len(y.flatten(1).unique(dim=0)) == len(twins)


def test_eval_mode_is_not_random(layer, twins):
    layer.eval()
    assert_close(vmap(lambda x: layer(x)[0])(twins)[1], layer(twins[0])[0])


@pytest.mark.parametrize("lengths", [None, [1, 3]])
def test_derivatives_use_the_masks_of_the_forward_pass(layer, lengths):
    case = module_case(layer, lengths=lengths).under("vjp")
    args = case.arguments()
    torch.manual_seed(1)
    got = case.tested(*args)
    torch.manual_seed(1)
    assert_close(got, case.oracle(*args))
