"""The alias analysis, against the storages that the graph's nodes have when it runs."""

import itertools

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch_batchrules.transforms.graphs.aliasing import Aliasing


def program(x, mean, variance):
    y = x.sin()
    top, bottom = y.split(2)
    flat = torch.ops.aten._unsafe_view(top, [-1])
    before = bottom.cos()
    flat.mul_(2)
    normalized = torch.ops.aten._native_batch_norm_legit(y, None, None, mean, variance, True, 1, 1)
    values, order = before.sort()
    torch._foreach_add_([values], 1)
    return normalized[0].t(), values, order


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_nodes_share_memory_exactly_when_their_tensors_do(mode):
    args = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    module = make_fx(program, tracing_mode=mode)(*args)
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*args)
    tensors = {node: x for node, x in interpreter.env.items() if isinstance(x, torch.Tensor)}
    memory = {node: x.untyped_storage().data_ptr() for node, x in tensors.items()}
    aliasing = Aliasing(module.graph)
    for a, b in itertools.combinations(tensors, 2):
        assert aliasing.may_share_memory(a, b) == (memory[a] == memory[b]), (a, b)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_write_counts_for_every_view_until_it_has_happened(mode):
    module = make_fx(program, tracing_mode=mode)(torch.randn(4, 3), torch.zeros(3), torch.ones(3))
    nodes, aliasing = {node.name: node for node in module.graph.nodes}, Aliasing(module.graph)
    assert aliasing.writers(nodes["sin"]) == {nodes["mul_"]}
    assert aliasing.is_written(nodes["sin"], since=nodes["mul_"])
    assert not aliasing.is_written(nodes["sin"], since=nodes["sort"])
    assert not aliasing.writers(nodes["cos"])


@pytest.mark.parametrize("may_overlap", [False, True])
def test_a_write_into_one_input_may_reach_another(may_overlap):
    module = make_fx(lambda a, b: a.add_(1) * b, tracing_mode="fake")(torch.ones(2), torch.ones(2))
    _, b = module.graph.find_nodes(op="placeholder")
    assert Aliasing(module.graph, may_overlap).is_written(b, since=b) == may_overlap
