"""The arguments of clipped_grad, in eager and compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from helpers.clipping import clipped_by_loop, weights_of
from helpers.compiling import compiled
from helpers.oracles import assert_close, loop, plain_grad
from torch_batchrules import clipped_grad
from torch_batchrules.transforms.api.clipping import eager

modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])


@pytest.fixture
def problem():
    model = nn.Sequential(nn.Linear(24, 20), nn.Tanh(), nn.Linear(20, 1))

    def loss(weights, x, y, power=2):
        return (functional_call(model, weights, x) - y).pow(power).sum()

    return loss, weights_of(model), torch.randn(5, 2, 24), torch.randn(5, 2, 1)


@modes
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_details_aux_and_a_mask(problem, mode, chunk_size):
    loss, weights, x, y = problem
    mask = torch.tensor([True, False, True, True, False])
    x[1] = torch.nan
    step = clipped_grad(
        lambda w, x, y: (loss(w, x, y), {"twice": 2 * y}),
        3.0,
        has_aux=True,
        return_details=True,
        chunk_size=chunk_size,
    )
    total, details = mode(step)(weights, x, y, sample_mask=mask)
    want, norms = clipped_by_loop(loss, 3.0, weights, x[mask], y[mask])
    assert_close(total, want)
    assert_close(details.norms, torch.zeros(5).masked_scatter(mask, norms))
    assert_close(details.losses, loop(loss, (None, 0, 0))(weights, x, y).where(mask, 0))
    assert_close(details.aux, {"twice": 2 * y})
    assert details.not_finite == 0


@modes
@pytest.mark.parametrize("in_dims", [(-1, None), (None, 2, None)])
def test_in_dims_keywords_and_aux_alone(problem, mode, in_dims):
    loss, weights, x, y = problem
    step = clipped_grad(
        lambda w, x, y, power: (loss(w, x, y, power), x[0, 0]),
        3.0,
        in_dims=in_dims,
        has_aux=True,
        chunk_size=3,
    )
    total, aux = mode(step)(weights, x.movedim(0, 2), y[0], power=4)
    assert_close(total, clipped_by_loop(lambda w, x: loss(w, x, y[0], 4), 3.0, weights, x)[0])
    assert_close(aux, x[:, 0, 0])


@modes
@pytest.mark.parametrize(
    ("max_norm", "groups"),
    [
        ({"0": 0.5, "2": 2}, [(0.5, ["0.weight", "0.bias"]), (2, ["2.weight", "2.bias"])]),
        ({"": 1, "2.bias": 0}, [(1, ["0.weight", "0.bias", "2.weight"]), (0, ["2.bias"])]),
        (
            [1, 2, torch.inf, 0.1],
            [(1, ["0.weight"]), (2, ["0.bias"]), (torch.inf, ["2.weight"]), (0.1, ["2.bias"])],
        ),
        (torch.tensor(0.5), [(0.5, ["0.weight", "0.bias", "2.weight", "2.bias"])]),
    ],
)
def test_bounds_by_layer(problem, mode, max_norm, groups):
    loss, weights, x, y = problem
    total, details = mode(clipped_grad(loss, max_norm, return_details=True))(weights, x, y)
    for (bound, names), norms in zip(
        groups, torch.utils._pytree.tree_leaves(details.norms), strict=True
    ):
        part = {name: weights[name] for name in names}
        want = clipped_by_loop(lambda w, *sample: loss(weights | w, *sample), bound, part, x, y)
        assert_close(({name: total[name] for name in names}, norms), want)


@modes
def test_parameters_give_a_result_without_history(problem, mode):
    loss, weights, x, y = problem
    parameters = {name: nn.Parameter(w) for name, w in weights.items()}
    total = mode(clipped_grad(loss, 1.0))(parameters, x, y)
    assert not any(g.requires_grad for g in total.values())
    assert all(p.grad is None for p in parameters.values())
    assert_close(total, clipped_by_loop(loss, 1.0, weights, x, y)[0])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_with_gradients_switched_off(problem, context):
    loss, weights, x, y = problem
    want = clipped_by_loop(loss, 1.0, weights, x, y)[0]
    with context():
        assert_close(clipped_grad(loss, 1.0)(weights, x, y), want)


@modes
def test_a_bound_whose_square_overflows_its_type(mode):
    step = mode(clipped_grad(torch.dot, torch.tensor(300.0).half()))
    assert_close(step(torch.ones(4), torch.full((2, 4), 1e3)), torch.full((4,), 300.0))


@modes
def test_the_total_has_the_strides_of_its_weight(mode):
    weight, x = (
        torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
        torch.randn(2, 3, 2, 2),
    )

    def loss(w, x):
        return F.conv2d(x, w).sin().sum()

    total = mode(clipped_grad(loss, 1.0))(weight, x)
    assert total.stride() == weight.stride()
    assert_close(total, clipped_by_loop(loss, 1.0, weight, x)[0])


def test_a_weight_that_is_not_used_and_a_loss_that_uses_none():
    weights, x = (torch.randn(3), torch.randn(())), torch.randn(4, 3)
    total = clipped_grad(lambda w, x: w[0] @ x, torch.inf)(weights, x)
    assert_close(total, (x.sum(0), torch.zeros(())))
    assert_close(
        clipped_grad(lambda w, x: x.sum(), 1.0)(weights, x), (torch.zeros(3), torch.zeros(()))
    )


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("randomness", ["different", "same"])
def test_dropout_before_a_branch(randomness, chunk_size):
    def loss(w, x, kept=None):
        kept = F.dropout(torch.ones(24)) if kept is None else kept
        y = (x * kept) @ w
        return (y.sin().sum() if x[0] > 0 else y.square().sum()), kept

    weight, x = torch.randn(24, 20), torch.randn(6, 24)
    step = clipped_grad(loss, 5.0, randomness=randomness, chunk_size=chunk_size, has_aux=True)
    total, kept = step(weight, x)
    assert len(kept.unique(dim=0)) == (1 if randomness == "same" else 6)
    assert_close(total, clipped_by_loop(lambda *args: loss(*args)[0], 5.0, weight, x, kept)[0])


def test_every_sample_has_its_own_length(loops):
    def loss(w, x, length):
        return (x[: int(length)] @ w).sin().sum()

    weight, x, lengths = torch.randn(64, 64), torch.randn(20, 20, 64), torch.arange(20)
    want = clipped_by_loop(loss, 50.0, weight, x, lengths)[0]
    assert_close(clipped_grad(loss, 50.0)(weight, x, lengths), want)


def test_an_empty_batch_for_a_loss_whose_counts_must_add_up():
    def loss(w, x):
        counts = torch.stack([x.gt(0).sum(), x.le(0).sum()]).tolist()
        return (x.split(counts)[1].sum() * w).sum(), x[:2]

    total, aux = clipped_grad(loss, 1.0, has_aux=True)(torch.ones(3), torch.ones(0, 7))
    assert_close((total, aux), (torch.zeros(3), torch.ones(0, 2)))


def test_a_graph_break_leaves_the_whole_call_to_the_eager_form(problem, monkeypatch):
    loss, weights, x, y = problem
    calls, clip = [], eager.clip
    monkeypatch.setattr(eager, "clip", lambda problem: calls.append(1) or clip(problem))

    def breaking(weights, x, y):
        torch._dynamo.graph_break()
        return loss(weights, x, y)

    def train(weights, x, y):
        return clipped_grad(breaking, 1.0)(weights, x.sin(), y)

    total = compiled(train, fullgraph=False)(weights, x, y)
    assert_close(total, clipped_by_loop(loss, 1.0, weights, x.sin(), y)[0])
    assert calls == [1]


def test_a_loss_that_takes_a_gradient_itself():
    def loss(w, x, differentiate=torch.func.grad):
        return differentiate(lambda x: (x @ w).sin().sum())(x).square().sum()

    weight, x = torch.randn(24, 20), torch.randn(4, 2, 24)
    want = clipped_by_loop(lambda w, x: loss(w, x, plain_grad), 9.0, weight, x)[0]
    assert_close(clipped_grad(loss, 9.0)(weight, x), want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": -1}, "0 or more"),
        ({"max_norm": torch.nan}, "0 or more"),
        ({"max_norm": torch.tensor(torch.nan)}, "0 or more"),
        ({"max_norm": None}, "must be a number"),
        ({"max_norm": torch.ones(2)}, "single number"),
        ({"max_norm": {"0": 1}}, "no bound for the weight `2.weight`"),
        ({"max_norm": {"": 1, "1": 1}}, "bound for `1`"),
        ({"max_norm": [1, 1]}, "2 bounds, but there are 4"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"randomness": "any"}, "randomness"),
        ({"in_dims": (0,)}, "2 arguments follow"),
        ({"in_dims": (0, 1)}, "same size"),
        ({"in_dims": (0, 7)}, "in_dim=7"),
        ({"has_aux": True}, "must return a pair"),
        ({"sample_mask": torch.ones(5)}, "one bool for each sample"),
        ({"sample_mask": torch.ones(4).bool()}, "4 entries for 5 samples"),
        (
            {"loss": lambda w, x, y: y},
            r"real scalar tensor, but is torch.float64 of shape \(2, 1\)",
        ),
        ({"weights": {"steps": torch.tensor(1)}}, "`steps` must be a floating point tensor"),
    ],
)
def test_bad_arguments(problem, options, message):
    loss, weights, x, y = problem
    options = {"loss": loss, "max_norm": 1.0} | options
    weights, mask = options.pop("weights", weights), options.pop("sample_mask", None)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        clipped_grad(**options)(weights, x, y, sample_mask=mask)
