"""Tells whether a derivative of zero may stand for one that is missing.

All steps of a rolled loop are alike. So a state that has a tangent only from the second step on
gets zeros at the first, and likewise a cotangent at the last. Where the step has an infinite slope,
as sqrt has at 0, those zeros would give NaN. The rules then run such steps apart from the loop.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...core import internals
from .loop import Kind, Loop, Parts, Runner, Values, step_at, step_unless_stopped

#: With finite operands these give finite results, short of an overflow or an error.
_FINITE = {
    *("_efficientzerotensor", "_linalg_check_errors", "_linalg_small_solve", "_linalg_solve_ex"),
    *("_log_softmax_backward_data", "_softmax_backward_data", "_to_copy", "_unsafe_view", "add"),
    *("add_", "addmm", "bmm", "cat", "clone", "constant_pad_nd", "copy_", "cos", "device", "dot"),
    *("elu_backward", "empty", "empty_like", "eq", "exp", "flip", "gather", "ge", "gelu_backward"),
    *("gt", "index", "index_put", "index_put_", "index_select", "le", "leaky_relu_backward"),
    *("logical_and", "lt", "masked_fill", "mean", "mm", "mul", "mv", "native_layer_norm_backward"),
    *("neg", "new_empty", "new_zeros", "ones_like", "rsub", "scalar_tensor", "scatter_add"),
    *("select_backward", "sgn", "sigmoid", "sigmoid_backward", "silu_backward", "sin"),
    *("slice_backward", "softplus_backward", "stack", "sub", "sum", "tanh_backward"),
    *("threshold_backward", "where", "zeros", "zeros_like", "_new_zeros_with_same_feature_meta"),
    *("_has_same_storage_numel", "is_same_size"),
}


class _Counting(internals.TorchDispatchMode):
    """Counts the calls that are not known to give finite results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = op.overloadpacket.__name__
        has_constant = name in ("div", "pow") and not isinstance(args[1], Tensor)
        is_finite = has_constant and (name == "div" or args[1] >= 0)
        if not (is_finite or name in _FINITE or op.is_view or op.namespace == "prim"):
            self.counts[name] += 1
        return op(*args, **kwargs or {})


def has_a_step(loop: Loop, operands: Values) -> bool:
    """Whether a step can be taken apart. The scan inside a SIZED loop has an unknown number."""
    if loop.kind != Kind.SCAN:
        return loop.kind == Kind.WHILE
    length = operands.rows[0].shape[0]
    return not free_unbacked_symbols(length) and bool(length > 0)


class Watch:
    """Wraps the function of a `fixed_point`, to see which calls its later rounds add."""

    def __init__(self, of_results: Callable[[Parts[bool]], Parts[bool]]) -> None:
        self.of_results, self.rounds = of_results, list[tuple[Counter[str], Parts[bool]]]()

    def __call__(self, flags: Parts[bool]) -> Parts[bool]:
        with _Counting() as counting:
            results = self.of_results(flags)
        self.rounds.append((counting.counts, results))
        return results

    def steps_apart(self) -> int:
        """Returns for how many steps zeros would reach a call that may make NaN of them.

        Round k makes the calls that step k of a Python loop makes, and the last round those of the
        rolled loop. So each round that lacks such a call is a step.
        """
        return sum(bool(self.rounds[-1][0] - counts) for counts, _ in self.rounds)


def with_first_step_apart(loop: Loop, operands: Values, run: Runner, run_rest: Runner) -> Values:
    """Takes the first step of a SCAN or a WHILE by `run`, and the others by `run_rest`."""
    if loop.kind == Kind.WHILE:
        state = step_unless_stopped(loop, operands, run).carry
        return run_rest(loop, dataclasses.replace(operands, carry=state))
    first = step_at(loop, operands, 0, run)
    rest = run_rest(loop, Parts(first.carry, [x[1:] for x in operands.rows], operands.whole))
    rows = [torch.cat([a[None], b]) for a, b in zip(first.rows, rest.rows, strict=True)]
    return Parts(rest.carry, rows, [*map(torch.add, first.whole, rest.whole)])
