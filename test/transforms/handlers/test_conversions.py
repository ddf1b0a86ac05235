"""Module.to and its relatives, called in a forward."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, vmap

from helpers.oracles import assert_close, loop, normal, plain_grad
from helpers.programs import check, is_plain, mlp, two_orders, with_weights


class Converting(nn.Module):
    def __init__(self, convert, inner):
        super().__init__()
        self.convert, self.inner = convert, inner

    def forward(self, x):
        self.convert(self.inner, x)
        return self.inner(x)


def without_grad(module, x):
    with torch.no_grad():
        module.double()


CONVERSIONS = {
    "dtype": lambda module, x: module.to(torch.float64),
    "device": lambda module, x: module.to(x.device),
    "tensor": lambda module, x: module.to(x),
    "type": lambda module, x: module.type(torch.float64),
    "no_grad": without_grad,
}


@two_orders
def test_a_conversion_that_changes_nothing(stack):
    f, weights = with_weights(Converting(CONVERSIONS["tensor"], mlp()))
    oracle = with_weights(mlp())[0]
    check(stack, f, normal(3), *weights, oracle=oracle)


@pytest.mark.parametrize("name", ["dtype", "tensor", "type", "no_grad"])
@pytest.mark.parametrize("make", [mlp, lambda: nn.GRUCell(3, 2)])
def test_given_weights_get_gradients_of_their_own_dtype(name, make):
    net, xs = Converting(CONVERSIONS[name], make().float()), torch.randn(4, 3)
    weights = {key: p.detach() for key, p in net.named_parameters()}
    wide = copy.deepcopy(net.inner).double()

    def loss(weights, x):
        # The weights are used both before and after the conversion.
        return sum(w.square().sum() for w in weights.values()) + sum(
            functional_call(net, weights, x).sum() for _ in range(2)
        )

    def want(x):
        total = sum(p.square().sum() for p in wide.parameters()) + 2 * wide(x).sum()
        return [g.float() for g in torch.autograd.grad(total, [*wide.parameters()])]

    got = vmap(grad(loss), (None, 0))(weights, xs)
    assert_close([*got.values()], loop(want)(xs), 1e-5)
    assert all(t.dtype == torch.float32 for t in (*got.values(), *net.parameters()))


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_the_modules_own_weights_are_converted_for_good(convert):
    inner = mlp(nn.Unflatten(0, (1, 4)), nn.BatchNorm1d(4).eval())
    if convert is not CONVERSIONS["device"]:
        inner.float()
    net, xs, before = Converting(convert, inner), torch.randn(4, 3), [*inner.parameters()]
    got = vmap(grad(lambda x: net(x).sum()))(xs)
    assert all(a is b for a, b in zip(before, inner.parameters(), strict=True))
    for tensor in *inner.parameters(), inner[2].running_mean:
        assert is_plain(tensor) and tensor.dtype == torch.float64
    assert_close(got, loop(plain_grad(lambda x: inner(x).sum()))(xs))


def test_an_ensemble_with_recurrent_layers():
    layers = [nn.GRU(3, 2).float() for _ in range(2)]
    net, x = Converting(CONVERSIONS["dtype"], copy.deepcopy(layers[0])), torch.randn(4, 3)
    weights = {f"inner.{k}": w for k, w in torch.func.stack_module_state(layers)[0].items()}
    got = vmap(lambda weights: functional_call(net, weights, x)[0])(weights)
    assert_close(got, torch.stack([layer.double()(x)[0] for layer in layers]))


def test_data_that_is_converted_by_hand_to_its_own_dtype():
    def by_hand(module, x):
        for p in module.parameters():
            p.data = p.data.to(x.dtype)

    net, xs = Converting(by_hand, mlp()), torch.randn(4, 3)
    weight = net.inner[0].weight

    def loss(weight, x):
        return weight.sum() * functional_call(net, {"inner.0.weight": weight}, x).sum()

    want = loop(plain_grad(loss), (None, 0))(weight.detach(), xs)
    assert_close(vmap(grad(loss), (None, 0))(weight.detach(), xs), want)


@pytest.mark.parametrize("transform", [grad, functools.partial(jacfwd, randomness="same")])
def test_a_layer_that_a_forward_builds_can_be_trained_later(transform):
    model, x = nn.Module(), torch.randn(3).double()

    def forward(x):
        if not hasattr(model, "head"):
            model.head = nn.Linear(3, 1, dtype=torch.float32).to(x.dtype)
        return model.head(x).sum()

    transform(forward)(x)
    forward(x).backward()
    assert isinstance(model.head.weight, nn.Parameter)
    assert_close(model.head.weight.grad, x[None])


def test_a_converted_copy_of_a_model_is_trained_inside_grad():
    base, data = nn.Linear(3, 1, dtype=torch.float32), torch.randn(4, 3).double()

    def adapted(x):
        model = copy.deepcopy(base).to(x.dtype)
        model(data).square().sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        return model(x).sum()

    x = torch.randn(3).double()
    assert_close(grad(adapted)(x), plain_grad(adapted)(x))


def test_weights_that_a_forward_ties_stay_tied():
    model = nn.Module()

    def forward(x):
        model.a, model.b = nn.Linear(3, 3), nn.Linear(3, 3)
        model.b.weight = model.a.weight
        return model.b(model.a(x))

    torch.func.jacrev(forward)(torch.randn(3))
    assert model.a.weight is model.b.weight and is_plain(model.a.weight)
