"""Lets torch.export with strict=True take a module that calls grad, jvp or their relatives.

Strict export has Dynamo make a graph that holds the transforms' own steps, and then traces that
graph. There it loses track of the wrappers of grad, and bakes a fake tensor into the program. So
each region of the graph that runs inside transforms becomes one call, which `non_strict` handles.
"""

import contextlib
import functools
import operator
from collections.abc import Callable

from torch import Tensor, fx

from ...core import internals, levels
from ..nodes import as_target, function_name, takes_derivative
from .non_strict import exportable, in_reverse_mode


def _transformed_regions(graph: fx.Graph) -> list[list[fx.Node]]:
    """Returns the runs of nodes inside transforms.

    A region goes on after its level has ended while a wrapper still has users, as with a vjp's.
    """
    regions: list[list[fx.Node]] = []
    depth = 0
    # The nodes that may hold wrappers, each with its users that are yet to come.
    wanted: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        name = function_name(node)
        begins, ends = name.endswith("_increment_nesting"), name.endswith("_decrement_nesting")
        if node.op in ("placeholder", "get_attr", "output") or not (begins or depth or wanted):
            continue
        if not depth and not wanted:
            regions.append([])
        regions[-1].append(node)
        depth += int(begins) - int(ends)
        is_unwrapped = depth == 1 and name in ("_unwrap_for_grad", "_remove_batch_dim")
        if depth and not is_unwrapped:
            wanted[node] = set(node.users)
        wanted = {x: rest for x, users in wanted.items() if (rest := users - {node})}
    return regions


def _refuse_ignored_weights(region: list[fx.Node]) -> None:
    """Raises if a module is one call of the graph, and a differentiated input is never used.

    torch 2.6 makes such a call use the module's own weights, and not those of functional_call.
    """
    bookkeeping = {"_set_tensor_requires_grad", "_autograd_grad", "_make_dual"}
    inputs = [node for node in region if function_name(node) == "_make_dual"]
    setters = (node for node in region if function_name(node) == "_set_tensor_requires_grad")
    inputs += [node.all_input_nodes[0] for node in setters]
    is_unused = any(bookkeeping.issuperset(map(function_name, x.users)) for x in inputs)
    if is_unused and any(node.op == "call_module" for node in region):
        raise RuntimeError(
            "In this release of torch, strict export ignores the weights that functional_call "
            "gives a module, so their derivatives would be zero. Pass strict=False."
        )


def _make_one_call(module: fx.GraphModule, region: list[fx.Node]) -> None:
    """Replaces the nodes by one call, which traces them below the transforms when it is run."""
    inside, inner = set(region), fx.Graph()
    inputs = list(dict.fromkeys(x for n in region for x in n.all_input_nodes if x not in inside))
    outputs = [node for node in region if not inside.issuperset(node.users)]
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in region:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))
    run = exportable(in_reverse_mode(fx.GraphModule(module, inner).forward))
    with module.graph.inserting_before(region[-1].next):
        call = module.graph.call_function(as_target(run), tuple(inputs))
        call.meta = {k: v for k, v in region[0].meta.items() if k not in ("val", "example_value")}
        for place, node in enumerate(outputs):
            result = module.graph.call_function(operator.getitem, (call, place))
            result.meta = dict(node.meta)
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(region):
        module.graph.erase_node(node)


def with_transforms_as_calls(
    capture: Callable[..., fx.GraphModule],
) -> Callable[..., fx.GraphModule]:
    """Decorates _export_to_torch_ir, which returns Dynamo's graph for strict export.

    Export takes no back end or pass, and its public result comes after the faulty trace.
    """

    @functools.wraps(capture)
    def run(*args: object, **kwargs: object) -> fx.GraphModule:
        module = capture(*args, **kwargs)
        for node in module.graph.nodes:
            # The transformer handlers call this operator only for Dynamo's sake. Stock lacks it.
            if function_name(node) == "suit_fused_kernels":
                module.graph.erase_node(node)
                module.recompile()
        for region in _transformed_regions(module.graph):
            if takes_derivative(region):
                _refuse_ignored_weights(region)
                _make_one_call(module, region)
                module.recompile()
        return module

    return run


def cloning_outside_transforms(clone_input: Callable[..., object]) -> Callable[..., object]:
    """Decorates Dynamo's clone_input, which strict export calls on a weight when it is first read.

    Inside a transform the clone would be a wrapper, whose data_ptr clone_input cannot read. No
    setting turns that clone off.
    """

    @functools.wraps(clone_input)
    def run(x: object, *args: object, **kwargs: object) -> object:
        is_plain = isinstance(x, Tensor) and not internals.is_functorch_wrapped_tensor(x)
        with levels.outside() if is_plain else contextlib.nullcontext():
            return clone_input(x, *args, **kwargs)

    return run
