"""Values, and makers of random arguments, that several families use."""

import math

import pytest
import torch

INF, NAN = math.inf, math.nan
WILD = pytest.mark.parametrize("wild", [INF, NAN])
INDEX = torch.tensor([0, 2, 0, 0, 2, 3])


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def fixed(*values):
    return lambda: torch.tensor(values, dtype=torch.float64)


def integers(high, *shape):
    return lambda: torch.randint(high, shape)


def positive(*shape):
    return lambda: torch.rand(shape).double() + 0.1


def lengths(total, count):
    return lambda: torch.bincount(torch.randint(count, (total,)), minlength=count)


def updated(method, *options, **named):
    return lambda x, *rest: getattr(x.clone(), method)(*options, *rest, **named)


ZEROS = fixed(0, 2, 0, 3, 0, 5)
MEAN, VARIANCE = f64(0.3, -1), f64(0.5, 2)
