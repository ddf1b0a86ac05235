"""Random reductions of per-sample gradients through the compiler's pass, against a float64 loop.

The pass computes from a layer's inputs and output gradients what eager computes from the gradients
themselves. It must be about as accurate as eager, also where the terms of a gradient nearly cancel.
"""

import copy
import random
import traceback
from dataclasses import dataclass

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from torch_batchrules.transforms.graphs.factored.rewrite import keep_factors

from .stacks import pattern

SEEDS_IN_CI = range(30)
#: A case costs several times what a program does, so `--fuzz-seeds` runs only every sixth seed.
SEED_STEP = 6

#: Wide enough that the pass finds the factors cheaper than their product.
WIDTH = 48


class SharedTable(nn.Module):
    """Uses one matrix as an embedding and as the output layer."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, padding_idx=1)

    def forward(self, tokens):
        return nn.functional.linear(self.table(tokens).sin(), self.table.weight) / WIDTH


class Iterated(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).sin())


class Outputs(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class OverTime(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.T).T


#: Each takes a sequence, of tokens if its name says so, and returns a row for each position.
MODELS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "perceptron": lambda: nn.Sequential(nn.Linear(WIDTH, 64), nn.SiLU(), nn.Linear(64, WIDTH)),
    "iterated": lambda: Iterated(WIDTH, WIDTH),
    "recurrent": lambda: Outputs(WIDTH, WIDTH),
    "convolution": lambda: OverTime(WIDTH, WIDTH, 3, padding=1),
    "tokens": lambda: nn.Embedding(80, WIDTH),
    "tokens, tied": SharedTable,
}


def by_sample(scales, g):
    return scales.to(g.dtype).reshape(len(g), *[1] * (g.dim() - 1))


def rows(g):
    return g.reshape(len(g), -1)


#: What a program may do to the gradients `g` of one parameter, given a number for each sample.
CHANGES = {
    "negate": lambda g, scales: -g,
    "by a constant": lambda g, scales: g / 7,
    "by sample": lambda g, scales: by_sample(scales, g) * g,
    "by element": lambda g, scales: g * pattern(g.shape[1:]).to(g.dtype),
    "by column": lambda g, scales: g * pattern(g.shape[-1:]).to(g.dtype),
    "drop samples": lambda g, scales: torch.where(by_sample(scales, g) > 0, g, 0),
    "swap axes": lambda g, scales: g.movedim(1, -1),
    "reshape": lambda g, scales: g.reshape(len(g), -1, 2),
    "slice": lambda g, scales: g[:, :32],
    "double": lambda g, scales: g + g,
    "subtract neighbour": lambda g, scales: g - g.roll(1, 0) / 2,
    "join": lambda g, scales: torch.cat([g, -g / 2], 1),
    "in place": lambda g, scales: (g * 2).div_(by_sample(scales.abs() + 1, g)),
}


def total_norms(grads):
    return torch.linalg.vector_norm(torch.cat([rows(g) for g in grads], 1), dim=1)


def clip_and_sum(grads, scales):
    factors = (0.5 / total_norms(grads)).clamp(max=1)
    return [(by_sample(factors, g) * g).sum(0) for g in grads]


#: Each maps the gradients of all parameters to a list of tensors.
REDUCTIONS = {
    "total norms": lambda grads, scales: [total_norms(grads)],
    "norms by parameter": lambda grads, scales: [rows(g).norm(dim=1) for g in grads],
    "root of squares": lambda grads, scales: [sum(rows(g * g).sum(1) for g in grads).sqrt()],
    "clipped sum": clip_and_sum,
    "mean": lambda grads, scales: [g.mean(0) for g in grads],
    "weighted sum": lambda grads, scales: [scales.to(g.dtype) @ rows(g) for g in grads],
    "second moment": lambda grads, scales: [g.pow(2).sum(0) for g in grads],
    "kernel": lambda grads, scales: [sum(rows(g) @ rows(g).T for g in grads)],
    "slopes": lambda grads, scales: [
        rows(g) @ pattern(rows(g).shape[1:]).to(g.dtype) for g in grads
    ],
}
#: Every case has one of these, as privacy rests on them.
NORMS = ["total norms", "norms by parameter", "root of squares", "clipped sum"]


@dataclass(frozen=True)
class Case:
    model: str
    samples: int
    length: int
    changes: tuple
    reductions: tuple
    dtype: torch.dtype
    autocast: bool
    #: Is added to every input. The loss then makes the terms of a gradient cancel.
    offset: float

    def reduce(self, grads, scales):
        for name in self.changes:
            grads = [CHANGES[name](g, scales) for g in grads]
        return [(name, y) for name in self.reductions for y in REDUCTIONS[name](grads, scales)]

    def loss(self, outputs):
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.offset:
            return (outputs[0] - outputs[-1]) @ pattern(outputs.shape[1:]).to(outputs.dtype)
        return outputs.cos().sum()


def random_case(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float64, torch.float32, torch.float32, torch.bfloat16])
    offset = rng.choice([0, 0, 10, 1000, 1000])
    # An offset reaches the gradient whole only in a layer that is linear.
    models = list(MODELS) + (["linear"] * len(MODELS) if offset else [])
    reductions = {rng.choice(list(REDUCTIONS)), rng.choice(NORMS)}
    return Case(
        model=rng.choice(models),
        samples=rng.choice([1, 3, 6]),
        length=rng.randint(2 if offset else 1, 3),
        changes=tuple(rng.sample(list(CHANGES), rng.choice([0, 0, 1, 2]))),
        reductions=tuple(sorted(reductions)),
        dtype=dtype,
        autocast=dtype == torch.float32 and rng.random() < 0.3,
        offset=offset,
    )


def by_loop(case, model, inputs, scales):
    model = copy.deepcopy(model).double().requires_grad_()
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    grads = [torch.autograd.grad(case.loss(model(x)), list(model.parameters())) for x in inputs]
    return case.reduce([torch.stack(parts) for parts in zip(*grads, strict=True)], scales.double())


def faults_of(case):
    """Yields a description of each result that the pass has made worse than eager's."""
    model = MODELS[case.model]().to(case.dtype).requires_grad_(False)
    if case.model.startswith("tokens"):
        inputs = torch.randint(4, (case.samples, case.length))
    else:
        inputs = (torch.randn(case.samples, case.length, WIDTH) + case.offset).to(case.dtype)
    weights, scales = dict(model.named_parameters()), torch.randn(case.samples).to(case.dtype)

    def loss(weights, x):
        with torch.autocast("cpu", enabled=case.autocast):
            outputs = functional_call(model, weights, x)
        return case.loss(outputs)

    def reduced(weights, inputs, scales):
        grads = vmap(grad(loss), (None, 0))(weights, inputs)
        return [y for _, y in case.reduce(list(grads.values()), scales)]

    args = weights, inputs, scales
    graph = make_fx(reduced, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)
    keep_factors(graph)
    rounding = torch.finfo(torch.bfloat16 if case.autocast else case.dtype).eps
    if case.dtype == torch.float64:
        # The loop rounds as eager does, so their difference does not show what cancelling costs.
        rounding *= 1 + case.offset
    results = zip(graph(*args), reduced(*args), by_loop(case, model, inputs, scales), strict=True)
    for got, eager, (name, want) in results:
        if (got.shape, got.dtype) != (eager.shape, eager.dtype):
            yield f"{name} is {got.dtype} {got.shape}, and in eager {eager.dtype} {eager.shape}"
            continue
        error, eager_error = ((y - want).abs().max() for y in (got, eager))
        # The two round in different orders, so either may be the luckier by some factor.
        if not error <= 8 * eager_error + 32 * rounding * want.abs().max():
            size = want.abs().max()
            yield f"{name} of size {size:.3g} is off by {error:.3g}, in eager by {eager_error:.3g}"


def test_a_random_reduction(seed, fail):
    torch.manual_seed(seed)
    case = random_case(seed)
    try:
        faults = list(faults_of(case))
    except Exception as error:
        fail(f"{case}\n{''.join(traceback.format_exception(error))}")
    if faults:
        fail("\n".join([str(case), *faults]))
