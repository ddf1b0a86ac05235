"""The forward Laplacian's rules for elementwise operators, which keep a Jacobian sparse."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import generic, jets
from .jets import Jet
from .steps import (
    Formula,
    Found,
    Rule,
    Step,
    as_factor,
    bilinear,
    each,
    linear,
    nonlinear,
    pull_back,
    results_of,
    selecting,
)


def _apart(step: Step) -> list[Jet | None]:
    return generic.by_backward(step, dims=())


def _unary(step: Step, slope: Tensor, curvature: Tensor) -> Jet:
    jet = step.typed_input
    return jets.chained(jet, *step.finite(jet, slope, curvature))


def _tanh(step: Step) -> Jet:
    y = step.tensor("result")
    return jets.chained_by_ratio(step.typed_input, 1 - y.square(), y, -2)


def _sigmoid(step: Step) -> Jet:
    y = step.tensor("result")
    rest = 1 - y
    return jets.chained_by_ratio(step.typed_input, y * rest, rest - y)


def _exp(step: Step) -> Jet:
    jet = step.typed_input
    return jets.chained_by_ratio(jet, step.finite(jet, step.tensor("result"))[0], 1)


def _sin(step: Step) -> Jet:
    x = step.number("self")
    return _unary(step, x.cos(), -x.sin())


def _cos(step: Step) -> Jet:
    x = step.number("self")
    return _unary(step, -x.sin(), -x.cos())


def _log(step: Step) -> Jet:
    """Divides the jet by x before it squares it, so x may be near the ends of its dtype's range."""
    jet = step.typed_input
    return jets.chained(
        jets.scaled(jet, *step.finite(jet, step.number("self").reciprocal())), 1, -1
    )


def _power_law(step: Step, p: complex, inverse: Tensor, y: Tensor) -> Jet:
    """Takes 1 / x and y = x^p, and divides the jet first, as `_log` does."""
    jet = step.typed_input
    inverse, y = step.finite(jet, inverse, y)
    return jets.chained_by_ratio(jets.scaled(jet, inverse), p * y, p - 1)


def _reciprocal(step: Step) -> Jet:
    y = step.tensor("result")
    return _power_law(step, -1, y, y)


def _sqrt(step: Step) -> Jet:
    y = step.tensor("result")
    return _power_law(step, 0.5, y.pow(-2), y)


def _rsqrt(step: Step) -> Jet:
    y = step.tensor("result")
    return _power_law(step, -0.5, y.square(), y)


def _power(step: Step) -> Jet | None:
    x, p, jet = step.number("self"), step.option("exponent"), step.typed_input
    if p in (0, 1):
        return jet if p else None
    if p == 2:
        return jets.chained(jet, step.finite(jet, 2 * x)[0], 2)
    if p.real < 1:
        return _power_law(step, p, x.reciprocal(), x.pow(p))
    return _unary(step, p * x.pow(p - 1), p * (p - 1) * x.pow(p - 2))


def _from_backward(step: Step) -> Found:
    """The backward gives the slopes of a real function, if no argument is broadcast."""
    sources = {edge: jet for edge, jet in zip(step.edges, step.inputs, strict=True) if jet}
    result, edges = step.results[0], list(sources)
    if result.dtype.is_complex or any(results_of(node)[i] != result for node, i in edges):
        return _apart(step)
    ones = torch.ones(result.shape, dtype=result.dtype, device=result.device)
    slopes = pull_back([(step.node, 0)], [ones], edges)
    terms, curvatures = [], []
    for a, slope in zip(sources.values(), slopes, strict=True):
        if slope is None:
            continue
        if step.is_linear:
            terms.append(jets.scaled(a, as_factor(slope)))
            continue
        terms.append(
            jets.chained(step.for_linear_part(a), step.finite(a, as_factor(slope))[0], None)
        )
        row = pull_back([slope], [ones], edges) if slope.requires_grad else ()
        for b, curvature in zip(sources.values(), row, strict=False):
            if curvature is not None:
                (weight,) = step.finite(a, as_factor(curvature))
                (weight,) = (weight,) if b is a else step.finite(b, weight)
                curvatures.append(jets.dot(a.first, b.first, weight))
    found = jets.total(terms)
    return found and found.adding(jets.plus(*curvatures))


def _by_scalar(step: Step) -> Jet:
    divisor = step.option("other")
    return jets.scaled(step.typed_input, 1 / divisor if divisor else math.inf)


def _sum(signs: Callable[[Step], tuple[complex, ...]]) -> Formula:
    def formula(step: Step) -> Jet | None:
        pairs = zip(step.operands(), signs(step), strict=False)
        return jets.total(jet and jets.scaled(jet, sign) for jet, sign in pairs)

    return formula


def _product_of(step: Step, a: Jet | None, first: str, b: Jet | None, second: str) -> Jet | None:
    """Takes the jets of the two factors, and the names under which the node saves the factors."""
    if a and b:
        (x,), (y,) = step.finite(b, step.number(first)), step.finite(a, step.number(second))
        return jets.product(a, x, b, y, step.wants_jacobian)
    jet = a or b
    return jet and jets.scaled(jet, step.number(second if a else first))


def _product(step: Step) -> Jet | None:
    return _product_of(step, step.operand(0), "self", step.operand(1), "other")


def _sum_with_product(step: Step) -> Jet | None:
    found = _product_of(step, step.operand(1), "tensor1", step.operand(2), "tensor2")
    return jets.total([step.operand(0), found and jets.scaled(found, step.option("value"))])


def _quotient(step: Step) -> Jet | None:
    """For y = a / b, b J_y = J_a - y J_b, and b L_y = L_a - y L_b - 2 J_y . J_b."""
    a, b = step.operands()
    divisor = step.number("other")
    found = jets.total([a, b and jets.scaled(b, -step.number("self") / divisor)])
    inverse = divisor.reciprocal()
    found = found and jets.scaled(found, inverse)
    if found and b:
        return found.adding(jets.dot(found.first, b.first, -2 * inverse))
    return found


def _selected(condition: Tensor, a: Jet | None, b: Jet | None) -> Jet | None:
    """Takes the first jet where the condition holds, and the second elsewhere."""
    return jets.total(
        [
            a and jets.mapped(a, lambda x: torch.where(condition, x, 0)),
            b and jets.mapped(b, lambda x: torch.where(condition, 0, x)),
        ]
    )


def _masked_fill(step: Step) -> Jet | None:
    given, value, *_ = *step.operands(), None
    return _selected(step.tensor("mask"), value, given)


def _loss(step: Step) -> Found:
    """A loss that sums its elements is computed again without the sum, which keeps it sparse."""
    if not (reduction := step.integer("reduction")):
        return _from_backward(step)
    x, target, name = step.tracked("self"), step.tracked("target"), step.node.name()
    if name.startswith("MseLoss"):
        losses = (x - target).square()
    elif name.startswith("HuberLoss"):
        losses = torch.ops.aten.huber_loss(x, target, 0, step.option("delta"))
    else:
        losses = torch.ops.aten.smooth_l1_loss(x, target, 0, step.option("beta"))
    return step.like(losses.mean() if reduction == 1 else losses.sum())


def _conjugate(step: Step) -> Jet:
    return jets.mapped(step.input, torch.conj_physical)


#: Functions that are linear between their kinks, or constant.
_KINKED = """
    Relu LeakyRelu LeakyRelu:1 Hardtanh Threshold Threshold:1 Hardshrink Softshrink Hardsigmoid
    Clamp Clamp:1 ClampMin ClampMin:1 ClampMax ClampMax:1 Maximum Minimum Fmax Fmin Frac NanToNum
    Ceil Floor Round Round:1 Trunc Sign Deg2Rad Rad2Deg NativeDropout FusedDropout
"""
_CURVED = """
    Abs Acos Acosh Addcdiv Angle Asin Asinh Atan Atan2 Atanh Celu Celu:1 Copysign Copysign:1
    Cosh Digamma Div:2 Div:3 Elu Elu:1 Erf Erfc Erfinv Exp2 Expm1 Fmod Fmod:1 Gelu Hardswish Hypot
    I0 Lerp Lerp:1 Lgamma Log10 Log1P Log2 LogSigmoid Logaddexp Logaddexp2 Logit Mish Mvlgamma Polar
    Polygamma Pow:1 Pow:2 PreluKernel Remainder Remainder:1 Sgn Silu Sinc Sinh Softplus SpecialEntr
    SpecialErfcx SpecialI0E SpecialI1 SpecialI1E SpecialLogNdtr SpecialNdtri SpecialXlog1Py Tan
    Xlogy Xlogy:1 Xlogy:2
    EluBackward GeluBackward HardswishBackward HardtanhBackward LeakyReluBackward
    LogSigmoidBackward SigmoidBackward SoftplusBackward TanhBackward ThresholdBackward
"""

RULES: dict[str, Rule] = {
    **each(_KINKED, selecting(linear(_from_backward))),
    **each(_CURVED, nonlinear(_from_backward)),
    **each("Tanh", nonlinear(_tanh)),
    **each("Sigmoid", nonlinear(_sigmoid)),
    **each("Exp", nonlinear(_exp)),
    **each("Sin", nonlinear(_sin)),
    **each("Cos", nonlinear(_cos)),
    **each("Log", nonlinear(_log)),
    **each("Reciprocal", nonlinear(_reciprocal)),
    **each("Sqrt", nonlinear(_sqrt)),
    **each("Rsqrt", nonlinear(_rsqrt)),
    **each("Pow", nonlinear(_power)),
    **each("Alias Clone Expand ToCopy Add:1 Sub:1", linear(lambda step: step.operand(0))),
    **each("Neg NegView", linear(_sum(lambda _: (-1,)))),
    **each("Add", linear(_sum(lambda step: (1, step.option("alpha"))))),
    **each("Sub", linear(_sum(lambda step: (1, -step.option("alpha"))))),
    **each("Rsub Rsub:1", linear(_sum(lambda step: (-step.option("alpha"), 1)))),
    **each("Mul:1", linear(_sum(lambda step: (step.option("other"),)))),
    **each("Div:1", linear(_by_scalar)),
    **each("Complex", linear(_sum(lambda _: (1, 1j)))),
    **each("Conj ConjPhysical ConjPhysical:1", linear(_conjugate)),
    **each("Mul", bilinear(_product)),
    **each("Addcmul", bilinear(_sum_with_product, first=1)),
    **each("Div", Rule(_quotient, lambda varies: not varies[1])),
    **each("Where", selecting(linear(lambda s: _selected(s.tensor("condition"), *s.operands())))),
    **each("MaskedFill MaskedFill:1", selecting(linear(_masked_fill))),
    **each("MseLoss HuberLoss SmoothL1Loss", nonlinear(_loss)),
    # These overwrite their first argument with the second.
    **each("Fill Fill:2 Zero", linear(lambda _: None)),
    **each("Fill:1 Fill:3", linear(lambda step: step.operand(1))),
    "torch::autograd::CopyBackwards": linear(lambda step: step.operand(1)),
}
