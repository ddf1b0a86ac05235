"""A loss under clipped_grad may leave no sample data behind."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from helpers.clipping import clipped_by_loop, weights_of
from helpers.compiling import compiled
from helpers.oracles import assert_close
from torch_batchrules import clipped_grad


class Keeping(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.attribute, self.number = update, torch.zeros(()), 0.0
        self.history = []
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.update(self, x.detach())
        return x


class Renormed(nn.Embedding):
    def forward(self, x):
        return x + super().forward(x[0, 0].gt(0).long())


def flag_if_positive(layer, x):
    if x.abs().sum() > 0:
        layer.seen.fill_(1)


LEAKS = {
    "batch norm": lambda: nn.BatchNorm1d(3),
    "instance norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "renormed rows": lambda: Renormed(2, 4, max_norm=0.1).requires_grad_(False),
    "in place": lambda: Keeping(lambda m, x: m.seen.add_(x.mean())),
    "through data": lambda: Keeping(lambda m, x: m.seen.data.copy_(x.mean())),
    "assigned": lambda: Keeping(lambda m, x: setattr(m, "seen", x.mean())),
    "through a number": lambda: Keeping(lambda m, x: m.seen.fill_(x.max().item())),
    "through a branch": lambda: Keeping(flag_if_positive),
    "attribute": lambda: Keeping(lambda m, x: setattr(m, "attribute", m.attribute + x.mean())),
    "parameter": lambda: Keeping(
        lambda m, x: setattr(m, "p", nn.Parameter(torch.tensor(x.tolist())))
    ),
    "new tensor": lambda: Keeping(
        lambda m, x: setattr(m, "attribute", m.attribute + x.max().item())
    ),
    "list": lambda: Keeping(lambda m, x: m.history.append(int(x.argmax()))),
    "number": lambda: Keeping(lambda m, x: setattr(m, "number", x.max().item())),
}


def around(layer, gives_buffers=False):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(layer))
    buffers = dict(model.named_buffers()) if gives_buffers else {}
    return model, lambda w, x: functional_call(model, (w, buffers), x[None]).sin().sum()


def state_of(model):
    layer = model[1][0]
    return copy.deepcopy(
        [model.state_dict(), *(getattr(layer, n, 0) for n in ("attribute", "number", "history"))]
    )


@pytest.mark.parametrize(("samples", "gives_buffers"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("name", LEAKS)
def test_it_raises_and_changes_nothing(name, samples, gives_buffers):
    model, loss = around(LEAKS[name](), gives_buffers)
    before = state_of(model)
    with pytest.raises(RuntimeError, match=rf"layer `1.0` \({type(model[1][0]).__name__}\) writes"):
        clipped_grad(loss, 1.0)(weights_of(model), torch.randn(samples, 3, 4))
    torch.testing.assert_close(state_of(model), before)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("name", ["batch norm", "instance norm", "in place", "assigned"])
def test_it_raises_when_compiled(name, fullgraph):
    model, loss = around(LEAKS[name]())
    layer = "the loss" if fullgraph and name == "assigned" else rf"\({type(model[1][0]).__name__}\)"
    with pytest.raises(RuntimeError, match=f"{layer} writes"):
        compiled(clipped_grad(loss, 1.0), fullgraph=fullgraph)(
            weights_of(model), torch.randn(3, 3, 4)
        )


def test_the_guard_ends_with_the_call():
    model, loss = around(nn.BatchNorm1d(3))
    weights, x = weights_of(model), torch.randn(3, 3, 4)
    for step in clipped_grad(loss, 1.0), compiled(clipped_grad(loss, 1.0)):
        with pytest.raises(RuntimeError, match="GroupNorm"):
            step(weights, x)
        before = model[1][0].running_mean.clone()
        vmap(grad(loss), (None, 0))(weights, x)
        assert not torch.equal(model[1][0].running_mean, before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(3).eval(),
        lambda: nn.BatchNorm1d(3, track_running_stats=False),
        lambda: Keeping(lambda m, x: m.seen.add_(1)),
        lambda: Keeping(lambda m, x: setattr(m, "seen", torch.ones(()))),
    ],
)
def test_state_without_sample_data_is_allowed(make):
    model, loss = around(make())
    weights, x = weights_of(model), torch.randn(3, 3, 4)
    assert_close(clipped_grad(loss, 1.0)(weights, x), clipped_by_loop(loss, 1.0, weights, x)[0])


def test_spectral_norm_takes_one_step_after_a_read():
    model = nn.Sequential(Keeping(lambda m, x: bool(x.isfinite().all())), nn.Linear(4, 4))
    nn.utils.parametrizations.spectral_norm(model[1])
    weights, x = weights_of(model), torch.randn(3, 4)

    def loss(w, x):
        return functional_call(model, w, x).sin().sum()

    total = clipped_grad(loss, 1.0)(weights, x)
    model.eval()
    assert_close(total, clipped_by_loop(loss, 1.0, weights, x)[0])


def test_the_last_activations_do_not_stay_in_a_layer():
    model, loss = around(Keeping(lambda m, x: vars(m).update(attribute=x, last=(x, x))))
    weights, x, old = weights_of(model), torch.randn(3, 3, 4), model[1][0].attribute
    with pytest.warns(UserWarning, match="Keeping keeps its old `(attribute|last)`"):
        total = clipped_grad(loss, 1.0)(weights, x)
    assert model[1][0].attribute is old
    assert not hasattr(model[1][0], "last")
    assert_close(total, clipped_by_loop(loss, 1.0, weights, x)[0])


def test_numpy_cannot_write_into_a_buffer():
    model, loss = around(Keeping(lambda m, x: m.seen.numpy().fill(x.max().item())))
    with pytest.raises(ValueError, match="read-only"):
        clipped_grad(loss, 1.0)(weights_of(model), torch.randn(1, 3, 4))
    assert model[1][0].seen == 0


@pytest.mark.parametrize("training", [False, True])
def test_a_scripted_layer(training):
    norm = torch.jit._script.script(nn.BatchNorm1d(3, affine=False).train(training))
    model, loss = around(norm)
    weights, x = weights_of(model), torch.randn(3, 3, 4)
    if training:
        with pytest.raises(RuntimeError, match=r"clipped_grad: .* writes"):
            clipped_grad(loss, 1.0)(weights, x)
    else:
        assert_close(clipped_grad(loss, 1.0)(weights, x), clipped_by_loop(loss, 1.0, weights, x)[0])
    assert not norm.running_mean.any()


def test_a_module_that_is_called_directly_is_watched_too():
    frozen = LEAKS["new tensor"]()
    with pytest.raises(RuntimeError, match="the module Keeping writes sample data"):
        clipped_grad(lambda w, x: frozen(x) @ w, 1.0)(torch.ones(3), torch.ones(1, 3))
    assert frozen.attribute == 0


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("gives_buffers", [False, True])
def test_a_cache_that_is_filled_after_a_read_works_and_is_taken_back(gives_buffers, in_place):
    """A rotary embedding does that after the model has looked at its padding mask."""

    def fill(layer, x):
        layer.seen, layer.number = layer.seen.add_(1) if in_place else torch.ones(()), 1.0

    model, plain = around(Keeping(fill), gives_buffers)
    weights, x, before = weights_of(model), torch.randn(3, 3, 4), state_of(model)

    def loss(w, x):
        return plain(w, x if x[0, 0] > 0 else -x)

    with pytest.warns(UserWarning, match="keeps its old"):
        total = clipped_grad(loss, 1.0)(weights, x)
    torch.testing.assert_close(state_of(model), before)
    assert_close(total, clipped_by_loop(loss, 1.0, weights, x)[0])


@pytest.mark.filterwarnings("error:clipped_grad")
def test_a_recurrent_layer_after_a_read_gets_no_warning():
    model = nn.Sequential(Keeping(lambda m, x: bool(x.isfinite().all())), nn.LSTM(4, 4))
    weights, x = weights_of(model), torch.randn(3, 2, 4)

    def loss(w, x):
        return functional_call(model, w, x)[0].sum()

    assert_close(clipped_grad(loss, 1.0)(weights, x), clipped_by_loop(loss, 1.0, weights, x)[0])
