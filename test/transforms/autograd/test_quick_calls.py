"""functional_call's fast path does what torch's general code does."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from helpers.oracles import assert_close, failure
from torch_batchrules.transforms.autograd import quick_calls


class Model(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.register_buffer("count", torch.zeros(()))
        self.scale = torch.ones(())
        if change:
            change(self)

    def forward(self, x, power=1):
        self.count = self.count + 1
        return self.second(self.first(x).sin()).pow(power).sum() * self.scale


CASES = {
    "ordinary": (None, {}, True),
    "tied": (lambda m: setattr(m.second, "weight", m.first.weight), {}, False),
    "one layer twice": (lambda m: setattr(m, "second", m.first), {}, False),
    "parametrized": (lambda m: nn.utils.parametrizations.weight_norm(m.first), {}, True),
    "an attribute": (None, {"scale": torch.tensor(2.0)}, False),
    "a missing bias": (None, {"second.bias": torch.ones(3)}, False),
    "none for a bias": (None, {"first.bias": None}, False),
}


@pytest.mark.parametrize("name", CASES)
def test_on_and_off(name, monkeypatch):
    change, more, is_quick = CASES[name]
    model, x, results = Model(change), torch.randn(4, 3), []
    own = [*model.parameters(), *model.buffers()]
    weights = {key: 2 * p.detach() for key, p in model.named_parameters()}
    assert (quick_calls.places_of(model, weights | more) is not None) == is_quick

    def loss(weights, x):
        state = weights | more | {"count": x[0]}
        return functional_call(model, state, x, {"power": 2}), state["count"]

    for enabled in True, False:
        monkeypatch.setattr(quick_calls, "enabled", enabled)
        results.append(vmap(grad(loss, has_aux=True), (None, 0))(weights, x))
        assert [*map(id, own)] == [*map(id, [*model.parameters(), *model.buffers()])]
    assert_close(*results)
    assert_close(results[0][1], x[:, 0] + 1)


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ({"first.weight": torch.ones(2, 2)}, {}),
        ({"third.bias": torch.ones(3)}, {}),
        ({}, {"strict": True}),
    ],
)
def test_errors_are_torchs_and_leave_the_modules_weights(weights, options):
    model = Model()
    weight = model.first.weight

    def call(x):
        return functional_call(model, dict(weights), x, **options)

    assert failure(vmap(call), torch.ones(2, 1, 3)) == failure(call, torch.ones(1, 3))
    assert model.first.weight is weight
