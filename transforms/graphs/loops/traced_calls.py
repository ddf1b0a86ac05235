"""What Dynamo traces in the place of scan, while_loop, cond and map under a transform.

These functions flatten the arguments and check the bodies' results. `dynamo.control_flow` handles
the calls of `capture`, `call`, `as_number` and `refuse` itself.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...core.internals import pytree
from ...core.type_names import Function, PyTree


def capture(function: Function, values: Sequence[Tensor], rows: Sequence[Tensor]) -> Any:
    """Traces a function on examples of the values and of one row of each of `rows`.

    Returns the number of its graph, and the leaves and the TreeSpec of its result.
    """
    raise NotImplementedError("Only Dynamo calls this.")


def call(name: str, graphs: Sequence[int], *operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Adds a call of that function of `bodies` to the graph. Returns its results' tensors."""
    raise NotImplementedError("Only Dynamo calls this.")


def as_number(tensor: Tensor) -> Tensor:
    """Marks a tensor as standing for a Python number; see `dynamo.loop_counters`."""
    raise NotImplementedError("Only Dynamo calls this.")


def refuse(reason: str) -> NoReturn:
    """Breaks the graph, which with fullgraph=True is an error."""
    raise NotImplementedError("Only Dynamo calls this.")


def _check_alike(what: str, first: Sequence[Any], second: Sequence[Any]) -> None:
    for a, b in zip(first, second):  # noqa: B905
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
                refuse(what + " must have the same shapes, dtypes and devices")
        elif isinstance(a, Tensor) or isinstance(b, Tensor) or a != b:
            refuse(what + " must be tensors, or equal constants")


def _leaves_like(what: str, tree: PyTree, model: PyTree) -> list[Any]:
    """Returns the leaves of a tree in the order of the model's, whose structure it must have."""
    if isinstance(tree, dict) and isinstance(model, dict) and len(tree) == len(model):
        if all(key in tree for key in model):
            return [x for key in model for x in _leaves_like(what, tree[key], model[key])]
    elif isinstance(tree, (tuple, list)) and isinstance(model, (tuple, list)):
        if len(tree) == len(model):
            return [x for i in range(len(model)) for x in _leaves_like(what, tree[i], model[i])]
    elif pytree.tree_structure(tree) == pytree.tree_structure(model):
        return pytree.tree_leaves(tree)
    refuse(what + " must have the same structure")


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [x for x in leaves if isinstance(x, Tensor)]


def _with_tensors(leaves: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Returns the leaves, with the given tensors in the places of their own."""
    rest = list(tensors)
    return [rest.pop(0) if isinstance(x, Tensor) else x for x in leaves]


def _scan(step: Function, init: PyTree, xs: PyTree, rows: list[Tensor]) -> tuple[PyTree, PyTree]:
    """Scans along the first dim of `rows`, which stand for the tensors in `xs`."""
    (state, state_spec), (inputs, input_spec) = pytree.tree_flatten(init), pytree.tree_flatten(xs)
    carry, what = _tensors(state), "the first state of scan and the next"
    if any(row.shape[0] != rows[0].shape[0] for row in rows):
        refuse("the inputs of scan or map must have the same length")

    def flat_step(*flat: Tensor) -> tuple[list[Tensor], PyTree]:
        old = pytree.tree_unflatten(_with_tensors(state, flat[: len(carry)]), state_spec)
        new, y = step(
            old, pytree.tree_unflatten(_with_tensors(inputs, flat[len(carry) :]), input_spec)
        )
        leaves = _leaves_like(what, new, init)
        _check_alike(what, state, leaves)
        if any(x is not None and not isinstance(x, Tensor) for x in pytree.tree_leaves(y)):
            refuse("the result of each step of scan or map must be made of tensors")
        return _tensors(leaves), y

    graph, leaves, spec = capture(flat_step, carry, rows)
    final, ys = pytree.tree_unflatten(
        _with_tensors(leaves, call("scan", [graph], carry, rows)), spec
    )
    return pytree.tree_unflatten(_with_tensors(state, final), state_spec), ys


def scan(
    combine_fn: Function,
    init: PyTree,
    xs: PyTree,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[PyTree, PyTree]:
    rows = _tensors(pytree.tree_leaves(xs))
    if not rows and length is None:
        return init, []
    if any(x is not None and not isinstance(x, Tensor) for x in pytree.tree_leaves(xs)):
        refuse("the inputs of scan must be tensors")
    if rows and not -rows[0].dim() <= dim < rows[0].dim():
        refuse("the dim of scan is out of range")
    dim = dim % rows[0].dim() if rows else 0
    rows = [x.movedim(dim, 0) if dim else x for x in rows] or [torch.zeros(length or 0)]
    if length is not None and length != rows[0].shape[0]:
        refuse("the length of scan must be that of its inputs")
    final, ys = _scan(combine_fn, init, xs, [x.flip(0) if reverse else x for x in rows])

    def arranged(y: Tensor) -> Tensor:
        y = y.flip(0) if reverse else y
        return y.movedim(0, dim) if 0 < dim < y.dim() else y

    leaves, spec = pytree.tree_flatten(ys)
    return final, pytree.tree_unflatten([y if y is None else arranged(y) for y in leaves], spec)


def map(f: Function, xs: PyTree, *args: PyTree) -> PyTree:
    rows = pytree.tree_leaves(xs)
    if not rows or not all(isinstance(x, Tensor) and x.dim() > 0 for x in rows):
        refuse("the inputs of map must be tensors with at least one dim")
    return _scan(lambda state, x: (state, f(x, *args)), (), xs, rows)[1]


def _as_tensor(x: Any) -> Any:
    """Returns a Python number as a tensor, since it may change from step to step."""
    kinds = (
        ((bool, torch.SymBool), torch.bool),
        ((int, torch.SymInt), torch.int64),
        ((float, torch.SymFloat), torch.float64),
    )
    number: Any = x
    for classes, dtype in kinds:
        if isinstance(x, classes):
            return as_number(torch.full((), number, dtype=dtype, device="cpu"))
    return x


def while_loop(cond_fn: Function, body_fn: Function, carried_inputs: PyTree) -> PyTree:
    if not isinstance(carried_inputs, (tuple, list)):
        refuse("the state of while_loop must be a tuple or a list")
    given, spec = pytree.tree_flatten(tuple(carried_inputs))
    state, what = [_as_tensor(x) for x in given], "the first state of while_loop and the next"

    def unflattened(tensors: Sequence[Tensor]) -> PyTree:
        return pytree.tree_unflatten(_with_tensors(state, tensors), spec)

    def goes_on(*flat: Tensor) -> Tensor:
        flag = _as_tensor(cond_fn(*unflattened(flat)))
        if not isinstance(flag, Tensor) or flag.numel() != 1:
            refuse("the condition of while_loop must be a bool, or a tensor with one element")
        return flag

    def step(*flat: Tensor) -> list[Tensor]:
        new = body_fn(*unflattened(flat))
        leaves = [_as_tensor(x) for x in _leaves_like(what, new, carried_inputs)]
        _check_alike(what, state, leaves)
        return _tensors(leaves)

    graphs = [capture(goes_on, _tensors(state), [])[0], capture(step, _tensors(state), [])[0]]
    final = call("while_loop", graphs, _tensors(state))
    return unflattened(final)


def outermost_while_loop(cond_fn: Function, body_fn: Function, carried_inputs: PyTree) -> PyTree:
    """With no vmap around the loop, a number in its state comes back as a number, as in torch."""
    leaves, spec = pytree.tree_flatten(while_loop(cond_fn, body_fn, carried_inputs))
    given = pytree.tree_leaves(tuple(carried_inputs))
    for i in range(len(leaves)):
        if isinstance(leaves[i], Tensor) and not isinstance(given[i], Tensor):
            leaves[i] = leaves[i].item()
    return pytree.tree_unflatten(leaves, spec)


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: PyTree = ()
) -> PyTree:
    if not isinstance(operands, (tuple, list)):
        refuse("the operands of cond must be a tuple or a list")
    if not isinstance(pred, Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    if pred.numel() != 1:
        refuse("the predicate of cond must have one element")
    first, leaves, spec = capture(lambda: true_fn(*operands), [], [])
    model, what = pytree.tree_unflatten(leaves, spec), "the results of the two branches of cond"
    second, others, _ = capture(lambda: _leaves_like(what, false_fn(*operands), model), [], [])
    _check_alike(what, leaves, others)
    return pytree.tree_unflatten(_with_tensors(leaves, call("cond", [first, second], [pred])), spec)
