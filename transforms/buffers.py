"""Modules that update their buffers under a transform.

grad and jvp refuse a write into a tensor that they have only captured. So a buffer is read through
their wrappers, as if it were an argument. Those share its memory, and a write goes through.
"""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from . import levels, samples, vmap_runs
from .levels import GRAD, JVP, VMAP, C


class _State(threading.local):
    def __init__(self) -> None:
        #: By level and by the id of a tensor: it, and its wrapper.
        self.wrappers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        #: By level and by its id, each module that has had a buffer read.
        self.modules: dict[tuple[int, int], Any] = {}


_state = _State()


def _wrapper(tensor: Tensor, level: int) -> Tensor:
    key = level, id(tensor)
    if key not in _state.wrappers or C.maybe_get_level(_state.wrappers[key][1]) != level:
        _state.wrappers[key] = tensor, C._wrap_for_grad(tensor, level)
        levels.at_exit(level, lambda: _state.wrappers.pop(key, None))
    return _state.wrappers[key][1]


def _watch(module: Any, level: int) -> None:
    """When the level ends, takes its wrappers off whatever the module has been assigned."""
    before = vars(module) | module._buffers
    _state.modules[level, id(module)] = module

    def clean() -> None:
        del _state.modules[level, id(module)]
        for table in (module._buffers, vars(module)):
            for name, value in table.items():
                while isinstance(value, Tensor) and C.is_dead_tensor_wrapper(value):
                    table[name] = value = C.get_unwrapped(value)
                if isinstance(value, Tensor) and C.maybe_get_level(value) >= level:
                    table[name] = before.get(name)
                    if table is module._buffers:
                        warnings.warn(
                            f"vmap: {type(module).__name__} gave its buffer {name} a value for "
                            "each sample, and keeps the old one. Pass functional_call mapped "
                            "buffers to have the new ones.",
                            stacklevel=2,
                        )

    levels.at_exit(level, clean)


def read_buffer(module: Any, value: Any) -> Any:
    """For Module.__getattr__."""
    if type(value) is not Tensor or levels.is_being_compiled():
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        return value
    value = C.unwrap_if_dead(value)
    for interpreter in C.get_interpreter_stack():
        level = interpreter.level()
        if (level, id(module)) not in _state.modules:
            _watch(module, level)
        if interpreter.key() in (GRAD, JVP) and C.maybe_get_level(value) < level:
            value = _wrapper(value, level)
    return value


def _owner(statistic: Tensor) -> Any:
    memory = levels.plain(statistic)
    for module in _state.modules.values():
        mean = module._buffers.get("running_mean")
        if isinstance(mean, Tensor) and levels.plain(mean) is memory:
            return module
    return None


class _Updates:
    """Of one running statistic, by the samples of the vmaps that share it."""

    def __init__(self, running: Tensor, counter: Tensor | None, cumulative: bool) -> None:
        self.running, self.counter, self.cumulative = running, counter, cumulative
        #: Each has its samples' places in the loop, their values and a momentum.
        self.calls: list[tuple[Tensor, Tensor, float]] = []

    def __call__(self) -> None:
        """Applies them in the loop's order. A cumulative momentum is the first sample's."""
        if not self.calls:
            return
        _before_write(self.running)
        with levels.outside(), levels.without_derivatives():
            order = torch.cat([places for places, _, _ in self.calls]).argsort(stable=True)
            values = torch.cat([values for _, values, _ in self.calls])
            rates = [torch.full(p.shape, m, dtype=torch.float64) for p, _, m in self.calls]
            weights = torch.cat(rates)[order]
            if self.cumulative:
                weights.fill_(1 / (1 / float(weights[0]) - 1 + len(order)))
            else:
                weights[:-1] *= (1 - weights[1:]).flip(0).cumprod(0).flip(0)
            wide = torch.promote_types(values.dtype, torch.float32)
            weights = weights[order.argsort()].to(values.device, wide)
            added = (weights.view(-1, *[1] * self.running.dim()) * values).sum(0)
            # As the kernel does, it leaves the version alone: a backward may have saved the buffer.
            self.running.data.copy_(self.running * (1 - weights.sum()) + added)
            if self.counter is not None:
                self.counter.add_(len(order))


def _before_write(plain: Tensor) -> None:
    runs = vmap_runs.running()
    with levels.outside(), levels.without_derivatives():
        for run in runs:
            run.before_write(plain)


def _in_sequence(
    running: Tensor,
    fresh: Tensor,
    shared: list[levels.Level],
    momentum: float,
    counter: Tensor | None,
    cumulative: bool,
) -> None:
    """Updates it with each sample of those vmaps in turn: now, or once all groups have run."""
    inner, layout = samples.peel(running, through_grad=True)
    values, own = samples.peel(fresh, through_grad=True)
    sizes = {level.number: level.size for level in levels.stack()}
    runs: Any = [vmap_runs.run_at(level.number) for level in shared]
    with levels.outside(), levels.without_derivatives():
        places = torch.zeros((), dtype=torch.long)
        for level, run in zip(shared, runs, strict=True):
            rows, size = (run.rows, run.call.size) if run and run.call else (None, level.size)
            places = places[..., None] * size + (torch.tensor(rows) if rows else torch.arange(size))
        values = samples.arrange(values, own, [-level.number for level in shared] + layout, sizes)
        call = places.flatten(), values.reshape(places.numel(), *inner.shape), momentum
        if counter is not None:
            # The module has counted the whole batch as one.
            counter.sub_(1)
    updates = _Updates(inner, counter, cumulative)
    if not (split := next((run for run in runs if run and run.call), None)):
        updates.calls.append(call)
        return updates()
    calls = split.call.effects.setdefault(id(inner), updates).calls
    calls.append(call)
    for run in vmap_runs.running():
        run.undos.append(
            lambda: calls.__setitem__(slice(None), [c for c in calls if c is not call])
        )


def _with_shared_statistics(
    run: Any, input: Tensor, statistics: list[Any], momentum: float, counts: bool
) -> Any:
    """run(mean, variance, momentum) normalises in training mode."""
    given = [s for s in statistics if s is not None]
    mapped = levels.mapping_levels(input).difference(*map(levels.mapping_levels, given))
    if not given or not mapped:
        return run(*statistics, momentum)
    # With a momentum of one, new statistics are left holding each sample's own.
    zero = input.new_zeros((), dtype=given[0].dtype)
    fresh: Any = [s if s is None else torch.zeros_like(s) + zero for s in statistics]
    result = run(*fresh, 1.0)
    shared = [level for level in levels.stack() if level.kind == VMAP and level.number in mapped]
    owner = _owner(given[0]) if counts else None
    counter = owner._buffers.get("num_batches_tracked") if owner is not None else None
    cumulative = counter is not None and getattr(owner, "momentum", 0) is None
    for running, values in zip(statistics, fresh, strict=True):
        if running is not None:
            counted = levels.plain(counter) if counter is not None and running is given[0] else None
            _in_sequence(running, values, shared, momentum, counted, cumulative)
    return result


def batch_norm(
    stock: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    counts: bool = True,
) -> Any:
    """F.batch_norm."""

    def run(mean: Tensor | None, variance: Tensor | None, factor: float) -> Any:
        return stock(input, mean, variance, weight, bias, training, factor, eps)

    if not training or not isinstance(input, Tensor):
        return run(running_mean, running_var, momentum)
    return _with_shared_statistics(run, input, [running_mean, running_var], momentum, counts)


def instance_norm(
    stock: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """F.instance_norm."""
    statistics = running_mean, running_var
    return batch_norm(
        stock, input, *statistics, weight, bias, use_input_stats, momentum, eps, False
    )


def normalize(stock: Any, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """F.normalize. Spectral norm writes its buffers through `out`, which has no rule or tangent."""
    if out is None or out.shape != (args or [kwargs["input"]])[0].shape:
        return stock(*args, **kwargs, **({} if out is None else {"out": out}))
    result = stock(*args, **kwargs)
    if C.maybe_get_level(out) < 0 and not levels.mapping_levels(result):
        _before_write(out)
        with levels.outside():
            return out.copy_(levels.plain(result))
    return out.copy_(result)
