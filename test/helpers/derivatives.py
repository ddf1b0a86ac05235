"""Derivatives in every mix of modes, and with the shortcuts of their formulas switched off."""

import itertools

import pytest
from torch.func import jacfwd, jacrev, jvp

from helpers.oracles import OperatorLog, assert_close, plain_jacobian

with_and_without_shortcuts = pytest.mark.usefixtures("reading_values_or_not")


def tangent(f, x, t):
    return jvp(f, (x,), (t,))[1]


def nested(f, order, modes=(jacfwd, jacrev)):
    """f's derivative of that order, in each mix of the modes and by plain autograd."""
    for stack in [*itertools.product(modes, repeat=order), [plain_jacobian] * order]:
        derivative = f
        for mode in stack:
            derivative = mode(derivative)
        yield derivative


def assert_derivative(f, order, x, want, tol=1e-9):
    for derivative in nested(f, order):
        assert_close(derivative(x), want, tol)
        # Under a dispatch mode, as on a GPU, a formula cannot skip steps for the values it sees.
        with OperatorLog():
            assert_close(derivative(x), want, tol)


def standardise(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()
