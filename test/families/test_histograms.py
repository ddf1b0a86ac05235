"""bincount and the histograms. A value on the edge of a bin falls as it does in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

from helpers.inputs import integers
from helpers.oracles import failure, loop, normal
from helpers.table import in_groups, opinfos, table, values

test_table = table(
    opinfos("bincount histc histogram histogramdd"),
    values("bincount", lambda x, w: x.bincount(w, 6), integers(5, 7), normal(7), empty_too=True),
    values(
        "bincount, equal maxima", lambda x: F.pad(x, (0, 1), value=5).bincount(), integers(5, 7)
    ),
    values("histc on the edges", lambda x: x.double().histc(7), integers(22, 30)),
    values(
        "histogram on the edges", lambda x: tuple((x.double() / 10).histogram(7)), integers(22, 30)
    ),
    in_groups("histc", lambda x: x.histc(5)),
    in_groups("histogram", lambda x: tuple(x.histogram(5))),
    in_groups("bincount", lambda x: x.gt(0).long().bincount()),
)


def test_groups_of_bincount_must_agree_on_the_length():
    x = torch.zeros(2, 70_000, dtype=torch.long)
    x[1, 0] = 1
    with pytest.raises(RuntimeError, match="shapes differ"):
        vmap(torch.bincount)(x)


TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def same_as_a_loop(f, x):
    try:
        want = loop(f)(x)
    except (RuntimeError, NotImplementedError):
        assert failure(vmap(f), x) == failure(loop(f), x)
    else:
        torch.testing.assert_close(vmap(f)(x), want, rtol=0, atol=0)


@pytest.mark.parametrize("limits", [None, (0.1, 2.3), (-1.0, 101.0), (2.0, 1.0), (1.0, 1.0)])
@pytest.mark.parametrize("dtype", TYPES)
def test_values_on_the_edges(dtype, limits):
    for bins in (1, 3, 7, 10, 100):
        for x in (torch.randint(30, (3, 100)) / 10, torch.randint(100, (3, 100))):
            same_as_a_loop(lambda x, n=bins: x.histc(n, *(limits or ())), x.to(dtype))
            same_as_a_loop(lambda x, n=bins: x.histogram(n, range=limits)[0], x.to(dtype))


@pytest.mark.parametrize("value", [0, 3, 300, 1e4, 1e10, 1e20, torch.inf])
@pytest.mark.parametrize("dtype", TYPES)
def test_a_constant_sample(dtype, value):
    x = torch.stack([torch.arange(5.0), torch.full((5,), value)]).to(dtype)
    same_as_a_loop(lambda x: x.histc(4), x)
    same_as_a_loop(lambda x: tuple(x.histogram(4)), x)


def test_counts_beyond_what_a_half_type_can_add_one_to():
    same_as_a_loop(lambda x: x.histc(2, 0, 1), torch.rand(2, 900).bfloat16())
