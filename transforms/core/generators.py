"""Reads and sets the states of random number generators, also under a transform."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import internals, levels

#: A device stands for its default generator.
Source = torch.Generator | torch.device
States = dict[Source, Tensor]

_CPU = torch.device("cpu")


def canonical(source: Source) -> Source:
    """Returns one key for all the ways to name a generator, such as "cuda" and "cuda:0"."""
    if isinstance(source, torch.Generator):
        is_default = internals.address(source) == internals.address(torch.default_generator)
        return _CPU if is_default else source
    return source if source.type in ("cpu", "meta") else torch.empty(0, device=source).device


def get_state(source: Source) -> Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    if source.type in ("cpu", "meta"):
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(source).get_rng_state(source)
    return state


def set_states(states: States) -> None:
    # The setters copy the state, and a transform would put that copy in a wrapper.
    with levels.outside():
        for source, state in states.items():
            if isinstance(source, torch.Generator):
                source.set_state(state)
            elif source.type == "cpu":
                torch.set_rng_state(state)
            elif source.type != "meta":
                torch.get_device_module(source).set_rng_state(state, source)


def default_states(tensors: Iterable[Tensor]) -> States:
    """Returns the states of the default generators of the CPU and of the tensors' devices."""
    devices = {_CPU, *(t.device for t in tensors if not t.is_meta)}
    return {device: get_state(device) for device in devices}


def has_drawn(since: States) -> bool:
    """Whether any of the generators has left the given state."""
    with levels.outside():
        return not all(torch.equal(state, get_state(source)) for source, state in since.items())
