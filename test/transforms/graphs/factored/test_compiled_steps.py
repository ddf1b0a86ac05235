"""Whole training steps under torch.compile, and what the logger says of their weights."""

import functools
import inspect
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from helpers.clipping import CASES, clipped_by_loop, norm_of
from helpers.compiling import compiled, without_inductor
from helpers.oracles import assert_close, loop, plain_grad
from torch_batchrules import clipped_grad

WIDTH = 48
STAYS = "the per-sample gradients stay in factors"


@pytest.fixture
def said():
    """The logger's messages. torch's loggers do not pass theirs on to pytest's handler."""
    messages, handler, logger = [], logging.Handler(), logging.getLogger("torch.func.factors")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield messages
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


def hidden(w, x):
    return F.linear(x, w["a"]).tanh()


def loss(w, x):
    return F.linear(hidden(w, x), w["b"]).square().mean()


def checkpointed_loss(w, x):
    def both(x):
        return F.linear(checkpoint(hidden, w, x, use_reentrant=False), w["b"])

    return checkpoint(both, x, use_reentrant=False).square().mean()


def clipped(grads):
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    return {name: torch.tensordot(1 / norms.clamp(min=1), g, 1) for name, g in grads.items()}


def inputs(requires_grad=False):
    weights = {name: (torch.randn(WIDTH, WIDTH) / 4).requires_grad_(requires_grad) for name in "ab"}
    return weights, torch.randn(5, 2, WIDTH)


def in_a_loop(w, x):
    return loop(plain_grad(loss), (None, 0))(w, x)


@pytest.mark.parametrize(("f", "chunk_size"), [(checkpointed_loss, None), (loss, 2)])
def test_checkpoints_and_chunks_keep_the_factors(f, chunk_size, said):
    def step(w, x):
        return clipped(vmap(grad(f), (None, 0), chunk_size=chunk_size)(w, x))

    w, x = inputs()
    assert_close(compiled(step)(w, x), clipped(in_a_loop(w, x)))
    assert said == [f"w['a']: {STAYS}", f"w['b']: {STAYS}"]


def update_in_place(w, x):
    grads = vmap(grad(loss), (None, 0))(w, x)
    with torch.no_grad():
        scales = 1 / sum(g.square().sum((1, 2)) for g in grads.values()).sqrt().clamp(min=1)
        for name, p in w.items():
            p -= torch.tensordot(scales, grads[name], 1)
    return w


def update_all_at_once(w, x):
    with torch.no_grad():
        totals = clipped(vmap(grad(loss), (None, 0))(w, x))
        torch._foreach_sub_(list(w.values()), list(totals.values()))
    return w


@pytest.mark.parametrize("step", [update_in_place, update_all_at_once])
def test_an_update_under_no_grad_keeps_the_factors(step, said):
    w, x = inputs(requires_grad=True)
    f = compiled(step)
    for _ in range(2):
        want = {name: w[name].detach() - g for name, g in clipped(in_a_loop(w, x)).items()}
        assert_close(f(w, x), want)
    assert all(p.is_leaf and p.requires_grad for p in w.values())
    assert said == [f"w['a']: {STAYS}", f"w['b']: {STAYS}"]


def test_autograd_outside_sees_nothing_that_is_under_no_grad(said):
    def penalty(per_sample, w, x):
        g = per_sample(w, x)["a"].flatten(1)
        with torch.no_grad():
            scaled, frozen = g * 2, per_sample(w, x)["b"].sum(0)
        return (g * scaled).sum() + (frozen * w["b"]).sum(), frozen

    w, x = inputs(requires_grad=True)
    found, frozen = compiled(penalty)(vmap(grad(loss), (None, 0)), w, x)
    want, _ = penalty(vmap(grad(loss), (None, 0)), w, x)
    assert_close(*(torch.autograd.grad(y, list(w.values())) for y in (found, want)))
    assert not frozen.requires_grad and all(line.endswith(STAYS) for line in said)


def test_changing_floats_and_sizes_keep_the_factors(said):
    def step(w, x, rate):
        g = vmap(grad(loss), (None, 0))(w, x * rate)["a"].flatten(1)
        centred = (g - g.mean(0)) * rate / len(g) ** 0.5
        return centred @ centred.T

    f, (w, _) = compiled(step, dynamic=True), inputs()
    for size, rate in (5, 0.5), (7, 0.25):
        x = torch.randn(size, 2, WIDTH)
        assert_close(f(w, x, rate), step(w, x, rate))
    assert set(said) == {f"w['a']: {STAYS}"}


def test_the_log_names_the_line_that_needs_the_elements(said):
    def step(w, x):
        grads = vmap(grad(lambda w, x: loss(w, x * w["c"]) + (x @ w["d"]).sum()), (None, 0))(w, x)
        largest = grads["a"].flatten(1).amax(1)
        return largest, grads["b"].sum(0), grads["c"].sum(0), grads["d"]

    w, x = inputs()
    compiled(step)(w | {"c": torch.randn(WIDTH), "d": torch.randn(WIDTH, WIDTH)}, x)
    line = f"{__file__}:{inspect.getsourcelines(step)[1] + 2}"
    out = "the per-sample gradients are written out, because"
    assert sorted(said) == [
        f"w['a']: {out} amax at {line} needs their elements",
        f"w['b']: {STAYS}",
        f"w['c']: {out} they are not a product of much smaller tensors",
        f"w['d']: {out} they leave the compiled graph, as its result or at a graph break",
    ]


def test_the_log_blames_no_activation_for_a_bias(said):
    def step(w, x):
        of_bias = grad(lambda b, x: ((x @ w["a"] + b).tanh() @ w["b"]).sin().sum())
        return vmap(of_bias, (None, 0))(w["a"][0], x[:, 0]).norm(dim=1)

    compiled(step)(*inputs())
    [line] = said
    assert line.endswith("they are not a product of much smaller tensors")


def test_the_log_says_why_a_whole_graph_is_left_alone(said):
    class Reversed(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 1)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: -g)

    def step(w, x):
        return clipped(vmap(grad(loss), (None, 0))(w, Reversed.apply(x)))

    w, x = inputs()
    compiled(step)(w, x.requires_grad_())
    (message,) = said
    assert f"{__file__}:{inspect.getsourcelines(step)[1] + 1}" in message


@pytest.mark.parametrize("name", ["tied", "lstm", "complex"])
def test_clipped_grad_equals_a_loop(name):
    f, weights, batch = CASES[name]()
    total, details = compiled(clipped_grad(f, 0.5, return_details=True))(weights, batch)
    assert_close((total, details.norms), clipped_by_loop(f, 0.5, weights, batch))


@pytest.mark.parametrize("autocast", [False, True])
def test_clipped_grad_keeps_its_factors_and_its_bound_for_any_sample(autocast, said):
    def difference(w, pair):
        return F.linear(pair, w).diff(dim=0).mul(direction).sum()

    w, direction = torch.zeros(WIDTH, WIDTH).float(), torch.randn(WIDTH).sign().float()
    pairs = torch.randn(7, 2, WIDTH).float()
    pairs[1, :, 0], pairs[2, 0, 0], pairs[3, 0, 0] = 1e7, torch.nan, torch.inf
    pairs[4] *= 1e36
    pairs[5] *= 1e-30
    f = compiled(clipped_grad(difference, 1.0, return_details=True))
    for i, is_chosen in enumerate(torch.eye(len(pairs), dtype=torch.bool)):
        with torch.autocast("cpu", enabled=autocast):
            total, details = f(w, pairs, sample_mask=is_chosen)
        assert_close(norm_of(total), torch.tensor(0.0 if i in (2, 3, 5) else 1.0), 1e-5)
        assert details.not_finite == (i in (2, 3))
    # The weights have the name by which Dynamo has reached them, which differs between releases.
    assert [line.partition(": ")[2] for line in said] == [STAYS]


def test_inductor_rounds_alike_for_the_norm_and_the_sum():
    def f(w, x):
        return F.linear(F.gelu(F.linear(x, w["a"], w["b"][0])), w["b"][:3]).float().sin().sum()

    w, x = tree_map(Tensor.float, inputs())
    step = compiled(clipped_grad(f, 1e-2), "inductor")
    with torch.autocast("cpu"):
        for is_chosen in torch.eye(len(x), dtype=torch.bool):
            assert_close(norm_of(step(w, x, sample_mask=is_chosen)) * 100, torch.ones(()), 2e-6)


def test_clipped_grad_is_exact_where_matmuls_may_round():
    seen = []

    def backend(module, inputs):
        compiled_graph = without_inductor(module, inputs)
        seen.extend(str(node.target) for node in module.graph.nodes)
        return compiled_graph

    w, x = inputs()
    w, x = {name: p.float() for name, p in w.items()}, x.float()
    torch.set_float32_matmul_precision("medium")
    try:
        total = compiled(clipped_grad(loss, 1e-3), backend)(w, x, sample_mask=torch.arange(5) < 1)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(norm_of(total) * 1e3, torch.ones(()), 1e-5)
    assert "_vmap.exact_matmul.default" in seen


def test_poisson_batches_of_changing_lengths_compile_at_most_three_times():
    def with_dropout(w, x):
        return loss(w, F.dropout(x, 1e-12))

    counter, (w, _) = CompileCounterWithBackend(without_inductor), inputs()
    f = compiled(clipped_grad(with_dropout, 0.1, randomness="different", chunk_size=4), counter)
    for size, length in (6, 3), (0, 4), (7, 3), (1, 2), (9, 4), (2, 2), (14, 5), (5, 5), (3, 7):
        x = torch.randn(20, 9, WIDTH)[length % 2 :][:size, :length]
        assert_close(f(w, x), clipped_by_loop(loss, 0.1, w, x)[0])
    assert counter.frame_count <= 3


def test_a_step_around_clipped_grad_compiles_once_for_each_number_of_chunks(said):
    total = clipped_grad(loss, 0.1, chunk_size=4)

    @functools.wraps(total)
    def step(w, x):
        return {name: -g for name, g in total(w, x).items()}

    counter, (w, _) = CompileCounterWithBackend(without_inductor), inputs()
    f = compiled(step, counter)
    for size in 8, 7, 6, 8:
        x = torch.randn(size, 2, WIDTH)
        assert_close(f(w, x), {name: -g for name, g in clipped_by_loop(loss, 0.1, w, x)[0].items()})
    assert counter.frame_count == 2 and all(line.endswith(STAYS) for line in said)
