"""cond, scan, while_loop and map on the dual tensors of forward_ad, outside all transforms."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import linearize, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.compiling import compiled, without_inductor
from helpers.loops import PYTHON, TORCH
from helpers.oracles import assert_close, plain_jacobian
from torch_batchrules.transforms.handlers import control_flow

REFUSAL = "has no forward-mode derivative"


def branch(ops, x):
    return ops.cond(x.sum() > 0, lambda a: a * a, lambda a: a.sin(), (x,))


def captured(ops, x):
    return ops.cond(x.sum() < 0, lambda a: a * x, lambda a: a + x.sin(), (torch.ones_like(x),))


def scanned(ops, x):
    return ops.scan(lambda state, a: (state * a, state + a), x.new_ones(()), x)[1]


def repeated(ops, x):
    return ops.while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, a * a), (torch.tensor(0), x))[1]


def rows(ops, x):
    return ops.map(lambda a: a * a, x)


PROGRAMS = [branch, captured, scanned, repeated, rows]


@pytest.fixture
def point():
    x = torch.tensor([0.5, 1.5, -0.7], dtype=torch.float64)
    return x, x.cos()


def by_duals(f):
    def tangent(x, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent

    return tangent


def expected(program, x, v):
    return plain_jacobian(functools.partial(program, PYTHON))(x) @ v


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_dual_tensor_keeps_its_tangent(program, point):
    assert_close(by_duals(lambda x: program(TORCH, x))(*point), expected(program, *point))


@pytest.mark.parametrize("program", PROGRAMS)
def test_linearize(program, point):
    x, v = point
    y, push = linearize(lambda x: program(TORCH, x), x)
    assert_close(y, program(PYTHON, x))
    before = x.clone()
    x.add_(1)
    for tangent in v, -2 * v.flip(0):
        assert_close(push(tangent), expected(program, before, tangent))


def test_linearize_of_the_first_reversed_scan_in_a_process(point):
    def program(ops, x):
        return ops.scan(lambda state, a: (state * a, state + a), x.new_ones(()), x, reverse=True)[0]

    control_flow._scan_layout.cache_clear()
    x, v = point
    assert_close(linearize(lambda x: program(TORCH, x), x)[1](v), expected(program, x, v))


def test_linearize_still_traces_a_branch_that_no_tangent_enters(point):
    x, v = point
    constant = torch.ones_like(x)

    def f(x):
        with torch.no_grad():
            return x * x * branch(TORCH, constant)

    assert_close(linearize(f, x)[1](v), 2 * x * v)


def test_linearize_of_a_function_that_catches_errors(point):
    def f(x):
        try:
            return branch(TORCH, x)
        except RuntimeError:
            return x

    assert_close(linearize(f, point[0])[1](point[1]), expected(branch, *point))


def test_linearize_of_a_vmap_whose_samples_share_a_branch(point):
    def program(ops, x):
        f = lambda a: ops.cond(x.sum() > 0, torch.exp, torch.sin, (a,))  # noqa: E731
        return vmap(f)(x) if ops is TORCH else f(x)

    x, v = point
    assert_close(linearize(lambda x: program(TORCH, x), x)[1](v), expected(program, x, v))


@pytest.mark.parametrize("program", [branch, scanned, repeated])
@pytest.mark.parametrize("has_the_level", [False, True])
def test_a_compiled_function_is_right_or_refused(program, has_the_level, point):
    def f(x):
        return program(TORCH, x)

    tangent = by_duals(compiled(f, without_inductor))
    tangent = compiled(by_duals(f), without_inductor) if has_the_level else tangent
    if torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match=REFUSAL):
            tangent(*point)
    elif torch.__version__ >= "2.14" and not has_the_level:
        with pytest.raises(RuntimeError, match="dual tensor input"):
            tangent(*point)
    else:
        assert_close(tangent(*point), expected(program, *point))


def test_a_traced_graph_refuses_a_tangent(point):
    graph = make_fx(lambda x: branch(TORCH, x))(point[0])
    with pytest.raises(RuntimeError, match=REFUSAL):
        by_duals(graph)(*point)
    # From 2.14 torch's own tracer refuses first.
    with pytest.raises(RuntimeError, match=f"{REFUSAL}|dual tensor input"):
        make_fx(by_duals(lambda x: branch(TORCH, x)))(*point)


def test_a_traced_graph_still_takes_operands_without_a_tangent(point):
    x, v = point
    graph = make_fx(lambda x: branch(TORCH, x))(x)
    assert_close(by_duals(lambda dual: dual * graph(x))(x, v), v * x * x)
    assert_close(by_duals(lambda dual: dual * graph(dual.detach()))(x, v), v * x * x)
