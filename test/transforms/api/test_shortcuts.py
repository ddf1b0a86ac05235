"""The short paths of vmap, grad and the pytree functions must not be told from the general ones."""

import collections
import functools
import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, grad_and_value, vmap
from torch.utils import _pytree

from helpers.oracles import assert_close
from torch_batchrules.transforms.api import shortcuts
from torch_batchrules.transforms.core import quick_trees

Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    "tree",
    [1, (), [1, (2, None)], {"b": 1, "a": [2]}, {"a": [2], "b": 1}, {1: 2}, [Pair(1, {"c": 2})]],
)
def test_trees_are_those_of_pytree(tree):
    for _ in range(2):
        leaves, spec = quick_trees.tree_flatten(tree)
        assert (leaves, spec) == _pytree.tree_flatten(tree)
        assert repr(quick_trees.tree_unflatten(leaves, spec)) == repr(tree)
        assert repr(quick_trees.tree_map(str, tree)) == repr(_pytree.tree_map(str, tree))


def test_containers_come_back_as_they_went_in():
    x = torch.randn(3)
    given = {"pair": Pair(x, [x]), "other": x}
    got = vmap(grad(lambda t: t["pair"].a * t["pair"].b[0].sin()))(given)
    assert type(got["pair"]) is Pair
    assert_close(got, {"pair": Pair(x.sin(), [x * x.cos()]), "other": torch.zeros(3)})


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: vmap(torch.add)(x, x[:1]), "same size in the mapped dimension"),
        (lambda x: vmap(torch.add, (0,))(x, x), "in_dims is not compatible"),
        (lambda x: vmap(torch.neg, 1)(x), "dimensionality 1"),
        (lambda x: vmap(lambda x: "text")(x), "must only return Tensors"),
        (lambda x: grad(torch.neg)(x), "scalar Tensor"),
        (lambda x: grad(torch.sum, 1)(x), "only 1 positional inputs"),
        (lambda x: grad(torch.sum)(x.long()), "floating point"),
        (lambda x: grad_and_value(torch.sum, has_aux=True)(x), "should be a tuple"),
    ],
)
def test_the_errors_are_the_general_ones(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(torch.randn(3))


def test_grad_frees_its_buffers_on_the_way_back():
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op == torch.ops.aten.cos.default:
                made.append(weakref.ref(result.untyped_storage()))
                alive.append(sum(storage() is not None for storage in made))
            return result

    made, alive = [], []
    with Watch():
        grad(lambda x: x.sin().sin().sin().sin().sum())(torch.randn(3))
    assert alive == [1] * 4


def test_a_gradient_can_be_differentiated_by_whatever_is_outside():
    x, w = torch.randn(3), torch.randn(3, requires_grad=True)
    slopes = grad(lambda x, w: (x * w).square().sum())
    captured = grad(lambda x: (x * w).square().sum())
    for y in slopes(x, w), captured(x), vmap(slopes)(x, w):
        assert_close(torch.autograd.grad(y.sum(), w)[0], 4 * x * w.detach())
    with forward_ad.dual_level():
        y = slopes(x, forward_ad.make_dual(w.detach(), torch.ones(3)))
        assert_close(forward_ad.unpack_dual(y).tangent, 4 * x * w.detach())


def test_a_gradient_can_be_differentiated_in_what_only_a_hook_reads():
    x, w = torch.randn(3), torch.randn(3, requires_grad=True)

    def f(x):
        y = x.square()
        y.register_hook(lambda g: g * w)
        return y.sum()

    assert_close(torch.autograd.grad(grad(f)(x).sum(), w)[0], 2 * x)


def before_node(y, w):
    y.grad_fn.register_prehook(lambda gradients: (gradients[0] * w,))


def after_node(y, w):
    y.grad_fn.register_hook(lambda gradients, _: (gradients[0] * w,))


def through_the_edge(y, w):
    torch.autograd.graph.get_gradient_edge(y).node.register_prehook(lambda gs: (gs[0] * w,))


@pytest.mark.parametrize("hook", [before_node, after_node, through_the_edge])
def test_or_a_hook_on_a_node(hook):
    x, w = torch.randn(3), torch.randn(3, requires_grad=True)

    def f(x):
        hook(y := x.square(), w)
        return y.sum()

    assert_close(torch.autograd.grad(grad(f)(x).sum() + w.sum(), w)[0], 2 * x + 1)


CALLS = [
    lambda x, w: vmap(grad(lambda w, x: (w * x).sin().sum()), (None, 0))(w, x),
    lambda x, w: vmap(lambda t: {"y": t["a"] * t["b"][0], "w": w})({"a": x, "b": [x]}),
    lambda x, w: grad_and_value(lambda x, w: (x.sum(), [w, 1]), (1, 0), True)(x, w),
    lambda x, w: grad(lambda x, scale: (x * scale).exp_()[0, 0])(x, scale=w),
    lambda x, w: grad(lambda _: w.sum())(x),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_on_is_as_off(monkeypatch, call, requires_grad):
    def run():
        leaves, spec = _pytree.tree_flatten(call(x, w))
        return spec, [(y.tolist(), y.requires_grad) if torch.is_tensor(y) else y for y in leaves]

    x, w = torch.randn(2, 3), torch.randn(3, requires_grad=requires_grad)
    quick = run()
    monkeypatch.setattr(shortcuts, "enabled", False)
    assert quick == run()


@pytest.mark.parametrize(
    "module, name",
    [
        (module, name)
        for modules in shortcuts._SKIPPED.values()
        for module, names in modules.items()
        for name in names.split()
        if hasattr(sys.modules[module], name)
    ],
)
def test_a_function_that_a_library_has_replaced_is_called(monkeypatch, module, name):
    stock, calls = getattr(sys.modules[module], name), []

    @functools.wraps(stock)
    def replacement(*args, **kwargs):
        calls.append(name)
        return stock(*args, **kwargs)

    def count():
        calls.clear()
        vmap(lambda x: [grad(torch.sin)(x)])(torch.ones(2))
        return len(calls)

    count()
    monkeypatch.setattr(sys.modules[module], name, replacement)
    quick = count()
    monkeypatch.setattr(shortcuts, "enabled", False)
    assert quick == count() > 0


def test_another_way_to_flatten_a_dict_is_followed(monkeypatch):
    def flatten(tree):
        return [tree[key] for key in sorted(tree)], sorted(tree)

    entry = _pytree.SUPPORTED_NODES[dict]._replace(flatten_fn=flatten)
    monkeypatch.setitem(_pytree.SUPPORTED_NODES, dict, entry)
    x = torch.ones(2)
    assert list(vmap(lambda tree: tree)({"b": x, "a": x})) == ["a", "b"]
    assert quick_trees.tree_flatten({"b": 1, "a": 2})[0] == [2, 1]
