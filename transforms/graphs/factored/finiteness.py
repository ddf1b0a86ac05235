"""Follows elementwise tests of a factored tensor that ask only whether an element is finite.

`g.isfinite()` is traced as `(g == g) * (g.abs() != inf)`, and users combine such tests further. So
a test is kept as its truth table, whatever its spelling.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import fx

from ..nodes import aten_name, shape_of
from .algebra import Factored, NanToNum, Unsupported
from .embeddings import RESHAPES

#: One number of each kind. A truth table has an entry for each.
_KINDS = 1.0, math.nan, math.inf, -math.inf
_TESTS: dict[str, Callable[[float], bool]] = {
    "isfinite": math.isfinite,
    "isinf": math.isinf,
    "isnan": math.isnan,
    "isneginf": lambda x: x == -math.inf,
    "isposinf": lambda x: x == math.inf,
}
_CONNECTIVES: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["bitwise_and", "logical_and", "mul"], operator.and_),
    **dict.fromkeys(["bitwise_or", "logical_or"], operator.or_),
    **dict.fromkeys(["bitwise_not", "logical_not"], operator.not_),
}


class Test(NamedTuple):
    """A tensor of bools, each of which depends only on the kind of one element of `tested`."""

    tested: Factored
    dtype: torch.dtype
    #: The answers for a finite number, NaN, +inf and -inf.
    truth: tuple[bool, ...]

    def negated(self) -> "Test":
        return self._replace(truth=tuple(not x for x in self.truth))

    def as_numbers(self) -> Factored:
        """Returns the test as ones and zeros. It must be false for finite numbers."""
        return self._replacing([float(x) for x in self.truth[1:]], is_count=True)

    def filled(self, number: float) -> Factored:
        """Returns the tested tensor, with `number` wherever the test is true."""
        pairs = zip(self.truth[1:], _KINDS[1:], strict=True)
        return self._replacing([number if is_true else x for is_true, x in pairs], is_count=False)

    def _replacing(self, numbers: list[float], is_count: bool) -> Factored:
        if self.truth[0]:
            raise Unsupported
        (nan, above, below), limit = numbers, torch.finfo(self.dtype).max
        return self.tested.with_expressions(
            lambda x: NanToNum(x, (nan, above, below), limit, is_count)
        )


def as_test(
    node: fx.Node, factored: Mapping[fx.Node, Factored], tests: Mapping[fx.Node, Test]
) -> Test:
    """Returns the test that a node of bools makes, or raises Unsupported."""
    name, operands = aten_name(node), [x for x in node.args if isinstance(x, fx.Node)]
    if not operands:
        raise Unsupported
    first, last = operands[0], node.args[-1]
    if name in RESHAPES and first in tests:
        return tests[first]._replace(tested=tests[first].tested.view(shape_of(node)))
    if name in _CONNECTIVES and all(x in tests for x in node.args):
        given = [tests[x] for x in operands]
        if all(test.tested is given[0].tested for test in given):
            truth = map(_CONNECTIVES[name], *(test.truth for test in given))
            return given[0]._replace(truth=tuple(truth))
    if name in _TESTS:
        answers = list(map(_TESTS[name], _KINDS))
    elif name in ("eq", "ne") and last is first:
        answers = [math.isnan(x) == (name == "ne") for x in _KINDS]
    elif name in ("eq", "ne") and isinstance(last, float) and math.isinf(last):
        is_absolute = aten_name(first) == "abs"
        first = first.all_input_nodes[0] if is_absolute else first
        answers = [((abs(x) if is_absolute else x) == last) == (name == "eq") for x in _KINDS]
    else:
        raise Unsupported
    if first not in factored:
        raise Unsupported
    return Test(factored[first], first.meta["val"].dtype, tuple(answers))
