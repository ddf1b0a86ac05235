"""What people do on stock torch instead. Each returns None for a case that it does not cover."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import models_with_torch, with_torch
from .cases import Case
from .with_torch import Tensors

Run = Callable[[], Tensors]


def _unrolled(p: Tensors, x: Tensor) -> Tensor:
    """A recurrent layer written out in Python, which stock vmap can follow."""
    rows, width = p["weight_hh_l0"].shape
    h, c, states = x.new_zeros(*x.shape[1:-1], width), x.new_zeros(()), []
    for from_input in F.linear(x, p["weight_ih_l0"], p["bias_ih_l0"]).unbind():
        from_state = F.linear(h, p["weight_hh_l0"], p["bias_hh_l0"])
        if rows == 3 * width:
            a, b = from_input.chunk(3, -1), from_state.chunk(3, -1)
            candidate = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
            h = candidate + (a[1] + b[1]).sigmoid() * (h - candidate)
        else:
            gates = (from_input + from_state).chunk(4, -1)
            c = gates[1].sigmoid() * c + gates[0].sigmoid() * gates[2].tanh()
            h = gates[3].sigmoid() * c.tanh()
            h = F.linear(h, p["weight_hr_l0"]) if "weight_hr_l0" in p else h
        states.append(h)
    return torch.stack(states)


def workaround(case: Case, shared: Tensors, mapped: Tensors) -> Run | None:
    def regression(p: Tensors, data: Tensors) -> Tensor:
        hidden = _unrolled(p, data["x"]).relu()
        return F.mse_loss(F.linear(hidden, p["head_weight"], p["head_bias"]), data["y"])

    def member(p: Tensors) -> Tensor:
        return F.mse_loss(_unrolled(p, shared["x"]), shared["y"])

    def zero_and_copy() -> Tensors:
        blocks = list(mapped.values())
        n = blocks[0].shape[-1]
        matrix = blocks[0].new_zeros(case.samples, n * len(blocks), n * len(blocks))
        for i, block in enumerate(blocks):
            matrix.narrow(1, i * n, n).narrow(2, i * n, n).copy_(block)
        return {"matrix": matrix}

    if case.kind == "per_sample_gradients":
        return lambda: torch.func.vmap(torch.func.grad(regression), (None, 0))(shared, mapped)
    if case.kind == "ensemble":
        return lambda: torch.func.vmap(torch.func.grad(member))(mapped)
    return zero_and_copy if case.kind == "block_diag" and not case.options["gradient"] else None


def _opacus_on_text(mapped: Tensors, masked: bool) -> Run:
    from opacus import GradSampleModule

    bert = models_with_torch.tiny_bert()
    model, inputs = GradSampleModule(bert), models_with_torch.text_inputs(mapped, masked)
    # Opacus needs a row for each sample in the input of every layer.
    tokens = inputs["input_ids"]
    inputs["position_ids"] = torch.arange(tokens.shape[1]).expand_as(tokens)

    def run() -> Tensors:
        model(**inputs).loss.backward()
        gradients = {name: p.grad_sample for name, p in bert.named_parameters()}
        model.zero_grad(set_to_none=True)
        return gradients

    return run


def opacus(case: Case, shared: Tensors, mapped: Tensors) -> Run | None:
    if case.kind == "text_gradients":
        return _opacus_on_text(mapped, **case.options)
    # Opacus has no per-sample gradients for a projection.
    if case.kind != "per_sample_gradients" or "weight_hr_l0" in shared:
        return None
    from opacus import GradSampleModule
    from opacus.layers import DPGRU, DPLSTM

    like = with_torch.recurrent_layer(shared)
    kind = DPGRU if isinstance(like, nn.GRU) else DPLSTM
    layer = kind(like.input_size, like.hidden_size, batch_first=True)
    head = nn.Linear(like.hidden_size, 1)
    layer.load_state_dict({name: shared[name] for name, _ in like.named_parameters()})
    head.load_state_dict({"weight": shared["head_weight"], "bias": shared["head_bias"]})
    model = GradSampleModule(nn.ModuleList([layer, head]), loss_reduction="sum")
    model.to(mapped["x"].device)
    params: dict[str, Any] = {name: getattr(layer, name) for name, _ in like.named_parameters()}
    params |= {"head_weight": head.weight, "head_bias": head.bias}

    def run() -> Tensors:
        (head(layer(mapped["x"])[0].relu()) - mapped["y"]).square().mean(1).sum().backward()
        gradients = {name: p.grad_sample for name, p in params.items()}
        model.zero_grad(set_to_none=True)
        return gradients

    return run


def batched(case: Case, shared: Tensors, mapped: Tensors) -> Run | None:
    """An ordinary forward and backward pass. It gives the mean of the gradients, and no more."""
    if case.kind == "clipped_gradients":
        loss = partial(models_with_torch.loss_of, case.options["model"], data=mapped)
        return lambda: with_torch.PLAIN.grad(loss)(shared)
    if case.kind == "image_gradients":
        images = {name: t.flatten(0, 1) for name, t in mapped.items()}
        return partial(models_with_torch.image_gradients(with_torch.PLAIN, shared), shared, images)
    if case.kind not in ("per_sample_gradients", "transformer"):
        return None
    gradient = getattr(with_torch, case.kind)(with_torch.PLAIN, shared, **case.options)
    return lambda: gradient(shared, mapped)
