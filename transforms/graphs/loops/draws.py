"""Makes the random draws in a loop's body repeatable, since its backward pass runs the body again.

A loop that may be differentiated draws one seed. Each draw in its body then gets a seed that
follows from that one, from the step's number and from its own place in the body.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import errors, generators, internals, levels, wrappers
from .loop import Kind, Loop, Parts, Runner, Values, trial

#: The seeds of two steps are this far apart, which is more than a body has draws.
_STRIDE = 1_000_003


def is_draw(op: internals.OpOverload, arguments: Mapping[str, object]) -> bool:
    """Whether a call with these arguments, by name, reads a generator."""
    is_off = arguments.get("dropout_p") == 0 or False in (
        arguments.get("train"),
        arguments.get("training"),
    )
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off


@dataclasses.dataclass(frozen=True)
class _Draw:
    """A call of a random operator, without its tensors and symbolic sizes."""

    op: internals.OpOverload
    spec: internals.TreeSpec
    #: The arguments, with the class in the place of each tensor and symbolic size.
    leaves: tuple[object, ...]

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        given: dict[object, Any] = {Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        leaves = [next(given[x]) if isinstance(x, type) else x for x in self.leaves]
        args, kwargs = internals.tree_unflatten(leaves, self.spec)
        if internals.schema(self.op).is_mutable:
            args = args[0].clone(), *args[1:]
        return [x.contiguous() for x in internals.tree_leaves(self.op(*args, **kwargs))]


_draws: dict[str, _Draw] = {}


def _seeded_draw(name: str, seed: Tensor, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    draw = _draws[name]
    devices = {x.device for x in tensors} | {x for x in draw.leaves if isinstance(x, torch.device)}
    before = generators.default_states(torch.empty(0, device=device) for device in devices)
    generators.set_states(
        {d: torch.Generator(d).manual_seed(int(seed)).get_state() for d in before}
    )
    try:
        return draw(tensors, sizes)
    finally:
        generators.set_states(before)


_library = torch.library.Library("_vmap", "FRAGMENT")
_library.define("seeded_draw(str name, Tensor seed, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_library.impl("seeded_draw", _seeded_draw, "CompositeExplicitAutograd")
torch.library.register_fake(
    "_vmap::seeded_draw", lambda name, seed, *args: _draws[name](*args), lib=_library
)
seeded_draw = torch.ops._vmap.seeded_draw.default


class _Seeding(internals.TorchDispatchMode):
    """Counts the draws, below all transforms. If it has a seed, it makes each draw repeatable."""

    def __init__(self, seed: Tensor | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seed, self.count = seed, 0

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, schema = kwargs or {}, internals.schema(op)
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        defaults = {a.name: a.default_value for a in schema.arguments}
        if not is_draw(op, defaults | dict(zip(defaults, args, strict=False)) | kwargs):
            return op(*args, **kwargs)
        self.count += 1
        if self.seed is None:
            return op(*args, **kwargs)
        if any(a.alias_info and a.alias_info.is_write for a in schema.arguments[1:]):
            raise errors.refusal(f"{op} cannot be differentiated in the body of a compiled loop.")
        leaves, spec = internals.tree_flatten((args, kwargs))
        kinds = Tensor, torch.SymInt
        tensors, sizes = ([x for x in leaves if isinstance(x, kind)] for kind in kinds)
        places = (next((kind for kind in kinds if isinstance(x, kind)), x) for x in leaves)
        draw = _Draw(op, spec, tuple(places))
        _draws[repr(draw)] = draw
        drawn = seeded_draw(repr(draw), self.seed + self.count, tensors, sizes)
        if schema.is_mutable:
            return args[0].copy_(drawn[0])
        is_tensor = [str(x.type) for x in schema.returns] == ["Tensor"]
        return drawn[0] if is_tensor else tuple(drawn)


def common_value(number: Tensor) -> Tensor:
    """Returns, as a plain tensor, an integer that all samples are known to share.

    A mapped while_loop maps all of its state. But the samples that run are at the same step, and
    the others are given a copy of one of them, so any element will do.
    """
    with levels.outside():
        return wrappers.plain(number).flatten()[0]


def _may_be_differentiated(operands: Values) -> bool:
    is_in_seeded_body = any(isinstance(mode, _Seeding) for mode in internals.dispatch_modes())
    is_recorded = any(isinstance(x, Tensor) and wrappers.is_recorded(x) for x in operands)
    return is_in_seeded_body or (is_recorded and torch.is_grad_enabled())


def _has_draws(loop: Loop, operands: Values) -> bool:
    with trial(loop.kind, operands) as examples, _Seeding() as counter:
        loop.step(examples)
    return bool(counter.count)


def run_repeatably(loop: Loop, operands: Values, run: Runner) -> Values:
    """Runs a loop, with a seed as one more operand if it draws and may be differentiated."""
    if not _may_be_differentiated(operands) or not _has_draws(loop, operands):
        return run(loop, operands)
    with levels.outside():
        first = torch.randint(1 << 62, (), device="cpu")
    has_steps = loop.kind != Kind.WHEN

    def step(values: Values) -> Values:
        own, (seed,) = values.split(operands)
        with _Seeding(common_value(seed)):
            results = loop.step(own)
        return results + Parts([seed + _STRIDE]) if has_steps else results

    seeds = Parts([first]) if has_steps else Parts(whole=[first])
    results = run(dataclasses.replace(loop, step=step), operands + seeds)
    return dataclasses.replace(results, carry=results.carry[: len(operands.carry)])
