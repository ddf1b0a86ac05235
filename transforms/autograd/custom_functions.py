"""Runs an autograd.Function that lacks what a transform needs: setup_context, vmap or jvp.

Its forward runs as any other code does under the transforms, with derivatives off. Then the results
get its backward as their derivative. A body that needs plain tensors, as one with NumPy does, is
run on those for one sample at a time.
"""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..core import batch_dims, errors, internals, levels, modes, subclasses, tracing, wrappers
from ..core.batch_dims import Tensors
from ..core.internals import tree_flatten, tree_leaves, tree_unflatten
from ..core.levels import GRAD, VMAP
from ..core.memory import version_of
from ..core.quick_trees import map_leaves
from ..core.stock_functions import with_wrapped
from ..core.type_names import Args, Function, Kwargs, PyTree
from ..runs import attempts, ways
from ..runs.run import running
from . import (
    attach,
    captured_tensors,
    checkpoint_tape,
    given_weights,
    linearity_probes,
    nested_passes,
    transposition,
)
from .function_context import Context, Like, Place, Places, Record, materialized, spread

_ONCE = once_differentiable(print).__code__
UsersFunction = type[torch.autograd.Function]

#: Values that hold no tensor and no code.
_SIMPLE = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)


def _overrides(function: UsersFunction, name: str) -> bool:
    return getattr(function, name) is not getattr(torch.autograd.Function, name)


def _needs_plain_tensors(error: Exception | None) -> bool:
    """Whether a loop over plain tensors may cure the error, without hiding a refusal."""
    is_refusal = (error and errors.is_refusal(error)) or "randomness error" in str(error)
    return not is_refusal and not isinstance(error, torch.OutOfMemoryError)


def _without_once(backward: Function) -> Function | None:
    """Returns the backward without its once_differentiable, or None if it has none.

    Unwrapping also drops the decorators above that one. So unless those are autocast's, the
    backward is returned as it is.
    """
    droppable = True
    for f in with_wrapped(backward):
        code = getattr(f, "__code__", None)
        if code is _ONCE:
            return vars(f)["__wrapped__"] if droppable else backward
        droppable &= code is not None and code.co_filename == torch.amp.autocast_mode.__file__
    return None


def _is_simple(value: PyTree) -> bool:
    return all(isinstance(leaf, _SIMPLE) for leaf in tree_leaves(value))


def _are_only_data(args: PyTree) -> bool:
    """Whether the arguments are tensors and literals, and so hold no module and no closure."""
    return all(isinstance(x, (Tensor, *_SIMPLE)) for x in tree_leaves(args))


class _RefusingTangents(modes.Observer):
    """Raises if a Function's forward computes with a weight that has a tangent but is no input.

    Libraries such as torchdiffeq pass on only the weights that require a gradient, and in forward
    mode none does.
    """

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.name, self.ids = name, set(map(id, tensors))

    def __torch_function__(
        self, f: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = f(*args, **kwargs or {})
        is_used = not self.ids.isdisjoint(map(id, tree_leaves((args, kwargs))))
        if is_used and f != Tensor.detach and any(map(wrappers.is_inexact, tree_leaves(result))):
            raise errors.refusal(
                f"{self.name} reads a weight that has a tangent and is not among its inputs, so "
                "forward mode cannot follow it. Pass the weight as an input, or use reverse mode."
            )
        return result


def _watching_tangents(name: str, args: Args, weights: given_weights.Weights) -> internals.Context:
    if not modes.in_forward_mode() or _are_only_data(args):
        return contextlib.nullcontext()
    inputs = set(map(id, args))
    others = (x for *_, x in weights if wrappers.is_inexact(x) and id(x) not in inputs)
    return _RefusingTangents(name, [x for x in others if wrappers.has_tangent(x)])


@contextlib.contextmanager
def _requiring_grad(inputs: Sequence[Tensor]) -> Iterator[None]:
    """Makes each input that is differentiated report requires_grad, which a forward may ask.

    The innermost wrapper does not, in forward mode or if only an outer level records the input.
    """
    with internals.DisableTorchFunction(), internals.fwd_grad_mode(True):
        peeled = [batch_dims.peel(x)[0] for x in inputs]
        unmarked = [
            x
            for x in peeled
            if internals.is_gradtrackingtensor(x)
            and not x.requires_grad
            and (wrappers.is_recorded(x) or wrappers.has_tangent(x))
        ]
        for x in unmarked:
            x.requires_grad = True
    try:
        yield
    finally:
        with internals.DisableTorchFunction():
            for x in unmarked:
                x.requires_grad = False


class _Call:
    """One call of Function.apply. The node keeps it, so it holds no tensor that has a history."""

    def __init__(self, function: UsersFunction, args: Args) -> None:
        self.function, self.name = function, function.__name__
        self.backward = function.vjp if _overrides(function, "vjp") else function.backward
        self.args = [Like.of(arg) for arg in args]
        self.inputs = [i for i, arg in enumerate(args) if wrappers.is_inexact(arg)]
        self.needs = tuple(wrappers.is_inexact(x) and attach.is_differentiated([x]) for x in args)
        #: What the forward left on its ctx. If it ran for each sample and left different things,
        #: there is a record for each, and the saved tensor at `choice` holds each sample's number.
        self.records: list[Record] = []
        self.choice: int | None = None
        self.saved: list[int] = []
        #: The weights functional_call had given. `save_weights` puts a Place for each wrapper.
        self.weights: given_weights.Weights = ()
        self.has_placed_weights = False
        #: The positions that the user has not saved, and so may change before the backward.
        self.unchecked: set[int] = set()
        #: The positions of the outputs that a closure or an object holds.
        self.held_outputs: set[int] = set()
        #: By position, the objects that the forward saw, which a closure may still hold.
        self.originals: dict[int, weakref.ref[Tensor]] = {}
        #: Holds the number of the innermost level while that runs, if it is a grad. A backward
        #: at that level finds the forward's tensors as they were.
        self.own_level: set[int] = set()
        if (level := levels.innermost()) and level.kind == GRAD and not tracing.is_being_compiled():
            self.own_level.add(level.number)
            levels.at_exit(level.number, self.own_level.clear)

    def run_forward(
        self, args: Args, kwargs: Kwargs, stock: Function | None = None
    ) -> tuple[Context, list[Any]]:
        """Runs the user's forward and setup_context, and notes what the results are like."""
        ctx = Context(self.needs, self.function)
        if not _overrides(self.function, "setup_context"):
            result = self.function.forward(ctx, *args, **kwargs)
        else:
            if stock and _overrides(self.function, "vmap"):
                detached = [
                    ways.with_leaders_values(x.detach()) if isinstance(x, Tensor) else x
                    for x in args
                ]
                with checkpoint_tape.paused():
                    result = stock(self.function, *detached)
                # A Function that works in place returns the argument itself.
                given = {id(a): x for a, x in zip(detached, args, strict=True)}
                result = map_leaves(lambda y: given.get(id(y), y), result)
            else:
                result = self.function.forward(*args)
            self.function.setup_context(ctx, tuple(args), result)
        self.is_tuple = isinstance(result, tuple)
        results = list(result) if self.is_tuple else [result]
        self.results = [Like.of(y) for y in results]
        self.outputs = [
            i
            for i, y in enumerate(results)
            if wrappers.is_inexact(y) and not any(y is t for t in ctx.non_differentiable)
        ]
        #: For each result that mark_dirty has named, the position of the argument that it is.
        self.dirty = {
            i: next(k for k, x in enumerate(args) if x is y)
            for i, y in enumerate(results)
            if any(y is t for t in ctx.dirty_tensors)
        }
        return ctx, results

    def places(self, args: Args, results: Sequence[Any], ctx: Context) -> Places:
        inputs, outputs = [args[i] for i in self.inputs], [results[i] for i in self.outputs]
        return Places(inputs, outputs, ctx.dirty_tensors)

    def in_batches(
        self, args: Args, kwargs: Kwargs, stock: Function
    ) -> tuple[list[Any], list[Tensor]]:
        """Runs the forward under the transforms. Returns its results, and the constants to save."""
        with _requiring_grad([args[i] for i in self.inputs]):
            ctx, results = self.run_forward(args, kwargs, stock)
        places = self.places(args, results, ctx)
        self.records, by_user = [Record.of(ctx, places)], set(places.used)
        if any(self.needs):
            self.save_captured(places, [args[i] for i in self.inputs], results)
        self.saved, self.unchecked = sorted(places.used), places.used - by_user
        return results, places.constants

    def save_captured(self, places: Places, inputs: list[Tensor], results: list[Any]) -> None:
        """Saves the tensors in closures and objects for which the backward needs substitutes."""
        holders = [*self.records[0].attributes.values(), *vars(self.function).values()]
        holders += captured_tensors.globals_of(self.backward)
        outputs = {id(results[i]) for i in self.outputs} - set(map(id, inputs))
        captured = captured_tensors.find(holders)
        # In eager code the very object that the forward returns gets the Function's node.
        self.held_outputs = {places(x).position for x in captured if id(x) in outputs}
        for tensor in captured_tensors.needing_substitutes(captured, inputs):
            # A substitute would lack the graph that a pullback from the forward needs.
            if not (internals.is_dead_tensor_wrapper(tensor) and tensor.requires_grad):
                places(tensor)

    def one_by_one(self, args: Args, kwargs: Kwargs) -> tuple[list[Any], list[Tensor]]:
        """Does what `in_batches` does, by a loop over the samples' plain tensors."""
        leaves, spec = tree_flatten((tuple(args), kwargs))
        where = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        used: set[int] = set()
        others: list[Any] = []

        def on_sample(*tensors: Tensor) -> Tensors:
            given = dict(zip(where, tensors, strict=True))
            args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec)
            ctx, results = self.run_forward(args, kwargs)
            places = self.places(args, results, ctx)
            self.records.append(Record.of(ctx, places.if_known))
            used.update(places.used)
            others.append([None if isinstance(y, Tensor) else y for y in results])
            tensors_only = [y if isinstance(y, Tensor) else None for y in results]
            return *tensors_only, torch.tensor(len(self.records) - 1, device="cpu")

        self.records = []
        tensors = [ways.with_leaders_values(leaves[i]) for i in where]
        *results, choice = batch_dims.one_by_one(on_sample, tensors, self.name)
        if len(others) > 1 and not (_is_simple(others) and all(o == others[0] for o in others)):
            raise RuntimeError(f"vmap: {self.name} returns what is no tensor, and not one value")
        results = [other if y is None else y for y, other in zip(results, others[0], strict=True)]
        for i, k in self.dirty.items():
            is_copy = ways.is_copied_for_riders(args[k])
            results[i] = args[k].copy_(results[i]) if is_copy else args[k]
        self.saved, self.unchecked, self.held_outputs = sorted(used), set(), set()
        simple = all(record.is_simple(_SIMPLE) for record in self.records)
        if len(self.records) == 1 or (simple and all(r == self.records[0] for r in self.records)):
            del self.records[1:]
            return results, []
        self.choice = len(self.inputs) + len(self.outputs)
        self.saved.append(self.choice)
        return results, [choice]  # type: ignore[list-item]

    def save_weights(
        self, weights: given_weights.Weights, inputs: Sequence[Tensor], constants: list[Tensor]
    ) -> None:
        """Saves the weights that are wrappers, so that each level's backward gets its own."""
        count = len(self.inputs) + len(self.outputs)
        positions = {id(x): i for i, x in enumerate(inputs)}
        positions |= {id(x): count + i for i, x in enumerate(constants)}

        def placed(x: Any) -> Any:
            if not isinstance(x, Tensor) or not internals.is_functorch_wrapped_tensor(x):
                return x
            if id(x) not in positions:
                positions[id(x)] = count + len(constants)
                constants.append(x)
            return Place.of(positions[id(x)], x)

        self.weights = [(table, name, placed(x)) for table, name, x in weights]
        self.has_placed_weights = True
        added = {x.position for *_, x in self.weights if isinstance(x, Place)} - set(self.saved)
        self.unchecked |= added
        self.saved += sorted(added)

    @contextlib.contextmanager
    def as_in_the_forward(self, tensors: dict[int, Tensor]) -> Iterator[None]:
        """Makes modules and closures hold the tensors that this backward has been given."""
        weights = self.weights
        if self.has_placed_weights:
            weights = [
                (t, n, x.filled(tensors) if isinstance(x, Place) else x) for t, n, x in weights
            ]
        is_in_own_level = levels.depth() in self.own_level
        stale = self.held_outputs if is_in_own_level else self.originals
        alive = {i: x for i in stale if (x := self.originals[i]()) is not None}
        pairs = ((x, Place.of(i, x).filled(tensors)) for i, x in alive.items())
        changed = [(old, new) for old, new in pairs if old is not new]
        with contextlib.ExitStack() as stack:
            if weights:
                stack.enter_context(given_weights.reinstated(weights))
            if changed or not is_in_own_level:
                stack.enter_context(nested_passes.Substitution(changed))
            yield

    def record(self, saved: Sequence[Tensor]) -> tuple[Record, dict[int, Tensor]]:
        """Returns what the forward left on its ctx, and the saved tensors by their positions."""
        tensors = dict(zip(self.saved, saved, strict=False))
        return self.records[0 if self.choice is None else int(tensors[self.choice])], tensors

    def run_backward(
        self, backward: Function, saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]
    ) -> Tensors:
        """Calls the user's backward, and returns a gradient for each differentiable input."""
        record, tensors = self.record(saved)
        needs = tuple(map(bool, spread(wanted[: len(self.inputs)], self.inputs, len(self.args))))
        given = spread(seeds, self.outputs, len(self.results))
        given = materialized(given, self.results) if record.materialize_grads else given
        context = record.context(tensors, needs, self.function)
        with self.as_in_the_forward(tensors), linearity_probes.noticing_reads(), context as ctx:
            found = backward(ctx, *given)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self.args) or any(g is not None for g in found[len(self.args) :]):
            raise RuntimeError(
                f"function {self.name}Backward returned an incorrect number of gradients "
                f"(expected {len(self.args)}, got {len(found)})"
            )
        likes: Any = self.args
        gradients = [
            likes[i].as_gradient(found[i]) if needs[i] and found[i] is not None else None
            for i in self.inputs
        ]
        return gradients + [None] * (len(wanted) - len(gradients))

    def run_jvp(self, saved: Sequence[Tensor], tangents: Tensors) -> Tensors:
        """Calls the user's jvp, and returns a tangent for each differentiable output."""
        record, tensors = self.record(saved)
        given = spread(tangents[: len(self.inputs)], self.inputs, len(self.args))
        if record.materialize_grads:
            # As in eager, a tensor of integers gets None even so.
            likes = [x if i in self.inputs else None for i, x in enumerate(self.args)]
            given = materialized(given, likes)
        for k in self.dirty.values():
            given[k] = given[k] if given[k] is None else given[k].clone()
        context = record.context(tensors, self.needs, self.function, for_forward=True)
        with self.as_in_the_forward(tensors), context as ctx:
            found = self.function.jvp(ctx, *given)
        return [(found if isinstance(found, tuple) else (found,))[i] for i in self.outputs]

    def mapped_or_looped(
        self, f: Callable[..., Tensors], saved: Sequence[Tensor], given: Tensors, *rest: object
    ) -> Tensors:
        """Runs a backward or a jvp under the transforms, or else on plain tensors."""
        looped = functools.partial(self.on_plain_tensors, f, saved, given, *rest)
        if self.choice is not None:
            return looped()
        tensors = [t for t in (*saved, *given) if t is not None]
        return attempts.batched_or_looped(
            lambda: f(saved, given, *rest),
            looped,
            tensors,
            may_loop=_needs_plain_tensors,
            # The results of a loop have no derivative.
            loops_for_speed=not attach.is_differentiated(tensors),
        )

    def on_plain_tensors(
        self, f: Callable[..., Tensors], saved: Sequence[Tensor], given: Tensors, *rest: Any
    ) -> Tensors:
        count, what = len(saved), f"the derivative of {self.name}"
        batches = [batch_dims.peel(t)[0] for t in saved]
        tracked = [internals.is_gradtrackingtensor(t) and t.requires_grad for t in batches]

        def on_sample(*tensors: Tensor) -> Tensors:
            pairs = zip(tensors[:count], tracked, strict=True)
            saved = [t.detach().requires_grad_() if is_tracked else t for t, is_tracked in pairs]
            with nested_passes.awaiting(itertools.compress(saved, tracked)):
                return f(saved, tensors[count:], *rest)

        with modes.without_derivatives():
            tensors = [t if t is None else ways.with_leaders_values(t) for t in (*saved, *given)]
            results = batch_dims.one_by_one(on_sample, tensors, what)
        message = f"{what} needs plain tensors, so it has no derivative. Write it in torch."
        return attach.refusing_derivatives(results, [*saved, *given], message)

    def derivative(self, outputs: Sequence[Tensor], once: Function | None) -> attach.Derivative:
        """Returns the derivative to attach to the outputs.

        If the backward is once_differentiable, `once` is the function without that decorator. Then
        there is one more input, a scalar that depends on all others and is saved last. The
        gradients are tied to it, so that a second derivative in any input reaches the error.
        """
        twice = (
            "trying to differentiate twice a function that was marked with @once_differentiable: "
            + self.name
        )

        def backward(
            saved: Sequence[Tensor],
            seeds: Tensors,
            wanted: Sequence[bool],
            f: Function = self.backward,
        ) -> Tensors:
            return self.mapped_or_looped(
                lambda *args: self.run_backward(f, *args), saved, seeds, wanted
            )

        def backward_once(
            saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]
        ) -> Tensors:
            with modes.without_derivatives():
                gradients = backward(saved, seeds, wanted)
            return attach.refusing_derivatives(gradients, [saved[-1], *seeds], twice)

        count = len(self.inputs)
        shifted = {i: i + (bool(once) and i >= count) for i in self.saved}
        saved = [*shifted.values(), count] if once else self.saved
        has_jvp = _overrides(self.function, "jvp")
        return attach.Derivative(
            self.name,
            saved,
            backward_once if once else backward,
            forward=(lambda *args: self.mapped_or_looped(self.run_jvp, *args)) if has_jvp else None,
            linear=(lambda *args: backward(*args, once)) if once else None,  # type: ignore[call-arg]
            slow_forward=transposition.by_rows(backward_once if once else backward, outputs),
            only_once=twice if once and not has_jvp else "",
            is_users=True,
            may_change={shifted[i] for i in self.unchecked},
        )


def _apply(stock: Function, function: UsersFunction, args: Args, kwargs: Kwargs) -> Any:
    """Runs the forward, and attaches the user's derivative to its results."""
    if _overrides(function, "setup_context"):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    call = _Call(function, args)
    inputs = [args[i] for i in call.inputs]
    given = [x for x in args if isinstance(x, Tensor)]
    versions = list(map(version_of, given))
    weights = given_weights.in_force()

    def may_loop(error: Exception | None) -> bool:
        has_written = versions != list(map(version_of, given)) or (error is None and call.dirty)
        return not has_written and _needs_plain_tensors(error)

    reads = attempts.count_reads()
    with _watching_tangents(call.name, args, weights), modes.without_derivatives():
        results, constants = attempts.batched_or_looped(
            lambda: call.in_batches(args, kwargs, stock),
            lambda: call.one_by_one(args, kwargs),
            given,
            may_loop,
        )
        results = [
            y
            if i in call.dirty or not isinstance(y, Tensor)
            else attempts.mapped_where_read(reads, y)
            for i, y in enumerate(results)
        ]
    if call.outputs and attach.is_differentiated(inputs):
        tape = checkpoint_tape.recording()
        if _are_only_data(args):
            # Such a Function seldom reaches a module, and saving all weights in each is quadratic.
            call.weights = weights
        else:
            call.save_weights(weights, inputs, constants)
        everything = [*inputs, *(results[i] for i in call.outputs), *constants]
        call.originals = {i: weakref.ref(everything[i]) for i in call.saved}
        outputs = [results[i].clone() if i in call.dirty else results[i] for i in call.outputs]
        # The tangents of dirty inputs may be saved, and are about to be overwritten.
        inputs = [args[k].clone() if k in call.dirty.values() else args[k] for k in call.inputs]
        if once := _without_once(call.backward):
            inputs.append(sum(x.flatten()[:1].real.sum().float() for x in inputs))
        give = functools.partial(attach.attach, call.derivative(outputs, once))
        tensors = inputs, outputs, constants
        attached = tape.as_one_step(give, *tensors) if tape else give(*tensors)
        for i, y in zip(call.outputs, attached, strict=True):
            results[i] = results[i].copy_(y) if i in call.dirty else y
    for i, y in enumerate(results):
        # An argument that comes back unchanged must not pass its own history on.
        if i not in call.dirty and isinstance(y, Tensor) and any(y is x for x in args):
            results[i] = y.detach()
    return tuple(results) if call.is_tuple else results[0]


def _suits_stock(function: UsersFunction, args: Args) -> bool:
    """Whether torch's own support for Functions is known to get this call right."""
    if not _overrides(function, "setup_context") or _without_once(function.backward):
        return False
    if modes.in_forward_mode() and not _overrides(function, "jvp"):
        return False
    can_map = function.generate_vmap_rule or _overrides(function, "vmap")
    if not can_map and any(level.kind == VMAP for level in levels.stack()):
        return False
    # A backward that reaches a module or a closure needs `as_in_the_forward`.
    if given_weights.running_calls() or any(map(callable, tree_leaves(args))):
        return False
    # Stock's takes the batch apart, riders and all.
    if any(run.has_riders() for run in running()):
        return False
    inputs = [x for x in args if wrappers.is_inexact(x)]
    # A generated rule leaves a result that only shared inputs lead to shared by the samples too.
    groups = [[x] for x in inputs] if function.generate_vmap_rule else [inputs]
    is_summed = any(map(attach.summing_levels, groups))
    # Stock runs the Function's methods where no tape or Observer sees their calls.
    is_watched = any(
        isinstance(mode, checkpoint_tape.Tape | modes.Observer)
        for mode in internals.function_modes()
    )
    return not (is_summed or is_watched or subclasses.occur_in(args))


def apply(stock: Function, function: UsersFunction, *args: object, **kwargs: object) -> Any:
    """Handles Function.apply under a transform."""
    for mode in reversed(internals.function_modes()):
        if isinstance(mode, modes.Substituting):
            with modes.without_function_modes():
                args = tuple(map(mode.substitute, args))
    if wrappers.runs_with_shadows:
        args = internals.tree_map_only(Tensor, wrappers.shadow_or_self, args)
    # A backward that can reach a module or a closure may need tensors that a replay does not have.
    with contextlib.nullcontext() if _are_only_data((args, kwargs)) else checkpoint_tape.paused():
        if _suits_stock(function, args):
            # Stock takes off only one dead wrapper.
            args = tuple(wrappers.without_dead(x) if isinstance(x, Tensor) else x for x in args)
            return stock(function, *args, **kwargs)
        return _apply(stock, function, args, kwargs)
