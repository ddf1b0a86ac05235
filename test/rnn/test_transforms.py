"""Layers, cells and packed sequences against loops of plain autograd."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, vmap

from helpers.oracles import assert_close, loop, operators_of, plain_grad, plain_jacobian, widen
from helpers.rnn_cases import CELLS, LAYERS, module_case, sequence_loss, weights

stacks = st.lists(st.sampled_from(["vmap", "vjp", "jvp"]), min_size=1, max_size=3).map(" ".join)
seeds = st.integers(0, 2**16)
layer_options = st.fixed_dictionaries(
    {
        "num_layers": st.integers(1, 2),
        "bias": st.booleans(),
        "batch_first": st.booleans(),
        "bidirectional": st.booleans(),
    }
)
rows = st.sampled_from([(), (1,), (2,)])


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=30)
@given(layer_options, st.integers(1, 3), rows, st.booleans(), stacks, seeds)
def test_layers(kind, options, steps, rows, state, stack, seed):
    torch.manual_seed(seed)
    case = module_case(LAYERS[kind](2, 3, **options), steps=steps, rows=rows, state=state)
    case.under(stack, seed).check()


@pytest.mark.parametrize("kind", CELLS)
@settings(max_examples=25)
@given(st.booleans(), rows, st.booleans(), stacks, seeds)
def test_cells(kind, bias, rows, state, stack, seed):
    torch.manual_seed(seed)
    module_case(CELLS[kind](2, 3, bias=bias), rows=rows, state=state).under(stack, seed).check()


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=15)
@given(
    layer_options, st.lists(st.integers(1, 4), min_size=1, max_size=3), st.booleans(), stacks, seeds
)
def test_packed_sequences(kind, options, lengths, state, stack, seed):
    torch.manual_seed(seed)
    layer = LAYERS[kind](2, 3, **options)
    case = module_case(layer, steps=4, rows=(len(lengths),), state=state, lengths=lengths)
    case.under(stack, seed).check()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_every_mix_of_modes_to_third_order(kind, dtype):
    if kind == "relu" and dtype.is_complex:
        pytest.skip("eager has no complex relu")
    case = module_case(LAYERS[kind](2, 2, bidirectional=True), rows=(1,), dtype=dtype)
    for seed, modes in enumerate(itertools.product(["vjp", "jvp"], repeat=3)):
        case.under(" ".join(modes), seed).check(1e-7)


@pytest.mark.parametrize("kind", ["gru", "projected"])
def test_each_argument_mapped_alone(kind):
    case = module_case(LAYERS[kind](2, 3)).under("vjp")
    for i in range(len(case.makers)):
        case.vmap(random.Random(i), mapped=[i], size=2).check()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("outer,inner", list(itertools.product([jacrev, jacfwd], repeat=2)))
def test_second_derivatives_of_a_module(kind, outer, inner):
    layer, x = LAYERS[kind](2, 3).double(), torch.randn(2, 3, 2).double()

    def f(x):
        return layer(x)[0].sin().sum()

    assert_close(vmap(outer(inner(f)))(x), loop(plain_jacobian(plain_jacobian(f)))(x))


def test_gradient_through_an_inner_gradient_step():
    layer = nn.LSTM(2, 3, proj_size=2).double()
    loss, tasks = sequence_loss(layer), torch.randn(2, 3, 4, 2).double()

    def adapted_loss(grad):
        def f(params, x, held_out):
            step = grad(loss)(params, x)
            return loss({k: p - 0.1 * step[k] for k, p in params.items()}, held_out)

        return grad(f)

    assert_close(
        vmap(adapted_loss(grad), (None, 0, 0))(weights(layer), *tasks),
        loop(adapted_loss(plain_grad), (None, 0, 0))(weights(layer), *tasks),
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_with_autograd_switched_off(mode, kind):
    layer, x = LAYERS[kind](2, 3).double(), torch.randn(2, 3, 2).double()

    def f(x):
        return layer(x)[0].sin().sum()

    want = [loop(g)(x) for g in (f, plain_grad(f), plain_jacobian(plain_jacobian(f)))]
    with mode():
        got = [vmap(g)(x) for g in (f, grad(f), hessian(f))]
    assert_close(got, want)


@pytest.mark.parametrize("transform,oracle", [(lambda f: f, lambda f: f), (grad, plain_grad)])
def test_ordinary_backward_afterwards(transform, oracle):
    layer, x = nn.GRU(2, 3, num_layers=2).double(), torch.randn(4, 5, 2).double()

    def f(x):
        return layer(x)[0].sin().sum()

    want = torch.autograd.grad(loop(oracle(f))(x).square().sum(), list(layer.parameters()))
    vmap(transform(f))(x).square().sum().backward()
    assert_close(tuple(p.grad for p in layer.parameters()), want)


@pytest.mark.parametrize("batch_first", [False, True])
def test_outputs_can_be_viewed_and_changed_in_place_as_in_eager(batch_first):
    layer = nn.GRU(2, 3, batch_first=batch_first).double()

    def loss(params, x):
        y, h = functional_call(layer, params, (x,))
        y = y.transpose(0, 1) if batch_first else y
        return y.view(-1).relu_().sum() + h.view(-1).mul_(2).sum()

    args = weights(layer), torch.randn(3, 4, 5, 2).double()
    assert_close(vmap(grad(loss), (None, 0))(*args), loop(plain_grad(loss), (None, 0))(*args))


@pytest.mark.parametrize("kind", LAYERS)
def test_gradients_can_be_clipped_in_place(kind):
    layer = LAYERS[kind](2, 3)
    grads = vmap(grad(sequence_loss(layer)), (None, 0))(weights(layer), torch.randn(4, 5, 2))
    want = {name: g / 2 for name, g in grads.items()}
    assert_close({name: g.mul_(0.5) for name, g in grads.items()}, want)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("map_weights", [False, True])
def test_operator_count_grows_with_neither_samples_nor_steps(kind, map_weights):
    layer = LAYERS[kind](2, 3, num_layers=2, bidirectional=True)
    f = vmap(grad(sequence_loss(layer)), (0 if map_weights else None, 0))

    def count(samples, steps):
        params = weights(layer)
        if map_weights:
            params = {k: torch.stack([p] * samples) for k, p in params.items()}
        return len(operators_of(f, params, torch.randn(samples, steps, 2)))

    assert count(2, 3) == count(7, 11)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("samples,rows", [(0, 2), (3, 0), (0, 0)])
@pytest.mark.parametrize("map_weights", [False, True])
def test_empty_batches(kind, samples, rows, map_weights):
    layer, x = LAYERS[kind](2, 4, bidirectional=True), torch.randn(samples, 5, rows, 2)
    want = {k: p.new_zeros(samples, *p.shape) for k, p in weights(layer).items()}
    params, dim = (want, 0) if map_weights else (weights(layer), None)
    assert_close(vmap(grad(sequence_loss(layer)), (dim, 0))(params, x), want)
    assert vmap(lambda x: layer(x)[0])(x).shape == (samples, *layer(x.sum(0))[0].shape)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_nan_and_inf_stay_in_their_sample(kind, poison):
    layer, x = LAYERS[kind](2, 9, bidirectional=True), torch.randn(5, 4, 2)
    x[2, 1, 0] = poison
    got = vmap(grad(sequence_loss(layer)), (None, 0))(weights(layer), x)
    others = [0, 1, 3, 4]
    want = loop(plain_grad(sequence_loss(layer)), (None, 0))(*widen((weights(layer), x[others])))
    assert_close({name: g[others] for name, g in got.items()}, want, 1e-4)
    assert not got["weight_ih_l0"][2].isfinite().all()
    y = vmap(lambda x: layer(x)[0])(x)
    assert torch.equal(y.isnan(), loop(lambda x: layer.double()(x)[0])(x.double()).isnan())
