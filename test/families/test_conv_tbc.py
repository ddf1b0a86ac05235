"""conv_tbc."""

import pytest
import torch
from torch.func import vmap

from helpers.oracles import assert_close, loop, normal
from helpers.table import gradients, table

test_table = table(
    gradients(
        "conv_tbc",
        lambda *args: torch.conv_tbc(*(x.contiguous() for x in args), 1),
        normal(5, 2, 3),
        normal(2, 3, 4),
        normal(4),
    )
)


def test_what_a_rule_cannot_take_loops_with_a_warning():
    x, weight, bias = normal(3, 1, 2, 3)(), normal(3, 3, 4)(), normal(4)()

    def f(x):
        return torch.conv_tbc(x, weight[:2], bias, 0)

    with pytest.raises(RuntimeError):
        vmap(f)(x)
    torch._C._functorch._set_vmap_fallback_enabled(True)
    try:
        with pytest.warns(UserWarning, match="performance drop"):
            assert_close(vmap(f)(x), loop(f)(x))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(False)
