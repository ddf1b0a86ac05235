"""The forward Laplacian's rules for elementwise operators, which keep a Jacobian sparse."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import generic, jets
from .jets import Factor, Jet
from .steps import (
    Formula,
    Found,
    Rule,
    Step,
    bilinear,
    each,
    linear,
    nonlinear,
    pull_back,
    untracked,
)

#: The first and the second derivative of a function.
Derivatives = tuple[Factor, Factor | None]


def _apart(step: Step) -> list[Jet | None]:
    return generic.by_backward(step, dims=())


def _unary(derivatives: Callable[[Step], Derivatives], has_poles: bool = False) -> Formula:
    def formula(step: Step) -> Jet | None:
        if not (jet := step.operand(0)):
            return None
        slope, curvature = derivatives(step)
        if has_poles and not step.results[0].dtype.is_complex:
            slope, curvature = _finite_where_still(jet, slope, curvature)
        return jets.chained(jet, slope, curvature)

    return formula


def _finite_where_still(jet: Jet, slope: Factor, curvature: Factor | None) -> Derivatives:
    """Drops an infinite derivative at an element that does not move with the inputs.

    Such an element is, for example, the square root of a zero from relu, `where` or padding. A
    backward pass selects it away, and here it would give inf * 0.
    """
    squares = jets.dot(jet.first, jet.first)
    if squares is None or not isinstance(slope, Tensor) or not isinstance(curvature, Tensor):
        return slope, curvature
    is_still = (squares == 0) if jet.laplacian is None else (squares == 0) & (jet.laplacian == 0)
    is_dropped = is_still & ~curvature.isfinite()
    return torch.where(is_dropped, 0, slope), torch.where(is_dropped, 0, curvature)


def _tanh(step: Step) -> Jet:
    y = step.tensor("result")
    return jets.chained_by_ratio(step.typed_input, 1 - y.square(), y, -2)


def _sigmoid(step: Step) -> Jet:
    y = step.tensor("result")
    rest = 1 - y
    return jets.chained_by_ratio(step.typed_input, y * rest, rest - y)


def _exp(step: Step) -> Jet:
    return jets.chained_by_ratio(step.typed_input, step.tensor("result"), 1)


def _log(step: Step) -> Derivatives:
    slope = step.number("self").reciprocal()
    return slope, -slope * slope


def _reciprocal(step: Step) -> Derivatives:
    y = step.tensor("result")
    slope = -y * y
    return slope, -2 * y * slope


def _sqrt(step: Step) -> Derivatives:
    inverse = step.tensor("result").reciprocal()
    return 0.5 * inverse, -0.25 * inverse.pow(3)


def _rsqrt(step: Step) -> Derivatives:
    y = step.tensor("result")
    slope = -0.5 * y.pow(3)
    return slope, -1.5 * slope * y * y


def _sin(step: Step) -> Derivatives:
    x = step.number("self")
    return x.cos(), -x.sin()


def _cos(step: Step) -> Derivatives:
    x = step.number("self")
    return -x.sin(), -x.cos()


def _power_derivatives(step: Step) -> Derivatives:
    x, p = step.number("self"), step.option("exponent")
    if p == 2:
        return 2 * x, 2
    return p * x.pow(p - 1), p * (p - 1) * x.pow(p - 2)


def _power(step: Step) -> Found:
    p = step.option("exponent")
    if p in (0, 1):
        return step.operand(0) if p else None
    return _unary(_power_derivatives, has_poles=isinstance(p, complex) or p < 2)(step)


def _from_backward(is_curved: bool) -> Formula:
    """Returns the formula for a real function of one tensor, which asks the backward for both."""

    def derivatives(step: Step) -> Derivatives:
        shape, dtype, device = step.results[0]
        ones = torch.ones(shape, dtype=dtype, device=device)
        (slope,) = pull_back([(step.node, 0)], [ones], step.edges[:1])
        if slope is None or not is_curved or not slope.requires_grad:
            return 0 if slope is None else untracked(slope), None
        (curvature,) = pull_back([slope], [ones], step.edges[:1])
        return untracked(slope), None if curvature is None else untracked(curvature)

    def formula(step: Step) -> Found:
        jet, result = step.inputs[0], step.results[0]
        if not jet or any(step.inputs[1:]) or step.argument(0) != result or result.dtype.is_complex:
            return _apart(step)
        return _unary(derivatives, has_poles=is_curved)(step)

    return formula


def _by_scalar(step: Step) -> Derivatives:
    divisor = step.option("other")
    return 1 / divisor if divisor else math.inf, None


def _sum(signs: Callable[[Step], tuple[complex, ...]]) -> Formula:
    def formula(step: Step) -> Jet | None:
        pairs = zip(step.operands(), signs(step), strict=False)
        return jets.total(jet and jets.scaled(jet, sign) for jet, sign in pairs)

    return formula


def _product_of(step: Step, a: Jet | None, first: str, b: Jet | None, second: str) -> Jet | None:
    """Takes the jets of the two factors, and the names under which the node saves the factors."""
    if a and b:
        return jets.product(a, step.number(first), b, step.number(second), step.wants_jacobian)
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
        return found.adding(jets.times(jets.dot(found.first, b.first), -2 * inverse))
    return found


def _selected(step: Step, condition: Tensor, jets_given: list[Jet | None]) -> Jet | None:
    """Takes the first jet where the condition holds, and the second elsewhere."""
    a, b = jets_given
    return jets.total(
        [
            a and jets.mapped(a, lambda x: torch.where(condition, x, 0)),
            b and jets.mapped(b, lambda x: torch.where(condition, 0, x)),
        ]
    )


def _masked_fill(step: Step) -> Jet | None:
    given, value, *_ = *step.operands(), None
    return _selected(step, step.tensor("mask"), [value, given])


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
    **each(_KINKED, linear(_from_backward(is_curved=False))),
    **each(_CURVED, nonlinear(_from_backward(is_curved=True))),
    **each("Tanh", nonlinear(_tanh)),
    **each("Sigmoid", nonlinear(_sigmoid)),
    **each("Exp", nonlinear(_exp)),
    **each("Sin", nonlinear(_unary(_sin))),
    **each("Cos", nonlinear(_unary(_cos))),
    **each("Log", nonlinear(_unary(_log, has_poles=True))),
    **each("Reciprocal", nonlinear(_unary(_reciprocal, has_poles=True))),
    **each("Sqrt", nonlinear(_unary(_sqrt, has_poles=True))),
    **each("Rsqrt", nonlinear(_unary(_rsqrt, has_poles=True))),
    **each("Pow", nonlinear(_power)),
    **each("Alias Clone Expand ToCopy Add:1 Sub:1", linear(lambda step: step.operand(0))),
    **each("Neg NegView", linear(_sum(lambda _: (-1,)))),
    **each("Add", linear(_sum(lambda step: (1, step.option("alpha"))))),
    **each("Sub", linear(_sum(lambda step: (1, -step.option("alpha"))))),
    **each("Rsub Rsub:1", linear(_sum(lambda step: (-step.option("alpha"), 1)))),
    **each("Mul:1", linear(_sum(lambda step: (step.option("other"),)))),
    **each("Div:1", linear(_unary(_by_scalar))),
    **each("Complex", linear(_sum(lambda _: (1, 1j)))),
    **each("Conj ConjPhysical ConjPhysical:1", linear(_conjugate)),
    **each("Mul", bilinear(_product)),
    **each("Addcmul", bilinear(_sum_with_product, first=1)),
    **each("Div", Rule(_quotient, lambda moves: not moves[1])),
    **each("Where", linear(lambda s: _selected(s, s.tensor("condition"), s.operands()))),
    **each("MaskedFill MaskedFill:1", linear(_masked_fill)),
    # copy_ overwrites its first argument with the second.
    "torch::autograd::CopyBackwards": linear(lambda step: step.operand(1)),
}
