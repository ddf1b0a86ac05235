"""What a call does outside of any transform, and how that differs between two builds."""

import torch

from .calls import dense, inexact
from .differences import specified
from .modes import random_like
from .probes import Grade, Outcome, is_a_gap, summary


def _portable(tensors, strides=False):
    """Layouts and values."""

    def layout(y):
        if y.layout == torch.strided and strides:
            return [step for step, size in zip(y.stride(), y.shape, strict=True) if size > 1]
        return y.layout

    return [(f"{y.dtype}{list(y.shape)} {layout(y)}", dense(y.detach()).clone()) for y in tensors]


def _values(call):
    return _portable(specified(call, call(*call.operands)), strides=True)


def _tracked(call, varied):
    operands = [x.detach().requires_grad_(k in varied) for k, x in enumerate(call.operands)]
    return operands, [y for y in specified(call, call(*operands)) if y.requires_grad]


def _gradients(call, varied, create_graph):
    operands, results = _tracked(call, varied)
    inputs, seeds = [operands[k] for k in varied], random_like(results, 0)
    grads = torch.autograd.grad(results, inputs, seeds, None, create_graph, materialize_grads=True)
    return _portable(grads)


def _saved(call, varied):
    nodes = [y.grad_fn for y in _tracked(call, varied)[1]]
    return {name for node in nodes for name in dir(node) if "_saved_" in name}


def observe(probe):
    call, varied = probe.call, probe.varied
    parts = {"values": lambda: _values(call)}
    if varied:
        parts["gradients"] = lambda: _gradients(call, varied, False)
        parts["gradients with create_graph"] = lambda: _gradients(call, varied, True)
        parts["saved attributes"] = lambda: _saved(call, varied)
    seen = {}
    for title, part in parts.items():
        torch.manual_seed(probe.seed)
        try:
            seen[title] = part()
        except Exception as error:
            seen[title] = summary(error)
            if title == "values":
                break
    return Outcome(Grade.RIGHT, evidence=seen)


def _tensor_difference(title, ours, stock, exact):
    if [layout for layout, _ in ours] != [layout for layout, _ in stock]:
        return f"are {[layout for layout, _ in ours]}, not {[layout for layout, _ in stock]}"
    for k, ((_, x), (_, y)) in enumerate(zip(ours, stock, strict=True)):
        if x.dtype == torch.complex32:
            x, y = x.cfloat(), y.cfloat()
        if torch.equal(x, y):
            continue
        same = (x == y) | (x.isnan() & y.isnan())
        if title != "values":
            same |= ~y.isfinite()
        if not same.all() and inexact(y):
            scale = y.abs().nan_to_num(0, 0).max().clamp(min=1)
            near = same | ((x - y).abs() <= torch.finfo(y.dtype).eps ** 0.5 * scale)
            if near.all() and exact:
                return f"differ from stock's in the last bits, in result {k}"
            same = near
        if not same.all():
            at = tuple((~same).nonzero()[0].tolist())
            return f"have {x[at].item():.6g} at {list(at)} of result {k}, not {y[at].item():.6g}"
    return None


def _difference(title, ours, stock, exact):
    if isinstance(stock, str):
        if title != "values" or is_a_gap(stock):
            return None
        if not isinstance(ours, str):
            return f"accepts what stock refuses with {stock}"
        same_type = ours.partition(":")[0] == stock.partition(":")[0]
        return None if same_type else f"raises {ours}, but stock {stock}"
    if isinstance(ours, str):
        return f"{title}: raises {ours}"
    if isinstance(stock, set):
        return f"grad_fn lacks {', '.join(sorted(stock - ours))}" if stock - ours else None
    said = _tensor_difference(title, ours, stock, exact)
    return said and f"{title} {said}"


def differences(ours, stock, exact):
    """The ways in which our observations are worse than stock's."""
    found = (
        _difference(title, ours[title], stock[title], exact) for title in ours if title in stock
    )
    return list(filter(None, found))
