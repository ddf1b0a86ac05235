"""The extension module, which diverts what torch has written in C."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.func import vmap

from helpers.oracles import assert_close, run_python
from helpers.stock_torch import IS_WHEEL

if IS_WHEEL:
    pytest.skip("the overlay does nothing on a patched torch", allow_module_level=True)

from torch_batchrules import _C

WRONG = [None, 3, print.__call__, property(print), lambda: 0, Tensor, Tensor.__len__, Tensor.shape]


@pytest.mark.parametrize("target", [*WRONG, len, list.append, functools.partial(print)], ids=type)
def test_a_target_of_another_kind_is_refused(target):
    for call in (
        lambda: _C.undiverted_copy(target),
        lambda: _C.divert_function(target, print, False),
        lambda: _C.divert_method(target, print, False),
        lambda: _C.divert_attribute(target, print, print),
        lambda: _C.divert_indexing(target, print),
    ):
        with pytest.raises(TypeError, match="can be diverted"):
            call()


@pytest.mark.parametrize("stand_in", [None, int, type("SinBackward0", (), {})])
def test_a_node_type_of_another_kind_is_refused(stand_in):
    types = SimpleNamespace(**dict.fromkeys(vars(torch._C._functions), stand_in))
    with pytest.raises(TypeError, match="not torch's type"):
        _C.adopt_node_types(types)


def test_deleting_is_left_to_stock():
    def delete_item(x):
        del x[x.long()]

    def delete_data(x):
        del x.data

    for delete in (delete_item, delete_data):
        with pytest.raises((TypeError, RuntimeError)) as outside:
            delete(torch.zeros(2))
        with pytest.raises(outside.type, match=str(outside.value)[:20]):
            vmap(delete)(torch.zeros(3, 2))


def test_subclasses_are_indexed_through_the_handler():
    class Plain(Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    class Overriding(Plain):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    x, i = torch.randn(3), torch.tensor([2, 0])
    for table, sign in (torch.nn.Parameter(x), 1), (Plain(x), 1), (Overriding(x), -1):
        assert_close(vmap(table.__getitem__)(i), sign * x[i])
        assert_close(vmap(lambda i, table=table: table[i])(i), sign * x[i])


def test_which_calls_reach_a_hook():
    script = """
import importlib.util, sys, types, torch

# Loads the extension alone, so that nothing is diverted yet.
package = sys.modules["torch_batchrules"] = types.ModuleType("torch_batchrules")
package.__path__ = [sys.argv[1]]
from torch_batchrules import _C

known, x, i = {torch.tensor}, torch.ones(4), torch.tensor(1)
_C.divert_function(torch.tensor, lambda *args, **kwargs: "hook", True)
_C.divert_method(torch.Tensor.new_tensor, lambda *args, **kwargs: "hook", True)
_C.divert_indexing(torch.Tensor.__getitem__, lambda *args: "hook")
assert torch.tensor in known

def calls():
    diverted = [torch.tensor([1]), torch.tensor(dtype=x.dtype, data=(1,)), x.new_tensor([1])]
    diverted += [x.new_tensor(data=[1]), x[i], x[None, i], x[i:], x[..., :i]]
    others = [torch.tensor(1), torch.tensor(data=1), x.new_tensor(1), x[1], x[1:3], x[..., 1:]]
    print({type(y).__name__ for y in diverted}, {type(y).__name__ for y in others})

calls()
torch.vmap(lambda y: calls() or y)(x)
"""
    said = run_python("-c", script, _C.__file__.rpartition("/")[0])
    assert said == "{'Tensor'} {'Tensor'}\n{'str'} {'Tensor'}\n"
