"""torch.utils.checkpoint under transforms.

By the time of the backward pass the levels have changed, and functional_call has given the module
its own weights back, so the function cannot simply be called again. Instead its calls of torch are
written down as it runs, and replayed. A tensor that no such call has made is an input of the
replay and keeps its history, so what the tape misses costs memory, and never a gradient.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from . import attach, levels
from .function_context import Like, Place, materialized, spread
from .levels import VMAP, C
from .samples import Tensors

#: These act on the graph that the first run builds.
_NEED_THE_GRAPH = {"__set__", "backward", "grad", "register_hook", "requires_grad_", "retain_grad"}


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes when the tensor does."""
    inner = levels.plain(tensor)
    return tensor._cdata, 0 if inner.is_inference() else inner._version


@contextlib.contextmanager
def _drawing_as_before(states: Any, result: Tensor) -> Iterator[None]:
    """A vmap that did not map the result, such as jacrev's, must not change what is drawn."""
    now, stack, mapped = (
        levels.random_states([result]),
        levels.stack(),
        levels.mapping_levels(result),
    )
    levels.set_random_states(states)
    with levels.outside() as layers:
        for level, layer in zip(stack, layers, strict=True):
            if level.kind == VMAP and level.number not in mapped:
                C._vmap_increment_nesting(level.size, "same")
            else:
                C.push_dynamic_layer_stack(layer)
        try:
            yield
        finally:
            for _ in stack:
                C.pop_dynamic_layer_stack()
            levels.set_random_states(now)


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    leaves: list[Any]
    spec: Any
    results: list[int]
    grad_mode: bool
    autocast: dict[str, tuple[bool, torch.dtype]]
    #: If it draws: the generators' states, and the place of a number that is mapped as it was.
    draws: tuple[Any, int] | None

    def run(self, values: dict[int, Tensor]) -> None:
        leaves = [values[x.position] if isinstance(x, Place) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.spec)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(self.grad_mode and torch.is_grad_enabled()))
            for device, (enabled, dtype) in self.autocast.items():
                if enabled or torch.is_autocast_enabled(device):
                    modes.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            if self.draws:
                modes.enter_context(_drawing_as_before(self.draws[0], values[self.draws[1]]))
            found = [
                y for y in tree_leaves(self.function(*args, **kwargs)) if isinstance(y, Tensor)
            ]
        values.update(zip(self.results, found, strict=True))


class _Tape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.depth = C.maybe_current_level()
        self.steps: list[_Step] = []
        #: By place, the inputs of the replay and their stamps.
        self.inputs: dict[int, tuple[Tensor, Any]] = {}
        #: By id, each tensor that was seen, its place and its stamp.
        self.seen: dict[int, tuple[Tensor, int, Any]] = {}
        self.count, self.is_usable = 0, True

    def place_of(self, tensor: Tensor) -> int | None:
        _, place, stamp = self.seen.get(id(tensor), (None, None, None))
        return place if stamp == _stamp(tensor) else None

    def _add(self, tensor: Tensor) -> int:
        self.count += 1
        self.seen[id(tensor)] = tensor, self.count, _stamp(tensor)
        return self.count

    def _read(self, tensor: Tensor) -> int:
        if (place := self.place_of(tensor)) is None:
            # Running statistics and counters change, some without a trace, so they are copied.
            is_state = tensor.dim() <= 1 and not levels.is_recorded(tensor)
            kept = tensor.clone() if is_state else tensor
            self.inputs[place := self._add(tensor)] = kept, _stamp(kept)
        return place

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(f, "__name__", ""), kwargs or {}
        self.is_usable &= name not in _NEED_THE_GRAPH
        leaves, spec = tree_flatten((args, kwargs))
        if C.maybe_current_level() != self.depth or torch.Generator in map(type, leaves):
            return f(*args, **kwargs)
        if name == "__get__" and not isinstance(value := f(*args), Tensor):
            return value
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        leaves = [Place(self._read(x)) if isinstance(x, Tensor) else x for x in leaves]
        stamps, states = list(map(_stamp, tensors)), levels.random_states(tensors)
        result = f(*args, **kwargs)
        made = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
        written = [x for x, stamp in zip(tensors, stamps, strict=True) if stamp != _stamp(x)]
        if any(y.device not in states for y in made if not y.is_meta) or not (made or written):
            return result
        for x in written:
            self.seen[id(x)] = x, self.seen[id(x)][1], _stamp(x)
        draws = None
        if levels.has_drawn(states, tensors):
            draws = states, self._read((made or written)[0].new_zeros(()))
        devices = {d.type for d in states if torch.amp.is_autocast_available(d.type)}
        autocast = {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices}
        results = list(map(self._add, made))
        self.steps.append(_Step(f, leaves, spec, results, torch.is_grad_enabled(), autocast, draws))
        return result

    def as_one_call(self, f: Any, args: Any, kwargs: Any, is_pure: bool) -> Any:
        """For Function.apply. It is written down only if its arguments say all that it reads."""
        with torch.overrides._pop_mode_temporarily():
            return self.__torch_function__(f, (), args, kwargs) if is_pure else f(*args, **kwargs)

    def replay(self, outputs: list[int]) -> Callable[..., list[Tensor]]:
        steps, places = self.steps, list(self.inputs)

        def run(*inputs: Tensor) -> list[Tensor]:
            copies = [x.clone() if x.dim() <= 1 else x for x in inputs]
            values = dict(zip(places, copies, strict=True))
            for step in steps:
                step.run(values)
            return [values[place] for place in outputs]

        return run


def _recomputed(f: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`outputs` are f(*tensors). Every derivative of theirs saves only those tensors."""
    inputs = [i for i, x in enumerate(tensors) if levels.is_inexact(x)]
    others = [i for i in range(len(tensors)) if i not in inputs]
    count, likes = len(tensors), [Like.of(y) for y in outputs]

    def of_some(values: Sequence[Tensor], chosen: list[int]) -> Callable[..., Any]:
        def partial(*given: Tensor) -> Any:
            changed = dict(zip(chosen, given, strict=True))
            return list(f(*(changed.get(i, x) for i, x in enumerate(values))))

        return partial

    def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
        chosen = [i for i, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]

        def pull(*args: Tensor) -> Any:
            back = torch.func.vjp(of_some(args[:count], chosen), *(args[i] for i in chosen))[1]
            return back(list(args[count:]), retain_graph=False)

        args = [*saved, *materialized(seeds, likes)]
        with levels.without_derivatives():
            gradients = pull(*args)
        found = spread(_recomputed(pull, args, gradients), chosen, count)
        return [found[i] for i in inputs]

    def forward(saved: Sequence[Tensor], tangents: Tensors) -> Any:
        given = {i: t for i, t in zip(inputs, tangents, strict=True) if t is not None}
        primals = tuple(saved[i] for i in given)
        return torch.func.jvp(of_some(saved, list(given)), primals, tuple(given.values()))[1]

    order = {i: k + (k >= len(inputs)) * len(outputs) for k, i in enumerate(inputs + others)}
    derivative = attach.Derivative(
        "checkpoint", [order[i] for i in range(count)], backward, forward
    )
    groups = [tensors[i] for i in inputs], outputs, [tensors[i] for i in others]
    return attach.attach(derivative, *groups)


def checkpoint(
    stock: Any,
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], Any] | None = None,
    determinism_check: str = "",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Both modes are alike here, and what was drawn at random is always drawn again."""
    is_nested = isinstance(torch.overrides._get_current_function_mode(), _Tape)
    with context_fn()[0] if context_fn else contextlib.nullcontext():
        if is_nested or not torch.is_grad_enabled() or levels.is_being_compiled():
            return function(*args, **kwargs)
        with _Tape() as tape:
            result = function(*args, **kwargs)
    leaves, spec = tree_flatten(result)
    taped = {
        i: place
        for i, y in enumerate(leaves)
        if levels.is_inexact(y) and levels.is_recorded(y) and (place := tape.place_of(y))
    }
    if not taped or not tape.is_usable or any(_stamp(x) != s for x, s in tape.inputs.values()):
        return result
    tensors, values = [x for x, _ in tape.inputs.values()], [leaves[i] for i in taped]
    for i, y in zip(
        taped, _recomputed(tape.replay([*taped.values()]), tensors, values), strict=True
    ):
        leaves[i] = y
    return tree_unflatten(leaves, spec)
