"""Carries jets through the innermost level's autograd graph; see NOTE [ Forward Laplacian ]."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...core import internals, logs, wrappers
from . import (
    elementwise,
    jets,
    movement,
    products,
    recomputed,
    reductions,
    tables,
    unknown,
    whole_passes,
    writes,
)
from .jets import Jacobian, Jet
from .steps import (
    Edge,
    NeedsWholePasses,
    Node,
    Rule,
    Step,
    edge_of,
    nonlinear,
    results_of,
    selecting,
)

#: Tests turn these off: the rules for single operators, and the walk as a whole.
rules_enabled = enabled = True

_RULES = (
    elementwise.RULES
    | movement.RULES
    | products.RULES
    | recomputed.RULES
    | reductions.RULES
    | writes.RULES
)
_GENERIC = selecting(nonlinear(unknown.formula))
_log = logs.about("laplacian")


def _rule_for(node: Node) -> Rule:
    # The name of a custom Function's node ends in "Backward", and that of an operator's in a digit.
    return _RULES.get(node.name(), _GENERIC) if rules_enabled else _GENERIC


def _nodes_before(targets: Sequence[Edge], known: Mapping[Edge, object]) -> dict[Node, list[Edge]]:
    """Returns the nodes from the known edges to the targets, in order, and each one's arguments."""
    arguments: dict[Node, list[Edge]] = {}
    ordered: dict[Node, list[Edge]] = {}
    pending = [edge[0] for edge in targets if edge not in known]
    while pending:
        node = pending[-1]
        if node in arguments:
            ordered.setdefault(pending.pop(), arguments[node])
        else:
            edges = arguments[node] = list(node.next_functions)
            pending += [e[0] for e in reversed(edges) if e[0] is not None and e not in known]
    return ordered


def _users_line(node: Node) -> str:
    """Reads the line from the traceback that anomaly mode has left on the node."""
    return logs.users_line_in("".join(node.metadata.get("traceback_", ())))


class _Walk:
    def __init__(
        self, arguments: Mapping[Edge, Jet], inputs: int, outputs: Sequence[Tensor]
    ) -> None:
        self.arguments, self.inputs, self.outputs = arguments, inputs, outputs
        #: The nodes at or after an operator that may make elements constant.
        self.selected: set[Node] = set()
        self.view_writes: dict[Node, tuple[Tensor, Tensor]] = {}

    def jets_at(
        self, given: Mapping[Edge, Jet | None], targets: Sequence[Edge], wants_jacobian: bool
    ) -> list[Jet | None]:
        """Returns the jets of the targets, from those that are given and those of the arguments."""
        known: dict[Edge, Jet | None] = {**self.arguments, **given}
        nodes = _nodes_before(targets, known)
        # For each node that may depend on the inputs: which of its arguments do, and its rule.
        plans: dict[Node, tuple[list[bool], Rule]] = {}
        for node, edges in nodes.items():
            varies = [bool(known[e]) if e in known else e[0] in plans for e in edges]
            if True in varies:
                plans[node] = varies, _rule_for(node)

        # A Jacobian is needed only on the way to an operator that is not linear.
        with_jacobian = {edge[0] for edge in targets} if wants_jacobian else set()
        # A jet is dropped once the last node that reads it has had it.
        last_readers: dict[Edge, Node] = dict.fromkeys(targets)
        for node, (varies, rule) in reversed(plans.items()):
            is_passed_on = node in with_jacobian or not rule.is_linear(varies)
            for edge in nodes[node]:
                last_readers.setdefault(edge, node)
                if is_passed_on:
                    with_jacobian.add(edge[0])

        for node, (varies, rule) in plans.items():
            edges, wants, is_linear = nodes[node], node in with_jacobian, rule.is_linear(varies)
            follows_selection = bool(self.selected) and any(e[0] in self.selected for e in edges)
            if follows_selection or rule.selects(varies):
                self.selected.add(node)
            inputs = list(map(known.get, edges))
            if is_linear and not wants:
                inputs = [
                    x.without_jacobian() if x and x.laplacian is not None else None for x in inputs
                ]
            results = results_of(node)
            used = [i for i, y in enumerate(results) if (node, i) in last_readers and all(y.shape)]
            if used and any(inputs):
                step = Step(
                    node, edges, inputs, results, used, wants, is_linear, follows_selection, self
                )
                known |= self._take(step, rule)
            for edge in edges:
                if last_readers[edge] is node:
                    known.pop(edge, None)
        return [known.get(edge) for edge in targets]

    def _take(self, step: Step, rule: Rule) -> dict[Edge, Jet]:
        found = rule.formula(step)
        found = found if isinstance(found, list) else [found]
        made = {}
        for place in step.used:
            if jet := found[place]:
                shape, dtype, device = step.results[place]
                assert jet.shape == shape, (step.node.name(), jet.shape, shape)
                made[step.node, place] = jets.converted(step.for_linear_part(jet), dtype, device)
        if _log.isEnabledFor(logging.INFO):
            self._report(step.node, rule, step.inputs, list(made.values()))
        return made

    def _report(self, node: Node, rule: Rule, given: list[Jet | None], made: list[Jet]) -> None:
        def slots(found: Sequence[Jet | None]) -> int:
            return max((x.jacobian.table.slots for x in found if x and x.jacobian), default=0)

        if rule is _GENERIC:
            _log.info("%s at %s gets the generic rule", node.name(), _users_line(node))
        if 0 < slots(given) < self.inputs <= slots(made):
            _log.info(
                "The Jacobian becomes dense in %s at %s: it grows from %d to all %d inputs",
                *(node.name(), _users_line(node), slots(given), self.inputs),
            )


def _is_tracked(y: Tensor) -> bool:
    return internals.maybe_get_level(y) == internals.current_level() and y.requires_grad


def _by_jets(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], with_gradients: bool
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Returns each output's Laplacian, and its gradient in all inputs as [inputs, ...]."""
    arguments, count = {}, 0
    for x in inputs:
        if all(shape := tuple(map(int, x.shape))):
            ones = torch.ones(
                (1,) * (len(shape) + 1), dtype=jets.dtype_for(x.dtype), device=x.device
            )
            jacobian = Jacobian.of(tables.of_argument(shape, count + 1), ones)
            arguments[edge_of(x)] = Jet(shape, jacobian, None)
            count += int(x.numel())
    found = _Walk(arguments, count, outputs).jets_at(
        {}, list(map(edge_of, outputs)), with_gradients
    )
    gradients = [
        jets.in_slots(jet.first, tables.dense(1, count, len(jet.shape)))
        if jet and with_gradients
        else None
        for jet in found
    ]
    return [jet and jet.laplacian for jet in found], gradients


def _has_hooks(output: Tensor) -> bool:
    with internals.DisableTorchFunction():
        return bool(internals.direct_call(torch.ops._vmap.has_hooked_graph.default)(output))


def _derivatives(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], with_gradients: bool
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    try:
        if any(map(_has_hooks, outputs)):
            raise NeedsWholePasses("a hook may change a gradient")
        if enabled:
            return _by_jets(outputs, inputs, with_gradients)
    except NeedsWholePasses as reason:
        nodes = _nodes_before(list(map(edge_of, outputs)), {})
        if any(node.name() == recomputed.LOOP for node in nodes):
            raise RuntimeError(f"laplacian cannot compile a loop or a cond if {reason}") from None
        _log.info("The Laplacian is taken from whole backward passes, since %s", reason)
    return whole_passes.derivatives(outputs, inputs)


def _own(x: Tensor | None, shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns a tensor of that shape, which shares memory with nothing."""
    if x is None:
        return torch.zeros(shape, dtype=like.dtype, device=like.device)
    return jets.expand(x.to(like.dtype), shape).clone(memory_format=torch.contiguous_format)


def differentiate(
    outputs: list[Tensor], inputs: list[Tensor], with_gradients: bool
) -> list[Tensor]:
    """Returns the outputs' Laplacians, and then, if wanted, each one's gradient in each input.

    The inputs must be the leaves of the innermost level, which must be a vjp's.
    """
    compiler = internals.set_eval_frame(None)
    try:
        with internals.disable_autocast(), torch.enable_grad():
            outputs = [wrappers.without_dead(wrappers.shadow_or_self(y)) for y in outputs]
            tracked = [i for i, y in enumerate(outputs) if _is_tracked(y) and y.numel()]
            found = _derivatives([outputs[i] for i in tracked], inputs, with_gradients)
            laplacians, gradients = (dict(zip(tracked, part, strict=True)) for part in found)
            results = [_own(laplacians.get(i), y.shape, y) for i, y in enumerate(outputs)]
            sizes = [x.numel() for x in inputs]
            for i, y in enumerate(outputs if with_gradients else ()):
                rows = _own(gradients.get(i), (sum(sizes), *y.shape), y).movedim(0, -1)
                parts = zip(rows.split(sizes, -1), inputs, strict=True)
                results += [part.reshape((*y.shape, *x.shape)).clone() for part, x in parts]
            return results
    finally:
        internals.set_eval_frame(compiler)
